"""Between two jobs, a flock file looks like a stale or a stuck lock. So whoever sees it held tells the rest."""

from __future__ import annotations

import os

from reaper import formats
from reaper.judge import Batch
from reaper.judge.records import wants_creator
from reaper.linux import kernel_locks, processes, snapshots
from reaper.linux.directory import Directory
from reaper.linux.kernel_locks import Held
from reaper.model import Judgement
from reaper.removal import CLAIM
from reaper.report import journal, wording
from reaper.report.journal import Event
from reaper.sweep import records


def remember(batch: Batch, judgement: Judgement, may_write: bool) -> None:
    directory, name, rule, contents = batch.directory, judgement.name, judgement.rule, judgement.contents
    if contents.format == "flock" or (contents.format and formats.blocks_by_existing(contents)):
        return
    if not (contents.format or rule.ttl or rule.warn_after):  # it could be taken neither for stale nor for stuck
        return
    path, fd = directory.prefix + name, batch.locks[name][0].fd
    history = batch.histories[path] if batch.histories else None
    try:
        if judgement.evidence.flock_file or not (may_write or history) or not _is_a_jobs(directory, judgement, fd):
            return
        if history:
            history.flock_file = True  # until the record is written
        if may_write:
            if fd >= 0 and contents.format and (contents.by_creator or wants_creator(contents, rule)):
                records.write_creator(directory, name, fd, None)
            records.write_flock(directory, name)
            if history:
                history.flock_file = False
        if may_write and contents.format:
            journal.log(
                Event.PROBLEM,
                f"{path}: {wording.now_a_flock_file(rule)}",
                {"LOCK": path, "WATCH": batch.visit.root.path},
            )
    except OSError as error:
        if error.errno not in snapshots.VANISHED:
            batch.visit.problems.append(f"cannot record that jobs flock {name}: {wording.cause(error, directory)}")


def _is_a_jobs(directory: Directory, judgement: Judgement, fd: int) -> bool:
    """A reader, a user who may only read, or another reaper's test must not keep a lock for good."""
    snapshot, seen = judgement.snapshot, judgement.evidence.kernel_lock
    held = seen if isinstance(seen, Held) else kernel_locks.Table().find(directory, snapshot)
    if held is None:  # the removal found it, so it may be held on another host
        return kernel_locks.is_held_exclusively(fd)
    if not held.exclusive:
        return False
    if opener := held.opener:
        users = processes.status_numbers(opener.pid, b"Uid")
        return not opener.is_a_reaper and (opener.writes or not users or bool({0, snapshot.uid} & set(users)))
    # The table may have shown a test that is over by now, or an earlier file with this inode number.
    # The order matters: a reaper tests under its claim, and has removed the lock by the time it gives that up.
    still_held = kernel_locks.Table().find(directory, snapshot) is not None and not directory.lstat(CLAIM)
    return still_held and os.lstat(judgement.name, dir_fd=directory.fd).st_ino == snapshot.inode
