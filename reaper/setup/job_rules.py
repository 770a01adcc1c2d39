"""The rule for the lock of each cron job. Its script shows that the file is a lock, so the rule may say so."""

from __future__ import annotations

import os
from collections.abc import Container, Iterable
from contextlib import suppress

from reaper.background import Call
from reaper.compat import NamedTuple
from reaper.cron import schedules
from reaper.cron.guard_kinds import GuardKind, JobGuard
from reaper.cron.guards import JobInspection
from reaper.cron.tables import CronJob
from reaper.linux import mounts, symlinks
from reaper.setup.config_text import FLOCK, KEEP, LeftOut, Setting
from reaper.setup.workers import Lifetime, Lifetimes
from reaper.text import duration

NO_LOCK = "it has no lock"
UNKNOWN_LOCK = "its lock is not known"
_MARKER = Setting("format", "marker", "its existence is the lock")
_ALSO_IF_EMPTY = Setting("owner", "creator", "it is a lock even if its job dies before writing the PID")
_TIMEOUT = 10.0

Job = tuple[CronJob, JobInspection]


class Claim(NamedTuple):
    """That a job uses a lock."""

    entry: CronJob
    inspection: JobInspection
    lock: str  # as the job spells it

    @property
    def guard(self) -> JobGuard:
        return self.inspection.locks[self.lock]

    @property
    def is_roots(self) -> bool:
        return self.inspection.user.uid == 0


def place_of(entry: CronJob) -> str:
    return f"{entry.file}:{entry.line}" if entry.line else entry.file


