"""A lock's job in the daemon's family tree: all of its dead owner's living descendants by birth, except the agents.

Where the tree does not know the owner from its birth on, it follows the processes that a search of /proc has found.
"""

from __future__ import annotations

import signal
import time
from collections.abc import Collection, Iterable, Iterator
from math import inf

from reaper.hosts import CLOCK_SLACK
from reaper.linux import machine, processes
from reaper.linux.family_tree import FamilyTree, Node
from reaper.linux.process_table import TABLE
from reaper.linux.processes import Presence
from reaper.owners.agents import is_an_agent

_SECOND = 1e9
_SLACK = CLOCK_SLACK * _SECOND
_EXIT_EVENT_DELAY = 0.05  # seconds, at the most


class Family:
    __slots__ = (
        "__weakref__", "_found", "_is_forgotten", "_met_dead", "_owners", "_searched_at", "_tree", "_waiting_shells",
        "_written_at",
    )  # fmt: skip

    def __init__(self, tree: FamilyTree) -> None:
        self._tree = tree
        self._owners: tuple[Node, ...] = ()  # each process that had the lock's PID, here or in a container
        self._met_dead: tuple[Node, ...] = ()  # those of them that had ended before we read the lock
        self._waiting_shells: tuple[Node, ...] = ()  # those of their parents that started them in the foreground
        self._written_at = -inf
        self._is_forgotten = False  # the owner, before we came to read its lock
        self._found: tuple[Node, ...] = ()  # by a search of /proc
        self._searched_at = -inf
        with tree.guard:
            tree.interests.add(self)

    def needs(self) -> Iterable[Node]:
        return *self._owners, *self._waiting_shells, *self._found

    def note_writing(self, pids: Iterable[int], seconds_ago: float) -> None:
        """One of these PIDs was the owner's when the lock last changed."""
        with self._tree.guard:
            self._tree.catch_up()
            self._written_at = time.monotonic_ns() - seconds_ago * _SECOND
            self._searched_at = -inf
            for latest in filter(None, map(self._tree.find, pids)):
                for node in filter(None, (latest, latest.earlier)):
                    if node not in self._owners and lived_at(node, self._written_at, _SLACK):
                        self._add_owner(node)
            self._is_forgotten = not self._owners and self._tree.may_have_forgotten(self._written_at)

    def _add_owner(self, node: Node) -> None:
        self._owners += (node,)
        if node.died != inf:
            self._met_dead += (node,)
        elif node.parent and _is_in_the_foreground_of_a_script(node, node.parent):
            self._waiting_shells += (node.parent,)

    def follow(self, pids: Collection[int], searched_at: float) -> None:
        """At that time, all that may be left of the job was among these."""
        with self._tree.guard:
            self._tree.catch_up()
            nodes = [self._tree.find(pid) for pid in pids]
            self._found = tuple(filter(None, nodes))
            self._searched_at = searched_at if nodes and all(nodes) else -inf

    def _dead_owners(self) -> list[Node]:
        """The event of an exit can come a moment after the exit."""
        return [node for node in self._owners if not is_running(node)]

    def exit_status(self) -> int | None:
        """Of the owner, as from wait(2), if we saw it end."""
        deadline = time.monotonic() + _EXIT_EVENT_DELAY
        while True:
            with self._tree.guard:
                owners = self._dead_owners()
                if len(owners) != 1:
                    return None
                if owners[0].died != inf or time.monotonic() > deadline:
                    return owners[0].status
                self._tree.catch_up()
            if owners[0].died == inf:
                time.sleep(0.0002)

    def members(self) -> list[int]:
        """The PIDs of the job that still run."""
        with self._tree.guard:
            owners = self._dead_owners()
            passed_over: set[Node] = set()
            while True:
                # One that has ended may have forked first, so go on until the events bring nobody new.
                self._tree.catch_up()
                unasked = set(_living_from(self._first_generation(owners))) - passed_over
                working = sorted(node.pid for node in unasked if is_running(node) and not is_an_agent(node.pid))
                if working or not unasked:
                    return working
                passed_over |= unasked

    def _first_generation(self, owners: Iterable[Node]) -> list[Node]:
        nodes = list(self._found)
        for owner in owners:
            nodes += owner.children or ()
            nodes += self._possible_clones_of(owner)
        return nodes

    def _possible_clones_of(self, owner: Node) -> list[Node]:
        """The kernel reports a child that was made with CLONE_PARENT as one of the owner's parent."""
        parent = owner.parent
        if parent is None or not parent.children or owner.last_exec == -inf:
            return []
        if parent in self._waiting_shells:  # it starts nothing while it waits, but the rest of a pipeline
            return [node for node in parent.children if owner.born < node.born < owner.died]
        since = max(owner.born, parent.last_exec)
        forked = (node for node in parent.children if node.last_exec == -inf and since < node.born < owner.died)
        return [node for node in forked if processes.is_a_copy_of(node.pid, parent.pid) is False]

    @property
    def is_known_from_birth(self) -> bool:
        """Whether we know the owner, and have had every event since it began."""
        with self._tree.guard:
            owners = self._dead_owners()
            return bool(owners) and all(node.is_whole and node.born > self._tree.unbroken_since for node in owners)

    @property
    def is_followed(self) -> bool:
        """Whether we have had every event since the owner began, or since a search."""
        return self._searched_at > self._tree.unbroken_since or self.is_known_from_birth

    def is_sure_of(self, members: Collection[int]) -> bool:
        """Whether these are the owner's descendants, and the only ones."""
        with self._tree.guard:
            descendants = _living_from(child for owner in self._dead_owners() for child in owner.children or ())
            return self.is_known_from_birth and {node.pid for node in descendants}.issuperset(members)

    def is_surely_over(self) -> bool:
        """Where no birth has been missed, a search of /proc could find nobody whom the tree would not rule out."""
        with self._tree.guard:
            if self.members() or not self.is_known_from_birth:
                return False
            return self._tree.has_heard_of_every_birth(born_before=self._no_forks_after())

    def _no_forks_after(self) -> float:
        """A time after which no process of the job can have forked."""
        if any(owner.died == inf for owner in self._owners) or self._first_generation(self._owners):
            return inf  # the tree still shows one of them alive
        return self._tree.latest_exit

    def not_ruled_out(self, orphans: Collection[int], owners_pid: int, may_be_in_a_container: bool) -> list[int]:
        """Return those that may be of the job, although they are not among its members."""
        with self._tree.guard:
            self._tree.catch_up()
            if self._is_forgotten:
                self._is_forgotten = False
                self._tree.gaps += 1
            nodes = {pid: self._tree.find(pid) for pid in orphans}
            known = {pid: node for pid, node in nodes.items() if node and not _is_another_by_now(node)}
            if len(known) < len(nodes):  # a lost event may not show otherwise
                self._tree.note_gap()
            # If we never saw the owner alive, the process that had its PID on the host may not be the one.
            met_alive = (node for node in self._owners if node not in self._met_dead)
            may_be_another = may_be_in_a_container and all(map(is_running, met_alive))
            is_followed = self.is_followed
            left = [pid for pid in nodes if pid not in known]
            for pid, node in known.items():
                row = TABLE.row(pid)
                has_container_pids = may_be_another and not self._found and bool(row and row.pids_in_containers)
                if is_followed and not has_container_pids:
                    continue
                if self._may_descend_from_the_owner(node, owners_pid, has_container_pids):
                    left.append(pid)
            return left

    def _may_descend_from_the_owner(self, node: Node, owners_pid: int, has_container_pids: bool) -> bool:
        """Its line is followed up to a living ancestor, which keeps the lock itself if it is of the job."""
        while node.is_whole and node.parent and not node.has_forgotten_ancestors:
            node = node.parent
            if is_running(node):
                return False
            if node.pid == owners_pid or node in self._owners:
                return True
            if has_container_pids and lived_at(node, self._written_at, _SECOND):
                return True
        return True


