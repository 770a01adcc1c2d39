"""A process that seems to have made a lock, and whom that makes the lock's owner."""

from __future__ import annotations

import os
import stat
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

from reaper.daemon.creation import lineage
from reaper.daemon.creation.lineage import Link
from reaper.linux import machine, processes, snapshots
from reaper.linux.family_tree import FamilyTree
from reaper.model import JobState

PROBATION = 1.0  # a creator that is gone sooner was a helper, or crashed


class Candidate(NamedTuple):
    links: Sequence[Link]  # none for one that is out already, but still stands in the way of later openers
    handle: str | None
    noticed: float
    wrote: bool


def nominate(pid: int, fd: int, skew: float, wrote: bool, tree: FamilyTree | None) -> Candidate:
    """`fd` is the very file that the process made."""
    is_put_back = processes.is_a_reaper(pid)
    links = [] if is_put_back else lineage.of(pid, time.time() + skew - os.fstat(fd).st_ctime, tree)
    return Candidate(links, snapshots.handle_of(fd), time.monotonic(), wrote)


class Attribution(NamedTuple):
    """Whose a lock is. As its processes end, `record` changes."""

    links: Sequence[Link]
    handle: str
    works_itself: bool  # the creator lives on, and is no shell

    def record(self) -> dict[str, Any]:
        """Earlier releases know only `pid`, and reap when that process ends. So a script's is under another key."""
        creator = self.links[0]
        first = self.links[-1]
        fields = {"pid_namespace": machine.pid_namespace(), "job_processes": [link[:2] for link in self.links]}
        if not self.works_itself:
            return fields | {"job_state": self._state(), "job_pid": first.pid, "job_start_ticks": first.start_ticks}
        # Until it fails, it may be a slow helper whose script goes on without it.
        owner = creator if creator.node and creator.node.status else first
        return fields | {"pid": owner.pid, "start_ticks": owner.start_ticks}

    def _state(self) -> JobState:
        nodes = [link.node for link in self.links]
        if any(node and node.was_killed for node in nodes):
            return JobState.CRASHED
        return JobState.FINISHED if all(node and node.status is not None for node in nodes) else JobState.RUNNING


def attribution(candidate: Candidate, real_path: str) -> Attribution | None:
    """Once its probation is over."""
    if not (candidate.links and candidate.handle):
        return None
    creator = candidate.links[0]
    if not (candidate.wrote or _has_open_for_writing(creator.pid, real_path)):
        return None
    if creator.node is None:  # we cannot learn how a job ends, so only a creator that lives on counts
        return Attribution(candidate.links, candidate.handle, works_itself=True) if creator.is_running else None
    try:
        works_itself = not processes.is_a_shell(creator.pid) and creator.is_running
    except PermissionError:  # a script's lock stays in more cases than a program's
        works_itself = False
    is_a_lone_helper = len(candidate.links) == 1 and not (creator.is_running or creator.node.was_killed)
    return None if is_a_lone_helper else Attribution(candidate.links, candidate.handle, works_itself)


def _has_open_for_writing(pid: int, real_path: str) -> bool:
    try:
        links = [f"/proc/{pid}/fd/{fd}" for fd in os.listdir(f"/proc/{pid}/fd")]
        return any(os.readlink(link) == real_path and os.lstat(link).st_mode & stat.S_IWUSR for link in links)
    except OSError:
        return False
