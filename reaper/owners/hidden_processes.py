"""Where /proc hides other users' processes (hidepid), find those that a job may have started, as through sudo.

The kernel still tells anyone the session and the process group of any PID.
"""

from __future__ import annotations

import os
from itertools import chain, islice

from reaper.linux import machine, processes
from reaper.linux.processes import Presence
from reaper.model import OwnerProcess

_ENOUGH = 10


def since(owners_pid: int, owner: OwnerProcess | None, may_be_any_pid: bool) -> list[int]:
    """Return some of the hidden processes whose PIDs may have been handed out after the owner's."""
    latest = machine.latest_pid()
    if may_be_any_pid:
        later = [range(2, machine.pid_max())]
    elif owners_pid <= latest:
        later = [range(owners_pid + 1, latest + 1)]
    elif machine.forks() > machine.pid_max() // 2:
        later = [range(owners_pid + 1, machine.pid_max()), range(2, latest + 1)]
    else:  # no process of this host has had that PID
        return []
    ours = {os.getpid(), *processes.ancestors_of(os.getpid())}
    pids = (pid for pid in chain(*later) if pid not in ours)
    return list(islice((pid for pid in pids if _may_be_of_the_job(pid, later, owner)), _ENOUGH))


def _may_be_of_the_job(pid: int, later: list[range], owner: OwnerProcess | None) -> bool:
    group = processes.group_of(pid)
    if not group or processes.start_ticks(pid) is not None:  # kernel threads have no group
        return False
    is_an_older_daemons = (
        group == processes.session_of(pid)
        and not any(group in pids for pids in later)
        and processes.look(group).presence is not Presence.EXITED
    )
    if is_an_older_daemons and not (owner and owner.group == group):
        return False
    return processes.look(pid).presence is not Presence.EXITED
