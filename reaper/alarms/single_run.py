"""The problems that one run of `--once` meets. Only a new one is printed, so that cron mails it once."""

from __future__ import annotations

from reaper.alarms.on_problem import Alarms
from reaper.hooks import Hooks
from reaper.journal import Event
from reaper.model import Config, Outcome, Reason
from reaper.status import problems
from reaper.status.problems import Problem
from reaper.status.summary import Summary


class News:
    def __init__(self, config: Config, hooks: Hooks, is_quiet: bool, talkative: bool) -> None:
        self._config, self._hooks, self._is_quiet, self._talkative = config, hooks, is_quiet, talkative
        self._watches = {watch.path: watch for watch in config.watches}
        self._found: dict[str, list[Problem]] = {}
        self._unjudged: set[str] = set()

    def note(self, watch: str, outcome: Outcome, event: Event | None) -> None:
        if outcome.reason in (Reason.CHANGED, Reason.ERROR):
            self._unjudged.add(outcome.path)
        if event is Event.FAILED:
            problems.about_lock(event, outcome).log(echo=True)
        elif event and event is not Event.WOULD_REAP:
            self._found.setdefault(watch, []).append(problems.about_lock(event, outcome, self._config.file))

    def tell(self, watch: str, summary: Summary) -> None:
        found = [*self._found.get(watch, ()), *(problems.about_job(job) for job in summary.jobs if job.is_overdue)]
        if summary.unreadable:
            found.append(problems.about_watch(Event.BLIND, watch, summary.unreadable))
        new = set()
        if watch in self._watches:
            alarms = Alarms(self._watches[watch], self._config, self._hooks)
            new = {problem.message for problem in alarms.settle(found, not summary.unreadable, self._unjudged)}
        for problem in found:
            self._tell_of(problem, is_new=problem.message in new)

    def _tell_of(self, problem: Problem, is_new: bool) -> None:
        if problem.event is Event.BLIND:  # an error, for which every run fails
            problem.log(echo=True)
            return
        if is_new or problem.kind != "stuck":
            is_asked_for = self._talkative and problem.event is Event.JOB_OVERDUE  # it has no line of its own
            is_told = is_new or is_asked_for
            problem.log(echo=is_told and not self._is_quiet, fallback=is_told)
