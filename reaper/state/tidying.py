"""Delete those of the reaper's own files that are of no more use.

What may hold a lock, such as a claim, is the removal's to finish. A beacon goes with its host, and a job's record
by hand.
"""

from __future__ import annotations

import errno
import os
from collections.abc import Callable, Iterable
from contextlib import suppress

from reaper.linux import machine, snapshots
from reaper.linux.directory import Directory
from reaper.model import PAUSE
from reaper.state import creator_records, own_files, records, tokens, writing
from reaper.state.hook_lock import HookLock
from reaper.state.own_files import CREATOR, FLOCK, HOOK, NEW, PAUSED, REAPS, OwnFile


def tidy(directory: Directory, names: Iterable[str], now: float) -> None:
    for name in names:
        kind = PAUSED if name == PAUSE else own_files.kind_of(name)
        with suppress(OSError, UnicodeError):  # litter blocks nothing
            if kind is HOOK:
                _end_unused_hook_lock(directory, name)
            elif kind in _IS_OVER and _IS_OVER[kind](directory, name, now):
                writing.delete(directory, name)


def _lock_has_gone(directory: Directory, kind: OwnFile, name: str) -> bool:
    if kind.subject_of(name) in directory.listing:
        return False
    is_cut_short = len(os.fsencode(name)) == own_files.LONGEST_NAME
    return not (is_cut_short and name in map(kind.name_for, directory.listing))


def _end_unused_hook_lock(directory: Directory, name: str) -> None:
    """Only its holder may delete it, so take it. That fails while a command is at work."""
    if _lock_has_gone(directory, HOOK, name):
        HookLock(directory, name).end()


def _flock_file_has_gone(directory: Directory, name: str, now: float) -> bool:
    return _lock_has_gone(directory, FLOCK, name)


def _reaps_are_old(directory: Directory, name: str, now: float) -> bool:
    reaps = records.reaps_of(directory, REAPS.subject_of(name), None)
    return max(reaps.times, default=0) + reaps.window < now


def _pause_has_ended(directory: Directory, name: str, now: float) -> bool:
    ends = records.pause_ends(directory, name, None)
    return ends is not None and ends < now


def _draft_is_abandoned(directory: Directory, name: str, now: float) -> bool:
    token = NEW.subject_of(name)
    return tokens.is_token(token) and tokens.is_abandoned(token, now - os.lstat(name, dir_fd=directory.fd).st_mtime)


def _created_lock_has_gone(directory: Directory, name: str, now: float) -> bool:
    fields = creator_records.read_beside(directory, name, None)
    if fields is None:
        return False
    directory.refresh()
    try:
        fd = os.open(fields["lock"], os.O_PATH | os.O_NOFOLLOW, dir_fd=directory.fd)
    except OSError as error:
        return error.errno == errno.ENOENT
    try:
        if os.fstat(fd).st_ino != fields.get("inode"):
            return True
        # Another host may spell the same handle differently, so there only the inode number can tell.
        return fields.get("host") == machine.host_name() and snapshots.handle_of(fd) not in (fields["handle"], None)
    finally:
        os.close(fd)


_IS_OVER: dict[OwnFile | None, Callable[[Directory, str, float], bool]] = {
    FLOCK: _flock_file_has_gone,
    REAPS: _reaps_are_old,
    PAUSED: _pause_has_ended,
    NEW: _draft_is_abandoned,
    CREATOR: _created_lock_has_gone,
}
