"""A `mkdir` lock: a directory with `pid`, and perhaps `host`, `heartbeat` and small notes."""

from __future__ import annotations

import re
from collections.abc import Iterable

from reaper.formats.fields import ParserInput, as_host, as_time, is_named_as_a_lock_directory
from reaper.formats.generic import metadata, pids
from reaper.model import METADATA_NAMES, OWN_PREFIX, PAUSE, STOP, Contents, FileKind, Reason, Snapshot, Unrecognised


def role_of(name: str) -> str | None:
    """Return what a file of this name is in a lock directory, such as "pid", or None if it belongs in none."""
    name = name.lower()
    if name.endswith(".pid"):
        return "pid"
    return name if name in METADATA_NAMES else None


def is_named_as_one_lock(directory_name: str) -> bool:
    """Return True for a name such as `job.lock`, but not for `job-locks` or `clock`."""
    return bool(re.search(r"(?i).[._-](lock|lck|lockdir)(\.d)?\Z", directory_name))


def could_be_a_lock(directory_name: str, names: Iterable[str]) -> bool:
    """Whether it holds only a lock directory's usual files, and is not named as a place for pid files."""
    if is_named_as_a_place(directory_name):
        return False
    roles = [role_of(name) for name in names if not name.startswith(OWN_PREFIX) and name not in (PAUSE, STOP)]
    return None not in roles and roles.count("pid") == 1


def is_named_as_a_place(directory_name: str) -> bool:
    return bool(re.search(r"(?i)\A(run|tmp|var|pid|)\Z|(\A|[._-])(locks|pids)\Z", directory_name))


def parse(entry: ParserInput) -> Contents | Unrecognised | None:
    snapshot = entry.snapshot
    if snapshot.kind is not FileKind.DIRECTORY or snapshot.unread or not (snapshot.entries or entry.declared):
        return None
    contents = _contents(_files_by_role(snapshot))
    has_a_pid_file = any(name.lower().endswith(".pid") for name, _ in snapshot.entries)
    if has_a_pid_file and not (entry.declared or is_named_as_a_lock_directory(entry.name)):
        return Unrecognised(Reason.AMBIGUOUS, "it may only be a place for pid files", "dir")
    return contents


def _files_by_role(snapshot: Snapshot) -> dict[str, ParserInput]:
    files: dict[str, ParserInput] = {}
    for name, inner in snapshot.entries:
        role = role_of(name)
        if role is None or role in files or inner.kind is not FileKind.FILE:
            raise ValueError(f"the directory holds {name!r}, which is not part of a lock")
        if inner.unread:
            raise ValueError(f"{name!r} in the directory: {inner.unread}")
        files[role] = ParserInput.of(name, inner, declared=True)
    return {role: file for role, file in files.items() if not file.blank}


def _contents(files: dict[str, ParserInput]) -> Contents:
    contents: Contents | None = Contents("dir")
    if pid_file := files.get("pid"):
        contents = pids.pid(pid_file) or pids.host_pid(pid_file) or metadata.parse(pid_file)
    if not contents:
        raise ValueError("the file 'pid' in the directory holds no PID")
    for name in ("host", "hostname"):
        if name in files:
            host = as_host(files[name].text or "")
            if contents.host and contents.host.lower() != host.lower():
                raise ValueError("the directory names two hosts")
            contents = contents._replace(host=host)
    if "heartbeat" in files:
        contents = contents._replace(heartbeat=as_time(files["heartbeat"].text or ""))
    return contents._replace(format="dir")
