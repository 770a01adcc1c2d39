"""The command line. Each command is a module with `main(arguments)`, imported only when it is the one asked for."""

from __future__ import annotations

import gc
import io
import os
import sys
from importlib import import_module
from typing import NoReturn

from reaper.cli.parsing import COMMANDS
from reaper.journal import complain

_CONFIG_FLAGS = ("-c", "--config", "-w", "--watch")
_CONFIG_FLAGS_WITH_A_VALUE = ("-c", "--config=", "-w", "--watch=")


def main() -> NoReturn:
    gc.set_threshold(50_000)  # imports, sweeps and scripts make many small objects and few cycles
    _fill_closed_streams()
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    try:
        status = _dispatch(sys.argv[1:])
        sys.stdout.flush()
    except KeyboardInterrupt:
        status = 130
    except BrokenPipeError:
        status = 1
    except OSError as error:
        complain(f"{error.filename}: {error.strerror}" if error.filename else error.strerror or str(error))
        status = 1
    # Without the interpreter's own shutdown, which takes time and can wait for a thread that a hung mount holds.
    os._exit(status)


def _fill_closed_streams() -> None:
    """Open /dev/null in place of a closed standard stream, or our next file would get its number and its text.

    The stand-ins close at an exec, so the job of `reaper run` gets the streams as its caller left them.
    """
    fd = os.open(os.devnull, os.O_RDONLY)
    while fd <= 2:
        fd = os.open(os.devnull, os.O_RDONLY)
    os.close(fd)
    if sys.stdout is None:
        sys.stdout = open(os.devnull, "w")  # noqa: SIM115
    if sys.stderr is None:
        # Its descriptor is read-only, so a flush still fails. A reap must not count as logged when nobody heard of it.
        sys.stderr = open(2, "w", closefd=False)  # noqa: SIM115


def split_command(arguments: list[str]) -> tuple[str, list[str]]:
    """Return the command and its arguments. `-c` and `-w` may come before it, as in `reaper -c FILE status`."""
    at = 0
    while at < len(arguments):
        word = arguments[at]
        if word in COMMANDS:
            return word, arguments[:at] + arguments[at + 1 :]
        if word in _CONFIG_FLAGS:
            at += 2
        elif word.startswith(_CONFIG_FLAGS_WITH_A_VALUE):
            at += 1
        else:
            break
    return "watch", arguments


def _dispatch(words: list[str]) -> int:
    command, arguments = split_command(words)
    if command == "watch" and "--once" in arguments:
        from reaper.linux import kernel_locks

        kernel_locks.read_the_table_ahead()
    if command == "run":  # bash stops a script at Ctrl-C only if its command dies of that signal
        import signal

        if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            signal.signal(signal.SIGINT, signal.SIG_DFL)
    try:
        status: int = import_module(f"reaper.cli.{command}").main(arguments)
    except SystemExit as exit_request:  # from argparse; Python would exit with 120 if it could not flush the message
        status = int(exit_request.code or 0)
    return status
