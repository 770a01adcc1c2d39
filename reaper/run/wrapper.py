"""`reaper run`: three processes, so that killing or stopping any one of them cannot let a second job in.

- The wrapper, which the caller sees, passes on signals and the exit status, and stands in for a keeper that fails.
- Its child, the keeper (keeper.py), takes the lock and holds it until the job has ended. It has a session of its own.
- The keeper's child is the job. It stays in the caller's process group, and waits on a pipe until the lock is taken.
"""

from __future__ import annotations

import fcntl
import os
import signal
import time
from collections.abc import Callable
from contextlib import suppress

from reaper import journal
from reaper.linux import adoption, machine, processes
from reaper.linux.processes import Presence
from reaper.model import ProcessIdentity
from reaper.run import job_start, process_tree
from reaper.run.background_work import BackgroundWork
from reaper.run.channel import Channel, KeeperMessage
from reaper.run.keeper import FAILED, LOSS_GRACE, TIMED_OUT, Keeper, RunOptions
from reaper.run.signal_witness import SignalWitness

_LONGEST_WAIT_FOR_KEEPER = 20.0  # longer than a release usually takes
_KEEPERS_HEAD_START = 0.25  # or less under a short TTL
_WAIT_AFTER_KILL = 5.0  # for a keeper whose job we had to kill
_FORWARDED = {
    signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM,
    signal.SIGWINCH,
}  # fmt: skip


def run(options: RunOptions) -> int:
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if it is ignored, there is no status to wait for
    forwarded = {number for number in _FORWARDED if signal.getsignal(number) != signal.SIG_IGN}
    blocked = signal.pthread_sigmask(signal.SIG_BLOCK, forwarded | {signal.SIGIO})
    ignored = job_start.ignored_by_the_caller()
    callers_descriptors = _inherited_descriptors()
    counts_file = os.path.join(os.environ.get("TMPDIR") or "/tmp", f"reaper-counts-{os.urandom(8).hex()}")
    earlier_children = process_tree.members()  # as after `helper & exec reaper run`
    if os.path.lexists(options.lock):  # it may have to be judged, and the answer cannot be had once we adopt orphans
        adoption.our_subreaper()
    process_tree.adopt_orphans()  # in case the keeper dies
    channel = Channel()
    wrapper = ProcessIdentity(os.getpid(), processes.start_ticks("self"))

    def be_the_keeper() -> None:
        channel.keep_keeper_ends()
        process_tree.adopt_orphans()
        background_work = BackgroundWork()
        start_reader, start_writer = os.pipe()

        def be_the_job() -> None:
            os.close(start_writer)
            job_start.become_the_job(options.command, start_reader, counts_file, blocked, ignored)

        job = _fork(be_the_job)
        os.close(start_reader)
        background_work.leave_the_marker_to_the_job()
        Keeper(options, job, start_writer, channel, background_work, counts_file).run(wrapper, callers_descriptors)

    keeper = _fork(be_the_keeper)
    channel.keep_wrapper_ends()
    job = _wait_for_the_jobs_pid(channel, keeper)
    status = None if job is None else _Wrapper(options, keeper, job, channel, forwarded, earlier_children).run()
    if status is None:
        with suppress(OSError):
            os.unlink(counts_file)
        journal.complain(f"the keeper of {options.lock} died, so its job was stopped")
        return FAILED
    return status


def _wait_for_the_jobs_pid(channel: Channel, keeper: int) -> int | None:
    """Return None if the keeper has died."""
    while not machine.readable([channel.messages], 1):
        os.kill(keeper, signal.SIGCONT)
    message = channel.receive()
    if message is None:
        return None
    _, pid = message
    return pid


def _inherited_descriptors() -> list[int]:
    found = []
    with suppress(OSError):
        for fd in map(int, os.listdir("/proc/self/fd")):
            with suppress(OSError):  # that of the listing itself
                if fd > 2 and os.get_inheritable(fd):
                    found.append(fd)
    return found


def _fork(body: Callable[[], object]) -> int:
    pid = os.fork()
    if pid:
        return pid
    status = FAILED
    try:
        body()
        status = 0
    except Exception as error:
        journal.complain(f"internal error: {error!r}")
    finally:
        os._exit(status)


