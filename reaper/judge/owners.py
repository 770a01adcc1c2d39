"""Is the owner that a lock names alive, gone or unknown? Gone needs proof."""

import os
from functools import cached_property
from typing import NamedTuple

from reaper.judge import hosts
from reaper.judge.verdict import NOBODY, Owner, State
from reaper.linux import machine, processes
from reaper.linux.boot import Boot
from reaper.linux.processes import Presence, Process
from reaper.model import Contents, Reason, Snapshot

CLOCK_SLACK = 5.0  # for coarse file times and drift


class Sharing(NamedTuple):
    """What a lock's directory tells us about who may have written it."""

    names: frozenset[str]  # ours
    shared: bool
    vouched: bool  # the admin said `shared: false`
    twin: bool  # another boot uses our host name here
    hosts_up: frozenset[str]
    boot: Boot | None  # by the clock that stamps the locks

    def before_boot(self, moment: float) -> bool:
        return self.boot is not None and moment < self.boot.began - CLOCK_SLACK


def _unknown(detail: str, live_pid: int | None = None) -> Owner:
    return Owner(State.UNKNOWN, Reason.OWNER_UNKNOWN, detail, live_pid, host_up=True)


def _alive(pid: int, detail: str = "", ticks: int | None = None) -> Owner:
    return Owner(State.ALIVE, Reason.OWNER_ALIVE, detail, pid, ticks)


_EXITED = Owner(State.GONE, Reason.OWNER_EXITED)
_REUSED = Owner(State.GONE, Reason.PID_REUSED)
_REBOOTED = Owner(State.GONE, Reason.REBOOTED)
_ANY_INIT = _unknown("PID 1 is the first process of every container")
_CONTAINED = _unknown(
    "this reaper runs in a container and cannot see the host's processes; if all jobs run in it, say `shared: false`"
)


