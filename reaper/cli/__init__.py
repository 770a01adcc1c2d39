"""The command line. Each command is a module with `main(arguments)`, imported only when it is the one asked for."""

from __future__ import annotations

import io
import os
import sys
from importlib import import_module
from typing import NoReturn

from reaper.cli.parsing import COMMANDS
from reaper.report.journal import complain

_PLACES = ("-c", "--config", "-w", "--watch")


def main() -> NoReturn:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    try:
        status = _dispatch(sys.argv[1:])
        if sys.stdout:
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


def _dispatch(arguments: list[str]) -> int:
    at = 0
    while arguments[at : at + 1] and arguments[at] in _PLACES:  # also `reaper -c FILE status`
        at += 2
    command = "watch"
    if arguments[at : at + 1] and arguments[at] in COMMANDS:
        command = arguments.pop(at)
    if command == "watch" and "--once" in arguments:
        from reaper.linux import kernel_locks

        kernel_locks.read_the_table_ahead()
    if command == "run":  # bash stops a script at Ctrl-C only if its command dies of that signal
        import signal

        if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            signal.signal(signal.SIGINT, signal.SIG_DFL)
    status: int = import_module(f"reaper.cli.{command}").main(arguments)
    return status
