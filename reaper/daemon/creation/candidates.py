"""A process that seems to have made a lock, and the reasons to doubt that it owns it."""

from __future__ import annotations

import os
import stat
import time
from typing import NamedTuple

from reaper.linux import machine, processes, snapshots
from reaper.linux.processes import Presence, Process

PROBATION = 1.0  # a creator that is gone sooner was a helper, not the job
_FRESH = 5.0
# These make a lock for someone else, however long a loaded machine lets them linger.
_HELPERS = (
    "touch mkdir ln cp mv install mknod tee dd truncate flock lockfile dotlockfile lockfile-create rsync tar reaper"
)


class Candidate(NamedTuple):
    pid: int
    start_ticks: int | None  # None for one that is out already, but still stands in the way of later openers
    handle: str | None
    noticed: float
    wrote: bool


def nominate(pid: int, fd: int, skew: float, wrote: bool) -> Candidate:
    """`fd` is the very file that the process made."""
    ticks = processes.look(pid).start_ticks if pid > 0 and pid != os.getpid() else None
    # If we were frozen since, the PID may be another process's by now.
    age = time.time() + skew - os.fstat(fd).st_ctime
    if ticks is not None and (age > _FRESH or ticks / processes.TICKS_PER_SECOND > machine.uptime() - age + 0.5):
        ticks = None
    return Candidate(pid, ticks, snapshots.handle_of(fd), time.monotonic(), wrote)


def has_passed(candidate: Candidate, real_path: str) -> bool:
    import psutil  # a daemon that tracks no creators is spared its memory

    if candidate.start_ticks is None or processes.look(candidate.pid) != Process(
        Presence.RUNNING, candidate.start_ticks
    ):
        return False
    try:
        process = psutil.Process(candidate.pid)
        command = process.cmdline()
        # A kernel thread, such as the NFS server's, has no command. A reaper makes a lock when it puts one back.
        if not command or process.name() in _HELPERS.split() or command[1:3] == ["-m", "reaper"]:
            return False
        return candidate.wrote or _has_open_for_writing(candidate.pid, real_path)
    except (psutil.Error, OSError):
        return False


def _has_open_for_writing(pid: int, real_path: str) -> bool:
    links = [f"/proc/{pid}/fd/{fd}" for fd in os.listdir(f"/proc/{pid}/fd")]
    return any(os.readlink(link) == real_path and os.lstat(link).st_mode & stat.S_IWUSR for link in links)
