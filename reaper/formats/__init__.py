"""Lock formats: pure functions from what is on disk to what it says.

A parser takes a layout only if the whole content fits it. It returns None for another layout, and raises ValueError
for its own layout with a fault that the admin should hear about. To add a format, write one and list it in PARSERS.
"""

from collections.abc import Callable

from reaper.formats import directory, filelock, flock, flufl, git, host_pid, marker, metadata, pid, qt, regex, symlink
from reaper.formats.fields import Sample, sample_of
from reaper.formats.regex import check_regex
from reaper.model import Contents, Kind, Reason, Snapshot, Unrecognised

__all__ = ["PARSERS", "REGEX", "check_regex", "recognise"]

REGEX = "regex:"
PARSERS: dict[str, Callable[[Sample], Contents | None]] = {
    "pid": pid.parse,
    "dir": directory.parse,
    "metadata": metadata.parse,
    "host-pid": host_pid.parse,
    "marker": marker.parse,
    "singleton-command": marker.parse_singleton_command,
    "flock": flock.parse,
    "filelock": filelock.parse,
    "flufl": flufl.parse,
    "symlink": symlink.parse,
    "qt": qt.parse,
    "git": git.parse,
}
# A crash between creating and writing leaves these empty.
_MAY_BE_BLANK = ("pid", "metadata", "host-pid", "qt")


def recognise(name: str, snapshot: Snapshot, declared: str) -> Contents | Unrecognised:
    sample = sample_of(name, snapshot, declared != "auto")
    try:
        if declared == "auto":
            for parse in PARSERS.values():
                if record := parse(sample):
                    return record
            if sample.blank:
                return Unrecognised(Reason.AMBIGUOUS, "empty file")
        elif declared.startswith(REGEX):
            if record := regex.parse(sample, declared.removeprefix(REGEX)):
                return record
        elif record := PARSERS[declared](sample):
            return record
        elif sample.blank and declared in _MAY_BE_BLANK:
            return Contents(declared)
    except ValueError as fault:
        return Unrecognised(Reason.UNRECOGNISED, str(fault))
    return Unrecognised(Reason.UNRECOGNISED, _why_not(sample, declared))


def _why_not(sample: Sample, declared: str) -> str:
    snapshot = sample.snapshot
    if snapshot.unread:
        return snapshot.unread
    if snapshot.kind is Kind.FILE and sample.text is None:
        return "its content is not UTF-8 text"
    wanted = "any lock format" if declared == "auto" else f"format {declared.partition(':')[0]}"
    return f"this {snapshot.kind} does not fit {wanted}"
