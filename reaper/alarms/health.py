"""The one line and the exit status of `reaper status --health`."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Sequence

from reaper.model import Config, Reason
from reaper.status.job_status import JobStatus
from reaper.status.lock_status import LockStatus
from reaper.status.problems import Problem, ProblemKind, Severity
from reaper.status.watch_status import WatchStatus
from reaper.text import counted


def of(
    locks: Sequence[LockStatus],
    jobs: Sequence[JobStatus],
    watches: Collection[WatchStatus],
    hosts_problems: Sequence[Problem],
    config: Config,
) -> tuple[Severity, str]:
    locks = [lock for lock in locks if lock.reason is not Reason.CHANGED]
    subjects = _subjects_by_kind(locks, jobs)
    for problem in (*hosts_problems, *(each for watch in watches for each in (*watch.blindness, *watch.problems))):
        subjects[problem.kind].setdefault(problem.name, None)
    if config.is_empty_on_purpose and not (config.watches or config.unmatched):
        subjects[ProblemKind.NO_WATCHES][config.file or ""] = None
    kinds = [kind for kind in ProblemKind if subjects[kind] and kind.traits.counted_as]
    if not kinds:
        return Severity.OK, f"{counted(len(locks), 'lock')} in {counted(len(watches), 'watch', 'watches')}"
    parts = []
    for kind in kinds:
        count = counted(len(subjects[kind]), kind.traits.counted_as, kind.traits.plural)
        name, status = next(iter(subjects[kind].items()))
        parts.append(f"{count} ({name}, {status.cause})" if status else f"{count} ({name})")
    return max(kind.traits.severity for kind in kinds), ", ".join(parts)


def _subjects_by_kind(
    locks: Sequence[LockStatus], jobs: Sequence[JobStatus]
) -> dict[ProblemKind, dict[str, LockStatus | JobStatus | None]]:
    """By their paths."""
    subjects: dict[ProblemKind, dict[str, LockStatus | JobStatus | None]] = defaultdict(dict)
    for lock in locks:
        for kind in lock.problem_kinds:
            subjects[kind][lock.path] = lock
    for job in jobs:
        if job.kind:
            subjects[job.kind][job.path] = job
    return subjects
