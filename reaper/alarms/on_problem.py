"""Find the alarms that are owed: one when a problem begins and one when it ends, whatever restarts lie between."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterable
from contextlib import suppress

from reaper import journal
from reaper.alarms.open_problems import OpenProblems, Place, place_of
from reaper.alarms.outbox import Alarm, Hook, Outbox
from reaper.compat import NamedTuple
from reaper.journal import Event, Fields
from reaper.linux import mounts
from reaper.model import Config, Rule, Watch
from reaper.state import store
from reaper.status.problems import ALARM_KINDS, Problem, ProblemKind

_KIND = "problems"


class ProblemsOfAWatch(NamedTuple):
    watch: Watch
    problems: Collection[Problem]
    is_complete: bool  # or a problem that is missing from it may still be there
    unjudged: Collection[str] = ()  # and so may one at or below these paths


def update(found: ProblemsOfAWatch, config: Config, outbox: Outbox) -> list[Problem]:
    """Return the problems that are new. Any other that was open has ended, if it could have been seen."""
    watch = found.watch
    # Two lines in a crontab may watch different names in one directory.
    subject = f"{config.file or [rule.match for rule in watch.rules]} {watch.path}"
    open_problems = OpenProblems(_load(subject))
    begun, ended = _compare(open_problems, found)
    if config.dry_run:
        return begun
    alarms = [_end_of(problem, watch.path, "that problem has ended") for problem in ended]
    alarms += (_beginning_of(problem, watch.path) for problem in begun)
    with suppress(OSError):  # then the next run tells of them again; `reaper check` says why
        # First, so that a crash between the two can only repeat an alarm.
        outbox.add(filter(None, (_with_its_command(alarm, watch) for alarm in alarms)))
        hooks = {each.path: _hook_for(watch, None if each.is_of_a_watch else each.path) for each in open_problems.all()}
        outbox.note_open_problems(watch.path, subject, hooks)
        if begun or ended:
            _save(subject, open_problems.all())
    return begun


def end_those_of_gone_watches(watched: Collection[str], outbox: Outbox) -> None:
    for path, (subject, hooks) in outbox.watches_with_open_problems().items():
        if path in watched:
            continue
        with suppress(OSError):
            ends = [_end_of(problem, path, "it is no longer watched") for problem in _load(subject)]
            outbox.add(filter(None, (_with_a_hook(alarm, hooks.get(alarm.path)) for alarm in ends)))
            _save(subject, ())
            outbox.note_open_problems(path, subject, {})


def _compare(open_problems: OpenProblems, found: ProblemsOfAWatch) -> tuple[list[Problem], list[Problem]]:
    now: dict[Place, dict[ProblemKind, Problem]] = {}
    for problem in found.problems:
        if problem.kind.traits.alarm:
            now.setdefault(place_of(problem), {})[problem.kind] = problem
    places = list(now)
    if found.is_complete:
        places += (place for place in open_problems.places() if place not in now and _was_judged(place[1], found))
    begun: list[Problem] = []
    ended: list[Problem] = []
    for place in places:
        by_kind = now.get(place, {})
        changes = open_problems.update(place, [_as_stored(problem) for problem in by_kind.values()])
        ended += changes.ended
        begun += (by_kind[problem.kind] for problem in changes.begun)
    return begun, ended


def _was_judged(path: str, found: ProblemsOfAWatch) -> bool:
    return not any(mounts.is_within(path, unjudged) for unjudged in found.unjudged)


def _beginning_of(problem: Problem, watch: str) -> Alarm:
    assert problem.kind.traits.event
    return _alarm(problem, watch, problem.kind.traits.event, problem.message, problem.fields)


def _end_of(problem: Problem, watch: str, why: str) -> Alarm:
    message = f"{problem.path}: {why} ({problem.kind.traits.alarm})"
    return _alarm(problem, watch, Event.RESOLVED, message, problem.key_fields)


def _alarm(problem: Problem, watch: str, event: Event, message: str, fields: Fields) -> Alarm:
    return Alarm(watch, None if problem.is_of_a_watch else problem.path, journal.entry(event, message, fields))


def _with_its_command(alarm: Alarm, watch: Watch) -> Alarm | None:
    return _with_a_hook(alarm, _hook_for(watch, alarm.lock))


def _with_a_hook(alarm: Alarm, hook: Hook) -> Alarm | None:
    return alarm._replace(command=hook[0], timeout=hook[1]) if hook else None


def with_todays_command(alarm: Alarm, config: Config) -> Alarm | None:
    """The admin may have mended the hook meanwhile, or taken it out. A watch that has gone keeps its last one."""
    watch = next((watch for watch in config.watches if watch.path == alarm.watch), None)
    return _with_its_command(alarm, watch) if watch else alarm


def _hook_for(watch: Watch, lock: str | None) -> Hook:
    """A blind watch, or a job whose lock no rule matches, is for the first rule that has a command."""
    rules: Iterable[Rule] = watch.rules
    if lock:
        *parents, name = lock.removeprefix(watch.path).strip("/").split("/")
        fitting = [rule for rule in rules if rule.depth > len(parents) and rule.fits(name)]
        rules = fitting[:1] or rules
    return next(((rule.on_problem, rule.on_reap_timeout) for rule in rules if rule.on_problem), None)


def _load(subject: str) -> Iterable[Problem]:
    for key, holder_key in store.read(_KIND, subject, os.geteuid()).items():
        alarm, _, path = key.partition(" ")
        if alarm in ALARM_KINDS:
            yield Problem(ALARM_KINDS[alarm], path, holder_key=str(holder_key))


def _save(subject: str, problems: Iterable[Problem]) -> None:
    holders = {f"{problem.kind.traits.alarm} {problem.path}": problem.holder_key for problem in problems}
    store.write(_KIND, subject, holders, store.ONLY_US)


def _as_stored(problem: Problem) -> Problem:
    return Problem(problem.kind, problem.path, holder_key=problem.holder_key)
