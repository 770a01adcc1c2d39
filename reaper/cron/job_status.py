"""The status of a cron job: that of its worst lock, or what its lack of a known lock means."""

from __future__ import annotations

import os
from typing import NamedTuple

from reaper.cron import wrapping
from reaper.cron.copies import RunningCopies
from reaper.cron.guard_kinds import GuardKind, JobGuard
from reaper.cron.guards import JobInspection
from reaper.cron.tables import CronJob
from reaper.model import Action, Config, Rule
from reaper.status import wording
from reaper.status.inspection import Hints, Inspector
from reaper.status.next_steps import NO_STEP, Step, nothing
from reaper.status.problems import ProblemKind, Severity
from reaper.watches import rules


class Finding(NamedTuple):
    severity: Severity
    verdict: str
    next_step: Step


class CronJobStatus(NamedTuple):
    entry: CronJob
    inspection: JobInspection
    running: int
    finding: Finding


_FREE = Finding(Severity.OK, "free", NO_STEP)
_HAVE_IT_WATCHED = Step("a crash would leave its lock, so have that watched: `reaper cron --suggest`")


class CronSurvey:
    def __init__(self, config: Config) -> None:
        self._config = config
        self._copies = RunningCopies()
        self._inspector = Inspector(config)

    def is_watched(self, lock: str) -> bool:
        return not rules.locate(self._config, *os.path.split(lock), Rule()).why_unwatched

    def status_of(self, entry: CronJob, inspection: JobInspection) -> CronJobStatus:
        running = self._copies.of(entry, inspection)
        findings = [self._of_lock(lock, guard) for lock, guard in inspection.locks.items()]
        finding = max(findings, key=lambda found: found.severity, default=None) or _without_a_lock(entry, inspection)
        if running > 1 and not inspection.guards:
            finding = finding._replace(severity=Severity.CRITICAL)
        return CronJobStatus(entry, inspection, running, finding)

    def _of_lock(self, path: str, guard: JobGuard) -> Finding:
        finding = self._inspect(path, guard)
        if guard.kind is GuardKind.LOCK_FILE and not (finding.severity or self.is_watched(path)):
            return finding._replace(severity=Severity.WARNING, next_step=_HAVE_IT_WATCHED)
        return finding

    def _inspect(self, path: str, guard: JobGuard) -> Finding:
        rule = Rule(format="flock") if guard.kind is GuardKind.FLOCK else Rule()
        hints = Hints(rule, is_surely_a_lock=True, is_no_flock_file=guard.kind is GuardKind.LOCK_FILE)
        try:
            lock, job, _, _ = self._inspector.inspect(path, hints)
        except OSError as error:
            failed = ProblemKind.FAILED.traits.severity
            return Finding(failed, "unreadable", Step(wording.why_unreadable(error)))
        finding = _FREE if lock.action is Action.ABSENT else Finding(lock.severity, str(lock.cause), lock.next_step)
        if job and job.is_overdue:
            step = finding.next_step if finding.severity else job.next_step
            return Finding(job.severity, f"{finding.verdict}; OVERDUE: {job.why}", step)
        return finding


def _without_a_lock(entry: CronJob, inspection: JobInspection) -> Finding:
    if inspection.kind is GuardKind.NONE:
        return Finding(Severity.WARNING, "", Step(wrapping.wrapped(entry, inspection)))
    if inspection.kind is GuardKind.UNKNOWN and any(words[0].endswith("run-parts") for words in inspection.programs):
        step = nothing("it only starts the scripts of a directory, and each is a job of its own")
        return Finding(Severity.OK, "", step)
    if inspection.kind is GuardKind.UNKNOWN:
        doubt = f"cannot tell, since {inspection.doubts[0]}"
        return Finding(Severity.OK, "", Step(f"{doubt}. If it has no guard: {wrapping.wrapped(entry, inspection)}"))
    if inspection.kind is GuardKind.LOCK_FILE:
        step = Step("its lock's path is not known before it runs; `reaper scan` finds it then")
        return Finding(Severity.WARNING, "", step)
    return Finding(Severity.OK, "", nothing("its lock's path is not known, but that kind of lock needs no reaper"))
