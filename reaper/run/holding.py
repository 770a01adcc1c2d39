"""`reaper.hold`."""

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
from reaper.run.errors import LockError, LockLost
from reaper.run.held import Held
from reaper.run.lease import Lease
from reaper.run.turn import Terms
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
        self._path, self._durations = path, durations
        self._held: list[Held] = []
        self.exits: dict[int, Callable[[], object]] = {}  # by thread

    def _prepare(self, task: object) -> Held:
        ttl, wait, min_interval, expect_every = (None if each is None else _seconds(each) for each in self._durations)
        terms = Terms(os.path.abspath(self._path), ttl or 0, min_interval=min_interval, expect_every=expect_every)
        return Held(terms, inf if wait is None else wait, task)

    def __enter__(self) -> Lock:
        held = self._prepare(None)
        if leave := self.exits.pop(threading.get_ident(), lambda: None)():
            held.backstop.run_when_dropped(leave)
        del leave  # or a traceback would keep it
        try:
            while (seconds := _begin(held.try_once).result()) is not None:
                time.sleep(seconds)
            self._held.append(held)
            return Lock(held.lease)
        except BaseException:
            try:  # not `suppress`, which is Python code in which a signal could strike
                held.backstop.run()
            except RuntimeError:  # there is no thread to spare
                pass
            raise

    def leave(self, kind: object, error: BaseException | None, traceback: object) -> None:
        held = self._held.pop()
        try:
            if held.needs_ending:
                _begin(functools.partial(held.end, _failure(error))).result()
        except LockError:
            raise
        except BaseException:
            held.backstop.run()
            raise
        held.backstop.cancel()

    __exit__ = _Exit()

    async def __aenter__(self) -> Lock:
        import asyncio

        held = self._prepare(asyncio.current_task())
        held.backstop.run_at_exit()  # a signal can end the event loop without a word to this task
        try:
            while (seconds := await _in_a_thread(held.try_once)) is not None:
                await asyncio.sleep(seconds)
        except GeneratorExit:  # we may not await anything now
            if held.needs_ending:
                held.backstop.run()
            raise
        except BaseException as error:
            await _in_a_thread(functools.partial(held.end, error))
            raise
        self._held.append(held)
        lock = Lock(held.lease)
        held.backstop.cancel()  # a program that ends inside the block may have left work running
        return lock

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        held = self._held.pop()
        if held.needs_ending:
            held.backstop.run_at_exit()
            await _in_a_thread(functools.partial(held.end, _failure(error)))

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


def _begin(step: Callable[[], _T]) -> Call[_T]:
    try:
        return Call(step)
    except OSError as error:
        raise LockError(f"cannot start a thread: {error.strerror}") from error


def _failure(error: BaseException | None) -> BaseException | None:
    return None if isinstance(error, GeneratorExit) else error


async def _in_a_thread(step: Callable[[], _T]) -> _T:
    """The step runs to its end however often we are cancelled, and `asyncio.run` waits for that."""
    import asyncio

    def outcome() -> Call[_T]:
        call = _begin(step)  # it keeps any error, which nobody may be left to hear
        call.has_ended(within=None)
        return call

    return (await asyncio.shield(asyncio.get_running_loop().run_in_executor(None, outcome))).result()


def _seconds(value: Duration) -> float:
    if isinstance(value, str):
        return parse_duration(value)
    seconds = float(value) if isinstance(value, (int, float)) else value.total_seconds()
    if not seconds >= 0:
        raise ValueError(f"{value!r} is not a duration")
    return seconds