class JobLocks:
    """Whose each lock is. A user's crontab must not decide what root does with a file of anyone else."""

    def __init__(self, jobs: Iterable[Job]) -> None:
        self.claims: dict[str, list[Claim]] = {}  # those that count, by the lock's real path
        self.left_out: list[LeftOut] = []
        self._contested: set[str] = set()  # by several users, and nothing shows whose it is
        self._network_mounts = mounts.may_hang(mounts.table().values())
        self._lifetimes = Lifetimes()
        self._directories: set[str] = set()  # every directory above an accepted lock
        by_lock: dict[str, list[Claim]] = {}
        for entry, inspection in jobs:
            if not inspection.locks:
                why = NO_LOCK if inspection.kind is GuardKind.NONE else UNKNOWN_LOCK
                self.left_out.append(LeftOut(place_of(entry), why))
            for lock in inspection.locks:
                claim = Claim(entry, inspection, lock)
                if why := self._why_refused(claim):
                    self.left_out.append(LeftOut(lock, why))
                else:
                    by_lock.setdefault(self.real_path(lock), []).append(claim)
        best_first = sorted((min(map(_rank, claims)), lock) for lock, claims in by_lock.items())
        for _, lock in best_first:
            self._accept(lock, by_lock[lock])

    def inspect_in_advance(self) -> None:
        self._lifetimes.inspect_in_advance(claim.lock for claims in self.claims.values() for claim in claims)

    def real_path(self, lock: str) -> str:
        directory, name = os.path.split(lock)
        with suppress(OSError):
            directory = symlinks.resolve(directory, self._network_mounts)[0]
        return os.path.join(directory, name)

    def is_within_a_lock(self, real_path: str) -> bool:
        return any(directory in self.claims for directory in _directories_above(real_path))

    def _is_on_a_network(self, lock: str) -> bool:
        real = self.real_path(lock)
        return any(mounts.is_within(real, point) for point in self._network_mounts)

    def _why_refused(self, claim: Claim) -> str:
        if self._is_on_a_network(claim.lock) and not Call(lambda: os.path.lexists(claim.lock)).has_ended(_TIMEOUT):
            return "its directory does not answer; is its mount hung?"
        user = claim.inspection.user
        if user.uid in (0, None):
            return ""
        directory = os.path.dirname(claim.lock)
        while not os.path.exists(directory):  # its job may make it
            directory = os.path.dirname(directory)
        owner = _owner_of(claim.lock)
        if owner == user.uid and claim.guard.kind is GuardKind.FLOCK:
            return ""
        if not user.may(os.W_OK, directory):
            return f"{user.name} may not write to its directory"
        if owner not in (None, user.uid) and _owner_of(os.path.realpath(directory)) != user.uid:
            return f"it belongs to a user other than {user.name}"
        return ""

    def _accept(self, lock: str, claims: list[Claim]) -> None:
        best = min(map(_rank, claims))
        winners = [claim for claim in claims if _rank(claim) == best]
        first = winners[0]
        # A directory that is watched is never taken for a lock, so one of two nested locks would spoil the other.
        if self.is_within_a_lock(lock) or lock in self._directories:
            self.left_out.append(LeftOut(first.lock, "it lies inside another job's lock, or has one inside it"))
            return
        users = {claim.entry.user for claim in winners}
        if len(users) > 1 and not first.is_roots:
            self._contested.add(lock)
        self.claims[lock] = winners
        self._directories.update(_directories_above(lock))
        for claim in claims:
            if claim.entry.user not in users:
                self.left_out.append(LeftOut(place_of(claim.entry), f"{claim.lock} is {first.entry.user}'s lock"))

    def settings_for(self, lock: str, known_to_end: Container[str]) -> tuple[Setting, ...]:
        """`known_to_end` has the locks whose jobs an earlier run of `reaper setup` found to be no workers."""
        claims = self.claims[lock]
        guards = [claim.guard for claim in claims]
        ways_of_locking = {guard._replace(lock=None) for guard in guards}
        if lock in self._contested and len(ways_of_locking) > 1:
            return (KEEP,)  # it declares nothing, and the daemon learns what the file is
        if any(guard.kind is GuardKind.FLOCK for guard in guards):  # removing it would let two of them in
            return (FLOCK, *self._expectation(claims, lock in known_to_end))
        if any(guard.kind is GuardKind.REAPER for guard in guards):  # `reaper run` has its own --expect-every
            return (KEEP,)
        if not all(guard.is_released for guard in guards):
            return (KEEP,)
        declaration = _ALSO_IF_EMPTY if any(guard.names_its_owner for guard in guards) else _MARKER
        return (KEEP, declaration, *self._expectation(claims, lock in known_to_end))

    def _expectation(self, claims: list[Claim], is_known_to_end: bool) -> list[Setting]:
        limits = list(filter(None, (schedules.expect_every(claim.entry.schedule) for claim in claims)))
        lifetimes = {self._lifetimes.of(*claim) for claim in claims}
        if not limits or Lifetime.WORKER in lifetimes:
            return []
        condition = ""
        if Lifetime.UNKNOWN in lifetimes and not is_known_to_end:
            condition = "unless it is a worker, which runs for good"
        elif any(claim.inspection.is_conditional for claim in claims):
            condition = "unless a systemd timer does its work"
        elif self._is_on_a_network(claims[0].lock):
            condition = "unless other hosts take turns at it"
        # Any of the jobs releases the lock, so the most frequent counts. But no user may shorten another's limit.
        limit = max(limits) if len({claim.entry.user for claim in claims}) > 1 else min(limits)
        comment = condition or "its schedule, with room for missed runs"
        return [Setting("expect_every", duration(limit), comment, is_commented_out=bool(condition))]


def _rank(claim: Claim) -> int:
    """Of several jobs that name one lock, only those with the lowest rank count."""
    if claim.is_roots:
        return 0
    if claim.inspection.user.uid == _owner_of(claim.lock):
        return 1
    if claim.inspection.user.uid == _owner_of(os.path.realpath(os.path.dirname(claim.lock))):
        return 2
    directory, name = os.path.split(claim.entry.file)
    is_written_by_its_user = name == claim.entry.user and not directory.endswith("/cron.d")
    return 4 if is_written_by_its_user else 3


def _owner_of(path: str) -> int | None:
    try:
        return os.lstat(path).st_uid
    except OSError:
        return None


def _directories_above(path: str) -> list[str]:
    parts = path.split("/")
    return ["/".join(parts[:count]) for count in range(2, len(parts))]
