"""Suggest a config rule for the lock of each cron job, for `reaper cron --suggest`."""

from __future__ import annotations

import os
import stat
from collections.abc import Callable, Iterable
from math import inf

from reaper.cron import schedules
from reaper.cron.files import User
from reaper.cron.guard_kinds import GuardKind, JobGuard
from reaper.cron.guards import JobInspection
from reaper.cron.tables import CronJob
from reaper.scan import suggested_rules
from reaper.scan.config_text import Setting, SuggestedRule
from reaper.status.freeing_rules import BY_ITS_CREATOR
from reaper.text import duration, pattern_for

_MARKER = Setting("format", "marker", "its existence is the lock")


def of(
    jobs: Iterable[tuple[CronJob, JobInspection]], is_watched: Callable[[str], bool]
) -> tuple[list[SuggestedRule], list[str]]:
    """Return a rule for each lock, and why each other job or lock is left out."""
    rules: dict[str, SuggestedRule] = {}
    intervals: dict[str, float] = {}
    left_out = []
    for entry, inspection in jobs:
        where = f"{entry.file}:{entry.line}" if entry.line else entry.file
        if not inspection.locks:
            why = "it has no lock" if inspection.kind is GuardKind.NONE else "its lock is not known"
            left_out.append(f"{where}: {why}")
        for lock, guard in inspection.locks.items():
            why = "it is watched already" if is_watched(lock) else _why_unsafe(lock, guard, inspection.user)
            if why:
                left_out.append(f"{lock}: {why}")
                continue
            every = schedules.expect_every(entry.schedule) or inf
            if lock in rules and every >= intervals[lock]:  # of jobs that share a lock, the most frequent counts
                continue
            directory, name = os.path.split(lock)
            what = where if os.path.isdir(directory) else f"{where}; the directory is reported until it exists"
            rules[lock] = SuggestedRule(
                directory, pattern_for(name), what, _settings(guard, every, inspection.is_conditional)
            )
            intervals[lock] = every
    return list(rules.values()), left_out


def _why_unsafe(lock: str, guard: JobGuard, user: User) -> str:
    """Return why the lock may not be the user's own, or "". A user's crontab must not have root remove any file."""
    if guard.kind is GuardKind.FLOCK or user.uid in (0, None):
        return ""
    directory = os.path.dirname(lock)
    while not os.path.exists(directory):  # its job may make it
        directory = os.path.dirname(directory)
    if not user.may(os.W_OK, directory):
        return f"{user.name} may not write to its directory"
    if os.stat(directory).st_mode & stat.S_ISVTX and os.path.lexists(lock) and os.lstat(lock).st_uid != user.uid:
        return f"it is another user's than {user.name}'s"
    return ""


def _settings(guard: JobGuard, every: float, is_conditional: bool) -> tuple[Setting, ...]:
    settings: tuple[Setting, ...] = (suggested_rules.FLOCK if guard.kind is GuardKind.FLOCK else suggested_rules.KEEP,)
    if guard.kind is GuardKind.LOCK_FILE and not guard.names_its_owner:
        settings = suggested_rules.offered(BY_ITS_CREATOR, [*settings, _MARKER])
    if every == inf or guard.kind is GuardKind.REAPER or not guard.is_released:  # `reaper run` has a flag for it
        return settings
    comment = "unless a systemd timer does its work" if is_conditional else "the schedule's longest gap, and some room"
    return (*settings, Setting("expect_every", duration(every), comment, is_offered=is_conditional))
