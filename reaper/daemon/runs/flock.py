"""See the runs of a job that flocks its file. Such a file neither comes nor goes, and anyone may open it."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from functools import partial
from math import inf

from reaper.daemon.creators import lineage
from reaper.daemon.creators.inbox import Notice
from reaper.daemon.runs.tracker import OpenRun, RunTracker
from reaper.linux import processes
from reaper.linux.family_tree import FamilyTree, Node
from reaper.linux.fanotify import ATTRIB, CLOSE_WRITE, CREATE, MODIFY, OPEN
from reaper.model import Judgement, KernelLock, Reason
from reaper.status import appearance, time_limits

_MOST_OPENERS = 16
_STARTING_TIME = 60.0
_SECOND = 1e9
_AT_ONCE = 0.02 * _SECOND  # too soon for an interpreter, such as that of `reaper report`


def is_for(judgement: Judgement) -> bool:
    if judgement.verdict.reason is Reason.HELD:
        return not time_limits.remains_a_lock_once_unlocked(judgement)
    is_empty = appearance.is_only_empty(judgement) and not judgement.contents.format
    return is_empty or judgement.verdict.reason is Reason.KERNEL_MANAGED


class _Opener:
    def __init__(self, at: float) -> None:
        self.at = at
        self.mask = 0
        self.is_another_program = False  # than flock(1)

    def was_a_run(self, node: Node, may_have_got_the_lock: bool) -> bool:
        """Of one that ended before we saw it hold the file. A backup, a `scan` and a skipped run open it too."""
        if self.mask & ATTRIB:  # as `touch` does
            return False
        if self.mask & (MODIFY | CLOSE_WRITE):  # as after `exec 9>FILE`
            return may_have_got_the_lock
        # flock(1) opens it for reading. It forks at once if it gets the lock, and not at all otherwise.
        return not self.is_another_program and 0 < node.first_fork - node.last_exec < _AT_ONCE


class FlockRuns:
    def __init__(self, runs: RunTracker, tree: FamilyTree | None, recheck: Callable[[str], None]) -> None:
        self._runs = runs
        self._tree = tree
        self._recheck = recheck
        self._openers: dict[str, dict[Node, _Opener]] = {}
        self._held: dict[str, OpenRun] = {}

    def take_notices(self, path: str, notices: Sequence[Notice]) -> None:
        for notice in notices:
            openers = self._openers.get(path, {})
            if notice.node and notice.mask & (OPEN | CREATE) and len(openers) < _MOST_OPENERS:
                openers.setdefault(notice.node, _Opener(notice.at))
                self._openers[path] = openers
            if notice.node in openers:
                openers[notice.node].mask |= notice.mask

    def forget(self, path: str) -> None:
        """It has gone, or is no flock file."""
        self._openers.pop(path, None)
        self._held.pop(path, None)

    def see(self, path: str, kernel_lock: KernelLock | None, was_closed: bool) -> None:
        """For a look that has read the kernel's locks. `was_closed` is for where we do not learn who opens it."""
        last_run = self._end_the_run_if_over(path, kernel_lock)
        openers = self._openers.pop(path, {})
        running = {node: opener for node, opener in openers.items() if node.died == inf}
        ended = {node: opener for node, opener in openers.items() if node not in running}
        was_held_throughout = kernel_lock and last_run is None and (path in self._held or kernel_lock.is_inherited)
        if not was_held_throughout:
            self._note_short_runs(path, ended, last_run, is_held=kernel_lock is not None)
        if kernel_lock:
            self._note_held(path, kernel_lock, running)
            if path in self._held:
                return
        elif was_closed and last_run is None:
            self._runs.note_end(path, OpenRun(0, is_timed=False), time.monotonic(), counts_without_a_status=True)
        for node, opener in running.items():
            opener.is_another_program = processes.name_of(node.pid) not in ("flock", "")
        if running:
            self._openers[path] = running
            self._await_exits(path, list(running))

    def _note_short_runs(self, path: str, ended: dict[Node, _Opener], last_run: OpenRun | None, is_held: bool) -> None:
        """Those that ended before we saw them hold the file. One that ended while another held it was skipped."""
        last_holder = last_run.holder if last_run else None
        free_since = last_holder.died if last_holder else -inf
        for node, opener in ended.items():
            may_have_got_it = not is_held and free_since < node.died
            if node is not last_holder and opener.was_a_run(node, may_have_got_it):
                run = OpenRun(min(opener.at, max(node.born, node.last_exec) / _SECOND), is_timed=True)
                run.holder = node
                self._runs.note_end(path, run, node.died / _SECOND, counts_without_a_status=True)

    def _end_the_run_if_over(self, path: str, kernel_lock: KernelLock | None) -> OpenRun | None:
        run = self._held.get(path)
        if run is None:
            return None
        died = run.holder.died / _SECOND if run.holder else inf
        if kernel_lock and died == inf:
            return None
        if not run.is_over:
            self._runs.note_end(path, run, min(died, time.monotonic()), counts_without_a_status=True)
        run.is_over = True
        if not (kernel_lock and kernel_lock.is_inherited):
            del self._held[path]
        return run

    def _note_held(self, path: str, kernel_lock: KernelLock, openers: dict[Node, _Opener]) -> None:
        if path in self._held or not kernel_lock.exclusive or kernel_lock.is_inherited:
            return
        holder = self._runs.node_of(kernel_lock.holder) if kernel_lock.holder else None
        if holder is None and self._tree:  # it has just ended, and without its exit status it would pass for finished
            return
        opener = next((node for node in self._line_of(holder) if node in openers), None)
        began = openers[opener].at if opener else time.monotonic()
        # A hung run is known by its holder's age, so a program that takes the lock again and again has no usual runs.
        run = OpenRun(began, is_timed=opener is not None and opener.born / _SECOND > began - _STARTING_TIME)
        run.holder = opener or holder
        self._held[path] = run
        self._await_exits(path, [run.holder] if run.holder else [])

    def _line_of(self, node: Node | None) -> list[Node]:
        if self._tree is None:
            return []
        with self._tree.guard:
            return list(lineage.ancestry(node, self._tree))

    def _await_exits(self, path: str, nodes: Sequence[Node]) -> None:
        if self._tree is None:
            return
        with self._tree.guard:
            for node in nodes:
                node.tell_of_its_exit(_Recheck(self._recheck, path))


class _Recheck(partial[None]):
    """Equal for one path, so that a process that lives for long gathers only one of them."""

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Recheck) and (self.func, self.args) == (other.func, other.args)

    def __hash__(self) -> int:
        return hash(self.args)
