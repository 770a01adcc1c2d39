"""How a lock is removed. Only the gate calls this, once it has judged the lock under the claim.

POSIX has no "unlink if it is still this file", so a reaper that checks and then unlinks can hit the next job's lock.
Instead:

1. Claim its directory, which keeps other reapers out (claim.py).
2. Pin the lock, read it and judge it. That is the gate's part.
3. Move it into the claim's slot, under a name that says what was judged.
4. Verify what arrived, then journal and delete it, or put it back (slot.py).
5. Give up the claim.

Any reaper may revoke a claim by removing its empty slot, after which step 3 fails. So a frozen reaper can do no harm,
and safety depends on no clock.
"""

from __future__ import annotations

import os
from collections.abc import Sequence

from reaper.linux.directory import Directory
from reaper.linux.open_files import OpenFiles, is_open_elsewhere
from reaper.linux.snapshots import Pin
from reaper.model import Reason
from reaper.removal.slot import Slot, SlotEntry, digest


def move(slot: Slot, name: str, pin: Pin, reason: Reason, companions: Sequence[str], unless_opened: bool) -> bool:
    """Steps 3 and 4. False if it was put back, since it was not the lock that was judged, or has just been opened."""
    directory = slot.directory
    judged = digest(name, pin.snapshot)
    if directory.network:
        pin.close()  # NFS cannot delete a file that is open here
    along = slot.receive_companions(companions, judged)
    entry = slot.receive(name, reason, judged)
    # A job that opened it just before the move would go on to flock a file that no longer has a name.
    if unless_opened and _has_writer(directory, entry, pin):
        slot.undo(entry, along)
        return False
    return slot.settle(entry, along, pin.snapshot)


def _has_writer(directory: Directory, entry: SlotEntry, pin: Pin) -> bool:
    if directory.network or is_open_elsewhere(directory, pin.fd, pin.snapshot, for_writing=True) is False:
        return False
    name = entry.name if entry.boxed else entry.label
    return any(opener.pid and opener.writes for opener in OpenFiles(directory).openers(name, pin))


def delete_unclaimed(directory: Directory, name: str) -> None:
    """Only for an owner that releases its lock, and cannot get the claim."""
    os.unlink(name, dir_fd=directory.fd)
