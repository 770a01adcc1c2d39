"""`.reaper.job.<name>`: when the job of that lock last ran, how it went, and how often it should succeed."""

from __future__ import annotations

import os

from reaper import own_files
from reaper.linux.directory import Directory
from reaper.own_files import JOB, writing
from reaper.own_files.records import is_seconds
from reaper.report.summary import JobRecord

_NUMBERS = ("since", "expect_every", "started", "exit_status", "duration", "last_success")
_WORDS = ("host", "outcome")
_LONGEST_NAME = own_files.LONGEST_NAME - len(JOB.prefix)


def _name_for(lock: str) -> str:
    """Two jobs must not share a record."""
    if len(os.fsencode(lock)) > _LONGEST_NAME:
        raise OSError(f"the lock's name is longer than {_LONGEST_NAME} bytes")
    return JOB.name_for(lock)


def read(directory: Directory, lock: str, now: float, uid: int | None) -> JobRecord | None:
    """In a sticky directory, another user's record has no say over the job of `uid`."""
    if len(os.fsencode(lock)) > _LONGEST_NAME:
        return None
    path = directory.prefix + lock
    try:
        stored = own_files.read(directory, _name_for(lock), uid)
    except OSError as error:
        return JobRecord(path, now, damage=f"its record cannot be read: {error.strerror}")
    if stored is None:
        return None
    values = {key: stored.said[key] for key in _NUMBERS + _WORDS if stored.said.get(key) is not None}
    if "since" in values and all(map(_fits, values, values.values())):
        return JobRecord(path, now, **values)
    return JobRecord(path, now, damage="its record is damaged")


def _fits(key: str, value: object) -> bool:
    return isinstance(value, str) if key in _WORDS else is_seconds(value)


def _said(record: JobRecord) -> dict[str, object]:
    return {key: getattr(record, key) for key in _NUMBERS + _WORDS}


def write(directory: Directory, record: JobRecord) -> None:
    """Only for the holder of the job's lock."""
    writing.write(directory, _name_for(os.path.basename(record.path)), _said(record))


def create(directory: Directory, record: JobRecord) -> None:
    """Needs no lock, since it never replaces a record."""
    writing.create(directory, _name_for(os.path.basename(record.path)), _said(record))


def forget(directory: Directory, lock: str) -> None:
    writing.delete(directory, _name_for(lock))
