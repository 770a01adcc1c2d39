"""The files that the reaper keeps beside the locks: one table, one test of whether a file counts, and one reader.

records.py says what they mean, writing.py writes them, and tidying.py deletes those that are of no more use. Their
names and contents are as released, and hosts of every release read them.
"""

from __future__ import annotations

import os
import stat
from typing import Any

from reaper.compat import NamedTuple
from reaper.linux import snapshots
from reaper.linux.directory import Directory
from reaper.model import OWN_PREFIX, FileKind, Snapshot

FORMAT_VERSION = 1
LONGEST_NAME = 255
EVERY_LOCK = 0  # as the user of a lock: what counts for root's locks counts for all


class OwnFile(NamedTuple):
    prefix: str
    named_after: str = ""
    durable: bool = False  # it must outlast a power cut

    def name_for(self, subject: str) -> str:
        """Two very long names can get the same one. That can only keep a lock that might have gone."""
        name = self.prefix + subject
        return name if len(name) < LONGEST_NAME // 4 else os.fsdecode(os.fsencode(name)[:LONGEST_NAME])

    def subject_of(self, name: str) -> str:
        return name.removeprefix(self.prefix)


# What one reaper knows, for the others to read.
BEACON = OwnFile(OWN_PREFIX + "host.", "host")  # this host has a reaper here
FLOCK = OwnFile(OWN_PREFIX + "flock.", "lock", durable=True)  # jobs take a kernel lock on this path
CREATOR = OwnFile(OWN_PREFIX + "owner.", "digest", durable=True)  # who made a lock that names nobody
REAPS = OwnFile(OWN_PREFIX + "reaps.", "lock", durable=True)  # when this path was last reaped
PAUSED = OwnFile(OWN_PREFIX + "pause.", "lock", durable=True)  # a PAUSE file for one lock
JOB = OwnFile(OWN_PREFIX + "job.", "lock")  # how the job of this lock last went
USERS_JOB = OwnFile(OWN_PREFIX + "job-of.", "uid.lock")  # the same, where a sticky directory has that of another user
# Work that is under way.
HOOK = OwnFile(OWN_PREFIX + "hook.", "lock")  # flocked while its before_reap runs
NEW = OwnFile(OWN_PREFIX + "new.", "token")  # a file that is being written
CLAIM = OwnFile(OWN_PREFIX + "claim")  # a reaper is removing locks here
GONE = OwnFile(OWN_PREFIX + "gone.", "token")  # a lock that is journalled, and is being deleted
# What only an administrator deletes.
LOST = OwnFile(OWN_PREFIX + "lost.", "token")  # a lock that could not be put back
ASIDE = OwnFile(OWN_PREFIX + "aside.", "token")  # what no reaper made, but had one of these names
# Last, since every other name starts like it.
STAGE = OwnFile(OWN_PREFIX, "token")  # a claim that is being prepared

TABLE = (BEACON, FLOCK, CREATOR, REAPS, PAUSED, JOB, USERS_JOB, HOOK, NEW, CLAIM, GONE, LOST, ASIDE, STAGE)


def kind_of(name: str) -> OwnFile | None:
    return next((kind for kind in TABLE if name.startswith(kind.prefix)), None)


def counts(directory: os.stat_result, file: Snapshot, lock_uid: int | None) -> bool:
    """Whether a file has a say over that user's locks, or with None, over those of its own user.

    Anyone can create it in a sticky directory, so there it counts only for locks that its owner could remove anyway.
    """
    if not directory.st_mode & stat.S_ISVTX:
        return True
    if file.links > 1 and file.kind is not FileKind.DIRECTORY:  # anyone can make a link to a file of root's
        return False
    return lock_uid is None or file.uid in (0, directory.st_uid, lock_uid)


def find(directory: Directory, name: str, lock_uid: int | None) -> Snapshot | None:
    """The file, unread, if it is there and counts."""
    info = directory.lstat(name)
    if info is None:
        return None
    file = snapshots.describe(info)
    return file if counts(directory.info, file, lock_uid) else None


class Stored(NamedTuple):
    file: Snapshot
    fields: dict[str, Any]  # empty if it is damaged, or of a later version


def read(directory: Directory, name: str, lock_uid: int | None) -> Stored | None:
    """None if it is missing or does not count. Raises OSError if it is there, but cannot be read."""
    try:
        file = snapshots.take(directory.fd, name, directory.count_links, limit=snapshots.MAX_ENTRY_BYTES)
    except OSError as error:
        there = find(directory, name, lock_uid)
        if there is None:
            return None
        if error.errno in snapshots.VANISHED:  # it is no plain file, or is just being replaced
            return Stored(there, {})
        raise
    if not counts(directory.info, file, lock_uid):
        return None
    return Stored(file, parse(file.content))


def parse(content: bytes) -> dict[str, Any]:
    """Empty if it is damaged, or of a later version."""
    import json

    try:
        fields: dict[str, Any] = json.loads(content)
        return fields if fields["version"] == FORMAT_VERSION else {}
    except (ValueError, TypeError, KeyError, RecursionError):
        return {}
