"""Find the watch and the rule for one lock that the admin names."""

import os
from argparse import Namespace
from typing import NamedTuple

from reaper import formats
from reaper.cli import options
from reaper.cli.parsing import Parser
from reaper.linux import mounts
from reaper.model import Config, Outcome, Watch
from reaper.report import journal, wording
from reaper.sweep.walk import Sweep, rule_for, rules_below
from reaper.text import pattern_for


class Located(NamedTuple):
    config: Config
    watch: Watch
    relative: str
    uncovered: str = ""  # why no rule applies, if none does

    def sweep(self, sweep: Sweep) -> list[Outcome]:
        outcomes = [outcome for batch in sweep.run([self.relative]) for outcome in batch]
        if not outcomes:
            os.lstat(self.relative, dir_fd=sweep.visit.root.fd)  # raises if it is missing
            raise OSError("it is on another mount than its watch; give it a watch of its own")
        return outcomes


def add_to(parser: Parser) -> None:
    parser.add_argument("lock", metavar="LOCK", help="the lock file or directory")
    options.add_to(parser, timeout=False)


def locate(parser: Parser, args: Namespace) -> Located:
    configured = options.names_a_config(args)
    config = options.load_or_exit(parser, args, needs_watches=False) if configured else Config()
    directory, name = os.path.split(os.path.abspath(args.lock))
    if not args.lock or not name:
        parser.error("LOCK must be the path of a lock")
    real, uncovered = (
        os.path.realpath(directory),
        "no watch covers its directory" if configured else "there is no config",
    )
    # Those that are spelled like the lock come first, so that another watch's hung mount is not touched.
    for watch in sorted(config.watches, key=lambda w: (not mounts.is_within(directory, w.path), -len(w.path))):
        root = os.path.realpath(watch.path)
        if mounts.is_within(real, root):
            parents = [part for part in real.removeprefix(root).split("/") if part]
            if not (uncovered := _why_uncovered(watch, root, parents, name)):
                return Located(config, watch, "/".join([*parents, name]))
    rule = options.rule_of(args)._replace(match=(pattern_for(name),), exclude=())
    return Located(config, Watch(directory, (rule,)), name, uncovered)


def _why_uncovered(watch: Watch, root: str, parents: list[str], name: str) -> str:
    rules = watch.rules
    for depth, parent in enumerate(parents, 1):
        if rule_for(rules, parent) or formats.protection(os.path.join(root, *parents[: depth - 1]), parent):
            return f"it lies inside {parent}, which is itself a lock or protected"
        rules = rules_below(rules, depth, parent)
    if rule_for(rules, name):
        return ""
    if not rules:
        return f"the watch on {watch.path} does not reach it: it needs `depth: {len(parents) + 1}`, and no exclude"
    if any(rule.excludes(name) for rule in rules):
        return f"the watch on {watch.path} excludes it"
    patterns = " ".join(pattern for rule in rules for pattern in rule.match)
    return f"its name fits no pattern of the watch on {watch.path} ({patterns}); add one to `match`"


def complain(lock: str, error: OSError) -> int:
    missing = isinstance(error, FileNotFoundError)
    journal.complain(f"{lock}: {'there is no such lock, so it blocks nothing' if missing else wording.cause(error)}")
    return 1
