"""The counts of one watch."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable

from reaper.model import Action, Host, JobRecord, Outcome, Reason

REAP_REASONS = (Reason.OWNER_EXITED, Reason.PID_REUSED, Reason.REBOOTED, Reason.EXPIRED, Reason.CLEARED)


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
            kept = action is Action.KEPT and reason is not Reason.CLAIM_BUSY
            self.states[reason if kept else "stale" if judgement else "failed"] += 1
            if judgement and not judgement.blocks_nobody:
                if judgement.is_long_held:
                    self.long_held += 1
                    self.stuck += judgement.never_goes
                # The search for a holder is made only where warn_after asks for it.
                age = (
                    judgement.rule.warn_after and judgement.blocking
                    if reason is Reason.HELD
                    else judgement.evidence.age
                )
                if age and age > self.oldest:
                    self.oldest = age

    def as_unreadable(self, why: str) -> Summary:
        summary = Summary(self)
        summary.unreadable = why
        return summary
