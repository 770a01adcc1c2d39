"""`.reaper.owner.<digest>`: who created an ownerless lock, stored beside it for every reaper to read.

A record is tied to the lock's file handle, which unlike its name and inode number is never used again.
The daemon's `creation` package learns the creators.
"""

import errno
import os
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from reaper.formats import metadata
from reaper.formats.fields import sample_of
from reaper.linux import machine, own_files, snapshots
from reaper.linux.directory import Directory
from reaper.model import OWN_PREFIX, Contents, Snapshot
from reaper.rules import Rule

PREFIX = OWN_PREFIX + "owner."
KERNEL_LOCKED = Contents("flock")
_AT_EMPTY_PATH = 0x1000
_MAX_HANDLE = 128


def apply_to(record: Contents, rule: Rule) -> bool:
    """Only where the lock is known to be one by its existence, and names nobody itself."""
    known = rule.format != "auto" or record.format == "singleton-command"
    ownerless = record.pid is None and record.host is None and record.format not in ("flock", "git")
    return rule.owner == "creator" and known and ownerless


def handle_of(fd: int) -> str | None:
    import ctypes

    handle = (ctypes.c_uint32 * (2 + _MAX_HANDLE // 4))(_MAX_HANDLE)
    libc = ctypes.CDLL(None)
    if libc.name_to_handle_at(fd, b"", handle, ctypes.byref(ctypes.c_int()), _AT_EMPTY_PATH) != 0:
        return None
    return bytes(handle)[8 : 8 + handle[0]].hex()


def record_name(name: str, handle: str) -> str:
    import hashlib

    return PREFIX + hashlib.blake2b(os.fsencode(f"{name}/{handle}"), digest_size=16).hexdigest()


def write(directory: Directory, name: str, fd: int, creator: tuple[int, int] | None) -> None:
    """Store the creator's PID and start ticks, or with None, that the lock was seen kernel-locked."""
    import json

    handle = handle_of(fd)
    if handle is None:
        return
    said: dict[str, object] = {"version": 1, "lock": name, "handle": handle, "inode": os.fstat(fd).st_ino}
    said |= {"host": machine.host_name(), "boot_id": machine.boot_id()}
    if creator:
        said |= {"pid": creator[0], "start_ticks": creator[1], "pid_namespace": machine.pid_namespace()}
    else:
        said["kernel_locked"] = True
    own_files.replace_file(directory.fd, record_name(name, handle), json.dumps(said).encode() + b"\n", durable=True)


def attribute(directory: Directory, name: str, pin: snapshots.Pin, record: Contents) -> Contents:
    """The lock's record with its creator as the owner, or unchanged if there is any doubt."""
    handle = handle_of(pin.fd)
    stored = _read(directory, record_name(name, handle)) if handle else None
    if not handle or not stored:
        return record
    snapshot, said = stored
    if not directory.could_remove(snapshot.uid, pin.snapshot.uid) or (said["lock"], said["handle"]) != (name, handle):
        return record
    if said.get("kernel_locked"):
        return KERNEL_LOCKED
    try:
        creator = metadata.parse(sample_of(name, snapshot, declared=True))
    except ValueError:
        return record
    if not creator or creator.start_ticks is None:
        return record
    return record._replace(
        pid=creator.pid,
        host=creator.host,
        boot_id=creator.boot_id,
        start_ticks=creator.start_ticks,
        pid_namespace=creator.pid_namespace,
        companions=(record_name(name, handle),),
        by_creator=True,
    )


def _read(directory: Directory, stored_as: str) -> tuple[Snapshot, dict[str, Any]] | None:
    import json

    try:
        snapshot = snapshots.take(directory.fd, stored_as, snapshots.single_link, limit=snapshots.MAX_ENTRY_BYTES)
        said = json.loads(snapshot.content)
        valid = said["version"] == 1 and isinstance(said["lock"], str) and isinstance(said["handle"], str)
    except (ValueError, TypeError, KeyError, RecursionError):
        return None
    except OSError as error:
        if error.errno in snapshots.VANISHED:
            return None
        raise
    return (snapshot, said) if valid and "/" not in said["lock"] and "\0" not in said["lock"] else None


def tidy(directory: Directory, names: Iterable[str]) -> None:
    """Delete the records whose locks have gone."""
    for stored_as in names:
        with suppress(OSError, UnicodeError):
            stored = _read(directory, stored_as) if stored_as.startswith(PREFIX) else None
            if stored and _is_orphan(directory, stored[1]):
                os.unlink(stored_as, dir_fd=directory.fd)


def _is_orphan(directory: Directory, said: dict[str, Any]) -> bool:
    directory.refresh()
    try:
        fd = os.open(said["lock"], os.O_PATH | os.O_NOFOLLOW, dir_fd=directory.fd)
    except OSError as error:
        return error.errno == errno.ENOENT
    try:
        # Another host may spell the same handle differently, so there only the inode number can tell.
        ours = said.get("host") == machine.host_name()
        return os.fstat(fd).st_ino != said.get("inode") or (ours and handle_of(fd) not in (said["handle"], None))
    finally:
        os.close(fd)
