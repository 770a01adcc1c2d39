"""Once a job's main process has ended by itself, tell its work, which holds the lock, from daemons, which do not.

As under flock(1), the job inherits one descriptor more than the caller gave it. A daemon has closed that descriptor,
and has also left the job's session.
"""

from __future__ import annotations

import fcntl
import os
from contextlib import suppress

from reaper.linux import machine, processes
from reaper.linux.processes import Presence
from reaper.run import process_tree

_LOWEST_MARKER_FD = 100  # scripts use the numbers up to 9, and shells the next few


class BackgroundWork:
    """Made before the job is forked, and while we are still in its session."""

    def __init__(self) -> None:
        self._session = os.getsid(0)
        self._known_worker: int | None = None  # while it runs, it spares us a search
        self._reader, self._marker = os.pipe()
        with suppress(OSError):  # a low limit of descriptors
            low = self._marker
            self._marker = fcntl.fcntl(low, fcntl.F_DUPFD, _LOWEST_MARKER_FD)
            os.close(low)
        os.set_inheritable(self._marker, True)

    def leave_the_marker_to_the_job(self) -> None:
        os.close(self._marker)

    def _is_marker_open(self) -> bool:
        while machine.readable([self._reader], 0):
            if not os.read(self._reader, 65536):
                return False
        return True

    def is_running(self) -> bool:
        if self._is_marker_open() or (self._known_worker and self._is_in_the_session(self._known_worker)):
            return True
        members = process_tree.members()
        self._known_worker = next(filter(self._is_in_the_session, members), None)
        # One that forks and exits during a search hides its child from it, so two must agree.
        return self._known_worker is not None or members != process_tree.members()

    def pids(self) -> set[int]:
        """Return the work's PIDs, as /proc numbers them. If we cannot see who has the marker, it may be any."""
        members = process_tree.members()
        seen = {pid for pid in members if self._is_in_the_session(pid) or self._has_the_marker(pid)}
        return members if self._is_marker_open() and not seen else seen

    def _is_in_the_session(self, pid: int) -> bool:
        number = process_tree.our_number(pid, b"NSpid")
        is_alive = number is not None and processes.look(number).presence is not Presence.EXITED
        return is_alive and process_tree.our_number(pid, b"NSsid") == self._session

    def _has_the_marker(self, pid: int) -> bool:
        try:
            return os.path.samestat(os.stat(f"/proc/{pid}/fd/{self._marker}"), os.fstat(self._reader))
        except OSError:
            return False
