"""What the journal says of each lock, summed up."""

from __future__ import annotations

import json
from collections import Counter, defaultdict
from collections.abc import Mapping
from contextlib import suppress

from reaper.history import timeline
from reaper.history.dry_runs import UNCLEAR
from reaper.history.hold_times import Times
from reaper.journal import Event, reader
from reaper.runs import RunOutcome

_COUNTED = (
    Event.REAPED,
    Event.WOULD_REAP,
    Event.WRONG_REAP,
    Event.RESOLVED,
    Event.HOLDS,
    Event.FINISHED,
    Event.RUN_FAILED,
)
_FIELDS = ("LOCK", "ID", "OUTCOME", "HOLDS", "EXIT_STATUS", "DURATION")
_ROUND = (10, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 10800, 21600, 43200, 86400)
_MARGIN = 1.5


class Total:
    def __init__(self) -> None:
        self.ids: defaultdict[Event, set[str]] = defaultdict(set)  # a crash can repeat an entry
        self.seen_holds = Times()  # by the daemon
        self.wrapped_holds = Times()  # as `reaper run` has logged them
        self.unfinished: Counter[RunOutcome] = Counter()
        self.uids: set[str] = set()

    @property
    def holds(self) -> Times:
        """Those of the runs that finished."""
        return self.wrapped_holds if self.wrapped_holds.count else self.seen_holds

    def add_a_run(self, entry: Mapping[str, str]) -> None:
        ending = timeline.ending_of(entry)
        if ending is None:
            return
        if ending.outcome is RunOutcome.FINISHED:
            self.wrapped_holds.add(timeline.seconds_in(entry, "REAPER_DURATION") or 0)
        else:
            self.unfinished[ending.outcome] += 1

    @property
    def quiet_warn_after(self) -> float | None:
        if not self.holds.count:
            return None
        limit = self.holds.longest * _MARGIN
        whole_days = (limit // 86400 + 1) * 86400
        return next((seconds for seconds in _ROUND if seconds > limit), whole_days)


def since(start: str) -> dict[str, Total]:
    """`start` is as for journalctl."""
    totals: defaultdict[str, Total] = defaultdict(Total)
    events = {event.message_id: event for event in _COUNTED}
    matches = [f"MESSAGE_ID={message_id}" for message_id in events]
    fields = "--output-fields=MESSAGE_ID,_UID," + ",".join(f"REAPER_{name}" for name in _FIELDS)
    for entry in reader.entries(*matches, "--all", fields, f"--since={start}"):
        event = events.get(entry.get("MESSAGE_ID", ""))
        uid = entry.get("_UID", "0")
        is_counted = event is not Event.RESOLVED or entry.get("REAPER_OUTCOME") == UNCLEAR
        if event is Event.HOLDS:
            with suppress(ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError):
                for path, holds in json.loads(entry["REAPER_HOLDS"]).items():
                    totals[path].seen_holds.merge(holds)
                    totals[path].uids.add(uid)
        elif event and is_counted and "REAPER_LOCK" in entry:
            total = totals[entry["REAPER_LOCK"]]
            total.ids[event].add(entry.get("REAPER_ID") or entry["__CURSOR"])
            total.uids.add(uid)
            if event in (Event.FINISHED, Event.RUN_FAILED):
                total.add_a_run(entry)
    return totals
