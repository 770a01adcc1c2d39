"""Tell of the problems that one run of `--once` meets. Only a new one is printed, so that cron mails it once."""

from __future__ import annotations

from collections import defaultdict

from reaper.alarms.on_problem import Alarms
from reaper.hooks import Hooks
from reaper.model import Config, Reason
from reaper.status.lock_status import LockStatus
from reaper.status.problems import Problem, ProblemKind
from reaper.status.watch_status import WatchStatus


class ProblemsOfOneRun:
    def __init__(self, config: Config, hooks: Hooks, is_quiet: bool, is_at_a_terminal: bool) -> None:
        self._config = config
        self._hooks = hooks
        self._is_quiet = is_quiet
        self._is_at_a_terminal = is_at_a_terminal
        self._watches = {watch.path: watch for watch in config.watches}
        self._found: dict[str, list[Problem]] = defaultdict(list)
        self._unjudged: set[str] = set()

    def note(self, watch: str, lock: LockStatus) -> None:
        if lock.reason in (Reason.CHANGED, Reason.ERROR):
            self._unjudged.add(lock.path)
        if lock.kind_to_log in (None, ProblemKind.STALE) or lock.problem is None:  # a dry run logs those itself
            return
        if lock.problem.kind is ProblemKind.FAILED:
            lock.problem.log(echo=True)
        else:
            self._found[watch].append(lock.problem)

    def tell(self, watch: WatchStatus) -> None:
        overdue = [job.problem for job in watch.jobs if job.problem]
        found = [*self._found[watch.path], *overdue, *watch.blindness]
        new = []
        if watch.path in self._watches:
            alarms = Alarms(self._watches[watch.path], self._config, self._hooks)
            new = alarms.update(found, is_complete=not watch.unreadable, unjudged=self._unjudged)
        new_ones = {(problem.kind, problem.path) for problem in new}
        for problem in found:
            self._tell_of(problem, is_new=(problem.kind, problem.path) in new_ones)
        for problem in watch.problems:
            problem.log(echo=self._is_at_a_terminal or watch.has_failed)

    def _tell_of(self, problem: Problem, is_new: bool) -> None:
        if problem.kind is ProblemKind.BLIND:  # an error, for which every run fails
            problem.log(echo=True)
        elif is_new or problem.kind is not ProblemKind.STUCK:
            has_no_line_of_its_own = self._is_at_a_terminal and problem.kind is ProblemKind.JOB_OVERDUE
            is_printed = is_new or has_no_line_of_its_own
            problem.log(echo=is_printed and not self._is_quiet, fallback=is_printed)
