"""The soft, marker and lease locks of Python's filelock 4."""

import re

from reaper.formats.fields import HOST, PID, Sample, as_pid
from reaper.model import Contents

_OWNER_HOST = rf"{HOST}(?:\?pidns-(?P<namespace>[0-9a-f]{{1,16}}))?"
_START = r"(?P<start>[0-9]{21,58})"  # boot id * 2**64 + start ticks
_LAYOUTS = (
    rf"{PID}\n{_OWNER_HOST}\n{_START}",
    rf"filelock/2\npid={PID}\nhost={_OWNER_HOST}\nmode=(?:exclusive|lease)"
    rf"(?:\ntoken=\w+)?(?:\nduration=(?P<ttl>[0-9]{{1,9}}(?:\.[0-9]+)?))?(?:\nstart={_START})?",
)


def parse(sample: Sample) -> Contents | None:
    if not sample.text or "\n" not in sample.text:
        return None
    if sample.text.startswith("1\nfilelock-strict-v1"):
        raise ValueError("it is the permanent sentinel of filelock's strict lock, and blocks nobody")
    for layout in _LAYOUTS:
        if found := re.fullmatch(layout, sample.text):
            boot, ticks = divmod(int(found["start"] or 0), 2**64)
            return Contents(
                "filelock",
                as_pid(found["pid"]),
                found["host"],
                boot_id=f"{boot:032x}" if boot else None,
                start_ticks=ticks if boot else None,
                pid_namespace=int(found["namespace"], 16) if found["namespace"] else None,
                ttl=float(found.groupdict().get("ttl") or 0) or None,
            )
    return None
