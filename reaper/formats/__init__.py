"""Lock formats: one table of pure functions from what is on disk to what it says.

A parser takes a layout only if the whole content fits it. It returns None for another layout, and raises ValueError
for its own layout with a fault that the admin should hear about. What fits, but is as likely not a lock at all, is
ambiguous until the admin declares its format.
"""

from reaper.formats import generic, programs
from reaper.formats.fields import Entry, Format
from reaper.formats.generic import regex
from reaper.formats.programs import protected
from reaper.model import Contents, Kind, Reason, Snapshot, Unrecognised
from reaper.text import matcher

REGEX = "regex:"
EMPTY = Unrecognised(Reason.AMBIGUOUS, "empty file", "marker")
TABLE = {row.name: row for row in (*generic.ROWS, *programs.ROWS, *protected.ROWS)}
PARSERS = {name: row.parse for name, row in TABLE.items() if row.parse}  # what `format:` can name

_BY_NAME = {name: row for row in TABLE.values() for name in row.names}
_fits_a_wildcard = matcher(tuple(name for name in _BY_NAME if "*" in name))


def named(name: str) -> Format | None:
    """The row that has this among its usual names."""
    folded = name.lower()
    if _fits_a_wildcard(folded):
        return next(row for row in TABLE.values() if row.names and matcher(row.names)(folded))
    return _BY_NAME.get(folded)


def protection(real_directory: str, name: str) -> str:
    """Why this entry is never removed, or "" if it may be."""
    if "/lock/subsys" in real_directory and f"{real_directory}/".startswith(protected.INIT_DIRECTORIES):
        return protected.INIT_ADVICE
    row = named(name)
    return row.advice if row and row.protected else ""


def blocks_by_existing(contents: Contents) -> bool:
    """Even if someone flocks it. That goes for the locks of `reaper run` and `hold` too."""
    return TABLE[contents.format].blocks_by_existing or (contents.format == "metadata" and contents.outlives_ttl)


def recognise(name: str, snapshot: Snapshot, declared: str) -> Contents | Unrecognised:
    entry = Entry.of(name, snapshot, declared != "auto")
    try:
        contents = _parse(entry, declared)
    except ValueError as fault:
        return Unrecognised(Reason.UNRECOGNISED, str(fault))
    if contents:
        return contents
    if entry.blank and declared == "auto":
        return EMPTY
    if snapshot.unread or (snapshot.kind is Kind.FILE and entry.text is None):
        return Unrecognised(Reason.UNRECOGNISED, snapshot.unread or "its content is not UTF-8 text")
    wanted = "any lock format" if declared == "auto" else f"format {declared.partition(':')[0]}"
    return Unrecognised(Reason.UNRECOGNISED, f"this {snapshot.kind} does not fit {wanted}")


def _parse(entry: Entry, declared: str) -> Contents | Unrecognised | None:
    if declared.startswith(REGEX):
        return regex.parse(entry, declared.removeprefix(REGEX))
    if declared != "auto":
        return PARSERS[declared](entry) or (
            Contents(declared) if entry.blank and TABLE[declared].may_be_blank else None
        )
    for parse in PARSERS.values():
        if contents := parse(entry):
            return contents
    row = named(entry.name)  # a usual name is as good as the admin's word
    return row.parse(entry._replace(declared=True)) if row and row.parse else None
