"""`reaper --once`."""

from __future__ import annotations

import os
import sys
from argparse import Namespace
from typing import TYPE_CHECKING

from reaper import journal
from reaper.alarms.single_run import ProblemsOfOneRun
from reaper.hooks import Hooks
from reaper.model import Action, Config
from reaper.status import problems
from reaper.status.lock_status import LockStatus
from reaper.status.watch_status import WatchStatus
from reaper.sweep.once import SweepOnce
from reaper.sweep.walk import Access
from reaper.text import counted, printable

if TYPE_CHECKING:
    from reaper.history.dry_runs import SparedLocks


class SingleRun:
    def __init__(self, config: Config, args: Namespace) -> None:
        self._config = config
        self._args = args
        self._is_at_a_terminal = os.isatty(1) and not (args.quiet or args.json)
        self._hooks = Hooks(echo=True)
        self._problems = ProblemsOfOneRun(config, self._hooks, args.quiet, self._is_at_a_terminal)
        self._spared: SparedLocks | None = None
        if any(rule.dry_run for watch in config.watches for rule in watch.rules):
            from reaper.history import dry_runs

            self._spared = dry_runs.SparedLocks({} if args.dry_run else dry_runs.from_the_journal(), echo=False)
        self._paths_met: list[str] = []
        self._has_failed = False

    def run(self) -> int:
        wants_every_lock = self._is_at_a_terminal or self._args.json or self._spared
        once = SweepOnce(
            self._config,
            Access.WATCH,
            self._args.timeout,
            on_reap=self._hooks.submit,
            only_counts_live_locks=not wants_every_lock,
        )
        for watch_path, locks in once.run():
            self._print(locks)
            self._note(watch_path, locks)
        for watch in once.watches.values():
            self._conclude(watch)
        self._problems.finish(once.watches)
        self._hooks.wait()
        if self._config.metrics_file and not self._args.dry_run:
            self._write_metrics(self._config.metrics_file, list(once.watches.values()))
        return int(self._has_failed or self._hooks.failures > 0)

    def _print(self, locks: list[LockStatus]) -> None:
        lines = self._lines_of(locks)
        try:
            if lines:
                sys.stdout.write("\n".join(lines) + "\n")
        except OSError as error:  # the sweep matters more than its output
            os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
            if not isinstance(error, BrokenPipeError):
                journal.complain(f"cannot write to standard output: {error.strerror}")
            self._has_failed = True

    def _lines_of(self, locks: list[LockStatus]) -> list[str]:
        if self._args.json:
            import json

            return [json.dumps(lock.as_json()) for lock in locks]
        if self._args.quiet:
            return []
        shown = [Action.REAPED, Action.WOULD_REAP]
        if self._is_at_a_terminal:
            shown.append(Action.KEPT)
        return [_line_of(lock) for lock in locks if lock.action in shown]

    def _note(self, watch_path: str, locks: list[LockStatus]) -> None:
        for lock in locks:
            if self._spared:
                self._spared.see(lock)
                self._paths_met.append(lock.path)
            self._problems.note(watch_path, lock)
            if lock.action is Action.FAILED:
                self._has_failed = True

    def _conclude(self, watch: WatchStatus) -> None:
        self._problems.tell(watch)
        if watch.has_failed or watch.unreadable:
            self._has_failed = True
        if watch.unreadable:
            return
        if self._is_at_a_terminal:
            print(printable(_totals_of(watch)))
        if self._spared:
            self._spared.after_sweep(watch.path, watch.hosts, self._paths_met)

    def _write_metrics(self, path: str, watches: list[WatchStatus]) -> None:
        from reaper.metrics import MetricsFile, measure

        try:
            MetricsFile(path, self._config.file).write(measure(watches, self._hooks.failures))
        except OSError as error:
            problems.setup(path, f"cannot write the metrics: {error.strerror}").log(echo=True)
            self._has_failed = True


def _line_of(lock: LockStatus) -> str:
    if lock.is_never_freed:
        return f"{lock.line}. Next step: {printable(lock.next_step.text)}"
    return lock.line


def _totals_of(watch: WatchStatus) -> str:
    reaps = watch.removals.reaps
    line = f"{watch.path}: {counted(sum(watch.locks.by_state.values()) + reaps, 'lock')}, {reaps} reaped"
    if watch.unmatched:
        line += f"; {counted(watch.unmatched, 'other entry', 'other entries')} matched no pattern"
    return line
