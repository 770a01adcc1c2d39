"""Without the family tree, any orphan may be what is left of a dead owner's job, until a fact rules it out."""

from __future__ import annotations

import os
import re
import time
from collections.abc import Callable, Collection, Iterable

from reaper.compat import NamedTuple, cached_property
from reaper.linux import launchers, mounts, processes
from reaper.linux.mounts import Origin
from reaper.linux.process_table import TABLE, ProcessRow
from reaper.model import OwnerProcess
from reaper.owners.birth_order import KnownStart, UnknownStart

_SEARCHES = 5


class JobProfile(NamedTuple):
    """What is known of a job, to hold the orphans against."""

    directory: Origin | None  # of its lock
    start: KnownStart | UnknownStart  # of its owner
    owner: OwnerProcess | None = None  # if it was seen alive
    pid_namespace: int | None = None
    is_in_a_container: bool = False
    audit_sessions: Collection[int] | None = None  # each of its processes is in one of these
    oldest_ticks: int = 0  # and none of them began earlier


class Orphan:
    def __init__(self, row: ProcessRow) -> None:
        self.row = row
        self.pid = row.pid
        self.audit_session = processes.audit_session_of(row.pid)
        self.session = processes.session_of(row.pid)
        self.is_running = TABLE.is_running(row)  # last, so that the others are surely its own

    @cached_property
    def launch_time(self) -> float | None:
        ticks = self.row.start_ticks
        return None if ticks is None else launchers.launch_time(self.pid, ticks, self.audit_session)


def is_in_another_audit_session(orphan: Orphan, profile: JobProfile) -> bool:
    if profile.audit_sessions is None:
        return False
    if processes.UNKNOWN_AUDIT_SESSION in (orphan.audit_session, *profile.audit_sessions):
        return False
    return orphan.audit_session not in profile.audit_sessions


def is_older_than_all_that_was_left(orphan: Orphan, profile: JobProfile) -> bool:
    return orphan.row.start_ticks is not None and orphan.row.start_ticks < profile.oldest_ticks


def has_a_parent_younger_than_the_owner(orphan: Orphan, profile: JobProfile) -> bool:
    """Only an ancestor of the owner adopts its orphans. If the parent is of the job, it keeps the lock itself."""
    parent = TABLE.row(orphan.row.parent)
    return parent is not None and parent.pid != 1 and profile.start.surely_precedes(parent)


def is_in_anothers_older_session(orphan: Orphan, profile: JobProfile) -> bool:
    """A process can begin a session, but never join one. An owner that leads its own may have come from any."""
    if profile.owner is None or profile.owner.session in (orphan.session, profile.owner.pid):
        return False
    leader = TABLE.row(orphan.session or 0)
    return leader is not None and profile.start.surely_follows(leader)


def is_in_another_container(orphan: Orphan, profile: JobProfile) -> bool:
    if profile.audit_sessions is not None and orphan.audit_session != processes.NO_AUDIT_SESSION:
        return False  # the job may have gone there with nsenter
    if not orphan.row.pids_in_containers:
        return profile.is_in_a_container
    parent = TABLE.row(orphan.row.parent)
    if parent is None or not parent.pids_in_containers:  # the job may have made that container
        return False
    if profile.pid_namespace is not None:
        return processes.namespace_of(parent.pid) not in (profile.pid_namespace, None)
    return profile.directory is not None and not mounts.may_reach(parent.pid, profile.directory)


def was_launched_later(orphan: Orphan, profile: JobProfile) -> bool:
    """By systemd, a login or a container runtime."""
    return orphan.launch_time is not None and orphan.launch_time > profile.start.alive_at


# Two more are applied elsewhere: it began before the owner, or it is an agent.
FACTS_THAT_RULE_OUT: tuple[Callable[[Orphan, JobProfile], bool], ...] = (
    is_in_another_audit_session,
    is_older_than_all_that_was_left,
    has_a_parent_younger_than_the_owner,
    is_in_anothers_older_session,
    is_in_another_container,
    was_launched_later,
)


class OrphanSearch:
    """One look at the host's orphans, which serves every owner that had exited before it."""

    def __init__(self) -> None:
        self._look()

    def _look(self) -> None:
        self.began = time.monotonic_ns()
        self._rows = TABLE.orphans()
        self._orphans: dict[ProcessRow, Orphan] = {}
        self._adopted_in: dict[int, list[ProcessRow]] = {}  # by process group

    def orphans_of(self, profile: JobProfile) -> list[int]:
        """Return those that no fact rules out."""
        for _ in range(_SEARCHES):
            candidates = [self._orphan(row) for row in self._rows_for(profile) if not profile.start.surely_follows(row)]
            if not candidates:
                return []
            ended = [each.pid for each in candidates if not each.is_running]
            if not ended:
                break
            self._look()  # it may have left a child
        running = (each for each in candidates if each.is_running)
        return ended + [each.pid for each in running if not any(fact(each, profile) for fact in FACTS_THAT_RULE_OUT)]

    def _rows_for(self, profile: JobProfile) -> list[ProcessRow]:
        if profile.owner is None:
            return self._rows
        if profile.owner.group not in self._adopted_in:
            self._adopted_in[profile.owner.group] = TABLE.adopted_within(profile.owner.session, profile.owner.group)
        return self._rows + self._adopted_in[profile.owner.group]

    def _orphan(self, row: ProcessRow) -> Orphan:
        if row not in self._orphans:
            self._orphans[row] = Orphan(row)
        return self._orphans[row]


def with_all_below(pids: Iterable[int], lock: str) -> set[int]:
    """As of the last search. A reaper is left out with all that it has started, unless it runs another lock's job."""

    def at_work(pids: Iterable[int]) -> list[int]:
        return [pid for pid in pids if not _is_a_reaper_without_a_job(pid, lock)]

    return set(processes.descendants(at_work(pids), lambda pid: at_work(row.pid for row in TABLE.children(pid))))


def _is_a_reaper_without_a_job(pid: int, lock: str) -> bool:
    """`reaper run` has none while it waits for this very lock."""
    if pid == os.getpid():
        return True
    # Such as `sudo reaper scan`, or the `sh -c` of a crontab's line.
    names_the_reaper = re.search(r"(?:^|[\s/])reaper(?:\s|$)", " ".join(processes.command_of(pid)))
    if names_the_reaper and pid in processes.ancestors_of(os.getpid()):
        return True
    arguments = processes.reaper_arguments(pid)
    if arguments is None:
        return False
    if "run" not in arguments:
        return True
    wanted = re.search("\0--lock[\0=]([^\0]*)", "\0".join(arguments))
    if wanted is None or os.path.basename(wanted[1]) != os.path.basename(lock):
        return False
    return os.path.realpath(os.path.join(f"/proc/{pid}/cwd", wanted[1])) == lock
