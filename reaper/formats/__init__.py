"""Lock formats: one table of pure functions from what is on disk to what it says.

A parser takes a layout only if the whole content fits it. It returns None for another layout, and raises ValueError
for its own layout with a fault that the admin should hear about. What fits, but is as likely not a lock at all, is
ambiguous until the admin declares its format.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import suppress
from fnmatch import fnmatchcase
from functools import cache, lru_cache

from reaper.compat import NamedTuple
from reaper.formats import generic, programs
from reaper.formats.fields import Format, Leftover, ParserInput, looks_like_a_lock
from reaper.formats.generic import directory, pids, regex
from reaper.formats.programs import catalogue
from reaper.model import STOP, Contents, FileKind, Reason, Snapshot, Unrecognised

REGEX = "regex:"
_BRACKETS = re.compile(r"\[.*?\]")
TABLE = {row.name: row for row in (*generic.ROWS, *programs.ROWS, *catalogue.ROWS)}
# What `format:` can name. Any other parser is only for its program's usual names.
PARSERS = {name: row.parse for name, row in TABLE.items() if row.parse and (row.runs_as or row not in catalogue.ROWS)}


class _UsualName(NamedTuple):
    """The name of a program's file. `place` and `name` are patterns in lower case."""

    place: str  # the end of its directory's path, or empty
    name: str
    program: Format


def _usual_names() -> Iterator[_UsualName]:
    for row in TABLE.values():
        for pattern in row.names:
            place, _, name = pattern.lower().rpartition("/")
            yield _UsualName(place, name, row)


_USUAL_NAMES = list(_usual_names())


class _Requirements(NamedTuple):
    """What a name must have to fit a pattern. It is tested first, since compiling every pattern would slow a start."""

    literal: str  # the longest part without a wildcard
    min_length: int


@cache
def _requirements_of(pattern: str) -> _Requirements:
    simplified = _BRACKETS.sub("?", pattern)
    literals = simplified.replace("*", "?").split("?")
    return _Requirements(max(literals, key=len), len(simplified.replace("*", "")))


@lru_cache(maxsize=256)
def _usual_in(directory: str) -> list[_UsualName]:
    lowered = directory.lower()
    places = {usual.place for usual in _USUAL_NAMES if _requirements_of(usual.place).literal in lowered}
    fitting = {place for place in places if not place or fnmatchcase(lowered, f"*/{place}")}
    return [usual for usual in _USUAL_NAMES if usual.place in fitting]


@lru_cache(maxsize=1024)
def _candidates(directory: str, length: int) -> list[tuple[str, _UsualName]]:
    """Return the usual names there that can fit a name of this length, each paired with its literal."""
    candidates = []
    for usual in _usual_in(directory):
        literal, min_length = _requirements_of(usual.name)
        if length == min_length or (length > min_length and "*" in usual.name):
            candidates.append((literal, usual))
    return candidates


def named(directory: str, name: str) -> Format | None:
    """Return the program that uses this name in such a directory, if any."""
    if name == STOP:
        return catalogue.STOP_FILE
    lowered = name.lower()
    for literal, usual in _candidates(directory, len(lowered)):
        if literal in lowered and fnmatchcase(lowered, usual.name):
            return usual.program
    return None


def may_name_one_lock(directory: str, name: str) -> bool:
    """Return whether a path reads like a single lock, such as `job.pid`, and not like a directory of locks."""
    return ("." in name and looks_like_a_lock(name)) or named(directory, name) is not None


def protection(real_directory: str, name: str) -> str:
    """Why this entry is never removed, or "" if it may be."""
    row = named(real_directory, name)
    return row.advice if row and row.protected else ""


def may_block(program: Format, snapshot: Snapshot) -> bool:
    """Return whether this protected file, if a crash has left it, can keep its program from running."""
    if program.blocks_when_empty and not snapshot.size:
        return True
    return program.leftover is Leftover.BLOCKS and not program.query


def blocks_by_existing(contents: Contents) -> bool:
    """Return whether the lock blocks by being there, even if it is also flocked, as those of `run` and `hold` are."""
    return TABLE[contents.format].blocks_by_existing or (contents.format == "metadata" and contents.outlives_ttl)


def recognise(name: str, snapshot: Snapshot, declared: str, program: Format | None = None) -> Contents | Unrecognised:
    """Return what a lock says, or why it is not understood. `declared` is its rule's `format`."""
    entry = ParserInput.of(name, snapshot, declared != "auto")
    for inner, _ in snapshot.entries:
        if why := protection("", inner):
            return Unrecognised(Reason.UNRECOGNISED, f"the directory holds {inner!r}, which is {why}")
    try:
        contents: Contents | Unrecognised | None = None
        if program and program.protects:
            contents = program.protects(entry)
        if not contents:
            contents = _parse(entry, declared, program)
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
    if snapshot.unread or (snapshot.kind is FileKind.FILE and entry.text is None):
        return Unrecognised(Reason.UNRECOGNISED, snapshot.unread or "its content is not UTF-8 text")
    wanted = "any lock format" if declared == "auto" else f"format {declared.partition(':')[0]}"
    return pids.only_a_time(entry) or Unrecognised(Reason.UNRECOGNISED, f"this {snapshot.kind} does not fit {wanted}")


def _parse(entry: ParserInput, declared: str, program: Format | None) -> Contents | Unrecognised | None:
    if declared.startswith(REGEX):
        return regex.parse(entry, declared.removeprefix(REGEX))
    if declared == "marker":
        return _marker(entry)
    if declared != "auto":
        if contents := PARSERS[declared](entry):
            return contents
        if entry.blank and TABLE[declared].may_be_blank:
            return Contents(declared)
        return None
    for parse in PARSERS.values():
        if contents := parse(entry):
            return contents
    # A usual name is as good as the admin's word, except for a lock that names nobody.
    if program and program.parse and not program.runs_as:
        return program.parse(entry._replace(declared=True))
    return None


def _marker(entry: ParserInput) -> Contents | Unrecognised | None:
    """Parse a lock that is declared a marker. The death of a PID in it proves nothing, but a live one still counts."""
    marker = PARSERS["marker"](entry)
    if not isinstance(marker, Contents):
        return marker
    owner_files = tuple(inner for inner in entry.snapshot.entries if directory.role_of(inner[0]))
    owner = None
    if owner_files:
        owner = directory.parse(entry._replace(snapshot=entry.snapshot._replace(entries=owner_files)))
    elif entry.text:
        with suppress(ValueError):  # such as a time, which is no PID
            owner = _parse(entry._replace(declared=False), "auto", None)
    if isinstance(owner, Unrecognised):
        return owner if owner.reason is Reason.PROTECTED else marker
    if owner and (owner.pid or owner.host or owner.heartbeat):
        return marker._replace(or_else=owner._replace(outlives_ttl=True))
    return marker
