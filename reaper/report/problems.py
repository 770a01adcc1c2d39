"""What is worth a journal entry, short of a reap."""

from __future__ import annotations

from typing import NamedTuple

from reaper.model import Action, Judgement, Outcome, Reason
from reaper.report import attention, journal, wording
from reaper.report.journal import Event, Fields
from reaper.report.summary import JobRecord
from reaper.text import duration


class Problem(NamedTuple):
    event: Event
    message: str
    fields: Fields

    def log(self, echo: bool = False) -> None:
        journal.log(self.event, self.message, self.fields, echo)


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
        if overdue or attention.is_long_held(judgement):
            return Event.LONG_HELD
    return None


def id_of(judgement: Judgement) -> str:
    """Its inode, and its last sign of life."""
    return f"{judgement.snapshot.inode:x}-{round(judgement.snapshot.changed * 1e6):x}"


def about_lock(event: Event, outcome: Outcome) -> Problem:
    judgement, subject = outcome.judgement, outcome.path
    if event is Event.WOULD_REAP:
        subject = f"dry run: would reap {subject}"
    elif event is Event.LONG_HELD and judgement and (blocked_for := attention.blocking(judgement)):
        subject += f" {'is stuck, and may have' if attention.never_goes(judgement) else 'has'} blocked others for "
        subject += duration(blocked_for)
    fields = wording.fields(outcome.path, judgement, outcome.reason)
    if judgement and (attention.is_stuck(judgement) or event is Event.WOULD_REAP):
        fields["ID"] = id_of(judgement)
    return Problem(event, f"{subject}: {wording.why(outcome)}", fields)


def about_job(job: JobRecord) -> Problem:
    return Problem(Event.JOB_OVERDUE, f"{job.path}: {wording.how_it_goes(job)}", {"LOCK": job.path})


def about_watch(event: Event, path: str, problem: str) -> Problem:
    return Problem(event, f"{path}: {problem}", {"WATCH": path})


class OpenProblems:
    """The daemon logs a problem when it begins and when it ends, not on every sweep."""

    def __init__(self) -> None:
        self.open: dict[str, tuple[Problem, object]] = {}

    def begin(self, key: str, problem: Problem, subject: object = None) -> None:
        """Another `subject` under the same key, such as the next holder of a lock, is a new problem."""
        known = self.open.get(key)
        if known is None or (known[0].event, known[1]) != (problem.event, subject):
            self.open[key] = problem, subject
            problem.log()

    def end(self, key: str, message: str) -> None:
        known = self.open.pop(key, None)
        if known:
            where = {name: value for name, value in known[0].fields.items() if name in ("LOCK", "WATCH")}
            journal.log(Event.RESOLVED, message, where)
