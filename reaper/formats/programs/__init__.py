"""The layouts of particular programs and libraries. To add one, write its parser and its row here."""

import re

from reaper.formats.fields import HOST, PID, Entry, Format, as_boot_id, as_pid
from reaper.model import Contents, Kind

_FILELOCK_HOST = rf"{HOST}(?:\?pidns-(?P<namespace>[0-9a-f]{{1,16}}))?"
_FILELOCK_START = r"(?P<start>[0-9]{21,58})"  # boot id * 2**64 + start ticks
_FILELOCK = (
    rf"{PID}\n{_FILELOCK_HOST}\n{_FILELOCK_START}",
    rf"filelock/2\npid={PID}\nhost={_FILELOCK_HOST}\nmode=(?:exclusive|lease)"
    rf"(?:\ntoken=\w+)?(?:\nduration=(?P<ttl>[0-9]{{1,9}}(?:\.[0-9]+)?))?(?:\nstart={_FILELOCK_START})?",
)
_FLUFL_GRACE = 10.0  # it waits this long past the expiry itself, for clocks that differ
_QT = rf"{PID}\n[^\n]+\n{HOST}(?:\n[0-9a-fA-F]{{32}})?\n(?P<boot>[0-9a-fA-F]{{8}}-[0-9a-fA-F-]{{27}})"


def _singleton_command(entry: Entry) -> Contents | None:
    """PHP's. Symfony's old flock files have the same shape of name, but start with `sf.`."""
    fits = entry.blank and re.fullmatch(r"(?s)(?!sf\.).+\.[0-9a-fA-F]{64}\.lock", entry.name)
    return Contents("singleton-command") if fits else None


def _filelock(entry: Entry) -> Contents | None:
    """The soft, marker and lease locks of Python's filelock 4."""
    if not entry.text or "\n" not in entry.text:
        return None
    if entry.text.startswith("1\nfilelock-strict-v1"):
        raise ValueError("it is the permanent sentinel of filelock's strict lock, and blocks nobody")
    for layout in _FILELOCK:
        if found := re.fullmatch(layout, entry.text):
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


def _flufl(entry: Entry) -> Contents | None:
    """flufl.lock: a hard link to a claim file, whose mtime is the expiry."""
    found = entry.text and "|" in entry.text and re.fullmatch(rf"([^|\n]+)\|{HOST}\|{PID}\|([0-9]+)", entry.text)
    if not found:
        return None
    # Scripts write `job|host|pid|epoch`. flufl starts with the lock's own path, and ends with a random number.
    is_flufls = found[1].rpartition("/")[2] == entry.name and (
        entry.snapshot.links > 1 or len(found[4]) not in (10, 13)
    )
    if not (is_flufls or entry.declared):
        return None
    ttl = max(entry.snapshot.mtime - entry.snapshot.changed, 0) + _FLUFL_GRACE
    return Contents("flufl", as_pid(found["pid"]), found["host"], ttl=ttl)


def _qt(entry: Entry) -> Contents | None:
    """QLockFile: PID, application, host, machine id and boot id, a line each."""
    found = entry.text and "\n" in entry.text and re.fullmatch(_QT, entry.text)
    return Contents("qt", as_pid(found["pid"]), found["host"], as_boot_id(found["boot"])) if found else None


def _git(entry: Entry) -> Contents | None:
    """Pending data of any size, and no owner."""
    snapshot = entry.snapshot
    if not (entry.declared and snapshot.kind is Kind.FILE and snapshot.links == 1 and entry.name.endswith(".lock")):
        return None
    return Contents("git", companions=("packed-refs.new",) if entry.name == "packed-refs.lock" else ())


ROWS = (
    Format("singleton-command", _singleton_command),
    Format("filelock", _filelock),
    Format("flufl", _flufl, mtime_is_expiry=True, links_go_with_it=True),
    Format("qt", _qt, may_be_blank=True, blocks_by_existing=True),
    Format("git", _git, needs_idle_git=True),
)
