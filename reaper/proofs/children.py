"""A lock belongs to the job, not to the one PID in it: find the processes that carry on for a dead owner.

The daemon's family tree knows them, and the daemon tells the other commands. Without it, /proc allows only a guess,
which errs towards keeping the lock:

- If the owner was seen alive, they are probably the processes that were below it then, and the later orphans of its
  session or its audit session.
- If not, they are possibly the orphans whose PID came after the owner's, in a group or session that began before.

The members of a group that the owner led count in every case.
"""

from __future__ import annotations

import os
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, NamedTuple

from reaper.compat import cached_property
from reaper.linux import boot, machine, processes, snapshots
from reaper.linux.process_table import TABLE, Status
from reaper.linux.processes import Presence
from reaper.linux.snapshots import Pin
from reaper.model import POSSIBLY, PROBABLY, Contents, Job, Snapshot
from reaper.proofs.sharing import CLOCK_SLACK
from reaper.proofs.sightings import UNKNOWN_START, Sighting, Stage

if TYPE_CHECKING:  # only the daemon needs to load it
    from reaper.proofs.family import Family


class DeadOwner(NamedTuple):
    pid: int  # as the lock has it
    contents: Contents
    pin: Pin
    is_reused: bool  # its PID
    job: Job | None  # as the daemon saw it alive
    family: Family | None = None
    sightings: Sequence[Sighting] = ()


class Survivors(NamedTuple):
    pids: Sequence[int] = ()  # as we number them, with 0 for any that are hidden from us
    doubt: str = ""
    job: Job | None = None


class Children:
    """Answers for owners that had all exited before it was made."""

    def __init__(self, ended: Collection[Job] = ()) -> None:
        """Each question brings the table up to date, so the first one also asks about all of these jobs."""
        self._expected = {session for job in ended for session in (job.session, job.pid)}
        self._by_session: dict[int, list[Status]] = {}

    @cached_property
    def _all_orphans(self) -> list[Status]:
        return TABLE.orphans(None)

    @cached_property
    def _nested(self) -> dict[int, list[int]]:
        return TABLE.nested()

    def _orphans_in(self, session: int) -> list[Status]:
        if session not in self._by_session:
            found: dict[int, list[Status]] = {each: [] for each in (session, *self._expected)}
            for orphan in TABLE.orphans(found):
                found[orphan.sessions[0]].append(orphan)
            self._by_session |= found
            self._expected = set()
        return self._by_session[session]

    def of(self, owner: DeadOwner) -> Survivors:
        family, sure = owner.family, [each for each in owner.sightings if each.is_sure]
        job = owner.job or next((each.job for each in sure if each.job), None)
        if family and (members := family.members()):
            return Survivors(members, "" if family.is_followed else PROBABLY, job)
        if any(each.stage is Stage.OVER for each in sure):
            return Survivors()
        if told := _still_running([each for each in sure if each.stage is Stage.OUTLIVED]):
            return Survivors(told, "", job)
        guessed = self._guess(owner, job)
        if guessed and family and family.rules_out(guessed):
            guessed = set()
        guessed |= self._rest_of_its_group(owner, job)
        if not (guessed or job) and family:
            guessed = self._heirs_in_containers(owner, family)
        return Survivors(sorted(guessed - {os.getpid()}), PROBABLY if job else POSSIBLY, job)

    def _guess(self, owner: DeadOwner, job: Job | None) -> set[int]:
        found = set(_still_running(owner.sightings))
        kin = {pid for sighting in owner.sightings for pid, _ in sighting.kin}
        for session in filter(_has_exited, kin):  # one of them may have begun it
            found.update(orphan.pids[0] for orphan in self._orphans_in(session))
        for seen in filter(None, {job, *(sighting.job for sighting in owner.sightings)}):
            found |= self.left_by(seen, owner.is_reused)
        if job is None:
            found.update(orphan.pids[0] for orphan in self._all_orphans if _follows(orphan, owner))
        return found

    def left_by(self, job: Job, is_reused: bool) -> set[int]:
        """The orphans that began after it, in its session or its audit session."""
        orphans = [each for each in self._orphans_in(job.session) if _may_be_of(each, job)]
        if not is_reused and job.pid != job.session:  # it may have begun a session since we saw it
            orphans += self._orphans_in(job.pid)
        found = {each.pids[0] for each in orphans}
        if job.audit_session != processes.NO_AUDIT_SESSION:
            found.update(pid for pid in TABLE.adopted_from(job.audit_session) if _is_work_of(pid, job))
        return found

    def _rest_of_its_group(self, owner: DeadOwner, job: Job | None) -> set[int]:
        """Such as the rest of a pipeline, which is neither an orphan nor a descendant."""
        if owner.is_reused:  # the kernel reuses no PID while a group of that number has members
            return set()
        if job:
            return _group_members(job.pid, job.session)
        is_our_number = owner.contents.pid_namespace in (None, machine.pid_namespace())
        return _group_members(owner.pid, None) if is_our_number else set()

    def _heirs_in_containers(self, owner: DeadOwner, family: Family) -> set[int]:
        if owner.contents.pid_namespace == machine.pid_namespace():
            return set()
        later = [pid for inner, pids in self._nested.items() if inner > owner.pid for pid in pids]
        earlier = {pid for inner, pids in self._nested.items() if inner < owner.pid for pid in pids}
        return set(family.possible_heirs(later, earlier))

    def since(self, lock: Snapshot) -> list[int]:
        """For a lock that names nobody: every orphan of its user that may have begun after it."""
        pids = [each.pids[0] for each in self._all_orphans if not each.is_in_parents_session]
        return sorted(
            pid
            for pid in set(pids) - {os.getpid()}
            if lock.uid in processes.status_numbers(pid, b"Uid")
            and not boot.started_before(processes.start_ticks(pid) or 2**62, lock.changed - CLOCK_SLACK)
        )


