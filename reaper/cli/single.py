"""What `explain` and `clear` share: the one lock that the admin names."""

from __future__ import annotations

import os
from argparse import Namespace

from reaper import formats
from reaper.cli import options
from reaper.cli.parsing import Parser
from reaper.linux import mounts
from reaper.linux.directory import Directory
from reaper.model import Config, JobRecord, Outcome, Rule
from reaper.report import journal, wording
from reaper.sweep import job_records, rules
from reaper.sweep.rules import Located
from reaper.sweep.walk import Sweep
from reaper.text import printable


def add_to(parser: Parser) -> None:
    parser.add_argument("lock", metavar="LOCK", help="the lock file or directory")
    options.add_to(parser, timeout=False)


def locate(parser: Parser, args: Namespace) -> Located:
    config = options.load_or_exit(parser, args, needs_watches=False) if options.names_a_config(args) else Config()
    directory, name = os.path.split(os.path.abspath(args.lock))
    if not args.lock or not name:
        parser.error("LOCK must be the path of a lock")
    origin = mounts.origin(os.path.join(os.path.realpath(directory), name), mounts.table().values())
    if origin in rules.origins(config).values():
        parser.exit(1, f"reaper: {printable(args.lock)} is a watched directory, not a lock; see `reaper status`\n")
    return locate_in(config, directory, name, options.rule_of(args))


def locate_in(config: Config, directory: str, name: str, default: Rule) -> Located:
    """A lock that no rule covers is judged as its program's, if that is known."""
    usual = formats.format_for(os.path.realpath(directory), name) if default.format == "auto" else default.format
    return rules.locate(config, directory, name, default._replace(format=usual))


def sweep_one(sweep: Sweep, located: Located) -> list[Outcome]:
    """Empty if there is no such lock."""
    outcomes = [outcome for batch in sweep.run([located.relative]) for outcome in batch]
    if not outcomes and sweep.visit.root.lstat(located.relative):
        raise OSError("it is on another mount than its watch; give it a watch of its own")
    return outcomes


def job_of(lock: str, sweep: Sweep) -> JobRecord | None:
    parent, name = os.path.split(os.path.abspath(lock))
    with Directory.open(parent) as directory:
        return job_records.read(directory, name, sweep.visit.clock(), None)


def complain(lock: str, error: OSError) -> int:
    missing = isinstance(error, FileNotFoundError)
    journal.complain(f"{lock}: {'there is no such lock, so it blocks nothing' if missing else wording.cause(error)}")
    return 1
