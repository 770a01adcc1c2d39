"""Run `on_problem` for the daemon's watches, in a thread, since what it remembers may lie on a hung mount."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from reaper.alarms.on_problem import Alarms
from reaper.background import Call
from reaper.hooks import Hooks
from reaper.model import Config, Watch
from reaper.status.problems import Problem


class Report(NamedTuple):
    watch: Watch
    problems: Sequence[Problem]
    is_complete: bool  # or a problem that is missing from it may still be there


class Alerting:
    def __init__(self, hooks: Hooks, call_again: Callable[[], None]) -> None:
        self._hooks, self._call_again = hooks, call_again
        self._alarms: dict[Watch, Alarms] = {}
        self._last: Sequence[Report] = ()
        self._call: Call[None] | None = None

    def update(self, config: Config, reports: Sequence[Report]) -> None:
        if reports == self._last:
            return
        if self._call and not self._call.has_ended():
            self._call_again()
            return
        with suppress(OSError):  # short of threads; the next report tries again
            self._call = Call(partial(self._settle, config, reports))
            self._last = reports

    def _settle(self, config: Config, reports: Sequence[Report]) -> None:
        known, self._alarms = self._alarms, {}
        for watch, problems, is_complete in reports:
            alarms = self._alarms[watch] = known.get(watch) or Alarms(watch, config, self._hooks)
            alarms.settle(problems, is_complete)
