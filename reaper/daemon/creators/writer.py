"""What its writer tells about a lock that names a PID: which container's that is, and whose child."""

from __future__ import annotations

import time
from collections.abc import Sequence
from math import ceil, inf
from typing import Any

from reaper.daemon.creators import lineage
from reaper.daemon.creators.inbox import Notice
from reaper.linux import launchers, machine, mounts, processes
from reaper.linux.directory import Directory
from reaper.linux.family_tree import FamilyTree, Node
from reaper.linux.process_table import TABLE
from reaper.linux.processes import Presence
from reaper.model import Contents, ProcessIdentity
from reaper.owners import family

_SECOND = 1e9
_COARSE = 0.01 * _SECOND  # a file's time can be this much too early
_EXIT_EVENT_WAIT = 0.002  # the kernel tells of an exit just after a pidfd does


class Container:
    """The one in which a lock was written."""

    def __init__(self, init: ProcessIdentity, namespace: int | None, owner: Node | None, is_own_pid: bool) -> None:
        self.owner = owner  # the process that has the lock's PID in it
        self.init = init  # its first process
        self._namespace = namespace
        self._is_own_pid = is_own_pid  # the writer's
        self._written_by_tick = ceil(machine.uptime() * processes.TICKS_PER_SECOND)

    def fields(self) -> dict[str, Any]:
        # `echo 1 > LOCK` in a container's first process may set a flag. If so, it is more likely to end well.
        has_crashed = self._is_own_pid and self.owner is not None and bool(self.owner.status)
        return {
            "container": list(self.init),
            "pid_namespace": self._namespace,
            "started_by_tick": self._written_by_tick,
            "is_surely_a_pid": has_crashed,
        }


def container_of(notice: Notice, contents: Contents, directory: Directory, tree: FamilyTree) -> Container | None:
    """None for a lock that was written on the host, and in any doubt."""
    assert contents.pid
    with tree.guard:
        running = next(filter(family.is_running, lineage.ancestry(notice.node, tree)), None)
    if running is None or notice.node is None:
        return None
    namespace = processes.namespace_of(running.pid)
    if namespace is None:
        return None
    if namespace != machine.pid_namespace():
        return _running_container(notice.node, namespace, contents, tree)
    if running is notice.node or contents.host or not launchers.is_a_runtime(running.pid):
        return None
    # The writer has gone. So has its container, unless one that could be it still has that PID.
    if _runs_on_the_host(contents.pid):
        return None
    if any(mounts.may_reach(pid, directory.origin) for pid in _running_in_containers(contents.pid)):
        return None
    return Container(ProcessIdentity(notice.node.pid, family.ticks_before(notice.node)), None, notice.node, True)


def _running_container(writer: Node, namespace: int, contents: Contents, tree: FamilyTree) -> Container | None:
    assert contents.pid
    init = _find_in(namespace, 1)
    init_ticks = processes.start_ticks(init) if init else None
    if init is None or init_ticks is None:
        return None
    pid = _find_in(namespace, contents.pid)
    with tree.guard:
        owner = tree.find(pid) if pid else None
        is_of_the_writers_line = owner in list(lineage.ancestry(writer, tree))
    if contents.host and not is_of_the_writers_line:  # it may well be another machine's
        return None
    if owner is None and _runs_on_the_host(contents.pid):  # as when a script passes its own PID into a sandbox
        return None
    return Container(ProcessIdentity(init, init_ticks), namespace, owner, is_own_pid=owner is writer)


def _running_in_containers(inner_pid: int) -> list[int]:
    pids = TABLE.nested().get(inner_pid, ())
    return [pid for pid in pids if processes.look(pid).presence is not Presence.EXITED]


def _find_in(namespace: int, inner_pid: int) -> int | None:
    for pid in _running_in_containers(inner_pid):
        if processes.namespace_of(pid) == namespace and processes.status_numbers(pid, b"NSpid")[-1:] == (inner_pid,):
            return pid
    return None


def _runs_on_the_host(pid: int) -> bool:
    process = processes.look(pid)
    return pid != 1 and process.presence is not Presence.EXITED and not process.is_the_kernels


class NamedChild:
    """As after `work & echo $! > LOCK`. The script may go on under the lock once that child is done."""

    def __init__(self, child: Node, script: Node, script_ticks: int) -> None:
        self.child = child
        self.script = script
        self.may_be_overwritten = False  # its PID in the lock, by a writer whom we could not look up
        self._identity = [script.pid, script_ticks]

    def fields(self, tree: FamilyTree) -> dict[str, Any]:
        self._await_the_news_of_its_exit(tree)
        if self.child.was_killed or self.script.died < self.child.died:
            return {}
        # The script keeps the lock in any case. With `child_has_exited` it also replaces the lock's PID as the owner.
        return {"script": self._identity, "child_has_exited": self.child.died != inf and not self.may_be_overwritten}

    def _await_the_news_of_its_exit(self, tree: FamilyTree) -> None:
        if self.child.died != inf or processes.look(self.child.pid).presence is not Presence.EXITED:
            return
        deadline = time.monotonic() + _EXIT_EVENT_WAIT
        while True:
            with tree.guard:
                tree.catch_up()
            if self.child.died != inf or not machine.readable([tree.events.fd], deadline - time.monotonic()):
                return
            if time.monotonic() > deadline:
                return


def named_child(
    child: Node | None, writers: Sequence[Notice], written_at: float, tree: FamilyTree
) -> NamedChild | None:
    """None unless the child's parent, or a helper of that, wrote the lock while the child ran."""
    script = child.parent if child else None
    if child is None or script is None or child.has_forgotten_ancestors:
        return None
    with tree.guard:
        lines = [list(lineage.ancestry(notice.node, tree)) for notice in writers if notice.node is not child]
    if not any(script in line and child not in line for line in lines):
        return None
    ticks = processes.start_ticks(script.pid)
    if ticks is None or not family.is_running(script) or not lineage.may_own(script.pid):
        return None
    if processes.look(script.pid).is_a_worker or _was_dead_already(child, script, written_at * _SECOND):
        return None
    return NamedChild(child, script, ticks)


def _was_dead_already(child: Node, script: Node, written_at: float) -> bool:
    if child.died > written_at + _COARSE:
        return False
    # The times are too close to tell. But a shell writes `$!` just after the birth, when short work may be over.
    is_newborn = child.died > written_at and child.born > written_at - _COARSE
    return not (is_newborn and processes.is_a_shell(script.pid))
