"""QLockFile: PID, application, host, machine id and boot id, a line each."""

import re

from reaper.formats.fields import HOST, PID, Sample, as_boot_id, as_pid
from reaper.model import Contents

_LAYOUT = rf"{PID}\n[^\n]+\n{HOST}(?:\n[0-9a-fA-F]{{32}})?\n(?P<boot>[0-9a-fA-F]{{8}}-[0-9a-fA-F-]{{27}})"


def parse(sample: Sample) -> Contents | None:
    found = re.fullmatch(_LAYOUT, sample.text) if sample.text and "\n" in sample.text else None
    if not found:
        return None
    return Contents("qt", as_pid(found["pid"]), found["host"], as_boot_id(found["boot"]), outlives_kernel_lock=True)
