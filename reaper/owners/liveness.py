"""Is the owner that a lock names alive, gone or unknown? Gone needs proof."""

from __future__ import annotations

import os
import re
import time
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress

from reaper import formats
from reaper.compat import cached_property
from reaper.hosts import CLOCK_SLACK, Sharing, resembles
from reaper.linux import boot, kernel_locks, machine, mounts, processes
from reaper.linux.directory import Directory
from reaper.linux.process_table import TABLE
from reaper.linux.processes import Presence, Process
from reaper.model import NOBODY, Doubt, JobState, Owner, OwnerProcess, OwnerState, ProcessIdentity, Reason
from reaper.owners import OpenLock
from reaper.owners.birth_order import LockClock
from reaper.owners.children import Children, DeadOwner
from reaper.state.job_notes import JobNotes
from reaper.text import canonical_host, duration

_JUST_MADE = 1.0
_START_UP = 90.0  # as long as systemd waits for a service
_ENDED = (Reason.OWNER_EXITED, Reason.PID_REUSED)


def _unknown(detail: str, live_pid: int | None = None) -> Owner:
    return Owner(OwnerState.UNKNOWN, Reason.OWNER_UNKNOWN, detail, live_pid, host_up=True)


_EXITED = Owner(OwnerState.GONE, Reason.OWNER_EXITED)
_REUSED = Owner(OwnerState.GONE, Reason.PID_REUSED)
_REBOOTED = Owner(OwnerState.GONE, Reason.REBOOTED)
_ANY_INIT = _unknown("PID 1 is the first process of every container")
_ANOTHER_MACHINES = _unknown("it holds a machine id that is not this host's")
_LEFT_BEHIND = NOBODY._replace(detail="its job finished, and left it behind", has_ended=True)
_ENDED_UNSEEN = NOBODY._replace(detail="its job has ended, and no daemon saw whether it crashed", has_ended=True)
_CONTAINED = _unknown(
    "this reaper runs in a container and cannot see the host's processes; if all jobs run in it, say `shared: false`"
)


