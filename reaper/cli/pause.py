"""`reaper pause`: stop the reaping of one lock or of a directory, on every host."""

from __future__ import annotations

import os
from argparse import Namespace

from reaper import formats, journal
from reaper.cli import job_names, one_lock, options
from reaper.cli.parsing import Parser, explained
from reaper.config.keys import positive_duration
from reaper.journal import Event
from reaper.linux import mounts
from reaper.linux.directory import Directory
from reaper.model import PAUSE, Config, Rule
from reaper.state import writing
from reaper.state.own_files import JOB, PAUSED
from reaper.status import wording
from reaper.text import duration, printable
from reaper.watches import rules

_EXAMPLES = """\
example:
  reaper pause /mnt/locks/import.lock --for 2h"""


def parser() -> Parser:
    usage = "reaper pause PATH [--for DURATION] [-c FILE | -w DIR ...]"
    parser = Parser("pause", usage, "Stops the reaping of one lock or of a directory, on every host.", _EXAMPLES)
    lasts = "end by itself after this long (default never)"
    parser.add_argument("--for", dest="seconds", metavar="DURATION", type=explained(positive_duration), help=lasts)
    add_arguments(parser)
    return parser


def add_arguments(parser: Parser) -> None:
    parser.add_argument("path", metavar="PATH", help="a job's name, a lock, or a directory of locks")
    options.add_to(parser, timeout=False)


def find_pause_file(command: Parser, args: Namespace) -> tuple[Config, str, str]:
    """Return the config, and the directory and the name of the file that pauses `args.path`."""
    try:
        options.path_of(args.path)
    except ValueError as error:
        command.error(f"argument PATH: {error}")
    config = options.load_or_exit(command, args, needs_watches=False) if options.names_a_config(args) else Config()
    args.path = job_names.path_for(command, config, args.path, is_for_a_change=True)
    parent, name = os.path.split(args.path)
    is_a_lock = not os.path.isdir(args.path)
    if not is_a_lock and not rules.is_a_watch(config, args.path):
        uncovered = rules.locate(config, parent, name, Rule()).why_unwatched
        is_a_lock = not uncovered or (name != "lock" and Rule().fits(name))
    if is_a_lock:
        return config, parent, PAUSED.name_for(name)
    return config, args.path, PAUSE


def main(arguments: list[str]) -> int:
    command = parser()
    args = command.parse_args(arguments)
    config, parent, pause_file = find_pause_file(command, args)
    if pause_file != PAUSE and not _may_be_a_lock(config, args.path):
        why = "there is no such directory or lock, and no watch would take that name for a lock"
        command.exit(1, f"reaper: {printable(f'{args.path}: cannot pause: {why}')}\n")
    try:
        with Directory.open(parent) as directory:
            writing.write(directory, pause_file, {"for": args.seconds, "user": one_lock.who()})
    except OSError as error:
        journal.complain(f"{parent}: cannot pause: {wording.cause(error)}")
        return 1
    lasts = f"for {duration(args.seconds)}" if args.seconds else "until `reaper resume`"
    journal.log(
        Event.PROBLEM, f"{args.path} is paused {lasts} ({one_lock.who()})", {"LOCK": args.path, "USER": one_lock.who()}
    )
    print(printable(f"paused  {args.path}  {lasts}"))
    if pause_file == PAUSE:
        _warn_of_mounts_below(config, parent)
    return 0


def _may_be_a_lock(config: Config, path: str) -> bool:
    """A lock that is free just now can be paused too, but a misspelt directory must not pass for one."""
    parent, name = os.path.split(path)
    if os.path.lexists(path) or os.path.lexists(f"{parent}/{JOB.name_for(name)}"):
        return True
    if rules.is_a_watch(config, path):
        return False
    if not rules.locate(config, parent, name, Rule()).why_unwatched:
        return True
    return formats.may_name_one_lock(parent, name)


def _warn_of_mounts_below(config: Config, directory: str) -> None:
    table = mounts.table().values()
    own_device, _ = mounts.origin(os.path.realpath(directory), table)
    remote_devices = {mount.device for mount in table if mount.network} - {own_device}
    watches_below, _ = rules.reaching(config, [directory])
    for watch, (device, _) in rules.origins(config).items():
        if watch in watches_below and device in remote_devices:
            journal.complain(f"{watch} is on another mount, where other hosts do not see this pause; pause it too")
