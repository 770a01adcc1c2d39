"""What the files beside a lock say about it."""

from __future__ import annotations

import os
from math import inf
from typing import NamedTuple

from reaper import compat
from reaper.linux.directory import Directory
from reaper.state import own_files
from reaper.state.own_files import CREATOR, FLOCK, REAPS, Stored


def is_seconds(value: object) -> bool:
    return isinstance(value, (int, float)) and 0 <= value < 1e11


def is_flock_file(directory: Directory, name: str, lock_uid: int) -> bool:
    return own_files.find(directory, FLOCK.name_for(name), lock_uid) is not None


class Reaps(NamedTuple):
    times: tuple[float, ...] = ()
    window: float = 0.0  # for how long after the last of them they matter


def reaps_of(directory: Directory, name: str, lock_uid: int | None) -> Reaps:
    stored = own_files.read(directory, REAPS.name_for(name), lock_uid)
    if stored is None:
        return Reaps()
    times = stored.fields.get("times")
    window = stored.fields.get("window", 0)
    if isinstance(times, list) and all(map(is_seconds, [*times, window])):
        return Reaps(tuple(times), window)
    return Reaps()


def pause_ends(directory: Directory, name: str, lock_uid: int | None) -> float | None:
    """By the file server's clock, or None if there is no such pause. Only that of `reaper pause --for` ever ends."""
    if own_files.find(directory, name, lock_uid) is None:
        return None
    try:
        stored = own_files.read(directory, name, lock_uid)
    except OSError:
        return inf
    if stored and is_seconds(stored.fields.get("for")):
        return stored.file.mtime + float(stored.fields["for"])
    return inf


def creator_record(name: str, handle: str) -> str:
    """It is tied to the lock's file handle, which unlike its name and inode number is never used again."""
    return CREATOR.name_for(compat.digest(os.fsencode(f"{name}/{handle}")))


def read_creator(directory: Directory, record: str, lock_uid: int | None) -> Stored | None:
    stored = own_files.read(directory, record, lock_uid)
    if stored is None:
        return None
    lock = stored.fields.get("lock")
    handle = stored.fields.get("handle")
    is_whole = isinstance(lock, str) and isinstance(handle, str) and not {"/", "\0"} & set(lock)
    return stored if is_whole else None
