"""A cron job as plain data, and what can be wrong with one."""

from __future__ import annotations

import re

from reaper.compat import NamedTuple, StrEnum
from reaper.cron import installed
from reaper.status.next_steps import Step
from reaper.status.problems import Severity


class Fault(NamedTuple):
    """Why a job does not run."""

    why: str
    remedy: str = ""  # a command


class CronJob(NamedTuple):
    """One job: a line of a crontab, or a script in a directory such as cron.daily."""

    file: str
    line: int | None  # None for a script in cron.daily or its like
    user: str
    schedule: str
    command: str  # as it is written
    settings: tuple[tuple[str, str], ...] = ()
    lead: str = ""  # what stands before the command
    has_all_settings: bool = True  # or its crontab has more than are kept
    ends_in_crlf: bool = False
    ignored: Fault | None = None  # by cron

    @property
    def place(self) -> str:
        return f"{self.file}:{self.line}" if self.line else self.file

    @property
    def written_parts(self) -> tuple[str, str]:
        """The command up to the first bare %, and the rest, which cron gives to it as input."""
        if not self.line:
            return self.command, ""
        command = re.match(r"(?s)(?:\\.?|[^%])*", self.command)
        assert command
        return command[0], self.command[command.end() :]

    @property
    def for_the_shell(self) -> str:
        escapes = ("\\%", "\\\\") if installed.cron().is_debians else ("\\%",)
        return re.sub(r"\\.", lambda pair: pair[0][1] if pair[0] in escapes else pair[0], self.written_parts[0])


class JobProblem(StrEnum):
    IGNORED = "ignored"
    CANNOT_START = "cannot-start"
    RUNS_TWICE = "runs-twice"
    SHARES_LOCK = "shares-lock"
    PARTLY_GUARDED = "partly-guarded"
    LOCK = "lock"
    CRASHING = "crashing"
    OVERDUE = "overdue"


class Finding(NamedTuple):
    """One thing that there is to say of a job."""

    severity: Severity
    state: str  # in the few words that fit a table
    next_step: Step
    problem: JobProblem | None = None
    why: str = ""
