"""What every parser is given, and the fields that several layouts share."""

import re
from typing import NamedTuple

from reaper.model import Kind, Snapshot

MAX_PID = 2**22  # the kernel's own limit; a larger number is a timestamp or a counter
PID = r"(?P<pid>[0-9]{1,10})"
# Has a letter, so that a half-overwritten PID is no host, and does not start like a date.
HOST = r"(?P<host>(?![0-9]{4}-[0-9]{2}-)(?=[0-9_.-]*[A-Za-z])[A-Za-z0-9_][A-Za-z0-9_.-]{0,252})"
_FILE = Kind.FILE


class Sample(NamedTuple):
    name: str
    snapshot: Snapshot
    text: str | None  # a file's lines, trimmed, without blank ones; None for anything but a text file
    declared: bool  # the admin named this format

    @property
    def blank(self) -> bool:
        """An empty file, or one that a power cut left full of NUL bytes."""
        return self.text is not None and not self.text.strip("\0")


def sample_of(name: str, snapshot: Snapshot, declared: bool) -> Sample:
    return Sample(name, snapshot, text_of(snapshot), declared)


def text_of(snapshot: Snapshot) -> str | None:
    if snapshot.kind is not _FILE or snapshot.unread:
        return None
    try:
        text = snapshot.content.decode().removeprefix("\ufeff").strip()
    except UnicodeDecodeError:
        return None
    return text if text.isprintable() else "\n".join(filter(None, map(str.strip, text.splitlines())))


def as_pid(text: str) -> int:
    # 0 and negative numbers address process groups.
    if len(text) <= 10 and text.isascii() and text.isdigit() and 0 < (pid := int(text)) <= MAX_PID:
        return pid
    raise ValueError(f"{text[:40]!r} is not a PID")


def as_count(text: str) -> int:
    if not re.fullmatch("[0-9]{1,60}", text):
        raise ValueError(f"{text[:40]!r} is not a whole number")
    return int(text)


def as_host(text: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,252}", text):
        raise ValueError(f"{text[:40]!r} is not a host name")
    return text


def as_boot_id(text: str) -> str:
    digits = text.lower().replace("-", "")
    if not re.fullmatch("[0-9a-f]{32}", digits):
        raise ValueError(f"{text[:40]!r} is not a boot id")
    return digits


def as_time(text: str) -> float:
    """Epoch seconds or milliseconds, ISO 8601, or what `date` and `date -R` print. No zone means local time."""
    if re.fullmatch(r"[0-9]{9,13}(\.[0-9]+)?", text):
        number = float(text)
        return number / 1000 if number > 1e11 else number
    from datetime import datetime

    try:
        if text[:4].isdigit():
            return datetime.fromisoformat(re.sub(" ?(UTC|GMT)$", "Z", text.upper().replace("/", "-"))).timestamp()
        from email.utils import parsedate_to_datetime

        return parsedate_to_datetime(text).timestamp()
    except (ValueError, OverflowError, OSError, IndexError):
        raise ValueError(f"{text[:40]!r} is not a clear time; write epoch seconds or ISO 8601") from None
