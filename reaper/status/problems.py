"""The kinds of problem. This one table has the severity, the sentence and the journal event of each."""

from __future__ import annotations

from enum import Enum, IntEnum, auto, unique

from reaper import journal
from reaper.compat import NamedTuple
from reaper.journal import Event, Fields
from reaper.runs import job_name
from reaper.state import store
from reaper.status.causes import Cause


class Severity(IntEnum):
    OK = 0
    WARNING = 1
    CRITICAL = 2


class About(Enum):
    LOCK = auto()
    JOB = auto()
    WATCH = auto()
    ACCESS = auto()  # to a watch


class Traits(NamedTuple):
    about: About
    severity: Severity
    counted_as: str = ""  # in the health line; without it, the problem does not fail the health check
    event: Event | None = None  # without one, it is not journalled
    alarm: str = ""  # its `REAPER_PROBLEM`; with one, it runs `on_problem`
    sentence: str = "{why}"
    plural: str = ""


@unique
class ProblemKind(Enum):
    """In the order of the health line."""

    BLIND = Traits(About.ACCESS, Severity.CRITICAL, "blind watch", Event.BLIND, "blind", plural="blind watches")
    STALE = Traits(
        About.LOCK, Severity.CRITICAL, "stale lock", Event.WOULD_REAP, sentence="dry run: would reap {path}: {why}"
    )
    UNFINISHED_REMOVAL = Traits(
        About.WATCH,
        Severity.CRITICAL,
        "unfinished removal",
        Event.PROBLEM,
        sentence="{name} holds a removal that no reaper has finished; can it write its log?",
    )
    CRASH_LOOP = Traits(
        About.LOCK,
        Severity.CRITICAL,
        "crash loop",
        Event.CRASH_LOOP,
        "crash-loop",
        "{path} is {cause}; {why}. Next step: {step}",
    )
    JOB_OVERDUE = Traits(
        About.JOB,
        Severity.CRITICAL,
        "overdue job",
        Event.JOB_OVERDUE,
        "job-overdue",
        "{path} is overdue, {cause}; {why}. Next step: {step}",
    )
    CRASHING = Traits(
        About.JOB,
        Severity.CRITICAL,
        "crashing job",
        Event.CRASH_LOOP,
        "crashing",
        "{path} is {cause}. Next step: {step}",
    )
    NO_DAEMON = Traits(
        About.JOB, Severity.CRITICAL, "rule that lacks its daemon", plural="rules that lack their daemon"
    )
    FAILED = Traits(About.LOCK, Severity.CRITICAL, "unreadable lock", Event.FAILED, sentence="{path}: {why}")
    STUCK = Traits(
        About.LOCK,
        Severity.WARNING,
        "stuck lock",
        Event.LONG_HELD,
        "stuck",
        "{path} is stuck, and may have blocked others for {blocked_for}, {cause}; {why}. Next step: {step}",
    )
    LONG_HELD = Traits(
        About.LOCK,
        Severity.WARNING,
        "long-held lock",
        Event.LONG_HELD,
        "long-held",
        "{path} has blocked others for {blocked_for}, {cause}; {why}. Next step: {step}",
    )
    SILENT_HOST = Traits(
        About.WATCH,
        Severity.WARNING,
        "silent host with locks",
        Event.PROBLEM,
        sentence="{name} holds locks, but its reaper is silent; if that host is gone, use `reaper clear --host`",
        plural="silent hosts with locks",
    )
    STOP_FILE = Traits(
        About.WATCH,
        Severity.WARNING,
        "STOP file",
        Event.PROBLEM,
        sentence="{name} stops the jobs of `reaper run`; remove that file to resume them",
    )
    PAUSED_WATCH = Traits(
        About.WATCH,
        Severity.WARNING,
        "paused watch",
        Event.PROBLEM,
        sentence="a PAUSE file stops reaping",
        plural="paused watches",
    )
    PAUSED_LOCK = Traits(
        About.WATCH,
        Severity.WARNING,
        "paused lock",
        Event.PROBLEM,
        sentence="{name} is paused; `reaper resume` ends that",
    )
    UNSAVED_STATE = Traits(
        About.WATCH,
        Severity.WARNING,
        "state directory that cannot be written",
        Event.PROBLEM,
        sentence="it cannot be written, so what the reaper learns now is lost at a reboot; see `df {name}`",
    )
    NO_WATCHES = Traits(About.WATCH, Severity.WARNING, "config that watches nothing")
    # Its job ended well, and it may be no lock. That is worth a line in the journal, and no alarm.
    LEFT_BEHIND = Traits(About.LOCK, Severity.WARNING, event=Event.PROBLEM, sentence="{path}: {why}. Next step: {step}")
    # Nothing here will free it, but it has not blocked others for long, or it is for its own host to report.
    NOT_FREED_HERE = Traits(About.LOCK, Severity.WARNING)
    # Such as hosts with different rules, or a missing capability.
    SETUP = Traits(About.WATCH, Severity.WARNING, event=Event.PROBLEM)

    def __init__(self, *traits: object) -> None:
        self.traits: Traits = self._value_


ALARM_KINDS = {kind.traits.alarm: kind for kind in ProblemKind if kind.traits.alarm}


class Problem(NamedTuple):
    kind: ProblemKind
    path: str  # of the lock or the watch
    sentence: str = ""
    details: Fields | None = None  # further fields for the journal
    holder_key: str = ""  # another holder of the same lock is a new problem
    name: str = ""  # the file or host that it is about, within a watch

    @property
    def is_of_a_watch(self) -> bool:
        return self.kind.traits.about in (About.WATCH, About.ACCESS)

    @property
    def message(self) -> str:
        return f"{self.path}: {self.sentence}" if self.is_of_a_watch else self.sentence

    @property
    def key_fields(self) -> Fields:
        """The fields that its beginning and its end have in common."""
        alarm = self.kind.traits.alarm or None
        if self.is_of_a_watch:
            return {"WATCH": self.path, "PROBLEM": alarm}
        return {"LOCK": self.path, "JOB": job_name(self.path), "PROBLEM": alarm}

    @property
    def fields(self) -> Fields:
        return {**(self.details or {}), **self.key_fields}

    def log(self, echo: bool = False, fallback: bool = True) -> None:
        if event := self.kind.traits.event:
            journal.log(event, self.message, self.fields, echo, fallback)


def unsaved_state() -> list[Problem]:
    home = store.unwritable_home()
    return [of_watch(ProblemKind.UNSAVED_STATE, home, home)] if home else []


def cause_fields(cause: Cause, step: str) -> Fields:
    return {"CAUSE": cause.condition, "WHY": cause.why, "NEXT_STEP": step}


def of_watch(kind: ProblemKind, watch: str, name: str = "", why: str = "") -> Problem:
    return Problem(kind, watch, kind.traits.sentence.format(name=name, why=why), name=name)


def blind(watch: str, why: str) -> Problem:
    return of_watch(ProblemKind.BLIND, watch, f"{watch}: {why}", why)


def setup(watch: str, why: str) -> Problem:
    return of_watch(ProblemKind.SETUP, watch, why=why)
