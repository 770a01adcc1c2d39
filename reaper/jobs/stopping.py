"""End a job with all its children."""

import os
import signal
from contextlib import suppress

from reaper.linux import processes


class Family:
    """A job's process group, and the descendants that left it, as those under timeout(1) or setsid(1) do."""

    def __init__(self, group: int) -> None:
        self._group = group
        members = {pid for pid in processes.all_pids() if processes.group_of(pid) == group}
        family = processes.descendants(members)
        self._strays: list[int] = []
        for pid in family - members:
            with suppress(OSError):
                self._strays.append(os.pidfd_open(pid))

    def lives(self) -> bool:
        return processes.group_member(self._group) is not None or not all(map(processes.has_exited, self._strays))

    def send(self, number: int) -> None:
        for each in (number, signal.SIGCONT):  # a stopped process would not act on it
            with suppress(OSError):
                os.killpg(self._group, each)
            for pidfd in self._strays:
                with suppress(OSError):
                    signal.pidfd_send_signal(pidfd, each)
