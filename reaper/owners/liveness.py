"""Is the owner that a lock names alive, gone or unknown? Gone needs proof."""

from __future__ import annotations

import os
import re
import time
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, NamedTuple

from reaper import formats
from reaper.compat import cached_property
from reaper.hosts import CLOCK_SLACK, Sharing, resembles
from reaper.linux import boot, kernel_locks, machine, mounts, processes
from reaper.linux.directory import Directory
from reaper.linux.process_table import TABLE
from reaper.linux.processes import Presence, Process
from reaper.linux.snapshots import Pin
from reaper.model import (
    NOBODY,
    POSSIBLY,
    Contents,
    Job,
    JobState,
    Owner,
    OwnerState,
    ProcessIdentity,
    Reason,
    Rule,
    Snapshot,
)
from reaper.owners.birth_order import LockClock
from reaper.owners.children import Children, DeadOwner
from reaper.state.job_notes import JobNotes
from reaper.text import canonical_host, duration

if TYPE_CHECKING:
    from reaper.owners.family import Family


class SeenByTheDaemon(NamedTuple):
    """What the daemon knows of the lock of this name."""

    name: str
    job: Job | None
    start_ticks: int | None  # of the process that an earlier visit identified as this very lock's owner
    family: Family | None


def _unknown(detail: str, live_pid: int | None = None) -> Owner:
    return Owner(OwnerState.UNKNOWN, Reason.OWNER_UNKNOWN, detail, live_pid, host_up=True)


def _left_running(pids: Sequence[int], doubt: str = "") -> str:
    names = processes.describe(pids)
    if doubt and pids[1:]:
        return f"{names} are still running, and are {doubt} its children"
    if doubt:
        return f"{names} is still running, and is {doubt} its child"
    return f"its children {names} are still running" if pids[1:] else f"its child {names} is still running"


_EXITED = Owner(OwnerState.GONE, Reason.OWNER_EXITED)
_REUSED = Owner(OwnerState.GONE, Reason.PID_REUSED)
_REBOOTED = Owner(OwnerState.GONE, Reason.REBOOTED)
_ANY_INIT = _unknown("PID 1 is the first process of every container")
_ANOTHER_MACHINES = _unknown("it holds a machine id that is not this host's")
_ENDED = (Reason.OWNER_EXITED, Reason.PID_REUSED)
_LEFT_BEHIND = NOBODY._replace(detail="its job finished, and left it behind", has_ended=True)
_ENDED_UNSEEN = NOBODY._replace(detail="its job has ended, and no daemon saw whether it crashed", has_ended=True)
_JUST_MADE = 1.0
_START_UP = 90.0  # as long as systemd waits for a service
_CONTAINED = _unknown(
    "this reaper runs in a container and cannot see the host's processes; if all jobs run in it, say `shared: false`"
)


