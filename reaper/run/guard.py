"""Keep the heartbeat of a `hold` going if its program dies and leaves children at work.

This host sees those children for itself, but other hosts see only the heartbeat. The guard is a shell that waits on a
pipe, which costs next to nothing. Only if the program dies without dismissing it does it become Python.
"""

from __future__ import annotations

import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress

from reaper.linux import machine, processes
from reaper.linux.directory import Directory
from reaper.linux.processes import Presence
from reaper.model import OwnerProcess
from reaper.owners import children
from reaper.owners.agents import GUARD_CODE
from reaper.run import process_tree
from reaper.run.lease import BEAT, Lease

_AS_A_CHILD = 'read dismissed || exec "$@" </dev/null'
_AS_AN_ORPHAN = 'exec 3<&0; { read dismissed <&3 || exec "$@"; } &'  # a program may wait for all of its children
_PYTHON_CODE = f"import sys; sys.path.insert(0, sys.argv[1]); from reaper.run{GUARD_CODE}; stand_in(*sys.argv[2:])"
_open_pipes: set[int] = set()
# A child that another thread forks meanwhile would keep our pipes open, and Popen would wait for it.
_no_forks = threading.RLock()


class HeartbeatGuard:
    def __init__(self, lease: Lease) -> None:
        self._pipe: int | None = None
        self._shell: subprocess.Popen[bytes] | None = None
        self.session: int | None = None  # by which a program that adopts orphans can tell it from its children
        ticks = processes.start_ticks("self")
        library = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
        job = None if ticks is None else processes.job_of(os.getpid(), ticks)
        if os.getpid() == 1 or job is None or not sys.executable or getattr(sys, "frozen", False):
            return  # init's children die with it, and a frozen program's executable is no Python
        arguments = map(str, (lease.path, lease.ttl, lease.content.decode(), *job))
        script = _AS_AN_ORPHAN if _would_an_orphan_be_collected() else _AS_A_CHILD
        command = ["/bin/sh", "-c", script, "sh", sys.executable, "-I", "-c", _PYTHON_CODE, library, *arguments]
        with suppress(OSError), _no_forks:  # the job matters more than its guard
            reader, self._pipe = os.pipe()
            _open_pipes.add(self._pipe)
            with open(reader, "rb") as stdin:
                quiet = subprocess.DEVNULL
                self._shell = subprocess.Popen(
                    command, stdin=stdin, stdout=quiet, stderr=quiet, cwd="/", start_new_session=True
                )
            self.session = self._shell.pid
            if script is _AS_AN_ORPHAN:
                self._shell.wait()

    def dismiss(self) -> None:
        if self._pipe is not None and self._pipe in _open_pipes:
            _open_pipes.discard(self._pipe)
            with suppress(OSError), open(self._pipe, "wb", buffering=0) as pipe:
                pipe.write(b"\n")
        if self._shell:
            self._shell.kill()  # does nothing once it has been collected
            self._shell.wait()
            self._shell = None  # here, since on the caller's thread its finalizer could swallow a signal's exception


def _would_an_orphan_be_collected() -> bool:
    """A container's first process is often a plain program, under which each would stay as a zombie."""
    if process_tree.adopts_orphans():
        return False
    if not machine.in_container():
        return True
    is_told_of_exits = signal.SIGCHLD in processes.signals(1, b"SigCgt") | processes.signals(1, b"SigBlk")
    return is_told_of_exits or processes.name_of(1).endswith(("init", "tini", "catatonit"))


def _close_pipes() -> None:
    while _open_pipes:
        os.close(_open_pipes.pop())


os.register_at_fork(before=_no_forks.acquire, after_in_parent=_no_forks.release, after_in_child=_no_forks.release)
os.register_at_fork(after_in_child=_close_pipes)  # or a forked worker would hide the program's death


def stand_in(path: str, ttl: str, content: str, *owner: str) -> None:
    """Touch the lock while the dead program's children work. Removing it is left to a reaper, which journals that."""
    job = OwnerProcess(*map(int, owner))
    lease = Lease(path, float(ttl), content=content.encode())
    parent = os.path.dirname(path)
    while True:
        with suppress(OSError), Directory.open(parent) as directory:  # an outage may pass
            if not lease.beat(directory, touch=False):
                return
            # The program's pipe closes a moment before the program is gone.
            is_still_exiting = processes.presence_of(job.pid, job.start_ticks) is Presence.RUNNING
            if not is_still_exiting:
                if not children.left_by(job, path):
                    return
                lease.beat(directory, touch=True)
        if not os.path.lexists(parent):
            return
        time.sleep(min(lease.ttl * BEAT, 1.0))
