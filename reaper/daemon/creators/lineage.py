"""The line of a process that made a lock: that process, and its ancestors up to the leader of their session."""

from __future__ import annotations

import os
import signal
import time
from collections.abc import Iterator, Sequence
from math import inf

from reaper.compat import NamedTuple
from reaper.linux import launchers, machine, processes
from reaper.linux.family_tree import FamilyTree, Node
from reaper.linux.processes import Presence
from reaper.owners import family

FRESH = 5.0  # if we were frozen for longer, a PID may be another process's by now
_SLACK = 0.5
_SECOND = 1e9


class Link(NamedTuple):
    pid: int
    start_ticks: int
    node: Node | None = None  # without it, we will not learn how it ends

    @property
    def is_running(self) -> bool:
        return processes.presence_of(self.pid, self.start_ticks) is Presence.RUNNING

    @property
    def status(self) -> int | None:
        """As from wait(2), if we have seen it end."""
        return self.node.status if self.node else None


def of(creator: int, seconds_ago: float, tree: FamilyTree | None) -> list[Link]:
    """The creator comes first. In any doubt it is empty, as it is for a service's worker and for what is typed."""
    if not 0 < creator != os.getpid() or seconds_ago > FRESH or processes.is_a_reaper(creator):
        return []
    try:
        if tree is None:
            links = list(_by_proc(creator, seconds_ago))
        else:
            with tree.guard:
                tree.catch_up()
                links = list(_by_birth(tree, creator, time.monotonic_ns() - seconds_ago * _SECOND))
        if any(map(_is_a_worker, links)):
            return []
    except PermissionError:  # without that ancestor, the job would seem over too soon
        return []
    while links and not _may_be_the_first(links[-1]):
        links.pop()
    return links


def ancestry(node: Node | None, tree: FamilyTree) -> Iterator[Node]:
    """Yield that process, and then its ancestors by birth. Hold the tree's guard."""
    while node:
        yield node
        if node.is_whole:
            node = node.parent
        else:
            node = tree.find(processes.parent_of(node.pid)) if family.is_running(node) else None


def nearest_common(links: Sequence[Link], other: Node | None, tree: FamilyTree) -> int | None:
    """Return the index of the first link that is that other process, or an ancestor of it."""
    indexes = {link.node: index for index, link in enumerate(links)}
    with tree.guard:
        return next((indexes[node] for node in ancestry(other, tree) if node in indexes), None)


def _by_proc(pid: int, seconds_ago: float) -> Iterator[Link]:
    session = processes.session_of(pid)
    latest_start = machine.uptime() - seconds_ago + _SLACK
    while pid and processes.session_of(pid) == session and may_own(pid):
        ticks = _start_of(pid)
        if ticks is None or ticks / processes.TICKS_PER_SECOND > latest_start:
            return
        yield Link(pid, ticks)
        pid = processes.parent_of(pid)


def _by_birth(tree: FamilyTree, creator: int, made_at: float) -> Iterator[Link]:
    session = None
    for node in ancestry(tree.find(creator), tree):
        if not family.lived_at(node, made_at, _SLACK * _SECOND):
            return
        ticks = None
        if family.is_running(node):
            session = session or processes.session_of(node.pid)
            if processes.session_of(node.pid) not in (session, None) or not may_own(node.pid):
                return
            ticks = _start_of(node.pid)
        if ticks is None or not family.is_running(node):  # or those may be another process's
            ticks = family.ticks_before(node)
        yield Link(node.pid, ticks, node)
        if node.leads_a_session or node.pid == session:
            return


def _start_of(pid: int) -> int | None:
    """None if it has exited."""
    process = processes.look(pid)
    if process.start_ticks is None and process.presence is not Presence.EXITED:
        raise PermissionError(f"/proc hides process {pid}")
    return process.start_ticks


def _may_be_the_first(link: Link) -> bool:
    """One that has ended may have been someone's shell, unless it had only just begun."""
    node = link.node
    is_new = node is not None and node.is_whole and time.monotonic_ns() - node.born < FRESH * _SECOND
    return is_new or link.is_running


def may_own(pid: int) -> bool:
    """A kernel thread, such as the NFS server's, has no session."""
    if pid == 1 or processes.session_of(pid) == 0:
        return False
    return not launchers.starts_jobs(pid) and not _is_someones_shell(pid)


def _is_someones_shell(pid: int) -> bool:
    """A script that was started from a terminal is not: it neither leads the session nor controls jobs."""
    if not processes.has_a_terminal(pid):
        return False
    controls_jobs = processes.signals(pid, b"SigIgn") >= {signal.SIGTSTP, signal.SIGTTOU}
    return controls_jobs or (processes.session_of(pid) == pid and processes.is_a_shell(pid))


def _is_a_worker(link: Link) -> bool:
    """It serves one request after another, so neither its life nor its end says anything about a lock.

    Such a process is a mere copy of its service's first one, as under php-fpm, Apache and gunicorn.
    """
    if link.is_running:
        parent = processes.parent_of(link.pid)
        is_a_copy = processes.is_a_copy_of(link.pid, parent)
    elif link.node and link.node.is_whole and link.node.parent and family.is_running(link.node.parent):
        parent = link.node.parent.pid
        is_a_copy = link.node.last_exec == -inf
    else:
        return False
    return bool(is_a_copy) and not processes.is_a_shell(parent)