def lived_at(node: Node, moment: float, slack: float) -> bool:
    had_begun = not node.is_whole or node.born <= moment + slack
    return had_begun and node.died >= moment - slack


def _living_from(first_generation: Iterable[Node]) -> Iterator[Node]:
    """Those of these and of their descendants that live."""
    waiting = list(first_generation)
    while waiting:
        node = waiting.pop()
        if node.died == inf:
            yield node
        waiting += node.children or ()


def _is_in_the_foreground_of_a_script(node: Node, parent: Node) -> bool:
    """A shell gives a background job a process group, or else has it ignore these signals, before the exec."""
    if node.last_exec == -inf or processes.group_of(node.pid) != processes.group_of(parent.pid):
        return False
    try:
        if not processes.is_a_shell(parent.pid):
            return False
    except PermissionError:
        return False
    ignored = processes.signals(node.pid, b"SigIgn")
    return not ignored & {signal.SIGINT, signal.SIGQUIT} and is_running(node)


def is_running(node: Node) -> bool:
    if node.died != inf:
        return False
    process = processes.look(node.pid)
    return process.presence is not Presence.EXITED and not _began_after(process.start_ticks, node)


def _is_another_by_now(node: Node) -> bool:
    process = processes.look(node.pid)
    return process.presence is not Presence.EXITED and (node.died != inf or _began_after(process.start_ticks, node))


def ticks_before(node: Node) -> int:
    """Start ticks that are no later than its own."""
    return int(_uptime_at_birth(node) * processes.TICKS_PER_SECOND) - 1 if node.is_whole else 0


def _uptime_at_birth(node: Node) -> float:
    """Start ticks go on during a suspend, and the events' clock does not. So after one, this is too late."""
    return node.born / _SECOND + machine.uptime() - time.monotonic()


def _began_after(ticks: int | None, node: Node) -> bool:
    return ticks is not None and ticks / processes.TICKS_PER_SECOND > _uptime_at_birth(node) + 1
