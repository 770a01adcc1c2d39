"""What a sweep found in one watch: its counts, its jobs and its hosts."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from math import inf
from typing import NamedTuple

from reaper.expected_runs import JobRecord
from reaper.model import Action, Judgement, Outcome, Reason
from reaper.status import time_limits

REAP_REASONS = (Reason.OWNER_EXITED, Reason.PID_REUSED, Reason.REBOOTED, Reason.EXPIRED, Reason.CLEARED)


class Host(NamedTuple):
    """One that has a beacon or a lock in a shared directory."""

    watch: str
    name: str
    version: str | None = None  # of its reaper
    silent_for: float | None = None  # None if it has no beacon
    is_up: bool = False
    only_observes: bool = False
    locks: int = 0  # without those that expire by their own TTL

    @property
    def is_silent_with_locks(self) -> bool:
        return self.silent_for is not None and not self.is_up and self.locks > 0


class Summary:
    """What one sweep left behind, and the reaps and failures up to now."""

    def __init__(self, earlier: Summary | None = None) -> None:
        self.events: Counter[Reason] = earlier.events if earlier else Counter()
        self.states: Counter[str] = Counter()
        self.long_held = self.stuck = 0
        self.oldest = 0.0
        self.unreadable = ""  # why
        self.problems: list[str] = []
        self.jobs: list[JobRecord] = []
        self.stops: list[str] = []  # STOP files
        self.unfinished: list[str] = []  # claims that have stood for long
        self.paused_locks: list[str] = []
        self.hosts: list[Host] = []
        self.paused = self.failed = False
        self.unmatched = 0
        self.finished: float | None = None

    @property
    def reaps(self) -> int:
        return sum(self.events[reason] for reason in REAP_REASONS)

    def count_events(self, outcomes: Iterable[Outcome]) -> None:
        for outcome in outcomes:
            if outcome.action is Action.REAPED or outcome.reason is Reason.ERROR:
                self.events[outcome.reason] += 1

    def count_locks(self, outcomes: Iterable[Outcome]) -> None:
        for outcome in outcomes:
            _, action, reason, judgement = outcome[:4]
            if action is Action.REAPED or reason is Reason.CHANGED:
                continue
            if action is Action.KEPT and reason is not Reason.CLAIM_BUSY:
                self.states[reason] += 1
            else:
                self.states["stale" if judgement else "failed"] += 1
            if judgement and not time_limits.blocks_nobody(judgement):
                self._count_blocker(judgement, is_held=reason is Reason.HELD)

    def _count_blocker(self, judgement: Judgement, is_held: bool) -> None:
        if time_limits.is_long_held(judgement):
            self.long_held += 1
            self.stuck += time_limits.never_goes(judgement)
        if not is_held:
            self.oldest = max(self.oldest, judgement.evidence.age or 0.0)
        elif judgement.rule.warn_after not in (None, inf):  # or a service that holds its pid file would count
            self.oldest = max(self.oldest, time_limits.blocking(judgement) or 0.0)

    def as_unreadable(self, why: str) -> Summary:
        summary = Summary(self)
        summary.unreadable = why
        return summary
