"""The one line and the exit status of `reaper status --health`."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Sequence

from reaper.model import Config, Reason
from reaper.status.lock_status import JobStatus, LockStatus
from reaper.status.problems import ProblemKind, Severity
from reaper.status.watch_status import WatchStatus
from reaper.text import counted


def of(
    locks: Sequence[LockStatus], jobs: Sequence[JobStatus], watches: Collection[WatchStatus], config: Config
) -> tuple[Severity, str]:
    locks = [lock for lock in locks if lock.reason is not Reason.CHANGED]
    names = _names_by_kind(locks, jobs, watches)
    if config.is_empty_on_purpose and not (config.watches or config.unmatched):
        names[ProblemKind.NO_WATCHES].append(config.file or "")
    kinds = [kind for kind in ProblemKind if names[kind] and kind.traits.counted_as]
    if not kinds:
        return Severity.OK, f"{counted(len(locks), 'lock')} in {counted(len(watches), 'watch', 'watches')}"
    parts = []
    for kind in kinds:
        count = counted(len(set(names[kind])), kind.traits.counted_as, kind.traits.plural)
        parts.append(f"{count} ({names[kind][0]})")
    return max(kind.traits.severity for kind in kinds), ", ".join(parts)


def _names_by_kind(
    locks: Sequence[LockStatus], jobs: Sequence[JobStatus], watches: Collection[WatchStatus]
) -> dict[ProblemKind, list[str]]:
    names = defaultdict(list)
    for lock in locks:
        for kind in lock.problem_kinds:
            names[kind].append(lock.path)
    for job in jobs:
        if job.problem:
            names[job.problem.kind].append(job.path)
    for watch in watches:
        for problem in (*watch.blindness, *watch.problems):
            names[problem.kind].append(problem.name)
    return names
