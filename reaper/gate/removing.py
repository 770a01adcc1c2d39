"""The only way to the removal: take the claim, judge each lock afresh under it, and move what may go."""

from __future__ import annotations

import errno
import os
import stat
from collections.abc import Callable, Sequence
from contextlib import closing
from typing import Protocol

from reaper import formats, removal
from reaper.gate.case import Batch, Case
from reaper.gate.nomination import Nomination, Released
from reaper.gate.site import Site
from reaper.gate.verdict import Asked, Failure, Result, decide, judge, judgement_of
from reaper.linux import snapshots
from reaper.model import OWN_PREFIX, Judgement, Reason, Rule, keep
from reaper.removal import claim
from reaper.removal.claim import ClaimBusy, tidy
from reaper.removal.slot import RemovalLog, Slot, digest, set_aside
from reaper.state.own_files import FLOCK

__all__ = ["ClaimBusy", "Log", "digest", "release", "remove", "set_aside", "tidy"]

_RELEASE_TRIES = 5
_RELEASE_WAIT = 1.0


class Log(RemovalLog, Protocol):
    rules: Sequence[Rule]  # of its directory

    def expect(self, judgement: Judgement) -> None:
        """This lock is about to be moved."""


def remove(site: Site, log: Log, nominations: Sequence[Nomination], wait: float) -> list[Result]:
    """A lock has gone if its verdict is to reap it. Raises OSError if the claim cannot be had within `wait` seconds."""
    names = [nomination.name for nomination in nominations]
    with claim.held(log, names, wait) as slot, closing(Batch(site, log.directory, nominations)) as batch:
        batch.look_up_the_owners()
        unreadable = [Failure.without_traceback(name, error) for name, error in batch.unreadable.items()]
        return [*unreadable, *(_judge_and_move(case, slot, log) for case in batch.cases)]


def _judge_and_move(case: Case, slot: Slot, log: Log) -> Result:
    judgement = None
    try:
        judgement = judgement_of(case, Asked.BEFORE_THE_MOVE)
        if not judgement.verdict.reap:
            return judgement
        companions = [name for name in _companions_of(case) if _may_go_along(case, name, log.rules)]
        log.expect(judgement)
        was_unused = case.users is not None and case.users.owner is None
        if removal.move(slot, case.name, case.pin, judgement.verdict.reason, companions, unless_opened=was_unused):
            return judgement
        return judgement._replace(verdict=keep(Reason.CHANGED))
    except OSError as error:
        return Failure.without_traceback(case.name, error, judgement)


def _companions_of(case: Case) -> list[str]:
    """The names beside a lock that its program, or the reaper, made for it."""
    contents = case.contents
    snapshot = case.snapshot
    names = list(contents.companions)
    if case.is_flock_file:
        names.append(FLOCK.name_for(case.name))
    if snapshot.links > 1 and contents.format and formats.TABLE[contents.format].links_go_with_it:
        linked = case.directory.names_of(snapshot.inode)
        if len(linked) < snapshot.links:
            raise FileNotFoundError(errno.ENOENT, "one of its names has just gone")
        names += [name for name in linked if name != case.name and not name.startswith(OWN_PREFIX)]
    return names


def _may_go_along(lock: Case, name: str, rules: Sequence[Rule]) -> bool:
    """A companion passes the gate like any lock, under its own name. If it stays, the lock goes without it."""
    directory = lock.directory
    try:
        there = os.lstat(name, dir_fd=directory.fd)
    except FileNotFoundError:
        return False
    if not stat.S_ISREG(there.st_mode):
        return False
    if name.startswith(OWN_PREFIX):  # a record of ours, which says nothing once its lock has gone
        return True
    if formats.protection(directory.real, name) or name in directory.mounted:
        return False
    rule = next((each for each in rules if each.fits(name)), lock.rule._replace(match=("*",)))
    if there.st_ino == lock.snapshot.inode:
        return decide(lock.part(name, rule, lock.pin), Asked.BEFORE_THE_MOVE).reap
    if lock.contents.format == "git":  # its pending data
        with snapshots.pin(directory.fd, name, directory.count_links) as pin:
            return decide(lock.part(name, rule, pin), Asked.BEFORE_THE_MOVE).reap
    # Any other file may have an owner of its own.
    with closing(Batch(lock.site, directory, [Nomination(name, rule, is_prepared=True)])) as batch:
        return any(decide(case, Asked.BEFORE_THE_MOVE).reap for case in batch.cases)


def release(log: Log, name: str, content: bytes, still_leased: Callable[[], bool]) -> None:
    """Remove a lock that this process holds, unless it has gone or has a successor."""
    site = Site()
    nominations = [Nomination(name, Rule(match=("*",)), (Released(content),))]
    for _ in range(_RELEASE_TRIES):
        try:
            (result,) = remove(site, log, nominations, _RELEASE_WAIT)
        except OSError as error:
            result = Failure.without_traceback(name, error)
        if isinstance(result, Failure):
            # A full disk or another user's claim must not keep the lock. No reaper takes a lock within its lease.
            failure = result
            (result,) = judge(site, log.directory, nominations)
            if isinstance(result, Failure):
                raise result.error
            if result.verdict.reap:
                if not still_leased():
                    raise failure.error
                removal.delete_unclaimed(log.directory, name)
        if result.verdict.reap or result.snapshot.content != content:
            return
    raise OSError(errno.EBUSY, "it kept changing while it was being released")
