"""What a worker waits for: the exit of each lock's owner, and each lock's next deadline."""

from __future__ import annotations

import heapq
import os
import resource
import select
import time

from reaper import compat
from reaper.compat import NamedTuple
from reaper.linux import processes
from reaper.linux.processes import Presence
from reaper.linux.wakeup import Wakeup
from reaper.watches.tracked_locks import TrackedLock

MAX_PIDFDS = 50_000
_RESERVED = 4096
_SHORTEST_POLL_GAP = 0.1
_POLL_GAP_PER_OWNER = 0.002  # so that polling takes little of a core


def descriptors_for_sweeps(watches: int) -> int:
    """In all. Descriptors are handed out lowest first, so keeping pidfds below a number leaves the rest free."""
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    reserved = max(_RESERVED, 32 * watches)
    for_pidfds = min(max(limit - reserved, limit // 2), MAX_PIDFDS)
    return limit - for_pidfds


class _AwaitedProcess(NamedTuple):
    pidfd: int
    locks: set[TrackedLock]


class Agenda:
    """What each lock waits for is in its own record. Here are only the ways from an exit or a time back to the lock."""

    def __init__(self, locks: dict[str, TrackedLock]) -> None:
        self._locks = locks
        self._poll = select.epoll()
        self._wake = Wakeup()
        self._poll.register(self._wake.fd, select.EPOLLIN)
        self._by_pid: dict[int, _AwaitedProcess] = {}
        self._by_pidfd: dict[int, _AwaitedProcess] = {}
        self._polled: set[TrackedLock] = set()  # their owners have no pidfd
        self._next_poll = 0.0
        self._deadlines: list[tuple[float, str]] = []
        self._highest_fd = 0
        self.has_overflowed = False

    def begin_sweep(self, watches: int) -> None:
        self._highest_fd = resource.getrlimit(resource.RLIMIT_NOFILE)[0] - descriptors_for_sweeps(watches)
        self.has_overflowed = False

    def close(self) -> None:
        for pidfd in self._by_pidfd:
            os.close(pidfd)
        self._poll.close()
        self._wake.close()

    @property
    def awaits_exits(self) -> bool:
        return bool(self._by_pid or self._polled)

    def wake(self) -> None:
        self._wake.ring()

    def await_exit(self, lock: TrackedLock, pid: int | None) -> bool:
        """Return whether we will hear of that exit before its PID can be another's."""
        if pid is None or lock.awaited_pid != pid:
            self._stop_awaiting(lock)
            if pid is not None:
                self._start_awaiting(lock, pid)
        return lock.awaited_pid is not None

    def _start_awaiting(self, lock: TrackedLock, pid: int) -> None:
        if pid not in self._by_pid:
            try:
                pidfd = self._open_pidfd(pid)
            except ProcessLookupError:
                self.recheck_in(lock, 0.01)
                return
            if pidfd is None:
                lock.polled_process = pid, processes.start_ticks(pid)
                self._polled.add(lock)
                return
            self._poll.register(pidfd, select.EPOLLIN)
            self._by_pid[pid] = _AwaitedProcess(pidfd, set())
            self._by_pidfd[pidfd] = self._by_pid[pid]
        lock.awaited_pid = pid
        self._by_pid[pid].locks.add(lock)

    def _open_pidfd(self, pid: int) -> int | None:
        try:
            pidfd = compat.pidfd_open(pid)
        except ProcessLookupError:
            raise
        except OSError:
            return None
        if pidfd <= self._highest_fd:
            return pidfd
        os.close(pidfd)
        self.has_overflowed = True
        return None

    def _stop_awaiting(self, lock: TrackedLock) -> None:
        self._polled.discard(lock)
        lock.polled_process = None
        pid = lock.awaited_pid
        if pid is None:
            return
        lock.awaited_pid = None
        process = self._by_pid[pid]
        process.locks.discard(lock)
        if not process.locks:
            del self._by_pid[pid]
            del self._by_pidfd[process.pidfd]
            self._poll.unregister(process.pidfd)  # a hook that is being started may hold a copy
            os.close(process.pidfd)

    def recheck_in(self, lock: TrackedLock, seconds: float) -> None:
        when = time.monotonic() + seconds
        if lock.due is None or when < lock.due:
            lock.due = when
            heapq.heappush(self._deadlines, (when, lock.path))

    def forget(self, lock: TrackedLock) -> None:
        self._stop_awaiting(lock)
        lock.due = None

    def next_deadline(self, latest: float) -> float:
        while self._deadlines:
            when, path = self._deadlines[0]
            if path in self._locks and self._locks[path].due == when:
                return min(when, latest)
            heapq.heappop(self._deadlines)
        return latest

    def take_due(self) -> list[str]:
        now = time.monotonic()
        paths = []
        while self.next_deadline(now) < now:
            _, path = heapq.heappop(self._deadlines)
            self._locks[path].due = None
            paths.append(path)
        return paths

    def take_exits(self, timeout: float) -> list[str]:
        """Sleep until an owner exits or somebody calls wake(). Return the locks of those that exited."""
        locks = self._poll_for_exits()
        if locks:
            timeout = 0
        elif self._polled:
            timeout = min(timeout, self._next_poll - time.monotonic())
        for fd, _ in self._poll.poll(max(timeout, 0)):
            if fd == self._wake.fd:
                self._wake.clear()
            else:
                locks += self._by_pidfd[fd].locks
        for lock in locks:
            self._stop_awaiting(lock)
            lock.unchanged = None
        return [lock.path for lock in locks]

    def _poll_for_exits(self) -> list[TrackedLock]:
        if not self._polled or time.monotonic() < self._next_poll:
            return []
        owners = {lock.polled_process for lock in self._polled if lock.polled_process}
        exited = {owner for owner in owners if processes.presence_of(*owner) is Presence.EXITED}
        self._next_poll = time.monotonic() + max(_SHORTEST_POLL_GAP, len(owners) * _POLL_GAP_PER_OWNER)
        return [lock for lock in self._polled if lock.polled_process in exited]
