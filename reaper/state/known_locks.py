"""The paths that have been seen in use as a lock, or as a file that jobs flock. They are kept across reboots.

They are spread over 256 files of the store, with up to 64 in each. When one is full, a path that was seen only once
goes first, and then the one that was seen longest ago.
"""

from __future__ import annotations

import os
import re
import time

from reaper.background import shared_lock
from reaper.compat import NamedTuple
from reaper.state import store

_KIND = "known-locks"
_MOST_IN_A_FILE = 64
_FLOCKED = -1  # as a depth
_DAY = 86400

_one_writer = shared_lock()


class KnownLock(NamedTuple):
    was_seen_again: bool
    day: int  # on which it was last seen
    stored_depth: int

    @property
    def is_flocked(self) -> bool:
        return self.stored_depth == _FLOCKED

    @property
    def depth(self) -> int | None:
        """How many generations above its creator the process stands that holds it."""
        return None if self.is_flocked else self.stored_depth


def look_up(real_path: str, uid: int | None) -> KnownLock | None:
    """`uid` is the lock's user, in a directory where one user's file says nothing about another's."""
    key = _key(real_path, uid)
    found = [_parse(store.read(_KIND, key[:2], user).get(key)) for user in {0, os.geteuid()}]
    return min(filter(None, found), key=lambda known: known.stored_depth, default=None)


def note_lock(real_path: str, uid: int | None, depth: int) -> None:
    _note(_key(real_path, uid), depth)


def note_flock_file(real_path: str, uid: int | None) -> None:
    _note(_key(real_path, uid), _FLOCKED)


def _note(key: str, depth: int) -> None:
    with _one_writer:
        stored = {key: _parse(text) for key, text in store.read(_KIND, key[:2], os.geteuid()).items()}
        known = {key: each for key, each in stored.items() if each}
        before = known.pop(key, None)
        if before and before.is_flocked:  # some jobs delete their flock file
            depth = _FLOCKED
        now = KnownLock(before is not None, int(time.time() // _DAY), depth)
        if now == before:
            return
        kept = sorted(known, key=known.__getitem__, reverse=True)[: _MOST_IN_A_FILE - 1]
        store.write(_KIND, key[:2], {other: _spelled(known[other]) for other in kept} | {key: _spelled(now)})


def _key(real_path: str, uid: int | None) -> str:
    return store.digest(f"{uid} {real_path}")


def _spelled(known: KnownLock) -> str:
    return f"{int(known.was_seen_again)} {known.day} {known.stored_depth}"


def _parse(text: object) -> KnownLock | None:
    found = re.fullmatch("([01]) ([0-9]{1,9}) (-1|[0-9]{1,4})", str(text))
    return KnownLock(found[1] == "1", int(found[2]), int(found[3])) if found else None
