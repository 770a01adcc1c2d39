"""The alarms of one config whose hook has not succeeded yet. They are in the store, so that a restart loses none."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from typing import Any, Optional

from reaper.compat import NamedTuple
from reaper.state import store

_OWED = "owed-alarms"
_WATCHES = "watches-with-problems"
MOST_OWED = 2000
_MOST_FOR_ONE_PROBLEM = 4  # beginnings and ends; more would only tell that it came and went
_GIVEN_UP_AFTER = 7 * 86400.0
_LONGEST_FIELD = 4096
RETRY_DELAYS = (0.0, 5.0, 30.0, 120.0, 600.0)  # the last one repeats

Hook = Optional[tuple[tuple[str, ...], float]]  # its command and its timeout


class Alarm(NamedTuple):
    watch: str
    lock: str | None
    entry: dict[str, str]  # as for the journal
    command: tuple[str, ...] = ()
    timeout: float = 0.0
    raised: float = 0.0
    failures: int = 0
    not_before: float = 0.0

    @property
    def path(self) -> str:
        return self.lock or self.watch

    @property
    def problem(self) -> tuple[str, str | None]:
        return self.path, self.entry.get("REAPER_PROBLEM")

    def is_due(self, now: float) -> bool:
        is_the_clock_set_back = self.not_before > now + self.timeout + 2 * RETRY_DELAYS[-1]
        return now >= self.not_before or is_the_clock_set_back


class Outbox:
    def __init__(self, config_name: str) -> None:
        self._subject = config_name
        self._unsaved: dict[int, Alarm] | None = None  # if the store cannot be written at all

    def owed(self) -> dict[int, Alarm]:
        """By their numbers, in the order in which they arose."""
        if self._unsaved is not None:
            return dict(self._unsaved)
        return _parsed(store.read(_OWED, self._subject, os.geteuid()))

    def add(self, alarms: Iterable[Alarm]) -> None:
        now = time.time()
        new = [alarm._replace(entry=_shortened(alarm.entry), raised=now) for alarm in alarms]
        if new:
            self._change(lambda owed: _add(owed, new))

    def take(self, now: float, skipped: Collection[int]) -> tuple[int, Alarm] | None:
        """Return the first that is due, which no other reaper then takes for as long as its hook may run."""
        if _first_due(self.owed(), now, skipped) is None:
            return None
        taken = []

        def lease(owed: dict[int, Alarm]) -> None:
            number = _first_due(owed, now, skipped)
            if number is not None:
                taken.append((number, owed[number]))
                owed[number] = owed[number]._replace(not_before=now + owed[number].timeout + 1)

        self._change(lease)
        return taken[0] if taken else None

    def note_told(self, number: int) -> None:
        self._change(lambda owed: owed.pop(number, None))

    def note_failure(self, number: int) -> None:
        now = time.time()

        def put_off(owed: dict[int, Alarm]) -> None:
            alarm = owed.get(number)
            if alarm and now > alarm.raised + _GIVEN_UP_AFTER:
                del owed[number]
            elif alarm:
                delay = RETRY_DELAYS[min(alarm.failures, len(RETRY_DELAYS) - 1)]
                owed[number] = alarm._replace(failures=alarm.failures + 1, not_before=now + delay)

        self._change(put_off)

    def _change(self, change: Callable[[dict[int, Alarm]], object]) -> None:
        import json

        if self._unsaved is not None:
            change(self._unsaved)
            self._unsaved = self._unsaved or None
            return
        owed: dict[int, Alarm] = {}
        try:
            with store.changing(_OWED, self._subject, store.ONLY_US) as stored:
                owed = _parsed(stored)
                change(owed)
                stored.clear()
                stored.update({str(number): json.dumps(alarm) for number, alarm in owed.items()})
        except OSError:
            self._unsaved = owed

    def watches_with_open_problems(self) -> dict[str, tuple[str, dict[str, Hook]]]:
        """For each: the subject under which its problems are stored, and the hook for the path of each."""
        watches = {}
        for path, text in store.read(_WATCHES, self._subject, os.geteuid()).items():
            import json  # most runs have none

            with suppress(ValueError, TypeError, LookupError, AttributeError, RecursionError):
                subject, stored = json.loads(text)
                hooks = {each: hook and (tuple(map(str, hook[0])), float(hook[1])) for each, hook in stored.items()}
                watches[path] = str(subject), hooks
        return watches

    def note_open_problems(self, watch: str, subject: str, hooks: Mapping[str, Hook]) -> None:
        """So that they can be ended if the watch goes."""
        text = None
        if hooks:
            import json

            text = json.dumps([subject, hooks], sort_keys=True)
        if store.read(_WATCHES, self._subject, os.geteuid()).get(watch) == text:
            return
        with store.changing(_WATCHES, self._subject, store.ONLY_US) as stored:
            stored.pop(watch, None)
            stored.update({watch: text} if text else {})


def _shortened(entry: Mapping[str, str]) -> dict[str, str]:
    return {name: value[:_LONGEST_FIELD] for name, value in entry.items()}


def _add(owed: dict[int, Alarm], new: Iterable[Alarm]) -> None:
    for alarm in new:
        same = [number for number, earlier in owed.items() if earlier.problem == alarm.problem]
        if len(same) >= _MOST_FOR_ONE_PROBLEM:
            del owed[same[-1]]
            del owed[same[-2]]
        # By the clock too, so that a number is not used again while a hook still runs for it.
        owed[max(max(owed, default=0) + 1, time.time_ns())] = alarm
    for number in list(owed)[:-MOST_OWED]:
        del owed[number]


def _first_due(owed: Mapping[int, Alarm], now: float, skipped: Collection[int]) -> int | None:
    """The end of a problem must not be told before its beginning."""
    waiting_paths = set()
    for number, alarm in owed.items():
        if alarm.path not in waiting_paths and number not in skipped and alarm.is_due(now):
            return number
        waiting_paths.add(alarm.path)
    return None


def _parsed(stored: Mapping[str, Any]) -> dict[int, Alarm]:
    owed = {}
    for number, text in stored.items():
        import json  # most runs have none

        with suppress(ValueError, TypeError, AttributeError, RecursionError):
            watch, lock, entry, command, timeout, raised, failures, not_before = json.loads(text)
            entry = {str(name): str(value) for name, value in entry.items()}
            times = float(timeout), float(raised), int(failures), float(not_before)
            owed[int(number)] = Alarm(str(watch), lock and str(lock), entry, tuple(map(str, command)), *times)
    return dict(sorted(owed.items()))
