"""A quick look at plain pid files, and at the locks whose owners the daemon awaits.

It can say "its owner lives", which keeps a lock, and "its owner seems dead", which only spares the gate a first look
without the claim. So it may remember what it has learned of a process for a whole sweep.
"""

from __future__ import annotations

import os
import stat
from collections.abc import Sequence
from math import inf
from typing import NamedTuple

from reaper import formats
from reaper.formats.fields import MAX_PID
from reaper.hosts import CLOCK_SLACK
from reaper.linux import boot, processes, snapshots
from reaper.linux.directory import Directory
from reaper.model import Rule
from reaper.state import job_notes_writer
from reaper.state.job_notes_writer import Shelf
from reaper.state.own_files import FLOCK
from reaper.status import time_limits
from reaper.watches.tracked_locks import History
from reaper.watches.visit import Visit

_LONGEST = 16  # bytes of a plain pid file
_A_STREAK = 100

Locks = Sequence[tuple[str, Rule]]


class _Owner(NamedTuple):
    began: float
    pid: int = 0
    sighting: str = ""


_DEAD, _DOUBTFUL = _Owner(-inf), _Owner(inf)


class Glance:
    def __init__(self, visit: Visit) -> None:
        self._visit = visit
        self.counts_live_locks = False  # or they are left for the gate, which can describe each
        self._owners: dict[bytes, _Owner] = {}  # by the content that names them
        self._noted: dict[str, set[int]] = {}  # the owners that each directory's shelf has been told of
        self.live_locks = 0
        self.oldest = 0.0
        self._all_were_stale = False

    def note_reaps(self, reaped: int, locks: int) -> None:
        self._all_were_stale = reaped == locks >= _A_STREAK

    def sort(self, directory: Directory, locks: Locks, shelf: Shelf | None) -> tuple[Locks, Locks]:
        """Returns those whose owner seems dead, and those of which it cannot say. It counts the rest."""
        now = self._visit.now
        if now is None or directory.network or directory.mounted or not self._visit.hosts.is_alone:
            return [], locks
        if self._all_were_stale:  # as after a crash, when reading these too would only double the work
            return locks, []
        dead, doubtful, noted = [], [], self._noted.setdefault(directory.real, set())
        last_rule, youngest, oldest = None, 0.0, 0.0
        for lock in locks:
            name, rule = lock
            if rule is not last_rule:
                last_rule, youngest, oldest = rule, rule.min_age, _left_alone_for(rule)
            info, owner = self._look(directory, name) if rule.format in ("auto", "pid") else (None, _DOUBTFUL)
            if owner is _DEAD:
                dead.append(lock)
            # A process that began after the lock's last change may only have got its owner's PID.
            elif info and owner.began <= info.st_ctime + CLOCK_SLACK and self._is_plain(directory, name, info):
                age = now - max(info.st_ctime, info.st_mtime)
                if youngest <= max(age, 0) < oldest:
                    self.live_locks += 1
                    self.oldest = max(self.oldest, age)
                    if shelf and owner.pid not in noted:
                        noted.add(owner.pid)
                        shelf.note_owner(owner.pid, owner.began - CLOCK_SLACK, now, owner.sighting)
                else:
                    doubtful.append(lock)
            else:
                doubtful.append(lock)
        return dead, doubtful

    def is_as_awaited(self, directory: Directory, name: str, rule: Rule, history: History) -> bool:
        """If so, it is counted as live."""
        awaited, visit = history.awaited, self._visit
        if awaited is None or awaited.rule is not rule or history.job is None or visit.now is None:
            return False
        if awaited.inode in visit.kernel_locks.inodes:
            return False
        info = os.lstat(name, dir_fd=directory.fd)
        if (info.st_ino, info.st_ctime_ns) != (awaited.inode, awaited.ctime_ns):
            return False
        age = visit.now - awaited.life
        held_for = max(age, visit.began - history.owner_since)
        if held_for >= awaited.patience:
            return False
        if held_for >= time_limits.STOPPED_WARNING and processes.start_ticks_if_at_work(history.job.pid) is None:
            return False
        self.live_locks += 1
        self.oldest = max(self.oldest, age)
        return True

    def _look(self, directory: Directory, name: str) -> tuple[os.stat_result | None, _Owner]:
        if not directory.lists_as_file(name) or formats.named(directory.real, name):
            return None, _DOUBTFUL
        try:
            fd = os.open(name, snapshots.READ, dir_fd=directory.fd)
            try:
                info = os.fstat(fd)
                if info.st_nlink != 1 or info.st_size > _LONGEST or not stat.S_ISREG(info.st_mode):
                    return None, _DOUBTFUL
                content = os.read(fd, _LONGEST)
            finally:
                os.close(fd)
        except OSError:  # the gate meets it again, and says so
            return None, _DOUBTFUL
        return info, self._owners.get(content) or self._owners.setdefault(content, self._owner_of(content.strip()))

    def _owner_of(self, digits: bytes) -> _Owner:
        if not (digits.isdigit() and 1 < int(digits) <= MAX_PID):
            return _DOUBTFUL
        pid = int(digits)
        try:
            if processes.group_of(pid) is None:
                return _DEAD
            ticks = processes.start_ticks_if_at_work(pid) if self.counts_live_locks else None
            job = None if ticks is None else processes.job_of(pid, ticks)
            if job is None:
                return _DOUBTFUL
            return _Owner(boot.start_time(job.start_ticks), pid, job_notes_writer.seen_alive(job))
        except OSError:
            return _DOUBTFUL

    def _is_plain(self, directory: Directory, name: str, info: os.stat_result) -> bool:
        if directory.may_have_own_files and FLOCK.name_for(name) in directory.listing:
            return False
        return info.st_ino not in self._visit.kernel_locks.inodes


def _left_alone_for(rule: Rule) -> float:
    return min(rule.ttl or inf, rule.warn_after or time_limits.STUCK_WARNING)