class Owners:
    """Answers for locks that were all read before it was made. What it learns says nothing about a later lock."""

    def __init__(self, directory: Directory, pids: Collection[int], skew: float) -> None:
        """`skew` is the directory's clock less ours."""
        self._directory = directory
        self._pids = pids  # that those locks name
        self._skew = skew
        self._processes: dict[int, Process] = {}
        self._live_jobs: dict[int, Job | None] = {}
        self._notes = JobNotes(directory)
        self._proc_is_ours = machine.proc_is_ours()

    @cached_property
    def _nested(self) -> dict[int, list[int]]:
        return TABLE.nested() if self._proc_is_ours else {}

    @cached_property
    def _children(self) -> Children:
        for pid in self._pids:  # an owner that exits after the search must still count as alive
            for each in (pid, *self._nested.get(pid, ())):
                self._look(each)
        return Children(self._directory)

    @cached_property
    def _sees_all(self) -> bool:
        return machine.sees_all_processes()

    def _look(self, pid: int) -> Process:
        process = self._processes.get(pid)
        if process is None:
            process = processes.look(pid)
            if not self._proc_is_ours:  # all else that it shows is another process's
                process = Process(process.presence)
            self._processes[pid] = process
        return process

    def _alive(self, pid: int, detail: str = "") -> Owner:
        process = self._look(pid)
        if leader := process.leader:
            return Owner(OwnerState.ALIVE, Reason.OWNER_ALIVE, f"it is a thread of process {leader}", leader)
        if pid not in self._live_jobs:
            self._live_jobs[pid] = None if process.start_ticks is None else processes.job_of(pid, process.start_ticks)
        return Owner(
            OwnerState.ALIVE,
            Reason.OWNER_ALIVE,
            detail,
            pid,
            job=self._live_jobs[pid],
            is_stopped=process.is_stopped,
            is_a_worker=process.is_a_worker,
        )

    def _stand_in(self, pid: int, detail: str, survivors: Sequence[int] = ()) -> Owner:
        """The owner has exited, and this process holds the lock in its place."""
        is_stopped = self._look(survivors[0] if survivors else pid).is_stopped
        return Owner(
            OwnerState.ALIVE, Reason.OWNER_ALIVE, detail, pid, survivors=tuple(survivors), is_stopped=is_stopped
        )

    def of(self, contents: Contents, pin: Pin, rule: Rule, sharing: Sharing, known: SeenByTheDaemon) -> Owner:
        host = canonical_host(contents.host) if contents.host else None
        foreign = _foreign(host, sharing) if host and not sharing.is_this_host(host) else None
        if contents.pid is None:
            if program := formats.TABLE[contents.format].runs_as:
                return self._of_program(program, known.name, pin, rule, sharing)
            return foreign or NOBODY
        if contents.guard and not sharing.shared:
            with suppress(FileNotFoundError):
                return self._of_guard(contents.guard)
        this_boot = contents.boot_id is not None and contents.boot_id == machine.boot_id()
        if sharing.shared and not this_boot:
            if foreign:
                return foreign
            if not host:
                return NOBODY._replace(detail="it names no host, and other hosts write to this directory")
            if sharing.name_cloned:
                return _unknown("another machine, or this one before its reboot, used this host name here lately")
        if contents.machine_id not in (None, machine.machine_id()) and not sharing.declared_local:
            return _ANOTHER_MACHINES

        if contents.boot_id and machine.boot_id() and not this_boot:
            owner = self._of_another_boot(contents.pid, contents, pin.snapshot, sharing)
        else:
            owner = self._of_pid(contents.pid, contents, pin.snapshot, sharing, known)
        if owner.reason in _ENDED and rule.children == "wait" and not contents.ignores_children:
            owner = self._of_children(contents.pid, contents, pin, sharing, owner, known)
        if contents.job_state in (JobState.RUNNING, JobState.FINISHED) and owner.reason in _ENDED:
            owner = _LEFT_BEHIND if contents.job_state is JobState.FINISHED else _ENDED_UNSEEN

        if not foreign or (this_boot and owner.state is OwnerState.ALIVE):
            return owner
        if not (foreign.host_up or self._directory.network) and _was_made_here(contents, this_boot, sharing):
            return owner
        if owner.state is OwnerState.GONE:
            return foreign
        # The name may be a container's, or no host's at all. That is enough to keep the lock, but not to reap it.
        return foreign._replace(host_up=True, live_pid=owner.live_pid, doubt=owner.doubt)

    def _of_guard(self, guard: str) -> Owner:
        holder = kernel_locks.posix_holder(self._directory, guard)
        if holder is None:
            return _EXITED
        return Owner(OwnerState.ALIVE, Reason.OWNER_ALIVE, f"it holds the kernel lock on {guard}", holder or None)

    def _of_program(self, program: str, name: str, pin: Pin, rule: Rule, sharing: Sharing) -> Owner:
        if sharing.shared:
            return NOBODY._replace(detail=f"{program} may be at work on another host")
        if machine.in_container() and not sharing.declared_local:
            return _CONTAINED
        if not self._sees_all:
            return _unknown(f"/proc hides other users' processes, and one of them may be {program}")
        if running := processes.running_as(program):
            return _unknown(f"process {processes.describe(running)} may have made it", running[0])
        if time.time() - pin.snapshot.changed < _JUST_MADE:  # its maker's `open` may not have returned yet
            return _unknown("it has only just been made")
        left = self._children.of_a_nameless_owner(name, pin, self._clock(sharing)) if rule.children == "wait" else []
        if left:
            detail = f"no {program} is running, but it may have started {processes.describe(left)}"
            return _unknown(detail, left[0])._replace(survivors=tuple(left), doubt=POSSIBLY)
        return _EXITED

    def _clock(self, sharing: Sharing) -> LockClock:
        return LockClock(self._skew, self._directory.network, sharing.boot)

    def _of_children(
        self, pid: int, contents: Contents, pin: Pin, sharing: Sharing, gone: Owner, known: SeenByTheDaemon
    ) -> Owner:
        if not self._proc_is_ours:
            return _unknown("it has exited, but /proc is another PID namespace's, so its children cannot be looked for")
        if known.job and known.family and known.family.is_surely_over() and not processes.group_exists(known.job.pid):
            return gone
        is_reused = gone.reason is Reason.PID_REUSED
        notes = self._notes.of(known.name, pin.snapshot, contents)
        clock = self._clock(sharing)
        dead = DeadOwner(pid, known.name, contents, pin, clock, is_reused, known.job, known.family, notes)
        survivors = self._children.of(dead)
        found = tuple(survivors.pids)
        if not found:
            return gone
        if survivors.are_hidden:
            detail = f"it has exited, but the reaper cannot see whether {processes.describe(found)} is of its job"
            return _unknown(f"{detail}, since /proc hides that")._replace(survivors=found, doubt=POSSIBLY)
        return Owner(
            OwnerState.ALIVE,
            Reason.CHILDREN_RUNNING,
            _left_running(found, survivors.doubt),
            live_pid=found[0],
            survivors=found,
            doubt=survivors.doubt,
            has_no_other_survivors=survivors.is_complete,
            outlived=survivors.job,
            is_stopped=processes.look(found[0]).is_stopped,
        )

    def _of_another_boot(self, pid: int, contents: Contents, snapshot: Snapshot, sharing: Sharing) -> Owner:
        if sharing.before_boot(max(snapshot.modified, contents.heartbeat or 0)):
            return _REBOOTED
        if sharing.shared:
            return _unknown("it is from another boot, yet changed since this one; do two hosts share a name?")
        # Some containers make up a boot id of their own.
        if machine.in_container() and not sharing.declared_local:
            return _CONTAINED
        return self._in_container(pid, contents, snapshot, sharing) or _REBOOTED

    def _of_pid(
        self, pid: int, contents: Contents, snapshot: Snapshot, sharing: Sharing, known: SeenByTheDaemon
    ) -> Owner:
        seen_ticks = known.start_ticks
        namespace = contents.pid_namespace
        ours = namespace is not None and namespace == machine.pid_namespace()
        gone = _EXITED
        if ours or namespace is None:
            process = self._look(pid)
            if process.presence is Presence.RUNNING and not _is_no_job(process, contents, sharing):
                if live := self._of_running(pid, contents, snapshot, sharing, known):
                    return live
                gone = _REUSED
            elif process.presence is Presence.UNKNOWN:
                return _unknown("the kernel would not say whether that PID exists")
            if survivor := self._survivor(contents, group_is_its_own=gone.reason is Reason.OWNER_EXITED):
                return survivor
        if ours or (seen_ticks is not None and not machine.in_container()):
            return gone

        # The PID may be a container's number, or the host's if we are in one.
        if machine.in_container() and (namespace is not None or not sharing.declared_local):
            return _CONTAINED
        if contents.boot_id is None and sharing.before_boot(snapshot.changed):
            return _REBOOTED
        if _is_bare_init(contents) and not sharing.declared_local:
            return _ANY_INIT
        return self._in_container(pid, contents, snapshot, sharing) or gone

    def _of_running(
        self, pid: int, contents: Contents, snapshot: Snapshot, sharing: Sharing, known: SeenByTheDaemon
    ) -> Owner | None:
        """None if the process that has the owner's PID is another."""
        process = self._look(pid)
        may_have_written = _may_have_written(pid, process, contents, snapshot, sharing, known.start_ticks)
        ticks = process.start_ticks
        only_the_clock_tells = known.start_ticks is None and contents.start_ticks is None
        if only_the_clock_tells and ticks is not None and self._seems_younger(ticks, snapshot):
            notes = self._notes.of(known.name, snapshot, contents)
            if any(each.job and each.job.start_ticks == ticks for each in notes):
                may_have_written = True  # so the clock has been set since
            elif may_have_written and not _fits_the_clock_at_boot(ticks, snapshot, sharing):
                return self._after_a_clock_step(pid, ticks, snapshot)
        if not may_have_written:
            return None
        if _is_bare_init(contents) and not sharing.declared_local:
            return _ANY_INIT
        return self._alive(pid)

    def _seems_younger(self, ticks: int, lock: Snapshot) -> bool:
        return boot.start_time(ticks) + self._skew > lock.changed + CLOCK_SLACK

    def _after_a_clock_step(self, pid: int, ticks: int, lock: Snapshot) -> Owner:
        later = duration(boot.start_time(ticks) + self._skew - lock.changed)
        detail = f"process {processes.describe([pid])} has its PID and seems to have begun {later} after the lock"
        owner = _unknown(f"{detail} was written, but the clock may have been set forward since", pid)
        return owner._replace(doubt=POSSIBLY)

    def _survivor(self, contents: Contents, group_is_its_own: bool) -> Owner | None:
        """`reaper run` locks belong to the job's whole process group, to its keeper and to its wrapper."""
        # The kernel reuses no PID while a group of that number has members.
        member = processes.group_member(contents.group) if contents.group and group_is_its_own else None
        if member:
            return self._stand_in(member, _left_running([member]), [member])
        if member == 0:
            return _unknown("it has exited, but its process group has members that the reaper cannot see")
        if any(self._look(each.pid).presence is Presence.UNKNOWN for each in contents.helpers):
            return _unknown("the kernel would not say whether its keeper or its wrapper exists")
        if contents.keeper and self._may_be(contents.keeper.pid, contents.keeper):
            pid = contents.keeper.pid
            rest = [] if contents.ignores_children else processes.children_of(pid)
            rest = [each for each in rest if processes.look(each).presence is Presence.RUNNING]
            return self._stand_in(
                pid, _left_running(rest) if rest else f"it has exited, and its keeper {pid} has the lock", rest
            )
        # What the wrapper has adopted does not look like an orphan, so the search for children would miss it.
        if contents.wrapper and self._may_be(contents.wrapper.pid, contents.wrapper):
            pid = contents.wrapper.pid
            return self._stand_in(pid, f"it has exited, and its wrapper {pid} has yet to end the rest of the job")
        return None

    def _may_be(self, pid: int, helper: ProcessIdentity) -> bool:
        """False only on proof that the process with this PID has exited, or is another."""
        return processes.presence_of(pid, helper.start_ticks, self._look(pid)) is not Presence.EXITED

    def _in_container(self, pid: int, contents: Contents, snapshot: Snapshot, sharing: Sharing) -> Owner | None:
        if not self._proc_is_ours:
            return _unknown("/proc is another PID namespace's, so that PID cannot be looked for in containers")
        if not self._sees_all and snapshot.uid != os.geteuid():
            return _unknown("/proc hides other users' processes, and one in a container may have that PID")
        for outer in self._nested.get(pid, ()):
            process = self._look(outer)
            if process.presence is Presence.EXITED or not _may_share_namespace(outer, contents):
                continue
            if sharing.declared_local and not mounts.may_reach(outer, self._directory.origin):
                continue
            if _may_have_written(outer, process, contents, snapshot, sharing, None):
                if contents.start_ticks is not None or contents.pid_namespace is not None:
                    return self._alive(outer, f"it runs in a container, and is process {outer} on this host")
                maybe = _unknown(f"process {outer} has that PID in a container, and may have written the lock", outer)
                return maybe if mounts.may_reach(outer, self._directory.origin) else maybe._replace(doubt=POSSIBLY)
        for outer in self._survivors_in_containers(contents):
            if _may_share_namespace(outer, contents) and self._look(outer).presence is not Presence.EXITED:
                return self._stand_in(outer, f"it has exited, but process {outer} of its job runs on in a container")
        return None

    def _survivors_in_containers(self, contents: Contents) -> Iterator[int]:
        for helper in contents.helpers:
            yield from (outer for outer in self._nested.get(helper.pid, ()) if self._may_be(outer, helper))
        if contents.group:
            for outer in {outer for outers in self._nested.values() for outer in outers}:
                if contents.group in processes.status_numbers(outer, b"NSpgid")[1:]:
                    yield outer


