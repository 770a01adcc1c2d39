"""`reaper run`: three processes, so that killing or stopping any one of them cannot let a second job in.

- The wrapper, which the caller sees, passes on signals and the exit status, and stands in for a keeper that fails.
- Its child, the keeper (keeper.py), takes the lock and holds it until the job has ended. It has a session of its own.
- The keeper's child is the job. It stays in the caller's process group, and waits at a gate until the lock is taken.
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
from reaper.model import Helper
from reaper.run import launching, tree
from reaper.run.channel import Channel, News
from reaper.run.keeper import FAILED, LOSS_GRACE, TIMED_OUT, Keeper, Plan
from reaper.run.remains import Remains
from reaper.run.witness import Witness

_KEEPER_PATIENCE = 20.0  # longer than a release usually takes
_KEEPERS_HEAD_START = 0.25  # or less under a short TTL
_LAST_WORD = 5.0  # for a keeper whose job we had to kill
_FORWARDED = {
    signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM,
    signal.SIGWINCH,
}  # fmt: skip


def run(plan: Plan) -> int:
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if it is ignored, there is no status to wait for
    forwarded = {number for number in _FORWARDED if signal.getsignal(number) != signal.SIG_IGN}
    blocked = signal.pthread_sigmask(signal.SIG_BLOCK, forwarded | {signal.SIGIO})
    ignored, callers_descriptors = launching.ignored_by_the_caller(), _inherited_descriptors()
    counts_file = os.path.join(os.environ.get("TMPDIR") or "/tmp", f"reaper-counts-{os.urandom(8).hex()}")
    strangers = tree.members()  # as after `helper & exec reaper run`
    if os.path.lexists(plan.lock):  # it may have to be judged, and the answer cannot be had once we adopt orphans
        adoption.our_subreaper()
    tree.adopt_orphans()  # in case the keeper dies
    channel, wrapper = Channel(), Helper(os.getpid(), processes.start_ticks("self"))

    def keep() -> None:
        channel.become_the_keepers()
        tree.adopt_orphans()
        remains, (gate, gate_opener) = Remains(), os.pipe()

        def wait_at_the_gate() -> None:
            os.close(gate_opener)
            launching.become_the_job(plan.command, gate, counts_file, blocked, ignored)

        job = _fork(wait_at_the_gate)
        os.close(gate)
        remains.leave_the_marker_to_the_job()
        Keeper(plan, job, gate_opener, channel, remains, counts_file).run(wrapper, callers_descriptors)

    keeper = _fork(keep)
    channel.become_the_wrappers()
    status = _StandIn(plan, keeper, channel, forwarded, strangers).attend()
    if status is None:
        with suppress(OSError):
            os.unlink(counts_file)
        journal.complain(f"the keeper of {plan.lock} died, so its job was stopped")
    return FAILED if status is None else status


def _inherited_descriptors() -> list[int]:
    found = []
    with suppress(OSError):
        for fd in map(int, os.listdir("/proc/self/fd")):
            with suppress(OSError):  # that of the listing itself
                found += [fd] if fd > 2 and os.get_inheritable(fd) else []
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


class _StandIn:
    """Stands in for the job until the keeper says how to exit."""

    def __init__(
        self, plan: Plan, keeper: int, channel: Channel, forwarded: set[signal.Signals], strangers: set[int]
    ) -> None:
        self._plan, self._keeper, self._channel = plan, keeper, channel
        self._forwarded, self._strangers = forwarded, strangers
        self._passed_on: set[int] = set()
        self._shared: set[int] = set()  # the signals that came for our whole process group
        self._fatal: int | None = None  # the one that the job died of
        self._status: int | None = None
        self._is_answered = self._has_keeper_died = False

    def attend(self) -> int | None:
        """None if the keeper has died."""
        while not machine.readable([self._channel.news], 1):
            self._wake_the_keeper()
        first = self._channel.hear()
        if first is None:
            return None
        self._job, self._witness = first[1], Witness(self._forwarded)
        fcntl.fcntl(self._channel.news, fcntl.F_SETOWN, os.getpid())
        fcntl.fcntl(self._channel.news, fcntl.F_SETFL, os.O_ASYNC)  # SIGIO tells of news
        self._while_the_job_runs()
        self._await_the_answer()
        while received := signal.sigtimedwait(self._forwarded or {signal.SIGIO}, 0):
            if self._witness.has_had(received):
                self._shared.add(received.si_signo)
        self._witness.dismiss()
        if self._has_keeper_died:  # nobody keeps the heartbeat going any more
            self._kill_the_job()
            return None
        self._end_as_the_group_did()
        return self._status

    def _take_news(self) -> None:
        while not (self._is_answered or self._has_keeper_died) and machine.readable([self._channel.news], 0):
            news = self._channel.hear()
            if news is None:
                self._has_keeper_died = True
            elif news[0] is News.ROLL_CALL:
                self._channel.answer_the_roll_call()
            elif news[0] is News.KILLED:
                self._note_death(news[1])
            else:
                self._status, self._is_answered = news[1], news[0] is News.ANSWER

    def _while_the_job_runs(self) -> None:
        self._take_news()
        while self._status is None and not self._has_keeper_died:
            seconds = self._enforce_the_limits()
            received = signal.sigtimedwait(self._forwarded | {signal.SIGIO}, seconds)
            if received is None:
                if processes.look(self._job).presence is Presence.EXITED:
                    self._wake_the_keeper()
            elif received.si_signo != signal.SIGIO:
                self._pass_on(received)
            self._take_news()

    def _await_the_answer(self) -> None:
        began = time.monotonic()
        while not (self._is_answered or self._has_keeper_died):
            if not machine.readable([self._channel.news], 1):
                self._wake_the_keeper()
            self._take_news()
            was_told_to_end = self._fatal is not None
            if was_told_to_end and time.monotonic() > began + _KEEPER_PATIENCE:  # the keeper is stuck on a hung mount
                return

    def _pass_on(self, received: signal.struct_siginfo) -> None:
        number = received.si_signo
        if self._witness.has_had(received):
            self._shared.add(number)
            if processes.group_of(self._job) == os.getpgrp():
                return
        self._take_news()
        if self._status is None:  # or its PID may be another's
            self._passed_on.add(number)
            with suppress(OSError):
                os.kill(self._job, number)

    def _note_death(self, number: int) -> None:
        """A shell that dies of a signal leaves its command running, and whoever sent it meant the job."""
        self._fatal = number
        if number in self._passed_on:
            ours = (os.getpgrp(), self._job)
            tree.send(number, {pid for pid in self._the_job() if tree.our_number(pid, b"NSpgid") in ours})

    def _end_as_the_group_did(self) -> None:
        """As flock(1) would have. bash stops a script at Ctrl-C only if its command died of that signal."""
        for number in self._shared & {signal.SIGINT, self._fatal} - {signal.SIGQUIT}:
            signal.signal(number, signal.SIG_DFL)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, {number})
            os.kill(os.getpid(), number)

    def _enforce_the_limits(self) -> float:
        """The keeper does that first, unless it has been stopped. Returns the seconds until there is more to do."""
        channel, loss_grace = self._channel, self._plan.terms.ttl * LOSS_GRACE
        head_start, now = min(_KEEPERS_HEAD_START, loss_grace / 3), machine.uptime()
        wake_at = min(channel.lease_ends, channel.times_out) + head_start
        warn_at = wake_at + head_start
        kill_at = min(channel.lease_ends + loss_grace, channel.times_out + 2 * head_start + self._plan.kill_after)
        if now >= wake_at:
            self._wake_the_keeper()
        if now >= warn_at and not channel.is_job_warned:
            channel.note_warning()
            tree.send(signal.SIGTERM, self._the_job())
        if now >= kill_at:
            self._kill_the_job()
            if not machine.readable([channel.news], _LAST_WORD):
                self._status, self._is_answered = TIMED_OUT if channel.times_out < channel.lease_ends else FAILED, True
            return 0
        # Until the job has started, there are no limits to go by.
        longest = min(1.0, self._plan.terms.ttl / 2, self._plan.timeout or 1.0)
        return min([longest, *(each - now for each in (wake_at, warn_at, kill_at) if each > now)])

    def _wake_the_keeper(self) -> None:
        os.kill(self._keeper, signal.SIGCONT)

    def _the_job(self) -> set[int]:
        ours = (self._keeper, self._witness.pid)
        members = tree.members() - (set(processes.descendants(self._strangers)) if self._strangers else set())
        return {pid for pid in members if tree.our_number(pid, b"NSpid") not in ours}

    def _kill_the_job(self) -> None:
        """A search misses the child of a process that forks and exits meanwhile, but the next one has a new zombie."""
        found_dead = None
        while (job := self._the_job()) != found_dead:
            if tree.send(signal.SIGKILL, job):
                time.sleep(0.01)
            else:
                found_dead = job
