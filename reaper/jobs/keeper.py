"""The process that holds a job's lock: it outlives the wrapper, and stops the job before the lock can expire."""

from __future__ import annotations

import os
import signal
import struct
import threading
import time
from contextlib import suppress
from enum import IntEnum
from math import inf
from typing import NamedTuple

from reaper import own_files
from reaper.jobs import tree
from reaper.jobs.errors import Blocked, LockBusy, LockError
from reaper.jobs.lease import Lease
from reaper.jobs.log import Log
from reaper.jobs.turn import Terms, Turn
from reaper.linux import machine, processes, snapshots
from reaper.report import journal
from reaper.report.journal import Event
from reaper.text import duration

TIMED_OUT, FAILED = 124, 125  # as timeout(1)
NEWS_SIZE = 8
_LOSS_GRACE = 0.1  # of the TTL, between TERM and KILL
_TAKEN_GRACE = 0.2  # seconds: the lock is free for anyone already
_STRAGGLERS = 0.2  # seconds that the caller waits for the rest of a job whose main process has ended


class Plan(NamedTuple):
    terms: Terms
    command: list[str]
    wait: float
    timeout: float | None
    kill_after: float
    busy_exit: int
    stop_file: str
    log: str | None
    children: str

    @property
    def lock(self) -> str:
        return self.terms.lock


class News(IntEnum):
    """From the keeper to the wrapper, each with a number."""

    JOB, STOPPED, EXITED, ANSWER = range(4)

    @classmethod
    def unpack(cls, message: bytes) -> tuple[News, int]:
        kind, number = struct.unpack("ii", message)
        return cls(kind), number


class _Stopped(Exception):
    pass


class _Abandoned(Exception):
    """The job or the wrapper was killed before the start."""


