"""What the daemon notes for `reaper report`: how long locks are held, and what became of would-be reaps."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Sequence

from reaper.daemon.file_events import FileEvents
from reaper.daemon.inotify import ARRIVES, MOVED_AWAY
from reaper.history import dry_runs
from reaper.history.dry_runs import SparedLocks
from reaper.history.hold_times import Holds
from reaper.model import Action, Config, OwnerState, Reason, Watch
from reaper.status.lock_status import LockStatus
from reaper.status.watch_status import HostStatus


class HistoryRecorder:
    def __init__(self, watch: str, events: FileEvents, on_release: Callable[[str], None]) -> None:
        self._watch = watch
        self._events = events
        self._on_release = on_release
        self._spared = SparedLocks({})
        self._has_read_the_journal = False
        self.holds = Holds(watch)

    def begin_sweep(self, watch: Watch, config: Config) -> None:
        if self._has_read_the_journal or config.dry_run or not any(rule.dry_run for rule in watch.rules):
            return
        self._has_read_the_journal = True
        self._spared.open.update(dry_runs.from_the_journal(below=self._watch))

    def end_sweep(self, hosts: Sequence[HostStatus], locks: Iterable[str]) -> None:
        self.take_events()
        self._spared.after_sweep(self._watch, hosts, locks)

    def take_events(self) -> None:
        turnover = self._events.turnover
        if len(turnover) == turnover.maxlen:  # some are lost, so an end could be paired with another hold's start
            turnover.clear()
            self.holds.forget_starts()
        while turnover:
            path, when, mask = turnover.popleft()
            if mask & ARRIVES:
                self.holds.begin(path, when)
                continue
            if not self.holds.is_abandoned(path):
                self._on_release(path)
            self.holds.end(path, when)
            if mask & MOVED_AWAY:
                self._spared.note_moved_away(path)

    def see(self, lock: LockStatus) -> None:
        if lock.reason is Reason.CHANGED:
            return
        evidence = lock.judgement.evidence if lock.judgement else None
        if lock.action is Action.REAPED or (evidence and evidence.owner.state is OwnerState.GONE):
            self.holds.begin(lock.path, None)
        elif evidence and evidence.owner.state is OwnerState.ALIVE:  # it may be older than the daemon
            self.holds.begin(lock.path, time.monotonic() - evidence.quiet)
        if lock.action is Action.WOULD_REAP or self._spared.open:
            self.take_events()
            self._spared.see(lock)

    def gone(self, path: str) -> None:
        self.take_events()
        self.holds.end(path, None)  # if no event told of it, another host removed it
        self._spared.gone(path)
