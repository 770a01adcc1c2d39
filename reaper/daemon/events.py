"""File events, as hints that a name is worth a recheck. The sweep makes up for any that are lost.

This uses watchdog's inotify layer without its observer, whose queues have no bound and which holds back all events
for half a second after each move out of a watch, that is, after each reap.
"""

import itertools
import threading
from collections.abc import Callable
from os import fsdecode

from watchdog.observers.inotify_c import CallbackId, InotifyEvent, InotifyFD, Mask, WatchDescriptor
from watchdog.observers.inotify_c import InotifyConstants as In

from reaper.judge.sharing import BEACON, own_beacon_names
from reaper.linux.directory import Directory
from reaper.model import OWN_PREFIX, PAUSE, STOP
from reaper.sweep import job_records
from reaper.sweep.rules import Rules, rule_for, rules_below

MAX_DIRTY = 10_000
# No open or close events: our own reading would wake us again, for ever.
_ARRIVES, _LEAVES = In.IN_CREATE | In.IN_MOVED_TO, In.IN_DELETE | In.IN_MOVED_FROM
_MASK = Mask(_ARRIVES | _LEAVES | In.IN_MODIFY | In.IN_ATTRIB | In.IN_DELETE_SELF | In.IN_MOVE_SELF)

OnName = Callable[[str, bool], None]  # a lock's path, and whether it was created or else removed


class _Reader(InotifyFD):
    def run(self) -> None:
        """With no queue of our own, the kernel's bounds the backlog and reports an overflow."""
        while self.should_keep_running():
            for event in self.read_events():
                self.handle_event(event)


class Events:
    def __init__(self, wake: Callable[[], None]) -> None:
        self.on_name: OnName | None = None
        self.jobs_on_time: set[str] = set()  # the sweep is due when the first of them is
        self._wake = wake
        self._reader: _Reader | None = None
        self._ids = itertools.count()
        self._followed: list[tuple[WatchDescriptor, CallbackId]] = []
        self._outdated: list[tuple[WatchDescriptor, CallbackId]] = []
        self._guard = threading.Lock()
        self._dirty: set[str] = set()
        self.lost = False  # only a sweep can tell what happened

    def follow(self, directory: Directory, rules: Rules) -> None:
        if self._reader is None:
            self._reader = _Reader()
            self._reader.start()
        # By descriptor, so that it is the very directory we sweep, even behind a symlink.
        path, listener_id = f"/proc/self/fd/{directory.fd}".encode(), CallbackId(next(self._ids))
        descriptor = self._reader.add_callback(path, _MASK, _Listener(self, directory, rules), listener_id)
        self._followed.append((descriptor, listener_id))

    def begin_sweep(self) -> None:
        self.lost = False
        self._outdated += self._followed
        self._followed = []

    def end_sweep(self) -> None:
        if self._reader:
            self._reader.remove_callbacks(self._outdated)
        self._outdated = []

    def mark(self, path: str) -> None:
        with self._guard:
            first = not self._dirty
            if len(self._dirty) < MAX_DIRTY:
                self._dirty.add(path)
            elif path not in self._dirty:
                self.lost = True
        if first:
            self._wake()

    def lose(self) -> None:
        self.lost = True
        self._wake()

    def take(self) -> set[str]:
        with self._guard:
            dirty, self._dirty = self._dirty, set()
        return dirty

    @property
    def pending(self) -> bool:
        return self.lost or bool(self._dirty)

    def close(self) -> None:
        if self._reader:
            self._reader.stop()


class _Listener:
    def __init__(self, events: Events, directory: Directory, rules: Rules) -> None:
        self._events = events
        self._prefix = directory.prefix
        self._rules = rules
        self._depth = directory.depth

    def on_event(self, event: InotifyEvent) -> None:
        events, name, mask = self._events, fsdecode(event.name), event.mask
        if not name:
            if self._depth == 1 and mask & (In.IN_DELETE_SELF | In.IN_MOVE_SELF | In.IN_UNMOUNT):
                events.lose()
        elif name in (PAUSE, STOP):
            events.lose()
        elif name.startswith(job_records.PREFIX):
            if self._prefix + name.removeprefix(job_records.PREFIX) not in events.jobs_on_time:
                events.lose()
        elif name.startswith(OWN_PREFIX):
            # A host that has just joined may change every verdict.
            joined = mask & _ARRIVES and name.startswith(BEACON)
            if joined and name.partition("@")[0] != own_beacon_names()[0]:
                events.lose()
        elif rule_for(self._rules, name):
            events.mark(self._prefix + name)
            if events.on_name and mask & (In.IN_CREATE | _LEAVES):
                events.on_name(self._prefix + name, bool(mask & In.IN_CREATE))
        elif mask & _ARRIVES and mask & In.IN_ISDIR and rules_below(self._rules, self._depth, name):
            events.mark(self._prefix + name)

    def on_watch_deleted(self, wd: WatchDescriptor) -> None:
        """The sweep that follows a root's deletion starts afresh, and a subdirectory needs nothing."""

    def on_queue_overflow(self) -> None:
        """on_events_lost follows."""

    def on_events_lost(self) -> None:
        self._events.lose()
