"""The lock formats that many tools and scripts share, such as pid files, lock directories and symlinks."""

from __future__ import annotations

import re

from reaper.formats.fields import HOST, PID, Format, ParserInput, as_pid, is_named_as_a_lock_directory
from reaper.formats.generic import directory, metadata, pids
from reaper.model import OWN_PREFIX, Contents, FileKind, Reason, Rule, Unrecognised

_LINKS = (
    rf"{HOST}(?:/(?P<namespace>[0-9a-f]{{1,16}}))?:{PID}",  # Mercurial
    rf"[^/]+@{HOST}\.{PID}(?::[0-9]+)?",  # Emacs
)
_DECLARED_LINKS = (rf"{HOST}-{PID}", PID)  # any link to `release-2024` or `7` would fit these
_MARKER_BYTES = 1024
_MARKER_LINES = 3


def _marker(entry: ParserInput) -> Contents | Unrecognised | None:
    """Parse a lock that names no owner, and whose existence is the lock."""
    snapshot = entry.snapshot
    if snapshot.unread:
        return None
    if snapshot.kind is FileKind.DIRECTORY and entry.declared:
        for name, inner in snapshot.entries:
            is_a_lock = name.startswith(OWN_PREFIX) or (Rule().fits(name) and not directory.role_of(name))
            if inner.kind is not FileKind.FILE or inner.unread or is_a_lock:
                raise ValueError(f"the directory holds {name!r}, and a marker holds only small notes")
        return Contents("marker")
    if snapshot.kind is FileKind.DIRECTORY and not snapshot.entries:
        if is_named_as_a_lock_directory(entry.name):
            return Contents("marker")
        return Unrecognised(Reason.AMBIGUOUS, "it is an empty directory, which may only be a place for locks", "marker")
    if snapshot.kind is not FileKind.FILE or not (
        entry.declared or entry.text == "0"
    ):  # empty, it may be someone's flock
        return None
    if not entry.blank and (snapshot.size > _MARKER_BYTES or (entry.text or "").count("\n") >= _MARKER_LINES):
        raise ValueError(f"it holds more than the {_MARKER_LINES} lines or 1 KiB of a marker, so it may be data")
    return Contents("marker")


def _flock(entry: ParserInput) -> Contents | None:
    """Parse a file that only carries a kernel lock, as Symfony's do. Unlinking one would let two holders in."""
    symfony = entry.blank and re.fullmatch(r"sf\..+\.([^.]{7}|[0-9a-f]{64})\.lock", entry.name)
    return Contents("flock") if entry.declared or symfony else None


def symlink(entry: ParserInput) -> Contents | None:
    """Parse a symlink whose target names the owner. The target is read, never followed."""
    if entry.snapshot.kind is not FileKind.SYMLINK:
        return None
    # Firefox's family: the plus sign says that the real lock is a POSIX lock on the file beside it.
    if guarded := re.fullmatch(rb"[0-9]{1,3}(?:\.[0-9]{1,3}){3}:\+([0-9]{1,10})", entry.snapshot.content):
        return Contents("symlink", as_pid(guarded[1].decode()), guard=".parentlock")
    layouts = _LINKS + _DECLARED_LINKS if entry.declared else _LINKS
    for layout in layouts:
        if found := re.fullmatch(layout, entry.snapshot.content.decode(errors="replace")):
            fields = found.groupdict()
            namespace = int(fields["namespace"], 16) if fields.get("namespace") else None
            return Contents("symlink", as_pid(fields["pid"]), fields.get("host"), pid_namespace=namespace)
    return None


ROWS = (
    Format("pid", pids.pid, may_be_blank=True),
    Format("dir", directory.parse),
    Format("metadata", metadata.parse, may_be_blank=True),
    Format("host-pid", pids.host_pid_or_address, may_be_blank=True),
    Format("marker", _marker),
    Format("flock", _flock),
    Format("symlink", symlink),
    Format("regex"),  # its parser takes the admin's pattern
)
