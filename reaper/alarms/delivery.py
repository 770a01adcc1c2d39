"""Run `on_problem` for the alarms that are owed, a few at a time. An alarm is told only once its hook has succeeded."""

from __future__ import annotations

import threading
import time
from contextlib import suppress

from reaper import hooks
from reaper.alarms import on_problem
from reaper.alarms.outbox import Alarm, Outbox
from reaper.background import Call
from reaper.hooks import Hooks
from reaper.model import Config


class Delivery:
    def __init__(self, outbox: Outbox, failures: Hooks) -> None:
        self._outbox = outbox
        self._failures = failures
        self._config = Config()
        self._tried: set[int] = set()  # in this round
        self._running = 0
        self._is_stopping = False
        self._changed = threading.Condition()

    def begin_a_round(self, config: Config) -> None:
        """Try once each alarm that is due. This never waits for a command."""
        with self._changed:
            self._config = config
            self._tried = set()
            for _ in range(min(hooks.MAX_RUNNING - self._running, len(self._outbox.owed()))):
                with suppress(OSError):  # short of threads, they wait for the next round
                    Call(self._work)
                    self._running += 1

    def wait(self, timeout: float | None = None) -> None:
        """What is not told by then stays owed."""
        with self._changed:
            self._changed.wait_for(lambda: not self._running, timeout)
            self._is_stopping = True
            hooks.COMMANDS.end_all(self)  # nobody would be left to enforce their timeout
            self._changed.wait_for(lambda: not self._running, 1)

    def _work(self) -> None:
        try:
            while taken := self._take_one():
                self._deliver(*taken)
        finally:
            with self._changed:
                self._running -= 1
                self._changed.notify_all()

    def _take_one(self) -> tuple[int, Alarm] | None:
        with self._changed:
            taken = None if self._is_stopping else self._outbox.take(time.time(), self._tried)
            if taken:
                self._tried.add(taken[0])
            return taken

    def _deliver(self, number: int, owed: Alarm) -> None:
        alarm = on_problem.with_todays_command(owed, self._config)
        failure = ""
        if alarm and alarm.command:
            failure = hooks.COMMANDS.run(alarm.command, alarm.timeout, alarm.entry, client=self)
        with self._changed:
            if alarm and failure:
                self._outbox.note_failure(number)
                self._failures.note_failure(
                    "on_problem", alarm.command, alarm.entry, f"{failure}; it will be tried again"
                )
            else:
                self._outbox.note_told(number)
