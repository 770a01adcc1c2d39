"""What is worth a journal entry, short of a reap."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from reaper import journal
from reaper.expected_runs import JobRecord
from reaper.journal import Event, Fields
from reaper.model import Action, Judgement, Outcome, Reason
from reaper.status import advice, time_limits, wording
from reaper.text import duration


class Problem(NamedTuple):
    event: Event
    message: str
    fields: Fields
    subject: str = ""  # another under the same path, such as the next holder of a lock, is a new problem

    @property
    def kind(self) -> str:
        """Empty unless somebody should hear of it at once."""
        return str(self.fields.get("PROBLEM", ""))

    @property
    def path(self) -> str:
        return str(self.fields.get("LOCK") or self.fields["WATCH"])

    def log(self, echo: bool = False, fallback: bool = True) -> None:
        journal.log(self.event, self.message, self.fields, echo, fallback)


def event_for(outcome: Outcome) -> Event | None:
    judgement = outcome.judgement
    if outcome.action is Action.FAILED:
        return Event.FAILED
    if outcome.action is Action.WOULD_REAP:
        return Event.WOULD_REAP
    if outcome.reason is Reason.CRASH_LOOP:
        return Event.CRASH_LOOP
    if outcome.action is Action.KEPT and judgement and outcome.reason is not Reason.CHANGED:
        # Of an overdue lock, only the owner's host warns.
        overdue = outcome.reason is Reason.OVERDUE and judgement.evidence.owner.reason is not Reason.FOREIGN_HOST
        if overdue or time_limits.is_long_held(judgement):
            return Event.LONG_HELD
    return None


def id_of(judgement: Judgement) -> str:
    """Its inode, and its last sign of life."""
    return f"{judgement.snapshot.inode:x}-{round(judgement.snapshot.changed * 1e6):x}"


def about_lock(event: Event, outcome: Outcome, config_file: str | None = None) -> Problem:
    judgement, path, why = outcome.judgement, outcome.path, wording.why(outcome)
    fields = wording.fields(path, judgement, outcome.reason)
    if judgement is None:
        return Problem(event, f"{path}: {why}", fields)
    if event is Event.WOULD_REAP or time_limits.is_stuck(judgement):
        fields["ID"] = id_of(judgement)
    if event is Event.WOULD_REAP:
        return Problem(event, f"dry run: would reap {path}: {why}", fields)
    subject = _subject_of(judgement)
    if event is Event.FAILED:
        return Problem(event, f"{path}: {why}", fields, subject=subject)
    is_stuck, step = "ID" in fields, advice.next_step(outcome, config_file)
    if event is Event.LONG_HELD and (blocked_for := time_limits.blocking(judgement)):
        path += f" {'is stuck, and may have' if is_stuck else 'has'} blocked others for {duration(blocked_for)}"
    fields |= {"PROBLEM": "stuck" if is_stuck else event.label, "NEXT_STEP": step}
    return Problem(event, f"{path}: {why}. Next step: {step}", fields, subject)


def _subject_of(judgement: Judgement) -> str:
    """A heartbeat changes a lock that is recognised, and makes it no other."""
    if judgement.contents.format or judgement.holder:
        return f"{judgement.snapshot.inode:x}-{judgement.holder or judgement.contents.pid}"
    return id_of(judgement)


def about_job(job: JobRecord) -> Problem:
    fields = {"LOCK": job.path, "PROBLEM": Event.JOB_OVERDUE.label}
    return Problem(Event.JOB_OVERDUE, f"{job.path}: {wording.how_it_goes(job)}", fields)


def about_watch(event: Event, path: str, problem: str) -> Problem:
    fields = {"WATCH": path, "PROBLEM": event.label} if event is Event.BLIND else {"WATCH": path}
    return Problem(event, f"{path}: {problem}", fields)


class OpenProblems:
    """The daemon logs a problem when it begins and when it ends, not on every sweep."""

    def __init__(self, on_change: Callable[[], None] = lambda: None) -> None:
        self.open: dict[str, Problem] = {}
        self._on_change = on_change

    def has(self, key: str, event: Event, judgement: Judgement | None) -> bool:
        """Which spares the work of putting it into words."""
        known = self.open.get(key)
        if known is None or judgement is None:
            return False
        return (known.event, known.subject) == (event, _subject_of(judgement))

    def begin(self, key: str, problem: Problem) -> None:
        known = self.open.get(key)
        if known is None or (known.event, known.subject) != (problem.event, problem.subject):
            self.open[key] = problem
            problem.log()
            self._on_change()

    def end(self, key: str, message: str) -> None:
        if known := self.open.pop(key, None):
            where = {name: value for name, value in known.fields.items() if name in ("LOCK", "WATCH", "PROBLEM")}
            journal.log(Event.RESOLVED, message, where)
            self._on_change()
