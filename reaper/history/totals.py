"""What the journal says of each lock, summed up."""

from __future__ import annotations

import json
import time
from collections import defaultdict
from contextlib import suppress

from reaper.history.dry_runs import UNCLEAR
from reaper.history.hold_times import Times
from reaper.journal import Event, reader

_COUNTED = (Event.REAPED, Event.WOULD_REAP, Event.WRONG_REAP, Event.RESOLVED, Event.HOLDS)
_ROUND = (10, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 10800, 21600, 43200, 86400)
_MARGIN = 1.5


class Total:
    def __init__(self) -> None:
        self.ids: defaultdict[Event, set[str]] = defaultdict(set)  # a crash can repeat an entry
        self.holds = Times()
        self.uids: set[str] = set()

    @property
    def quiet_warn_after(self) -> float | None:
        if not self.holds.count:
            return None
        limit = self.holds.longest * _MARGIN
        whole_days = (limit // 86400 + 1) * 86400
        return next((seconds for seconds in _ROUND if seconds > limit), whole_days)


def since(seconds: float) -> dict[str, Total]:
    totals: defaultdict[str, Total] = defaultdict(Total)
    events = {event.message_id: event for event in _COUNTED}
    matches = [f"MESSAGE_ID={message_id}" for message_id in events]
    fields = "--output-fields=MESSAGE_ID,REAPER_LOCK,REAPER_ID,REAPER_OUTCOME,REAPER_HOLDS,_UID"
    start = f"--since=@{max(time.time() - seconds, 0):.0f}"
    for entry in reader.entries(*matches, "--all", fields, start):
        event = events.get(entry.get("MESSAGE_ID", ""))
        uid = entry.get("_UID", "0")
        is_counted = event is not Event.RESOLVED or entry.get("REAPER_OUTCOME") == UNCLEAR
        if event is Event.HOLDS:
            with suppress(ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError):
                for path, holds in json.loads(entry["REAPER_HOLDS"]).items():
                    totals[path].holds.merge(holds)
                    totals[path].uids.add(uid)
        elif event and is_counted and "REAPER_LOCK" in entry:
            total = totals[entry["REAPER_LOCK"]]
            total.ids[event].add(entry.get("REAPER_ID") or entry["__CURSOR"])
            total.uids.add(uid)
    return totals