class Owners:
    """Answers for locks that were all read before it was made. What it learns says nothing about a later lock."""

    def __init__(self, identify: bool = False) -> None:
        self._identify = identify  # also find out if a live owner can be known by its start ticks from now on
        self._processes: dict[int, Process] = {}
        self._proc_is_ours = machine.proc_is_ours()

    @cached_property
    def _nested(self) -> dict[int, list[int]]:
        return processes.nested_pids() if self._proc_is_ours else {}

    @cached_property
    def _sees_all(self) -> bool:
        return machine.sees_all_processes()

    def _look(self, pid: int) -> Process:
        process = self._processes.get(pid)
        if process is None:
            process = processes.look(pid)
            process = self._processes[pid] = process if self._proc_is_ours else Process(process.presence)
        return process

    def of(self, record: Contents, snapshot: Snapshot, place: Sharing, seen_ticks: int | None = None) -> Owner:
        """`seen_ticks` are those of the process that an earlier look identified as this very lock's owner."""
        our_boot = machine.boot_id()
        this_boot = record.boot_id is not None and record.boot_id == our_boot
        host = hosts.canonical(record.host) if record.host else None
        if host and not hosts.is_ours(host, place.names, place.shared):
            return _foreign(host, place)
        if record.pid is None:
            return NOBODY
        if place.shared and not this_boot:
            if not host:
                return NOBODY._replace(detail="it names no host, and other hosts write to this directory")
            if place.twin:
                return _unknown("another machine, or our last boot, has used this host name here in the last 10m")
        if record.boot_id and our_boot and not this_boot:
            return self._of_another_boot(record.pid, record, snapshot, place)
        return self._of_pid(record.pid, record, snapshot, place, seen_ticks)

    def _of_another_boot(self, pid: int, record: Contents, snapshot: Snapshot, place: Sharing) -> Owner:
        if place.before_boot(max(snapshot.modified, record.heartbeat or 0)):
            return _REBOOTED
        if place.shared:
            return _unknown("it has another boot id but showed life since we booted: is the host name cloned?")
        # Some containers make up a boot id of their own.
        if machine.in_container() and not place.vouched:
            return _CONTAINED
        return self._in_container(pid, record, snapshot, place) or _REBOOTED

    def _of_pid(self, pid: int, record: Contents, snapshot: Snapshot, place: Sharing, seen_ticks: int | None) -> Owner:
        namespace = record.pid_namespace
        ours = namespace is not None and namespace == machine.pid_namespace()
        gone = _EXITED
        if ours or namespace is None:
            process = self._look(pid)
            if process.presence is Presence.RUNNING:
                if _may_have_written(pid, process, record, snapshot, place, seen_ticks):
                    if _is_bare_init(record):
                        return _ANY_INIT
                    sole = seen_ticks is not None or (self._identify and self._is_sole(pid, ours))
                    return _alive(pid, "", process.start_ticks if sole else None)
                gone = _REUSED
            elif process.presence is Presence.UNKNOWN:
                return _unknown("the kernel would not say whether that PID exists")
            elif process.presence is Presence.THREAD:
                gone = _REUSED
            if (record.keeper or record.group) and (survivor := self._survivor(record, gone is _EXITED)):
                return survivor
        if ours or (seen_ticks is not None and not machine.in_container()):
            return gone

        # The PID may be a container's number, or the host's if we are in one.
        if machine.in_container() and (namespace is not None or not place.vouched):
            return _CONTAINED
        if record.boot_id is None and place.before_boot(snapshot.changed):
            return _REBOOTED
        if _is_bare_init(record):
            return _ANY_INIT
        return self._in_container(pid, record, snapshot, place) or gone

    def _is_sole(self, pid: int, ours: bool) -> bool:
        return ours or (self._sees_all and pid not in self._nested)

    def _survivor(self, record: Contents, group_is_its_own: bool) -> Owner | None:
        """`reaper run` locks belong to the job's whole process group, and to the process that will release them."""
        # The kernel reuses no PID while a group of that number has members.
        member = processes.group_member(record.group) if record.group and group_is_its_own else None
        if member:
            return _alive(member, f"it has exited, but process {member} of its group runs on")
        if member == 0:
            return _unknown("it has exited, but its process group has members that we cannot see")
        if record.keeper:
            pid, ticks = record.keeper
            keeper = self._look(pid)
            if keeper.presence is Presence.UNKNOWN:
                return _unknown("the kernel would not say whether its keeper exists")
            if keeper.presence is Presence.RUNNING and (keeper.start_ticks in (ticks, None) or ticks is None):
                return _alive(pid, f"it has exited, and process {pid} is about to release the lock")
        return None

    def _in_container(self, pid: int, record: Contents, snapshot: Snapshot, place: Sharing) -> Owner | None:
        if not self._proc_is_ours:
            return _unknown("/proc is another PID namespace's, so we cannot look for that PID in containers")
        if not self._sees_all and snapshot.uid != os.geteuid():
            return _unknown("/proc hides other users' processes, and one in a container may have that PID")
        for outer in self._nested.get(pid, ()):
            process = self._look(outer)
            if process.presence is Presence.EXITED or not _may_share_namespace(outer, record):
                continue
            if _may_have_written(outer, process, record, snapshot, place, None):
                if record.start_ticks is not None or record.pid_namespace is not None:
                    return _alive(outer, f"in a container, where it is {outer} to us")
                return _unknown(f"process {outer} has that PID in a container, and may have written the lock", outer)
        if record.group or record.keeper:
            for outer in {outer for outers in self._nested.values() for outer in outers}:
                keeps = record.keeper and outer in self._nested.get(record.keeper[0], ())
                belongs = keeps or record.group in processes.status_numbers(outer, b"NSpgid")[1:]
                if (
                    belongs
                    and _may_share_namespace(outer, record)
                    and self._look(outer).presence is not Presence.EXITED
                ):
                    return _alive(outer, f"it has exited, but process {outer} of its job runs on in a container")
        return None


def _foreign(host: str, place: Sharing) -> Owner:
    alike = any(hosts.may_be_same(host, name) for name in place.names)
    hint = f"if {host} is this host, add it to host_aliases" if alike else ""
    up = any(hosts.may_be_same(host, name) for name in place.hosts_up)
    return Owner(State.UNKNOWN, Reason.FOREIGN_HOST, hint, host_up=up)


def _is_bare_init(record: Contents) -> bool:
    return record.pid == 1 and record.pid_namespace is None and record.start_ticks is None


def _may_share_namespace(pid: int, record: Contents) -> bool:
    return record.pid_namespace is None or processes.namespace_of(pid) in (record.pid_namespace, None)


def _may_have_written(
    pid: int, process: Process, record: Contents, snapshot: Snapshot, place: Sharing, seen_ticks: int | None
) -> bool:
    """False only on proof that this process began too late, or is another than the one recorded."""
    ticks = process.start_ticks
    if ticks is None:
        return True
    if seen_ticks is not None:
        return ticks == seen_ticks
    if record.start_ticks is not None:
        return ticks == record.start_ticks or not processes.counts_ticks_as_we_do(pid)
    if record.started_by_tick is not None and ticks > record.started_by_tick:
        return not processes.counts_ticks_as_we_do(pid)
    return place.boot is None or not place.boot.started_after(ticks, snapshot.changed + CLOCK_SLACK)
