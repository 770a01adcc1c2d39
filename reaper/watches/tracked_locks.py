"""What the daemon remembers from one visit to the next, and tells the gate with its grounds. Times are monotonic."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from math import inf
from typing import TYPE_CHECKING, NamedTuple

from reaper.gate.nomination import Grounds, JobIsDead, PredatesBoot, TtlIsOver
from reaper.model import Contents, Job, Judgement, Reason, Rule, Snapshot, State

if TYPE_CHECKING:
    from reaper.owners.family import Family

OUTAGE = 2.0  # a stall or a clock step longer than this may have kept owners from showing life


class Awaited(NamedTuple):
    """A lock whose live owner the daemon has a pidfd for. A sweep need not open it again until something differs."""

    rule: Rule
    inode: int
    ctime_ns: int
    life: float  # its last sign of life
    patience: float  # at this age a ttl or a warning draws near


class History:
    """Of one lock."""

    __slots__ = (
        "awaited", "family", "flock_file", "job", "life_at_exit", "outlives_its_owner", "owner", "owner_since",
        "polled_since", "seen_alive", "since", "state", "ticks",
    )  # fmt: skip

    def __init__(self, flock_file: bool = False) -> None:
        self.state: int | None = None
        self.since = 0.0
        self.ticks: int | None = None  # of the owner that was seen alive while the lock was in this state
        self.awaited: Awaited | None = None
        self.owner: tuple[int, int | None] | None = None
        self.owner_since = 0.0
        self.job: Job | None = None
        self.family: Family | None = None
        self.polled_since: float | None = None
        self.seen_alive = False
        self.life_at_exit: float | None = None
        self.outlives_its_owner = False  # it was kept although the process that it names has gone
        self.flock_file = flock_file  # only where no record of that could be written

    def note_lock(self, snapshot: Snapshot, pid: int | None) -> bool:
        """Returns whether it is new or has changed."""
        self.awaited, state = None, hash((snapshot, pid))
        if state == self.state:
            return False
        self.state, self.since = state, time.monotonic()
        self.ticks = self.polled_since = None
        if (snapshot.inode, pid) != self.owner:
            self.owner, self.owner_since = (snapshot.inode, pid), self.since
            self.seen_alive = self.outlives_its_owner = False
            self.life_at_exit = self.job = self.family = None
        return True

    def grounds(self, now: float, since_outage: float) -> tuple[Grounds, ...]:
        return (
            JobIsDead(job=self.job, start_ticks=self.ticks, life_at_exit=self.life_at_exit, family=self.family),
            PredatesBoot(),
            TtlIsOver(unchanged_for=max(now - self.since, 0.0), since_outage=since_outage),
        )

    def note_kept(self, judgement: Judgement, is_sole: Callable[[Contents], bool]) -> None:
        """`is_sole` tells whether no other process that we can imagine has the owner's PID."""
        owner = judgement.evidence.owner
        if owner.state is State.GONE or owner.reason is Reason.IN_USE:
            if self.seen_alive and self.life_at_exit is None:
                self.life_at_exit = judgement.evidence.life
        elif owner.state is State.ALIVE:
            self.seen_alive, self.life_at_exit = True, None
        if owner.job:
            self.job = self.job or owner.job
            if self.ticks is None and owner.job.pid == judgement.contents.pid and is_sole(judgement.contents):
                self.ticks = owner.job.start_ticks


class WatchHistory:
    def __init__(self, new_family: Callable[[], Family] | None = None) -> None:
        self.new_family = new_family  # where the daemon has the kernel's process events
        self.locks: dict[str, History] = {}
        self.beacon_names: Sequence[str] | None = None  # spares a recheck the listing
        self._outage_ended = -inf
        self._offset: float | None = None
        self._in_outage = False

    def note_outage(self) -> None:
        self._in_outage = True

    def since_outage(self, now: float | None, began: float) -> float:
        """For a visit that began when the watch's clock said `now`."""
        # Against the monotonic clock, both a step and a suspend show as a jump.
        offset = None if now is None else now - began
        jumped = offset is not None and self._offset is not None and abs(offset - self._offset) > OUTAGE
        if self._in_outage or jumped:
            self._outage_ended = time.monotonic()
        self._offset, self._in_outage = offset, offset is None
        return max(began - self._outage_ended, 0.0)
