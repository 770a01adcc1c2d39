"""One sweep of every watch, each in a thread of its own, so that a hung mount holds up no other.

Short of descriptors or threads, the watches take turns.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Container, Iterator
from functools import partial
from math import inf
from queue import Empty, SimpleQueue
from typing import Union

from reaper.background import Call
from reaper.linux import machine
from reaper.model import Config, Watch
from reaper.status import wording
from reaper.status.lock_status import LockStatus
from reaper.status.watch_status import WatchStatus
from reaper.sweep.before_reap import BeforeReapHooks
from reaper.sweep.reap_log import OnReap
from reaper.sweep.walk import ABSENT, OVERHEAD, Access, Sweep, until_the_hooks_have_ended

DEFAULT_TIMEOUT = 30.0
_MAX_THREADS = 64
_OWN_DESCRIPTORS = 16  # for the journal, hooks and imports

_Message = Union[list[LockStatus], Sweep, BaseException]  # a batch, the finished sweep, or what ended it


class SweepOnce:
    def __init__(
        self,
        config: Config,
        access: Access,
        timeout: float,
        *,
        only: Container[str] | None = None,
        on_reap: OnReap | None = None,
        on_swept: Callable[[Sweep], None] | None = None,  # runs in the watch's thread
        only_counts_live_locks: bool = False,
    ) -> None:
        self._timeout = timeout
        self._on_swept = on_swept
        self._begin = partial(
            Sweep, config=config, access=access, on_reap=on_reap, only_counts_live_locks=only_counts_live_locks
        )
        self._messages: SimpleQueue[tuple[str, _Message]] = SimpleQueue()
        self._last_progress: dict[str, float] = {}
        self._watches = {watch.path: watch for watch in config.watches if only is None or watch.path in only}
        self.watches = {path: WatchStatus.unswept(path) for path in self._watches}
        for path in config.crowded:
            self.watches[path] = WatchStatus.unswept(path, unreadable=wording.CROWDED)

    def run(self) -> Iterator[tuple[str, list[LockStatus]]]:
        """Yield each batch with the path of its watch. Afterwards, `watches` has the status of each."""
        spare = machine.spare_descriptors() - _OWN_DESCRIPTORS
        at_once = max(min(len(self._watches), spare // (2 * OVERHEAD), _MAX_THREADS), 1)
        descriptors = spare // at_once
        waiting = list(reversed(self._watches.values()))
        running: set[str] = set()
        while running or waiting:
            while waiting and len(running) < at_once:
                if self._start(waiting[-1], descriptors, may_wait=bool(running)):
                    running.add(waiting.pop().path)
                else:
                    at_once = len(running)
            path, message = self._next_message(running)
            if path not in running and isinstance(message, Sweep):  # too late, since its counts were given up
                continue
            if isinstance(message, list):
                self.watches[path].removals.add(message)
                self.watches[path].locks.add(message)
                yield path, message
            else:
                running.discard(path)
                self._note_the_end(path, message)

    def _start(self, watch: Watch, descriptors: int, may_wait: bool) -> bool:
        """Return False if it must wait for another watch's thread to end."""
        self._last_progress[watch.path] = time.monotonic()
        try:
            Call(partial(self._sweep, watch, descriptors))
        except OSError as error:
            if may_wait:
                return False
            self._messages.put((watch.path, error))
        return True

    def _next_message(self, running: set[str]) -> tuple[str, _Message | None]:
        """None stands for a watch that does not answer."""
        while True:
            slowest = min(running, key=self._last_progress.__getitem__)
            time_left = self._last_progress[slowest] + self._timeout - time.monotonic()
            try:
                return self._messages.get(timeout=max(time_left, 0))
            except Empty:
                if time.monotonic() - self._last_progress[slowest] >= self._timeout:
                    return slowest, None

    def _note_the_end(self, path: str, end: Sweep | BaseException | None) -> None:
        status = self.watches[path]
        if isinstance(end, Sweep):
            self.watches[path] = end.watch_status(status.removals, status.locks)
        elif end is None:
            self.watches[path] = WatchStatus.unswept(path, status.removals, wording.why_hung(self._timeout))
        elif isinstance(end, ABSENT) and self._watches[path].optional:
            del self.watches[path]
        elif isinstance(end, OSError):
            self.watches[path] = WatchStatus.unswept(path, status.removals, wording.why_unreadable(end))
        else:
            raise end

    def _sweep(self, watch: Watch, descriptors: int) -> None:
        hooks = BeforeReapHooks(retry_after=inf)
        begin = partial(self._begin, watch, before_reap=hooks, descriptors=descriptors)
        try:
            with begin() as sweep:
                for locks in until_the_hooks_have_ended(begin, hooks, sweep.run()):
                    self._last_progress[watch.path] = time.monotonic()
                    self._messages.put((watch.path, locks))
                if self._on_swept:
                    self._on_swept(sweep)
            self._messages.put((watch.path, sweep))
        except BaseException as error:
            self._messages.put((watch.path, error))
