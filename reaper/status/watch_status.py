"""What a sweep has found in one watch: the counts of its locks, its jobs, its hosts and its own problems."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from math import inf

from reaper.compat import NamedTuple
from reaper.model import Action, Judgement, Reason
from reaper.status import problems, time_limits
from reaper.status.job_status import JobStatus
from reaper.status.lock_status import LockStatus
from reaper.status.problems import Problem, ProblemKind

REAP_REASONS = (Reason.OWNER_EXITED, Reason.PID_REUSED, Reason.REBOOTED, Reason.EXPIRED, Reason.CLEARED)


class HostStatus(NamedTuple):
    """Of a host that has a beacon or a lock in a shared directory."""

    watch: str
    name: str
    version: str | None = None  # of its reaper
    silent_for: float | None = None  # None if it has no beacon
    is_up: bool = False
    only_observes: bool = False
    locks: int = 0  # without those that expire by their own TTL

    @property
    def state(self) -> str:
        if self.silent_for is None:
            return "no reaper"
        if not self.is_up:
            return "silent"
        return "observing" if self.only_observes else "up"

    @property
    def is_silent_with_locks(self) -> bool:
        return self.silent_for is not None and not self.is_up and self.locks > 0


class LockCounts:
    """Of the locks that one sweep has left."""

    def __init__(self) -> None:
        self.by_state: Counter[str] = Counter()
        self.long_held = 0
        self.stuck = 0
        self.oldest = 0.0

    def add(self, locks: Iterable[LockStatus]) -> None:
        for lock in locks:
            if lock.action is Action.REAPED or lock.reason is Reason.CHANGED:
                continue
            if lock.action is Action.KEPT and lock.reason is not Reason.CLAIM_BUSY:
                self.by_state[lock.reason] += 1
            else:
                self.by_state["stale" if lock.judgement else "failed"] += 1
            if lock.judgement and not time_limits.blocks_nobody(lock.judgement):
                self._add_a_blocker(lock, lock.judgement)

    def add_live(self, count: int, oldest: float) -> None:
        if count:
            self.by_state[Reason.OWNER_ALIVE] += count
            self.oldest = max(self.oldest, oldest)

    def _add_a_blocker(self, lock: LockStatus, judgement: Judgement) -> None:
        self.long_held += lock.is_long_held
        self.stuck += lock.is_stuck
        if lock.reason is not Reason.HELD:
            self.oldest = max(self.oldest, judgement.evidence.age or 0.0)
        elif judgement.rule.warn_after not in (None, inf):  # or a service that holds its pid file would count
            self.oldest = max(self.oldest, lock.blocked_for or 0.0)


class Removals:
    """The reaps and the failures in one watch, over all sweeps."""

    def __init__(self) -> None:
        self.by_reason: Counter[Reason] = Counter()

    def add(self, locks: Iterable[LockStatus]) -> None:
        for lock in locks:
            if lock.action is Action.REAPED or lock.reason is Reason.ERROR:
                self.by_reason[lock.reason] += 1

    @property
    def reaps(self) -> int:
        return sum(self.by_reason[reason] for reason in REAP_REASONS)


class WatchStatus(NamedTuple):
    path: str
    removals: Removals
    locks: LockCounts
    unreadable: str = ""  # why
    problems: Sequence[Problem] = ()  # of the watch itself, while it can be read
    jobs: Sequence[JobStatus] = ()
    hosts: Sequence[HostStatus] = ()
    unmatched: int = 0  # entries that are no locks
    has_failed: bool = False  # to write its beacon, or to read its clock
    swept_at: float | None = None

    @classmethod
    def unswept(cls, path: str, removals: Removals | None = None, unreadable: str = "") -> WatchStatus:
        return cls(path, removals or Removals(), LockCounts(), unreadable)

    @property
    def blindness(self) -> list[Problem]:
        return [problems.blind(self.path, self.unreadable)] if self.unreadable else []

    def count(self, *kinds: ProblemKind) -> int:
        return sum(problem.kind in kinds for problem in self.problems)
