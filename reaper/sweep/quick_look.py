"""A quick look at plain pid files, and at the locks whose owners the daemon awaits.

It can say "its owner lives", which keeps a lock, and "its owner seems dead", which only spares the gate a first look
without the claim. So it may remember what it has learned of a process for a whole sweep.
"""

from __future__ import annotations

import os
import stat
from collections import defaultdict
from collections.abc import Sequence
from math import inf

from reaper import formats
from reaper.compat import NamedTuple
from reaper.formats.fields import MAX_PID
from reaper.hosts import CLOCK_SLACK
from reaper.linux import boot, processes, snapshots
from reaper.linux.directory import Directory
from reaper.model import Rule
from reaper.runs import past_runs
from reaper.state import job_notes_writer
from reaper.state.job_notes_writer import JobNotesWriter
from reaper.state.own_files import FLOCK
from reaper.status import time_limits
from reaper.watches.tracked_locks import TrackedLock
from reaper.watches.visit import Visit

_LONGEST = 16  # bytes of a plain pid file
_A_STREAK = 100

Locks = Sequence[tuple[str, Rule]]


class _NamedProcess(NamedTuple):
    began: float
    pid: int = 0
    note: str = ""  # for the other commands


_DEAD = _NamedProcess(-inf)
_DOUBTFUL = _NamedProcess(inf)


class QuickLook:
    def __init__(self, visit: Visit, counts_live_locks: bool) -> None:
        """Unless it counts the live locks, it leaves them for the gate, which can describe each."""
        self._visit = visit
        self._counts_live_locks = counts_live_locks
        self._processes: dict[bytes, _NamedProcess] = {}  # by the content that names them
        self._noted: dict[str, set[int]] = defaultdict(set)  # by directory: the owners that have a note
        self._all_were_stale = False
        self.live_locks = 0
        self.oldest = 0.0

    def note_reaps(self, reaped: int, locks: int) -> None:
        self._all_were_stale = reaped == locks and locks >= _A_STREAK

    def triage(self, directory: Directory, locks: Locks, notes: JobNotesWriter | None) -> tuple[Locks, Locks]:
        """Return the locks whose owner seems dead, and those of which it cannot say. It counts the rest."""
        now = self._visit.now
        if now is None or directory.network or directory.mounted or not self._visit.hosts.is_alone:
            return [], locks
        if self._all_were_stale:  # as after a crash, when reading these too would only double the work
            return locks, []
        dead = []
        doubtful = []
        noted = self._noted[directory.real]
        hung_if_begun_by = now - past_runs.HUNG_AFTER
        last_rule = None
        quiet_up_to = 0.0
        for lock in locks:
            name, rule = lock
            if rule is not last_rule:
                last_rule = rule
                quiet_up_to = time_limits.quiet_for_a_live_owner(rule)
            info, owner = self._read(directory, name) if rule.format in ("auto", "pid") else (None, _DOUBTFUL)
            if owner is _DEAD:
                dead.append(lock)
                continue
            # A process that began after the lock's last change may only have got its owner's PID.
            if not info or owner.began > info.st_ctime + CLOCK_SLACK or self._may_be_flocked(directory, name, info):
                doubtful.append(lock)
                continue
            age = now - max(info.st_ctime, info.st_mtime)
            may_be_hung = owner.began <= hung_if_begun_by and directory.prefix + name in self._visit.past_runs
            if may_be_hung or not rule.min_age <= max(age, 0) < quiet_up_to:
                doubtful.append(lock)
                continue
            self.live_locks += 1
            self.oldest = max(self.oldest, age)
            if notes and owner.pid not in noted:
                noted.add(owner.pid)
                notes.note_owner(owner.pid, owner.began - CLOCK_SLACK, now, owner.note)
        return dead, doubtful

    def count_if_unchanged(self, directory: Directory, name: str, rule: Rule, lock: TrackedLock) -> bool:
        """Return whether the daemon awaits its owner's exit, and has nothing new to tell of it."""
        unchanged = lock.unchanged
        now = self._visit.now
        if not self._counts_live_locks or unchanged is None or lock.job is None or now is None:
            return False
        if unchanged.rule is not rule or unchanged.inode in self._visit.kernel_locks.inodes:
            return False
        info = os.lstat(name, dir_fd=directory.fd)
        if (info.st_ino, info.st_ctime_ns) != (unchanged.inode, unchanged.ctime_ns):
            return False
        age = now - unchanged.last_sign_of_life
        held_for = max(age, self._visit.began - lock.owner_since)
        if held_for >= unchanged.up_to_age:
            return False
        if held_for >= time_limits.STOPPED_WARNING and processes.start_ticks_if_at_work(lock.job.pid) is None:
            return False
        self.live_locks += 1
        self.oldest = max(self.oldest, age)
        return True

    def _read(self, directory: Directory, name: str) -> tuple[os.stat_result | None, _NamedProcess]:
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
        if content not in self._processes:
            self._processes[content] = self._look_up(content.strip())
        return info, self._processes[content]

    def _look_up(self, digits: bytes) -> _NamedProcess:
        if not (digits.isdigit() and 1 < int(digits) <= MAX_PID):
            return _DOUBTFUL
        pid = int(digits)
        try:
            if processes.group_of(pid) is None:
                return _DEAD
            ticks = processes.start_ticks_if_at_work(pid) if self._counts_live_locks else None
            job = None if ticks is None else processes.job_of(pid, ticks)
            if job is None:
                return _DOUBTFUL
            return _NamedProcess(boot.start_time(job.start_ticks), pid, job_notes_writer.seen_alive(job))
        except OSError:
            return _DOUBTFUL

    def _may_be_flocked(self, directory: Directory, name: str, info: os.stat_result) -> bool:
        if directory.may_have_own_files and FLOCK.name_for(name) in directory.listing:
            return True
        return info.st_ino in self._visit.kernel_locks.inodes
