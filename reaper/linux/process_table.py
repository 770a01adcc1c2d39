"""Which processes may be orphans, and which are in containers, without reading all of /proc each time.

A process's numbers never change, and it leaves its session only to lead a new one. So the table reads each process
once, and afterwards looks only at the PIDs that the kernel has handed out since.
"""

from __future__ import annotations

import os
import threading
import time

from reaper.compat import cached_property
from reaper.linux import machine, processes
from reaper.linux.adoption import Parent

_IN_FLIGHT = 128  # a fork has its PID a moment before /proc shows it, so this many of the latest are tried again
_LISTING_LIFETIME = 25.0
_ROUNDS = 5


class ProcessRow:
    """One process."""

    def __init__(self, pids: tuple[int, ...], session: int, parent: int, inode: int) -> None:
        self.pid = pids[0]
        self.pids_in_containers = pids[1:]
        self.session = session  # when it was first seen
        self.parent = parent
        self.inode = inode  # in /proc

    @cached_property
    def start_ticks(self) -> int | None:
        return processes.start_ticks(self.pid)

    @property
    def is_init(self) -> bool:
        """The host's, or a container's."""
        return 1 in (self.pid, *self.pids_in_containers)


def _read(pid: int, inode: int = 0) -> ProcessRow | None:
    """None for a thread, and for a process that has exited or is hidden."""
    fields = processes.status(pid, b"NSpid", b"NSsid", b"PPid", b"Tgid", b"Threads", b"State")
    if not fields:
        return None
    pids, sessions, parent, process, threads, state = fields
    is_a_zombie = state.lstrip()[:1] in b"ZX" and int(threads) <= 1
    if is_a_zombie or int(process) != pid:
        return None
    return ProcessRow(tuple(map(int, pids.split())), int(sessions.split()[0]), int(parent), inode)


def _counters() -> tuple[int, int] | None:
    """The latest PID, and the number of forks since boot."""
    try:
        return machine.latest_pid(), machine.forks()
    except (OSError, ValueError):
        return None