class Owners:
    """Answers for locks that were all read before it was made. What it learns says nothing about a later lock."""

    def __init__(self, directory: Directory, pids: Collection[int], skew: float) -> None:
        """`pids` are those that the locks name. `skew` is the directory's clock less ours."""
        self._directory = directory
        self._pids = pids
        self._skew = skew
        self._processes: dict[int, Process] = {}
        self._live_jobs: dict[int, OwnerProcess | None] = {}
        self._notes = JobNotes(directory)
        self._proc_is_ours = machine.proc_is_ours()

    def of(self, lock: OpenLock) -> Owner:
        contents = lock.contents
        sharing = lock.sharing
        host = canonical_host(contents.host) if contents.host else None
        foreign = _foreign(host, sharing) if host and not sharing.is_this_host(host) else None
        if contents.pid is None:
            if program := formats.TABLE[contents.format].runs_as:
                return self._of_program(program, lock)
            return foreign or NOBODY
        if contents.guard and not sharing.shared:
            with suppress(FileNotFoundError):
                return self._of_guard(contents.guard)
        if sharing.shared and not lock.is_of_this_boot:
            if foreign:
                return foreign
            if not host:
                return NOBODY._replace(detail="it names no host, and other hosts write to this directory")
            if sharing.name_cloned:
                return _unknown("another machine, or this one before its reboot, used this host name here lately")
        if contents.machine_id not in (None, machine.machine_id()) and not sharing.declared_local:
            return _ANOTHER_MACHINES
        owner = self._on_this_host(contents.pid, lock)
        return self._under_a_foreign_name(owner, foreign, lock) if foreign else owner

    def _on_this_host(self, pid: int, lock: OpenLock) -> Owner:
        contents = lock.contents
        if contents.container and not self._may_be(contents.container.pid, contents.container):
            return _EXITED  # the kernel ends all of a container with its first process
        if contents.boot_id and machine.boot_id() and not lock.is_of_this_boot:
            owner = self._of_another_boot(pid, lock)
        else:
            owner = self._of_pid(pid, lock)
        if owner.reason in _ENDED and contents.script and self._may_be(contents.script.pid, contents.script):
            script = contents.script.pid
            return self._stand_in(script, f"it has exited, but its script {processes.describe([script])} runs on")
        if owner.reason in _ENDED and lock.rule.children == "wait" and not contents.ignores_children:
            owner = self._of_children(pid, lock, owner)
        if owner.reason in _ENDED and contents.job_state is JobState.FINISHED:
            return _LEFT_BEHIND
        if owner.reason in _ENDED and contents.job_state in (JobState.RUNNING, JobState.UNKNOWN):
            return _ENDED_UNSEEN
        return owner

    def _under_a_foreign_name(self, owner: Owner, foreign: Owner, lock: OpenLock) -> Owner:
        """`owner` is what we found here, for a lock that names another host."""
        if lock.is_of_this_boot and owner.state is OwnerState.ALIVE:
            return owner
        if not (foreign.host_up or self._directory.network) and _was_made_here(lock):
            return owner
        if owner.state is OwnerState.GONE:
            return foreign
        # The name may be a container's, or no host's at all. That is enough to keep the lock, but not to reap it.
        return foreign._replace(host_up=True, live_pid=owner.live_pid, doubt=owner.doubt)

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

    def _may_be(self, pid: int, identity: ProcessIdentity) -> bool:
        """False only on proof that the process with this PID has exited, or is another."""
        return processes.presence_of(pid, identity.start_ticks, self._look(pid)) is not Presence.EXITED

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

    def _of_guard(self, guard: str) -> Owner:
        holder = kernel_locks.posix_holder(self._directory, guard)
        if holder is None:
            return _EXITED
        return Owner(OwnerState.ALIVE, Reason.OWNER_ALIVE, f"it holds the kernel lock on {guard}", holder or None)

    def _of_program(self, program: str, lock: OpenLock) -> Owner:
        """Such a lock names nobody, so any process of that program may be its owner."""
        if lock.sharing.shared:
            return NOBODY._replace(detail=f"{program} may be at work on another host")
        if machine.in_container() and not lock.sharing.declared_local:
            return _CONTAINED
        if not self._sees_all:
            return _unknown(f"/proc hides other users' processes, and one of them may be {program}")
        if running := processes.running_as(program):
            return _unknown(f"process {processes.describe(running)} may have made it", running[0])
        if time.time() - lock.snapshot.changed < _JUST_MADE:  # its maker's `open` may not have returned yet
            return _unknown("it has only just been made")
        if lock.rule.children != "wait":
            return _EXITED
        left = self._children.of_a_nameless_owner(lock, self._clock(lock))
        if not left:
            return _EXITED
        detail = f"no {program} is running, but it may have started {processes.describe(left)}"
        return _unknown(detail, left[0])._replace(survivors=tuple(left), doubt=Doubt.POSSIBLY)

    def _clock(self, lock: OpenLock) -> LockClock:
        return LockClock(self._skew, self._directory.network, lock.sharing.boot)

    def _of_children(self, pid: int, lock: OpenLock, gone: Owner) -> Owner:
        if not self._proc_is_ours:
            return _unknown("it has exited, but /proc is another PID namespace's, so its children cannot be looked for")
        if lock.job and lock.family and lock.family.is_surely_over() and not processes.group_exists(lock.job.pid):
            return gone
        if self._predates_our_container(lock):
            return gone  # the kernel ended all of the earlier one with its first process
        notes = self._notes.of(lock.name, lock.snapshot, lock.contents)
        survivors = self._children.of(DeadOwner(pid, lock, self._clock(lock), gone.reason is Reason.PID_REUSED, notes))
        if not survivors.pids:
            return gone
        if survivors.are_hidden:
            hidden = tuple(survivors.pids)
            detail = f"it has exited, but the reaper cannot see whether {processes.describe(hidden)} is of its job"
            return _unknown(f"{detail}, since /proc hides that")._replace(survivors=hidden, doubt=Doubt.POSSIBLY)
        found = tuple(processes.eldest_first(survivors.pids))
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

    def _predates_our_container(self, lock: OpenLock) -> bool:
        """Only if no job outside it writes to the directory."""
        if not (machine.in_container() and lock.sharing.declared_local):
            return False
        ticks = self._look(1).start_ticks
        this_boot = lock.sharing.boot
        if ticks is None or this_boot is None:
            return False
        return this_boot.started_after(ticks, lock.snapshot.changed + CLOCK_SLACK)

    def _of_another_boot(self, pid: int, lock: OpenLock) -> Owner:
        sharing = lock.sharing
        if sharing.before_boot(max(lock.snapshot.modified, lock.contents.heartbeat or 0)):
            return _REBOOTED
        if sharing.shared:
            return _unknown("it is from another boot, yet changed since this one; do two hosts share a name?")
        # Some containers make up a boot id of their own.
        if machine.in_container() and not sharing.declared_local:
            return _CONTAINED
        return self._in_a_container(pid, lock) or _REBOOTED

    def _of_pid(self, pid: int, lock: OpenLock) -> Owner:
        namespace = lock.contents.pid_namespace
        is_our_namespace = namespace is not None and namespace == machine.pid_namespace()
        owner = _EXITED
        if is_our_namespace or namespace is None:
            owner = self._by_our_numbers(pid, lock)
        if owner.state is not OwnerState.GONE:
            return owner
        if is_our_namespace or (lock.seen_start_ticks is not None and not machine.in_container()):
            return owner
        # The PID may be a container's number, or the host's if we are in one.
        if machine.in_container() and (namespace is not None or not lock.sharing.declared_local):
            return _CONTAINED
        if lock.contents.boot_id is None and lock.sharing.before_boot(lock.snapshot.changed):
            return _REBOOTED
        if _is_bare_init(lock) and not lock.sharing.declared_local:
            return _ANY_INIT
        return self._in_a_container(pid, lock) or owner

    def _by_our_numbers(self, pid: int, lock: OpenLock) -> Owner:
        process = self._look(pid)
        if process.presence is Presence.UNKNOWN:
            return _unknown("the kernel would not say whether that PID exists")
        if process.presence is Presence.EXITED or _is_no_job(process, lock):
            return self._rest_of_a_run(lock, group_is_its_own=True) or _EXITED
        if running := self._of_running(pid, lock):
            return running
        return self._rest_of_a_run(lock, group_is_its_own=False) or _REUSED

    def _of_running(self, pid: int, lock: OpenLock) -> Owner | None:
        """None if the process that has the owner's PID is another."""
        process = self._look(pid)
        may_have_written = _may_have_written(pid, process, lock, lock.seen_start_ticks)
        ticks = process.start_ticks
        only_the_clock_tells = lock.seen_start_ticks is None and lock.contents.start_ticks is None
        if only_the_clock_tells and ticks is not None and self._younger_by(ticks, lock) > CLOCK_SLACK:
            notes = self._notes.of(lock.name, lock.snapshot, lock.contents)
            if any(note.job and note.job.start_ticks == ticks for note in notes):
                may_have_written = True  # so the clock has been set since
            elif may_have_written and not _fits_the_clock_at_boot(ticks, lock):
                return _after_a_clock_step(pid, self._younger_by(ticks, lock))
        if not may_have_written:
            return None
        if _is_bare_init(lock) and not lock.sharing.declared_local:
            return _ANY_INIT
        if _is_a_thread_of_a_sidecar(process, lock):
            return _CONTAINED
        return self._alive(pid)

    def _younger_by(self, ticks: int, lock: OpenLock) -> float:
        return boot.start_time(ticks) + self._skew - lock.snapshot.changed

    def _rest_of_a_run(self, lock: OpenLock, group_is_its_own: bool) -> Owner | None:
        """A lock of `reaper run` belongs to the job's whole process group, to its keeper and to its wrapper."""
        contents = lock.contents
        # The kernel reuses no PID while a group of that number has members.
        member = processes.group_member(contents.group) if contents.group and group_is_its_own else None
        if member:
            return self._stand_in(member, _left_running([member]), [member])
        if member == 0:
            return _unknown("it has exited, but its process group has members that the reaper cannot see")
        if any(self._look(helper.pid).presence is Presence.UNKNOWN for helper in contents.helpers):
            return _unknown("the kernel would not say whether its keeper or its wrapper exists")
        if contents.keeper and self._may_be(contents.keeper.pid, contents.keeper):
            return self._keeper(contents.keeper.pid, contents.ignores_children)
        # What the wrapper has adopted does not look like an orphan, so the search for children would miss it.
        if contents.wrapper and self._may_be(contents.wrapper.pid, contents.wrapper):
            pid = contents.wrapper.pid
            return self._stand_in(pid, f"it has exited, and its wrapper {pid} has yet to end the rest of the job")
        return None

    def _keeper(self, pid: int, ignores_children: bool) -> Owner:
        children = [] if ignores_children else processes.children_of(pid)
        running = [child for child in children if processes.look(child).presence is Presence.RUNNING]
        if running:
            return self._stand_in(pid, _left_running(running), running)
        return self._stand_in(pid, f"it has exited, and its keeper {pid} has the lock")

    def _in_a_container(self, pid: int, lock: OpenLock) -> Owner | None:
        if not self._proc_is_ours:
            return _unknown("/proc is another PID namespace's, so that PID cannot be looked for in containers")
        if not self._sees_all and lock.snapshot.uid != os.geteuid():
            return _unknown("/proc hides other users' processes, and one in a container may have that PID")
        for outer in self._nested.get(pid, ()):
            if owner := self._as_the_owner_in_a_container(outer, lock):
                return owner
        for outer in self._rest_of_a_run_in_containers(lock):
            if _may_share_namespace(outer, lock) and self._look(outer).presence is not Presence.EXITED:
                return self._stand_in(outer, f"it has exited, but process {outer} of its job runs on in a container")
        return None

    def _as_the_owner_in_a_container(self, outer: int, lock: OpenLock) -> Owner | None:
        """`outer` is our number for a process that has the lock's PID in its container."""
        process = self._look(outer)
        if process.presence is Presence.EXITED or not _may_share_namespace(outer, lock):
            return None
        if lock.sharing.declared_local and not mounts.may_reach(outer, self._directory.origin):
            return None
        if not _may_have_written(outer, process, lock, None):
            return None
        if lock.contents.start_ticks is not None or lock.contents.pid_namespace is not None:
            return self._alive(outer, f"it runs in a container, and is process {outer} on this host")
        maybe = _unknown(f"process {outer} has that PID in a container, and may have written the lock", outer)
        return maybe if mounts.may_reach(outer, self._directory.origin) else maybe._replace(doubt=Doubt.POSSIBLY)

    def _rest_of_a_run_in_containers(self, lock: OpenLock) -> Iterator[int]:
        for helper in lock.contents.helpers:
            yield from (outer for outer in self._nested.get(helper.pid, ()) if self._may_be(outer, helper))
        if lock.contents.group:
            for outer in {outer for outers in self._nested.values() for outer in outers}:
                if lock.contents.group in processes.status_numbers(outer, b"NSpgid")[1:]:
                    yield outer


