"""The layouts of particular programs and libraries. catalogue.py has the programs that are known by their names."""

from __future__ import annotations

import re

from reaper.formats.fields import HOST, PID, Format, ParserInput, as_boot_id, as_pid
from reaper.model import Contents, FileKind, Reason, Unrecognised

_FILELOCK_HOST = rf"{HOST}(?:\?pidns-(?P<namespace>[0-9a-f]{{1,16}}))?"
_FILELOCK_START = r"(?P<start>[0-9]{21,58})"  # boot id * 2**64 + start ticks
_FILELOCK = (
    # Without a boot id the third line may as well be a script's time, so it is left unread.
    rf"{PID}\n{_FILELOCK_HOST}\n(?:{_FILELOCK_START}|[0-9]{{1,20}})",
    rf"filelock-strict-v1\n[0-9a-f]{{32}}\n{PID}\n(?P<hex>(?:[0-9a-f]{{2}})+)(?:\n{_FILELOCK_START}|\n[0-9]{{1,20}})?",
    rf"filelock/2\npid={PID}\nhost={_FILELOCK_HOST}\nmode=(?:exclusive|lease)"
    rf"(?:\ntoken=\w+)?(?:\nduration=(?P<ttl>[0-9]{{1,9}}(?:\.[0-9]+)?))?(?:\nstart=(?:{_FILELOCK_START}|[0-9]{{1,20}}))?",
)
_FLUFL_GRACE = 10.0  # it waits this long past the expiry itself, for clocks that differ
_QT = rf"{PID}\n[^\n]+\n{HOST}(?:\n[0-9a-fA-F]{{32}})?\n(?P<boot>[0-9a-fA-F]{{8}}-[0-9a-fA-F-]{{27}})"


def _singleton_command(entry: ParserInput) -> Contents | None:
    """Recognise the lock of PHP's singleton-command. Symfony's old flock files look alike, but start with `sf.`."""
    fits = entry.blank and re.fullmatch(r"(?s)(?!sf\.).+\.[0-9a-fA-F]{64}\.lock", entry.name)
    return Contents("singleton-command") if fits else None


def _filelock(entry: ParserInput) -> Contents | Unrecognised | None:
    """The soft, marker, lease and strict locks of Python's filelock 4."""
    if not entry.text or "\n" not in entry.text:
        return None
    if entry.text.startswith("1\nfilelock-strict-v1"):
        claims = f"{entry.name}.filelock/claims/*.claim"
        why = (
            f"the permanent sentinel of filelock's strict lock; after a crash it is {claims} that blocks, so watch that"
        )
        return Unrecognised(Reason.PROTECTED, why, blocks=False)
    found = next(filter(None, (re.fullmatch(layout, entry.text) for layout in _FILELOCK)), None)
    if not found:
        return None
    fields = found.groupdict()
    companions = []
    if "hex" in fields:  # a strict lock's claim, which has two names
        host = re.fullmatch(_FILELOCK_HOST, bytes.fromhex(found["hex"]).decode(errors="replace"))
        if not host:
            return None
        fields |= host.groupdict()
        if entry.name.startswith("held-"):
            companions.append("intent" + entry.name.removeprefix("held"))
    boot, ticks = divmod(int(fields["start"] or 0), 2**64)
    return Contents(
        "filelock",
        as_pid(fields["pid"]),
        fields["host"],
        boot_id=f"{boot:032x}" if boot else None,
        start_ticks=ticks if boot else None,
        pid_namespace=int(fields["namespace"], 16) if fields["namespace"] else None,
        ttl=float(fields.get("ttl") or 0) or None,
        companions=tuple(companions),
    )


def _flufl(entry: ParserInput) -> Contents | None:
    """flufl.lock: a hard link to a claim file, whose mtime is the expiry."""
    found = entry.text and "|" in entry.text and re.fullmatch(rf"([^|\n]+)\|{HOST}\|{PID}\|([0-9]+)", entry.text)
    if not found:
        return None
    # Scripts write `job|host|pid|epoch`. flufl starts with the lock's own path, and ends with a random number.
    starts_with_own_path = found[1].rpartition("/")[2] == entry.name
    may_end_with_a_time = len(found[4]) in (10, 13)
    is_flufls = starts_with_own_path and (entry.snapshot.links > 1 or not may_end_with_a_time)
    if not (is_flufls or entry.declared):
        return None
    ttl = max(entry.snapshot.mtime - entry.snapshot.changed, 0) + _FLUFL_GRACE
    return Contents("flufl", as_pid(found["pid"]), found["host"], ttl=ttl)


def _qt(entry: ParserInput) -> Contents | None:
    """QLockFile: PID, application, host, machine id and boot id, a line each."""
    found = entry.text and "\n" in entry.text and re.fullmatch(_QT, entry.text)
    return Contents("qt", as_pid(found["pid"]), found["host"], as_boot_id(found["boot"])) if found else None


def _git(entry: ParserInput) -> Contents | None:
    """Recognise a lock of git, which holds pending data of any size and names no owner."""
    snapshot = entry.snapshot
    if not (entry.declared and snapshot.kind is FileKind.FILE and snapshot.links == 1 and entry.name.endswith(".lock")):
        return None
    return Contents("git", companions=("packed-refs.new",) if entry.name == "packed-refs.lock" else ())


ROWS = (
    Format("singleton-command", _singleton_command),
    Format("filelock", _filelock, names=("*.filelock/claims/*.claim",)),
    Format("flufl", _flufl, mtime_is_expiry=True, links_go_with_it=True),
    Format("qt", _qt, may_be_blank=True, blocks_by_existing=True),
    Format("git", _git),
)