class _ProcessTable:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._guard = threading.Lock()
        self._rows: dict[int, ProcessRow] = {}
        self._by_parent: dict[int, dict[int, ProcessRow]] = {}  # each in the order in which they were learned
        self._by_session: dict[int, dict[int, ProcessRow]] = {}
        self._nested: dict[int, ProcessRow] = {}
        self._orphans: dict[int, ProcessRow] = {}
        self._unexamined: dict[int, ProcessRow] = {}  # nobody has asked yet whether these are orphans
        self._counters: tuple[int, int] | None = None
        self._missing: list[int] = []
        self._listed_at = -_LISTING_LIFETIME
        self._most_rows = 0  # with more rows than this, most are of processes that have gone
        self._unsettled = False

    def keep_warm(self) -> None:
        """So that the next question finds little to catch up on."""
        with self._guard:
            if time.monotonic() > self._listed_at + _LISTING_LIFETIME:
                self._counters = None
                self._refresh()
            self._examine()

    def nested(self) -> dict[int, list[int]]:
        """For each PID in use in a container, the processes that have it, as we number them."""
        found: dict[int, list[int]] = {}
        with self._guard:
            self._refresh()
            for row in self._nested.values():
                for number in row.pids_in_containers:
                    found.setdefault(number, []).append(row.pid)
        return found

    def orphans(self) -> list[ProcessRow]:
        """Every process that may be an orphan. One that has exited lately may be among them."""
        found: set[ProcessRow] = set()
        with self._guard:
            # One that exits during a round may leave a child that the round has passed, so go on until none does.
            for _ in range(_ROUNDS):
                self._unsettled = False
                self._refresh()
                for siblings in list(self._by_parent.values()):
                    self._check_the_parent_of(siblings)
                self._examine()
                if not self._unsettled:
                    return list(self._orphans.values())
                found.update(self._orphans.values())
        return list(found)  # those that have exited show the caller that the search may have missed their children

    # The next four answer as of the last question. Some of the processes may have exited.

    def row(self, pid: int) -> ProcessRow | None:
        return self._rows.get(pid)

    def children(self, pid: int) -> list[ProcessRow]:
        with self._guard:
            return list(self._by_parent.get(pid, {}).values())

    def members(self, session: int | None) -> list[ProcessRow]:
        """Of one session, or of all."""
        with self._guard:
            return list((self._by_session.get(session, {}) if session else self._rows).values())

    def adopted_within(self, session: int, group: int) -> list[ProcessRow]:
        """For a job that ran in this process group: its subreaper may be in there too, and so may its orphans."""
        found: list[ProcessRow] = []
        with self._guard:
            for pid in self._by_session.get(session, {}).keys() & self._by_parent.keys():
                parent = self._parent(pid)
                if parent.may_adopt_within(group):
                    found += (row for row in self._by_parent[pid].values() if not parent.is_surely_own_child(row.pid))
        return found

    def is_running(self, row: ProcessRow) -> bool:
        """If not, the table forgets it."""
        if _read(row.pid):
            return True
        with self._guard:
            if self._rows.get(row.pid) is row:
                self._forget(row)
        return False

    def _check_the_parent_of(self, siblings: dict[int, ProcessRow]) -> None:
        """Siblings lose their parent together, so the first can speak for all."""
        while siblings:
            first = next(iter(siblings.values()))
            now = _read(first.pid, first.inode)
            if now and now.parent == first.parent:
                return
            self._forget(first)
            if now:
                self._add(now)
                self._orphans[now.pid] = self._unexamined.pop(now.pid)

    def _examine(self) -> None:
        parents: dict[int, Parent] = {}
        for row in list(self._unexamined.values()):
            # A process without a parent has come from outside our PID namespace.
            if row.parent and row.pid != os.getpid():
                if row.parent not in parents:
                    parents[row.parent] = self._parent(row.parent)
                if parents[row.parent].may_have_adopted(row.pid):
                    self._orphans[row.pid] = row
            del self._unexamined[row.pid]

    def _parent(self, pid: int) -> Parent:
        row = self._rows.get(pid)
        return Parent(pid, is_init=row.is_init if row else pid == 1)

    def _learn(self, pid: int, inode: int = 0) -> ProcessRow | None:
        if old := self._rows.get(pid):
            self._forget(old)
        row = _read(pid, inode)
        if row:
            self._add(row)
        return row

    def _add(self, row: ProcessRow) -> None:
        self._rows[row.pid] = row
        self._unexamined[row.pid] = row
        self._by_parent.setdefault(row.parent, {})[row.pid] = row
        self._by_session.setdefault(row.session, {})[row.pid] = row
        if row.pids_in_containers:
            self._nested[row.pid] = row

    def _forget(self, row: ProcessRow) -> None:
        self._unsettled = True
        for rows in (self._rows, self._unexamined, self._orphans, self._nested):
            rows.pop(row.pid, None)
        for index, key in ((self._by_parent, row.parent), (self._by_session, row.session)):
            del index[key][row.pid]
            if not index[key]:
                del index[key]

    def _refresh(self) -> None:
        old = self._counters
        self._counters = None  # so that a failure ends in a full listing
        # Retry the missing PIDs before reading the counters, so that a child of theirs is among the new PIDs.
        for pid in self._missing:
            if processes.group_of(pid) is not None:
                self._learn(pid)
        new = _counters()
        if old and new and self._is_a_small_step(old, new):
            for pid in range(old[0] + 1, new[0] + 1):
                may_exist = pid in self._rows or processes.group_of(pid) is not None
                if not (may_exist and self._learn(pid)):
                    self._unsettled = True
        else:
            self._list()
        latest = range(max(new[0] - _IN_FLIGHT, 0) + 1, new[0] + 1) if new else ()
        self._missing = [pid for pid in latest if pid not in self._rows]
        self._counters = new

    def _is_a_small_step(self, old: tuple[int, int], new: tuple[int, int]) -> bool:
        """If the new PIDs do not account for the forks, the kernel has gone all the way round."""
        handed_out = new[0] - old[0]
        forks = new[1] - old[1]
        return 0 <= handed_out <= self._most_rows - len(self._rows) and forks <= handed_out + _IN_FLIGHT

    def _list(self) -> None:
        with os.scandir("/proc") as entries:
            inodes = {int(entry.name): entry.inode() for entry in entries if entry.name.isdigit()}
        for pid in self._rows.keys() - inodes.keys():
            self._forget(self._rows[pid])
        for pid, inode in inodes.items():
            if pid not in self._rows or self._rows[pid].inode != inode:  # a new process has a new inode
                self._learn(pid, inode)
        self._unsettled = True
        self._listed_at = time.monotonic()
        self._most_rows = 2 * len(self._rows) + 1000


TABLE = _ProcessTable()
os.register_at_fork(after_in_child=TABLE.reset)  # another thread may have been changing it
