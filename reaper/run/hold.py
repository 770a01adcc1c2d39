"""`reaper.hold`, which holds a lock for a `with` block or a decorated function."""

from __future__ import annotations

import functools
import inspect
import os
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from math import inf
from typing import TYPE_CHECKING, Any, TypeVar, Union, cast

from reaper.background import Call
from reaper.run.acquisition import Acquisition
from reaper.run.errors import LockError, LockLost
from reaper.run.lease import Lease
from reaper.run.turn import LockOptions
from reaper.text import parse_duration

if TYPE_CHECKING:
    from datetime import timedelta

    Duration = Union[float, str, timedelta]

_F = TypeVar("_F", bound=Callable[..., Any])
_T = TypeVar("_T")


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
    expect_every: Duration | None = None,
) -> _Hold:
    """Hold the lock at `path` for a `with` or `async with` block, or while a decorated function runs.

    `ttl` is how long other hosts wait for a heartbeat, which a background thread sends. `wait` is how long to wait for
    a busy lock, with None for ever. `min_interval` refuses the lock if it was taken on any host less than that long
    ago. `expect_every` has the job reported once it has not succeeded for that long. Each is seconds, a timedelta, or
    text such as "90s". A stale lock in the way is removed and journalled.

    Raises LockBusy if someone else has the lock or it is too soon, and LockError if it cannot be taken or released.
    """
    return _Hold(path, ttl, wait, min_interval, expect_every)


class _Exit:
    """A signal can strike before the first line of `__exit__`, or after the last of `__enter__`, where no `try` helps.

    But a `with` statement fetches `__exit__` first, and drops it last. So it gets one whose end also ends the hold.
    """

    def __get__(self, hold: _Hold | None, kind: object) -> Callable[[object, BaseException | None, object], None]:
        if hold is None:  # as for ExitStack
            return cast(Any, _Hold.leave)  # type: ignore[no-any-return]
        leave = functools.partial(_Hold.leave, hold)
        hold.exits[threading.get_ident()] = weakref.ref(leave)
        return leave


class _Hold:
    def __init__(self, path: str | os.PathLike[str], *durations: Duration | None) -> None:
        self._path = path
        self._durations = durations
        self._acquisitions: list[Acquisition] = []
        self.exits: dict[int, Callable[[], object]] = {}  # by thread, a weak reference to its `__exit__`

    def _new_acquisition(self, task: object) -> Acquisition:
        ttl, wait, min_interval, expect_every = map(_seconds, self._durations)
        options = LockOptions(
            os.path.abspath(self._path), ttl or 0, min_interval=min_interval, expect_every=expect_every
        )
        return Acquisition(options, inf if wait is None else wait, task)

    def __enter__(self) -> Lock:
        acquisition = self._new_acquisition(None)
        reference = self.exits.pop(threading.get_ident(), None)
        leave = reference() if reference else None
        if leave:
            acquisition.cleanup.run_when_dropped(leave)
        del leave  # or a traceback would keep it
        try:
            seconds = _start_thread(acquisition.try_once).result()
            while seconds is not None:
                time.sleep(seconds)
                seconds = _start_thread(acquisition.try_once).result()
            self._acquisitions.append(acquisition)
            return Lock(acquisition.lease)
        except BaseException:
            try:  # not `suppress`, which is Python code in which a signal could strike
                acquisition.cleanup.run()
            except RuntimeError:  # there is no thread to spare
                pass
            raise

    def leave(self, kind: object, error: BaseException | None, traceback: object) -> None:
        acquisition = self._acquisitions.pop()
        try:
            if acquisition.needs_ending:
                _start_thread(functools.partial(acquisition.end, _failure(error))).result()
        except LockError:
            raise
        except BaseException:
            acquisition.cleanup.run()
            raise
        acquisition.cleanup.cancel()

    __exit__ = _Exit()

    async def __aenter__(self) -> Lock:
        import asyncio

        acquisition = self._new_acquisition(asyncio.current_task())
        acquisition.cleanup.run_at_exit()  # a signal can end the event loop without a word to this task
        try:
            seconds = await _in_a_thread(acquisition.try_once)
            while seconds is not None:
                await asyncio.sleep(seconds)
                seconds = await _in_a_thread(acquisition.try_once)
        except GeneratorExit:  # we may not await anything now
            if acquisition.needs_ending:
                acquisition.cleanup.run()
            raise
        except BaseException as error:
            await _in_a_thread(functools.partial(acquisition.end, error))
            raise
        self._acquisitions.append(acquisition)
        lock = Lock(acquisition.lease)
        acquisition.cleanup.cancel()  # a program that ends inside the block may have left work running
        return lock

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        acquisition = self._acquisitions.pop()
        if acquisition.needs_ending:
            acquisition.cleanup.run_at_exit()
            await _in_a_thread(functools.partial(acquisition.end, _failure(error)))

    def __call__(self, function: _F) -> _F:
        """A generator's or a coroutine's body runs only after the call has returned, so each needs its own wrapper."""
        new_hold = functools.partial(_Hold, self._path, *self._durations)

        def plain(*arguments: Any, **options: Any) -> Any:
            with new_hold():
                return function(*arguments, **options)

        def generator(*arguments: Any, **options: Any) -> Any:
            with new_hold():
                return (yield from function(*arguments, **options))

        async def coroutine(*arguments: Any, **options: Any) -> Any:
            async with new_hold():
                return await function(*arguments, **options)

        async def async_generator(*arguments: Any, **options: Any) -> Any:
            async with new_hold():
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


def _start_thread(step: Callable[[], _T]) -> Call[_T]:
    try:
        return Call(step)
    except OSError as error:
        raise LockError(f"cannot start a thread: {error.strerror}") from error


def _failure(error: BaseException | None) -> BaseException | None:
    return None if isinstance(error, GeneratorExit) else error


async def _in_a_thread(step: Callable[[], _T]) -> _T:
    """The step runs to its end however often we are cancelled, and `asyncio.run` waits for that."""
    import asyncio

    def run_to_the_end() -> Call[_T]:
        call = _start_thread(step)  # it keeps any error, which nobody may be left to hear
        call.has_ended(within=None)
        return call

    future = asyncio.get_running_loop().run_in_executor(None, run_to_the_end)
    call = await asyncio.shield(future)
    return call.result()


def _seconds(value: Duration | None) -> float | None:
    if value is None:
        return None
    if isinstance(value, str):
        return parse_duration(value)
    seconds = float(value) if isinstance(value, (int, float)) else value.total_seconds()
    if not seconds >= 0:
        raise ValueError(f"{value!r} is not a duration")
    return seconds
