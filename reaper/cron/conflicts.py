"""Find what is wrong only among several jobs: one that cron starts twice, and two that have the same lock."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Iterator, Sequence

from reaper.cron import installed, schedules, wrapping
from reaper.cron.copies import Copies, working_programs
from reaper.cron.guards import JobInspection
from reaper.cron.jobs import CronJob, Finding, JobProblem
from reaper.linux import processes
from reaper.status.next_steps import Step
from reaper.status.problems import Severity

_MAX_COMPARED = 50  # lines with the same command
_TIME_TO_GIVE_UP = 1.0  # seconds, for a copy that finds the lock taken
_SETTINGS_NOT_COMPARED = ("MAILTO", "MAILFROM", "SHELL", "PATH")


class Conflicts:
    def __init__(self, jobs: Sequence[tuple[CronJob, JobInspection]]) -> None:
        self._by_work: dict[object, list[CronJob]] = defaultdict(list)
        self._by_lock: dict[str, dict[object, CronJob]] = defaultdict(dict)
        self._by_program: dict[tuple[str, ...], set[object]] = defaultdict(set)
        for entry, inspection in jobs:
            work = _work_of(entry)
            self._by_work[work].append(entry)
            for lock in inspection.locks:
                self._by_lock[_one_name_for(lock)].setdefault(work, entry)
            for words in working_programs(inspection.programs):
                self._by_program[_as_in_ps(entry, words)].add(work)

    def of(self, entry: CronJob, inspection: JobInspection, copies: Copies) -> Iterator[Finding]:
        has_slots = any(guard.has_slots for guard in inspection.guards)
        if not has_slots:
            yield from self._copies_at_once(entry, inspection, copies)
            yield from self._second_line(entry)
            yield from self._shared_locks(entry, inspection)

    def _copies_at_once(self, entry: CronJob, inspection: JobInspection, copies: Copies) -> Iterator[Finding]:
        programs = working_programs(inspection.programs)
        is_told_apart = all(len(self._by_program[_as_in_ps(entry, words)]) == 1 for words in programs)
        pids = copies.of_its_programs if is_told_apart else copies.of_its_line
        if inspection.guards:
            pids = [pid for pid in pids if (processes.age_of(pid) or 0) > _TIME_TO_GIVE_UP]
        if len(pids) < 2:
            return
        listed = " ".join(map(str, pids[:20]))
        state = f"{len(pids)} copies at once"
        if inspection.guards:
            why = f"{len(pids)} copies are running or waiting, although it has a guard"
            step = Step(f"look at `ps -f {listed}`", command=f"ps -f {listed}", condition="to see them")
            yield Finding(Severity.WARNING, state, step, JobProblem.RUNS_TWICE, why)
        else:
            why = f"{len(pids)} copies are running, as processes {listed}"
            yield Finding(Severity.CRITICAL, state, wrapping.wrapped(entry, inspection), JobProblem.RUNS_TWICE, why)

    def _second_line(self, entry: CronJob) -> Iterator[Finding]:
        for other in self._by_work[_work_of(entry)][:_MAX_COMPARED]:
            if other is not entry and schedules.surely_coincide(entry.schedule, other.schedule, installed.cron()):
                why = f"{other.place} starts the same command in the same minute"
                step = Step("unless you want both, remove one of the two lines")
                yield Finding(Severity.WARNING, "is started twice", step, JobProblem.RUNS_TWICE, why)
                return

    def _shared_locks(self, entry: CronJob, inspection: JobInspection) -> Iterator[Finding]:
        work = _work_of(entry)
        for lock in inspection.locks:
            jobs_by_work = self._by_lock[_one_name_for(lock)]
            if other := next((job for its_work, job in jobs_by_work.items() if its_work != work), None):
                why = f"{other.place} also takes {lock}, so each keeps the other from running"
                step = Step("unless that is meant, give each job a lock of its own")
                yield Finding(Severity.WARNING, "shares its lock", step, JobProblem.SHARES_LOCK, why)
                return


def _work_of(entry: CronJob) -> object:
    """Return what two lines have in common if they are one job."""
    settings = frozenset(setting for setting in entry.settings if setting[0] not in _SETTINGS_NOT_COMPARED)
    if not entry.has_all_settings:  # they were cut short, so it cannot be compared
        return entry.place
    return entry.user, entry.command, settings


def _one_name_for(lock: str) -> str:
    """The usual links are resolved without a look at the lock's own directory, whose mount may hang."""
    for link in ("/var/lock", "/var/run"):
        if lock.startswith(f"{link}/"):
            return os.path.realpath(link) + lock.removeprefix(link)
    return lock


def _as_in_ps(entry: CronJob, words: Sequence[str]) -> tuple[str, ...]:
    return (entry.user, os.path.basename(words[0]), *words[1:])
