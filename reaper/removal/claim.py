"""Steps 1 and 5: one reaper at a time removes locks in a directory, and the others can take over from it.

A claim is the directory `.reaper.claim` with its holder's slot inside. It is taken by renaming a prepared directory
to that name, which fails unless the name is free or an empty directory. Nobody ever renames or force-removes a claim:
by then it might be its successor.
"""

from __future__ import annotations

import errno
import os
import time
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress

from reaper.removal import slot as slots
from reaper.removal.slot import RemovalLog, Slot
from reaper.state import own_files, tokens
from reaper.state.own_files import GONE, STAGE

CLAIM = own_files.CLAIM.prefix
_TAKEN = (errno.ENOTEMPTY, errno.EEXIST, errno.ENOTDIR, errno.EPERM)  # the last from a sticky directory
_GONE = (errno.ENOENT, errno.ESTALE)


class ClaimBusy(OSError):
    def __init__(self) -> None:
        super().__init__(errno.EBUSY, "another reaper is at work in this directory")


@contextmanager
def held(context: RemovalLog, locks: Collection[str], wait: float) -> Iterator[Slot]:
    """Hold the directory's claim, in order to remove these locks."""
    directory = context.directory
    deadline = time.monotonic() + wait
    pause = 0.0005
    recoveries = 0
    while True:
        with tokens.in_use() as token:
            slot_fd = _try_to_take(context, token)
            if slot_fd is not None:
                try:
                    yield Slot(context, slot_fd)
                finally:
                    _give_up(context, token, slot_fd)
                return
        directory.refresh()
        lock_uids = {info.st_uid for info in map(directory.lstat, locks) if info}
        if recover(context, lock_uids) and recoveries < 10:
            recoveries += 1
            continue
        if time.monotonic() >= deadline:
            raise ClaimBusy
        time.sleep(pause)
        pause = min(pause * 2, 0.05)


def _try_to_take(context: RemovalLog, token: str) -> int | None:
    directory = context.directory
    stage = STAGE.name_for(token)
    slot_fd = None
    try:
        with slots.made(directory, directory.fd, stage) as stage_fd, slots.made(directory, stage_fd, token) as fd:
            slots.share(fd, directory)
            slots.share(stage_fd, directory)
            slot_fd = os.dup(fd)
        os.rename(stage, CLAIM, src_dir_fd=directory.fd, dst_dir_fd=directory.fd)
    except BaseException as error:  # also an interrupt, which a program that calls `hold` may survive
        if slot_fd is not None:
            os.close(slot_fd)
        with suppress(OSError):
            _remove_stage(context, token)
        number = error.errno if isinstance(error, OSError) else None
        if slot_fd is not None and number in _TAKEN:
            return None
        if number in _GONE and os.fstat(directory.fd).st_nlink:  # we were so slow that our stage looked abandoned
            return None
        raise
    return slot_fd


def _remove_stage(context: RemovalLog, token: str) -> None:
    with slots.opened(context.directory.fd, STAGE.name_for(token)) as stage_fd, suppress(FileNotFoundError):
        os.rmdir(token, dir_fd=stage_fd)
    os.rmdir(STAGE.name_for(token), dir_fd=context.directory.fd)


def _give_up(context: RemovalLog, token: str, slot_fd: int) -> None:
    """What fails here is left for the next sweep, which reports it if it fails again."""
    try:
        with suppress(OSError), slots.opened(context.directory.fd, CLAIM) as claim_fd:
            try:
                os.rmdir(token, dir_fd=claim_fd)
            except OSError as error:
                if error.errno != errno.ENOTEMPTY:
                    raise
                Slot(context, slot_fd).finish()
                os.rmdir(token, dir_fd=claim_fd)
    finally:
        os.close(slot_fd)
    with suppress(OSError):
        os.rmdir(CLAIM, dir_fd=context.directory.fd)


def recover(context: RemovalLog, lock_uids: Collection[int] = ()) -> bool:
    """Clear a claim that is abandoned, or that has no say over these users' locks. False if it stands."""
    directory = context.directory
    try:
        with slots.opened(directory.fd, CLAIM) as claim_fd:
            claim = os.fstat(claim_fd)
            names = os.listdir(claim_fd)
            junk = [name for name in names if not tokens.is_token(name)]
            for token in filter(tokens.is_token, names):
                try:
                    if not _revoke(context, claim_fd, claim.st_uid, token, lock_uids):
                        return False
                except NotADirectoryError:
                    junk.append(token)
            slots.set_aside(context, claim_fd, junk, f"in {CLAIM}")
        try:
            os.rmdir(CLAIM, dir_fd=directory.fd)
        except PermissionError:
            if not names and abs(context.now() - claim.st_mtime) < 1:
                return False  # another user's reaper is about to remove it
            raise
    except NotADirectoryError:
        # Link and unlink cannot touch a directory, so they are harmless if a real claim has replaced it.
        with suppress(FileNotFoundError, IsADirectoryError), slots.aside(context, CLAIM) as aside_fd:
            with suppress(PermissionError):
                os.link(CLAIM, CLAIM, src_dir_fd=directory.fd, dst_dir_fd=aside_fd, follow_symlinks=False)
            os.unlink(CLAIM, dir_fd=directory.fd)
    except OSError as error:
        if error.errno in (errno.ENOTEMPTY, errno.EEXIST):
            return False
        if error.errno not in _GONE:
            raise OSError(error.errno, f"cannot recover {CLAIM}: {error.strerror}") from error
    return True


def _revoke(context: RemovalLog, claim_fd: int, claim_uid: int, token: str, lock_uids: Collection[int]) -> bool:
    with slots.opened(claim_fd, token) as slot_fd:
        info = os.fstat(slot_fd)
        makers = [uid for uid in (claim_uid, info.st_uid) if uid != os.geteuid()]
        counts = all(context.directory.could_remove(uid, lock_uid) for uid in makers for lock_uid in lock_uids)
        # Only a privileged reaper can overrule a claim, so any other waits for it.
        overrule = not counts and context.directory.could_remove(os.geteuid())
        if not overrule and not tokens.is_abandoned(token, context.now() - info.st_mtime):
            return False
        Slot(context, slot_fd).finish(makers)
    os.rmdir(token, dir_fd=claim_fd)  # the fence
    return True


def tidy(context: RemovalLog, names: Iterable[str]) -> None:
    """Finish and clear away what crashed reapers left under these names."""
    directory = context.directory
    for name in names:
        if name == CLAIM:
            recover(context)
            continue
        with suppress(OSError):  # litter blocks nothing
            if tokens.is_token(GONE.subject_of(name)):
                slots.delete_gone(directory, name)
            elif tokens.is_token(STAGE.subject_of(name)):
                token = STAGE.subject_of(name)
                age = context.now() - os.lstat(name, dir_fd=directory.fd).st_mtime
                if tokens.is_abandoned(token, age):
                    _remove_stage(context, token)
