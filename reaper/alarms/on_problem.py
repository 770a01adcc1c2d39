"""Run `on_problem` once when a problem begins and once when it ends, however many runs and restarts lie between."""

from __future__ import annotations

import os
from collections.abc import Container, Iterable
from contextlib import suppress

from reaper import journal
from reaper.alarms.open_problems import OpenProblems, Place, place_of
from reaper.hooks import Hooks
from reaper.journal import Event, Fields
from reaper.model import Config, Rule, Watch
from reaper.state import store
from reaper.status.problems import ALARM_KINDS, Problem

_KIND = "problems"


class Alarms:
    """Of one watch."""

    def __init__(self, watch: Watch, config: Config, hooks: Hooks) -> None:
        self._watch = watch
        self._hooks = hooks
        self._is_a_dry_run = config.dry_run
        # Two lines in a crontab may watch different names in one directory.
        self._subject = f"{config.file or [rule.match for rule in watch.rules]} {watch.path}"
        self._open = OpenProblems(self._load())

    def update(self, problems: Iterable[Problem], is_complete: bool, unjudged: Container[str] = ()) -> list[Problem]:
        """Return those that are new. Any other that was open has ended, if the sweep was complete and judged it."""
        found = {place_of(problem): problem for problem in problems if problem.kind.traits.alarm}
        places: list[Place] = list(found)
        if is_complete:
            places += [place for place in self._open.places() if place not in found and place[1] not in unjudged]
        begun = []
        ended: list[Problem] = []
        for place in places:
            changes = self._open.update(place, [_as_stored(found[place])] if place in found else [])
            ended += changes.ended
            if changes.begun:
                begun.append(found[place])
        if (ended or begun) and not self._is_a_dry_run:
            self._tell_of(ended, begun)
            self._save()
        return begun

    def _tell_of(self, ended: list[Problem], begun: list[Problem]) -> None:
        for problem in ended:
            message = f"{problem.path}: that problem has ended ({problem.kind.traits.alarm})"
            self._run_the_hook(problem, Event.RESOLVED, message, problem.key_fields)
        for problem in begun:
            assert problem.kind.traits.event
            self._run_the_hook(problem, problem.kind.traits.event, problem.message, problem.fields)

    def _run_the_hook(self, problem: Problem, event: Event, message: str, fields: Fields) -> None:
        if rule := self._rule_for(problem):
            self._hooks.submit(rule, journal.entry(event, message, fields), key="on_problem")

    def _rule_for(self, problem: Problem) -> Rule | None:
        """A blind watch, or a job whose lock no rule matches, is for the first rule that has a command."""
        rules = self._watch.rules
        if not problem.is_of_a_watch:
            *parents, name = problem.path.removeprefix(self._watch.path).strip("/").split("/")
            fitting = tuple(rule for rule in rules if rule.depth > len(parents) and rule.fits(name))
            rules = fitting[:1] or rules
        return next((rule for rule in rules if rule.on_problem), None)

    def _load(self) -> Iterable[Problem]:
        for key, holder_key in store.read(_KIND, self._subject, os.geteuid()).items():
            alarm, _, path = key.partition(" ")
            if alarm in ALARM_KINDS:
                yield Problem(ALARM_KINDS[alarm], path, holder_key=str(holder_key))

    def _save(self) -> None:
        holders = {f"{problem.kind.traits.alarm} {problem.path}": problem.holder_key for problem in self._open.all()}
        with suppress(OSError):  # then the next run tells of them again; `reaper check` says why
            store.write(_KIND, self._subject, holders, is_private=True)


def _as_stored(problem: Problem) -> Problem:
    return Problem(problem.kind, problem.path, holder_key=problem.holder_key)
