"""Which processes are orphans, and which are in containers, without reading all of /proc each time.

A process's numbers never change, and it leaves its session only to lead a new one. So the table reads each process
once, and afterwards looks only at the PIDs that the kernel has handed out since.
"""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Iterable
from typing import NamedTuple

from reaper.linux import machine, processes

_IN_FLIGHT = 128  # a fork has its PID a moment before /proc shows it, so this many of the latest are tried again
_LISTING_LIFETIME = 25.0
_ROUNDS = 5


class Status(NamedTuple):
    """Each tuple has a number for each PID namespace that the process is in, ours first."""

    pids: tuple[int, ...]
    groups: tuple[int, ...]
    sessions: tuple[int, ...]
    parent: int
    is_in_parents_session: bool = False  # set for an orphan that a process such as `tini -s` may have adopted


def _status(pid: int) -> Status | None:
    """None for a thread, and for a process that has exited or is hidden."""
    fields = processes.status(pid, b"NSpid", b"NSpgid", b"NSsid", b"PPid", b"Tgid", b"Threads", b"State")
    if not fields or int(fields[4]) != pid or (fields[6].lstrip()[:1] in b"ZX" and int(fields[5]) <= 1):
        return None
    pids, groups, sessions = (tuple(map(int, field.split())) for field in fields[:3])
    return Status(pids, groups, sessions, int(fields[3]))


def _without_the_firstborn(siblings: list[Status]) -> list[Status]:
    return sorted(siblings, key=lambda each: (processes.start_ticks(each.pids[0]) or 0, each.pids[0]))[1:]


def _counters() -> tuple[int, int] | None:
    """The latest PID, and the number of forks since boot."""
    try:
        return int(machine.read("/proc/sys/kernel/ns_last_pid")), machine.forks()
    except (OSError, ValueError):
        return None


