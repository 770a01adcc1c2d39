"""Who started whom on this host, by the kernel's process events. Times are monotonic nanoseconds.

The tree has every process that lives, and those that ended lately. An older one is forgotten, and its children pass to
its parent, unless a lock's family needs it. So the tree never grows beyond the host's processes and locks.
"""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable, Iterable
from math import inf
from typing import Protocol
from weakref import WeakSet

from reaper.linux import machine, processes
from reaper.linux.process_events import EXEC, EXIT, FORK, SETSID, Subscription

REMEMBERED = 4096  # of the processes that have ended, at least so many, and at most twice that


class Node:
    """One process. The defaults are the class's, since most processes need none of them changed."""

    is_whole = True  # we saw its birth, and still know all its children
    children: set[Node] | None = None  # those that live, or have a living descendant
    died = inf
    status: int | None = None  # as from wait(2), if we saw it end
    other_threads = 0
    leads_a_session = False
    earlier: Node | None = None  # the last process with its PID
    on_exit: set[Callable[[], None]] | None = None
    first_fork = inf
    last_exec = -inf
    has_forgotten_ancestors = False  # between it and `parent`

    def __init__(self, pid: int, parent: Node | None, born: float) -> None:
        self.pid = pid
        self.parent = parent
        self.born = born

    @property
    def has_forked(self) -> bool:
        return self.first_fork != inf

    @property
    def was_killed(self) -> bool:
        return self.status is not None and os.WIFSIGNALED(self.status)

    def tell_of_its_exit(self, listener: Callable[[], None]) -> None:
        if self.on_exit is None:
            self.on_exit = set()
        self.on_exit.add(listener)

    def stop_telling(self, listener: Callable[[], None]) -> None:
        if self.on_exit:
            self.on_exit.discard(listener)


class Interest(Protocol):
    def needs(self) -> Iterable[Node]: ...


class FamilyTree:
    """Hold `guard` for all else, and call `catch_up` before a question."""

    def __init__(self, events: Subscription) -> None:
        self.guard = threading.RLock()
        self.events = events
        self.interests: WeakSet[Interest] = WeakSet()
        self.gaps = 0
        self.latest_exit = -inf
        self._began = time.monotonic_ns()
        self._forgotten_until = -inf
        self._latest: dict[int, Node] = {}  # by PID
        self._ended: list[Node] = []
        self._ended_before: list[Node] = []
        self._births = 0  # of processes and threads
        self._count_agreed_at = -inf  # the kernel's count of births, with ours
        self._begin_anew()

    @property
    def unbroken_since(self) -> float:
        return inf if self._has_a_gap else self._listed_at

    def has_heard_of_every_birth(self, born_before: float) -> bool:
        """By the kernel's own count. It is also False if a process was born just now, or while we last began anew."""
        if born_before < self._count_agreed_at:  # that count is slow to read, the more so with many processors
            return True
        now = time.monotonic_ns()
        if machine.forks() - self._births != self._unheard_births:
            return False
        self._count_agreed_at = now
        return True

    def may_have_forgotten(self, alive_at: float) -> bool:
        """Of a process that was alive then, and that it does not know."""
        return self._began < alive_at <= self._forgotten_until

    def note_gap(self) -> None:
        self._has_a_gap = True

    def find(self, pid: int) -> Node | None:
        """The latest process with that PID."""
        return self._living(pid, self._listed_at) if pid in self._older_pids else self._latest.get(pid)

    def catch_up(self) -> None:
        self._take_events()
        if self._has_a_gap:
            self._begin_anew()
            self.gaps += 1

    def _take_events(self) -> None:
        there_is_more = True
        while there_is_more:
            messages, there_is_more = self.events.take()
            for _, _, kind, _, when, thread, pid, third, fourth in messages:
                if kind == FORK:
                    self._note_fork(pid, third, fourth, when)
                elif kind == EXIT:
                    self._note_exit(thread, pid, third, when)
                elif kind == EXEC and pid in self._latest:
                    self._latest[pid].last_exec = when
                elif kind == SETSID:
                    self._living(pid, when).leads_a_session = True
            if len(self._ended) >= REMEMBERED:
                self._forget_the_oldest()
        if self.events.has_lost_some:
            self.events.has_lost_some = False
            self._has_a_gap = True

    def _begin_anew(self) -> None:
        """What we know stays true, but no process that began until now has a family that is surely whole."""
        began = time.monotonic_ns()
        forks = machine.forks()
        running = set(processes.all_pids())
        self._listed_at: int = time.monotonic_ns()
        self._has_a_gap = False
        # These began while we were not listening, and get a node when they need one.
        self._older_pids: set[int] = running - {pid for pid, node in self._latest.items() if node.died == inf}
        self._take_events()
        self._unheard_births = forks - self._births if machine.forks() == forks else None
        for node in [node for node in self._latest.values() if node.died == inf]:
            if node.born < began and node.pid not in running:
                self._end(node, began, None)

    def _living(self, pid: int, when: float) -> Node:
        earlier = self._latest.get(pid)
        if earlier and earlier.died == inf:
            return earlier
        if pid not in self._older_pids and when > self._listed_at:  # we missed its birth
            self._has_a_gap = True
        self._older_pids.discard(pid)
        node = Node(pid, None, self._listed_at)
        self._latest[pid] = node
        node.is_whole = False
        node.earlier = earlier
        return node

    def _note_fork(self, parents_pid: int, thread: int, pid: int, when: int) -> None:
        earlier = self._latest.get(pid)
        self._births += 1
        if thread != pid:
            if earlier and earlier.is_whole:
                earlier.other_threads += 1
            return
        parent = self._living(parents_pid, when)
        child = Node(pid, parent, when)
        self._latest[pid] = child
        self._older_pids.discard(pid)
        if parent.children is None:
            parent.children = {child}
            parent.first_fork = when
        else:
            parent.children.add(child)
        if earlier:
            child.earlier = earlier
            if earlier.died == inf:  # we missed its exit
                self._has_a_gap = True
                self._end(earlier, when, None)

    def _note_exit(self, thread: int, pid: int, status: int, when: int) -> None:
        """A process ends with its last thread. If we missed its birth, we cannot count them, and take its first."""
        node = self._latest.get(pid)
        if node and node.is_whole and node.died == inf:
            if node.other_threads:
                node.other_threads -= 1
            else:
                self._end(node, when, status)
        elif thread == pid:
            self._end(self._living(pid, when), when, status)

    def _end(self, node: Node, when: float, status: int | None) -> None:
        node.died = when
        node.status = status
        self._ended.append(node)
        self.latest_exit = max(self.latest_exit, when)
        for tell in node.on_exit or ():
            tell()
        while not node.children and node.died != inf and node.parent and node.parent.children:
            node.parent.children.discard(node)
            node = node.parent

    def _forget_the_oldest(self) -> None:
        needed = {node for interest in self.interests for node in interest.needs()}
        oldest = self._ended_before
        self._ended_before = self._ended
        self._ended = []
        for node in oldest:
            if node in needed:
                self._ended_before.append(node)
                continue
            self._forgotten_until = max(self._forgotten_until, node.died)
            if self._latest.get(node.pid) is node:
                del self._latest[node.pid]
            if node.children:
                _pass_on_the_children(node)
            node.is_whole = False
            node.parent = None
            node.earlier = None
            node.children = None


def _pass_on_the_children(node: Node) -> None:
    children = node.children or set()
    for child in children:
        child.parent = node.parent
        child.has_forgotten_ancestors = True
    if node.parent and node.parent.children:
        node.parent.children.discard(node)
        node.parent.children |= children
