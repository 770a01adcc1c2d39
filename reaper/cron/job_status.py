"""The status of a cron job: whether cron starts it, how it stands to other jobs, and the state of each of its locks."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence

from reaper.compat import NamedTuple
from reaper.cron import starting, wrapping
from reaper.cron.conflicts import Conflicts
from reaper.cron.copies import RunningCopies
from reaper.cron.guard_kinds import GuardKind, JobGuard
from reaper.cron.guards import JobInspection
from reaper.cron.jobs import CronJob, Fault, Finding, JobProblem
from reaper.model import Action, Config, Rule
from reaper.status import next_steps, wording
from reaper.status.inspection import Hints, Inspector
from reaper.status.lock_status import LockStatus
from reaper.status.next_steps import NO_STEP, Step, nothing
from reaper.status.problems import ProblemKind, Severity
from reaper.watches import rules


class CronJobStatus(NamedTuple):
    entry: CronJob
    inspection: JobInspection
    running: int
    verdict: str  # on its worst lock
    findings: list[Finding]  # the gravest comes first

    @property
    def finding(self) -> Finding:
        return self.findings[0]


class _LockFinding(NamedTuple):
    verdict: str
    finding: Finding


_FREE = _LockFinding("free", Finding(Severity.OK, "lock is free", NO_STEP))
_HAVE_IT_WATCHED = Step(
    "a crash would leave its lock, so have that watched: `sudo reaper setup`",
    command="sudo reaper setup",
    condition="a crash would leave its lock; to have it watched",
)
_SCAN_FOR_IT = Step(
    "its lock's path is not known before it runs; `reaper scan` finds it then",
    command="reaper scan",
    condition="the path of its lock file is not known before it runs; to find it then",
)


def urgency(finding: Finding) -> tuple[bool, Severity]:
    return finding.problem is not None, finding.severity


class CronSurvey:
    def __init__(self, config: Config) -> None:
        self._config = config
        self._copies = RunningCopies()
        self._inspector = Inspector(config)

    def is_watched(self, lock: str) -> bool:
        return not rules.locate(self._config, *os.path.split(lock), Rule()).why_unwatched

    def statuses_of(self, jobs: Sequence[tuple[CronJob, JobInspection]]) -> list[CronJobStatus]:
        locks = [(path, _hints_for(guard)) for _, inspection in jobs for path, guard in inspection.locks.items()]
        self._inspector.inspect_in_advance(locks)
        faults = [entry.ignored or starting.why_it_cannot_start(entry) for entry, _ in jobs]
        conflicts = Conflicts([job for job, fault in zip(jobs, faults) if not fault])
        return [self._status_of(*job, fault, conflicts) for job, fault in zip(jobs, faults)]

    def _status_of(
        self, entry: CronJob, inspection: JobInspection, fault: Fault | None, conflicts: Conflicts
    ) -> CronJobStatus:
        copies = self._copies.of(entry, inspection)
        locks = [self._of_lock(path, guard) for path, guard in inspection.locks.items()]
        locks.sort(key=lambda lock: (urgency(lock.finding), lock.verdict != _FREE.verdict), reverse=True)
        of_locks = [lock.finding for lock in locks]
        if fault:  # advice on its guard can wait until it runs
            findings = [_of_fault(entry, fault), *(finding for finding in of_locks if finding.problem)]
        else:
            is_in_use = any(lock.verdict != _FREE.verdict for lock in locks)
            findings = list(conflicts.of(entry, inspection, copies))
            steps = [finding.next_step for finding in findings]
            beyond = [each for each in _beyond_the_named_locks(entry, inspection) if each.next_step not in steps]
            # Among equals the first leads, so a lock that is in use comes before a doubt.
            findings += [*of_locks, *beyond] if is_in_use else [*beyond, *of_locks]
            findings.sort(key=urgency, reverse=True)
        return CronJobStatus(entry, inspection, copies.running, _verdict_on(locks), findings)

    def _of_lock(self, path: str, guard: JobGuard) -> _LockFinding:
        verdict, finding = self._inspect(path, guard)
        if guard.kind is GuardKind.LOCK_FILE and not (finding.severity or self.is_watched(path)):
            state = "lock is not watched" if verdict == _FREE.verdict else finding.state
            finding = Finding(Severity.WARNING, state, _HAVE_IT_WATCHED)
        return _LockFinding(verdict, finding)

    def _inspect(self, path: str, guard: JobGuard) -> _LockFinding:
        try:
            lock, job, _, _ = self._inspector.inspect(path, _hints_for(guard))
        except OSError as error:
            failed = ProblemKind.FAILED.traits.severity
            step = next_steps.with_a_command(Step(wording.why_unreadable(error)), path)
            why = f"{path}: {step.text}"
            return _LockFinding("unreadable", Finding(failed, "lock is unreadable", step, JobProblem.LOCK, why))
        verdict, finding = _FREE if lock.action is Action.ABSENT else self._of_present_lock(lock)
        if job and job.is_overdue:
            why = f"{job.cause.why}; {job.why}"
            finding = Finding(job.severity, f"OVERDUE, {job.cause.state}", job.next_step, JobProblem.OVERDUE, why)
            verdict += f"; OVERDUE: {job.why}"
        elif job and job.is_crashing and job.severity > finding.severity:
            finding = Finding(job.severity, job.cause.state.upper(), job.next_step, JobProblem.CRASHING, job.cause.why)
        return _LockFinding(verdict, finding)

    def _of_present_lock(self, lock: LockStatus) -> _LockFinding:
        finding = Finding(lock.severity, lock.cause.state, lock.next_step)
        if lock.severity:
            why = f"{lock.path}: {lock.cause.why}"
            finding = finding._replace(state=finding.state.upper(), problem=JobProblem.LOCK, why=why)
        return _LockFinding(lock.verdict_label, finding)


def _hints_for(guard: JobGuard) -> Hints:
    rule = Rule(format="flock") if guard.kind is GuardKind.FLOCK else Rule()
    return Hints(rule, is_surely_a_lock=True, is_no_flock_file=guard.kind is GuardKind.LOCK_FILE)


def _verdict_on(locks: Sequence[_LockFinding]) -> str:
    """A job is free only if each of its locks is."""
    in_use = [lock for lock in locks if lock.verdict != _FREE.verdict]
    return next((lock.verdict for lock in [*in_use, *locks]), "")


def _of_fault(entry: CronJob, fault: Fault) -> Finding:
    state = "cron ignores it" if entry.ignored else "cannot start"
    why = f"{state}: {fault.why}"
    step = Step(f"{why}; run `{fault.remedy}`", command=fault.remedy, condition="run")
    problem = JobProblem.IGNORED if entry.ignored else JobProblem.CANNOT_START
    return Finding(Severity.CRITICAL, state, step if fault.remedy else Step(why), problem, why)


def _beyond_the_named_locks(entry: CronJob, inspection: JobInspection) -> Iterator[Finding]:
    """Yield what the state of the locks that are named does not tell."""
    if not inspection.guards:
        yield _without_a_guard(entry, inspection)
        return
    if inspection.outside_the_guard:
        why = f"{inspection.outside_the_guard[0]} runs outside the lock, which covers only one command of the line"
        step = wrapping.wrapped(entry, inspection)
        yield Finding(Severity.WARNING, "only partly guarded", step, JobProblem.PARTLY_GUARDED, why)
    unnamed = {guard.kind for guard in inspection.guards if not guard.lock}
    if GuardKind.LOCK_FILE in unnamed:
        yield Finding(Severity.WARNING, "lock file is not known", _SCAN_FOR_IT)
    elif unnamed:
        step = nothing("its lock's path is not known, but that kind of lock needs no reaper")
        yield Finding(Severity.OK, "lock is not known", step)
    if inspection.unread:
        doubt = f"it may have another lock, since {inspection.unread[0]}; `reaper scan` finds one that is stale"
        yield Finding(Severity.OK, "may have another lock", Step(doubt, is_needed=False))


def _without_a_guard(entry: CronJob, inspection: JobInspection) -> Finding:
    if inspection.kind is GuardKind.NONE:
        return Finding(Severity.WARNING, "no guard seen", wrapping.wrapped(entry, inspection))
    if any(words[0].endswith("run-parts") for words in inspection.programs):
        step = nothing("it only starts the scripts of a directory, and each is a job of its own")
        return Finding(Severity.OK, "starts other jobs", step)
    doubt = f"cannot tell, since {inspection.doubts[0]}. If it has no guard: "
    return Finding(Severity.OK, "no problem seen", wrapping.wrapped(entry, inspection).after(doubt))
