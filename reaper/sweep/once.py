"""One sweep of every watch, each in a thread of its own, so that a hung mount holds up no other."""

import threading
import time
from collections.abc import Iterator
from queue import Empty, SimpleQueue
from typing import NamedTuple

from reaper.findings import Outcome
from reaper.judge.inspection import Inspector
from reaper.judge.visit import Access, Outages, Visit, explain_error
from reaper.report.metrics import Census, Tally
from reaper.rules import Config, Watch
from reaper.sweep.reaping import OnReap
from reaper.sweep.walk import Sweep
from reaper.text import duration

DEFAULT_TIMEOUT = 30.0


class Report(NamedTuple):
    """How the sweep of one watch ended."""

    blind: str = ""
    problems: tuple[str, ...] = ()
    failed: bool = False
    unmatched: int = 0
    paused: bool = False


def why_blind(error: OSError) -> str:
    if isinstance(error, FileNotFoundError):
        return "no such directory; create it, or correct the path"
    return f"cannot be read: {explain_error(error)}"


def why_hung(seconds: float) -> str:
    return f"no answer for {duration(seconds)}; is its mount hung?"


class Survey:
    def __init__(
        self, config: Config, access: Access, timeout: float, on_reap: OnReap | None = None, detailed: bool = False
    ) -> None:
        self._config = config
        self._access = access
        self._timeout = timeout
        self._on_reap = on_reap
        self._detailed = detailed
        self._news: SimpleQueue[tuple[str, list[Outcome] | Report | BaseException]] = SimpleQueue()
        self._progress: dict[str, float] = {}
        self.reports: dict[str, Report] = {}
        self.tallies = {watch.path: Tally() for watch in config.watches}

    def run(self) -> Iterator[list[Outcome]]:
        for watch in self._config.watches:
            self._progress[watch.path] = time.monotonic()
            threading.Thread(target=self._sweep, args=(watch,), daemon=True).start()
        while pending := [path for path in self.tallies if path not in self.reports]:
            slowest = min(pending, key=self._progress.__getitem__)
            try:
                path, news = self._news.get(timeout=max(self._progress[slowest] + self._timeout - time.monotonic(), 0))
            except Empty:
                if time.monotonic() - self._progress[slowest] >= self._timeout:
                    self._finish(slowest, Report(blind=why_hung(self._timeout)))
                continue
            if isinstance(news, BaseException):
                raise news
            if isinstance(news, Report):
                self._finish(path, news)
            else:
                self.tallies[path].count(news)
                self.tallies[path].census.count(news)
                yield news

    def _finish(self, path: str, report: Report) -> None:
        tally = self.tallies[path]
        self.reports[path], tally.blind = report, report.blind
        if report.blind:
            tally.census = Census()
        else:
            tally.census.paused, tally.census.finished = report.paused, time.time()

    def _sweep(self, watch: Watch) -> None:
        path = watch.path
        try:
            with Visit(watch, self._config, self._access) as visit:
                sweep = Sweep(Inspector(visit, Outages().regain(visit), detailed=self._detailed), self._on_reap)
                for outcomes in sweep.everything():
                    self._progress[path] = time.monotonic()
                    self._news.put((path, outcomes))
            self._news.put((path, Report("", tuple(visit.problems), visit.failed, sweep.unmatched, sweep.paused)))
        except OSError as error:
            self._news.put((path, Report(blind=why_blind(error))))
        except BaseException as bug:
            self._news.put((path, bug))
