"""What is left of a job whose main process has ended by itself: work, which holds the lock, and daemons, which do not.

As under flock(1), the job inherits one descriptor more than the caller gave it. A daemon has closed that descriptor,
and has also left the job's session.
"""

from __future__ import annotations

import fcntl
import os
from contextlib import suppress

from reaper.linux import machine, processes
from reaper.linux.processes import Presence
from reaper.run import tree

_OUT_OF_THE_WAY = 100  # scripts use the numbers up to 9, and shells the next few


class Remains:
    """Made before the job is forked, and while we are still in its session."""

    def __init__(self) -> None:
        self._session = os.getsid(0)
        self._worker: int | None = None  # while it runs, it spares us a search
        self._reader, self._marker = os.pipe()
        with suppress(OSError):  # a low limit of descriptors
            low, self._marker = self._marker, fcntl.fcntl(self._marker, fcntl.F_DUPFD, _OUT_OF_THE_WAY)
            os.close(low)
        os.set_inheritable(self._marker, True)

    def leave_the_marker_to_the_job(self) -> None:
        os.close(self._marker)

    def _is_marker_open(self) -> bool:
        while machine.readable([self._reader], 0):
            if not os.read(self._reader, 65536):
                return False
        return True

    def has_work(self) -> bool:
        if self._is_marker_open() or (self._worker and self._is_in_the_session(self._worker)):
            return True
        members = tree.members()
        self._worker = next(filter(self._is_in_the_session, members), None)
        # One that forks and exits during a search hides its child from it, so two must agree.
        return self._worker is not None or members != tree.members()

    def work(self) -> set[int]:
        """As /proc numbers them. If we cannot see who has the marker, it may be any."""
        members = tree.members()
        seen = {pid for pid in members if self._is_in_the_session(pid) or self._has_the_marker(pid)}
        return members if self._is_marker_open() and not seen else seen

    def _is_in_the_session(self, pid: int) -> bool:
        number = tree.our_number(pid, b"NSpid")
        is_running = number is not None and processes.look(number).presence is not Presence.EXITED
        return is_running and tree.our_number(pid, b"NSsid") == self._session

    def _has_the_marker(self, pid: int) -> bool:
        try:
            return os.path.samestat(os.stat(f"/proc/{pid}/fd/{self._marker}"), os.fstat(self._reader))
        except OSError:
            return False
