"""One use of `reaper.hold`, from the first try for its lock to the release.

Each step runs in a thread, where no signal handler and no cancellation can cut it short. The caller only waits, and
whatever interrupts it calls `end`, which may be called at any moment and any number of times.
"""

from __future__ import annotations

import os
import sys
import threading
import time
from contextlib import suppress
from functools import partial
from math import inf

from reaper import journal
from reaper.background import Call
from reaper.compat import NamedTuple
from reaper.journal import Event
from reaper.linux import machine, processes
from reaper.owners import children
from reaper.run import obstacle, process_tree  # noqa: F401  (a child that is forked during an import cannot finish it)
from reaper.run.cleanup import SignalSafeCleanup
from reaper.run.errors import LockBusy, LockError
from reaper.run.guard import HeartbeatGuard
from reaper.run.lease import Lease
from reaper.run.turn import LockOptions, RunResult, Turn

_WARN_AFTER = 2.0


class _Caller(NamedTuple):
    pid: int
    thread: int
    task: object  # of asyncio, or None

    def would_wait_for_itself(self, holder: _Caller) -> bool:
        is_the_same_thread = (self.pid, self.thread) == (holder.pid, holder.thread)
        return is_the_same_thread and (self.task is None or holder.task in (None, self.task))


_holders: dict[str, _Caller] = {}  # by the lock's real path


class Acquisition:
    def __init__(self, options: LockOptions, wait: float, task: object) -> None:
        self._real_path = os.path.realpath(options.lock)
        self._caller = _Caller(os.getpid(), threading.get_ident(), task)
        holder = _holders.get(self._real_path)
        if holder and self._caller.would_wait_for_itself(holder):
            message = f"{options.lock} is already held by this very caller, and `hold` is not re-entrant"
            raise LockBusy(message, os.getpid(), machine.host_name())
        # Anyone can read a lock, and an argument may be a password.
        owner = {
            "pid": os.getpid(),
            "start_ticks": processes.start_ticks("self"),
            "command": "".join(sys.argv[:1])[:500],
        }
        self._turn = Turn(options, owner)
        self._tries = self._turn.tries(wait)
        self._one_step_at_a_time = threading.Lock()
        self._is_taken = False
        self._taken_at = 0.0
        self._is_given_up = False
        self._guard: HeartbeatGuard | None = None
        self.cleanup = SignalSafeCleanup(self._abandon)

    @property
    def lease(self) -> Lease:
        return self._turn.lease

    @property
    def needs_ending(self) -> bool:
        """A forked child does not own it. And while Python shuts down, no thread runs, so it is left to go stale."""
        return os.getpid() == self._caller.pid and not (self._is_given_up or sys.is_finalizing())

    def try_once(self) -> float | None:
        """Return how long to wait before the next try, or None once it has the lock."""
        with self._one_step_at_a_time:
            seconds = 0.0 if self._is_given_up else next(self._tries, None)
            if seconds is None:
                self._taken_at = machine.uptime()
                self._is_taken = True
                _holders[self._real_path] = self._caller
                self._guard = HeartbeatGuard(self.lease)
            return seconds

    def end(self, error: BaseException | None) -> None:
        self._is_given_up = True
        try:
            self._release_when_done(error)
        finally:
            self.cleanup.cancel()  # only now, so that a caller who is interrupted meanwhile still waits for us

    def _abandon(self) -> None:
        if os.getpid() == self._caller.pid:
            self.end(InterruptedError())

    def _release_when_done(self, error: BaseException | None) -> None:
        with self._one_step_at_a_time:
            if not self._is_taken:
                return
            self._is_taken = False
            _holders.pop(self._real_path, None)
            result = RunResult("exited", _status_for(error), machine.uptime() - self._taken_at)
            if self._has_work_left(error):
                Call(partial(self._release_after_the_work, error, result))
                self._turn.note_result(result, within=2.0)
                return
            try:
                self._release(result)
            except LockError:
                if error is None:  # the caller's own error matters more
                    raise

    def _has_work_left(self, error: BaseException | None) -> bool:
        """Return whether an exception has left a process running that was started inside the block."""
        if error is None:
            return False
        try:
            if isinstance(error, (SystemExit, KeyboardInterrupt)) and self._has_children():
                return True
            return self._has_orphans()  # last, since a child can become an orphan between the two searches
        except OSError:
            return True

    @property
    def _first_tick(self) -> int:
        return int(self._taken_at * processes.TICKS_PER_SECOND)

    def _has_orphans(self) -> bool:
        """At any exception, subprocess.run kills the shell that it started, and not that shell's command."""
        block = processes.job_of(os.getpid(), self._first_tick) if machine.proc_is_ours() else None
        return block is not None and bool(children.left_by(block, self._real_path))

    def _has_children(self) -> bool:
        for pid in process_tree.members():
            state, session = processes.status(pid, b"State", b"NSsid") or (b"zombie", b"0")
            is_new = (processes.start_ticks(pid) or 0) >= self._first_tick
            is_the_guard = self._guard is not None and int(session.split()[-1]) == self._guard.session
            if is_new and b"zombie" not in state and not is_the_guard:
                return True
        return False

    def _release_after_the_work(self, error: BaseException | None, result: RunResult) -> None:
        warn_at = time.monotonic() + _WARN_AFTER
        while self._has_work_left(error):
            if time.monotonic() > warn_at:
                warn_at = inf
                why = "its block has raised an exception, but a process that it probably started is still running"
                journal.log(Event.PROBLEM, f"{self._real_path} stays held: {why}", {"LOCK": self._real_path})
            time.sleep(0.2)
        with suppress(LockError):
            self._release(result)

    def _release(self, result: RunResult) -> None:
        if self._guard:
            self._guard.dismiss()
        self._turn.end(result)


def _status_for(error: BaseException | None) -> int:
    """Return the status with which Python would exit on this error."""
    if not isinstance(error, SystemExit):
        return int(error is not None)
    if error.code is None:
        return 0
    return error.code & 0xFF if isinstance(error.code, int) else 1
