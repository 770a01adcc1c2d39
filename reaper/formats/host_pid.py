"""A host and a PID, in the orders and with the separators that scripts use."""

import re

from reaper.formats.fields import HOST, PID, Sample, as_pid
from reaper.model import Contents

_LAYOUTS = (
    rf"(?!(?i:pid|heartbeat):){HOST}:{PID}(?::(?P<uptime>[0-9]{{1,9}}\.[0-9]+))?",  # `pid:7` is metadata
    rf"{PID}(?:@|\s+){HOST}",
)
_TICKS_PER_SECOND = 100


def parse(sample: Sample) -> Contents | None:
    for layout in _LAYOUTS if sample.text else ():
        if found := re.fullmatch(layout, sample.text or ""):
            uptime = found.groupdict().get("uptime")
            # Writers derive this from a boot time in whole seconds, so it may be off by one.
            started_by = round((float(uptime) + 2) * _TICKS_PER_SECOND) if uptime else None
            return Contents("host-pid", as_pid(found["pid"]), found["host"], started_by_tick=started_by)
    return None
