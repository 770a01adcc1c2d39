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


class ProblemsOfAWatch(NamedTuple):
    watch: Watch
    problems: Sequence[Problem]
    is_complete: bool  # or a problem that is missing from it may still be there


class BackgroundAlarms:
    def __init__(self, hooks: Hooks, call_again: Callable[[], None]) -> None:
        self._hooks = hooks
        self._call_again = call_again
        self._alarms: dict[Watch, Alarms] = {}
        self._latest: Sequence[ProblemsOfAWatch] = ()
        self._call: Call[None] | None = None

    def update(self, config: Config, watches: Sequence[ProblemsOfAWatch]) -> None:
        if watches == self._latest:
            return
        if self._call and not self._call.has_ended():
            self._call_again()
            return
        with suppress(OSError):  # short of threads; the next update tries again
            self._call = Call(partial(self._update_now, config, watches))
            self._latest = watches

    def _update_now(self, config: Config, watches: Sequence[ProblemsOfAWatch]) -> None:
        known = self._alarms
        self._alarms = {}
        for watch, problems, is_complete in watches:
            self._alarms[watch] = known.get(watch) or Alarms(watch, config, self._hooks)
            self._alarms[watch].update(problems, is_complete)
