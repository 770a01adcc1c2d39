"""Lock formats: one table of pure functions from what is on disk to what it says.

A parser takes a layout only if the whole content fits it. It returns None for another layout, and raises ValueError
for its own layout with a fault that the admin should hear about. What fits, but is as likely not a lock at all, is
ambiguous until the admin declares its format.
"""

from __future__ import annotations

from contextlib import suppress
from fnmatch import fnmatchcase
from functools import lru_cache

from reaper.formats import generic, programs
from reaper.formats.fields import Entry, Format, Leftover
from reaper.formats.generic import directory, pids, regex
from reaper.formats.programs import catalogue
from reaper.model import STOP, Contents, Kind, Reason, Snapshot, Unrecognised
from reaper.text import matcher

REGEX = "regex:"
TABLE = {row.name: row for row in (*generic.ROWS, *programs.ROWS, *catalogue.ROWS)}
# What `format:` can name. Any other parser is only for its program's usual names.
PARSERS = {name: row.parse for name, row in TABLE.items() if row.parse and (row.runs_as or row not in catalogue.ROWS)}

_PLACED = [(*name.lower().rpartition("/")[::2], row) for row in TABLE.values() for name in row.names]
_LITERAL = {name for _, name, _ in _PLACED if not set("*?[") & set(name)}


def _ends_with(directory: str, place: str) -> bool:
    """The test for a plain part of the pattern comes first, since it is much faster."""
    plain_part = place.lstrip("*").partition("*")[0].partition("[")[0]
    return plain_part in directory and fnmatchcase(directory, f"*/{place}")


@lru_cache(maxsize=256)
def _usual_in(directory: str) -> tuple[list[tuple[str, Format]], tuple[str, ...]]:
    """The names that programs use in this directory, and those of them that are patterns."""
    folded = directory.lower()
    here = [(name, row) for place, name, row in _PLACED if not place or _ends_with(folded, place)]
    return here, tuple(name for name, _ in here if name not in _LITERAL)


def named(directory: str, name: str) -> Format | None:
    """The program that uses this name in such a directory."""
    if name == STOP:
        return catalogue.STOP_FILE
    (here, patterns), folded = _usual_in(directory), name.lower()
    if folded not in _LITERAL and not matcher(patterns)(folded):
        return None
    return next(
        (row for usual, row in here if usual == folded or (usual not in _LITERAL and fnmatchcase(folded, usual))), None
    )


def protection(real_directory: str, name: str) -> str:
    """Why this entry is never removed, or "" if it may be."""
    row = named(real_directory, name)
    return row.advice if row and row.protected else ""


def may_block(program: Format, snapshot: Snapshot) -> bool:
    """Of a protected file."""
    if program.blocks_when_empty and not snapshot.size:
        return True
    return program.leftover is Leftover.BLOCKS and not program.query


def blocks_by_existing(contents: Contents) -> bool:
    """Even if someone flocks it. That goes for the locks of `reaper run` and `hold` too."""
    return TABLE[contents.format].blocks_by_existing or (contents.format == "metadata" and contents.outlives_ttl)


def recognise(name: str, snapshot: Snapshot, declared: str, program: Format | None = None) -> Contents | Unrecognised:
    entry = Entry.of(name, snapshot, declared != "auto")
    for inner, _ in snapshot.entries:
        if why := protection("", inner):
            return Unrecognised(Reason.UNRECOGNISED, f"the directory holds {inner!r}, which is {why}")
    try:
        contents = (program and program.protects and program.protects(entry)) or _parse(entry, declared, program)
    except ValueError as fault:
        return pids.only_a_time(entry) or Unrecognised(Reason.UNRECOGNISED, str(fault))
    if contents:
        return contents
    if entry.blank and declared == "auto":
        if program and program.runs_as:
            return Unrecognised(Reason.AMBIGUOUS, f"it is empty, as {program.name}'s lock is", program.name)
        if program and program.blocks_when_empty:
            return Unrecognised(Reason.AMBIGUOUS, f"it is empty, and then {program.name} refuses to start", "pid")
        return Unrecognised(Reason.AMBIGUOUS, "empty file", "marker")
    if snapshot.unread or (snapshot.kind is Kind.FILE and entry.text is None):
        return Unrecognised(Reason.UNRECOGNISED, snapshot.unread or "its content is not UTF-8 text")
    wanted = "any lock format" if declared == "auto" else f"format {declared.partition(':')[0]}"
    return pids.only_a_time(entry) or Unrecognised(Reason.UNRECOGNISED, f"this {snapshot.kind} does not fit {wanted}")


def _parse(entry: Entry, declared: str, program: Format | None) -> Contents | Unrecognised | None:
    if declared.startswith(REGEX):
        return regex.parse(entry, declared.removeprefix(REGEX))
    if declared == "marker":
        return _marker(entry)
    if declared != "auto":
        return PARSERS[declared](entry) or (
            Contents(declared) if entry.blank and TABLE[declared].may_be_blank else None
        )
    for parse in PARSERS.values():
        if contents := parse(entry):
            return contents
    # A usual name is as good as the admin's word, except for a lock that names nobody.
    usual = program and not program.runs_as and program.parse
    return usual(entry._replace(declared=True)) if usual else None


def _marker(entry: Entry) -> Contents | Unrecognised | None:
    """If the admin says so, the death of a PID in it proves nothing. But a live one is never ignored."""
    marker = PARSERS["marker"](entry)
    if not isinstance(marker, Contents):
        return marker
    known = tuple(inner for inner in entry.snapshot.entries if directory.role_of(inner[0]))
    other = None
    if known:
        other = directory.parse(entry._replace(snapshot=entry.snapshot._replace(entries=known)))
    elif entry.text:
        with suppress(ValueError):  # such as a time, which is no PID
            other = _parse(entry._replace(declared=False), "auto", None)
    if isinstance(other, Unrecognised):
        return other if other.reason is Reason.PROTECTED else marker
    owned = other and (other.pid or other.host or other.heartbeat)
    return marker._replace(or_else=other._replace(outlives_ttl=True)) if other and owned else marker
