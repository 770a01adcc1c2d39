"""`reaper.hold`."""

from __future__ import annotations

import functools
import inspect
import os
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from math import inf
from typing import TYPE_CHECKING, Any, TypeVar, Union, cast

from reaper.jobs import tree
from reaper.jobs.errors import LockBusy, LockError, LockLost
from reaper.jobs.guard import Guard
from reaper.jobs.lease import Lease
from reaper.jobs.turn import Terms, Turn
from reaper.linux import machine, processes
from reaper.text import parse_duration

if TYPE_CHECKING:
    from datetime import timedelta

    Duration = Union[float, str, timedelta]

_F = TypeVar("_F", bound=Callable[..., Any])
_holders: dict[str, tuple[int, int, object]] = {}  # by real path: the process, its thread, and its asyncio task if any


class Lock:
    """A lock that `hold` has taken."""

    def __init__(self, lease: Lease) -> None:
        self._lease = lease

    @property
    def path(self) -> str:
        return self._lease.path

    @property
    def lost(self) -> bool:
        """True once the lock was taken away or its heartbeat failed. Another process may take it soon."""
        return bool(self._lease.why_lost())

    def check(self) -> None:
        """Raise LockLost if the lock is lost. Call it between units of work."""
        if why := self._lease.why_lost():
            raise LockLost(f"{self.path}: {why}")


def hold(
    path: str | os.PathLike[str],
    *,
    ttl: Duration = "5m",
    wait: Duration | None = 0,
    min_interval: Duration | None = None,
) -> _Hold:
    """Hold the lock at `path` for a `with` or `async with` block, or while a decorated function runs.

    `ttl` is how long other hosts wait for a heartbeat, which a background thread sends. `wait` is how long to wait for
    a busy lock, with None for ever. `min_interval` refuses the lock if it was taken on any host less than that long
    ago. Each is seconds, a timedelta, or text such as "90s". A stale lock in the way is removed and journalled.

    Raises LockBusy if someone else has the lock or it is too soon, and LockError if it cannot be taken or released.
    """
    return _Hold(path, ttl, wait, min_interval)


class _Held:
    """From the first try to the release."""

    def __init__(self, terms: Terms, task: object) -> None:
        self._key, self._holder = os.path.realpath(terms.lock), (os.getpid(), threading.get_ident(), task)
        holder = _holders.get(self._key)
        if holder and holder[:2] == self._holder[:2] and (task is None or holder[2] in (None, task)):
            message = f"{terms.lock} is already held by this very caller, and `hold` is not re-entrant"
            raise LockBusy(message, os.getpid(), machine.host_name())
        # Anyone can read a lock, and an argument may be a password.
        owner = {
            "pid": os.getpid(),
            "start_ticks": processes.start_ticks("self"),
            "command": "".join(sys.argv[:1])[:500],
        }
        self.turn = Turn(terms, owner)

    def begin(self) -> Lock:
        _holders[self._key], self._began = self._holder, machine.uptime()
        self._guard = Guard(self.turn.lease)
        return Lock(self.turn.lease)

    def end(self, error: BaseException | None) -> None:
        if os.getpid() != self._holder[0]:  # a forked child does not own it
            return
        _holders.pop(self._key, None)
        if isinstance(error, (SystemExit, KeyboardInterrupt)) and self._children_run():
            threading.Thread(target=self._release_after_the_children, daemon=True).start()
            return
        try:
            self._release(failed=error is not None)
        except LockError:
            if error is None:  # the caller's own error matters more
                raise

    def _children_run(self) -> bool:
        """Those that were started inside the block."""
        for pid in tree.members():
            state, session = processes.status(pid, b"State", b"NSsid") or (b"zombie", b"0")
            is_new = (processes.start_ticks(pid) or 0) >= int(self._began * processes.TICKS_PER_SECOND)
            if is_new and b"zombie" not in state and int(session.split()[-1]) != self._guard.session:
                return True
        return False

    def _release_after_the_children(self) -> None:
        while self._children_run():
            time.sleep(0.2)
        with suppress(LockError):
            self._release(failed=True)

    def _release(self, failed: bool) -> None:
        self._guard.dismiss()
        self.turn.end("exited", int(failed), machine.uptime() - self._began)


class _Hold:
    def __init__(self, path: str | os.PathLike[str], *durations: Duration | None) -> None:
        self._path, self._durations = path, durations
        self._held: list[_Held] = []

    def _prepare(self, task: object) -> tuple[_Held, float]:
        ttl, wait, min_interval = (None if value is None else _seconds(value) for value in self._durations)
        terms = Terms(os.path.abspath(self._path), ttl or 0, min_interval=min_interval)
        return _Held(terms, task), inf if wait is None else wait

    def __enter__(self) -> Lock:
        held, wait = self._prepare(None)
        held.turn.take(wait, time.sleep)
        self._held.append(held)
        return held.begin()

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._held.pop().end(None if isinstance(error, GeneratorExit) else error)

    async def __aenter__(self) -> Lock:
        import asyncio

        held, wait = self._prepare(asyncio.current_task())
        tries = held.turn.tries(wait)
        while True:
            attempt = asyncio.ensure_future(asyncio.to_thread(next, tries, None))  # the mount may be slow
            try:
                seconds = await asyncio.shield(attempt)
            except asyncio.CancelledError:
                with suppress(LockError):  # the try that was under way may still get the lock
                    if await attempt is None:
                        await asyncio.to_thread(held.turn.lease.release)
                raise
            if seconds is None:
                self._held.append(held)
                return held.begin()
            await asyncio.sleep(seconds)

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        import asyncio

        ending = None if isinstance(error, GeneratorExit) else error
        await asyncio.shield(asyncio.get_running_loop().run_in_executor(None, self._held.pop().end, ending))

    def __call__(self, function: _F) -> _F:
        """A generator's or a coroutine's body runs only after the call has returned, so each needs its own wrapper."""
        anew = functools.partial(_Hold, self._path, *self._durations)

        def plain(*arguments: Any, **options: Any) -> Any:
            with anew():
                return function(*arguments, **options)

        def generator(*arguments: Any, **options: Any) -> Any:
            with anew():
                return (yield from function(*arguments, **options))

        async def coroutine(*arguments: Any, **options: Any) -> Any:
            async with anew():
                return await function(*arguments, **options)

        async def async_generator(*arguments: Any, **options: Any) -> Any:
            async with anew():
                inner = function(*arguments, **options)
                step = inner.asend(None)
                with suppress(StopAsyncIteration):
                    while True:
                        item = await step
                        try:
                            step = inner.asend((yield item))
                        except GeneratorExit:
                            await inner.aclose()
                            raise
                        except BaseException as thrown:
                            step = inner.athrow(thrown)

        wrapper: Callable[..., Any] = plain
        if inspect.isasyncgenfunction(function):
            wrapper = async_generator
        elif inspect.iscoroutinefunction(function):
            wrapper = coroutine
        elif inspect.isgeneratorfunction(function):
            wrapper = generator
        return cast(_F, functools.wraps(function)(wrapper))


def _seconds(value: Duration) -> float:
    if isinstance(value, str):
        return parse_duration(value)
    seconds = float(value) if isinstance(value, (int, float)) else value.total_seconds()
    if not seconds >= 0:
        raise ValueError(f"{value!r} is not a duration")
    return seconds
