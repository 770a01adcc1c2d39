"""Tell whether a process may be an orphan: one that its parent has not started, but only adopted.

When a process ends, its children pass to the nearest ancestor that has asked for them, which is called a subreaper,
or else to init. /proc shows neither who is a subreaper nor who has been adopted. So a process may be an orphan unless
something shows that its parent started it.
"""

from __future__ import annotations

import os
import time
from contextlib import closing, suppress
from functools import cache

from reaper.compat import cached_property
from reaper.linux import launchers, machine, processes
from reaper.linux.processes import Presence

_LEAVE_AN_ORPHAN = "exec 3<&0; read line <&3 & echo $!"


class Parent:
    """A living process, and what tells its own children from those that it may have adopted."""

    def __init__(self, pid: int, is_init: bool) -> None:
        self._pid = pid
        self._is_init = is_init  # the host's, or a container's
        self._session = processes.session_of(pid)
        self._group = processes.group_of(pid)

    def may_have_adopted(self, child: int) -> bool:
        is_a_copy = processes.is_a_copy_of(child, self._pid)
        if is_a_copy and self._is_a_launcher:  # cron can be a container's init
            return False
        if self._is_its_hook_or_matcher(child):
            return False
        if self._is_init or is_a_copy is False:
            return True
        session = processes.session_of(child)
        if session not in (child, self._session):
            return True
        if is_a_copy or self._is_a_subreaper is False:
            return False
        if self._is_a_subreaper:
            return True
        if session == child and processes.has_a_terminal(child):  # as under tmux; an orphan's has been hung up
            return False
        # Subreapers such as tini and `systemd --user` give each job a process group of its own.
        return processes.group_of(child) != self._group

    def may_adopt_within(self, group: int) -> bool:
        return self._group == group and self._is_a_subreaper is None

    def is_surely_own_child(self, child: int) -> bool:
        return bool(processes.is_a_copy_of(child, self._pid)) or self._is_its_hook_or_matcher(child)

    def _is_its_hook_or_matcher(self, child: int) -> bool:
        return self._is_a_reaper and processes.is_a_hook_or_matcher(child)

    @cached_property
    def _is_a_launcher(self) -> bool:
        return launchers.starts_sessions_or_containers(self._pid)

    @cached_property
    def _is_a_reaper(self) -> bool:
        return processes.is_a_reaper(self._pid)

    @cached_property
    def _is_a_subreaper(self) -> bool | None:
        """None if that cannot be known."""
        if self._is_a_launcher or self._group == 0:  # that is the group of the kernel's threads
            return False
        with suppress(PermissionError):
            if processes.is_a_shell(self._pid):
                return False
        lineage = _our_lineage()
        if self._pid not in lineage:
            return None
        subreaper = our_subreaper()
        if subreaper not in lineage or lineage.index(subreaper) < lineage.index(self._pid):
            return None
        return self._pid == subreaper


@cache
def _our_lineage() -> list[int]:
    return [os.getpid(), *processes.ancestors_of(os.getpid())]


@cache
def our_subreaper() -> int | None:
    """Leave an orphan for a moment, and see who adopts it. Jobs often run under the same supervisor as we do."""
    if machine.in_container():  # its init may never collect that orphan
        return None
    try:
        return _adopter_of_an_orphan()
    except (OSError, ValueError):
        return None


def _adopter_of_an_orphan() -> int:
    import _socket

    ours, its = _socket.socketpair()
    with closing(ours), closing(its):
        streams = [(os.POSIX_SPAWN_DUP2, its.fileno(), fd) for fd in (0, 1)]
        shell = os.posix_spawn("/bin/sh", ["sh", "-c", _LEAVE_AN_ORPHAN], {}, file_actions=streams)
        with suppress(ChildProcessError):  # another thread has collected it
            os.waitpid(shell, 0)
        orphan = int(ours.recv(32, _socket.MSG_DONTWAIT))
        adopter = processes.parent_of(orphan)
        ours.send(b"\n")
    deadline = time.monotonic() + 1
    while processes.look(orphan).presence is Presence.RUNNING and time.monotonic() < deadline:
        time.sleep(0.0002)  # our own search must not meet it
    if adopter == os.getpid():
        with suppress(ChildProcessError):
            os.waitpid(orphan, 0)
    return adopter


os.register_at_fork(after_in_child=_our_lineage.cache_clear)
