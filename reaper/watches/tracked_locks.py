"""All that the daemon knows of a lock over time, in one record. Times are monotonic."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from math import inf
from typing import TYPE_CHECKING

from reaper.compat import NamedTuple
from reaper.gate import reading
from reaper.gate.nomination import Grounds, JobIsDead, PredatesBoot, TtlIsOver
from reaper.model import Contents, Judgement, OwnerProcess, OwnerState, Reason, Rule, Snapshot

if TYPE_CHECKING:
    from reaper.gate.site import Site
    from reaper.linux.directory import Directory
    from reaper.owners.family import Family

    ReadLock = Callable[[Directory, str, Rule, Site], reading.Lock]

OUTAGE = 2.0  # a stall or a clock step longer than this may have kept owners from showing life


class Unchanged(NamedTuple):
    """While a lock with a live owner is still like this, a sweep need not open it again."""

    rule: Rule
    inode: int
    ctime_ns: int
    last_sign_of_life: float
    up_to_age: float  # then a ttl or a warning draws near


class TrackedLock:
    __slots__ = (
        "awaited_pid", "due", "family", "fingerprint", "inode", "is_flock_file", "is_in_this_sweep", "job",
        "life_at_exit", "named_pid", "outlives_its_owner", "owner_since", "owner_ticks", "path", "polled_process",
        "rechecked_since", "unchanged", "unchanged_since", "was_seen_alive",
    )  # fmt: skip

    def __init__(self, path: str, is_flock_file: bool = False) -> None:
        self.path = path
        self.is_in_this_sweep = True
        self.is_flock_file = is_flock_file  # only where no record of that could be written
        # The file
        self.inode: int | None = None
        self.fingerprint: int | None = None
        self.unchanged_since = 0.0
        self.unchanged: Unchanged | None = None
        # Its owner
        self.named_pid: int | None = None
        self.owner_since = 0.0
        self.owner_ticks: int | None = None  # if it was seen alive since the lock last changed
        self.job: OwnerProcess | None = None
        self.family: Family | None = None
        self.was_seen_alive = False
        self.life_at_exit: float | None = None
        self.outlives_its_owner = False  # it was kept although the process that it names has gone
        # When to look again
        self.awaited_pid: int | None = None  # the daemon has a pidfd for it
        self.polled_process: tuple[int, int | None] | None = None  # or else its PID and start ticks
        self.due: float | None = None
        self.rechecked_since: float | None = None  # for a change that no event will tell of

    def note_file(self, snapshot: Snapshot, pid: int | None) -> bool:
        """Return whether it is new or has changed."""
        self.unchanged = None
        fingerprint = hash((snapshot, pid))
        if fingerprint == self.fingerprint:
            return False
        self.fingerprint = fingerprint
        self.unchanged_since = time.monotonic()
        self.owner_ticks = None
        self.rechecked_since = None
        if snapshot.inode != self.inode or pid != self.named_pid:
            self._note_a_new_owner(snapshot.inode, pid)
        return True

    def _note_a_new_owner(self, inode: int, pid: int | None) -> None:
        self.inode = inode
        self.named_pid = pid
        self.owner_since = self.unchanged_since
        self.was_seen_alive = False
        self.outlives_its_owner = False
        self.life_at_exit = None
        self.job = None
        self.family = None

    def grounds(self, now: float, since_outage: float) -> tuple[Grounds, ...]:
        return (
            JobIsDead(job=self.job, start_ticks=self.owner_ticks, life_at_exit=self.life_at_exit, family=self.family),
            PredatesBoot(),
            TtlIsOver(unchanged_for=max(now - self.unchanged_since, 0.0), since_outage=since_outage),
        )

    def note_kept(self, judgement: Judgement, is_unique: Callable[[Contents], bool]) -> None:
        """`is_unique` tells whether no process in a container has the owner's PID too."""
        owner = judgement.evidence.owner
        if owner.state is OwnerState.GONE or owner.reason is Reason.IN_USE:
            if self.was_seen_alive and self.life_at_exit is None:
                self.life_at_exit = judgement.evidence.life
        elif owner.state is OwnerState.ALIVE:
            self.was_seen_alive = True
            self.life_at_exit = None
        if owner.job:
            self.job = self.job or owner.job
            if self.owner_ticks is None and owner.job.pid == judgement.contents.pid and is_unique(judgement.contents):
                self.owner_ticks = owner.job.start_ticks


class TrackedWatch:
    def __init__(
        self,
        locks: dict[str, TrackedLock] | None = None,
        new_family: Callable[[], Family] | None = None,
        read_lock: ReadLock = lambda directory, name, rule, site: reading.read(directory, name, rule),
    ) -> None:
        self.new_family = new_family  # where the daemon has the kernel's process events
        self.read_lock = read_lock  # the daemon's also brings the record of who made that lock up to date
        self.locks = {} if locks is None else locks
        self.beacon_names: Sequence[str] | None = None  # spares a recheck the listing
        self._outage_ended = -inf
        self._clock_offset: float | None = None
        self._is_in_an_outage = False

    def track(self, path: str) -> TrackedLock:
        if path not in self.locks:
            self.locks[path] = TrackedLock(path)
        return self.locks[path]

    def note_outage(self) -> None:
        self._is_in_an_outage = True

    def since_outage(self, now: float | None, began: float) -> float:
        """For a visit that began when the watch's clock said `now`."""
        # Against the monotonic clock, both a step and a suspend show as a jump.
        offset = None if now is None else now - began
        earlier = self._clock_offset
        has_jumped = offset is not None and earlier is not None and abs(offset - earlier) > OUTAGE
        if self._is_in_an_outage or has_jumped:
            self._outage_ended = time.monotonic()
        self._clock_offset = offset
        self._is_in_an_outage = offset is None
        return max(began - self._outage_ended, 0.0)
