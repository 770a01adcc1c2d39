"""flufl.lock: a hard link to a claim file, whose mtime is the expiry."""

import re

from reaper.formats.fields import HOST, PID, Sample, as_pid
from reaper.model import Contents


def parse(sample: Sample) -> Contents | None:
    if "|" not in (sample.text or ""):
        return None
    found = re.fullmatch(rf"[^|\n]+\|{HOST}\|{PID}\|[0-9]+", sample.text or "")
    if not found:
        return None
    ttl = max(sample.snapshot.mtime - sample.snapshot.changed, 0.001)
    return Contents("flufl", as_pid(found["pid"]), found["host"], ttl=ttl, mtime_is_expiry=True, linked_companions=True)
