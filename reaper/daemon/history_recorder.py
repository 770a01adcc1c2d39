"""All that a worker notes of what happens in its watch: each run, and what became of would-be reaps."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Iterable, Sequence
from math import inf

from reaper.daemon.creators import Creators
from reaper.daemon.creators.inbox import Notice
from reaper.daemon.file_events import MAX_QUEUED, FileEvents, Turnover
from reaper.daemon.inotify import ARRIVES, CREATED, MOVED_AWAY
from reaper.daemon.runs import flock
from reaper.daemon.runs.flock import FlockRuns
from reaper.daemon.runs.recorder import RunRecorder
from reaper.daemon.runs.tracker import RunTracker
from reaper.history import dry_runs
from reaper.history.dry_runs import SparedLocks
from reaper.linux.family_tree import FamilyTree
from reaper.model import Action, Config, JobState, Reason, Watch
from reaper.status.lock_status import LockStatus
from reaper.status.watch_status import WatchStatus
from reaper.watches.visit import Visit

_GATHER = 0.5  # runs cost less in a batch, and must not hold up a row of reaps


class HistoryRecorder:
    def __init__(self, watch: Watch, events: FileEvents, tree: FamilyTree | None, creators: Creators) -> None:
        self._watch = watch.path
        self._events = events
        self._creators = creators
        self._knows_who_acts = creators.knows_who_acts  # then fanotify's notices replace inotify's events
        self._turnover: deque[Turnover] = deque(maxlen=MAX_QUEUED)
        self._runs = RunTracker(tree)
        self._flock_runs = FlockRuns(self._runs, tree, events.mark)
        self._recorder = RunRecorder(watch)
        self._spared = SparedLocks({})
        self._has_read_the_journal = False
        self._jobs_with_a_problem: set[str] = set()
        self._next_settling = inf

    def begin_sweep(self, watch: Watch, config: Config) -> str:
        """Return a warning, or ""."""
        if not (self._has_read_the_journal or config.dry_run) and any(rule.dry_run for rule in watch.rules):
            self._has_read_the_journal = True
            self._spared.open.update(dry_runs.from_the_journal(below=self._watch))
        warning = self._recorder.begin_sweep(watch, config)
        self._settle()  # so that no job is called overdue whose run has just ended
        return warning

    def end_sweep(self, status: WatchStatus, locks: Iterable[str]) -> None:
        self.take_events()
        self._runs.forget_the_long_missing()
        self._spared.after_sweep(self._watch, status.hosts, locks)
        self._jobs_with_a_problem = {job.path for job in status.jobs if job.kind}
        crashing = {job.path: job.past_runs for job in status.jobs if job.is_crashing}
        if self._recorder.note_recoveries(crashing, self._runs.open):
            self._events.ask_for_a_sweep()

    @property
    def due(self) -> float:
        return min(self._next_settling, self._recorder.holds.due)

    def do_what_is_due(self) -> None:
        self.take_events()
        now = time.monotonic()
        if now >= self._next_settling or self._runs.has_many_ended_runs:
            self._settle()
        if self._runs.has_ended_runs:
            self._next_settling = min(self._next_settling, now + _GATHER)
        if now >= self._recorder.holds.due:
            self._recorder.holds.log()

    def close(self) -> None:
        self.take_events()
        self._settle(is_the_last_time=True)
        self._recorder.holds.log()

    def _settle(self, is_the_last_time: bool = False) -> None:
        self._next_settling = inf
        if not self._runs.has_ended_runs:
            return
        if self._recorder.record(self._runs.take_settled(is_the_last_time), self._jobs_with_a_problem):
            self._events.ask_for_a_sweep()

    def take_notices(self, path: str, notices: Sequence[Notice], is_there: bool) -> None:
        if notices and self._knows_who_acts(path):
            self._runs.take_notices(path, notices, is_there)
            self._flock_runs.take_notices(path, notices)

    def hear_from_inotify(self, turnover: Turnover) -> None:
        """From inotify's thread. Where fanotify tells of the runs, only a dry run needs to hear of a move."""
        if turnover.mask & MOVED_AWAY or not self._knows_who_acts(turnover.path):
            self._turnover.append(turnover)

    def take_events(self, until: float = inf) -> None:
        turnover = self._turnover
        if len(turnover) == turnover.maxlen:  # some are lost, so an end could be paired with another run's start
            turnover.clear()
            self._runs.open.clear()
        while turnover and turnover[0].when < until:
            path, when, mask, is_under_a_claim = turnover.popleft()
            if mask & MOVED_AWAY:
                self._spared.note_moved_away(path)
            if self._knows_who_acts(path):
                continue
            if mask & CREATED:
                self._runs.note_creation(path, when)
            elif mask & ARRIVES:
                self._runs.begin(path, when)
            else:
                self._runs.end_by_anyone(path, when, is_a_reap=bool(mask & MOVED_AWAY) and is_under_a_claim)

    def see(self, lock: LockStatus, visit: Visit) -> None:
        if lock.reason is Reason.CHANGED:
            return
        self.take_events(until=visit.began)
        judgement = lock.judgement
        if judgement is None or not flock.is_for(judgement):
            may_yet_be_flocked = judgement is not None and judgement.contents.job_state is JobState.RUNNING
            if not may_yet_be_flocked:  # as after `exec 9>FILE` has made it
                self._flock_runs.forget(lock.path)
            self._runs.see(lock)
        elif not visit.skips_kernel_locks:
            kernel_lock = judgement.evidence.kernel_lock
            was_closed = not kernel_lock and self._events.take_close(lock.path) and not self._knows_who_acts(lock.path)
            if kernel_lock or lock.reason is Reason.KERNEL_MANAGED:  # so its coming and going is no run
                self._runs.forget(lock.path)
            self._creators.hear_of_opens(lock.path)
            self._flock_runs.see(lock.path, kernel_lock, was_closed)
        if lock.action is Action.WOULD_REAP or self._spared.open:
            self.take_events()
            self._spared.see(lock)

    def has_a_run_just_ended(self, path: str) -> bool:
        """Then the store does not have it yet."""
        return self._runs.has_ended_a_run_of(path)

    def note_missing(self, path: str, visit: Visit) -> None:
        self.take_events()
        self._runs.note_missing(path, looked_at=visit.began)
        self._flock_runs.forget(path)
        self._spared.gone(path)
