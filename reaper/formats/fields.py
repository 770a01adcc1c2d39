"""What the parsers of lock formats share: their input, their row in the table, and fields such as PIDs and times."""

from __future__ import annotations

import re
from collections.abc import Callable
from contextlib import suppress
from enum import Enum

from reaper.compat import NamedTuple, extended_iso
from reaper.model import Contents, FileKind, Snapshot, Unrecognised

MAX_PID = 2**22  # the kernel's own limit; a larger number is a timestamp or a counter
PID = r"(?P<pid>[0-9]{1,10})"
# Has a letter, so that a half-overwritten PID is no host, and does not start like a date.
HOST = r"(?P<host>(?![0-9]{4}-[0-9]{2}-)(?=[0-9_.-]*[A-Za-z])[A-Za-z0-9_][A-Za-z0-9_.-]{0,252})"
_FILE = FileKind.FILE
_YEAR_2001 = 1e9


class ParserInput(NamedTuple):
    """A lock as a parser gets it."""

    name: str
    snapshot: Snapshot
    text: str | None  # a file's lines, trimmed, without blank ones; None for anything but a text file
    declared: bool  # the admin named this format

    @classmethod
    def of(cls, name: str, snapshot: Snapshot, declared: bool) -> ParserInput:
        if snapshot.kind is not _FILE or snapshot.unread:
            return cls(name, snapshot, None, declared)
        try:
            text = snapshot.content.decode().removeprefix("\ufeff").strip()
        except UnicodeDecodeError:
            return cls(name, snapshot, None, declared)
        if not text.isprintable():
            text = "\n".join(filter(None, map(str.strip, text.splitlines())))
        return cls(name, snapshot, text, declared)

    @property
    def blank(self) -> bool:
        """An empty file, or one that a power cut left full of NUL bytes."""
        return self.text is not None and not self.text.strip("\0")


class Leftover(Enum):
    """What a program's file means once the program has crashed."""

    BLOCKS = "it blocks the next run"
    TAKEN_OVER = "the program takes it over by itself"
    NEEDED = "the program needs it to recover"
    KERNEL_LOCK = "its kernel lock is gone, and the file blocks nobody"
    NO_LOCK = "it blocks nobody, since it is no lock"


class Format(NamedTuple):
    """A layout, or a program. A program with no parser of its own writes a generic layout."""

    name: str
    parse: Callable[[ParserInput], Contents | Unrecognised | None] | None = None
    names: tuple[str, ...] = ()  # its usual ones, as patterns that may start with the last directories of the path
    leftover: Leftover = Leftover.BLOCKS
    unlock: str = ""  # the command that frees it, in which {path} is the lock
    advice: str = ""
    protected: bool = False  # never removed
    protects: Callable[[ParserInput], Unrecognised | None] | None = None  # if that depends on the content
    may_be_blank: bool = False  # a crash between creating and writing leaves it empty
    blocks_when_empty: bool = False  # although the program takes over one that names a dead process
    blocks_by_existing: bool = False  # although its owner also flocks it
    mtime_is_expiry: bool = False  # so the ctime is its sign of life
    links_go_with_it: bool = False  # its hard links are removed too
    runs_as: str = ""  # it names no owner, so any process with this in its name may be the one
    query: str = ""  # it is always there, as an SQLite file in which this finds a row while it is locked


def looks_like_a_lock(name: str) -> bool:
    """Return whether a file is named as locks usually are. This is wider than any rule's default `match`."""
    words = "lock|lck|pid|lockfile|lockdir|pidfile"
    return bool(re.search(rf"(?i)(?:^|[._-])(?:{words})(?:\.d|[._-][0-9]+)?\Z|\.running\Z|^LCK\.\.", name))


def is_named_as_a_sign_of_work(name: str) -> bool:
    """Return whether it is named like `job.running`. Nobody names a file so that stays when the job is done."""
    return bool(re.search(r"(?i)(?:(?:^|[._-])in[_-]?progress|[._-](?:running|busy))\Z", name))


def may_be_a_locks_name(name: str) -> bool:
    return looks_like_a_lock(name) or is_named_as_a_sign_of_work(name) or name.lower().endswith(".lk")


def is_named_as_a_lock_directory(name: str) -> bool:
    """Return whether a directory is named as a lock. One called just `locks` is more likely a place for them."""
    name = name.lower()
    return name not in ("lock", "locks") and ("lock" in name or "lck" in name)


def as_pid(text: str) -> int:
    if len(text) <= 10 and text.isascii() and text.isdigit():
        pid = int(text)
        if 0 < pid <= MAX_PID:  # 0 and negative numbers address process groups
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


def as_start(text: str) -> float | None:
    """When a lock was taken. That is only ever shown, so a bad time is no reason to refuse the lock."""
    try:
        started = as_time(text)
    except ValueError:
        return None
    return started if started and started > _YEAR_2001 else None  # programs write year 1, 1601 or 1970 for "not set"


def as_time(text: str) -> float | None:
    """Epoch seconds or milliseconds, ISO 8601, or what `date` and `date -R` print. No zone means local time.

    None for a time that can be misread, as with the zone CST, which several countries use. Writing it has moved the
    file's own times, so it is safe to ignore.
    """
    if re.fullmatch(r"[0-9]{9,13}(\.[0-9]+)?", text):
        number = float(text)
        return number / 1000 if number > 1e11 else number
    from datetime import datetime

    with suppress(ValueError, OverflowError, OSError):
        iso = re.sub(" ?(UTC|GMT)$", "Z", text.upper().replace("/", "-"))
        return datetime.fromisoformat(extended_iso(iso)).timestamp()
    spelled = re.sub(r"(?<= )([+-][0-9]{2})\b(?!:)", r"\g<1>00", text)  # strptime takes +0800, but not +08
    spelled = re.sub(r"(?i)\b(UTC|GMT)\b(?![+-])", "+0000", spelled)
    for layout in ("%a, %d %b %Y %H:%M:%S %z", "%a %b %d %H:%M:%S %z %Y", "%a %b %d %H:%M:%S %Y"):
        with suppress(ValueError, OverflowError, OSError):
            return datetime.strptime(spelled, layout).timestamp()
    if re.search("[0-9]:[0-9]{2}", text) and re.search(r"[^\W\d_]{2}", text):
        return None
    raise ValueError(f"{text[:40]!r} is not a clear time; write epoch seconds or ISO 8601")
