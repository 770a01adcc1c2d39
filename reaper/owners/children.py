"""A lock belongs to the job, not to the one PID in it: find the processes that carry on for a dead owner.

A job is all of its owner's living descendants, except the agents, and the rest of a process group that the owner led.
The daemon's family tree knows them. Without it, an orphan that no fact rules out may be one, which is called a guess.
"""

from __future__ import annotations

import os
import time
from collections.abc import Collection, Sequence

from reaper.compat import NamedTuple, cached_property
from reaper.linux import boot, machine, processes
from reaper.linux.directory import Directory
from reaper.linux.process_table import TABLE
from reaper.linux.processes import Presence
from reaper.model import Doubt, OwnerProcess
from reaper.owners import OpenLock, hidden_processes, orphans
from reaper.owners.agents import is_an_agent
from reaper.owners.birth_order import KnownStart, LockClock, PidCircle, UnknownStart, time_of_making
from reaper.owners.orphans import JobProfile
from reaper.state.job_notes import MOST_PROCESSES, UNKNOWN_START, JobNote, JobStage

_FIRST_REUSED_PID = 300  # the kernel hands out lower ones only while it boots


class DeadOwner(NamedTuple):
    pid: int  # as the lock has it
    lock: OpenLock
    clock: LockClock
    is_reused: bool  # its PID
    notes: Sequence[JobNote] = ()


class Survivors(NamedTuple):
    pids: Sequence[int] = ()  # as we number them
    doubt: Doubt = Doubt.NONE
    job: OwnerProcess | None = None
    is_complete: bool = True  # the job has no other process
    are_hidden: bool = False  # /proc does not show them to us


class _Noted(NamedTuple):
    """What the notes of other commands say for sure about a job."""

    job: OwnerProcess | None = None
    is_over: bool = False
    notes_of_survivors: Sequence[JobNote] = ()


_NOTHING_NOTED = _Noted()


