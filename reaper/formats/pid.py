"""A bare PID, as shell scripts, dotlockfile -p and UUCP write it."""

from reaper.formats.fields import Sample, as_pid
from reaper.model import Contents


def parse(sample: Sample) -> Contents | None:
    text = sample.text
    if not text or not text.isdigit() or text == "0":
        return None
    return Contents("pid", as_pid(text))
