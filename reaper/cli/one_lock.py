"""What the commands on one lock share: finding it, asking, and who is at the keyboard."""

from __future__ import annotations

import os
import pwd
import sys
from argparse import Namespace
from contextlib import suppress

from reaper import journal
from reaper.cli import options
from reaper.cli.parsing import Parser
from reaper.expected_runs import JobRecord, job_records
from reaper.gate import reading
from reaper.linux import machine, mounts
from reaper.linux.directory import Directory
from reaper.metrics import MetricsFile, measure
from reaper.model import Config, Outcome, Rule, Watch
from reaper.status import wording
from reaper.status.summary import Summary
from reaper.sweep.nominating import Order
from reaper.sweep.reap_log import OnReap
from reaper.sweep.walk import Access, Sweep
from reaper.text import printable
from reaper.watches import rules
from reaper.watches.rules import Located


def add_to(parser: Parser, optional: bool = False) -> None:
    parser.add_argument("lock", metavar="LOCK", nargs="?" if optional else None, help="the lock file or directory")
    options.add_to(parser, timeout=False)


def locate(parser: Parser, args: Namespace) -> Located:
    config = options.load_or_exit(parser, args, needs_watches=False) if options.names_a_config(args) else Config()
    directory, name = os.path.split(os.path.abspath(args.lock))
    if not args.lock or not name:
        parser.error("LOCK must be the path of a lock")
    if is_a_watch(config, os.path.join(directory, name)):
        parser.exit(1, f"reaper: {printable(args.lock)} is a watched directory, not a lock; see `reaper status`\n")
    return locate_in(config, directory, name, options.rule_of(args))


def is_a_watch(config: Config, path: str) -> bool:
    return mounts.origin(os.path.realpath(path), mounts.table().values()) in rules.origins(config).values()


def locate_in(config: Config, directory: str, name: str, default: Rule) -> Located:
    """A lock that no rule covers is judged as its program's, if that is known."""
    usual = reading.usual_format(os.path.realpath(directory), name) if default.format == "auto" else default.format
    return rules.locate(config, directory, name, default._replace(format=usual))


def sweep_one(sweep: Sweep, located: Located) -> list[Outcome]:
    """Empty if there is no such lock."""
    outcomes = [outcome for batch in sweep.run([located.relative]) for outcome in batch]
    if not outcomes and sweep.visit.root.lstat(located.relative):
        raise OSError("it is on another mount than its watch; give it a watch of its own")
    return outcomes


def carry_out(
    watch: Watch, config: Config, orders: dict[str, Order], access: Access, on_reap: OnReap | None = None
) -> list[Outcome]:
    """With Access.READ, this only tells what would come of them."""
    with Sweep(watch, config, access, on_reap) as sweep:
        sweep.orders, sweep.user = orders, who()
        relative_paths = [path.removeprefix(sweep.visit.root.prefix) for path in orders]
        return [outcome for batch in sweep.run(relative_paths) for outcome in batch]


def job_of(lock: str, sweep: Sweep) -> JobRecord | None:
    parent, name = os.path.split(os.path.abspath(lock))
    with Directory.open(parent) as directory:
        return job_records.read(directory, name, sweep.visit.clock(), None)


def complain(lock: str, error: OSError) -> int:
    missing = isinstance(error, FileNotFoundError)
    journal.complain(f"{lock}: {'there is no such lock, so it blocks nothing' if missing else wording.cause(error)}")
    return 1


def ask(question: str) -> str:
    print(printable(f"{question} [y/N] "), end="", flush=True)
    answer = sys.stdin.buffer.readline(100) if sys.stdin else b""
    if not (answer and os.isatty(0)):
        print()
    if not answer:
        return "no answer; --yes skips the question"
    return "" if answer.strip().lower() in (b"y", b"yes") else "you said no"


def who() -> str:
    """The user, and under sudo or su also the person who logged in."""
    user = user_name(os.getuid())
    person = os.environ.get("SUDO_USER") if os.getuid() == 0 else None
    with suppress(OSError, ValueError, KeyError):
        person = person or pwd.getpwuid(int(machine.read("/proc/self/loginuid"))).pw_name
    return f"{person} as {user}" if person and person != user else user


def user_name(uid: int) -> str:
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return f"uid {uid}"


def count_in_metrics(config: Config, outcomes: dict[str, list[Outcome]]) -> None:
    """The daemon does not see a removal by hand."""
    summaries = {watch: Summary() for watch in outcomes}
    for watch, summary in summaries.items():
        summary.count_events(outcomes[watch])
    if config.metrics_file and any(summary.reaps for summary in summaries.values()):
        try:
            MetricsFile(config.metrics_file, config.file).add(measure(summaries, 0))
        except OSError as error:
            journal.complain(f"{config.metrics_file}: cannot count this in the metrics: {error.strerror}")
