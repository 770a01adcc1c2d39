"""A process that has a lock open counts as its owner. One that only reads it does so for a short while."""

from __future__ import annotations

from reaper.compat import NamedTuple
from reaper.linux import kernel_locks, processes
from reaper.linux.directory import Directory
from reaper.linux.open_files import Opener, OpenFiles
from reaper.linux.snapshots import Pin
from reaper.model import KernelLock, Owner, OwnerState, Reason

READER_GRACE = 10.0  # flock(1) opens its file for reading, so a new reader may be about to take the lock


class Users(NamedTuple):
    owner: Owner | None = None
    kernel_lock: KernelLock | None = None


NO_USERS = Users()


def users_of(open_files: OpenFiles, directory: Directory, name: str, pin: Pin, quiet: float) -> Users:
    """`quiet` is the time since the lock's last sign of life."""
    openers = open_files.openers(name, pin)
    if not openers:
        return NO_USERS
    if kernel_lock := kernel_locks.held_by(sorted({each.pid for each in openers}), directory, pin.snapshot):
        return Users(kernel_lock=kernel_lock)
    pids = sorted({each.pid for each in openers if _counts(each, quiet)})
    if not pids:
        return NO_USERS
    visible = tuple(pid for pid in pids if pid)
    if not visible:
        return Users(Owner(OwnerState.ALIVE, Reason.IN_USE, "a process that the reaper cannot see has the lock open"))
    detail = f"process {processes.describe(visible)} has the lock open"
    return Users(Owner(OwnerState.ALIVE, Reason.IN_USE, detail, live_pid=visible[0], survivors=visible))


def _counts(opener: Opener, quiet: float) -> bool:
    if opener.writes or quiet < READER_GRACE:
        return True
    return (processes.age_of(opener.pid) or 0) < READER_GRACE