def _still_running(sightings: Sequence[Sighting]) -> list[int]:
    return sorted({pid for sighting in sightings for pid, ticks in sighting.kin if _may_still_run(pid, ticks)})


def _may_still_run(pid: int, ticks: int) -> bool:
    """A start that cannot be read is no proof that the PID is another's."""
    process = processes.look(pid)
    if process.presence is Presence.EXITED:
        return False
    return ticks == UNKNOWN_START or process.start_ticks in (ticks, None)


def _may_be_of(orphan: Status, job: Job) -> bool:
    """Within a session, a later pipeline looks much like a process that `tini -s` has adopted. Its group differs."""
    if orphan.is_in_parents_session and orphan.groups[0] not in (job.group, job.pid):
        return False
    return _began_after(orphan.pids[0], job)


def _is_work_of(pid: int, job: Job) -> bool:
    """`su` and `setsid` begin a new session, as gpg-agent does. Only a daemon also lets go of the job's output."""
    return _began_after(pid, job) and processes.session_of(pid) != job.session and not processes.is_detached(pid)


def _began_after(pid: int, owner: Job) -> bool:
    ticks = processes.start_ticks(pid)
    if ticks == owner.start_ticks:  # within one tick, the PIDs tell
        return (pid - owner.pid) % machine.pid_max() < machine.pid_max() // 2
    return ticks is None or ticks > owner.start_ticks


def _follows(orphan: Status, owner: DeadOwner) -> bool:
    """By the order in which the kernel hands out PIDs."""
    pid, group, session = orphan.pids[-1], orphan.groups[-1], orphan.sessions[-1]
    if owner.pid in (group, session):
        return not owner.is_reused and _may_share_namespace(orphan, owner)
    is_in_order = _is_between(group, owner.pid, pid)
    if not (is_in_order or orphan.is_in_parents_session) and _is_between(session, owner.pid, pid):
        # A wrapper such as timeout(1) starts a group of its own, so the session must stand in for the owner's group.
        is_in_order = group == pid or _has_exited(orphan.sessions[0])
    return is_in_order and not _is_older(orphan.pids[0], owner) and _may_share_namespace(orphan, owner)


def _may_share_namespace(orphan: Status, owner: DeadOwner) -> bool:
    namespace = owner.contents.pid_namespace
    return namespace is None or processes.namespace_of(orphan.pids[0]) in (namespace, None)


def _is_between(first: int, middle: int, last: int) -> bool:
    if first <= 0:
        return False
    has_wrapped = last < first
    return not last <= middle <= first if has_wrapped else first < middle < last


def _has_exited(pid: int) -> bool:
    return processes.look(pid).presence is Presence.EXITED


def _is_older(orphan: int, owner: DeadOwner) -> bool:
    """Than the owner, whose PID then only looks earlier because the kernel has gone round since."""
    ticks = processes.start_ticks(orphan)
    if ticks is None:
        return False
    if owner.contents.start_ticks is not None and processes.counts_ticks_as_we_do(orphan):
        return ticks < owner.contents.start_ticks
    born = snapshots.birth_of(owner.pin.fd) if machine.forks() > machine.pid_max() // 2 else None
    return born is not None and boot.started_before(ticks, born - CLOCK_SLACK)


def _group_members(group: int, session: int | None) -> set[int]:
    if not processes.group_exists(group):
        return set()
    zombies_session = processes.session_of(group)
    candidates = TABLE.members(zombies_session or session)
    members = {pid for pid in candidates if processes.group_of(pid) == group and not _has_exited(pid)}
    hidden = not members and zombies_session is None and not machine.sees_all_processes()
    return {0} if hidden else members
