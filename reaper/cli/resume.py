"""`reaper resume`: end the pause of one lock or of a directory."""

from __future__ import annotations

import os

from reaper import journal
from reaper.cli import one_lock, pause
from reaper.cli.parsing import Parser
from reaper.journal import Event
from reaper.linux.directory import Directory
from reaper.model import PAUSE
from reaper.state import writing
from reaper.status import wording
from reaper.text import printable


def parser() -> Parser:
    usage = "reaper resume PATH [-c FILE | -w DIR ...]"
    examples = "example:\n  reaper resume /mnt/locks/import.lock"
    parser = Parser("resume", usage, "Ends a pause, also that of a plain PAUSE file.", examples)
    pause.add_arguments(parser)
    return parser


def main(arguments: list[str]) -> int:
    command = parser()
    args = command.parse_args(arguments)
    config, parent, pause_file = pause.find_pause_file(command, args)
    try:
        with Directory.open(parent) as directory:
            was_paused = writing.delete(directory, pause_file)
            above = [parent, *directory.ancestors]
    except OSError as error:
        journal.complain(f"{parent}: cannot resume: {wording.cause(error)}")
        return 1
    if was_paused:
        journal.log(
            Event.RESOLVED, f"{args.path} is resumed ({one_lock.who()})", {"LOCK": args.path, "USER": one_lock.who()}
        )
    print(printable(f"resumed  {args.path}" if was_paused else f"{args.path} has no pause of its own"))
    if config.file:
        above.append(os.path.dirname(config.file))
    other_pauses = [os.path.join(path, PAUSE) for path in dict.fromkeys(above)]
    for file in filter(os.path.lexists, other_pauses):
        journal.complain(f"{file} is still there, and may pause it too")
    return 0
