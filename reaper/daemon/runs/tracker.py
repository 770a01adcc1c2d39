"""See each run begin and end, and find the process whose exit status tells how it went."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Iterator, Sequence
from math import inf

from reaper import formats
from reaper.compat import NamedTuple
from reaper.daemon.creators import lineage
from reaper.daemon.creators.inbox import Notice
from reaper.linux import processes
from reaper.linux.family_tree import FamilyTree, Node
from reaper.linux.fanotify import ARRIVES, DELETE, LEAVES
from reaper.model import Action, JobState, Judgement, OwnerState, Reason
from reaper.runs import Ending, Run
from reaper.status.lock_status import LockStatus

EXIT_GRACE = 5.0  # a job that lives on for longer after it has released its lock counts as finished
_REMOVAL_EVENT_GRACE = 5.0  # for that event to come, once a look has found the lock missing
_MOST_OPEN = 100_000
_MOST_ENDED = 10_000
_MOST_AWAITED_EXITS = 1000  # beyond that, the oldest runs get less than EXIT_GRACE
_SECOND = 1e9


class OpenRun:
    """Times are monotonic."""

    __slots__ = ("began", "creator", "holder", "is_over", "is_timed", "is_wrapped", "missing_since", "named_pid")

    def __init__(self, began: float, is_timed: bool, creator: Node | None = None) -> None:
        self.began = began
        self.is_timed = is_timed  # we saw it begin
        self.creator = creator
        self.holder: Node | None = None
        self.named_pid: int | None = None  # the PID in its lock, or None until that is written
        self.is_over = False  # and its lock is left over
        self.is_wrapped = False
        self.missing_since: float | None = None  # a look has not found its lock, and no event has said why

    @property
    def is_missing(self) -> bool:
        return self.missing_since is not None

    @property
    def awaits_a_removal_event(self) -> bool:
        return self.missing_since is not None and time.monotonic() < self.missing_since + _REMOVAL_EVENT_GRACE

    @property
    def is_going_on(self) -> bool:
        return not (self.is_over or self.is_missing)


class _Ended(NamedTuple):
    lock: str
    run: OpenRun
    at: float
    status: int | None  # or else its holder's is still to come
    counts_without_a_status: bool
    left_its_lock: bool = False

    @property
    def awaits_an_exit(self) -> bool:
        holder = self.run.holder
        is_running = self.status is None and holder is not None and holder.died == inf
        return is_running and time.monotonic() < self.at + EXIT_GRACE


class RunTracker:
    def __init__(self, tree: FamilyTree | None) -> None:
        self.open: dict[str, OpenRun] = {}
        self._tree = tree
        self._ended: deque[_Ended] = deque(maxlen=_MOST_ENDED)

    def begin(self, path: str, when: float, creator: Node | None = None) -> None:
        if len(self.open) >= _MOST_OPEN:
            self.open.clear()
        earlier = self.open.get(path)
        if not (earlier and earlier.is_going_on):  # a lock that is renamed over itself is the same hold
            self.open[path] = OpenRun(when, is_timed=True, creator=creator)

    def note_creation(self, path: str, when: float) -> None:
        """Begin the run, or give it its start time if a look found its lock before inotify told of it."""
        self.begin(path, when)
        run = self.open[path]
        if not run.is_timed:
            run.began = when
            run.is_timed = True

    def end_by_anyone(self, path: str, when: float, is_a_reap: bool) -> None:
        """For where the kernel does not say who has removed the lock."""
        run = self.open.pop(path, None)
        if run and not run.is_over:
            self.note_end(path, run, when, counts_without_a_status=not is_a_reap)

    def take_notices(self, path: str, notices: Sequence[Notice], is_there: bool) -> None:
        arrivals_and_removals = [notice for notice in notices if notice.mask & (ARRIVES | LEAVES)]
        for notice in arrivals_and_removals:
            arrives = notice.mask & ARRIVES
            leaves = notice.mask & LEAVES
            is_replaced = is_there and notice is arrivals_and_removals[-1]  # the kernel merges one process's events
            if leaves and (is_replaced or not arrives):
                self._end_by(path, notice)
            if arrives:
                self.begin(path, notice.at, notice.node)
            if leaves and arrives and not is_replaced:
                self._end_by(path, notice)

    def _end_by(self, path: str, removal: Notice) -> None:
        run = self.open.pop(path, None)
        if run is None or run.is_over or self._tree is None:
            return
        with self._tree.guard:
            is_by_its_job = run.holder is not None and self._was_removed_by(removal, run.holder)
            if not is_by_its_job and removal.mask & DELETE and not (run.holder and run.holder.status is not None):
                job_line = self._job_line(run.creator)
                common = next((node for node in job_line if self._was_removed_by(removal, node)), None)
                is_by_its_job = common is not None
                run.holder = common or run.holder
        self.note_end(path, run, removal.at, counts_without_a_status=is_by_its_job)

    def _was_removed_by(self, removal: Notice, process: Node) -> bool:
        """Whether that process or one of its descendants removed the lock. Hold the tree's guard."""
        assert self._tree
        return process in lineage.ancestry(removal.node, self._tree)

    def _job_line(self, creator: Node | None) -> Iterator[Node]:
        """What is typed at a prompt is no run."""
        assert self._tree
        for node in lineage.ancestry(creator, self._tree):
            if node.died == inf and not lineage.may_own(node.pid):
                return
            yield node
            if node.leads_a_session or (not node.is_whole and processes.session_of(node.pid) == node.pid):
                return

    def note_end(self, path: str, run: OpenRun, when: float, counts_without_a_status: bool) -> None:
        self._ended.append(_Ended(path, run, when, None, counts_without_a_status))

    def see(self, lock: LockStatus) -> None:
        judgement = lock.judgement
        if judgement is None or lock.reason is Reason.CHANGED:
            return
        owner = judgement.evidence.owner
        has_ended = owner.state is OwnerState.GONE or owner.has_ended
        open_run = self.open.get(lock.path)
        if open_run and open_run.awaits_a_removal_event and not has_ended:
            return  # this is the next job's lock, and that event will bring another look at it
        run = self._run_of(lock.path, judgement)
        # A job can end between the update of its lock's record and the verdict. The next look then has its status.
        is_record_behind = owner.has_ended and judgement.contents.job_state is JobState.RUNNING
        if has_ended and not is_record_behind:
            if not run.is_over:
                ended = run.holder.died / _SECOND if run.holder and run.holder.died < inf else time.monotonic()
                self._ended.append(_Ended(lock.path, run, ended, owner.exit_status, False, left_its_lock=True))
            run.is_over = True
        elif owner.job and run.holder is None and not judgement.contents.job_state:  # that may be only a launcher
            run.holder = self.node_of(owner.job.pid)
        if lock.action is Action.REAPED:
            del self.open[lock.path]

    def _run_of(self, path: str, judgement: Judgement) -> OpenRun:
        contents = judgement.contents
        named_pid = None if contents.by_creator else contents.pid
        run = self.open.get(path)
        if run is None or run.is_missing:
            self.open[path] = OpenRun(time.monotonic() - judgement.evidence.quiet, is_timed=False)
        elif run.named_pid and named_pid and run.named_pid != named_pid:  # it has been written over
            self.end_by_anyone(path, time.monotonic(), is_a_reap=True)
            self.begin(path, time.monotonic() - judgement.evidence.quiet)
        run = self.open[path]
        run.named_pid = named_pid
        run.is_wrapped = contents.format == "metadata" and formats.blocks_by_existing(contents)
        return run

    def node_of(self, pid: int) -> Node | None:
        if self._tree is None:
            return None
        with self._tree.guard:
            return self._tree.find(pid)

    def note_missing(self, path: str, looked_at: float) -> None:
        """The run stays open, since the event of its lock's removal may be on its way."""
        run = self.open.get(path)
        if run and run.began < looked_at:  # or it is the next run
            run.missing_since = looked_at

    def forget_the_long_missing(self) -> None:
        """If no event has told of a removal, another host made it."""
        for path in [path for path, run in self.open.items() if run.is_missing and not run.awaits_a_removal_event]:
            self.forget(path)

    def forget(self, path: str) -> None:
        self.open.pop(path, None)

    @property
    def has_ended_runs(self) -> bool:
        return bool(self._ended)

    @property
    def has_many_ended_runs(self) -> bool:
        """Whether `take_settled` would surely return a large batch."""
        return len(self._ended) >= 2 * _MOST_AWAITED_EXITS

    def has_ended_a_run_of(self, path: str) -> bool:
        return any(ended.lock == path for ended in self._ended)

    def take_settled(self, is_the_last_time: bool) -> list[Run]:
        """Return the runs whose outcome is known by now."""
        if self._tree:
            with self._tree.guard:
                self._tree.catch_up()
        newest_first = list(reversed(self._ended))
        self._ended.clear()
        most_awaited = 0 if is_the_last_time else _MOST_AWAITED_EXITS
        runs = []
        for ended in newest_first:
            if ended.awaits_an_exit and len(self._ended) < most_awaited:
                self._ended.appendleft(ended)
            elif run := _as_a_run(ended):
                runs.append(run)
        runs.reverse()
        return runs


def _as_a_run(ended: _Ended) -> Run | None:
    run = ended.run
    status = ended.status
    if status is None and run.holder:
        outlived_its_lock = run.holder.died > ended.at * _SECOND
        if outlived_its_lock and not ended.counts_without_a_status:  # someone took its lock away
            return None
        status = run.holder.status
    if status is None and not ended.counts_without_a_status:
        return None
    seconds = max(ended.at - run.began, 0.0) if run.is_timed else None
    wall_time = time.time() - (time.monotonic() - ended.at)
    return Run(ended.lock, Ending(status or 0), wall_time, seconds, ended.left_its_lock, run.is_wrapped)
