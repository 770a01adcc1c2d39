"""When this boot and its processes began, by the wall clock, however it has been stepped since.

A step forward moves the kernel's boot time with it, and would make live owners look younger than their locks. The
clock as it stood early in the boot survives in the ctime of what was made then.
"""

from __future__ import annotations

import math
import os
import time
from functools import cache

from reaper.compat import NamedTuple
from reaper.linux import machine, mounts, processes

RESOLUTION = 0.03  # start ticks and file times are each a little coarse


class Boot(NamedTuple):
    began: float  # no job of this boot ran earlier
    mounted: float  # when the kernel's file systems appeared, which is an unknown while after its start

    def started_after(self, ticks: int, moment: float) -> bool:
        """Whether a process with these start ticks surely began after that moment."""
        uptime = ticks / processes.TICKS_PER_SECOND
        return self.began + uptime > moment and self.mounted + max(uptime - _mounted_by(), 0) > moment


def earliest(now: float) -> Boot:
    """By our clock or by one that says `now`, whichever is behind."""
    uptime = machine.uptime()
    began = time.time() - uptime
    behind = min(now - uptime - began, 0)
    mounted = _oldest_stamp()
    return Boot(min(began, _began_when_first_asked(), mounted) + behind, mounted + behind)


def start_time(ticks: int) -> float:
    """When a process with these start ticks began, if the clock has not been stepped since."""
    return time.time() - machine.uptime() + ticks / processes.TICKS_PER_SECOND


def latest_start_time(ticks: int) -> float:
    """The latest that our clock can have shown when it began, however it has been stepped since."""
    oldest_stamp = _oldest_stamp()
    if oldest_stamp == -math.inf:
        return math.inf
    latest_boot = max(time.time() - machine.uptime(), _began_when_first_asked(), oldest_stamp)
    return latest_boot + ticks / processes.TICKS_PER_SECOND


def set_back_by() -> float:
    """Return by how much the clock has been set back since boot, as far as that shows."""
    return max(latest_start_time(0) - start_time(0) - _mounted_by(), 0.0)


@cache
def _began_when_first_asked() -> float:
    return time.time() - machine.uptime()


@cache
def _oldest_stamp() -> float:
    try:
        # A container that shares the host's PIDs has mounts of its own, which may be younger than a step.
        root = "" if _has_the_root_of_init() else "/proc/1/root"
        return min(time.time(), *(os.stat(root + path).st_ctime for path in ("/sys", "/proc", "/dev/null")))
    except OSError:
        return -math.inf  # the missing one may be the oldest, so the clock proves nothing


def _has_the_root_of_init() -> bool:
    if not machine.sees_all_processes():
        return True
    ours, inits = (mounts.origin("/", mounts.table(pid).values()) for pid in ("self", 1))
    return ours == inits


@cache
def _mounted_by() -> float:
    """An uptime at which the oldest stamp had been made: init mounts before it starts anything that lasts."""
    # Kernel threads, which are older, have no process group.
    started = (processes.start_ticks(pid) for pid in processes.all_pids() if pid != 1 and processes.group_of(pid))
    return min((ticks for ticks in started if ticks is not None), default=math.inf) / processes.TICKS_PER_SECOND
