"""Execute the command of `reaper run`, with the signals and the environment that its caller would have given it."""

from __future__ import annotations

import errno
import os
import signal
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import NoReturn

from reaper import journal
from reaper.linux import machine, processes


def ignored_by_the_caller() -> set[int]:
    """Python ignores two signals from its start, and forgets whether they were ignored before.

    A shell passes on all that it ignores, so there the parent tells. Other programs may ignore them for themselves.
    """
    if not machine.proc_is_ours():
        return set()
    ignored = processes.signals(os.getppid(), b"SigIgn") & {signal.SIGPIPE, signal.SIGXFSZ}
    with suppress(PermissionError):
        if ignored and processes.is_a_shell(os.getppid()):
            return ignored
    return set()


def become_the_job(
    command: Sequence[str], start_pipe: int, counts_file: str, blocked: Iterable[int], ignored: set[int]
) -> NoReturn:
    """The lock's path comes through `start_pipe` once the lock is taken. If it closes first, no job starts."""
    if signal.getsignal(signal.SIGINT) != signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    for number in {signal.SIGPIPE, signal.SIGXFSZ} - ignored:
        signal.signal(number, signal.SIG_DFL)
    environment = _callers_environment()
    environment[b"REAPER_COUNTS"] = os.fsencode(counts_file)
    signal.pthread_sigmask(signal.SIG_SETMASK, blocked)
    environment[b"REAPER_LOCK"] = os.read(start_pipe, 4096)
    if not environment[b"REAPER_LOCK"]:
        os._exit(0)
    try:
        _execute(list(command), environment)
    except (OSError, ValueError) as error:
        if isinstance(error, (FileNotFoundError, ValueError)):
            journal.complain(f"{command[0]}: command not found")
            os._exit(127)
        journal.complain(f"{command[0]}: {error.strerror}")
        os._exit(126)


def _callers_environment() -> dict[bytes, bytes]:
    """Return the environment as it was at our start, since Python may have set LC_CTYPE."""
    with suppress(OSError):
        variables = (item.partition(b"=") for item in machine.read("/proc/self/environ").split(b"\0"))
        return {name: value for name, _, value in variables if name}
    return dict(os.environb)


def _execute(command: list[str], environment: dict[bytes, bytes]) -> NoReturn:
    try:
        os.execvpe(command[0], command, environment)
    except OSError as error:
        if error.errno != errno.ENOEXEC:
            raise
    os.execve("/bin/sh", ["sh", "-c", 'exec "$@"', "sh", *command], environment)  # a script without #!
