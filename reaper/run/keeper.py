"""The process that holds a job's lock: it outlives the wrapper, and stops the job before the lock can expire."""

from __future__ import annotations

import os
import signal
import threading
import time
from contextlib import suppress
from functools import partial
from math import inf

from reaper import journal
from reaper.compat import NamedTuple
from reaper.journal import Event
from reaper.linux import machine, processes, snapshots
from reaper.model import ProcessIdentity
from reaper.run import process_tree
from reaper.run.background_work import BackgroundWork
from reaper.run.channel import Channel, KeeperMessage
from reaper.run.errors import LockBusy, LockError, LockNeedsAdmin
from reaper.run.lease import Lease
from reaper.run.log import RunLog
from reaper.run.turn import LockOptions, RunResult, Turn
from reaper.state import own_files
from reaper.text import duration

# The exit statuses of timeout(1).
TIMED_OUT = 124
FAILED = 125
LOSS_GRACE = 0.1  # of the TTL, between TERM and KILL
_TAKEN_GRACE = 0.2  # seconds: the lock is free for anyone already
_WAIT_FOR_STRAGGLERS = 0.2  # seconds that the caller waits for the rest of a job whose main process has ended


class RunOptions(NamedTuple):
    lock_options: LockOptions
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
        return self.lock_options.lock


class _StopFileFound(Exception):
    pass


class _Abandoned(Exception):
    """The job or the wrapper was killed before the start."""


