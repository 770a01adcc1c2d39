"""An eventfd, with which one thread ends another's wait for descriptors."""

from __future__ import annotations

import ctypes
import os
import sys
from contextlib import suppress

_libc = ctypes.CDLL(None, use_errno=True)


class Wakeup:
    fd = -1

    def __init__(self) -> None:
        self.fd = _libc.eventfd(0, os.O_NONBLOCK | os.O_CLOEXEC)
        if self.fd < 0:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))

    def __del__(self) -> None:
        if self.fd >= 0:
            os.close(self.fd)  # no sooner, since another thread may still ring

    def ring(self) -> None:
        os.write(self.fd, (1).to_bytes(8, sys.byteorder))

    def clear(self) -> None:
        with suppress(BlockingIOError):
            os.read(self.fd, 8)
