"""The job that made a lock which names nobody: which of its processes holds the lock, and how it ends.

The holder is the process that would remove the lock at the end. With `touch LOCK` that is not the creator but its
parent. Once the daemon has seen a job remove a name, it knows how far above the creator the holder stands.
"""

from __future__ import annotations

import time
from collections.abc import Sequence
from math import inf
from typing import Any

from reaper.daemon.creators.lineage import Link
from reaper.linux import machine, processes
from reaper.model import JobState

PROBATION = 1.0  # a creator that is gone sooner was a helper, or crashed
_SECOND = 1e9


class CreatorsJob:
    def __init__(self, links: Sequence[Link], since: float, recorded_depth: int | None = None) -> None:
        """`since` is the monotonic time from which we follow it. `recorded_depth` is an earlier daemon's."""
        self.links = links
        self.since = since
        self._recorded_depth = recorded_depth
        self._names = {link.pid: processes.name_of(link.pid) for link in links if link.is_running}
        self.has_a_gap = False  # in the events
        self.highest_changer = 0  # the index of the highest link that has changed the lock, or whose other child has
        self.was_touched = False  # by its creator, as `touch` does
        self.was_closed_early = False  # before the job's end, which a flock file seldom is
        self.is_a_program: bool | None = None  # its creator is no shell, and lives on; None during the probation

    def fields(self, learned_depth: int | None, takes_any_signal: bool) -> dict[str, Any] | None:
        """Return what its record should say now, or None if the lock has no owner after all."""
        fields = {"pid_namespace": machine.pid_namespace(), "job_processes": [list(link[:2]) for link in self.links]}
        creator = self.links[0]
        topmost = self.links[-1]
        if self.is_a_program:
            # Until it fails, it may be a slow helper whose script goes on without it.
            owner = creator if creator.status else topmost
            return fields | {"pid": owner.pid, "start_ticks": owner.start_ticks}
        if not any(link.node for link in self.links) and self._recorded_depth is None:
            return None  # we cannot learn how it ends
        depth = self._depth(learned_depth)
        holder = self.links[depth]
        state = self._state(depth, learned_depth is not None, takes_any_signal)
        if state is JobState.FINISHED and self._was_typed():
            return None
        may_be_taken_over = self.highest_changer > depth  # by another job of the script that started this one
        is_the_holders = learned_depth is not None and self._speaks_for_its_job(holder) and not may_be_taken_over
        owner = holder if is_the_holders else topmost
        return fields | {
            "job_state": state,
            "job_status": self._exit_status(state, depth),
            "job_pid": owner.pid,  # not `pid`, whose end would free the lock however it came
            "job_start_ticks": owner.start_ticks,
            "job_depth": depth,
            "job_holder_runs": holder.status is None,
            "job_name": self._names.get(holder.pid),
        }

    def _speaks_for_its_job(self, holder: Link) -> bool:
        """Another job may have taught us the depth. Then this may be a helper, whose script goes on if it fails."""
        if holder.status is None:
            return True
        return holder.node is not None and holder.node.was_killed and not self._is_a_helper(holder)

    def _depth(self, learned_depth: int | None) -> int:
        """Return the holder's index among the links."""
        depth = learned_depth if learned_depth is not None else self._recorded_depth
        if depth is None:
            depth = 1 if self._is_a_helper(self.links[0]) else 0
        return min(depth, len(self.links) - 1)

    def _is_a_helper(self, creator: Link) -> bool:
        node = creator.node
        return node is not None and not node.has_forked and node.died < (self.since + PROBATION) * _SECOND

    def _state(self, depth: int, is_learned: bool, takes_any_signal: bool) -> JobState:
        """How the holder's ancestors end says nothing: they may run other jobs, long after this one has succeeded."""
        if self.has_a_gap:
            return JobState.UNKNOWN
        deciding = self.links[depth if is_learned else 0 : depth + 1]
        if any(link.status for link in deciding) or (takes_any_signal and self.was_killed):
            return JobState.CRASHED
        if self.links[depth].node is None:
            return JobState.UNKNOWN
        has_ended = all(link.node is None or link.status is not None for link in self.links)
        return JobState.FINISHED if has_ended else JobState.RUNNING

    def _exit_status(self, state: JobState, depth: int) -> int | None:
        if state is JobState.CRASHED:
            return next(link.status for link in (self.links[depth], *self.links) if link.status)
        return 0 if state is JobState.FINISHED else None

    @property
    def was_killed(self) -> bool:
        return any(link.node and link.node.was_killed for link in self.links)

    def _was_typed(self) -> bool:
        """A lone process in another's session, such as a `touch` at a prompt, is no job."""
        creator = self.links[0].node
        return len(self.links) == 1 and not (creator and creator.leads_a_session)

    def may_be_a_flock_user(self, state: JobState) -> bool:
        """Of an ended job that left an empty file. A short flock escapes us, and its file stays on purpose."""
        if state is JobState.CRASHED:
            return not (self.was_killed or self.was_closed_early)
        return state is not JobState.RUNNING and not self.was_touched

    def end_the_probation(self) -> float:
        """Return for how many more seconds it lasts, which is infinite once it is over."""
        left = self.since + PROBATION - time.monotonic()
        if self.is_a_program is not None:
            return inf
        if left > 0:
            return left
        creator = self.links[0]
        try:
            is_a_script = creator.node is not None and processes.is_a_shell(creator.pid)
        except PermissionError:  # a script's lock stays in more cases than a program's
            is_a_script = True
        self.is_a_program = creator.is_running and not is_a_script
        return inf
