"""A lock as it has just been read, and each fact about it. A fact is looked up when it is first asked for."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

from reaper import formats
from reaper.compat import cached_property
from reaper.gate import reading
from reaper.gate.nomination import JobIsDead, Nomination, Released, TtlIsOver
from reaper.gate.site import Site
from reaper.hosts import Sharing
from reaper.linux import machine
from reaper.linux.directory import Directory
from reaper.linux.kernel_locks import HeldKernelLock
from reaper.linux.open_files import OpenFiles
from reaper.linux.snapshots import Pin
from reaper.model import (
    NOBODY,
    NOTHING,
    Contents,
    Evidence,
    FileKind,
    KernelLock,
    Owner,
    OwnerState,
    Reason,
    Rule,
    Unrecognised,
)
from reaper.owners import OpenLock, git
from reaper.owners.openers import NO_USERS, Users, users_of
from reaper.state import records

if TYPE_CHECKING:
    from reaper.owners.liveness import Owners

_NEVER_SEEN = JobIsDead()
_NEVER_WATCHED = TtlIsOver()


class Batch:
    """Locks of one directory. All are read before any process is looked at: an earlier look could miss an owner."""

    def __init__(self, site: Site, directory: Directory, nominations: Sequence[Nomination]) -> None:
        self.site = site
        self.directory = directory
        self.open_files = OpenFiles(directory)
        self.cases: list[Case] = []
        self.unreadable: dict[str, OSError] = {}
        directory.refresh()
        try:
            for nomination in nominations:
                try:
                    self.cases.append(Case(self, nomination, *self._read(nomination)))
                except OSError as error:
                    self.unreadable[nomination.name] = error
        except BaseException:
            self.close()
            raise

    def _read(self, nomination: Nomination) -> reading.Lock:
        grounds, *others = nomination.grounds
        if isinstance(grounds, Released) and not others:
            return reading.read_bytes(self.directory, nomination.name)
        return reading.read(self.directory, nomination.name, nomination.rule)

    def close(self) -> None:
        while self.cases:
            self.cases.pop().pin.close()

    def look_up_the_owners(self) -> None:
        """In one go, which is quicker than between two removals. An error comes again when its lock is judged."""
        for case in self.cases:
            with suppress(OSError):
                _ = case.owner

    @cached_property
    def owners(self) -> Owners:
        from reaper.owners.liveness import Owners  # slow to load, and a job that releases its own lock never asks

        meanings = (each for case in self.cases for each in (case.contents, case.contents.or_else))
        pids = [each.pid for each in meanings if isinstance(each, Contents) and each.pid]
        # Until a wrapper exits it hides the job's orphans, so it too is looked at before the search for them.
        pids += [case.contents.wrapper.pid for case in self.cases if case.contents.wrapper]
        return Owners(self.directory, pids, self.site.skew)

    @cached_property
    def is_gits(self) -> bool:
        return git.repository_of(self.directory.real) is not None

    @cached_property
    def pid_max(self) -> int:
        return machine.pid_max()


class Case:
    users: Users | None = None  # until someone has asked who has it open
    other_meaning: Case | None = None  # set if that is what keeps the lock

    def __init__(self, batch: Batch, nomination: Nomination, pin: Pin, parsed: Contents | Unrecognised) -> None:
        self.batch = batch
        self.site = batch.site
        self.directory = batch.directory
        self.nomination = nomination
        self.name = nomination.name
        self.rule = nomination.rule
        self.pin = pin
        self.snapshot = pin.snapshot
        self._may_be_gits = False
        if isinstance(parsed, Unrecognised) and parsed.reason is not Reason.PROTECTED and self.name.endswith(".lock"):
            self._may_be_gits = self.snapshot.kind is FileKind.FILE and batch.is_gits
            if self._may_be_gits:
                parsed = Unrecognised(parsed.reason, "it is inside a git directory, so it is probably git's", "git")
        self.parsed = parsed
        self.contents = parsed if isinstance(parsed, Contents) else NOTHING
        self.seen = _NEVER_SEEN
        self.watched = _NEVER_WATCHED
        for grounds in nomination.grounds:
            if isinstance(grounds, JobIsDead):
                self.seen = grounds
            elif isinstance(grounds, TtlIsOver):
                self.watched = grounds
        self.life = reading.last_sign_of_life(parsed, self.snapshot)
        self.age = None if self.site.now is None or self.life is None else self.site.now - self.life
        self.quiet = max(self.age or 0.0, self.watched.unchanged_for)
        self.ttl = self.rule.ttl_for(self.contents)

    @cached_property
    def sharing(self) -> Sharing:
        return self.site.sharing(self.rule, self.snapshot.uid)

    @cached_property
    def owner(self) -> Owner:
        contents = self.parsed if isinstance(self.parsed, Contents) else self.parsed.owner
        if contents is None or contents is NOTHING:
            return NOBODY
        seen = self.seen
        lock = OpenLock(self.name, contents, self.pin, self.rule, self.sharing, seen.job, seen.start_ticks, seen.family)
        return self.batch.owners.of(lock)

    @cached_property
    def exit_status(self) -> int | None:
        """Of its job, as from wait(2), if that has ended and the daemon saw how."""
        if self.owner.state is not OwnerState.GONE and not self.owner.has_ended:
            return None
        if self.contents.job_state or self.seen.family is None:
            return self.contents.exit_status
        return self.seen.family.exit_status()

    @cached_property
    def kernel_lock(self) -> KernelLock | None:
        find = self.nomination.find_kernel_lock
        listed = find(self.directory, self.snapshot) if find else None
        if listed is None and self.parsed is reading.LOCKED_BY_SMB:
            return HeldKernelLock(exclusive=True, listed_pid=0, find_opener=lambda: None)
        return listed

    @cached_property
    def is_flock_file(self) -> bool:
        if not (
            self.nomination.was_seen_flocked or records.is_flock_file(self.directory, self.name, self.snapshot.uid)
        ):
            return False
        return self.contents is NOTHING or not formats.blocks_by_existing(self.contents)

    @cached_property
    def git_at_work(self) -> str:
        is_gits = self.contents.format == "git" or self._may_be_gits
        return git.work_in(self.directory.real, self.sharing) if is_gits else ""

    @property
    def is_revived(self) -> bool:
        """Whether something has touched it since its owner was seen to exit."""
        if self.seen.life_at_exit is None or self.life is None:
            return False
        return self.owner.state is OwnerState.GONE and self.life > self.seen.life_at_exit

    @property
    def spares_a_live_owner(self) -> bool:
        """Also past its TTL."""
        return self.rule.if_alive == "keep" or self.contents.outlives_ttl

    def look_for_users(self) -> Users:
        if self.users is None:
            self.users = users_of(self.batch.open_files, self.directory, self.name, self.pin, self.quiet)
        return self.users

    def is_paused(self) -> bool:
        """Asked anew each time, since a pause may come at any moment."""
        return self.site.is_paused(self.directory, self.name, self.snapshot.uid)

    def crash_loop_ends_in(self) -> float:
        """Until then it has been reaped as often as `max_reaps` allows. A job that exited with 0 has not crashed."""
        if not self.rule.max_reaps or self.exit_status == 0:
            return 0.0
        most, window = self.rule.max_reaps
        latest = sorted(records.reaps_of(self.directory, self.name, self.snapshot.uid).times)[-most:]
        if len(latest) < most:
            return 0.0
        return window - max(self.site.clock() - latest[0], 0)

    def part(self, name: str, rule: Rule, pin: Pin) -> Case:
        """Another name that is part of this lock. It has the lock's owner and age, and meets each veto for itself."""
        part = Case(self.batch, self.nomination._replace(name=name, rule=rule, lock=None), pin, self.parsed)
        part.owner = self.owner
        part.life = self.life
        part.age = self.age
        part.quiet = self.quiet
        part.ttl = self.ttl
        return part

    def other_meanings(self) -> Iterator[Case]:
        """The same file, as it can also be read. What was seen of the owner does not hold for those."""
        for meaning in self._other_meanings():
            unseen = tuple(_NEVER_SEEN if each is self.seen else each for each in self.nomination.grounds)
            yield Case(self.batch, self.nomination._replace(grounds=unseen), self.pin, meaning)

    def _other_meanings(self) -> Iterator[Contents | Unrecognised]:
        contents = self.contents
        other = self.contents.or_else
        if isinstance(other, Contents):
            longer_ttl = max(other.ttl or 0, self.ttl or 0)
            yield other._replace(ttl=longer_ttl or None)
        elif other:
            yield other
        if contents.pid is None:
            if contents.format != "git" and self.name.endswith(".lock") and self.batch.is_gits:
                yield Contents("git")
            return
        is_only_a_number = self.rule.format == "auto" and contents.format in ("pid", "host-pid")
        if is_only_a_number and self.owner.state is OwnerState.GONE and contents.pid >= self.batch.pid_max:
            why = f"{contents.pid} is above this host's highest PID, so it may be a date or a counter"
            yield Unrecognised(Reason.UNRECOGNISED, why)

    def evidence(self) -> Evidence:
        """For messages. No verdict rests on it."""
        if self.other_meaning:
            return self.other_meaning.evidence()
        users = self.users or NO_USERS
        owner = users.owner or self.owner
        return Evidence(
            contents=self.parsed,
            owner=owner if self.exit_status is None else owner._replace(exit_status=self.exit_status),
            age=self.age,
            kernel_lock=users.kernel_lock or self.kernel_lock,
            flock_file=self.is_flock_file,
            watched=self.watched.unchanged_for,
            revived=self.is_revived,
            in_use=self.git_at_work,
            life=self.life,
            is_shared=self.site.knows_the_hosts and self.sharing.shared,
            predates_boot=self.site.knows_the_hosts and self._predates_boot(),
        )

    def _predates_boot(self) -> bool:
        if self.life is None or self.sharing.shared:
            return False
        # A chown or a restore moves the ctime, but not a time that the file holds.
        written = self.parsed.time if isinstance(self.parsed, Unrecognised) else None
        return self.sharing.before_boot(max(written, self.snapshot.modified) if written else self.life)
