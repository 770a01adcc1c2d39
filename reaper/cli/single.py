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
from reaper.sweep.rules import origins, rule_for, rules_below
from reaper.sweep.walk import Sweep
from reaper.text import pattern_for, printable


class Located(NamedTuple):
    config: Config
    watch: Watch
    relative: str
    uncovered: str = ""  # why no rule applies, if none does
    excluded: bool = False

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
    table = mounts.table().values()
    device, inside = mounts.origin(os.path.realpath(directory), table)
    roots = origins(config)
    if (device, os.path.join(inside, name)) in roots.values():
        parser.exit(1, f"reaper: {printable(args.lock)} is a watched directory, not a lock; see `reaper status`\n")
    uncovered, excluded = "", options.rule_of(args).excludes(name)
    for watch in sorted(config.watches, key=lambda watch: -len(roots[watch.path][1])):  # as a sweep: innermost first
        if roots[watch.path][0] == device and mounts.is_within(inside, root := roots[watch.path][1]):
            parts = [*filter(None, inside.removeprefix(root).split("/")), name]
            why = _why_uncovered(watch, root, parts[:-1], name)
            if not why:
                return Located(config, watch, "/".join(parts))
            excluded = any(rule.excludes(part) for rule in watch.rules for part in parts[: rule.depth])
            uncovered = why if excluded else uncovered or why
            if excluded:
                break
    uncovered = uncovered or ("no watch covers its directory" if configured else "there is no config")
    rule = options.rule_of(args)._replace(match=(pattern_for(name),), exclude=())
    return Located(config._replace(watches=()), Watch(directory, (rule,)), name, uncovered, excluded)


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
