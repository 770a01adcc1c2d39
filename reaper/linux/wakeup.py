"""An eventfd, with which one thread ends another's wait for descriptors."""

from __future__ import annotations

import ctypes
import os
import sys
import threading
from contextlib import suppress

_libc = ctypes.CDLL(None, use_errno=True)


class Wakeup:
    def __init__(self) -> None:
        self._guard = threading.Lock()
        self.fd: int = _libc.eventfd(0, os.O_NONBLOCK | os.O_CLOEXEC)
        if self.fd < 0:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))

    def close(self) -> None:
        """Another thread may still ring, which then does nothing."""
        with self._guard:
            os.close(self.fd)
            self.fd = -1

    def ring(self) -> None:
        with self._guard:
            if self.fd >= 0:
                os.write(self.fd, (1).to_bytes(8, sys.byteorder))

    def clear(self) -> None:
        with suppress(BlockingIOError):
            os.read(self.fd, 8)
