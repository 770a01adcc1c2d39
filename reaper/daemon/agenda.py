"""What a worker waits for: the exit of each lock's owner, and each lock's next deadline."""

from __future__ import annotations

import heapq
import os
import resource
import select
import time

from reaper import compat
from reaper.linux import processes
from reaper.linux.processes import Presence
from reaper.linux.wakeup import Wakeup

MAX_PIDFDS = 50_000
_RESERVED = 4096
_POLL_EVERY, _POLL_EACH = 0.1, 0.002  # seconds; the second is for each owner, so that polling takes little of a core


def descriptors_for_sweeps(watches: int) -> int:
    """In all. Descriptors are handed out lowest first, so keeping pidfds below a number leaves the rest free."""
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return limit - min(max(limit - max(_RESERVED, 32 * watches), limit // 2), MAX_PIDFDS)


class Agenda:
    def __init__(self) -> None:
        self._poll = select.epoll()
        self._wake = Wakeup()
        self._poll.register(self._wake.fd, select.EPOLLIN)
        self._pidfds: dict[int, int] = {}  # by PID
        self._waiters: dict[int, tuple[int, set[str]]] = {}  # by pidfd: the PID and its locks
        self._owners: dict[str, int] = {}
        self._polled: dict[str, tuple[int, int | None]] = {}  # the owners that have no pidfd, with their start ticks
        self._next_poll = 0.0
        self._due: dict[str, float] = {}
        self._deadlines: list[tuple[float, str]] = []
        self._highest_fd = 0
        self.overflowed = False

    def leave_room_for(self, watches: int) -> None:
        self._highest_fd = resource.getrlimit(resource.RLIMIT_NOFILE)[0] - descriptors_for_sweeps(watches)

    def close(self) -> None:
        for pidfd in self._waiters:
            os.close(pidfd)
        self._poll.close()
        self._wake.close()

    @property
    def awaits_exits(self) -> bool:
        return bool(self._owners or self._polled)

    def wake(self) -> None:
        self._wake.ring()

    def await_exit(self, path: str, pid: int | None) -> bool:
        """Returns whether we will hear of that exit before its PID can be another's."""
        self._polled.pop(path, None)
        if self._owners.get(path) != pid:
            self._stop_awaiting(path)
            if pid is not None:
                self._start_awaiting(path, pid)
        return path in self._owners

    def _start_awaiting(self, path: str, pid: int) -> None:
        pidfd = self._pidfds.get(pid)
        if pidfd is None:
            try:
                pidfd = compat.pidfd_open(pid)
            except ProcessLookupError:
                self.recheck_in(path, 0.01)
                return
            except OSError:
                self._polled[path] = pid, processes.start_ticks(pid)
                return
            if pidfd > self._highest_fd:
                os.close(pidfd)
                self._polled[path], self.overflowed = (pid, processes.start_ticks(pid)), True
                return
            self._poll.register(pidfd, select.EPOLLIN)
            self._pidfds[pid], self._waiters[pidfd] = pidfd, (pid, set())
        self._owners[path] = pid
        self._waiters[pidfd][1].add(path)

    def _stop_awaiting(self, path: str) -> None:
        pid = self._owners.pop(path, None)
        if pid is None:
            return
        pidfd = self._pidfds[pid]
        paths = self._waiters[pidfd][1]
        paths.discard(path)
        if not paths:
            del self._pidfds[pid], self._waiters[pidfd]
            self._poll.unregister(pidfd)  # a hook that is being started may hold a copy
            os.close(pidfd)

    def recheck_in(self, path: str, after: float) -> None:
        when = time.monotonic() + after
        if when < self._due.get(path, when + 1):
            self._due[path] = when
            heapq.heappush(self._deadlines, (when, path))

    def forget(self, path: str) -> None:
        self._stop_awaiting(path)
        self._polled.pop(path, None)
        self._due.pop(path, None)

    def next_deadline(self, latest: float) -> float:
        while self._deadlines and self._due.get(self._deadlines[0][1]) != self._deadlines[0][0]:
            heapq.heappop(self._deadlines)
        return min(self._deadlines[0][0], latest) if self._deadlines else latest

    def take_due(self) -> list[str]:
        now, paths = time.monotonic(), []
        while self.next_deadline(now) < now:
            paths.append(heapq.heappop(self._deadlines)[1])
            del self._due[paths[-1]]
        return paths

    def take_exits(self, timeout: float) -> list[str]:
        """Sleep until an owner exits or somebody calls wake(). Returns the locks of those that exited."""
        paths = self._take_polled_exits()
        if self._polled or paths:
            timeout = 0 if paths else min(timeout, self._next_poll - time.monotonic())
        for fd, _ in self._poll.poll(max(timeout, 0)):
            if fd == self._wake.fd:
                self._wake.clear()
            else:
                paths += self._waiters[fd][1]
        for path in paths:
            self._stop_awaiting(path)
        return paths

    def _take_polled_exits(self) -> list[str]:
        if not self._polled or time.monotonic() < self._next_poll:
            return []
        owners = set(self._polled.values())
        exited = {owner for owner in owners if processes.presence_of(*owner) is Presence.EXITED}
        self._next_poll = time.monotonic() + max(_POLL_EVERY, len(owners) * _POLL_EACH)
        paths = [path for path, owner in self._polled.items() if owner in exited]
        for path in paths:
            del self._polled[path]
        return paths
