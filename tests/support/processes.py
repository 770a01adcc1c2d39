"""Signal only what the tests started.

A PID that has been collected may be anyone's. So every orphan of the tests stays below one process, the adopter, and a
process is signalled only through a pidfd that was checked to be below that. As on a real host, the adopter starts
nothing itself: no reaper could tell its own children from the orphans of a job.
"""

import contextlib
import ctypes
import os
import signal
import subprocess
import time
from pathlib import Path

PR_SET_PDEATHSIG, PR_SET_CHILD_SUBREAPER = 1, 36
PIDFD_SEND_SIGNAL = 424  # by number, since some builds of Python lack it
_adopter = None


def start_to_die_with_us(command, **options):
    """The signal is asked for before the exec. setpriv could be orphaned or stopped before it had asked."""
    parent, prctl = os.getpid(), ctypes.CDLL(None).prctl

    def ask_for_the_signal():
        prctl(PR_SET_PDEATHSIG, int(signal.SIGKILL), 0, 0, 0)
        if os.getppid() != parent:
            os._exit(1)

    return subprocess.Popen(command, preexec_fn=ask_for_the_signal, **options)


def forget_how_we_were_started():
    """Every child would inherit the signals that `nohup`, `&` or a CI runner ignores or blocks."""
    os.umask(0o022)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    for number in signal.valid_signals() - {signal.SIGPIPE, signal.SIGXFSZ}:  # Python itself ignores these
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, signal.SIG_DFL)


def adopt_orphans():
    """Returns in a child process, unless there are threads that a fork would lose."""
    global _adopter
    if os.readlink("/proc/self/ns/pid") == f"pid:[{os.environ.get('OWN_HOST')}]" and os.getppid() == 1:
        _adopter = 1
        return
    assert ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0) == 0
    _adopter = os.getpid()
    if len(os.listdir("/proc/self/task")) > 1:
        return
    tests = os.fork()
    if not tests:
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, int(signal.SIGKILL), 0, 0, 0)
        return
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the terminal sends it to the tests too
    while (ended := os.wait())[0] != tests:
        pass
    os._exit(os.waitstatus_to_exitcode(ended[1]) & 0xFF)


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


def children_and_orphans():
    """Ours, and so the top of all that the tests have started."""
    parents = (os.getpid(), _adopter)
    return {int(name) for name in os.listdir("/proc") if name.isdigit() and parent_of(name) in parents} - {os.getpid()}


def wait_until_collected(pid):
    with contextlib.suppress(ChildProcessError):
        os.waitpid(pid, 0)
    deadline = time.monotonic() + 60
    while stat_of(pid) and parent_of(pid) == _adopter:
        assert time.monotonic() < deadline
        time.sleep(0.001)


def kill(pid, number=signal.SIGKILL):
    """Returns whether it was a descendant of ours, and so was signalled."""
    with contextlib.suppress(ProcessLookupError, FileNotFoundError):
        pidfd, ancestor = os.open(f"/proc/{int(pid)}", os.O_RDONLY), int(pid)
        try:
            while ancestor := parent_of(ancestor):
                if ancestor in (os.getpid(), _adopter) and int(pid) != os.getpid():
                    return ctypes.CDLL(None).syscall(PIDFD_SEND_SIGNAL, pidfd, int(number), None, 0) == 0
        finally:
            os.close(pidfd)
    return False


def end_descendants(spared=frozenset()):
    while children := children_and_orphans() - spared:
        for pid in children:
            kill(pid)
        for pid in children:
            wait_until_collected(pid)
