"""A job's runs. A job is named after its lock, and a run is one hold of that lock.

How a run went comes from its job's exit status, and never from the mere fact that its lock went or was opened.
"""

from __future__ import annotations

import os
import re
import signal

from reaper.compat import NamedTuple, StrEnum

_LOCK_ENDING = r"(?i)[._-](lock|lck|pid|lockdir|lockfile|pidfile|lk)(\.d)?\Z"
# A shell, and flock(1), exit with 128 plus the signal that killed their command.
_FATAL_SIGNALS = (signal.SIGKILL, signal.SIGSEGV, signal.SIGABRT, signal.SIGBUS)
_SIGNAL_NAMES = {each.value: each.name for each in signal.Signals}
_REQUESTS_TO_STOP = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)


def job_name(lock_path: str) -> str:
    """Return the lock's name without its ending. One that is called just `lock` has its directory's."""
    directory, name = os.path.split(lock_path)
    if name.lower().lstrip(".") in ("lock", "pid"):
        return os.path.basename(directory) or name
    return re.sub(_LOCK_ENDING, "", name) or name


class RunOutcome(StrEnum):
    FINISHED = "finished"
    FAILED = "failed"
    KILLED = "killed"


class Ending(NamedTuple):
    """How a run ended."""

    status: int  # as from wait(2); 0 also for a job that released its lock, and whose exit we did not see

    @property
    def signal(self) -> int | None:
        if os.WIFSIGNALED(self.status):
            return os.WTERMSIG(self.status)
        passed_on = os.WEXITSTATUS(self.status) - 128
        return passed_on if passed_on in _FATAL_SIGNALS else None

    @property
    def exit_status(self) -> int:
        """As a shell would give it."""
        return 128 + self.signal if self.signal else os.WEXITSTATUS(self.status)

    @property
    def outcome(self) -> RunOutcome:
        if self.signal:
            return RunOutcome.KILLED
        return RunOutcome.FAILED if self.status else RunOutcome.FINISHED

    @property
    def was_asked_to_stop(self) -> bool:
        return self.exit_status - 128 in _REQUESTS_TO_STOP

    def __str__(self) -> str:
        if self.signal:
            return f"killed ({_SIGNAL_NAMES.get(self.signal, f'signal {self.signal}')})"
        return f"failed (exit status {self.exit_status})" if self.status else "finished"


class Run(NamedTuple):
    lock: str
    ending: Ending
    ended: float  # by the wall clock
    seconds: float | None  # unless it began before we watched
    left_its_lock: bool = False
    is_wrapped: bool = False  # by `reaper run`, which journals it itself

    @property
    def is_a_crash(self) -> bool:
        """Many a job exits with 1 when there is nothing to do, but then it does release its lock."""
        outcome = self.ending.outcome
        return outcome is RunOutcome.KILLED or (outcome is RunOutcome.FAILED and self.left_its_lock)
