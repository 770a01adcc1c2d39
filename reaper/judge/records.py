"""What one reaper has seen of a lock, stored beside it for every other to read. sweep/records.py writes them.

- `.reaper.flock.<name>` says that jobs take a kernel lock on this path.
- `.reaper.owner.<digest>` says who created an ownerless lock. It is tied to the lock's file handle, which unlike its
  name and inode number is never used again.
"""

from __future__ import annotations

import os
from typing import Any

from reaper.formats.fields import Entry
from reaper.formats.generic import metadata
from reaper.linux import snapshots
from reaper.linux.directory import Directory
from reaper.model import OWN_PREFIX, Contents, Rule, Snapshot

FLOCK = OWN_PREFIX + "flock."
CREATOR = OWN_PREFIX + "owner."


def flock_record(name: str) -> str:
    """Two very long names can share one, which only keeps more."""
    return os.fsdecode(os.fsencode(FLOCK + name)[:255])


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
    import json

    try:
        snapshot = snapshots.take(directory.fd, record, snapshots.single_link, limit=snapshots.MAX_ENTRY_BYTES)
        said = json.loads(snapshot.content)
        valid = said["version"] == 1 and isinstance(said["lock"], str) and isinstance(said["handle"], str)
    except (ValueError, TypeError, KeyError, RecursionError):
        return None
    except OSError as error:
        if error.errno in snapshots.VANISHED:
            return None
        raise
    return (snapshot, said) if valid and "/" not in said["lock"] and "\0" not in said["lock"] else None
