"""The one place that removes a lock.

POSIX has no "unlink if it is still this file", so a reaper that checks and then unlinks can hit the next job's lock.
Instead, with the lock pinned and judged (step 1):

2. Claim its directory, which keeps other reapers out (claim.py).
3. Read it again, past all caches: it must be unchanged, not kernel-locked, and not newly opened.
4. Move it into the claim's slot, under a name that says what was judged.
5. Verify what arrived, then journal and delete it, or put it back (slot.py).
6. Give up the claim.

Any reaper may revoke a claim by removing its empty slot, after which step 4 fails. So a frozen reaper can do no harm,
and safety depends on no clock.
"""

from __future__ import annotations

import errno
import os
from collections.abc import Callable, Sequence
from typing import NamedTuple, Union

from reaper.linux import kernel_locks, snapshots
from reaper.linux.directory import Directory
from reaper.linux.open_files import OpenFiles, is_open_elsewhere
from reaper.linux.snapshots import Pin
from reaper.model import Kind, Reason
from reaper.removal import claim
from reaper.removal.claim import CLAIM, ClaimBusy, tidy
from reaper.removal.slot import Context, Entry, Slot, digest, set_aside

__all__ = ["CLAIM", "Context", "Target", "release", "remove", "set_aside", "tidy"]


class Target(NamedTuple):
    name: str
    pin: Pin
    reason: Reason
    companions: Sequence[str] = ()
    readers: frozenset[int] | None = None  # if given, any other process that has it open keeps it


# None if the lock was removed, else why not. CHANGED also covers one that went, or that another reaper finished.
Result = Union[Reason, OSError, None]


def remove(context: Context, targets: Sequence[Target], wait: float) -> list[Result]:
    """Remove locks of one directory under one claim, for which it waits up to `wait` seconds."""
    results: list[Result] = []
    try:
        with claim.held(context, {target.pin.snapshot.uid for target in targets}, wait) as slot:
            open_files = OpenFiles(context.directory)
            for target in targets:
                try:
                    results.append(_remove_one(context.directory, slot, target, open_files))
                except OSError as error:
                    results.append(Reason.CHANGED if error.errno in snapshots.VANISHED else error)
    except ClaimBusy:
        return [Reason.CLAIM_BUSY] * len(targets)
    except OSError as error:
        results += [error] * (len(targets) - len(results))
    return results


def _remove_one(directory: Directory, slot: Slot, target: Target, open_files: OpenFiles) -> Reason | None:
    if objection := _read_again(directory, target):
        return objection
    name, pin, readers = target.name, target.pin, target.readers
    judged = digest(name, pin.snapshot)
    if readers is not None and any(each.writes or each.pid not in readers for each in open_files.openers(name, pin)):
        return Reason.CHANGED
    if directory.network:
        pin.close()  # NFS cannot delete a file that is open here
    companions = slot.receive_companions(target.companions, judged)
    entry = slot.receive(name, target.reason, judged)
    # A job that opened it just before the move would go on to flock a file that no longer has a name.
    if readers is not None and _has_writer(directory, entry, pin):
        slot.undo(entry, companions)
        return Reason.CHANGED
    return None if slot.settle(entry, companions, pin.snapshot.kind) else Reason.CHANGED


def _has_writer(directory: Directory, entry: Entry, pin: Pin) -> bool:
    if directory.network or is_open_elsewhere(directory, pin.fd, pin.snapshot, for_writing=True) is False:
        return False
    name = entry.name if entry.boxed else entry.label
    return any(opener.pid and opener.writes for opener in OpenFiles(directory).openers(name, pin))


def _read_again(directory: Directory, target: Target) -> Reason | None:
    directory.refresh()
    judged = target.pin.snapshot
    with snapshots.pin(directory.fd, target.name, directory.count_links, judged.kind is Kind.FILE) as fresh:
        if fresh.snapshot != judged:
            return Reason.CHANGED
        # An owner that lets go is not bound by a kernel lock that someone else put on its file.
        if target.reason is not Reason.RELEASED and kernel_locks.is_held(directory, fresh.fd, judged):
            return Reason.HELD
    return None


def release(context: Context, name: str, content: bytes, still_leased: Callable[[], bool]) -> None:
    """Remove a lock of our own, which its unique content tells from any successor."""
    directory = context.directory
    for _ in range(5):
        directory.refresh()
        try:
            with snapshots.pin(directory.fd, name, snapshots.any_links) as pin:
                if pin.snapshot.content != content:
                    return
                (result,) = remove(context, [Target(name, pin, Reason.RELEASED)], wait=1.0)
            if result is None:
                return
            if result is not Reason.CHANGED:
                # A full disk or another user's claim must not keep the lock. No reaper takes a lock within its lease.
                directory.refresh()
                if snapshots.take(directory.fd, name, snapshots.any_links).content == content:
                    if not still_leased():
                        raise result if isinstance(result, OSError) else ClaimBusy
                    os.unlink(name, dir_fd=directory.fd)
                return
        except FileNotFoundError:
            return
    raise OSError(errno.EBUSY, "it kept changing while it was being released")
