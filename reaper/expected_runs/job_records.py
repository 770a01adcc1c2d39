"""`.reaper.job.<name>`: when the job of that lock last ran, how it went, and how often it should succeed."""

from __future__ import annotations

import os

from reaper.expected_runs import JobRecord
from reaper.linux.directory import Directory
from reaper.state import own_files, writing
from reaper.state.own_files import JOB, USERS_JOB
from reaper.state.records import is_seconds

_NUMBERS = ("since", "expect_every", "started", "exit_status", "duration", "last_success")
_WORDS = ("host", "outcome")
_A_TRIAL = 3600.0  # runs that all began within so long after the first
_LONGEST_NAME = own_files.LONGEST_NAME - len(JOB.prefix)


def _name_for(lock: str) -> str:
    """Two jobs must not share a record."""
    if len(os.fsencode(lock)) > _LONGEST_NAME:
        raise OSError(f"the lock's name is longer than {_LONGEST_NAME} bytes")
    return JOB.name_for(lock)


def _own_name_for(lock: str, uid: int) -> str:
    return USERS_JOB.name_for(f"{uid}.{lock}")


def _users_records(directory: Directory, lock: str) -> dict[str, int]:
    """Their names, and whose they are."""
    names = [name for name in directory.listing if name.startswith(USERS_JOB.prefix)] if directory.sticky else []
    owners = {name: info.st_uid for name in names if (info := directory.lstat(name))}
    return {name: uid for name, uid in owners.items() if name == _own_name_for(lock, uid)}


def read(directory: Directory, lock: str, now: float, uid: int | None) -> JobRecord | None:
    """In a sticky directory, another user's record has no say over the job of `uid`. With None, it is anyone's job."""
    if len(os.fsencode(lock)) > _LONGEST_NAME:
        return None
    names = [_name_for(lock), *_users_records(directory, lock)]
    found = {name: record for name in names if (record := _read(directory, name, lock, now, uid))}
    if uid is None:  # root may have tried out a user's job, but no user may speak for a job that root runs regularly
        roots = [each for name, each in found.items() if _is_regular(each) and _is_roots(directory, name)]
        return _merged(roots or list(found.values()))
    return _merged(list(found.values()))


def _is_regular(record: JobRecord) -> bool:
    return (record.started or 0) > record.since + _A_TRIAL


def _is_roots(directory: Directory, name: str) -> bool:
    return own_files.find(directory, name, own_files.EVERY_LOCK) is not None


def _merged(records: list[JobRecord]) -> JobRecord | None:
    if not records:
        return None
    latest_first = sorted(records, key=lambda record: record.started or 0, reverse=True)
    return latest_first[0]._replace(
        last_success=max(filter(None, (record.last_success for record in records)), default=None),
        expect_every=next(filter(None, (record.expect_every for record in latest_first)), None),
    )


def _read(directory: Directory, name: str, lock: str, now: float, uid: int | None) -> JobRecord | None:
    path = directory.prefix + lock
    try:
        stored = own_files.read(directory, name, uid)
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
    lock = os.path.basename(record.path)
    name, there = _name_for(lock), directory.lstat(_name_for(lock))
    # A user cannot replace another's file in a sticky directory, and root must not take it from them.
    if directory.sticky and there and there.st_uid != os.geteuid():
        name = _own_name_for(lock, os.geteuid())
    writing.write(directory, name, _said(record))


def create(directory: Directory, record: JobRecord) -> None:
    """Needs no lock, since it never replaces a record."""
    writing.create(directory, _name_for(os.path.basename(record.path)), _said(record))


def forget(directory: Directory, lock: str) -> None:
    for name in (*_users_records(directory, lock), _name_for(lock)):
        writing.delete(directory, name)
