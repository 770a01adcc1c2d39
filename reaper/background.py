"""A call that may hang, as any on a network mount can. It runs in a thread that is left behind if it does."""

from __future__ import annotations

import _thread
import errno
import os
import threading
from collections.abc import Callable
from typing import Generic, TypeVar

_T = TypeVar("_T")


def shared_lock() -> threading.Lock:
    """Return a lock for a whole module. It is freed in a forked child, which lacks the thread that held it."""
    lock = threading.Lock()

    def free() -> None:
        if lock.locked():
            lock.release()

    os.register_at_fork(after_in_child=free)
    return lock


class Call(Generic[_T]):
    def __init__(self, work: Callable[[], _T], on_end: Callable[[], None] = lambda: None) -> None:
        """Begins at once. Raises OSError if there is no thread to spare."""
        self._work = work
        self._on_end = on_end
        self._has_ended = False
        self._running = threading.Lock()
        self._error: BaseException | None = None
        self._running.acquire()
        try:
            # Unlike Thread.start, this is one step, which an exception from a signal handler cannot break in two.
            # Nor does such a thread keep the process from exiting.
            _thread.start_new_thread(self._run, ())
        except RuntimeError as error:
            raise OSError(errno.EAGAIN, str(error)) from None

    def _run(self) -> None:
        try:
            self._result = self._work()
        except BaseException as error:
            self._error = error
        self._has_ended = True
        self._running.release()
        self._on_end()

    def has_ended(self, within: float | None = 0) -> bool:
        """Wait up to `within` seconds for the end, or with None for as long as that takes."""
        if self._has_ended:
            return True
        timeout = -1 if within is None else max(within, 0)
        if self._running.acquire(timeout=timeout):
            self._running.release()
        return self._has_ended

    def result(self) -> _T:
        """Waits for the end, and raises what the call raised."""
        self.has_ended(within=None)
        if self._error:
            raise self._error
        return self._result
