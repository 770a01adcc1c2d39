"""List and signal the processes below this one. As their subreaper it adopts each orphan, so none can leave."""

from __future__ import annotations

import os
import signal
from collections.abc import Set
from contextlib import suppress

from reaper import compat
from reaper.linux import processes

_PR_SET_CHILD_SUBREAPER = 36
_PR_GET_CHILD_SUBREAPER = 37


def adopt_orphans() -> None:
    import ctypes

    if ctypes.CDLL(None, use_errno=True).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0) != 0:
        raise OSError(ctypes.get_errno(), "cannot become the subreaper of the job")


def adopts_orphans() -> bool:
    import ctypes

    is_subreaper = ctypes.c_int()
    ctypes.CDLL(None).prctl(_PR_GET_CHILD_SUBREAPER, ctypes.byref(is_subreaper), 0, 0, 0)
    return bool(is_subreaper.value)


def members() -> set[int]:
    """Return the PIDs of our descendants as /proc numbers them, which may not be as we do."""
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return set()
    ours = {_own_pid()}
    return set(processes.descendants(ours)) - ours


def our_number(pid: int, field: bytes) -> int | None:
    """Return the `NSpid`, `NSpgid` or `NSsid` of a process, in our own PID namespace."""
    depth = len(processes.status_numbers(_own_pid(), b"NSpid"))
    return next(iter(processes.status_numbers(pid, field)[depth - 1 :]), None)


def send_signal(number: int, pids: Set[int]) -> bool:
    """Send a signal to those of `pids` that are still our descendants. Return whether any live process got it."""
    parents = {*members(), _own_pid()}
    reached = False
    for pid in pids:
        with suppress(OSError):
            fd = os.open(f"/proc/{pid}", os.O_RDONLY | os.O_DIRECTORY)  # unlike its number, this stays that process
            try:
                parent, state = processes.status(pid, b"PPid", b"State") or (b"0", b"")
                if int(parent) in parents:
                    _signal(pid, fd, number)
                    _signal(pid, fd, signal.SIGCONT)  # a stopped process would not act on it
                    reached = reached or b"zombie" not in state
            finally:
                os.close(fd)
    return reached


def _own_pid() -> int:
    """Return our PID as /proc numbers it."""
    return int(os.readlink("/proc/self"))


def _signal(pid: int, fd: int, number: int) -> None:
    try:
        compat.pidfd_send_signal(fd, number)
    except ProcessLookupError:
        raise
    except OSError:  # no pidfd here
        ours = our_number(pid, b"NSpid")
        os.stat("stat", dir_fd=fd)  # fails once that very process has gone
        if ours:
            os.kill(ours, number)
