"""Write and delete a job's record. job_records.py reads it."""

from __future__ import annotations

import os

from reaper.expected_runs import JobRecord, job_records
from reaper.linux.directory import Directory
from reaper.state import writing


def write(directory: Directory, record: JobRecord) -> None:
    """Only for the holder of the job's lock."""
    lock = os.path.basename(record.path)
    name = job_records.name_for(lock)
    existing = directory.lstat(name)
    # A user cannot replace another's file in a sticky directory, and root must not take it from them.
    if directory.sticky and existing and existing.st_uid != os.geteuid():
        name = job_records.users_name_for(lock, os.geteuid())
    writing.write(directory, name, _fields_of(record))


def create(directory: Directory, record: JobRecord) -> None:
    """Needs no lock, since it never replaces a record."""
    writing.create(directory, job_records.name_for(os.path.basename(record.path)), _fields_of(record))


def forget(directory: Directory, lock: str) -> None:
    for name in (*job_records.names_of_users_records(directory, lock), job_records.name_for(lock)):
        writing.delete(directory, name)


def _fields_of(record: JobRecord) -> dict[str, object]:
    return {key: getattr(record, key) for key in job_records.STORED_KEYS}
