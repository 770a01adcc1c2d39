"""Read the daemon's record of who made or wrote a lock. creator_records_writer.py writes it.

In a shared directory it lies beside the lock, for every host to read. Elsewhere it is a note below /run. It is tied to
the lock's file handle, which unlike its name and its inode number is never used again.
"""

from __future__ import annotations

import os
from typing import Any

from reaper import compat
from reaper.compat import NamedTuple
from reaper.linux import snapshots
from reaper.linux.directory import Directory
from reaper.linux.snapshots import Pin
from reaper.state import job_notes, own_files
from reaper.state.own_files import CREATOR


class CreatorRecord(NamedTuple):
    fields: dict[str, Any]
    name: str = ""  # if it lies beside its lock


def name_beside(lock: str, handle: str) -> str:
    return CREATOR.name_for(compat.digest(os.fsencode(f"{lock}/{handle}")))


def name_of_the_note(lock: str) -> str:
    return CREATOR.name_for(lock)


def has_a_note(directory: Directory, lock: str) -> bool:
    return bool(job_notes.trusted_text(directory, name_of_the_note(lock)))


def read(directory: Directory, lock: str, pin: Pin) -> CreatorRecord | None:
    """None unless it is about this very lock."""
    if record := read_note(directory, lock, pin):
        return record
    handle = snapshots.handle_of(pin.fd)
    if handle is None:
        return None
    name = name_beside(lock, handle)
    fields = read_beside(directory, name, pin.snapshot.uid)
    if fields is None or (fields["lock"], fields["handle"]) != (lock, handle):
        return None
    return CreatorRecord(fields, name)


def read_note(directory: Directory, lock: str, pin: Pin) -> CreatorRecord | None:
    text = job_notes.trusted_text(directory, name_of_the_note(lock))
    fields = own_files.parse(text.encode()) if text else None
    if not fields or fields.get("handle") != (snapshots.handle_of(pin.fd) or "none"):
        return None
    return CreatorRecord(fields)


def read_beside(directory: Directory, name: str, lock_uid: int | None) -> dict[str, Any] | None:
    stored = own_files.read(directory, name, lock_uid)
    if stored is None:
        return None
    lock = stored.fields.get("lock")
    is_whole = isinstance(lock, str) and isinstance(stored.fields.get("handle"), str) and not {"/", "\0"} & set(lock)
    return stored.fields if is_whole else None