class Keeper:
    def __init__(
        self,
        options: RunOptions,
        job: int,
        start_pipe: int,
        channel: Channel,
        background_work: BackgroundWork,
        counts_file: str,
    ) -> None:
        """The lock's path, written to `start_pipe`, lets the job start. Closing it sends the job away."""
        self._options = options
        self._job = job
        self._start_pipe = start_pipe
        self._channel = channel
        self._background_work = background_work
        self._log = RunLog(options.lock, options.command, counts_file)
        self._changed = threading.Event()
        self._has_started = False
        self._status: int | None = None  # of the job's main process
        self._has_exited_by_itself = False  # the main process
        self._was_stopped = False  # the main process has ended after our TERM or the wrapper's
        self._have_all_ended = False
        self._has_sent_status = False

    def run(self, wrapper: ProcessIdentity, callers_descriptors: list[int]) -> None:
        owner = self._owner_fields(wrapper)
        os.setsid()  # out of reach of the terminal, and of a signal to the caller's group
        nowhere = os.open(os.devnull, os.O_RDWR)
        for fd in (0, 1):
            os.dup2(nowhere, fd)
        self._channel.send(KeeperMessage.JOB_FORKED, self._job)
        # A thread of its own, so that the wrapper hears of the job even while a hung mount holds up this one.
        threading.Thread(target=self._collect_children, daemon=True).start()
        try:
            self._log.open(self._options.log)
            for fd in callers_descriptors:  # it may wait for the other end of one to close
                os.close(fd)
            self._channel.wait_for_the_wrapper()  # until it is ready to pass on signals
            new_lease = partial(Lease, on_beat=self._share_the_deadline, on_loss=self._changed.set)
            turn = Turn(self._options.lock_options, owner, new_lease)
            turn.take(self._options.wait, self._wait_between_tries)
        except _StopFileFound:
            self._log.write(Event.STOPPED, f"not started: {self._options.stop_file} exists", {})
            status = 0
        except LockBusy as busy:
            self._log.write(Event.SKIPPED, f"skipped: {busy}", {"OWNER_PID": busy.pid, "OWNER_HOST": busy.host})
            if isinstance(busy, LockNeedsAdmin):
                journal.complain(f"skipped: {busy}")
            status = self._options.busy_exit
        except (LockError, OSError) as error:
            journal.log(Event.FAILED, f"not started: {error}", {"LOCK": self._options.lock}, echo=True)
            status = FAILED
        except _Abandoned:
            status = self._status or 0
        else:
            self._run_the_job(turn, turn.lease)
            return
        os.close(self._start_pipe)
        self._send_final_status(status)
        with suppress(ChildProcessError):  # or it would be left as a zombie where init collects none
            os.waitpid(self._job, 0)

    def _owner_fields(self, wrapper: ProcessIdentity) -> dict[str, object]:
        return {
            "pid": self._job,
            "start_ticks": processes.start_ticks(self._job) if machine.proc_is_ours() else None,
            **({"children": "ignore"} if self._options.children == "ignore" else {}),
            "keeper_pid": os.getpid(),
            "keeper_start_ticks": processes.start_ticks("self"),
            "wrapper_pid": wrapper.pid,
            "wrapper_start_ticks": wrapper.start_ticks,
            "command": self._options.command[0][:500],  # anyone can read a lock, and an argument may be a password
        }

    def _collect_children(self) -> None:
        with suppress(ChildProcessError):
            while True:
                pid, status = os.wait()
                if pid == self._job and self._status is None:
                    self._note_the_end_of_the_main_process(os.waitstatus_to_exitcode(status))
                self._changed.set()
        self._have_all_ended = True
        self._changed.set()

    def _note_the_end_of_the_main_process(self, code: int) -> None:
        if code < 0:
            self._channel.send(KeeperMessage.JOB_KILLED, -code)
        self._was_stopped = self._channel.is_term_sent
        self._status = code if code >= 0 else 128 - code
        # Last, since the other thread acts on it at once.
        self._has_exited_by_itself = code >= 0 and not self._was_stopped
        self._channel.send(KeeperMessage.JOB_EXITED, self._status)

    def _sleep(self, seconds: float) -> None:
        if self._changed.wait(max(seconds, 0)):
            self._changed.clear()

    def _wait_between_tries(self, seconds: float) -> None:
        self._sleep(seconds)
        # A run that is suspended must not take the lock. Without a wait, we may have it already.
        is_wanted = self._channel.wait_for_the_wrapper() if seconds else self._channel.has_a_wrapper()
        if self._status is not None or not is_wanted:
            raise _Abandoned
        if _has_stop_file(self._options.stop_file):
            raise _StopFileFound

    def _run_the_job(self, turn: Turn, lease: Lease) -> None:
        self._log.create_counts_file()
        self._has_started = True
        self._share_the_deadline(lease)
        began = machine.uptime()
        self._channel.times_out = began + (self._options.timeout or inf)
        if not lease.why_lost():
            with suppress(BrokenPipeError):
                os.write(self._start_pipe, os.fsencode(lease.path))
        os.close(self._start_pipe)
        self._log.write_in_background(Event.STARTED, f"started as PID {self._job}", {"JOB_PID": self._job})
        outcome, why = self._supervise(turn, lease, began)
        self._finish(turn, outcome, why, machine.uptime() - began)

    def _finish(self, turn: Turn, outcome: str, why: str, took: float) -> None:
        """Release the lock, log the end, and let the wrapper exit. `why` is empty unless we stopped something."""
        lease = turn.lease
        ending = f"was stopped ({why})"
        may_have_run_unlocked = outcome == "lock-lost" and not self._has_sent_status
        if not (self._was_stopped or may_have_run_unlocked):  # the run's result is that of its main process
            outcome = "exited"
            ending = f"exited with status {self._status}"
            if why:
                ending += f", and what it left running was stopped ({why})"
        status = {"timeout": TIMED_OUT, "lock-lost": FAILED}.get(outcome, self._status or 0)
        if why:
            journal.complain(f"{lease.path}: the job was stopped: {why}")
        try:
            turn.end(RunResult(outcome, status, took))
        except LockError as error:
            journal.log(Event.FAILED, str(error), {"LOCK": lease.path}, echo=True)
            if status == 0 and not self._has_sent_status:
                status = FAILED
            ending += ", but its lock was not released"
        fields = {"JOB_PID": self._job, "DURATION": round(took, 3), "EXIT_STATUS": status, "OUTCOME": outcome}
        self._log.finish(f"{ending} after {duration(took)}", fields, failed=bool(status or why))
        self._send_final_status(status)

    def _share_the_deadline(self, lease: Lease) -> None:
        if self._has_started:  # until then the wrapper has nothing to stop
            self._channel.lease_ends = machine.uptime() + lease.time_left()

    def _is_over(self) -> bool:
        """Return whether the job has ended. After a kill, even a daemon may be the work itself."""
        return self._have_all_ended or (self._has_exited_by_itself and not self._background_work.is_running())

    def _supervise(self, turn: Turn, lease: Lease, began: float) -> tuple[str, str]:
        """Wait for the job's end, or stop it. Return the outcome, and why it was stopped."""
        main_ended = inf
        while True:
            now = machine.uptime()
            is_over = self._is_over() or (self._status is not None and self._options.children == "ignore")
            if why := lease.why_lost():
                self._stop(lease)
                return "lock-lost", why
            if is_over and not self._was_stopped:
                return "exited", ""
            if now >= self._channel.times_out:
                self._stop(lease)
                return "timeout", f"it ran past its timeout of {duration(self._options.timeout or 0)}"
            if is_over:  # the wrapper went by the lease as it last heard of it
                return "lock-lost", "its heartbeat came too late"
            seconds = min(lease.time_left(), self._channel.times_out - now, 1.0)
            if self._status is not None:
                main_ended = min(main_ended, now)
                seconds = min(seconds, 0.01 + (now - main_ended) / 4)  # no event tells when one becomes a daemon
                if now >= main_ended + _WAIT_FOR_STRAGGLERS and not (self._has_sent_status or self._was_stopped):
                    self._let_the_caller_go(turn, RunResult("exited", self._status, main_ended - began))
            self._sleep(seconds)

    def _let_the_caller_go(self, turn: Turn, result: RunResult) -> None:
        """As with flock(1), the caller need not wait for what runs on in the background."""
        turn.note_result(result, within=min(turn.lease.time_left(), 1.0))
        self._send_final_status(result.status)
        os.dup2(1, 2)

    def _stop(self, lease: Lease) -> None:
        """Send TERM, then KILL. A lost lock cuts the grace short, since another job may soon start."""
        kill_at = time.monotonic() + self._options.kill_after
        if not self._channel.is_term_sent:
            self._channel.note_term_sent()
            process_tree.send_signal(signal.SIGTERM, self._pids_to_stop())
        while not self._is_over():
            now = time.monotonic()
            if lease.why_lost():
                lapsed = lease.time_left() <= 0
                grace = lease.time_left() + lease.ttl * LOSS_GRACE if lapsed else _TAKEN_GRACE
                kill_at = min(kill_at, now + grace)
            if now >= kill_at:
                process_tree.send_signal(signal.SIGKILL, self._pids_to_stop())
            self._sleep(0.01 if now < kill_at + 1 else 0.5)

    def _pids_to_stop(self) -> set[int]:
        return self._background_work.pids() if self._has_exited_by_itself else process_tree.members()

    def _send_final_status(self, status: int) -> None:
        """Let the wrapper exit."""
        if not self._has_sent_status:
            self._has_sent_status = True
            self._channel.send(KeeperMessage.FINAL_STATUS, status)


def _has_stop_file(stop_file: str) -> bool:
    """Like PAUSE, in a sticky directory a stop file counts only for those whose files its owner could remove."""
    try:
        file = snapshots.describe(os.lstat(stop_file))
        return own_files.counts(os.stat(os.path.dirname(stop_file) or "."), file, os.geteuid())
    except (FileNotFoundError, NotADirectoryError):
        return False
    except OSError as error:
        raise LockError(f"cannot look for {stop_file}: {error.strerror}") from error
