"""Between two jobs, a flock file looks like a stale or a stuck lock. So whoever sees it held tells the rest."""

from __future__ import annotations

import os
from contextlib import suppress

from reaper import formats, journal
from reaper.journal import Event
from reaper.linux import kernel_locks, machine, processes, snapshots
from reaper.linux.directory import Directory
from reaper.linux.kernel_locks import HeldKernelLock
from reaper.model import Judgement
from reaper.state import known_locks, writing
from reaper.state.own_files import CLAIM, FLOCK
from reaper.status import wording
from reaper.watches.visit import Visit


def remember(visit: Visit, directory: Directory, judgement: Judgement, may_write: bool) -> None:
    name = judgement.name
    tracked = visit.tracked.locks.get(directory.prefix + name) if visit.tracked else None
    is_worth_a_record = _is_worth_a_record(judgement)
    if not (may_write or tracked) or not (is_worth_a_record or judgement.contents.is_undeclared):
        return
    try:
        with snapshots.pin(directory.fd, name, directory.count_links) as pin:
            if pin.snapshot.inode != judgement.snapshot.inode or not _is_a_jobs(directory, judgement, pin.fd):
                return
            if may_write and judgement.contents.is_undeclared:
                _note_in_the_store(directory, judgement)
            if not is_worth_a_record:
                return
            if tracked:
                tracked.is_flock_file = True
            if may_write:
                _record(visit, directory, judgement)
            if tracked and may_write:  # from now on the record tells
                tracked.is_flock_file = False
    except snapshots.ReadRefused:  # on SMB, where nothing then tells a job's lock from a reaper's test
        return
    except OSError as error:
        if error.errno not in snapshots.VANISHED:
            visit.warnings.append(f"cannot record that jobs flock {name}: {wording.cause(error, directory)}")


def _note_in_the_store(directory: Directory, judgement: Judgement) -> None:
    """So that it is never again taken for a lock that its creator owns."""
    uid = judgement.snapshot.uid if directory.sticky else None
    with suppress(OSError):  # then no name can be learned either
        known_locks.note_flock_file(os.path.join(directory.real, judgement.name), uid)


def _is_worth_a_record(judgement: Judgement) -> bool:
    contents = judgement.contents
    rule = judgement.rule
    if judgement.evidence.flock_file or contents.format == "flock":
        return False
    if contents.format and not contents.is_undeclared:
        return not formats.blocks_by_existing(contents)
    # Without a setting, an empty file could be taken neither for stale nor for stuck.
    return bool(rule.ttl or rule.warn_after or judgement.snapshot.size)


def _record(visit: Visit, directory: Directory, judgement: Judgement) -> None:
    name = judgement.name
    contents = judgement.contents
    rule = judgement.rule
    writing.write(directory, FLOCK.name_for(name), {"lock": name, "host": machine.host_name()})
    if contents.format and not contents.is_undeclared:
        path = directory.prefix + name
        journal.log(
            Event.PROBLEM, f"{path}: {wording.now_a_flock_file(rule)}", {"LOCK": path, "WATCH": visit.root.path}
        )


def _is_a_jobs(directory: Directory, judgement: Judgement, fd: int) -> bool:
    """A reader, a user who may only read, or another reaper's test must not keep a lock for good."""
    snapshot = judgement.snapshot
    seen = judgement.evidence.kernel_lock
    held = seen if isinstance(seen, HeldKernelLock) else kernel_locks.KernelLockTable().find(directory, snapshot)
    if held is None:  # the removal found it, so it may be held on another host
        return kernel_locks.is_held_exclusively(fd)
    if not held.exclusive or held.may_be_another_files:
        return False
    if opener := held.opener:
        if opener.is_a_reaper:
            return False
        users = processes.status_numbers(opener.pid, b"Uid")
        return opener.writes or not users or 0 in users or snapshot.uid in users
    # The table may have shown a test that is over by now, or an earlier file with this inode number.
    # The order matters: a reaper tests under its claim, and has removed the lock by the time it gives that up.
    if kernel_locks.KernelLockTable().find(directory, snapshot) is None:
        return False
    if directory.lstat(CLAIM.prefix):
        return False
    return os.lstat(judgement.name, dir_fd=directory.fd).st_ino == snapshot.inode
