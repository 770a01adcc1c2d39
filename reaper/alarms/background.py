"""The daemon's alarms. They are worked out in a thread, since the store may lie on a hung mount."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from math import inf

from reaper.alarms import housekeeping, on_problem
from reaper.alarms.delivery import Delivery
from reaper.alarms.on_problem import ProblemsOfAWatch
from reaper.alarms.outbox import Outbox
from reaper.background import Call
from reaper.hooks import Hooks
from reaper.model import Config
from reaper.status import problems
from reaper.status.problems import Problem

_HOUSEKEEPING_GAP = 60.0


class BackgroundAlarms:
    def __init__(self, config: Config, hooks: Hooks, call_again: Callable[[], None]) -> None:
        self._call_again = call_again
        self._outbox = Outbox(config.name)
        self._delivery = Delivery(self._outbox, hooks)
        self._latest: dict[str, ProblemsOfAWatch] | None = None
        self._call: Call[None] | None = None
        self._housekeeping: Call[None] | None = None
        self._kept_house_at = -inf
        self.are_owed = False
        self.unsaved_state: list[Problem] = []

    def update(self, config: Config, watches: Sequence[ProblemsOfAWatch]) -> None:
        """`watches` are those that have a hook."""
        if config.dry_run:
            return
        if self._call and not self._call.has_ended():
            self._call_again()
            return
        with suppress(OSError):  # short of threads; the next update tries again
            self._call = Call(partial(self._update_now, config, watches))
            self._keep_house(config)

    def wait(self, seconds: float) -> None:
        if self._call:
            self._call.has_ended(within=seconds)
        self._delivery.wait(seconds)

    def _update_now(self, config: Config, watches: Sequence[ProblemsOfAWatch]) -> None:
        now = {found.watch.path: found for found in watches}
        for path, found in now.items():
            if self._latest is None or self._latest.get(path) != found:
                on_problem.update(found, config, self._outbox)
        if not config.is_resolving:
            on_problem.end_those_of_gone_watches({*now, *config.crowded}, self._outbox)
        self._latest = now
        self.unsaved_state = problems.unsaved_state()
        were_owed = self.are_owed
        self.are_owed = bool(self._outbox.owed())
        self._delivery.begin_a_round(config)
        if self.are_owed and not were_owed:
            self._call_again()

    def _keep_house(self, config: Config) -> None:
        is_under_way = self._housekeeping and not self._housekeeping.has_ended()
        if not is_under_way and time.monotonic() > self._kept_house_at + min(_HOUSEKEEPING_GAP, 2 * config.interval):
            self._kept_house_at = time.monotonic()
            self._housekeeping = Call(partial(housekeeping.tidy_the_store, config))
