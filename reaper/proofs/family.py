"""A lock's owner in the daemon's family tree.

A dead owner's job is all its living descendants by birth, except a daemon that it left on purpose. That is a process
with a session of its own, where a process between the two exited by itself, and the owner went on for a second more.
"""

from __future__ import annotations

import time
from collections.abc import Container, Iterable, Iterator
from math import inf

from reaper.linux import machine, processes
from reaper.linux.family_tree import Node, Tree
from reaper.linux.processes import Presence
from reaper.proofs.sharing import CLOCK_SLACK

_SECOND = 1e9
_SLACK = CLOCK_SLACK * _SECOND
_WENT_ON = _SECOND


class Family:
    __slots__ = ("__weakref__", "_met_alive", "_suspects", "_tree", "_written_at")

    def __init__(self, tree: Tree) -> None:
        self._tree = tree
        self._suspects: tuple[Node, ...] = ()  # each process that had the lock's PID, here or in a container
        self._met_alive: tuple[Node, ...] = ()
        self._written_at = -inf
        with tree.guard:
            tree.interests.add(self)

    def needs(self) -> Iterable[Node]:
        return self._suspects

    def note_writing(self, pids: Iterable[int], seconds_ago: float) -> None:
        """One of these PIDs was the owner's when the lock last changed."""
        with self._tree.guard:
            self._tree.catch_up()
            self._written_at = time.monotonic_ns() - seconds_ago * _SECOND
            for latest in filter(None, map(self._tree.find, pids)):
                for node in filter(None, (latest, latest.earlier)):
                    if node not in self._suspects and lived_at(node, self._written_at, _SLACK):
                        self._suspects += (node,)
                        self._met_alive += (node,) if node.died == inf else ()

    def _dead_owners(self) -> list[Node]:
        """The event of an exit can come a moment after the exit."""
        return [node for node in self._suspects if not is_running(node)]

    def members(self) -> list[int]:
        """The PIDs of the job that still run."""
        with self._tree.guard:
            owners, ended = self._dead_owners(), set[Node]()
            while True:
                # One that has ended may have forked first, so go on until the events bring nobody new.
                self._tree.catch_up()
                unasked = {node for owner in owners for node in _job_of(owner)} - ended
                running = sorted(node.pid for node in unasked if is_running(node))
                if running or not unasked:
                    return running
                ended |= unasked

    @property
    def is_followed(self) -> bool:
        """Whether we know the owner, and have had every event since it began."""
        with self._tree.guard:
            owners = self._dead_owners()
            return bool(owners) and all(node.is_whole and node.born > self._tree.unbroken_since for node in owners)

    def is_surely_over(self) -> bool:
        """Where no birth has been missed, a search of /proc could find nobody whom the tree would not rule out."""
        with self._tree.guard:
            return not self.members() and self.is_followed and self._tree.has_heard_of_every_birth

    def rules_out(self, pids: Iterable[int]) -> bool:
        """For a job without members. A lost event may not show yet, so the tree must account for each of these."""
        with self._tree.guard:
            self._tree.catch_up()
            for pid in pids:
                node = self._tree.find(pid)
                if node is None or _is_another_by_now(node):
                    self._tree.note_gap()
            return self.is_followed

    def possible_heirs(self, later: Iterable[int], earlier: Container[int]) -> list[int]:
        """For an owner in a container that ended before we learned its number on the host.

        `later` and `earlier` are the containers' processes whose PIDs in there come after and before the owner's.
        """
        with self._tree.guard:
            if not all(map(is_running, self._met_alive)):
                return []
            nodes = filter(None, map(self._tree.find, later))
            return [node.pid for node in nodes if self._may_be_an_heir(node, earlier) and is_running(node)]

    def _may_be_an_heir(self, node: Node, earlier: Container[int]) -> bool:
        ancestor, one_could_have_written = node.parent, False
        while ancestor and not is_running(ancestor):
            one_could_have_written |= lived_at(ancestor, self._written_at, _SECOND)
            ancestor = ancestor.parent
        return one_could_have_written and ancestor is not None and ancestor.pid in earlier


def lived_at(node: Node, moment: float, slack: float) -> bool:
    had_begun = not node.is_whole or node.born <= moment + slack
    return had_begun and node.died >= moment - slack


def _job_of(owner: Node) -> Iterator[Node]:
    latest_quit = min(owner.died, time.monotonic_ns()) - _WENT_ON
    waiting = [(child, False, False) for child in owner.children or ()]
    while waiting:
        node, has_own_session, was_left = waiting.pop()
        has_own_session |= node.leads_a_session or node.is_below_a_session
        was_left |= node.ancestor_quit <= latest_quit
        if has_own_session and was_left:
            continue
        if node.died == inf:
            yield node
        waiting += [(child, has_own_session, was_left or node.quit <= latest_quit) for child in node.children or ()]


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
