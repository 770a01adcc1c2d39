"""What the commands on one lock share: finding it, asking, and who is at the keyboard."""

from __future__ import annotations

import os
import pwd
import sys
from argparse import Namespace
from contextlib import suppress

from reaper import journal
from reaper.cli import job_names, options
from reaper.cli.parsing import Parser
from reaper.linux import machine
from reaper.metrics import MetricsFile, measure
from reaper.model import Config, Watch
from reaper.status import wording
from reaper.status.lock_status import LockStatus
from reaper.status.watch_status import WatchStatus
from reaper.sweep.nominating import Order
from reaper.sweep.reap_log import OnReap
from reaper.sweep.walk import Access, Sweep
from reaper.text import printable
from reaper.watches.rules import is_a_watch


def add_to(parser: Parser, optional: bool = False) -> None:
    parser.add_argument(
        "lock", metavar="LOCK", nargs="?" if optional else None, help="a job's name, or the path of its lock"
    )
    options.add_to(parser, timeout=False)


def config_and_path(parser: Parser, args: Namespace, is_for_a_change: bool) -> tuple[Config, str]:
    config = options.load_or_exit(parser, args, needs_watches=False) if options.names_a_config(args) else Config()
    path = job_names.path_for(parser, config, args.lock, is_for_a_change)
    if not args.lock or not os.path.basename(path):
        parser.error("LOCK must be the path of a lock")
    if is_a_watch(config, path):
        parser.exit(1, f"reaper: {printable(args.lock)} is a watched directory, not a lock; see `reaper status`\n")
    return config, path


def carry_out(
    watch: Watch, config: Config, orders: dict[str, Order], access: Access, on_reap: OnReap | None = None
) -> list[LockStatus]:
    """With Access.READ, this only tells what would come of the orders."""
    with Sweep(watch, config, access, on_reap=on_reap, orders=orders, user=who()) as sweep:
        relative_paths = [path.removeprefix(sweep.visit.root.prefix) for path in orders]
        return [lock for batch in sweep.run(relative_paths) for lock in batch]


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


def count_in_metrics(config: Config, locks_by_watch: dict[str, list[LockStatus]]) -> None:
    """The daemon does not see a removal by hand."""
    watches = [WatchStatus.unswept(path) for path in locks_by_watch]
    for watch in watches:
        watch.removals.add(locks_by_watch[watch.path])
    if config.metrics_file and any(watch.removals.reaps for watch in watches):
        try:
            MetricsFile(config.metrics_file, config.file).add(measure(watches, 0))
        except OSError as error:
            journal.complain(f"{config.metrics_file}: cannot count this in the metrics: {error.strerror}")
