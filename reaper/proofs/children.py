"""A lock belongs to the job, not to the one PID in it: find the processes that carry on for a dead owner.

A process does so if

1. it is in the process group or the session that the owner led; or
2. it is an orphan that the owner may have started. The daemon, which saw the owner alive, knows its session and its
   start. Any other command goes by the order in which the kernel hands out PIDs: the owner's comes after that of the
   orphan's group, and before the orphan's own.

A process that started a session of its own has left the job on purpose. Taking another job's orphan for this one's
only delays the reap.
"""

from __future__ import annotations

import os
from collections.abc import Collection

from reaper.compat import cached_property
from reaper.linux import boot, machine, processes, snapshots
from reaper.linux.process_table import TABLE, Status
from reaper.linux.processes import Presence
from reaper.linux.snapshots import Pin
from reaper.model import Contents, Job, Snapshot
from reaper.proofs.sharing import CLOCK_SLACK


class Children:
    """Answers for owners that had all exited before it was made."""

    def __init__(self, ended: Collection[Job] = ()) -> None:
        """Each question brings the table up to date, so the first one also asks about all of these jobs."""
        self._expected = {session for job in ended for session in (job.session, job.pid)}
        self._by_session: dict[int, list[Status]] = {}

    @cached_property
    def _all_orphans(self) -> list[Status]:
        return TABLE.orphans(None)

    def _orphans_in(self, session: int) -> list[Status]:
        if session not in self._by_session:
            found: dict[int, list[Status]] = {each: [] for each in (session, *self._expected)}
            for orphan in TABLE.orphans(found):
                found[orphan.sessions[0]].append(orphan)
            self._by_session |= found
            self._expected = set()
        return self._by_session[session]

    def of(self, pid: int, contents: Contents, pin: Pin, seen: Job | None, reused: bool) -> list[int]:
        """Their PIDs as we number them, with 0 for any that are hidden from us."""
        if seen:
            pid = seen.pid
            found = [each for each in self._orphans_in(seen.session) if _began_after(each, seen)]
            found += [] if reused or pid == seen.session else self._orphans_in(pid)
        else:
            found = [each for each in self._all_orphans if _follows(each, pid, contents, pin, reused)]
        pids = {each.pids[0] for each in found}
        # The kernel reuses no PID while a group of that number has members.
        if not reused and (seen or contents.pid_namespace in (None, machine.pid_namespace())):
            pids.update(_group_members(pid, seen))
        return sorted(pids - {os.getpid()})

    def since(self, lock: Snapshot) -> list[int]:
        """For a lock that names nobody: every orphan of its user that may have begun after it."""
        pids = [each.pids[0] for each in self._all_orphans if each.pids[0] != os.getpid()]
        return sorted(
            pid
            for pid in pids
            if lock.uid in processes.status_numbers(pid, b"Uid")
            and not boot.started_before(processes.start_ticks(pid) or 2**62, lock.changed - CLOCK_SLACK)
        )


def _began_after(orphan: Status, owner: Job) -> bool:
    ticks = processes.start_ticks(orphan.pids[0])
    if ticks == owner.start_ticks:  # within one tick, the PIDs tell
        return (orphan.pids[0] - owner.pid) % machine.pid_max() < machine.pid_max() // 2
    return ticks is None or ticks > owner.start_ticks


def _follows(orphan: Status, owner: int, contents: Contents, pin: Pin, reused: bool) -> bool:
    pid, group, session = orphan.pids[-1], orphan.groups[-1], orphan.sessions[-1]
    if owner in (group, session):
        related = not reused
    else:
        # A wrapper such as timeout(1) starts a group of its own, so the session must stand in for the owner's group.
        related = _is_between(group, owner, pid) or (
            _is_between(session, owner, pid) and (group == pid or _has_exited(orphan.sessions[0]))
        )
        related = related and not _is_older(orphan.pids[0], contents, pin)
    return related and contents.pid_namespace in (
        None,
        processes.namespace_of(orphan.pids[0]) or contents.pid_namespace,
    )


def _is_between(first: int, middle: int, last: int) -> bool:
    return first > 0 and (first < middle < last if first <= last else not last <= middle <= first)


def _has_exited(pid: int) -> bool:
    return processes.look(pid).presence is Presence.EXITED


def _is_older(orphan: int, contents: Contents, pin: Pin) -> bool:
    """Than the owner, whose PID then only looks earlier because the kernel has gone round since."""
    ticks = processes.start_ticks(orphan)
    if ticks is None:
        return False
    if contents.start_ticks is not None and processes.counts_ticks_as_we_do(orphan):
        return ticks < contents.start_ticks
    born = snapshots.birth_of(pin.fd) if machine.forks() > machine.pid_max() // 2 else None
    return born is not None and boot.started_before(ticks, born - CLOCK_SLACK)


def _group_members(group: int, seen: Job | None) -> list[int]:
    """Not all are orphans: the rest of a pipeline still has the shell as its parent."""
    if not processes.group_exists(group):
        return []
    zombies_session = processes.session_of(group)
    candidates = TABLE.members(zombies_session or (seen.session if seen else None))
    members = [pid for pid in candidates if processes.group_of(pid) == group and not _has_exited(pid)]
    hidden = not members and zombies_session is None and not machine.sees_all_processes()
    return [0] if hidden else members
