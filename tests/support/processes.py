"""Signal only what the tests started.

A PID that has been collected may be anyone's. So the tests adopt every orphan among their descendants, and signal a
process only as an uncollected child, or through a pidfd that was checked to be a descendant's.
"""

import contextlib
import ctypes
import os
import signal
import subprocess
from pathlib import Path

PR_SET_PDEATHSIG, PR_SET_CHILD_SUBREAPER = 1, 36
PIDFD_SEND_SIGNAL = 424  # by number, since some builds of Python lack it


def start_to_die_with_us(command, **options):
    """The signal is asked for before the exec. setpriv could be orphaned or stopped before it had asked."""
    parent, prctl = os.getpid(), ctypes.CDLL(None).prctl

    def ask_for_the_signal():
        prctl(PR_SET_PDEATHSIG, int(signal.SIGKILL), 0, 0, 0)
        if os.getppid() != parent:
            os._exit(1)

    return subprocess.Popen(command, preexec_fn=ask_for_the_signal, **options)


def adopt_orphans():
    assert ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0) == 0


def stat_of(pid):
    """The fields of /proc/PID/stat from the third on, or None."""
    try:
        return Path(f"/proc/{pid}/stat").read_text(errors="replace").rpartition(") ")[2].split()
    except (FileNotFoundError, ProcessLookupError):
        return None


def parent_of(pid):
    fields = stat_of(pid)
    return int(fields[1]) if fields else 0


def children_of(parent):
    return {int(name) for name in os.listdir("/proc") if name.isdigit() and parent_of(name) == parent}


def kill(pid, number=signal.SIGKILL):
    """Returns whether it was a descendant of ours, and so was signalled."""
    with contextlib.suppress(ProcessLookupError, FileNotFoundError):
        pidfd, ancestor = os.open(f"/proc/{int(pid)}", os.O_RDONLY), int(pid)
        try:
            while ancestor := parent_of(ancestor):
                if ancestor == os.getpid():
                    return ctypes.CDLL(None).syscall(PIDFD_SEND_SIGNAL, pidfd, int(number), None, 0) == 0
        finally:
            os.close(pidfd)
    return False


def end_descendants(spared=frozenset()):
    while children := children_of(os.getpid()) - spared:
        for pid in children:
            os.kill(pid, signal.SIGKILL)
        for pid in children:
            os.waitpid(pid, 0)
