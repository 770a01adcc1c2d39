"""The job of a process that made a lock: that process, and its ancestors up to the leader of their session."""

from __future__ import annotations

import os
import signal
import time
from collections.abc import Iterator
from typing import NamedTuple

from reaper.linux import machine, processes
from reaper.linux.family_tree import FamilyTree, Node
from reaper.linux.processes import Presence
from reaper.owners import family

FRESH = 5.0  # if we were frozen for longer, a PID may be another process's by now
_SLACK = 0.5


class Link(NamedTuple):
    pid: int
    start_ticks: int
    node: Node | None = None  # without it, we will not learn how it ends

    @property
    def is_running(self) -> bool:
        return processes.presence_of(self.pid, self.start_ticks) is Presence.RUNNING


def of(creator: int, seconds_ago: float, tree: FamilyTree | None) -> list[Link]:
    """The creator comes first. In any doubt it is empty."""
    if not 0 < creator != os.getpid() or seconds_ago > FRESH:
        return []
    try:
        if tree is None:
            return list(_by_proc(creator, seconds_ago))
        with tree.guard:
            tree.catch_up()
            links = list(_by_birth(tree, creator, time.monotonic_ns() - seconds_ago * 1e9))
    except PermissionError:  # without that ancestor, the job would seem over too soon
        return []
    while links and not _may_be_the_first(links[-1]):
        links.pop()
    return links


def _by_proc(pid: int, seconds_ago: float) -> Iterator[Link]:
    session = processes.session_of(pid)
    latest_start = machine.uptime() - seconds_ago + _SLACK
    while pid and processes.session_of(pid) == session and _may_own(pid):
        ticks = _start_of(pid)
        if ticks is None or ticks / processes.TICKS_PER_SECOND > latest_start:
            return
        yield Link(pid, ticks)
        pid = processes.parent_of(pid)


def _by_birth(tree: FamilyTree, creator: int, made_at: float) -> Iterator[Link]:
    node = tree.find(creator)
    session = None
    while node and family.lived_at(node, made_at, _SLACK * 1e9):
        ticks = None
        if family.is_running(node):
            session = session or processes.session_of(node.pid)
            if processes.session_of(node.pid) not in (session, None) or not _may_own(node.pid):
                return
            ticks = _start_of(node.pid)
        if ticks is not None and family.is_running(node):
            yield Link(node.pid, ticks, node)
            above = node.parent if node.is_whole else tree.find(processes.parent_of(node.pid))
        else:
            yield Link(node.pid, family.ticks_before(node), node)
            above = node.parent
        if node.leads_a_session or node.pid == session:
            return
        node = above


def _start_of(pid: int) -> int | None:
    """None if it has exited."""
    process = processes.look(pid)
    if process.start_ticks is None and process.presence is not Presence.EXITED:
        raise PermissionError(f"/proc hides process {pid}")
    return process.start_ticks


def _may_be_the_first(link: Link) -> bool:
    """One that has ended may have been someone's shell, unless its session had only just begun."""
    node = link.node
    is_a_new_session = node and node.is_whole and node.leads_a_session and time.monotonic_ns() - node.born < FRESH * 1e9
    return bool(is_a_new_session) or link.is_running


def _may_own(pid: int) -> bool:
    """A kernel thread, such as the NFS server's, has no session."""
    return pid != 1 and processes.session_of(pid) != 0 and not _is_someones_shell(pid)


def _is_someones_shell(pid: int) -> bool:
    """A script that was started from a terminal is not: it neither leads the session nor controls jobs."""
    if not processes.has_a_terminal(pid):
        return False
    controls_jobs = processes.signals(pid, b"SigIgn") >= {signal.SIGTSTP, signal.SIGTTOU}
    return controls_jobs or (processes.session_of(pid) == pid and processes.is_a_shell(pid))
