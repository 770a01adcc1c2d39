"""Write and delete the record of who made or wrote a lock. creator_records.py reads it."""

from __future__ import annotations

import json
from collections.abc import Mapping
from contextlib import closing

from reaper.linux import machine
from reaper.linux.directory import Directory
from reaper.model import Snapshot
from reaper.state import creator_records, writing
from reaper.state.job_notes_writer import JobNotesWriter
from reaper.state.own_files import FORMAT_VERSION


def write_beside(directory: Directory, lock: str, snapshot: Snapshot, handle: str, fields: Mapping[str, object]) -> str:
    """Return the record's name."""
    name = creator_records.name_beside(lock, handle)
    writing.write(directory, name, {"lock": lock, "inode": snapshot.inode, **_origin(handle), **fields})
    return name


def write_note(directory: Directory, lock: str, handle: str, fields: Mapping[str, object]) -> None:
    text = json.dumps({"version": FORMAT_VERSION, **_origin(handle), **fields})
    with closing(JobNotesWriter(directory)) as notes:
        notes.replace(creator_records.name_of_the_note(lock), text)


def delete(directory: Directory, lock: str, name_beside: str) -> None:
    JobNotesWriter(directory).delete(creator_records.name_of_the_note(lock))
    if name_beside:
        writing.delete(directory, name_beside)


def _origin(handle: str) -> dict[str, object]:
    return {"handle": handle, "host": machine.host_name(), "boot_id": machine.boot_id()}
