"""The daemon: a worker thread per watch, and a main thread that never touches a watched file system."""

from __future__ import annotations

import ctypes
import errno
import os
import resource
import signal
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from reaper import journal
from reaper.alarms.background import Alerting, Report
from reaper.background import Call
from reaper.config import ConfigError
from reaper.config.paths import Paths
from reaper.daemon import process_events_thread, systemd
from reaper.daemon.worker import Worker
from reaper.hooks import Hooks
from reaper.journal import Event
from reaper.linux.family_tree import Tree
from reaper.linux.machine import readable
from reaper.linux.wakeup import Wakeup
from reaper.metrics import MetricsFile, measure
from reaper.model import Config, Watch
from reaper.status.problems import OpenProblems, about_watch
from reaper.status.summary import Summary
from reaper.status.wording import CROWDED, why_hung
from reaper.sweep.walk import OVERHEAD
from reaper.text import counted, printable

HUNG_AFTER = 10.0
_STARTING_TIME = 2.0
_STOPPING_TIME = 2.0
_LOOK_AGAIN = 2.0  # for directories that a wildcard may fit by now
_DESCRIPTORS_EACH = 4  # that a watch needs at the least
_M_ARENA_MAX = -8
_REPORT_GAP = 1.0  # between two updates of the status and the metrics


