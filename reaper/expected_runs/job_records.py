"""Read `.reaper.job.<name>`: when the job of that lock last ran, how it went, and how often it should succeed."""

from __future__ import annotations

import os

from reaper.expected_runs import JobRecord
from reaper.linux.directory import Directory
from reaper.state import own_files
from reaper.state.own_files import JOB, USERS_JOB
from reaper.state.records import is_seconds

_NUMBERS = ("since", "expect_every", "started", "exit_status", "duration", "last_success")
_WORDS = ("host", "outcome")
STORED_KEYS = _NUMBERS + _WORDS
_A_TRIAL = 3600.0  # runs that all began within so long after the first
_LONGEST_NAME = own_files.LONGEST_NAME - len(JOB.prefix)


def name_for(lock: str) -> str:
    """Raises OSError for a name that would be cut short, since two jobs must not share a record."""
    if len(os.fsencode(lock)) > _LONGEST_NAME:
        raise OSError(f"the lock's name is longer than {_LONGEST_NAME} bytes")
    return JOB.name_for(lock)


def users_name_for(lock: str, uid: int) -> str:
    return USERS_JOB.name_for(f"{uid}.{lock}")


def names_of_users_records(directory: Directory, lock: str) -> list[str]:
    """In a sticky directory, each further user of a lock has a record of their own."""
    if not directory.sticky:
        return []
    names = []
    for name in directory.listing:
        info = directory.lstat(name) if name.startswith(USERS_JOB.prefix) else None
        if info and name == users_name_for(lock, info.st_uid):
            names.append(name)
    return names


def read(directory: Directory, lock: str, now: float, uid: int | None) -> JobRecord | None:
    """In a sticky directory, another user's record has no say over the job of `uid`. With None, it is anyone's job."""
    if len(os.fsencode(lock)) > _LONGEST_NAME:
        return None
    records = []
    roots_records = []
    for name in (name_for(lock), *names_of_users_records(directory, lock)):
        record = _read(directory, name, lock, now, uid)
        if record is None:
            continue
        records.append(record)
        # Root may have tried out a user's job, but no user may speak for a job that root runs regularly.
        if uid is None and _is_regular(record) and own_files.find(directory, name, own_files.EVERY_LOCK):
            roots_records.append(record)
    return _merged(roots_records or records)


def _is_regular(record: JobRecord) -> bool:
    return (record.started or 0) > record.since + _A_TRIAL


def _merged(records: list[JobRecord]) -> JobRecord | None:
    if not records:
        return None
    latest_first = sorted(records, key=lambda record: record.started or 0, reverse=True)
    successes = [record.last_success for record in records if record.last_success]
    expectations = [record.expect_every for record in latest_first if record.expect_every]
    return latest_first[0]._replace(
        last_success=max(successes, default=None), expect_every=expectations[0] if expectations else None
    )


def _read(directory: Directory, name: str, lock: str, now: float, uid: int | None) -> JobRecord | None:
    path = directory.prefix + lock
    try:
        stored = own_files.read(directory, name, uid)
    except OSError as error:
        return JobRecord(path, now, damage=f"its record cannot be read: {error.strerror}")
    if stored is None:
        return None
    values = {key: stored.fields[key] for key in STORED_KEYS if stored.fields.get(key) is not None}
    if "since" in values and all(_fits(key, value) for key, value in values.items()):
        return JobRecord(path, now, **values)
    return JobRecord(path, now, damage="its record is damaged")


def _fits(key: str, value: object) -> bool:
    return isinstance(value, str) if key in _WORDS else is_seconds(value)
