"""Note each release of a lock whose rule has `expect_every`."""

from __future__ import annotations

import time
from contextlib import suppress

from reaper.daemon.file_events import Events
from reaper.expected_runs import watched_jobs
from reaper.model import Config, Outcome, Reason, Rule, Watch
from reaper.watches.rules import rule_for
from reaper.watches.visit import Visit


class Expectations:
    def __init__(self, events: Events) -> None:
        self._events = events
        self._watch = Watch("", ())
        self._paths: dict[Rule, str] = {}

    def begin_sweep(self, watch: Watch, config: Config) -> str:
        """Returns what stands in the way, if anything."""
        before, self._watch = self._paths, watch
        self._paths = {} if config.dry_run else {rule: path for path, rule in watched_jobs.rules_of(watch).items()}
        try:
            for path in set(before.values()) - set(self._paths.values()):
                watched_jobs.forget(path)
            for path in self._paths.values():
                watched_jobs.note(path)
        except OSError as error:
            return f"`expect_every` raises no alarm, since the daemon cannot write {error.filename}: {error.strerror}"
        return ""

    def see(self, outcome: Outcome, visit: Visit) -> None:
        """A run that finds the flock taken closes the file too, but then it is still held."""
        if outcome.path in self._events.closed and not visit.hurried and outcome.reason is Reason.KERNEL_MANAGED:
            self._events.closed.discard(outcome.path)
            self.note_release(outcome.path)

    def note_release(self, lock: str) -> None:
        rule = rule_for(self._watch.rules, lock.removeprefix(self._watch.path).lstrip("/")) if self._paths else None
        if rule and (path := self._paths.get(rule)):
            with suppress(OSError):  # the next sweep says why
                watched_jobs.note(path, released=time.time())
            if path not in self._events.jobs_on_time:
                self._events.lose()