class Daemon:
    def __init__(self, config: Config, reload: Callable[[], Config], dry_run: bool) -> None:
        self._config = config
        self._reload = reload
        self._dry_run = dry_run
        self._hooks = Hooks()
        self._workers: dict[str, Worker] = {}
        self._problems = OpenProblems()
        self._metrics: MetricsFile | None = None
        self._metrics_writer: Call[None] | None = None
        self._news = Wakeup()
        self._alerting = Alerting(self._hooks, self._news.ring)
        self._status = ""
        self._unwatched: dict[str, str] = {}  # and why
        self._paths = Paths(config)
        self._next_look = 0.0
        self._tree: Tree | None = None
        self._gaps = 0

    def run(self) -> int:
        signals = _catch_signals()
        # By default each thread takes up to 72 MB of address space.
        threading.stack_size(2 * 2**20)
        getattr(ctypes.CDLL(None), "mallopt", lambda *_: 0)(_M_ARENA_MAX, 2)
        self._tree = process_events_thread.begin()
        self._configure(self._config, "started")
        self._wait_for(lambda worker, seconds: worker.swept.wait(seconds), _STARTING_TIME)
        self._report()
        systemd.notify("READY=1")
        watchdog = systemd.watchdog_period()
        while True:
            period = min(watchdog / 3, max(self._config.interval, _REPORT_GAP))
            ready = readable([signals, self._news.fd], min(period, _LOOK_AGAIN) if self._paths.may_change else period)
            self._news.clear()
            with suppress(OSError):  # short of descriptors
                self._follow_paths()
            if not all(worker.is_alive() and not worker.crashed for worker in self._workers.values()):
                journal.log(Event.FAILED, "a worker died of an internal error; exiting")
                return 1
            if not any(worker.is_wedged(min(HUNG_AFTER, watchdog / 2)) for worker in self._workers.values()):
                systemd.notify("WATCHDOG=1")
            self._report()
            gap = min(_REPORT_GAP, watchdog / 3) if ready else 0
            received = os.read(signals, 256) if readable([signals], gap) else b""
            if signal.SIGTERM in received or signal.SIGINT in received:
                return self._stop()
            if signal.SIGHUP in received:
                self._reconfigure()

    def _reconfigure(self) -> None:
        systemd.notify(f"RELOADING=1\nMONOTONIC_USEC={time.monotonic_ns() // 1000}")
        try:
            self._configure(self._reload(), "reloaded")
        except ConfigError as error:
            journal.log(Event.BAD_CONFIG, f"not reloaded, the old config stays in force: {error}")
        self._report()
        systemd.notify("READY=1")

    def _configure(self, written: Config, done: str) -> None:
        self._paths = Paths(written, self._news.ring)
        self._paths.look(_STARTING_TIME)
        self._apply(self._paths.config(), done)

    def _follow_paths(self) -> None:
        if self._paths.may_change and time.monotonic() >= self._next_look:
            self._next_look = time.monotonic() + _LOOK_AGAIN / 2
            self._paths.look(0)
        if (config := self._paths.config()) != self._config:
            self._apply(config, "directories came or went")

    def _apply(self, config: Config, done: str) -> None:
        for path in set(config.crowded) - set(self._config.crowded):
            about_watch(Event.BLIND, path, CROWDED).log()
        self._config, self._unwatched = config, dict.fromkeys(config.crowded, CROWDED)
        old, self._workers = self._workers, {}
        for watch in config.watches:
            # A worker that stays keeps what it has learned about its locks.
            if worker := old.pop(watch.path, None):
                worker.reconfigure(watch, config)
            else:
                try:
                    worker = self._start(watch, len(self._workers) + len(old))
                except (OSError, RuntimeError, MemoryError) as error:
                    why = f"cannot be watched: {getattr(error, 'strerror', None) or error or 'out of memory'}"
                    self._unwatched[watch.path] = f"{why}; raise that limit and reload, or use `reaper --once`"
                    about_watch(Event.BLIND, watch.path, self._unwatched[watch.path]).log(echo=True)
                    continue
            self._workers[watch.path] = worker
        for path, worker in old.items():
            worker.stop()
            self._problems.open.pop(path, None)
        if not config.metrics_file or self._dry_run:
            self._metrics = None
        elif not self._metrics or self._metrics.path != config.metrics_file:
            self._metrics = MetricsFile(config.metrics_file, config.file)
        watching = ", ".join([*self._workers, *config.unmatched])[:10_000] or f"nothing; add a watch to {config.file}"
        journal.log(Event.CONFIGURED, f"{done}, watching {watching}")

    def _start(self, watch: Watch, running: int) -> Worker:
        if resource.getrlimit(resource.RLIMIT_NOFILE)[0] < 2 * OVERHEAD + _DESCRIPTORS_EACH * (running + 1):
            raise OSError(errno.EMFILE, "too few file descriptors are allowed")
        worker = Worker(watch, self._config, self._hooks.submit, self._news.ring, self._tree)
        worker.start()
        return worker

    def _report(self) -> None:
        summaries = {path: worker.summary for path, worker in self._workers.items()}
        summaries |= {path: Summary().as_unreadable(why) for path, why in self._unwatched.items()}
        for path, worker in self._workers.items():
            if worker.stalled_for() > HUNG_AFTER:
                worker.summary.unreadable = why_hung(HUNG_AFTER)
                self._problems.begin(path, about_watch(Event.BLIND, path, why_hung(HUNG_AFTER)))
            else:
                self._problems.end(path, f"{path} answers again")
        self._report_gaps()
        self._report_problems()
        locks = sum(len(worker.history.locks) for worker in self._workers.values())
        status = f"Watching {counted(len(summaries), 'directory', 'directories')}: {counted(locks, 'lock')}"
        status += f", {sum(summary.reaps for summary in summaries.values())} reaped"
        status += "; PAUSED" if any(summary.paused for summary in summaries.values()) else ""
        if unreadable := [f"{path} ({each.unreadable})" for path, each in summaries.items() if each.unreadable]:
            status += f"; BLIND: {', '.join(unreadable)}"
        if status != self._status:
            self._status = status
            systemd.notify(f"STATUS={printable(status)[:1000]}")
        if self._metrics and self._metrics_writer and not self._metrics_writer.has_ended():
            self._news.ring()  # or these numbers would wait for the next sweep
        elif self._metrics:
            # The writer gets only numbers, since a reload may change the workers while it waits for its disk.
            write = partial(self._write_metrics, self._metrics, measure(summaries, self._hooks.failures))
            with suppress(OSError):  # short of threads; the next report tries again
                self._metrics_writer = Call(write)

    def _report_problems(self) -> None:
        reports = []
        for watch in self._config.watches:
            if not any(rule.on_problem for rule in watch.rules):
                continue
            if worker := self._workers.get(watch.path):
                hung = [self._problems.open[watch.path]] if watch.path in self._problems.open else []
                is_complete = worker.has_seen_all  # first, or it could be true of a later list than ours
                reports.append(Report(watch, [*worker.open_problems(), *hung], is_complete))
            else:
                reports.append(
                    Report(watch, [about_watch(Event.BLIND, watch.path, self._unwatched[watch.path])], False)
                )
        self._alerting.update(self._config, reports)

    def _report_gaps(self) -> None:
        if self._tree and self._tree.gaps > self._gaps:
            self._gaps = self._tree.gaps
            journal.log(Event.PROBLEM, "process events were lost, so the children of jobs that ran then are a guess")

    def _write_metrics(self, metrics: MetricsFile, values: dict[str, float]) -> None:
        try:
            metrics.write(values)
        except OSError as error:
            problem = f"cannot write the metrics: {error.strerror}"
            self._problems.begin("metrics", about_watch(Event.PROBLEM, metrics.path, problem))
        else:
            self._problems.end("metrics", f"{metrics.path} is written again")

    def _stop(self) -> int:
        systemd.notify("STOPPING=1")
        for worker in self._workers.values():
            worker.stop()
        self._wait_for(lambda worker, seconds: worker.join(seconds), _STOPPING_TIME)
        self._hooks.wait(_STOPPING_TIME)
        if self._metrics_writer:
            self._metrics_writer.has_ended(within=_STOPPING_TIME)
        return 0

    def _wait_for(self, wait: Callable[[Worker, float], object], seconds: float) -> None:
        """Never for long: a worker on a hung mount does not come back."""
        deadline = time.monotonic() + seconds
        for worker in self._workers.values():
            wait(worker, max(deadline - time.monotonic(), 0))


def _catch_signals() -> int:
    reader, writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(writer)
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda *_: None)
    return reader
