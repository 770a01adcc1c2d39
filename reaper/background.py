"""A call that may hang, as any on a network mount can. It runs in a thread that is left behind if it does."""

from __future__ import annotations

import errno
import threading
from collections.abc import Callable
from typing import Generic, TypeVar

_T = TypeVar("_T")


class Call(Generic[_T]):
    def __init__(self, work: Callable[[], _T], on_end: Callable[[], None] = lambda: None, name: str = "call") -> None:
        """Begins at once. Raises OSError if there is no thread to spare."""
        self._work, self._on_end = work, on_end
        self._ended = threading.Event()
        self._error: BaseException | None = None
        try:
            # A daemon thread does not keep the process from exiting.
            threading.Thread(target=self._run, name=name, daemon=True).start()
        except RuntimeError as error:
            raise OSError(errno.EAGAIN, str(error)) from None

    def _run(self) -> None:
        try:
            self._result = self._work()
        except BaseException as error:
            self._error = error
        self._ended.set()
        self._on_end()

    def has_ended(self, within: float | None = 0) -> bool:
        """With None, it waits for as long as that takes."""
        return self._ended.wait(within if within is None else max(within, 0))

    def result(self) -> _T:
        """Waits for the end, and raises what the call raised."""
        self._ended.wait()
        if self._error:
            raise self._error
        return self._result
