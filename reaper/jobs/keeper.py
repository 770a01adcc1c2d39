"""The process that holds a job's lock: it outlives the wrapper, and stops the job before the lock can expire."""

import os
import signal
import time
from contextlib import suppress
from math import inf
from typing import NamedTuple

from reaper.jobs.errors import LockBusy, LockError
from reaper.jobs.lease import Lease
from reaper.jobs.obstacle import Blocked
from reaper.jobs.records import Records
from reaper.jobs.stopping import Family
from reaper.linux import processes
from reaper.linux.machine import readable
from reaper.report import journal
from reaper.report.journal import Event
from reaper.text import duration

TIMED_OUT, FAILED = 124, 125  # as timeout(1)
_LOSS_GRACE = 0.1  # of the TTL, between TERM and KILL
_TAKEN_GRACE = 0.2  # seconds: the lock is free for anyone already


class Plan(NamedTuple):
    lock: str
    command: list[str]
    ttl: float
    wait: float
    timeout: float | None
    kill_after: float
    busy_exit: int
    stop_file: str
    log: str | None


class Pipes(NamedTuple):
    gate: int  # a byte lets the job start, and closing it sends the job away
    status: int  # from the wrapper: the job's exit status
    answer: int  # to the wrapper: its own


class _Stopped(Exception):
    pass


class _Abandoned(Exception):
    """The job or the wrapper was killed before the start."""


class Keeper:
    def __init__(self, plan: Plan, job: int, job_fd: int, pipes: Pipes, counts_file: str) -> None:
        self._plan, self._job, self._job_fd, self._pipes = plan, job, job_fd, pipes
        self._records = Records(plan.lock, plan.command, counts_file)
        self._alarm = os.eventfd(0)
        self._status: int | None = None
        self._answered = False

    def run(self) -> None:
        nowhere = os.open(os.devnull, os.O_RDWR)
        for fd in (0, 1):
            os.dup2(nowhere, fd)
        try:
            lease = self._acquire()
        except _Stopped:
            self._records.write(Event.STOPPED, f"not started: {self._plan.stop_file} exists", {})
            self._refuse(0)
        except LockBusy as busy:
            self._records.write(Event.SKIPPED, f"skipped: {busy}", {"OWNER_PID": busy.pid, "OWNER_HOST": busy.host})
            if isinstance(busy, Blocked):
                journal.complain(str(busy))
            self._refuse(self._plan.busy_exit)
        except LockError as error:
            journal.log(Event.FAILED, f"not started: {error}", {"LOCK": self._plan.lock}, echo=True)
            self._refuse(FAILED)
        except _Abandoned:
            self._refuse(None)
        else:
            self._keep(lease)

    def _acquire(self) -> Lease:
        self._records.open_log(self._plan.log)
        lease = Lease(self._plan.lock, self._plan.ttl)
        owner = {
            "pid": self._job,
            "start_ticks": processes.start_ticks(self._job),
            "process_group": self._job,
            "keeper_pid": os.getpid(),
            "keeper_start_ticks": processes.start_ticks(os.getpid()),
            "command": self._records.command,
        }
        self._pause(0)
        lease.acquire(owner, self._plan.wait, self._pause)
        try:
            self._pause(0)
        except BaseException:
            lease.release()
            raise
        return lease

    def _pause(self, seconds: float) -> None:
        if readable([self._job_fd, self._pipes.status], seconds):
            raise _Abandoned
        try:
            os.lstat(self._plan.stop_file)
        except (FileNotFoundError, NotADirectoryError):
            return
        except OSError as error:
            raise LockError(f"cannot look for {self._plan.stop_file}: {error.strerror}") from error
        raise _Stopped

    def _refuse(self, status: int | None) -> None:
        os.close(self._pipes.gate)
        self._answer(status)

    def _keep(self, lease: Lease) -> None:
        self._records.offer_counts()
        lease.keep_alive(lambda: os.eventfd_write(self._alarm, 1))
        began = time.monotonic()
        if not lease.why_lost():
            with suppress(BrokenPipeError):
                os.write(self._pipes.gate, b"!")
        os.close(self._pipes.gate)
        self._records.write_aside(Event.STARTED, f"started as PID {self._job}", {"JOB_PID": self._job})
        outcome, why = self._supervise(lease, began + (self._plan.timeout or inf))
        took = time.monotonic() - began
        status = {"timeout": TIMED_OUT, "lock-lost": FAILED}.get(outcome, self._job_status(2.0))
        if why:
            journal.complain(f"{self._plan.lock}: the job was stopped: {why}")
        try:
            lease.release()
        except LockError as error:
            journal.log(Event.FAILED, str(error), {"LOCK": self._plan.lock}, echo=True)
        ending = f"was stopped ({why})" if why else "ended" if status is None else f"exited with status {status}"
        fields = {"JOB_PID": self._job, "DURATION": round(took, 3), "EXIT_STATUS": status, "OUTCOME": outcome}
        self._records.finish(f"{ending} after {duration(took)}", fields, failed=bool(status))
        self._answer(status)

    def _supervise(self, lease: Lease, deadline: float) -> tuple[str, str]:
        while True:
            if why := lease.why_lost():
                self._stop(lease)
                return "lock-lost", why
            if time.monotonic() >= deadline:
                self._stop(lease)
                return "timeout", f"it ran past its timeout of {duration(self._plan.timeout or 0)}"
            if not self._job_runs(min(lease.time_left(), deadline - time.monotonic(), 1.0)):
                return "exited", ""
            if not self._answered and processes.has_exited(self._job_fd) and self._job_runs(0):
                # As with flock(1), the caller need not wait for what the job left in the background.
                self._answer(None)
                os.dup2(1, 2)

    def _job_runs(self, wait: float) -> bool:
        """Whether any of the job's group is left. Waits up to `wait` for that to change, or for the lock to be lost."""
        if not processes.has_exited(self._job_fd) and self._job_fd not in readable([self._job_fd, self._alarm], wait):
            return True
        self._job_status(min(wait, 0.1))  # once the wrapper has collected the job, an empty group is quick to see
        if processes.group_member(self._job) is None:
            return False
        readable([self._alarm], min(wait, 0.1))
        return processes.group_member(self._job) is not None

    def _stop(self, lease: Lease) -> None:
        """TERM, then KILL. A lost lock cuts the grace short, since another job may soon start."""
        family, kill_at = Family(self._job), time.monotonic() + self._plan.kill_after
        family.send(signal.SIGTERM)
        while family.lives():
            now = time.monotonic()
            if lease.why_lost():
                lapsed = lease.time_left() <= 0
                kill_at = min(kill_at, now + (lease.time_left() + lease.ttl * _LOSS_GRACE if lapsed else _TAKEN_GRACE))
            if now >= kill_at:
                family.send(signal.SIGKILL)
            time.sleep(0.01 if now < kill_at + 1 else 0.5)

    def _job_status(self, wait: float) -> int | None:
        """None if the wrapper was killed or is stopped."""
        if self._status is None and readable([self._pipes.status], 0 if self._answered else wait):
            self._status = next(iter(os.read(self._pipes.status, 1)), None)
        return self._status

    def _answer(self, status: int | None) -> None:
        """Let the wrapper exit, with the job's own status unless another is given."""
        if not self._answered:
            self._answered = True
            with suppress(BrokenPipeError):
                os.write(self._pipes.answer, b"-" if status is None else b"%d" % status)
