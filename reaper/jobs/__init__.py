"""Locks that carry an owner and a heartbeat: `reaper.hold` here, `reaper run` in job.py."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING

from reaper.jobs.errors import LockBusy, LockError, LockLost
from reaper.jobs.lease import Lease
from reaper.linux import processes
from reaper.text import parse_duration

if TYPE_CHECKING:
    from datetime import timedelta

__all__ = ["Lock", "LockBusy", "LockError", "LockLost", "hold"]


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


@contextmanager
def hold(
    path: str | os.PathLike[str], *, ttl: "float | str | timedelta" = "5m", wait: "float | str | timedelta" = 0
) -> Iterator[Lock]:
    """Hold the lock at `path` for the length of a `with` block, with a heartbeat from a background thread.

    `ttl` is how long other hosts wait for a heartbeat, and `wait` how long to wait for a busy lock: seconds, a
    timedelta, or text such as "90s". A stale lock in the way is removed and journalled.

    Raises LockBusy if someone else has the lock, and LockError if it cannot be taken or released.
    """
    lease, pid = Lease(os.fspath(path), _seconds(ttl)), os.getpid()
    owner = {"pid": pid, "start_ticks": processes.start_ticks(pid), "command": " ".join(sys.argv)[:500]}
    lease.acquire(owner, _seconds(wait))
    try:
        lease.keep_alive()
        yield Lock(lease)
    except BaseException:
        if os.getpid() == pid:  # a forked child does not own it
            with suppress(LockError):  # the caller's own error matters more
                lease.release()
        raise
    if os.getpid() == pid:
        lease.release()


def _seconds(value: "float | str | timedelta") -> float:
    if isinstance(value, str):
        return parse_duration(value)
    seconds = float(value) if isinstance(value, int | float) else value.total_seconds()
    if not seconds >= 0:
        raise ValueError(f"{value!r} is not a duration")
    return seconds
