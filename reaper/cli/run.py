"""`reaper run`: run a command while holding a lock."""

from __future__ import annotations

import argparse
import os
from math import inf

from reaper.cli.parsing import Parser, explained
from reaper.run import wrapper
from reaper.run.keeper import RunOptions
from reaper.run.lease import MIN_TTL
from reaper.run.turn import MAX_SLOTS, LockOptions
from reaper.text import duration, parse_duration

_DESCRIPTION = "Runs COMMAND while holding a lock that carries its owner and a heartbeat: one at a time, across hosts."
_EXAMPLES = """\
example:
  reaper run --lock /mnt/locks/import.lock --min-interval 50s --expect-every 10m -- php import.php

A job adds counts to its last log entry with:  echo processed=12 >> "$REAPER_COUNTS"

exit status: the command's; 0 if busy, too soon or stopped; 2 bad usage; 124 timed out;
  125 the lock was lost, or could not be taken or released; 126 cannot be run; 127 not found"""


def _parse_exit_status(text: str) -> int:
    if not (text.isdecimal() and int(text) <= 255):
        raise ValueError(f"{text!r} is not an exit status from 0 to 255")
    return int(text)


def _parse_slots(text: str) -> int:
    if not (text.isdecimal() and len(text) < 9 and 1 <= int(text) <= MAX_SLOTS):
        raise ValueError(f"{text[:60]!r} is not a whole number from 1 to {MAX_SLOTS}")
    return int(text)


def _parse_wait(text: str) -> float:
    return inf if text.strip().lower() == "forever" else parse_duration(text)


def parser() -> Parser:
    parser = Parser("run", "reaper run --lock PATH [options] -- COMMAND [ARGUMENT ...]", _DESCRIPTION, _EXAMPLES)
    add = parser.add_argument
    add("--lock", metavar="PATH", required=True, action="append", help="the lock file, in a directory that exists")
    add("--mkdir", action="store_true", help="create that directory; not if it could be a missing mount")
    for flag, default, meaning in (
        ("--ttl", "5m", "how long other hosts wait for a heartbeat (default 5m)"),
        ("--wait", "0", "wait this long for a busy lock, or `forever` (default: skip at once)"),
        ("--min-interval", "0", "skip if a run began on any host less than this long ago"),
        ("--expect-every", "0", "report the job as overdue once it has not succeeded for this long"),
        ("--timeout", "0", "end the job and its children after this long (default never)"),
        ("--kill-after", "5s", "time between TERM and KILL (default 5s)"),
    ):
        parse = _parse_wait if flag == "--wait" else parse_duration
        add(flag, metavar="DURATION", type=explained(parse), default=default, help=meaning)
    add("--slots", metavar="N", type=explained(_parse_slots), default=1, help="let this many run at once (default 1)")
    children = "ignore: the lock ends with the main process, as with flock -o (default wait)"
    add("--children", metavar="wait|ignore", type=str.lower, choices=("wait", "ignore"), default="wait", help=children)
    add(
        "--busy-exit",
        metavar="N",
        type=explained(_parse_exit_status),
        default=0,
        help="exit status when busy or too soon",
    )
    add("--stop-file", metavar="PATH", help="no job starts while it exists (default: STOP by the lock)")
    add("--log", metavar="FILE", help="also append the log entries here, as JSON lines")
    add("-c", "--config", metavar="FILE", help="the config by which to judge a lock that is in the way")
    add("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    return parser


def main(arguments: list[str]) -> int:
    command_line = parser()
    args = command_line.parse_args(arguments)
    command = args.command[1:] if args.command[:1] == ["--"] else args.command
    if not command:
        command_line.error("no command to run; put it after --")
    if args.ttl < MIN_TTL:
        command_line.error(f"--ttl must be at least {duration(MIN_TTL)}")
    if len(args.lock) > 1:
        command_line.error("--lock is given twice; for two locks, put one `reaper run` inside another")
    if os.path.basename(args.lock[0]) in ("", ".", "..", "STOP"):
        command_line.error("--lock needs the path of a lock file, like /run/lock/import.lock")
    if args.config is not None:
        from reaper.config import ConfigError, files

        try:
            files.load(args.config)
        except ConfigError as error:
            command_line.refuse(str(error))
    lock = os.path.abspath(args.lock[0])
    lock_options = LockOptions(
        lock,
        args.ttl,
        slots=args.slots,
        min_interval=args.min_interval or None,
        expect_every=args.expect_every or None,
        mkdir=args.mkdir,
        config=args.config,
    )
    options = RunOptions(
        lock_options,
        command,
        wait=args.wait,
        timeout=args.timeout or None,
        kill_after=args.kill_after,
        busy_exit=args.busy_exit,
        stop_file=args.stop_file or os.path.join(os.path.dirname(lock), "STOP"),
        log=args.log,
        children=args.children,
    )
    return wrapper.run(options)