def _left_running(pids: Sequence[int], doubt: Doubt = Doubt.NONE) -> str:
    names = processes.describe(pids)
    if doubt and len(pids) > 1:
        return f"{names} are still running, and are {doubt} its children"
    if doubt:
        return f"{names} is still running, and is {doubt} its child"
    return f"its children {names} are still running" if len(pids) > 1 else f"its child {names} is still running"


def _after_a_clock_step(pid: int, younger_by: float) -> Owner:
    seeming = f"process {processes.describe([pid])} has its PID and seems to have begun {duration(younger_by)} after"
    owner = _unknown(f"{seeming} the lock was written, but the clock may have been set forward since", pid)
    return owner._replace(doubt=Doubt.POSSIBLY)


def _foreign(host: str, sharing: Sharing) -> Owner:
    hint = "" if sharing.shared else "if that is a container here or a former name of this host, say `shared: false`"
    if resembles(host, sharing.names) or (not sharing.shared and "." in host):
        hint = f"if {host} is or was this host, add it to host_aliases"
    return Owner(OwnerState.UNKNOWN, Reason.FOREIGN_HOST, hint, host_up=resembles(host, sharing.hosts_up))


def _was_made_here(lock: OpenLock) -> bool:
    """Although it names another host. Container runtimes use the start of a container's id as its host name."""
    host = lock.contents.host or ""
    named_by_a_runtime = lock.contents.boot_id is None and re.fullmatch("[0-9a-f]{12}", host)
    # A full name is more likely a machine's, and a reaper in a container cannot see into the others.
    declared = lock.sharing.declared_local and "." not in host and not machine.in_container()
    return not lock.sharing.shared and bool(lock.is_of_this_boot or declared or named_by_a_runtime)


