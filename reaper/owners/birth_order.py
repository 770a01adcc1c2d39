"""Did a process begin before or after a lock's owner?

That is plain if the owner's start is known. If nobody saw the owner alive, two signs are left: when the lock was made,
and the order of the PIDs. The kernel hands those out in a circle, so in time their order comes to mean nothing.
"""

from __future__ import annotations

from reaper.compat import NamedTuple, cached_property
from reaper.hosts import CLOCK_SLACK
from reaper.linux import boot, machine, processes, snapshots
from reaper.linux.process_table import ProcessRow
from reaper.linux.snapshots import Pin

_SAME_MOMENT = 2  # ticks; within them the PIDs tell
_NEARBY = 1000  # PIDs
_SHORTLY_BEFORE = 60.0
_LONG_BEFORE = 3600.0


class PidCircle(NamedTuple):
    """How far the kernel has got with its PIDs."""

    size: int
    has_gone_round: bool
    seconds_in_order: float  # for how long the order of two PIDs is taken to tell which came first

    @classmethod
    def now(cls) -> PidCircle:
        size = machine.pid_max()
        forks = machine.forks()
        # A container that was restored from a checkpoint goes on from any number.
        has_gone_round = forks > size // 2 or machine.in_container()
        half_a_round = machine.uptime() * size / 2 / forks  # at this host's average pace
        return cls(size, has_gone_round, min(max(half_a_round, _SHORTLY_BEFORE), _LONG_BEFORE))

    def distance(self, first: int, second: int) -> int:
        """Negative if the second seems to have been handed out earlier."""
        if not self.has_gone_round:
            return second - first
        return (second - first + self.size // 2) % self.size - self.size // 2


class LockClock(NamedTuple):
    """The clock that stamps a directory's locks."""

    skew: float  # what it shows, less what ours does
    is_remote: bool
    boot: boot.Boot | None


class KnownStart:
    """Of an owner that was seen alive, or whose lock records when it began."""

    def __init__(self, pid: int, start_ticks: int, circle: PidCircle) -> None:
        self._pid = pid
        self._ticks = start_ticks
        self._circle = circle

    @cached_property
    def alive_at(self) -> float:
        """A time by which it had surely begun."""
        return boot.latest_start_time(self._ticks) + boot.RESOLUTION

    def surely_follows(self, process: ProcessRow) -> bool:
        return self._compare(process) < 0

    def surely_precedes(self, process: ProcessRow) -> bool:
        return self._compare(process) > 0

    def _compare(self, process: ProcessRow) -> int:
        """Positive if that process began later, and 0 in doubt."""
        if process.start_ticks is None:
            return 0
        if process.pids_in_containers and not processes.counts_ticks_as_we_do(process.pid):
            return 0
        if abs(process.start_ticks - self._ticks) > _SAME_MOMENT:
            return process.start_ticks - self._ticks
        return 0 if process.pids_in_containers else self._circle.distance(self._pid, process.pid)


class UnknownStart:
    """Of an owner of which there is only the lock. Without a PID, it began when the lock was made."""

    def __init__(self, pid: int | None, pin: Pin, clock: LockClock, circle: PidCircle) -> None:
        self._pid = pid
        self._pin = pin
        self._clock = clock
        self._circle = circle
        self._slack = CLOCK_SLACK if clock.is_remote else 0.0
        self.alive_at = pin.snapshot.changed - clock.skew + self._slack

    @cached_property
    def _made_at(self) -> float:
        return time_of_making(self._pin) - self._clock.skew

    @cached_property
    def _earliest_made(self) -> float:
        """The least uptime at which the lock can have been made, however the clock has been stepped."""
        return self._made_at - self._slack - boot.latest_start_time(0)

    def surely_follows(self, process: ProcessRow) -> bool:
        if process.start_ticks is None:
            return False
        began = process.start_ticks / processes.TICKS_PER_SECOND
        sure_head_start = self._earliest_made - began
        if self._pid is None:
            return sure_head_start > CLOCK_SLACK
        if not self._circle.has_gone_round:
            distance = max(self._distances(process, self._pid))
            # The lock may hold a container's PID, which is lower than that of many a daemon on the host.
            return distance < 0 or (sure_head_start > _LONG_BEFORE and distance > _NEARBY)
        if sure_head_start > self._circle.seconds_in_order:
            return True
        distances = self._distances(process, self._pid)
        head_start = self._made_at + self._slack - boot.start_time(process.start_ticks)
        if max(distances) >= 0 or head_start < -boot.RESOLUTION:
            return False
        # A long-lived owner's PID says nothing, and it may well start a child just as it makes its lock.
        return head_start > 1 + 2 * self._slack or min(distances) >= -_NEARBY

    def surely_precedes(self, process: ProcessRow) -> bool:
        ticks = process.start_ticks
        if ticks is None:
            return False
        if self._clock.boot and self._clock.boot.started_after(ticks, self._pin.snapshot.changed + CLOCK_SLACK):
            return True
        if self._pid is None or min(self._distances(process, self._pid)) <= 0:
            return False
        return not self._circle.has_gone_round or boot.start_time(ticks) > self.alive_at

    def _distances(self, process: ProcessRow, pid: int) -> list[int]:
        """The lock may have the owner's number on the host, or in a container that this process is in."""
        return [self._circle.distance(pid, each) for each in (process.pid, *process.pids_in_containers)]


def time_of_making(pin: Pin) -> float:
    """A heartbeat moves the lock's other times. NFS keeps no time of birth."""
    born = snapshots.birth_of(pin.fd)
    return pin.snapshot.changed if born is None else min(born, pin.snapshot.changed)
