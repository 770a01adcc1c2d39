"""`reaper run`: three processes, so that killing any one of them cannot let a second job in.

- The wrapper, which the caller sees, only passes on signals, the terminal and the exit status.
- Its child, the keeper (keeper.py), takes the lock and stays until all its descendants have ended.
- The keeper's child is the job. It has a process group of its own, and waits at a gate until the lock is taken.
"""

from __future__ import annotations

import errno
import fcntl
import os
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

from reaper.jobs import tree
from reaper.jobs.keeper import FAILED, NEWS_SIZE, Keeper, News, Plan
from reaper.linux import machine
from reaper.report import journal

_KEEPER_PATIENCE = 20.0  # longer than a release usually takes
_FORWARDED = {
    signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM,
    signal.SIGTSTP, signal.SIGCONT, signal.SIGWINCH,
}  # fmt: skip


def run(plan: Plan) -> int:
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if it is ignored, there is no status to wait for
    watched = {number for number in _FORWARDED if signal.getsignal(number) != signal.SIG_IGN} | {signal.SIGIO}
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, watched | {signal.SIGTTOU})
    counts_file = os.path.join(os.environ.get("TMPDIR") or "/tmp", f"reaper-counts-{os.urandom(8).hex()}")
    while (fd := os.open(os.devnull, os.O_RDWR)) <= 2:
        pass  # or our pipes would stand in for the standard streams that the caller closed
    os.close(fd)
    inherited, own_group = tree.members(), os.getpgrp()  # as after `helper & exec reaper run`
    tree.adopt_orphans()  # in case the keeper dies
    news, news_writer = os.pipe()

    def keep() -> None:
        tree.adopt_orphans()
        gate, gate_opener = os.pipe()
        job = _fork(lambda: _become_job(plan, gate, counts_file, mask, own_group), close=[gate_opener, news_writer])
        os.close(gate)
        Keeper(plan, job, gate_opener, news_writer, counts_file).run()

    _fork(keep, close=[news])
    os.close(news_writer)
    status = _attend(news, watched)
    if status is not None:
        return status
    while tree.send(signal.SIGKILL, spared=inherited):  # nobody keeps the heartbeat going any more
        time.sleep(0.01)
    with suppress(OSError):
        os.unlink(counts_file)
    journal.complain(f"the keeper of {plan.lock} died, so its job was stopped")
    return FAILED


def _fork(body: Callable[[], object], close: list[int]) -> int:
    pid = os.fork()
    if pid:
        with suppress(OSError):  # both sides do this, so that neither has to wait for the other
            os.setpgid(pid, pid)
        return pid
    status = FAILED
    try:
        os.setpgid(0, 0)
        for fd in close:
            os.close(fd)
        body()
        status = 0
    except Exception as error:
        journal.complain(f"internal error: {error!r}")
    finally:
        os._exit(status)


def _become_job(
    plan: Plan, gate: int, counts_file: str, mask: set[int | signal.Signals], wrappers_group: int
) -> NoReturn:
    # Undo what Python did at start: it handles or ignores these signals, and may have set LC_CTYPE.
    if signal.getsignal(signal.SIGINT) != signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    environment = dict(os.environb)
    with suppress(OSError):
        given = (item.partition(b"=") for item in machine.read("/proc/self/environ").split(b"\0"))
        environment = {name: value for name, _, value in given if name}
    environment[b"REAPER_COUNTS"] = os.fsencode(counts_file)
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    environment[b"REAPER_LOCK"] = os.read(gate, 4096)
    if not environment[b"REAPER_LOCK"]:
        os._exit(0)
    if os.isatty(0) and os.isatty(1):  # in a pipeline, the terminal stays with the others until the job asks for it
        _pass_terminal(wrappers_group, os.getpid())
    try:
        try:
            os.execvpe(plan.command[0], plan.command, environment)
        except OSError as error:
            if error.errno != errno.ENOEXEC:
                raise
            os.execve("/bin/sh", ["sh", "-c", 'exec "$@"', "sh", *plan.command], environment)  # a script without #!
    except (OSError, ValueError) as error:
        missing = isinstance(error, (FileNotFoundError, ValueError))
        journal.complain(f"{plan.command[0]}: {'command not found' if missing else getattr(error, 'strerror', '')}")
        os._exit(127 if missing else 126)


def _attend(news: int, watched: set[signal.Signals]) -> int | None:
    """Stand in for the job until the keeper says how to exit. None if the keeper has died."""
    first = os.read(news, NEWS_SIZE)
    if not first:
        return None
    job, own_group, had_terminal, status = News.unpack(first)[1], os.getpgrp(), False, None
    fcntl.fcntl(news, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(news, fcntl.F_SETFL, os.O_ASYNC)  # SIGIO tells of news
    while True:
        while machine.readable([news], 0):
            if not (message := os.read(news, NEWS_SIZE)):
                _pass_terminal(job, own_group)
                return None
            kind, number = News.unpack(message)
            if kind is News.STOPPED and number in (signal.SIGTTIN, signal.SIGTTOU) and _pass_terminal(own_group, job):
                os.killpg(job, signal.SIGCONT)
            elif kind is News.STOPPED:
                if number != signal.SIGSTOP and _foreground() is not None:  # Ctrl-Z, or reading in the background
                    had_terminal = _pass_terminal(job, own_group)
                    os.killpg(own_group, signal.SIGSTOP)
            else:
                _pass_terminal(job, own_group)
                status = number
                if kind is News.ANSWER:
                    return status
        if status is None:
            number = signal.sigwait(watched)
            if number == signal.SIGCONT and had_terminal:
                _pass_terminal(own_group, job)
            if number != signal.SIGIO:
                with suppress(OSError):
                    os.killpg(job, number)
        elif not machine.readable([news], _KEEPER_PATIENCE) and status > 128:
            return status  # we were told to end, and the keeper is stuck on a hung mount


def _foreground() -> int | None:
    try:
        with open("/dev/tty", "rb", buffering=0) as terminal:
            return os.tcgetpgrp(terminal.fileno())
    except OSError:
        return None


def _pass_terminal(giver: int, taker: int) -> bool:
    if _foreground() != giver:
        return False
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTTOU})
    with suppress(OSError), open("/dev/tty", "rb", buffering=0) as terminal:
        os.tcsetpgrp(terminal.fileno(), taker)
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    return True
