"""What an outcome is worth a journal entry for, short of a reap."""

from typing import NamedTuple

from reaper.findings import Action, Outcome
from reaper.model import Reason
from reaper.report import journal, wording
from reaper.report.journal import Event, Fields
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
    if outcome.action is Action.KEPT and judgement:
        # Of an overdue lock, only the owner's host warns.
        overdue = outcome.reason is Reason.OVERDUE and judgement.evidence.owner.reason is not Reason.FOREIGN_HOST
        if overdue or judgement.is_long_held:
            return Event.LONG_HELD
    return None


def about_lock(event: Event, outcome: Outcome) -> Problem:
    judgement, subject = outcome.judgement, outcome.path
    if event is Event.WOULD_REAP:
        subject = f"dry run: would reap {subject}"
    elif event is Event.LONG_HELD and judgement and judgement.blocking:
        subject += f" has blocked others for {duration(judgement.blocking)}"
    return Problem(event, f"{subject}: {wording.why(outcome)}", wording.fields(outcome.path, judgement, outcome.reason))


def about_watch(event: Event, path: str, problem: str) -> Problem:
    return Problem(event, f"{path}: {problem}", {"WATCH": path})