def _is_no_job(process: Process, lock: OpenLock) -> bool:
    """On a host, the low PIDs of a container's jobs are those of kernel threads and of init."""
    if process.is_the_kernels:
        return True
    return _is_bare_init(lock) and lock.sharing.declared_local and not machine.in_container()


def _is_a_thread_of_a_sidecar(process: Process, lock: OpenLock) -> bool:
    """With PIDs of its own, its threads have the same low numbers as the jobs of other containers."""
    if process.leader != 1 or lock.contents.pid_namespace is not None or lock.sharing.declared_local:
        return False
    return machine.in_container() and processes.is_a_reaper(1)


def _is_bare_init(lock: OpenLock) -> bool:
    contents = lock.contents
    return contents.pid == 1 and contents.pid_namespace is None and contents.start_ticks is None


def _fits_the_clock_at_boot(ticks: int, lock: OpenLock) -> bool:
    """A service that began before the clock was first set has written its pid file just after its start."""
    if lock.sharing.boot is None:
        return True
    began = lock.sharing.boot.began + ticks / processes.TICKS_PER_SECOND
    return lock.snapshot.changed - began < _START_UP


def _may_share_namespace(pid: int, lock: OpenLock) -> bool:
    namespace = lock.contents.pid_namespace
    return namespace is None or processes.namespace_of(pid) in (namespace, None)


def _may_have_written(pid: int, process: Process, lock: OpenLock, seen_ticks: int | None) -> bool:
    """False only on proof that this process began too late, or is another than the one recorded."""
    contents = lock.contents
    ticks = process.start_ticks
    if ticks is None:
        return True
    if seen_ticks is not None:
        return ticks == seen_ticks
    if contents.start_ticks is not None:
        return processes.presence_of(pid, contents.start_ticks, process) is not Presence.EXITED
    if contents.started_by_tick is not None and ticks > contents.started_by_tick:
        return not processes.counts_ticks_as_we_do(pid)
    this_boot = lock.sharing.boot
    return this_boot is None or not this_boot.started_after(ticks, lock.snapshot.changed + CLOCK_SLACK)
