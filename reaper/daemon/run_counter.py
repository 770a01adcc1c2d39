"""Note each release of a lock whose rule has `expect_every`."""

from __future__ import annotations

import time
from contextlib import suppress

from reaper.daemon.file_events import FileEvents
from reaper.expected_runs import watched_jobs
from reaper.model import Config, Reason, Rule, Watch
from reaper.status.lock_status import LockStatus
from reaper.watches.rules import rule_for
from reaper.watches.visit import Visit


class RunCounter:
    def __init__(self, events: FileEvents) -> None:
        self._events = events
        self._watch = Watch("", ())
        self._paths: dict[Rule, str] = {}

    def begin_sweep(self, watch: Watch, config: Config) -> str:
        """Return what stands in the way, if anything."""
        before = self._paths
        self._watch = watch
        self._paths = {} if config.dry_run else {rule: path for path, rule in watched_jobs.rules_of(watch).items()}
        try:
            for path in set(before.values()) - set(self._paths.values()):
                watched_jobs.forget(path)
            for path in self._paths.values():
                watched_jobs.note(path)
        except OSError as error:
            return f"`expect_every` raises no alarm, since the daemon cannot write {error.filename}: {error.strerror}"
        return ""

    def see(self, lock: LockStatus, visit: Visit) -> None:
        """A run that finds the flock taken closes the file too, but then it is still held."""
        if lock.path in self._events.closed and not visit.skips_kernel_locks and lock.reason is Reason.KERNEL_MANAGED:
            self._events.closed.discard(lock.path)
            self.note_release(lock.path)

    def note_release(self, lock: str) -> None:
        if not self._paths:
            return
        rule = rule_for(self._watch.rules, lock.removeprefix(self._watch.path).lstrip("/"))
        if rule is None or rule not in self._paths:
            return
        path = self._paths[rule]
        with suppress(OSError):  # the next sweep says why
            watched_jobs.note(path, released=time.time())
        if path not in self._events.jobs_on_time:
            self._events.ask_for_a_sweep()
