"""A clean-up that no signal can skip or cut short, however many arrive.

A signal's handler can raise between any two steps of Python code in the main thread, also in a `finally` block or a
finalizer. So here the caller runs only functions that are written in C: it starts a thread for the clean-up, and
waits for that thread with its signals blocked. Their handlers run afterwards.
"""

from __future__ import annotations

import _thread
import atexit
import ctypes
import signal
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import starmap
from typing import Any

_LONGEST_WAIT = 2.0  # on a slow mount, the thread then goes on without the caller
_SignalSet = ctypes.c_char * 128
_libc = ctypes.CDLL(None)
_ALL_SIGNALS = _SignalSet()
_libc.sigfillset(_ALL_SIGNALS)

# A weak reference calls back only while it exists itself.
_references: dict[SignalSafeCleanup, weakref.ref[Any]] = {}
atexit.register(_references.clear)  # while Python shuts down, no thread runs
# Exit handlers run in reverse order, so these are dropped while the references still exist.
_kept_until_exit: dict[SignalSafeCleanup, object] = {}
atexit.register(_kept_until_exit.clear)


class SignalSafeCleanup:
    """`run()` does the clean-up, at most once. It raises RuntimeError if there is no thread to spare."""

    def __init__(self, clean_up: Callable[[], None]) -> None:
        running = threading.Lock()
        running.acquire()
        callers_mask = _SignalSet()
        # Each `starmap` makes its one call when it is advanced, and `zip` advances them in turn.
        steps = zip(
            starmap(_thread.start_new_thread, [(_clean_up_and_release, (clean_up, running))]),
            # Not signal.pthread_sigmask, which runs the handlers.
            starmap(_libc.pthread_sigmask, [(signal.SIG_BLOCK, _ALL_SIGNALS, callers_mask)]),
            starmap(running.acquire, [(True, _LONGEST_WAIT)]),
            starmap(_libc.pthread_sigmask, [(signal.SIG_SETMASK, callers_mask, None)]),
        )
        self.run = partial(next, steps, None)
        self._callback = partial(next, steps)  # it is given the reference, which `next` takes for a default

    def run_when_dropped(self, watched: object) -> None:
        _references[self] = weakref.ref(watched, self._callback)

    def run_at_exit(self) -> None:
        token: set[None] = set()  # any object that allows a weak reference
        _kept_until_exit[self] = token
        self.run_when_dropped(token)

    def cancel(self) -> None:
        """Undo `run_when_dropped` or `run_at_exit`."""
        _references.pop(self, None)
        _kept_until_exit.pop(self, None)


def _clean_up_and_release(clean_up: Callable[[], None], running: threading.Lock) -> None:
    with suppress(Exception):  # the caller's own error matters more
        clean_up()
    running.release()
