"""Write the records that judge/records.py reads, and delete them once their locks have gone."""

from __future__ import annotations

import errno
import os
from collections.abc import Sequence
from contextlib import suppress
from math import inf
from typing import Any

from reaper.judge.records import (
    CREATOR,
    FLOCK,
    PAUSED,
    REAPS,
    creator_record,
    flock_record,
    pause_ends,
    read_creator,
    read_reaps,
    record_of,
)
from reaper.linux import machine, own_files, snapshots
from reaper.linux.directory import Directory
from reaper.model import PAUSE


def write_flock(directory: Directory, name: str) -> None:
    _write(directory, flock_record(name), {"lock": name, "host": machine.host_name()})


def write_creator(directory: Directory, name: str, fd: int, creator: tuple[int, int] | None) -> None:
    """Store the creator's PID and start ticks, or with None, that the lock was seen kernel-locked."""
    handle = snapshots.handle_of(fd)
    if handle is None:
        return
    said: dict[str, object] = {"lock": name, "handle": handle, "inode": os.fstat(fd).st_ino}
    said |= {"host": machine.host_name(), "boot_id": machine.boot_id()}
    if creator:
        said |= {"pid": creator[0], "start_ticks": creator[1], "pid_namespace": machine.pid_namespace()}
    else:
        said["kernel_locked"] = True
    _write(directory, creator_record(name, handle), said)


def note_reap(directory: Directory, name: str, lock_uid: int, max_reaps: tuple[int, float], now: float) -> None:
    most, window = max_reaps
    times = [*read_reaps(directory, name, lock_uid)[0], round(now, 3)]
    _write(directory, record_of(REAPS, name), {"times": times[-most:], "window": window})


def forget_reaps(directory: Directory, name: str) -> None:
    with suppress(FileNotFoundError):
        os.unlink(record_of(REAPS, name), dir_fd=directory.fd)


def write_pause(directory: Directory, record: str, seconds: float | None, user: str) -> None:
    _write(directory, record, {"for": seconds, "user": user})


def _write(directory: Directory, record: str, said: dict[str, object]) -> None:
    import json

    own_files.replace_file(directory.fd, record, json.dumps({"version": 1, **said}).encode() + b"\n", durable=True)


def tidy(directory: Directory, names: Sequence[str], now: float = -inf) -> None:
    unneeded = {name for name in names if name.startswith(FLOCK)}
    if unneeded:
        unneeded -= set(map(flock_record, directory.listing))
    for name in names:
        with suppress(OSError, UnicodeError):
            stored = read_creator(directory, name) if name.startswith(CREATOR) else None
            if name in unneeded or _ends(directory, name) < now or (stored and _has_gone(directory, stored[1])):
                os.unlink(name, dir_fd=directory.fd)


def _ends(directory: Directory, record: str) -> float:
    if record.startswith(REAPS):
        times, window = read_reaps(directory, record.removeprefix(REAPS), None)
        return max(times, default=0) + window
    return pause_ends(directory, record) if record == PAUSE or record.startswith(PAUSED) else inf


def _has_gone(directory: Directory, said: dict[str, Any]) -> bool:
    directory.refresh()
    try:
        fd = os.open(said["lock"], os.O_PATH | os.O_NOFOLLOW, dir_fd=directory.fd)
    except OSError as error:
        return error.errno == errno.ENOENT
    try:
        # Another host may spell the same handle differently, so there only the inode number can tell.
        replaced = said.get("host") == machine.host_name() and snapshots.handle_of(fd) not in (said["handle"], None)
        return replaced or os.fstat(fd).st_ino != said.get("inode")
    finally:
        os.close(fd)
