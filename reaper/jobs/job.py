"""`reaper run`: three processes, so that killing any one of them cannot let a second job in.

- The job is forked first, into a process group of its own, and waits at a gate.
- The keeper (keeper.py) takes the lock in the job's name, opens the gate, and stays until the whole group has ended.
- The wrapper, which the caller sees, only passes on signals, the terminal and the exit status.
"""

import errno
import os
import signal
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

from reaper.jobs.keeper import FAILED, Keeper, Pipes, Plan
from reaper.jobs.stopping import Family
from reaper.linux import machine
from reaper.linux.machine import readable
from reaper.report import journal

_KEEPER_PATIENCE = 20.0  # longer than a release may take
_FORWARDED = {
    signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM,
    signal.SIGTSTP, signal.SIGCONT, signal.SIGWINCH,
}  # fmt: skip


def run(plan: Plan) -> int:
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if it is ignored, there is no status to wait for
    watched = {number for number in _FORWARDED if signal.getsignal(number) != signal.SIG_IGN} | {signal.SIGCHLD}
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, watched | {signal.SIGTTOU})
    counts_file = os.path.join(os.environ.get("TMPDIR") or "/tmp", f"reaper-counts-{os.urandom(8).hex()}")
    while (fd := os.open(os.devnull, os.O_RDWR)) <= 2:
        pass  # or our pipes would stand in for the standard streams that the caller closed
    os.close(fd)
    gate, gate_opener = os.pipe()
    job = _fork(lambda: _become_job(plan, gate, counts_file, mask), close=[gate_opener])
    os.close(gate)
    status_reader, status_writer = os.pipe()
    answer_reader, answer_writer = os.pipe()
    pipes, job_fd = Pipes(gate_opener, status_reader, answer_writer), os.pidfd_open(job)
    keeper = _fork(lambda: Keeper(plan, job, job_fd, pipes, counts_file).run(), close=[status_writer, answer_reader])
    for fd in (*pipes, job_fd):
        os.close(fd)

    status = _attend(job, keeper, watched)
    with suppress(BrokenPipeError):
        os.write(status_writer, bytes([status]))
    if status > 128 and not readable([answer_reader], _KEEPER_PATIENCE):
        return status  # we were told to end, and the keeper is stuck on a hung mount
    answer = os.read(answer_reader, 8)
    if not answer:
        Family(job).send(signal.SIGKILL)
        with suppress(OSError):
            os.unlink(counts_file)
        journal.complain(f"the keeper of {plan.lock} died, so its job was stopped")
        return FAILED
    return int(answer) if answer.isdigit() else status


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


def _become_job(plan: Plan, gate: int, counts_file: str, mask: set[int | signal.Signals]) -> NoReturn:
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
    environment[b"REAPER_LOCK"] = os.fsencode(plan.lock)
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    if not os.read(gate, 1):
        os._exit(0)
    if os.isatty(0) and os.isatty(1):  # in a pipeline, the terminal stays with the others until the job asks for it
        _pass_terminal(os.getpgid(os.getppid()), os.getpid())
    try:
        try:
            os.execvpe(plan.command[0], plan.command, environment)
        except OSError as error:
            if error.errno != errno.ENOEXEC:
                raise
            os.execve("/bin/sh", ["sh", "-c", 'exec "$@"', "sh", *plan.command], environment)  # a script without #!
    except (OSError, ValueError) as error:
        missing = isinstance(error, FileNotFoundError | ValueError)
        journal.complain(f"{plan.command[0]}: {'command not found' if missing else getattr(error, 'strerror', '')}")
        os._exit(127 if missing else 126)


def _attend(job: int, keeper: int, watched: set[signal.Signals]) -> int:
    """Stand in for the job until it ends. Returns its status as a shell would give it."""
    own_group, keeper_runs, had_terminal = os.getpgrp(), True, False
    while True:
        number = signal.sigwait(watched)
        if number == signal.SIGCONT and had_terminal:
            _pass_terminal(own_group, job)
        if number != signal.SIGCHLD:
            with suppress(OSError):
                os.killpg(job, number)
            continue
        if keeper_runs and (ended := os.waitpid(keeper, os.WNOHANG))[0]:
            keeper_runs = False
            if ended[1]:  # nobody keeps the heartbeat going any more
                Family(job).send(signal.SIGKILL)
        pid, status = os.waitpid(job, os.WNOHANG | os.WUNTRACED)
        if not pid:
            continue
        if not os.WIFSTOPPED(status):
            _pass_terminal(job, own_group)
            code = os.waitstatus_to_exitcode(status)
            return code if code >= 0 else 128 - code
        stop = os.WSTOPSIG(status)
        if stop in (signal.SIGTTIN, signal.SIGTTOU) and _pass_terminal(own_group, job):
            os.killpg(job, signal.SIGCONT)
        elif stop != signal.SIGSTOP and _foreground() is not None:  # Ctrl-Z, or reading in the background
            had_terminal = _pass_terminal(job, own_group)
            os.killpg(own_group, signal.SIGSTOP)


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
