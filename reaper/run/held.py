"""One use of `hold`, from the first try to the release.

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
from reaper.journal import Event
from reaper.linux import machine, processes
from reaper.owners import children
from reaper.run import obstacle, tree  # noqa: F401  (a child that is forked during an import cannot finish it)
from reaper.run.backstop import Backstop
from reaper.run.errors import LockBusy, LockError
from reaper.run.guard import Guard
from reaper.run.lease import Lease
from reaper.run.turn import Terms, Turn

_SPEAK_UP_AFTER = 2.0
_holders: dict[str, tuple[int, int, object]] = {}  # by real path: the process, its thread, and its asyncio task if any


class Held:
    def __init__(self, terms: Terms, wait: float, task: object) -> None:
        self._key, self._holder = os.path.realpath(terms.lock), (os.getpid(), threading.get_ident(), task)
        holder = _holders.get(self._key)
        if holder and holder[:2] == self._holder[:2] and (task is None or holder[2] in (None, task)):
            message = f"{terms.lock} is already held by this very caller, and `hold` is not re-entrant"
            raise LockBusy(message, os.getpid(), machine.host_name())
        # Anyone can read a lock, and an argument may be a password.
        owner = {
            "pid": os.getpid(),
            "start_ticks": processes.start_ticks("self"),
            "command": "".join(sys.argv[:1])[:500],
        }
        self._turn = Turn(terms, owner)
        self._tries = self._turn.tries(wait)
        self._one_step_at_a_time = threading.Lock()
        self._is_taken = self._is_given_up = False
        self._guard: Guard | None = None
        self.backstop = Backstop(self._abandon)

    @property
    def lease(self) -> Lease:
        return self._turn.lease

    @property
    def needs_ending(self) -> bool:
        """A forked child does not own it. And while Python shuts down, no thread runs, so it is left to go stale."""
        return os.getpid() == self._holder[0] and not (self._is_given_up or sys.is_finalizing())

    def try_once(self) -> float | None:
        """Returns how long to wait before the next try, or None once it has the lock."""
        with self._one_step_at_a_time:
            seconds = 0.0 if self._is_given_up else next(self._tries, None)
            if seconds is None:
                self._is_taken, self._began = True, machine.uptime()
                _holders[self._key] = self._holder
                self._guard = Guard(self.lease)
            return seconds

    def end(self, error: BaseException | None) -> None:
        self._is_given_up = True
        try:
            self._give_back(error)
        finally:
            self.backstop.cancel()  # only now, so that a caller who is interrupted meanwhile still waits for us

    def _abandon(self) -> None:
        if os.getpid() == self._holder[0]:
            self.end(InterruptedError())

    def _give_back(self, error: BaseException | None) -> None:
        with self._one_step_at_a_time:
            if not self._is_taken:
                return
            self._is_taken = False
            _holders.pop(self._key, None)
            result = "exited", _status_for(error), machine.uptime() - self._began
            if self._has_work_left(error):
                Call(partial(self._release_after_the_work, error, result))
                self._turn.note_result(*result, within=2.0)
                return
            try:
                self._release(result)
            except LockError:
                if error is None:  # the caller's own error matters more
                    raise

    def _has_work_left(self, error: BaseException | None) -> bool:
        """Of the processes that were started inside the block."""
        if error is None:
            return False
        try:
            if isinstance(error, (SystemExit, KeyboardInterrupt)) and self._has_children():
                return True
            return self._has_orphans()  # last, since a child can become an orphan between the two looks
        except OSError:
            return True

    @property
    def _first_tick(self) -> int:
        return int(self._began * processes.TICKS_PER_SECOND)

    def _has_orphans(self) -> bool:
        """At any exception, subprocess.run kills the shell that it started, and not that shell's command."""
        block = processes.job_of(os.getpid(), self._first_tick) if machine.proc_is_ours() else None
        return block is not None and bool(children.left_by(block, self._key))

    def _has_children(self) -> bool:
        for pid in tree.members():
            state, session = processes.status(pid, b"State", b"NSsid") or (b"zombie", b"0")
            is_new = (processes.start_ticks(pid) or 0) >= self._first_tick
            is_the_guard = self._guard is not None and int(session.split()[-1]) == self._guard.session
            if is_new and b"zombie" not in state and not is_the_guard:
                return True
        return False

    def _release_after_the_work(self, error: BaseException | None, result: tuple[str, int, float]) -> None:
        speak_up_at = time.monotonic() + _SPEAK_UP_AFTER
        while self._has_work_left(error):
            if time.monotonic() > speak_up_at:
                speak_up_at = inf
                why = "its block has raised an exception, but a process that it probably started is still running"
                journal.log(Event.PROBLEM, f"{self._key} stays held: {why}", {"LOCK": self._key})
            time.sleep(0.2)
        with suppress(LockError):
            self._release(result)

    def _release(self, result: tuple[str, int, float]) -> None:
        if self._guard:
            self._guard.dismiss()
        self._turn.end(*result)


def _status_for(error: BaseException | None) -> int:
    """With which Python would exit."""
    if not isinstance(error, SystemExit):
        return int(error is not None)
    if error.code is None:
        return 0
    return error.code & 0xFF if isinstance(error.code, int) else 1
