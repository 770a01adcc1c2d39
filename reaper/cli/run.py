"""`reaper run`."""

import argparse
import os

from reaper.cli.parsing import Parser, explained
from reaper.jobs import job
from reaper.jobs.keeper import Plan
from reaper.jobs.lease import MIN_TTL
from reaper.text import duration, parse_duration

_DESCRIPTION = "Runs COMMAND while holding a lock that carries its owner and a heartbeat: one at a time, across hosts."
_EXAMPLES = """\
examples:
  * * * * * reaper run --lock /mnt/locks/import.lock -- php import.php
  reaper run --lock /run/lock/backup.lock --wait 10m --timeout 2h -- ./backup.sh

A job adds counts to its finish record with:  echo processed=12 >> "$REAPER_COUNTS"

exit status: the command's; 0 if busy or stopped; 2 bad usage; 124 timed out;
  125 the lock could not be taken, or was lost; 126 cannot be run; 127 not found"""


def _status(text: str) -> int:
    if not (text.isdecimal() and int(text) <= 255):
        raise ValueError(f"{text!r} is not an exit status from 0 to 255")
    return int(text)


def parser() -> Parser:
    parser = Parser("run", "reaper run --lock PATH [options] -- COMMAND [ARGUMENT ...]", _DESCRIPTION, _EXAMPLES)
    parser.add_argument("--lock", metavar="PATH", required=True, help="the lock file, in a directory that exists")
    for flag, default, meaning in (
        ("--ttl", "5m", "how long other hosts wait for a heartbeat (default 5m)"),
        ("--wait", "0", "wait this long for a busy lock (default: skip at once)"),
        ("--timeout", "0", "end the job and its children after this long (default never)"),
        ("--kill-after", "5s", "time between TERM and KILL (default 5s)"),
    ):
        parser.add_argument(flag, metavar="DURATION", type=explained(parse_duration), default=default, help=meaning)
    parser.add_argument("--busy-exit", metavar="N", type=explained(_status), default=0, help="exit status when busy")
    parser.add_argument("--stop-file", metavar="PATH", help="no job starts while it exists (default: STOP by the lock)")
    parser.add_argument("--log", metavar="FILE", help="also append the records here, as JSON lines")
    parser.add_argument("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    return parser


def main(arguments: list[str]) -> int:
    command_line = parser()
    args = command_line.parse_args(arguments)
    command = args.command[1:] if args.command[:1] == ["--"] else args.command
    if not command:
        command_line.error("no command to run; put it after --")
    if args.ttl < MIN_TTL:
        command_line.error(f"--ttl must be at least {duration(MIN_TTL)}")
    if os.path.basename(args.lock) in ("", ".", "..", "STOP"):
        command_line.error("--lock needs the path of a lock file, like /run/lock/import.lock")
    lock = os.path.abspath(args.lock)
    stop_file = args.stop_file or os.path.join(os.path.dirname(lock), "STOP")
    timeout = args.timeout or None
    return job.run(
        Plan(lock, command, args.ttl, args.wait, timeout, args.kill_after, args.busy_exit, stop_file, args.log)
    )