class _Table:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._guard = threading.Lock()
        self._rows: dict[int, tuple[int, int, int]] = {}  # by PID: its inode in /proc, its session, its parent
        self._families: dict[int, dict[int, set[int]]] = {}  # by session, then by parent; session leaders are left out
        self._inner: dict[int, tuple[int, ...]] = {}  # a process's PIDs in containers
        self._strays: set[int] = set()  # they are neither in their parent's group, nor lead one
        self._audit_sessions: dict[int, int] = {}  # read when first asked for
        self._counters: tuple[int, int] | None = None
        self._missing: list[int] = []
        self._listed_at = -_LISTING_LIFETIME
        self._crowded = 0  # with more rows than this, most are of processes that have gone
        self._unsettled = False

    def keep_warm(self) -> None:
        """So that the next question finds little to catch up on."""
        with self._guard:
            if time.monotonic() > self._listed_at + _LISTING_LIFETIME:
                self._counters = None
                self._refresh()

    def nested(self) -> dict[int, list[int]]:
        """For each PID in use in a container, the processes that have it, as we number them."""
        found: dict[int, list[int]] = {}
        with self._guard:
            self._refresh()
            for pid, numbers in self._inner.items():
                for number in numbers:
                    found.setdefault(number, []).append(pid)
        return found

    def members(self, session: int | None) -> list[int]:
        """Of one session or of all, as of the last question. Some may have exited."""
        with self._guard:
            return [pid for _, _, family in self._families_of([session] if session else None) for pid in family]

    def orphans(self, sessions: Iterable[int] | None) -> list[Status]:
        """The processes that lead no session, and whose parent is outside it. Also those that are strays in it."""
        found: dict[int, Status] = {}
        with self._guard:
            # One that exits during a round may leave a child that the round has passed, so go on until none does.
            for _ in range(_ROUNDS):
                self._unsettled = False
                self._refresh()
                for session, parent, family in self._families_of(sessions):
                    found.update((each.pids[0], each) for each in self._orphans_among(family, session, parent))
                if not self._unsettled:
                    break
        return list(found.values())

    def adopted_from(self, audit_session: int) -> list[int]:
        """The processes of that audit session whose parent is outside it."""
        with self._guard:
            self._refresh()
            for pid in self._rows.keys() - self._audit_sessions.keys():
                self._audit_sessions[pid] = processes.audit_session_of(pid)
            members = {pid for pid, each in self._audit_sessions.items() if each == audit_session}
            return [pid for pid in members if (status := self._learn(pid)) and status.parent not in members]

    def _families_of(self, sessions: Iterable[int] | None) -> list[tuple[int, int, set[int]]]:
        wanted = self._families if sessions is None else sessions
        return [(session, *family) for session in wanted for family in self._families.get(session, {}).items()]

    def _orphans_among(self, family: set[int], session: int, parent: int) -> list[Status]:
        # Siblings lose their parent together, so one can speak for all. If it has changed, it leaves the family.
        while family:
            speaker = next(iter(family))
            self._learn(speaker)
            if speaker in family:
                break
        if not family or not parent:
            return []
        if processes.session_of(parent) != session:
            members = [each for pid in list(family) if (each := self._learn(pid)) and pid in family]
            return _without_the_firstborn(members) if self._has_just_left(parent, session) else members
        strays = [each for pid in family & self._strays if (each := self._learn(pid)) and pid in self._strays]
        has_pipelines = not self._is_an_init(parent)
        return [each._replace(is_in_parents_session=has_pipelines) for each in strays]

    def _is_an_init(self, pid: int) -> bool:
        """The host's, or a container's."""
        return self._inner.get(pid, (pid,))[-1] == 1

    def _has_just_left(self, parent: int, session: int) -> bool:
        """As the keeper of `reaper run` does, once it has started the job."""
        grandparent = self._rows[parent][2] if self._learn(parent) else 0
        return not self._is_an_init(parent) and grandparent != 0 and processes.session_of(grandparent) == session

    def _learn(self, pid: int, inode: int = 0) -> Status | None:
        status, old = _status(pid), self._rows.get(pid)
        self._audit_sessions.pop(pid, None)  # it may be another process by now
        if old and not (status and old[1:] == (status.sessions[0], status.parent)):
            self._forget(pid)
        if status:
            self._rows[pid] = inode or (old[0] if old else 0), status.sessions[0], status.parent
            if status.sessions[0] != pid:
                self._families.setdefault(status.sessions[0], {}).setdefault(status.parent, set()).add(pid)
            self._strays.discard(pid)
            if status.parent and status.groups[0] not in (pid, processes.group_of(status.parent)):
                self._strays.add(pid)
            self._inner.pop(pid, None)
            if status.pids[1:]:
                self._inner[pid] = status.pids[1:]
        return status

    def _forget(self, pid: int) -> None:
        _, session, parent = self._rows.pop(pid)
        self._inner.pop(pid, None)
        self._audit_sessions.pop(pid, None)
        self._strays.discard(pid)
        self._unsettled = True
        if session != pid:
            families = self._families[session]
            families[parent].discard(pid)
            if not families[parent]:
                del families[parent]
            if not families:
                del self._families[session]

    def _refresh(self) -> None:
        old, new, self._counters = self._counters, _counters(), None  # so a failure ends in a full listing
        # If the new PIDs do not account for the forks, the kernel has gone all the way round.
        handed_out, forks = (new[0] - old[0], new[1] - old[1]) if old and new else (-1, 0)
        if old and new and 0 <= handed_out <= self._crowded - len(self._rows) and forks <= handed_out + _IN_FLIGHT:
            for pid in self._missing:
                if processes.group_of(pid) is not None:
                    self._learn(pid)
            for pid in range(old[0] + 1, new[0] + 1):
                if not ((pid in self._rows or processes.group_of(pid) is not None) and self._learn(pid)):
                    self._unsettled = True
        else:
            self._list()
        latest = range(max(new[0] - _IN_FLIGHT, 0) + 1, new[0] + 1) if new else ()
        self._counters, self._missing = new, [pid for pid in latest if pid not in self._rows]

    def _list(self) -> None:
        with os.scandir("/proc") as entries:
            inodes = {int(entry.name): entry.inode() for entry in entries if entry.name.isdigit()}
        for pid in self._rows.keys() - inodes.keys():
            self._forget(pid)
        for pid, inode in inodes.items():
            if pid not in self._rows or self._rows[pid][0] != inode:  # a new process has a new inode
                self._learn(pid, inode)
        self._unsettled = True
        self._listed_at, self._crowded = time.monotonic(), 2 * len(self._rows) + 1000


TABLE = _Table()
os.register_at_fork(after_in_child=TABLE.reset)  # another thread may have been changing it
