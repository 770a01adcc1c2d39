"""What was found out about a lock, and what was done about it."""

from enum import StrEnum
from typing import NamedTuple

from reaper.judge.verdict import Evidence, Verdict
from reaper.model import Contents, Reason, Snapshot
from reaper.rules import Rule

_NO_RECORD = Contents("")


class Judgement(NamedTuple):
    name: str
    rule: Rule
    snapshot: Snapshot
    evidence: Evidence
    verdict: Verdict
    holder: int | None = None  # of its kernel lock
    blocking: float | None = None  # for how long it has kept others out

    @property
    def record(self) -> Contents:
        """What the lock says, which for a unrecognised is nothing."""
        reading = self.evidence.reading
        return reading if isinstance(reading, Contents) else _NO_RECORD

    @property
    def is_long_held(self) -> bool:
        limit = self.rule.warn_after
        return limit is not None and self.blocking is not None and self.blocking > limit


class Action(StrEnum):
    REAPED = "reaped"
    WOULD_REAP = "would-reap"
    KEPT = "kept"
    FAILED = "failed"


class Outcome(NamedTuple):
    path: str
    action: Action
    reason: Reason
    judgement: Judgement | None = None
    error: str = ""


class History:
    """What the daemon remembers of a path from one look to the next. Times are monotonic."""

    __slots__ = (
        "awaited",
        "holder",
        "holder_since",
        "kernel_locked",
        "life_at_exit",
        "seen_alive",
        "since",
        "state",
        "ticks",
    )

    def __init__(self, kernel_locked: bool = False) -> None:
        self.state: int | None = None
        self.since = 0.0
        self.ticks: int | None = None  # of the owner that was seen alive while the lock was in this state
        self.awaited: Judgement | None = None  # the last one, while a pidfd says that its live owner has not exited
        self.holder: tuple[int, int | None] | None = None
        self.holder_since = 0.0
        self.seen_alive = False
        self.life_at_exit: float | None = None
        self.kernel_locked = kernel_locked

    def observe(self, snapshot: Snapshot, pid: int | None, now: float) -> None:
        state = hash((snapshot, pid))
        if state != self.state:
            self.state, self.since, self.ticks, self.awaited = state, now, None, None
        if (snapshot.inode, pid) != self.holder:
            self.holder, self.holder_since = (snapshot.inode, pid), now
            self.seen_alive, self.life_at_exit = False, None
