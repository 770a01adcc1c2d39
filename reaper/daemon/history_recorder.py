"""What the daemon notes for `reaper report`: how long locks are held, and what became of would-be reaps."""

from __future__ import annotations

import time
from collections.abc import Callable

from reaper.daemon.file_events import Events
from reaper.daemon.inotify import ARRIVES, MOVED_AWAY
from reaper.history import dry_runs
from reaper.history.dry_runs import Observer
from reaper.history.hold_times import Holds
from reaper.model import Action, Config, Outcome, Reason, State, Watch
from reaper.status.summary import Summary
from reaper.text import printable


class Observations:
    def __init__(self, watch: str, events: Events, on_release: Callable[[str], None]) -> None:
        self._watch, self._events, self._on_release = watch, events, on_release
        self._observer, self._moved = Observer({}), set[str]()
        self._observer.moved_away = self._moved
        self._has_read_the_journal = False
        self._seen: set[str] = set()
        self.holds = Holds(watch)

    def begin_sweep(self, watch: Watch, config: Config) -> None:
        if not (self._has_read_the_journal or config.dry_run) and any(rule.dry_run for rule in watch.rules):
            self._has_read_the_journal, prefix = True, printable(self._watch).rstrip("/") + "/"
            self._observer.open.update(
                each for each in dry_runs.from_the_journal().items() if each[0].startswith(prefix)
            )
        self._seen.clear()

    def end_sweep(self, summary: Summary) -> None:
        self.take_events()
        self._observer.after_sweep(self._watch, summary.hosts, self._seen)
        self._moved.clear()

    def take_events(self) -> None:
        turnover = self._events.turnover
        if len(turnover) == turnover.maxlen:  # some are lost, so an end could be paired with another hold's start
            turnover.clear()
            self.holds.forget_starts()
        while turnover:
            path, when, mask = turnover.popleft()
            if mask & ARRIVES:
                self.holds.begin(path, when)
            else:
                if not self.holds.is_abandoned(path):
                    self._on_release(path)
                self.holds.end(path, when)
                if mask & MOVED_AWAY and printable(path) in self._observer.open:
                    self._moved.add(path)

    def see(self, outcome: Outcome) -> None:
        path, action, reason, judgement = outcome[:4]
        if reason is Reason.CHANGED:
            return
        if action is Action.REAPED or (judgement and judgement.evidence.owner.state is State.GONE):
            self.holds.begin(path, None)
        elif judgement and judgement.evidence.owner.state is State.ALIVE:  # it may be older than the daemon
            self.holds.begin(path, time.monotonic() - judgement.evidence.quiet)
        if action is Action.WOULD_REAP or self._observer.open:
            self.take_events()
            self._observer.see(outcome)
            self._seen.add(printable(path))
            self._moved.discard(path)

    def gone(self, path: str) -> None:
        self.take_events()
        self.holds.end(path, None)  # if no event told of it, another host removed it
        self._observer.gone(path)
        self._seen.discard(printable(path))
        self._moved.discard(path)
