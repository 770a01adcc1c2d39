"""The errors of taking, holding and releasing a lock."""

from __future__ import annotations


class LockError(Exception):
    """A lock could not be taken or released. The message says why."""


class LockBusy(LockError):
    """Someone else has the lock."""

    def __init__(self, message: str, pid: int | None = None, host: str | None = None) -> None:
        super().__init__(message)
        self.pid = pid
        self.host = host


class LockLost(LockError):
    """The lock was taken away, or its heartbeat could not be written in time. Stop working."""


class LockNeedsAdmin(LockBusy):
    """Busy in a way that needs an admin. Skipping in silence would hide a job that can never run."""


class TooSoon(LockBusy):
    """A run began less than the minimum interval ago, so waiting for the lock is of no use."""