class Keeper:
    def __init__(self, plan: Plan, job: int, gate: int, news: int, counts_file: str) -> None:
        """The lock's path, written to `gate`, lets the job start. Closing it sends the job away."""
        self._plan, self._job, self._gate, self._news = plan, job, gate, news
        self._log = Log(plan.lock, plan.command, counts_file)
        self._changed = threading.Event()
        self._status: int | None = None  # of the job's main process
        self._ended = False  # so has every other
        self._answered = False

    def run(self) -> None:
        nowhere = os.open(os.devnull, os.O_RDWR)
        for fd in (0, 1):
            os.dup2(nowhere, fd)
        self._tell(News.JOB, self._job)
        owner = self._owner()
        # A thread of its own, so that the wrapper hears of the job even while a hung mount holds up this one.
        threading.Thread(target=self._collect, daemon=True).start()
        try:
            self._log.open(self._plan.log)
            turn = Turn(self._plan.terms, owner)
            turn.take(self._plan.wait, self._pause)
        except _Stopped:
            self._log.write(Event.STOPPED, f"not started: {self._plan.stop_file} exists", {})
            status = 0
        except LockBusy as busy:
            self._log.write(Event.SKIPPED, f"skipped: {busy}", {"OWNER_PID": busy.pid, "OWNER_HOST": busy.host})
            if isinstance(busy, Blocked):
                journal.complain(f"skipped: {busy}")
            status = self._plan.busy_exit
        except (LockError, OSError) as error:
            journal.log(Event.FAILED, f"not started: {error}", {"LOCK": self._plan.lock}, echo=True)
            status = FAILED
        except _Abandoned:
            status = self._status or 0
        else:
            self._keep(turn, turn.lease)
            return
        os.close(self._gate)
        self._answer(status)
        with suppress(ChildProcessError):  # or it would be left as a zombie where init collects none
            os.waitpid(self._job, 0)

    def _owner(self) -> dict[str, object]:
        numbered_alike = machine.proc_is_ours()
        return {
            "pid": self._job,
            "start_ticks": processes.start_ticks(self._job) if numbered_alike else None,
            **({"process_group": self._job} if self._plan.children == "wait" else {"children": "ignore"}),
            "keeper_pid": os.getpid(),
            "keeper_start_ticks": processes.start_ticks("self"),
            "command": self._plan.command[0][:500],  # anyone can read a lock, and an argument may be a password
        }

    def _collect(self) -> None:
        with suppress(ChildProcessError):
            while True:
                pid, status = os.waitpid(-1, os.WUNTRACED)
                if pid != self._job or self._status is not None:
                    continue
                if os.WIFSTOPPED(status):
                    self._tell(News.STOPPED, os.WSTOPSIG(status))
                else:
                    code = os.waitstatus_to_exitcode(status)
                    self._status = code if code >= 0 else 128 - code
                    self._tell(News.EXITED, self._status)
                    self._changed.set()
        self._ended = True
        self._changed.set()

    def _sleep(self, seconds: float) -> None:
        if self._changed.wait(max(seconds, 0)):
            self._changed.clear()

    def _pause(self, seconds: float) -> None:
        self._sleep(seconds)
        if self._status is not None or machine.readable([self._news], 0):  # a pipe with no reader shows as ready
            raise _Abandoned
        if _stops_us(self._plan.stop_file):
            raise _Stopped

    def _keep(self, turn: Turn, lease: Lease) -> None:
        self._log.offer_counts()
        lease.on_loss = self._changed.set
        began = time.monotonic()
        if not lease.why_lost():
            with suppress(BrokenPipeError):
                os.write(self._gate, os.fsencode(lease.path))
        os.close(self._gate)
        self._log.write_aside(Event.STARTED, f"started as PID {self._job}", {"JOB_PID": self._job})
        outcome, why = self._supervise(lease, began + (self._plan.timeout or inf))
        took = time.monotonic() - began
        status = self._exit_status(outcome)
        ending = f"was stopped ({why})" if why else f"exited with status {status}"
        if why:
            journal.complain(f"{lease.path}: the job was stopped: {why}")
        try:
            turn.end(outcome, status, took)
        except LockError as error:
            journal.log(Event.FAILED, str(error), {"LOCK": lease.path}, echo=True)
            if status == 0 and not self._answered:
                status = FAILED
            ending += ", but its lock was not released"
        fields = {"JOB_PID": self._job, "DURATION": round(took, 3), "EXIT_STATUS": status, "OUTCOME": outcome}
        self._log.finish(f"{ending} after {duration(took)}", fields, failed=bool(status or why))
        self._answer(status)

    def _exit_status(self, outcome: str) -> int:
        if outcome == "exited" or self._answered:  # once the caller has the main process's status, that is the job's
            return self._status or 0
        if outcome == "timeout":
            return TIMED_OUT
        return FAILED

    def _supervise(self, lease: Lease, deadline: float) -> tuple[str, str]:
        answer_at = inf
        while True:
            now = time.monotonic()
            if why := lease.why_lost():
                self._stop(lease)
                return "lock-lost", why
            if self._ended or (self._status is not None and self._plan.children == "ignore"):
                return "exited", ""
            if now >= deadline:
                self._stop(lease)
                return "timeout", f"it ran past its timeout of {duration(self._plan.timeout or 0)}"
            if self._status is not None and not self._answered:
                answer_at = min(answer_at, now + _STRAGGLERS)
                if now >= answer_at:  # as with flock(1), the caller need not wait for what runs on in the background
                    self._answer(self._status)
                    os.dup2(1, 2)
                    answer_at = inf
            self._sleep(min(lease.time_left(), deadline - now, answer_at - now, 1.0))

    def _stop(self, lease: Lease) -> None:
        """TERM, then KILL. A lost lock cuts the grace short, since another job may soon start."""
        kill_at = time.monotonic() + self._plan.kill_after
        tree.send(signal.SIGTERM)
        while not self._ended:
            now = time.monotonic()
            if lease.why_lost():
                lapsed = lease.time_left() <= 0
                kill_at = min(kill_at, now + (lease.time_left() + lease.ttl * _LOSS_GRACE if lapsed else _TAKEN_GRACE))
            if now >= kill_at:
                tree.send(signal.SIGKILL)
            self._sleep(0.01 if now < kill_at + 1 else 0.5)

    def _tell(self, kind: News, number: int) -> None:
        with suppress(BrokenPipeError):
            os.write(self._news, struct.pack("ii", kind, number))

    def _answer(self, status: int) -> None:
        """Let the wrapper exit."""
        if not self._answered:
            self._answered = True
            self._tell(News.ANSWER, status)


def _stops_us(stop_file: str) -> bool:
    """Like PAUSE, in a sticky directory it counts only for those whose files its owner could remove."""
    try:
        file = snapshots.describe(os.lstat(stop_file))
        return own_files.counts(os.stat(os.path.dirname(stop_file) or "."), file, os.geteuid())
    except (FileNotFoundError, NotADirectoryError):
        return False
    except OSError as error:
        raise LockError(f"cannot look for {stop_file}: {error.strerror}") from error
