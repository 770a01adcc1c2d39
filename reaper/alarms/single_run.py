"""Tell of the problems that one run of `--once` meets. Only a new one is printed, so that cron mails it once."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection
from contextlib import suppress
from functools import partial

from reaper.alarms import housekeeping, on_problem
from reaper.alarms.delivery import Delivery
from reaper.alarms.on_problem import ProblemsOfAWatch
from reaper.alarms.outbox import Outbox
from reaper.background import Call
from reaper.hooks import Hooks
from reaper.model import Config, Reason
from reaper.status import problems
from reaper.status.lock_status import LockStatus
from reaper.status.problems import About, Problem, ProblemKind
from reaper.status.watch_status import WatchStatus

_HOUSEKEEPING_TIME = 2.0


class ProblemsOfOneRun:
    def __init__(self, config: Config, hooks: Hooks, is_quiet: bool, is_at_a_terminal: bool) -> None:
        self._config = config
        self._hooks = hooks
        self._outbox = Outbox(config.name)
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
        of_jobs = [problem for job in watch.jobs for problem in job.problems]
        found = [*self._found[watch.path], *of_jobs, *watch.blindness]
        unjudged = self._unjudged | {job.path for job in watch.jobs if job.lacks_a_daemon}
        new = []
        if watch.path in self._watches:
            of_the_watch = ProblemsOfAWatch(self._watches[watch.path], found, not watch.unreadable, unjudged)
            new = on_problem.update(of_the_watch, self._config, self._outbox)
        new_ones = {(problem.kind, problem.path) for problem in new}
        for problem in found:
            self._tell_of(problem, is_new=(problem.kind, problem.path) in new_ones)
        for problem in watch.problems:
            problem.log(echo=self._is_at_a_terminal or watch.has_failed)

    def _tell_of(self, problem: Problem, is_new: bool) -> None:
        if problem.kind is ProblemKind.BLIND:  # an error, for which every run fails
            problem.log(echo=True)
        elif is_new or problem.kind not in (ProblemKind.STUCK, ProblemKind.LEFT_BEHIND):
            has_no_line_of_its_own = self._is_at_a_terminal and problem.kind.traits.about is About.JOB
            is_printed = is_new or has_no_line_of_its_own
            problem.log(echo=is_printed and not self._is_quiet, fallback=is_printed)

    def finish(self, watches: Collection[str]) -> None:
        """Run the hooks. `watches` are the paths of those that are still there."""
        if self._config.dry_run:
            return
        if not self._config.is_resolving:
            on_problem.end_those_of_gone_watches(watches, self._outbox)
        delivery = Delivery(self._outbox, self._hooks)
        delivery.begin_a_round(self._config)
        delivery.wait()
        with suppress(OSError):  # short of threads
            Call(partial(housekeeping.tidy_the_store, self._config)).has_ended(within=_HOUSEKEEPING_TIME)
        for problem in problems.unsaved_state():
            problem.log(echo=self._is_at_a_terminal)
