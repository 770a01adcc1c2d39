"""The process that holds a job's lock: it outlives the wrapper, and stops the job before the lock can expire."""

from __future__ import annotations

import os
import signal
import threading
import time
from contextlib import suppress
from functools import partial
from math import inf
from typing import NamedTuple

from reaper import journal
from reaper.journal import Event
from reaper.linux import machine, processes, snapshots
from reaper.model import Helper
from reaper.run import tree
from reaper.run.channel import Channel, News
from reaper.run.errors import Blocked, LockBusy, LockError
from reaper.run.lease import Lease
from reaper.run.log import Log
from reaper.run.remains import Remains
from reaper.run.turn import Terms, Turn
from reaper.state import own_files
from reaper.text import duration

TIMED_OUT, FAILED = 124, 125  # as timeout(1)
LOSS_GRACE = 0.1  # of the TTL, between TERM and KILL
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


class _Stopped(Exception):
    pass


class _Abandoned(Exception):
    """The job or the wrapper was killed before the start."""


class Keeper:
    def __init__(self, plan: Plan, job: int, gate: int, channel: Channel, remains: Remains, counts_file: str) -> None:
        """The lock's path, written to `gate`, lets the job start. Closing it sends the job away."""
        self._plan, self._job, self._gate = plan, job, gate
        self._channel, self._remains = channel, remains
        self._log = Log(plan.lock, plan.command, counts_file)
        self._changed = threading.Event()
        self._status: int | None = None  # of the job's main process
        self._has_quit = False  # that has ended by itself
        self._ended = False  # every process has ended
        self._answered = self._was_stopped = False

    def run(self, wrapper: Helper, callers_descriptors: list[int]) -> None:
        owner = self._owner(wrapper)
        os.setsid()  # out of reach of the terminal, and of a signal to the caller's group
        nowhere = os.open(os.devnull, os.O_RDWR)
        for fd in (0, 1):
            os.dup2(nowhere, fd)
        self._channel.tell(News.JOB, self._job)
        # A thread of its own, so that the wrapper hears of the job even while a hung mount holds up this one.
        threading.Thread(target=self._collect, daemon=True).start()
        try:
            self._log.open(self._plan.log)
            for fd in callers_descriptors:  # it may wait for the other end of one to close
                os.close(fd)
            self._channel.wait_for_the_wrapper()  # until it is ready to pass on signals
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

    def _owner(self, wrapper: Helper) -> dict[str, object]:
        numbered_alike = machine.proc_is_ours()
        return {
            "pid": self._job,
            "start_ticks": processes.start_ticks(self._job) if numbered_alike else None,
            **({"children": "ignore"} if self._plan.children == "ignore" else {}),
            "keeper_pid": os.getpid(),
            "keeper_start_ticks": processes.start_ticks("self"),
            "wrapper_pid": wrapper.pid,
            "wrapper_start_ticks": wrapper.start_ticks,
            "command": self._plan.command[0][:500],  # anyone can read a lock, and an argument may be a password
        }

    def _collect(self) -> None:
        with suppress(ChildProcessError):
            while True:
                pid, status = os.wait()
                if pid == self._job and self._status is None:
                    self._note_the_end_of_the_main_process(os.waitstatus_to_exitcode(status))
                self._changed.set()
        self._ended = True
        self._changed.set()

    def _note_the_end_of_the_main_process(self, code: int) -> None:
        if code < 0:
            self._channel.tell(News.KILLED, -code)
        self._was_stopped = self._channel.is_job_warned
        self._status = code if code >= 0 else 128 - code
        self._has_quit = code >= 0 and not self._was_stopped  # last, since the other thread acts on it at once
        self._channel.tell(News.EXITED, self._status)

    def _sleep(self, seconds: float) -> None:
        if self._changed.wait(max(seconds, 0)):
            self._changed.clear()

    def _pause(self, seconds: float) -> None:
        self._sleep(seconds)
        # A run that is suspended must not take the lock. Without a pause, we may have it already.
        is_wanted = self._channel.wait_for_the_wrapper() if seconds else self._channel.has_a_wrapper()
        if self._status is not None or not is_wanted:
            raise _Abandoned
        if _stops_us(self._plan.stop_file):
            raise _Stopped

    def _keep(self, turn: Turn, lease: Lease) -> None:
        self._log.offer_counts()
        lease.on_loss = self._changed.set
        lease.on_beat = partial(self._tell_of_the_lease, lease)
        self._tell_of_the_lease(lease)
        self._began = machine.uptime()
        self._channel.times_out = self._began + (self._plan.timeout or inf)
        if not lease.why_lost():
            with suppress(BrokenPipeError):
                os.write(self._gate, os.fsencode(lease.path))
        os.close(self._gate)
        self._log.write_aside(Event.STARTED, f"started as PID {self._job}", {"JOB_PID": self._job})
        outcome, why = self._supervise(turn, lease)
        took, ending = machine.uptime() - self._began, f"was stopped ({why})"
        may_have_run_unlocked = outcome == "lock-lost" and not self._answered
        if not (self._was_stopped or may_have_run_unlocked):  # the run's result is that of its main process
            outcome, ending = "exited", f"exited with status {self._status}"
            ending += f", and what it left running was stopped ({why})" if why else ""
        status = {"timeout": TIMED_OUT, "lock-lost": FAILED}.get(outcome, self._status or 0)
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

    def _tell_of_the_lease(self, lease: Lease) -> None:
        self._channel.lease_ends = machine.uptime() + lease.time_left()

    def _is_over(self) -> bool:
        """After a kill, even a daemon may be the work itself."""
        return self._ended or (self._has_quit and not self._remains.has_work())

    def _supervise(self, turn: Turn, lease: Lease) -> tuple[str, str]:
        main_ended = inf
        while True:
            now, is_over = machine.uptime(), self._is_over()
            is_over = is_over or (self._status is not None and self._plan.children == "ignore")
            if why := lease.why_lost():
                self._stop(lease)
                return "lock-lost", why
            if is_over and not self._was_stopped:
                return "exited", ""
            if now >= self._channel.times_out:
                self._stop(lease)
                return "timeout", f"it ran past its timeout of {duration(self._plan.timeout or 0)}"
            if is_over:  # the wrapper went by the lease as it last heard of it
                return "lock-lost", "its heartbeat came too late"
            seconds = min(lease.time_left(), self._channel.times_out - now, 1.0)
            if self._status is not None:
                main_ended = min(main_ended, now)
                seconds = min(seconds, 0.01 + (now - main_ended) / 4)  # no event tells when one becomes a daemon
                if now >= main_ended + _STRAGGLERS and not (self._answered or self._was_stopped):
                    self._let_the_caller_go(turn, self._status, main_ended - self._began, min(lease.time_left(), 1.0))
            self._sleep(seconds)

    def _let_the_caller_go(self, turn: Turn, status: int, took: float, patience: float) -> None:
        """As with flock(1), it need not wait for what runs on in the background."""
        turn.note_result("exited", status, took, within=patience)
        self._answer(status)
        os.dup2(1, 2)

    def _stop(self, lease: Lease) -> None:
        """TERM, then KILL. A lost lock cuts the grace short, since another job may soon start."""
        kill_at = time.monotonic() + self._plan.kill_after
        if not self._channel.is_job_warned:
            self._channel.note_warning()
            tree.send(signal.SIGTERM, self._work())
        while not self._is_over():
            now = time.monotonic()
            if lease.why_lost():
                lapsed = lease.time_left() <= 0
                kill_at = min(kill_at, now + (lease.time_left() + lease.ttl * LOSS_GRACE if lapsed else _TAKEN_GRACE))
            if now >= kill_at:
                tree.send(signal.SIGKILL, self._work())
            self._sleep(0.01 if now < kill_at + 1 else 0.5)

    def _work(self) -> set[int]:
        return self._remains.work() if self._has_quit else tree.members()

    def _answer(self, status: int) -> None:
        """Let the wrapper exit."""
        if not self._answered:
            self._answered = True
            self._channel.tell(News.ANSWER, status)


def _stops_us(stop_file: str) -> bool:
    """Like PAUSE, in a sticky directory it counts only for those whose files its owner could remove."""
    try:
        file = snapshots.describe(os.lstat(stop_file))
        return own_files.counts(os.stat(os.path.dirname(stop_file) or "."), file, os.geteuid())
    except (FileNotFoundError, NotADirectoryError):
        return False
    except OSError as error:
        raise LockError(f"cannot look for {stop_file}: {error.strerror}") from error
