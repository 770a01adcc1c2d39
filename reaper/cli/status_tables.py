"""The tables of `reaper status`. Each is a list of columns, by their headings."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Sequence

from reaper.cli import table
from reaper.compat import NamedTuple
from reaper.runs import job_name
from reaper.status.job_status import JobStatus
from reaper.status.lock_status import LockStatus
from reaper.status.problems import ProblemKind, Severity
from reaper.status.watch_status import HostStatus, WatchStatus
from reaper.text import counted, duration, printable

_SHOWN_WHILE_IDLE_FOR = 35 * 86400.0  # a job that nobody expects may have been retired


class Line(NamedTuple):
    name: str  # of its job, or the lock's path if that name fits several
    status: LockStatus | JobStatus


JOB_COLUMNS: dict[str, Callable[[Line], str]] = {
    "JOB": lambda line: line.name,
    "STATE": lambda line: table.state_of(line.status),
    "FOR": lambda line: "" if line.status.cause.seconds is None else duration(line.status.cause.seconds),
    "WHY": lambda line: line.status.cause.why,
}
HOST_COLUMNS: dict[str, Callable[[HostStatus], str]] = {
    "WATCH": lambda host: host.watch,
    "HOST": lambda host: host.name,
    "VERSION": lambda host: host.version or "",
    "LAST SEEN": lambda host: "" if host.silent_for is None else f"{duration(host.silent_for)} ago",
    "STATE": lambda host: host.state,
    "LOCKS": lambda host: str(host.locks),
}


def show_jobs(locks: Sequence[LockStatus], jobs: Sequence[JobStatus], watches: Collection[WatchStatus]) -> None:
    statuses = _one_for_each_path(locks, jobs)
    if not statuses:
        _say_that_there_are_none([watch for watch in watches if not watch.unreadable])
        return
    uses = Counter(job_name(status.path) for status in statuses)
    lines = [Line(job_name(each.path) if uses[job_name(each.path)] == 1 else each.path, each) for each in statuses]
    lines.sort(key=lambda line: (-line.status.severity, line.name))
    rows = [(line.status.severity, [cell(line) for cell in JOB_COLUMNS.values()]) for line in lines]
    table.show(list(JOB_COLUMNS), rows)
    table.show_next_steps([(line.name, line.status) for line in lines])


def _one_for_each_path(locks: Sequence[LockStatus], jobs: Sequence[JobStatus]) -> list[LockStatus | JobStatus]:
    """A job's problem comes before its lock's, which it then tells of itself."""
    by_path: dict[str, LockStatus | JobStatus] = {lock.path: lock for lock in locks}
    for job in jobs:
        lock = by_path.get(job.path)
        if lock is None:
            is_forgotten = job.is_unscheduled and (job.cause.seconds or 0) > _SHOWN_WHILE_IDLE_FOR
            if job.kind or not is_forgotten:
                by_path[job.path] = job
        elif job.is_overdue or job.severity > lock.severity or (isinstance(lock, LockStatus) and lock.is_idle):
            by_path[job.path] = job
    return list(by_path.values())


def _say_that_there_are_none(watches: Sequence[WatchStatus]) -> None:
    if not watches:
        return
    line = f"no locks in {', '.join(watch.path for watch in watches)}"
    if unmatched := sum(watch.unmatched for watch in watches):
        line += f" ({counted(unmatched, 'entry', 'entries')} matched no pattern)"
    print(printable(line))


def show_hosts(hosts: Sequence[HostStatus]) -> None:
    if not hosts:
        print("no hosts, since no watched directory is shared or has a beacon")
        return
    rows = []
    for host in hosts:
        severity = ProblemKind.SILENT_HOST.traits.severity if host.is_silent_with_locks else Severity.OK
        rows.append((severity, [cell(host) for cell in HOST_COLUMNS.values()]))
    table.show(list(HOST_COLUMNS), rows)
