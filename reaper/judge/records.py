"""What one reaper has seen of a lock, stored beside it for every other to read. sweep/records.py writes them.

- `.reaper.flock.<name>` says that jobs take a kernel lock on this path.
- `.reaper.reaps.<name>` says when this path was last reaped, for `max_reaps`.
- `.reaper.pause.<name>` is a PAUSE file for one lock.
- `.reaper.owner.<digest>` says who created an ownerless lock. It is tied to the lock's file handle, which unlike its
  name and inode number is never used again.
"""

from __future__ import annotations

import os
from math import inf
from typing import Any

from reaper.formats.fields import Entry
from reaper.formats.generic import metadata
from reaper.linux import snapshots
from reaper.linux.directory import Directory
from reaper.model import OWN_PREFIX, Contents, Rule, Snapshot

FLOCK = OWN_PREFIX + "flock."
REAPS = OWN_PREFIX + "reaps."
PAUSED = OWN_PREFIX + "pause."
CREATOR = OWN_PREFIX + "owner."


def record_of(kind: str, name: str) -> str:
    """Two very long names can share one, which only keeps more."""
    return os.fsdecode(os.fsencode(kind + name)[:255])


def flock_record(name: str) -> str:
    return record_of(FLOCK, name)


def _read(directory: Directory, record: str) -> tuple[Snapshot, dict[str, Any]] | None:
    """None if it is missing or damaged."""
    import json

    try:
        snapshot = snapshots.take(directory.fd, record, snapshots.single_link, limit=snapshots.MAX_ENTRY_BYTES)
        said = json.loads(snapshot.content)
        return (snapshot, said) if said["version"] == 1 else None
    except (ValueError, TypeError, KeyError, RecursionError):
        return None
    except OSError as error:
        if error.errno in snapshots.VANISHED:
            return None
        raise


def _is_seconds(value: object) -> bool:
    return isinstance(value, (int, float)) and 0 <= value < 1e11


def read_reaps(directory: Directory, name: str, lock_uid: int | None) -> tuple[list[float], float]:
    """Their times, and for how long after the last they matter. Without `lock_uid`, anyone's record counts."""
    stored = _read(directory, record_of(REAPS, name))
    if not stored or not (lock_uid is None or directory.could_remove(stored[0].uid, lock_uid)):
        return [], 0.0
    times, window = stored[1].get("times"), stored[1].get("window", 0)
    return (times, window) if isinstance(times, list) and all(map(_is_seconds, [*times, window])) else ([], 0.0)


def pause_ends(directory: Directory, name: str) -> float:
    """By the file server's clock. Only `reaper pause --for` writes one that ends at all."""
    try:
        stored = _read(directory, name)
    except OSError:
        return inf
    return stored[0].mtime + stored[1]["for"] if stored and _is_seconds(stored[1].get("for")) else inf


def is_flock_file(directory: Directory, name: str, lock_uid: int) -> bool:
    info = directory.lstat(flock_record(name))
    return info is not None and directory.trusts(info, lock_uid)


def creator_record(name: str, handle: str) -> str:
    import hashlib

    return CREATOR + hashlib.blake2b(os.fsencode(f"{name}/{handle}"), digest_size=16).hexdigest()


def wants_creator(contents: Contents, rule: Rule) -> bool:
    """Only where the lock is known to be one by its existence, and names nobody itself."""
    known = rule.format != "auto" or contents.format == "singleton-command"
    ownerless = contents.pid is None and contents.host is None and contents.format not in ("flock", "git")
    return rule.owner == "creator" and known and ownerless


def with_creator(directory: Directory, name: str, pin: snapshots.Pin, contents: Contents) -> Contents:
    """The contents with the lock's creator as the owner, or unchanged if there is any doubt."""
    handle = snapshots.handle_of(pin.fd)
    stored = read_creator(directory, creator_record(name, handle)) if handle else None
    if not handle or not stored:
        return contents
    snapshot, said = stored
    if not directory.could_remove(snapshot.uid, pin.snapshot.uid) or (said["lock"], said["handle"]) != (name, handle):
        return contents
    if said.get("kernel_locked"):
        return Contents("flock")
    try:
        creator = metadata.parse(Entry.of(name, snapshot, declared=True))
    except ValueError:
        return contents
    if not creator or creator.start_ticks is None:
        return contents
    identity = {key: getattr(creator, key) for key in ("pid", "host", "boot_id", "start_ticks", "pid_namespace")}
    return contents._replace(**identity, companions=(creator_record(name, handle),), by_creator=True)


def read_creator(directory: Directory, record: str) -> tuple[Snapshot, dict[str, Any]] | None:
    stored = _read(directory, record)
    lock, handle = (stored[1].get("lock"), stored[1].get("handle")) if stored else (None, None)
    return stored if isinstance(lock, str) and isinstance(handle, str) and not {"/", "\0"} & set(lock) else None
