"""All the processes below this one. As their subreaper it adopts every orphan, so none can leave."""

from __future__ import annotations

import os
import signal
from collections.abc import Set
from contextlib import suppress

from reaper import compat
from reaper.linux import processes

_PR_SET_CHILD_SUBREAPER, _PR_GET_CHILD_SUBREAPER = 36, 37


def adopt_orphans() -> None:
    import ctypes

    if ctypes.CDLL(None, use_errno=True).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0) != 0:
        raise OSError(ctypes.get_errno(), "cannot become the subreaper of the job")


def adopts_orphans() -> bool:
    import ctypes

    does = ctypes.c_int()
    ctypes.CDLL(None).prctl(_PR_GET_CHILD_SUBREAPER, ctypes.byref(does), 0, 0, 0)
    return bool(does.value)


def members() -> set[int]:
    """As /proc numbers them, which may not be as we do."""
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return set()
    ours = {int(os.readlink("/proc/self"))}
    return set(processes.descendants(ours)) - ours


def our_number(pid: int, field: bytes) -> int | None:
    """Its `NSpid`, `NSpgid` or `NSsid`, in our own PID namespace."""
    depth = len(processes.status_numbers(int(os.readlink("/proc/self")), b"NSpid"))
    return next(iter(processes.status_numbers(pid, field)[depth - 1 :]), None)


def send(number: int, chosen: Set[int]) -> bool:
    """To those that are still members. Returns whether any live process got the signal."""
    parents, reached = {*members(), int(os.readlink("/proc/self"))}, False
    for pid in chosen:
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
