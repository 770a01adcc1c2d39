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

from reaper import journal
from reaper.config import ConfigError
from reaper.config.paths import Paths
from reaper.daemon import kernel_events, systemd
from reaper.daemon.reporter import HUNG_AFTER, Reporter
from reaper.daemon.worker import Worker
from reaper.gate import verdict
from reaper.hooks import Hooks
from reaper.journal import Event
from reaper.linux.machine import readable
from reaper.linux.wakeup import Wakeup
from reaper.model import Config, Watch
from reaper.status import problems
from reaper.status.wording import CROWDED
from reaper.sweep.walk import OVERHEAD

_STARTING_TIME = 2.0
_STOPPING_TIME = 2.0
_LOOK_AGAIN = 2.0  # for directories that a wildcard may fit by now
_DESCRIPTORS_EACH = 4  # that a watch needs at the least
_M_ARENA_MAX = -8
_REPORT_GAP = 1.0  # between two updates of the status and the metrics


class Daemon:
    def __init__(self, config: Config, reload: Callable[[], Config]) -> None:
        _save_address_space()
        self._kernel = kernel_events.subscribe()  # first, while there is one thread and no lock has been read
        self._config = config
        self._reload = reload
        self._hooks = Hooks()
        self._workers: dict[str, Worker] = {}
        self._changed = Wakeup()  # rings when there is something new to report
        self._reporter = Reporter(config, self._hooks, self._changed.ring)
        self._unwatched: dict[str, str] = {}  # and why
        self._paths = Paths(config)
        self._next_look = 0.0

    def run(self) -> int:
        signals = _catch_signals()
        verdict.load_ahead()
        self._configure(self._config, "started")
        self._wait_for(lambda worker, seconds: worker.swept.wait(seconds), _STARTING_TIME)
        self._report()
        systemd.notify("READY=1")
        watchdog = systemd.watchdog_period()
        while True:
            period = min(watchdog / 3, max(self._config.interval, _REPORT_GAP))
            if self._paths.may_change:
                period = min(period, _LOOK_AGAIN)
            if self._reporter.owes_alarms:
                period = min(period, _REPORT_GAP)
            was_woken = readable([signals, self._changed.fd], period)
            self._changed.clear()
            with suppress(OSError):  # short of descriptors
                self._follow_paths()
            if not all(worker.is_alive() and not worker.has_crashed for worker in self._workers.values()):
                journal.log(Event.FAILED, "a worker died of an internal error; exiting")
                return 1
            if not any(worker.is_wedged(min(HUNG_AFTER, watchdog / 2)) for worker in self._workers.values()):
                systemd.notify("WATCHDOG=1")
            self._report()
            gap = min(_REPORT_GAP, watchdog / 3) if was_woken else 0
            received = os.read(signals, 256) if readable([signals], gap) else b""
            if signal.SIGTERM in received or signal.SIGINT in received:
                return self._stop()
            if signal.SIGHUP in received:
                self._reconfigure()

    def _report(self) -> None:
        gaps = self._kernel.tree.gaps if self._kernel.tree else 0
        self._reporter.report(self._config, self._workers, self._unwatched, gaps)

    def _reconfigure(self) -> None:
        systemd.notify(f"RELOADING=1\nMONOTONIC_USEC={time.monotonic_ns() // 1000}")
        try:
            self._configure(self._reload(), "reloaded")
        except ConfigError as error:
            journal.log(Event.BAD_CONFIG, f"not reloaded, the old config stays in force: {error}")
        self._report()
        systemd.notify("READY=1")

    def _configure(self, written: Config, occasion: str) -> None:
        self._paths = Paths(written, self._changed.ring)
        self._paths.resolve(_STARTING_TIME)
        self._apply(self._paths.config(), occasion)

    def _follow_paths(self) -> None:
        if self._paths.may_change and time.monotonic() >= self._next_look:
            self._next_look = time.monotonic() + _LOOK_AGAIN / 2
            self._paths.resolve(0)
        config = self._paths.config()
        if config != self._config._replace(is_resolving=config.is_resolving):
            self._apply(config, "directories came or went")
        self._config = config

    def _apply(self, config: Config, occasion: str) -> None:
        for path in set(config.crowded) - set(self._config.crowded):
            problems.blind(path, CROWDED).log()
        self._config = config
        self._unwatched = dict.fromkeys(config.crowded, CROWDED)
        old = self._workers
        self._workers = {}
        for watch in config.watches:
            # A worker that stays keeps what it has learned about its locks.
            if worker := old.pop(watch.path, None):
                worker.reconfigure(watch, config)
                self._workers[watch.path] = worker
            else:
                self._start(watch, running=len(self._workers) + len(old))
        for path, worker in old.items():
            worker.stop()
            self._reporter.forget(path, worker)
        watching = ", ".join([*self._workers, *config.unmatched])[:10_000] or f"nothing; add a watch to {config.file}"
        journal.log(Event.CONFIGURED, f"{occasion}, watching {watching}")

    def _start(self, watch: Watch, running: int) -> None:
        try:
            if resource.getrlimit(resource.RLIMIT_NOFILE)[0] < 2 * OVERHEAD + _DESCRIPTORS_EACH * (running + 1):
                raise OSError(errno.EMFILE, "too few file descriptors are allowed")
            worker = Worker(watch, self._config, self._hooks.submit, self._changed.ring, self._kernel)
            worker.start()
        except (OSError, RuntimeError, MemoryError) as error:
            cause = getattr(error, "strerror", None) or error or "out of memory"
            why = f"cannot be watched: {cause}; raise that limit and reload, or use `reaper --once`"
            self._unwatched[watch.path] = why
            problems.blind(watch.path, why).log(echo=True)
        else:
            self._workers[watch.path] = worker

    def _stop(self) -> int:
        systemd.notify("STOPPING=1")
        for worker in self._workers.values():
            worker.stop()
        self._wait_for(lambda worker, seconds: worker.join(seconds), _STOPPING_TIME)
        self._reporter.wait(_STOPPING_TIME)
        self._hooks.wait(_STOPPING_TIME)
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


def _save_address_space() -> None:
    """By default each thread takes up to 72 MB of it."""
    threading.stack_size(2 * 2**20)
    libc = ctypes.CDLL(None)
    if hasattr(libc, "mallopt"):
        libc.mallopt(_M_ARENA_MAX, 2)
