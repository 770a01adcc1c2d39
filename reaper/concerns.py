"""What an outcome is worth a journal entry for, short of a reap."""

from typing import NamedTuple

from reaper import journal, wording
from reaper.findings import Action, Outcome
from reaper.journal import Event, Fields
from reaper.lock import Reason
from reaper.text import duration


class Concern(NamedTuple):
    event: Event
    message: str
    fields: Fields

    def log(self, echo: bool = False) -> None:
        journal.log(self.event, self.message, self.fields, echo)


def event_for(outcome: Outcome) -> Event | None:
    finding = outcome.finding
    if outcome.action is Action.FAILED:
        return Event.FAILED
    if outcome.action is Action.WOULD_REAP:
        return Event.WOULD_REAP
    if outcome.action is Action.KEPT and finding:
        # Of an overdue lock, only the owner's host warns.
        overdue = outcome.reason is Reason.OVERDUE and finding.evidence.owner.reason is not Reason.FOREIGN_HOST
        if overdue or finding.is_long_held:
            return Event.LONG_HELD
    return None


def about_lock(event: Event, outcome: Outcome) -> Concern:
    finding, subject = outcome.finding, outcome.path
    if event is Event.WOULD_REAP:
        subject = f"dry run: would reap {subject}"
    elif event is Event.LONG_HELD and finding and finding.blocking:
        subject += f" has blocked others for {duration(finding.blocking)}"
    return Concern(event, f"{subject}: {wording.why(outcome)}", wording.fields(outcome.path, finding, outcome.reason))


def about_watch(event: Event, path: str, problem: str) -> Concern:
    return Concern(event, f"{path}: {problem}", {"WATCH": path})