class Children:
    """Answers for owners that had all exited before it was made."""

    def __init__(self, directory: Directory) -> None:
        self._directory = directory
        self._origin = directory.origin

    @cached_property
    def _search(self) -> orphans.OrphanSearch:
        return orphans.OrphanSearch()

    @cached_property
    def _circle(self) -> PidCircle:
        return PidCircle.now()

    @cached_property
    def _sees_all(self) -> bool:
        return machine.sees_all_processes()

    def of(self, owner: DeadOwner) -> Survivors:
        family = owner.lock.family
        noted = _what_is_sure(owner.notes) if owner.notes else _NOTHING_NOTED
        job = owner.lock.job or noted.job
        members = family.members() if family else []
        if family and members and family.is_sure_of(members):
            return Survivors(members, Doubt.NONE, job)
        if not members and noted.is_over:
            return Survivors()
        found = set(members)
        if not (family and members and family.is_followed):
            found = self._guess(owner, job, members)
        known_children = _still_running(noted.notes_of_survivors)
        if known_children:
            return Survivors(known_children, Doubt.NONE, job, is_complete=False)
        doubt = Doubt.PROBABLY if job else Doubt.POSSIBLY
        if self._sees_all:
            return Survivors(sorted(found), doubt, job)
        if found:
            return Survivors(sorted(found), doubt, job, is_complete=False)
        hidden = hidden_processes.since(owner.pid, job, self._may_have_gone_round_since(owner, job))
        return Survivors(hidden, Doubt.POSSIBLY, job, is_complete=False, are_hidden=True)

    def _may_have_gone_round_since(self, owner: DeadOwner, job: OwnerProcess | None) -> bool:
        """Whether the kernel may have been through all its PIDs since the owner began."""
        began = boot.start_time(job.start_ticks) if job else time_of_making(owner.lock.pin) - owner.clock.skew
        return self._circle.has_gone_round and time.time() - began > self._circle.seconds_in_order

    def _guess(self, owner: DeadOwner, job: OwnerProcess | None, members: Collection[int]) -> set[int]:
        suspects = self._search.orphans_of(self._profile(owner, job))
        if owner.lock.family:
            may_be_in_a_container = job is None and owner.lock.contents.pid_namespace != machine.pid_namespace()
            suspects = owner.lock.family.not_ruled_out(suspects, job.pid if job else owner.pid, may_be_in_a_container)
        suspects += _still_running(owner.notes)
        suspects += self._rest_of_its_group(owner, job)
        if not (suspects or members):
            return set()
        found = {*members, *_without_agents(orphans.with_all_below(suspects, self._path_of(owner.lock.name)))}
        if owner.lock.family:
            owner.lock.family.follow(found, self._search.began)
        return found

    def _profile(self, owner: DeadOwner, job: OwnerProcess | None) -> JobProfile:
        contents = owner.lock.contents
        is_in_a_container = contents.pid_namespace not in (None, machine.pid_namespace())
        start: KnownStart | UnknownStart
        if job:
            start = KnownStart(job.pid, job.start_ticks, self._circle)
        elif contents.start_ticks is not None:
            start = KnownStart(owner.pid, contents.start_ticks, self._circle)
        else:
            start = UnknownStart(owner.pid, owner.lock.pin, owner.clock, self._circle)
            is_in_a_container |= owner.pid < _FIRST_REUSED_PID and self._was_no_job_of_the_host(owner.pid)
        audit_session = job.audit_session if job else contents.audit_session
        audit_sessions: Collection[int] | None = None if audit_session is None else (audit_session,)
        oldest_ticks = 0
        for note in owner.notes:
            if note.is_sure and note.stage in (JobStage.OUTLIVED, JobStage.SUSPECTED):
                audit_sessions = audit_sessions or note.audit_sessions or None
                if 0 < len(note.processes) < MOST_PROCESSES:
                    oldest_ticks = min(ticks for _, ticks in note.processes)
        namespace = contents.pid_namespace
        return JobProfile(self._origin, start, job, namespace, is_in_a_container, audit_sessions, oldest_ticks)

    def _was_no_job_of_the_host(self, low_pid: int) -> bool:
        """On most hosts, only init and the kernel's threads have ever had such a PID."""
        if machine.in_container():
            return False
        if low_pid == 1 or processes.look(low_pid).is_the_kernels:
            return True
        return not any(processes.group_of(pid) for pid in range(2, _FIRST_REUSED_PID))

    def _rest_of_its_group(self, owner: DeadOwner, job: OwnerProcess | None) -> list[int]:
        """Such as the rest of a pipeline, which is neither an orphan nor a descendant."""
        if owner.is_reused:  # the kernel reuses no PID while a group of that number has members
            return []
        if job:
            return _group_members(job.pid, job.session)
        is_our_number = owner.lock.contents.pid_namespace in (None, machine.pid_namespace())
        return _group_members(owner.pid, None) if is_our_number else []

    def of_a_nameless_owner(self, lock: OpenLock, clock: LockClock) -> list[int]:
        """Return what may be left of a job that began when its lock was made."""
        start = UnknownStart(None, lock.pin, clock, self._circle)
        suspects = self._search.orphans_of(JobProfile(self._origin, start))
        return sorted(_without_agents(orphans.with_all_below(suspects, self._path_of(lock.name))))

    def _path_of(self, lock: str) -> str:
        return os.path.join(self._directory.real, lock)


def left_by(job: OwnerProcess, lock_path: str) -> set[int]:
    """What may be left of a job, by the owner's own word on how it began. That is this process, or was its parent."""
    start = KnownStart(job.pid, job.start_ticks, PidCircle.now())
    profile = JobProfile(None, start, job, machine.pid_namespace(), audit_sessions=(job.audit_session,))
    return _without_agents(
        orphans.with_all_below(orphans.OrphanSearch().orphans_of(profile), os.path.realpath(lock_path))
    )


def _what_is_sure(notes: Sequence[JobNote]) -> _Noted:
    trusted = [each for each in notes if each.is_sure]
    return _Noted(
        job=next((each.job for each in trusted if each.job), None),
        is_over=any(each.stage is JobStage.OVER for each in trusted),
        notes_of_survivors=[each for each in trusted if each.stage is JobStage.OUTLIVED],
    )


def _without_agents(pids: Collection[int]) -> set[int]:
    return {pid for pid in pids if not is_an_agent(pid)}


def _still_running(notes: Sequence[JobNote]) -> list[int]:
    if not notes:
        return []
    running = set()
    for note in notes:
        for pid, ticks in note.processes:
            if processes.presence_of(pid, None if ticks == UNKNOWN_START else ticks) is not Presence.EXITED:
                running.add(pid)
    return sorted(_without_agents(running - {os.getpid()}))


def _group_members(group: int, session: int | None) -> list[int]:
    if not processes.group_exists(group):
        return []
    zombies_session = processes.session_of(group)
    members = (row.pid for row in TABLE.members(zombies_session or session) if processes.group_of(row.pid) == group)
    return [pid for pid in members if processes.look(pid).presence is not Presence.EXITED]
