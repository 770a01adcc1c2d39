"""A bare PID, as shell scripts, dotlockfile -p and UUCP write it."""

from reaper.formats.fields import Sample, as_pid
from reaper.lock import Record


def parse(sample: Sample) -> Record | None:
    text = sample.text
    if not text or not text.isdigit() or text == "0":
        return None
    return Record("pid", as_pid(text))
