"""Tell somebody once when a problem begins, and once when it ends, however many runs and restarts lie between."""

from __future__ import annotations

import os
from collections.abc import Container, Iterable
from contextlib import suppress

from reaper import journal
from reaper.hooks import Hooks
from reaper.journal import Event
from reaper.model import Config, Rule, Watch
from reaper.state import store
from reaper.status.problems import Problem

_KIND = "problems"


class Alarms:
    """Of one watch."""

    def __init__(self, watch: Watch, config: Config, hooks: Hooks) -> None:
        self._watch, self._hooks, self._is_a_dry_run = watch, hooks, config.dry_run
        # Two lines in a crontab may watch different names in one directory.
        self._subject = f"{config.file or [rule.match for rule in watch.rules]} {watch.path}"
        stored = store.read(_KIND, self._subject, os.geteuid())
        self._open = {key: str(subject) for key, subject in stored.items()}

    def settle(self, problems: Iterable[Problem], is_complete: bool, unjudged: Container[str] = ()) -> list[Problem]:
        """Returns those that are new. Any other that was open has ended, if the sweep was complete and judged it."""
        found = {f"{problem.kind} {problem.path}": problem for problem in problems if problem.kind}
        still_open = dict(self._open)
        if is_complete:
            still_open = {key: subject for key, subject in still_open.items() if key.partition(" ")[2] in unjudged}
        still_open |= {key: problem.subject for key, problem in found.items()}
        ended = [key for key, subject in self._open.items() if still_open.get(key) != subject]
        begun = [problem for key, problem in found.items() if self._open.get(key) != problem.subject]
        if (ended or begun) and not self._is_a_dry_run:
            for problem in (*map(self._end_of, ended), *begun):
                self._run_the_hook(problem)
            self._open = still_open
            with suppress(OSError):  # then the next run tells of them again; `reaper check` says why
                store.write(_KIND, self._subject, still_open, is_private=True)
        return begun

    def _end_of(self, key: str) -> Problem:
        kind, _, path = key.partition(" ")
        where = "WATCH" if kind == Event.BLIND.label else "LOCK"
        return Problem(Event.RESOLVED, f"{path}: that problem has ended ({kind})", {where: path, "PROBLEM": kind})

    def _run_the_hook(self, problem: Problem) -> None:
        if rule := self._rule_for(problem):
            entry = journal.entry(problem.event, problem.message, problem.fields)
            self._hooks.submit(rule, entry, key="on_problem")

    def _rule_for(self, problem: Problem) -> Rule | None:
        """A blind watch, or a job whose lock no rule matches, is for the first rule that has a command."""
        rules = self._watch.rules
        if "LOCK" in problem.fields:
            *parents, name = problem.path.removeprefix(self._watch.path).strip("/").split("/")
            rules = tuple(rule for rule in rules if rule.depth > len(parents) and rule.fits(name))[:1] or rules
        return next((rule for rule in rules if rule.on_problem), None)
