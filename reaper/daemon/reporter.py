"""Pass on what the workers have found: to systemd's status line, to `on_problem` and to the metrics."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial

from reaper import journal
from reaper.alarms.background import BackgroundAlarms
from reaper.alarms.on_problem import ProblemsOfAWatch
from reaper.alarms.open_problems import Changes, OpenProblems
from reaper.background import Call
from reaper.daemon import systemd
from reaper.daemon.worker import Worker
from reaper.hooks import Hooks
from reaper.journal import Event
from reaper.metrics import MetricsFile, measure
from reaper.model import Config
from reaper.status import problems
from reaper.status.problems import About, ProblemKind
from reaper.status.watch_status import WatchStatus
from reaper.status.wording import why_hung
from reaper.text import counted, printable

HUNG_AFTER = 10.0
_SLOW_FOR_TOO_LONG = 60.0
_THE_STORE = ""  # in place of a path


def _is_hung(worker: Worker, was_hung: bool) -> bool:
    """On an overloaded host a worker may only be waiting for a processor, which is no alarm unless it lasts."""
    stalled_for = worker.stalled_for()
    if stalled_for <= HUNG_AFTER:
        return False
    return was_hung or stalled_for > _SLOW_FOR_TOO_LONG or worker.may_be_stuck_on_io()


class Reporter:
    def __init__(self, config: Config, hooks: Hooks, call_again: Callable[[], None]) -> None:
        self._hooks = hooks
        self._call_again = call_again
        self._dry_run = config.dry_run
        self._alarms = BackgroundAlarms(config, hooks, call_again)
        self._open_problems = OpenProblems()  # those that a worker cannot tell of itself
        self._metrics: MetricsFile | None = None
        self._metrics_writer: Call[None] | None = None
        self._status_line = ""
        self._gaps = 0
        self._hung: set[str] = set()  # watches

    def report(self, config: Config, workers: Mapping[str, Worker], unwatched: Mapping[str, str], gaps: int) -> None:
        """`unwatched` has the reason for each watch without a worker. `gaps` counts those in the process events."""
        self._hung = {path for path, worker in workers.items() if _is_hung(worker, was_hung=path in self._hung)}
        watches = {path: worker.status for path, worker in workers.items()}
        for path in self._hung:
            watches[path] = watches[path]._replace(unreadable=why_hung(HUNG_AFTER))
        for path, why in unwatched.items():
            watches[path] = WatchStatus.unswept(path, unreadable=why)
        for path in workers:
            found = watches[path].blindness if path in self._hung else []
            self._open_problems.update((About.ACCESS, path), found).log(ending="{path} answers again")
        if gaps > self._gaps:
            self._gaps = gaps
            journal.log(Event.PROBLEM, "process events were lost, so the children of jobs that ran then are a guess")
        self._update_alarms(config, workers, watches)
        self._tell_systemd(watches, locks=sum(len(worker.tracked.locks) for worker in workers.values()))
        self._update_metrics(config, watches)

    @property
    def owes_alarms(self) -> bool:
        return self._alarms.are_owed

    def forget(self, watch: str, worker: Worker) -> None:
        self._open_problems.update((About.ACCESS, watch), [])
        Changes(ended=worker.open_problems.all()).log(ending="{path} is no longer watched")

    def wait(self, seconds: float) -> None:
        """For the hooks and the metrics."""
        self._alarms.wait(seconds)
        if self._metrics_writer:
            self._metrics_writer.has_ended(within=seconds)

    def _update_alarms(self, config: Config, workers: Mapping[str, Worker], watches: Mapping[str, WatchStatus]) -> None:
        reports = []
        for watch in config.watches:
            if not any(rule.on_problem for rule in watch.rules):
                continue
            worker = workers.get(watch.path)
            is_complete = worker is not None and worker.has_seen_all  # first, or it could be true of a later list
            found = worker.open_problems.all() if worker else []
            unjudged = [problem.path for problem in found if problem.kind is ProblemKind.FAILED]
            reports.append(ProblemsOfAWatch(watch, [*found, *watches[watch.path].blindness], is_complete, unjudged))
        self._alarms.update(config, reports)
        self._open_problems.update((About.WATCH, _THE_STORE), self._alarms.unsaved_state).log()

    def _tell_systemd(self, watches: Mapping[str, WatchStatus], locks: int) -> None:
        reaps = sum(watch.removals.reaps for watch in watches.values())
        line = f"Watching {counted(len(watches), 'directory', 'directories')}: {counted(locks, 'lock')}, {reaps} reaped"
        if any(watch.count(ProblemKind.PAUSED_WATCH) for watch in watches.values()):
            line += "; PAUSED"
        if blind := [f"{watch.path} ({watch.unreadable})" for watch in watches.values() if watch.unreadable]:
            line += f"; BLIND: {', '.join(blind)}"
        if line != self._status_line:
            self._status_line = line
            systemd.notify(f"STATUS={printable(line)[:1000]}")

    def _update_metrics(self, config: Config, watches: Mapping[str, WatchStatus]) -> None:
        if not config.metrics_file or self._dry_run:
            self._metrics = None
            return
        if not self._metrics or self._metrics.path != config.metrics_file:
            self._metrics = MetricsFile(config.metrics_file, config.file)
        if self._metrics_writer and not self._metrics_writer.has_ended():
            self._call_again()  # or these numbers would wait for the next sweep
            return
        # The writer gets only numbers, since a reload may change the workers while it waits for its disk.
        values = measure(watches.values(), self._hooks.failures)
        with suppress(OSError):  # short of threads; the next report tries again
            self._metrics_writer = Call(partial(self._write_metrics, self._metrics, values))

    def _write_metrics(self, metrics: MetricsFile, values: dict[str, float]) -> None:
        found = []
        try:
            metrics.write(values)
        except OSError as error:
            found.append(problems.setup(metrics.path, f"cannot write the metrics: {error.strerror}"))
        ending = "" if found else "{path} is written again"
        self._open_problems.update((About.WATCH, metrics.path), found).log(ending)
