"""One sweep of every watch, each in a thread of its own, so that a hung mount holds up no other.

Short of descriptors or threads, the watches take turns.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Container, Iterator
from functools import partial
from math import inf
from queue import Empty, SimpleQueue

from reaper.background import Call
from reaper.linux import machine
from reaper.model import Config, Outcome, Watch
from reaper.status import wording
from reaper.status.summary import Summary
from reaper.sweep.before_reap import Preparations
from reaper.sweep.reap_log import OnReap
from reaper.sweep.walk import ABSENT, OVERHEAD, Access, Sweep, to_the_end

DEFAULT_TIMEOUT = 30.0
_MAX_THREADS = 64
_OWN_DESCRIPTORS = 16  # for the journal, hooks and imports


class Once:
    def __init__(
        self,
        config: Config,
        access: Access,
        timeout: float,
        on_reap: OnReap | None = None,
        only: Container[str] | None = None,
    ) -> None:
        self._config, self._access, self._timeout, self._on_reap = config, access, timeout, on_reap
        self._news: SimpleQueue[tuple[str, list[Outcome] | Sweep | BaseException]] = SimpleQueue()
        self._progress: dict[str, float] = {}
        self._descriptors = 0  # for each sweep
        self._watches = {watch.path: watch for watch in config.watches if only is None or watch.path in only}
        self.summaries = {path: Summary() for path in self._watches}
        self.only_counts_live_locks = False  # which is far quicker than an outcome for each
        self.on_swept: Callable[[Sweep], None] = lambda sweep: None  # runs in the watch's thread

    def run(self) -> Iterator[tuple[str, list[Outcome]]]:
        spare = machine.spare_descriptors() - _OWN_DESCRIPTORS
        at_once = max(min(len(self._watches), spare // (2 * OVERHEAD), _MAX_THREADS), 1)
        self._descriptors, waiting, pending = spare // at_once, list(reversed(self._watches.values())), set[str]()
        self.summaries |= {path: Summary().as_unreadable(wording.CROWDED) for path in self._config.crowded}
        while pending or waiting:
            while waiting and len(pending) < at_once:
                watch = waiting.pop()
                self._progress[watch.path] = time.monotonic()
                try:
                    Call(partial(self._sweep, watch))
                except OSError as error:
                    if pending:
                        at_once, waiting = len(pending), [*waiting, watch]
                        break
                    self._news.put((watch.path, error))
                pending.add(watch.path)
            path = min(pending, key=self._progress.__getitem__)
            try:
                path, news = self._news.get(timeout=max(self._progress[path] + self._timeout - time.monotonic(), 0))
            except Empty:
                if time.monotonic() - self._progress[path] >= self._timeout:
                    self.summaries[path] = self.summaries[path].as_unreadable(wording.why_hung(self._timeout))
                    pending.discard(path)
                continue
            summary = self.summaries[path]
            if isinstance(news, list):
                summary.count_events(news)
                summary.count_locks(news)
                yield path, news
                continue
            pending.discard(path)
            if isinstance(news, Sweep):
                news.conclude(summary)
            elif isinstance(news, ABSENT) and self._watches[path].optional:
                del self.summaries[path]
            elif isinstance(news, OSError):
                self.summaries[path] = summary.as_unreadable(wording.why_unreadable(news))
            else:
                raise news

    def _sweep(self, watch: Watch) -> None:
        preparations = Preparations(retry_after=inf)

        def begin() -> Sweep:
            sweep = Sweep(watch, self._config, self._access, self._on_reap, preparations=preparations)
            sweep.descriptors = self._descriptors
            sweep.glance.counts_live_locks = self.only_counts_live_locks
            return sweep

        try:
            with begin() as sweep:
                for outcomes in to_the_end(begin, preparations, sweep.run()):
                    self._progress[watch.path] = time.monotonic()
                    self._news.put((watch.path, outcomes))
                self.on_swept(sweep)
            self._news.put((watch.path, sweep))
        except BaseException as error:
            self._news.put((watch.path, error))