def _foreign(host: str, sharing: Sharing) -> Owner:
    hint = "" if sharing.shared else "if that is a container here or a former name of this host, say `shared: false`"
    if resembles(host, sharing.names) or (hint and "." in host):
        hint = f"if {host} is or was this host, add it to host_aliases"
    return Owner(OwnerState.UNKNOWN, Reason.FOREIGN_HOST, hint, host_up=resembles(host, sharing.hosts_up))


def _was_made_here(contents: Contents, this_boot: bool, sharing: Sharing) -> bool:
    """Although it names another host. Container runtimes use the start of a container's id as its host name."""
    named_by_a_runtime = contents.boot_id is None and re.fullmatch("[0-9a-f]{12}", contents.host or "")
    # A full name is more likely a machine's, and a reaper in a container cannot see into the others.
    declared = sharing.declared_local and "." not in (contents.host or "") and not machine.in_container()
    return not sharing.shared and bool(this_boot or declared or named_by_a_runtime)


def _is_no_job(process: Process, contents: Contents, sharing: Sharing) -> bool:
    """On a host, the low PIDs of a container's jobs are those of kernel threads and of init."""
    if process.is_the_kernels:
        return True
    return _is_bare_init(contents) and sharing.declared_local and not machine.in_container()


def _is_bare_init(contents: Contents) -> bool:
    return contents.pid == 1 and contents.pid_namespace is None and contents.start_ticks is None


def _fits_the_clock_at_boot(ticks: int, lock: Snapshot, sharing: Sharing) -> bool:
    """A service that began before the clock was first set has written its pid file just after its start."""
    if sharing.boot is None:
        return True
    began = sharing.boot.began + ticks / processes.TICKS_PER_SECOND
    return lock.changed - began < _START_UP


def _may_share_namespace(pid: int, contents: Contents) -> bool:
    return contents.pid_namespace is None or processes.namespace_of(pid) in (contents.pid_namespace, None)


def _may_have_written(
    pid: int, process: Process, contents: Contents, snapshot: Snapshot, sharing: Sharing, seen_ticks: int | None
) -> bool:
    """False only on proof that this process began too late, or is another than the one recorded."""
    ticks = process.start_ticks
    if ticks is None:
        return True
    if seen_ticks is not None:
        return ticks == seen_ticks
    if contents.start_ticks is not None:
        return processes.presence_of(pid, contents.start_ticks, process) is not Presence.EXITED
    if contents.started_by_tick is not None and ticks > contents.started_by_tick:
        return not processes.counts_ticks_as_we_do(pid)
    return sharing.boot is None or not sharing.boot.started_after(ticks, snapshot.changed + CLOCK_SLACK)