class _Wrapper:
    """Stands for the job before its caller, until the keeper says how to exit."""

    def __init__(
        self,
        options: RunOptions,
        keeper: int,
        job: int,
        channel: Channel,
        forwarded: set[signal.Signals],
        earlier_children: set[int],
    ) -> None:
        self._options = options
        self._keeper = keeper
        self._job = job
        self._channel = channel
        self._forwarded = forwarded
        self._earlier_children = earlier_children
        self._witness = SignalWitness(forwarded)
        self._passed_on: set[int] = set()
        self._group_signals: set[int] = set()  # the signals that came for our whole process group
        self._fatal_signal: int | None = None  # the one that the job died of
        self._status: int | None = None
        self._is_status_final = False
        self._has_keeper_died = False

    def run(self) -> int | None:
        """Return the status to exit with, or None if the keeper has died."""
        fcntl.fcntl(self._channel.messages, fcntl.F_SETOWN, os.getpid())
        fcntl.fcntl(self._channel.messages, fcntl.F_SETFL, os.O_ASYNC)  # SIGIO tells of a message
        self._wait_for_the_job()
        self._wait_for_the_final_status()
        while received := signal.sigtimedwait(self._forwarded or {signal.SIGIO}, 0):
            if self._witness.also_received(received):
                self._group_signals.add(received.si_signo)
        self._witness.dismiss()
        if self._has_keeper_died:  # nobody keeps the heartbeat going any more
            self._kill_the_job()
            return None
        self._end_as_the_group_did()
        return self._status

    def _read_messages(self) -> None:
        while not (self._is_status_final or self._has_keeper_died) and machine.readable([self._channel.messages], 0):
            message = self._channel.receive()
            if message is None:
                self._has_keeper_died = True
                return
            kind, number = message
            if kind is KeeperMessage.PING:
                self._channel.reply_to_ping()
            elif kind is KeeperMessage.JOB_KILLED:
                self._note_death(number)
            else:
                self._status = number
                self._is_status_final = kind is KeeperMessage.FINAL_STATUS

    def _wait_for_the_job(self) -> None:
        self._read_messages()
        while self._status is None and not self._has_keeper_died:
            seconds = self._enforce_the_limits()
            received = signal.sigtimedwait(self._forwarded | {signal.SIGIO}, seconds)
            if received is None:
                if processes.look(self._job).presence is Presence.EXITED:
                    self._wake_the_keeper()
            elif received.si_signo != signal.SIGIO:
                self._pass_on(received)
            self._read_messages()

    def _wait_for_the_final_status(self) -> None:
        began = time.monotonic()
        while not (self._is_status_final or self._has_keeper_died):
            if not machine.readable([self._channel.messages], 1):
                self._wake_the_keeper()
            self._read_messages()
            was_told_to_end = self._fatal_signal is not None
            if (
                was_told_to_end and time.monotonic() > began + _LONGEST_WAIT_FOR_KEEPER
            ):  # the keeper is stuck on a hung mount
                return

    def _pass_on(self, received: signal.struct_siginfo) -> None:
        number = received.si_signo
        if self._witness.also_received(received):
            self._group_signals.add(number)
            if processes.group_of(self._job) == os.getpgrp():
                return
        self._read_messages()
        if self._status is None:  # or its PID may be another's
            self._passed_on.add(number)
            with suppress(OSError):
                os.kill(self._job, number)

    def _note_death(self, number: int) -> None:
        """A shell that dies of a signal leaves its command running, and whoever sent it meant the job."""
        self._fatal_signal = number
        if number in self._passed_on:
            ours = (os.getpgrp(), self._job)
            process_tree.send_signal(
                number, {pid for pid in self._job_pids() if process_tree.our_number(pid, b"NSpgid") in ours}
            )

    def _end_as_the_group_did(self) -> None:
        """Die of the group's signal, like flock(1). bash stops a script at Ctrl-C only if its command died of it."""
        for number in self._group_signals & {signal.SIGINT, self._fatal_signal} - {signal.SIGQUIT}:
            signal.signal(number, signal.SIG_DFL)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, {number})
            os.kill(os.getpid(), number)

    def _enforce_the_limits(self) -> float:
        """Stop the job at its timeout or the end of its lease. Return the seconds until there is more to do.

        The keeper does that first, unless it has been stopped.
        """
        channel = self._channel
        loss_grace = self._options.lock_options.ttl * LOSS_GRACE
        head_start = min(_KEEPERS_HEAD_START, loss_grace / 3)
        now = machine.uptime()
        wake_at = min(channel.lease_ends, channel.times_out) + head_start
        term_at = wake_at + head_start
        kill_at = min(channel.lease_ends + loss_grace, channel.times_out + 2 * head_start + self._options.kill_after)
        if now >= wake_at:
            self._wake_the_keeper()
        if now >= term_at and not channel.is_term_sent:
            channel.note_term_sent()
            process_tree.send_signal(signal.SIGTERM, self._job_pids())
        if now >= kill_at:
            self._kill_the_job()
            if not machine.readable([channel.messages], _WAIT_AFTER_KILL):
                self._status = TIMED_OUT if channel.times_out < channel.lease_ends else FAILED
                self._is_status_final = True
            return 0
        # Until the job has started, there are no limits to go by.
        longest = min(1.0, self._options.lock_options.ttl / 2, self._options.timeout or 1.0)
        return min([longest, *(due - now for due in (wake_at, term_at, kill_at) if due > now)])

    def _wake_the_keeper(self) -> None:
        os.kill(self._keeper, signal.SIGCONT)

    def _job_pids(self) -> set[int]:
        ours = (self._keeper, self._witness.pid)
        members = process_tree.members()
        if self._earlier_children:
            members -= set(processes.descendants(self._earlier_children))
        return {pid for pid in members if process_tree.our_number(pid, b"NSpid") not in ours}

    def _kill_the_job(self) -> None:
        """A search misses the child of a process that forks and exits meanwhile, but the next one has a new zombie."""
        found_dead = None
        while True:
            pids = self._job_pids()
            if pids == found_dead:
                return
            if process_tree.send_signal(signal.SIGKILL, pids):
                time.sleep(0.01)
            else:
                found_dead = pids
