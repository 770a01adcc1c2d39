"""What the files beside a lock say about it."""

from __future__ import annotations

from math import inf

from reaper.compat import NamedTuple
from reaper.linux.directory import Directory
from reaper.state import own_files
from reaper.state.own_files import FLOCK, REAPS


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
