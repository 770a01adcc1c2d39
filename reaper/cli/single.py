"""Find the rule for one lock that the admin names, and examine it as a sweep would."""

import os
from argparse import Namespace
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

from reaper.cli import options
from reaper.cli.parsing import Parser
from reaper.findings import Action, Judgement, Outcome
from reaper.judge.inspection import Inspector, open_lock
from reaper.judge.owners import Owners
from reaper.judge.visit import Access, Outages, Visit
from reaper.linux import mounts
from reaper.linux.directory import Directory
from reaper.linux.snapshots import Pin
from reaper.rules import Config, Rule, Watch
from reaper.sweep.walk import rule_for, rules_below


class Case(NamedTuple):
    visit: Visit
    directory: Directory
    pin: Pin
    judgement: Judgement
    outcome: Outcome
    uncovered: str  # why no rule applies, if none does


def add_to(parser: Parser) -> None:
    parser.add_argument("lock", metavar="LOCK", help="the lock file or directory")
    options.add_to(parser, timeout=False)


def _rule_in(watch: Watch, parents: list[str], name: str) -> Rule | str:
    rules = watch.rules
    for depth, parent in enumerate(parents, 1):
        if rule_for(rules, parent):
            return f"it lies inside {parent}, which is itself a lock"
        rules = rules_below(rules, depth, parent)
    if rule := rule_for(rules, name):
        return rule
    if not rules:
        return f"the watch on {watch.path} does not reach it: it needs `depth: {len(parents) + 1}`, and no exclude"
    if any(rule.excludes(name) for rule in rules):
        return f"the watch on {watch.path} excludes it"
    patterns = " ".join(pattern for rule in rules for pattern in rule.match)
    return f"its name fits no pattern of the watch on {watch.path} ({patterns}); add one to `match`"


def _locate(config: Config, directory: str, name: str) -> tuple[Watch, list[str], Rule | str]:
    """The watch to look through, the way from there to the lock, and its rule or why it has none."""
    found: tuple[Watch, list[str], Rule | str] = Watch(directory, ()), [], "no watch covers its directory"
    real = os.path.realpath(directory)
    # Those that are spelled like the lock come first, so that another watch's hung mount is not touched.
    for watch in sorted(config.watches, key=lambda w: (not mounts.is_within(directory, w.path), -len(w.path))):
        root = os.path.realpath(watch.path)
        if mounts.is_within(real, root):
            parents = [part for part in real.removeprefix(root).split("/") if part]
            rule = _rule_in(watch, parents, name)
            if isinstance(rule, Rule):
                return watch, parents, rule
            found = found[0], [], rule
    return found


@contextmanager
def examined(parser: Parser, args: Namespace, access: Access) -> Iterator[Case]:
    configured = options.names_a_config(args)
    config = options.load_or_exit(parser, args, needs_watches=False) if configured else Config()
    directory, name = os.path.split(os.path.abspath(args.lock))
    if not args.lock or not name:
        parser.error("LOCK must be the path of a lock")
    watch, parents, found = _locate(config, directory, name)
    rule = found if isinstance(found, Rule) else options.rule_of(args)
    uncovered = "" if isinstance(found, Rule) else found if configured else "there is no config"
    with ExitStack() as stack:
        visit = stack.enter_context(Visit(Watch(watch.path, (rule._replace(dry_run=False),)), config, access))
        directory, pausers = visit.root, visit.pausers + visit.pausers_in(visit.root)
        for parent in parents:
            child = directory.child(parent)
            if child is None:
                parser.exit(1, "reaper: that lock is on another mount than its watch; give it a watch of its own\n")
            directory = stack.enter_context(child)
            pausers += visit.pausers_in(directory)
        lock = open_lock(directory, name, rule)
        stack.enter_context(lock.pin)
        judgement = Inspector(visit, Outages().regain(visit), detailed=True).examine(
            directory, lock, Owners(), pausers, dry=True
        )
        action = Action.WOULD_REAP if judgement.verdict.reap else Action.KEPT
        outcome = Outcome(directory.prefix + name, action, judgement.verdict.reason, judgement)
        yield Case(visit, directory, lock.pin, judgement, outcome, uncovered)
