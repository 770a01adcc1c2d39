"""`.reaper.job.<name>`: when the job of that lock last ran, how it went, and how often it should succeed."""

from __future__ import annotations

import os
from contextlib import suppress

from reaper.linux import own_files, snapshots
from reaper.linux.directory import Directory
from reaper.model import OWN_PREFIX, JobRecord

PREFIX = OWN_PREFIX + "job."
_NUMBERS = ("since", "expect_every", "started", "exit_status", "duration", "last_success")
_WORDS = ("host", "outcome")
_LONGEST_NAME = 255 - len(PREFIX)


def _name_for(lock: str) -> str:
    if len(os.fsencode(lock)) > _LONGEST_NAME:
        raise OSError(f"the lock's name is longer than {_LONGEST_NAME} bytes")
    return PREFIX + lock


def read(directory: Directory, lock: str, now: float, uid: int | None) -> JobRecord | None:
    """In a sticky directory, another user's record has no say over the job of `uid`."""
    import json

    path = directory.prefix + lock
    info = directory.lstat(PREFIX + lock) if len(os.fsencode(lock)) <= _LONGEST_NAME else None
    if info is None or not directory.trusts(info, info.st_uid if uid is None else uid):
        return None
    try:
        # A new record has its temporary name too, for a moment.
        snapshot = snapshots.take(directory.fd, PREFIX + lock, directory.count_links, limit=snapshots.MAX_ENTRY_BYTES)
        said = json.loads(snapshot.content)
        values = {key: said[key] for key in _NUMBERS + _WORDS if said.get(key) is not None}
        fits = all(isinstance(v, str) if k in _WORDS else 0 <= v < 1e11 for k, v in values.items())
        if said["version"] == 1 and "since" in values and fits:
            return JobRecord(path, now, **values)
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        pass
    except OSError as error:
        if not directory.lstat(PREFIX + lock):
            return None
        return JobRecord(path, now, damage=f"its record cannot be read: {error.strerror}")
    return JobRecord(path, now, damage="its record is damaged")


def _content(record: JobRecord) -> bytes:
    import json

    return json.dumps({"version": 1} | {key: getattr(record, key) for key in _NUMBERS + _WORDS}).encode() + b"\n"


def write(directory: Directory, record: JobRecord) -> None:
    """Only for the holder of the job's lock."""
    own_files.replace_file(directory.fd, _name_for(os.path.basename(record.path)), _content(record))


def create(directory: Directory, record: JobRecord) -> None:
    """Needs no lock, since it never replaces a record."""
    name = _name_for(os.path.basename(record.path))
    if not directory.lstat(name):
        with own_files.new_file(directory.fd, _content(record)) as (temporary, _), suppress(FileExistsError):
            os.link(temporary, name, src_dir_fd=directory.fd, dst_dir_fd=directory.fd)


def forget(directory: Directory, lock: str) -> None:
    os.unlink(_name_for(lock), dir_fd=directory.fd)
