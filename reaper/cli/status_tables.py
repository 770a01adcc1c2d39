"""The tables of `reaper status`. Each is a list of columns, by their headings."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence

from reaper.cli import table
from reaper.expected_runs import JobRecord
from reaper.expected_runs import wording as job_wording
from reaper.model import Reason
from reaper.status import wording
from reaper.status.lock_status import JobStatus, LockStatus
from reaper.status.problems import ProblemKind, Severity
from reaper.status.watch_status import HostStatus, WatchStatus
from reaper.text import counted, duration, printable

_MOST_EXPLAINED = 10


def _duration(seconds: float | None) -> str:
    return "" if seconds is None else duration(seconds)


def _age(lock: LockStatus) -> str:
    if lock.reason in (Reason.HELD, Reason.KERNEL_MANAGED):  # the file's own time means nothing
        return _duration(lock.blocked_for)
    return _duration(lock.judgement.evidence.age if lock.judgement else None)


def _expiry(lock: LockStatus) -> str:
    if lock.judgement and lock.judgement.verdict.reap:
        return "now"
    return "" if lock.expires_in is None else f"in {duration(lock.expires_in)}"


def _ago(job: JobRecord, when: float | None) -> str:
    return "" if when is None else f"{duration(job.now - when)} ago"


def _expectation(job: JobRecord) -> str:
    every = f"every {duration(job.expect_every)}" if job.expect_every else "-"
    return f"{every}, OVERDUE" if job.is_overdue else every


LOCK_COLUMNS: dict[str, Callable[[LockStatus], str]] = {
    "LOCK": lambda lock: lock.path,
    "FORMAT": lambda lock: lock.judgement.contents.format if lock.judgement else "",
    "OWNER": table.owner_of,
    "HELD SINCE": lambda lock: wording.moment(lock.held_since) if lock.held_since else "",
    "AGE": _age,
    "VERDICT": lambda lock: lock.verdict_label,
    "EXPIRES": _expiry,
}
JOB_COLUMNS: dict[str, Callable[[JobRecord], str]] = {
    "JOB": lambda job: job.path,
    "LAST START": lambda job: _ago(job, job.started),
    "HOST": lambda job: job.host or "",
    "RESULT": lambda job: "damaged" if job.damage else job_wording.result_of(job),
    "DURATION": lambda job: _duration(job.duration),
    "LAST SUCCESS": lambda job: _ago(job, job.last_success),
    "EXPECTED": _expectation,
}
HOST_COLUMNS: dict[str, Callable[[HostStatus], str]] = {
    "WATCH": lambda host: host.watch,
    "HOST": lambda host: host.name,
    "VERSION": lambda host: host.version or "",
    "LAST SEEN": lambda host: "" if host.silent_for is None else f"{duration(host.silent_for)} ago",
    "STATE": lambda host: host.state,
    "LOCKS": lambda host: str(host.locks),
}


def show_locks(locks: Sequence[LockStatus], watches: Collection[WatchStatus]) -> None:
    if not locks:
        _say_that_there_are_none([watch for watch in watches if not watch.unreadable])
        return
    table.show(list(LOCK_COLUMNS), [(lock.severity, [cell(lock) for cell in LOCK_COLUMNS.values()]) for lock in locks])
    doubtful = [lock for lock in locks if lock.severity or lock.is_kept_by_another]
    if doubtful:
        print()
        for lock in doubtful[:_MOST_EXPLAINED]:
            print(printable(f"{lock.path}: {lock.why}"))
            print(printable(f"  Next step: {lock.next_step.text}"))
        print("`reaper explain LOCK` shows the evidence.")


def _say_that_there_are_none(watches: Sequence[WatchStatus]) -> None:
    if not watches:
        return
    line = f"no locks in {', '.join(watch.path for watch in watches)}"
    if unmatched := sum(watch.unmatched for watch in watches):
        line += f" ({counted(unmatched, 'entry', 'entries')} matched no pattern)"
    print(printable(line))


def show_jobs(jobs: Sequence[JobStatus]) -> None:
    if not jobs:
        return
    print()
    table.show(list(JOB_COLUMNS), [(job.severity, [cell(job.record) for cell in JOB_COLUMNS.values()]) for job in jobs])
    if overdue := [printable(job.problem.message) for job in jobs if job.problem]:
        print("", *overdue[:_MOST_EXPLAINED], sep="\n")


def show_hosts(hosts: Sequence[HostStatus]) -> None:
    if not hosts:
        print("no hosts, since no watched directory is shared or has a beacon")
        return
    rows = []
    for host in hosts:
        severity = ProblemKind.SILENT_HOST.traits.severity if host.is_silent_with_locks else Severity.OK
        rows.append((severity, [cell(host) for cell in HOST_COLUMNS.values()]))
    table.show(list(HOST_COLUMNS), rows)
