"""File events, as hints that a name is worth a recheck. The sweep makes up for any that are lost."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable
from itertools import islice

from reaper.compat import NamedTuple
from reaper.daemon.inotify import (
    ARRIVES,
    CLOSED,
    INOTIFY,
    IS_DIRECTORY,
    ITSELF_GOES,
    LEAVES,
    LOST,
    Subscription,
)
from reaper.hosts import own_beacon_names
from reaper.linux.directory import Directory
from reaper.model import OWN_PREFIX, PAUSE, STOP, Rule
from reaper.state.own_files import BEACON, CLAIM, JOB, PAUSED
from reaper.watches.rules import Rules, rule_for, rules_below

MAX_QUEUED = 10_000
_AT_ONCE = 1024  # so that a flood of events holds up no reap for long


class Turnover(NamedTuple):
    """A lock came or went."""

    path: str
    when: float
    mask: int
    is_under_a_claim: bool


class FileEvents:
    def __init__(self, wake: Callable[[], None], on_turnover: Callable[[Turnover], None]) -> None:
        """`on_turnover` runs in inotify's thread, and `wake` may run in any thread."""
        self.on_turnover = on_turnover
        self.jobs_on_time: set[str] = set()  # the sweep is due when the first of them is
        self.claimed: set[str] = set()  # the directories in which a reaper is removing locks
        self._closed: set[str] = set()  # flock files
        self._wake = wake
        self._followed: list[Subscription] = []
        self._outdated: list[Subscription] = []
        self._guard = threading.Lock()
        self._to_recheck: dict[str, None] = {}  # the oldest first
        self.needs_a_sweep = False  # only a sweep can tell what happened

    def follow(self, directory: Directory, rules: Rules) -> None:
        wants_closes = any(map(_counts_closes, rules))
        watch, listener = INOTIFY.subscribe(directory.fd, _Listener(self, directory, rules), wants_closes)
        self._followed.append((watch, listener))
        # The top of a watch is listed before it is followed. The first time, no event tells what came in between.
        is_new = not directory.parent and all(watch != earlier for earlier, _ in self._outdated)
        if is_new and not directory.listing.keys() >= set(os.listdir(directory.fd)):
            self.ask_for_a_sweep()

    def begin_sweep(self) -> None:
        self.needs_a_sweep = False
        self._outdated += self._followed
        self._followed = []

    def end_sweep(self) -> None:
        INOTIFY.cancel(self._outdated)
        self._outdated = []

    def mark(self, path: str) -> None:
        with self._guard:
            is_the_first = not self._to_recheck
            if len(self._to_recheck) < MAX_QUEUED:
                self._to_recheck[path] = None
            elif path not in self._to_recheck:
                self.needs_a_sweep = True
        if is_the_first:
            self._wake()

    def note_close(self, path: str) -> None:
        if len(self._closed) < MAX_QUEUED:
            self._closed.add(path)
        self.mark(path)

    def take_close(self, path: str) -> bool:
        was_closed = path in self._closed
        self._closed.discard(path)
        return was_closed

    def ask_for_a_sweep(self) -> None:
        self.needs_a_sweep = True
        self._wake()

    def take(self) -> list[str]:
        """Return the next paths to recheck. More may be pending."""
        with self._guard:
            paths = list(islice(self._to_recheck, _AT_ONCE))
            for path in paths:
                del self._to_recheck[path]
        return paths

    def drop_all(self) -> None:
        """For a watch that cannot be read. Its next sweep makes up for them."""
        self.needs_a_sweep = False
        with self._guard:
            self._to_recheck.clear()
        self.end_sweep()

    @property
    def are_pending(self) -> bool:
        return self.needs_a_sweep or bool(self._to_recheck)

    def close(self) -> None:
        INOTIFY.cancel([*self._followed, *self._outdated])


def _counts_closes(rule: Rule | None) -> bool:
    """A job that flocks its file leaves no other trace."""
    return rule is not None and rule.format == "flock" and rule.expect_every is not None


class _Listener:
    def __init__(self, events: FileEvents, directory: Directory, rules: Rules) -> None:
        self._events = events
        self._prefix = directory.prefix
        self._rules = rules
        self._depth = directory.depth

    def __call__(self, name: str, mask: int) -> bool:
        """Return whether the name is a lock's."""
        events = self._events
        if mask & CLOSED:
            if _counts_closes(rule_for(self._rules, name)):
                events.note_close(self._prefix + name)
                return True
        elif not name:
            if mask & LOST or (self._depth == 1 and mask & ITSELF_GOES):
                events.ask_for_a_sweep()
        elif name in (PAUSE, STOP) or name.startswith(PAUSED.prefix):
            events.ask_for_a_sweep()
        elif name.startswith(JOB.prefix):
            if self._prefix + JOB.subject_of(name) not in events.jobs_on_time:
                events.ask_for_a_sweep()
        elif name == CLAIM.prefix:
            if mask & ARRIVES:
                events.claimed.add(self._prefix)
            elif mask & LEAVES:
                events.claimed.discard(self._prefix)
        elif name.startswith(OWN_PREFIX):
            # A host that has just joined may change every verdict.
            joined = mask & ARRIVES and name.startswith(BEACON.prefix)
            if joined and name.partition("@")[0] != own_beacon_names()[0]:
                events.ask_for_a_sweep()
        elif rule_for(self._rules, name):
            self._hear_of_a_lock(self._prefix + name, mask)
            return True
        elif mask & ARRIVES and mask & IS_DIRECTORY and rules_below(self._rules, self._depth, name):
            events.mark(self._prefix + name)
        return False

    def _hear_of_a_lock(self, path: str, mask: int) -> None:
        events = self._events
        if mask & (ARRIVES | LEAVES):
            events.on_turnover(Turnover(path, time.monotonic(), mask, self._prefix in events.claimed))
        events.mark(path)
