"""`reaper status`: every lock, problems first. It reads the directories itself, and writes nothing."""

from __future__ import annotations

import json
from argparse import Namespace

from reaper import journal
from reaper.alarms import health
from reaper.cli import options, status_tables
from reaper.cli.parsing import Parser, explained
from reaper.linux import mounts
from reaper.model import Action, Config
from reaper.status.lock_status import JobStatus, LockStatus
from reaper.status.problems import Severity
from reaper.status.watch_status import HostStatus
from reaper.sweep.once import SweepOnce
from reaper.sweep.walk import Access
from reaper.text import printable
from reaper.watches import rules

_EXAMPLES = """\
example:
  reaper status /run/lock/myapp

--health exits 0 if all is well, 1 for a stuck or long-held lock, a silent host, a pause or a STOP file,
and 2 for a stale lock that is still there, a crash loop, an overdue job, a blind watch or a bad config."""


def parser() -> Parser:
    usage = "reaper status [--health | --json] [--hosts] [DIR ...] [-c FILE | -w DIR ...]"
    parser = Parser("status", usage, "Shows every lock: who holds it, since when, and what will happen.", _EXAMPLES)
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--health", action="store_true", help="one line and an exit status, for a monitoring system")
    form.add_argument("--json", action="store_true", help="a JSON object per lock, one a line")
    parser.add_argument(
        "--hosts", action="store_true", help="the hosts of each shared directory, in place of the locks"
    )
    where = "only this directory: by the config's rules if it is watched, else as with -w"
    parser.add_argument("directories", metavar="DIR", nargs="*", type=explained(options.path_of), help=where)
    options.add_to(parser)
    return parser


def main(arguments: list[str]) -> int:
    command = parser()
    if "--health" in arguments:
        command.on_refusal = lambda why: _say(Severity.CRITICAL, why)
    args = command.parse_intermixed_args(arguments)
    config, wanted = _narrowed(command, args) if args.directories else (options.load_or_exit(command, args), None)
    once = SweepOnce(config, Access.LEARN, args.timeout, only=wanted)

    def is_shown(watch: str, path: str) -> bool:
        return wanted is None or any(mounts.is_within(path, part) for part in wanted[watch])

    locks = [lock for watch, batch in once.run() for lock in batch if is_shown(watch, lock.path)]
    locks.sort(key=lambda lock: (-lock.severity, lock.path))
    watches = once.watches.values()
    jobs = [job for watch in watches for job in watch.jobs if is_shown(watch.path, job.path)]
    jobs.sort(key=lambda job: -job.severity)
    hosts = [host for watch in watches for host in watch.hosts]
    if args.health:
        severity, line = health.of(locks, jobs, watches, config)
        _say(severity, line)
        return severity
    if args.json:
        objects = map(_host_as_json, hosts) if args.hosts else (*map(_lock_as_json, locks), *map(_job_as_json, jobs))
        for fields in objects:
            print(json.dumps(fields))
    elif args.hosts:
        status_tables.show_hosts(hosts)
    else:
        status_tables.show_locks(locks, watches)
        status_tables.show_jobs(jobs)
    for watch in watches:
        for problem in (*watch.blindness, *watch.problems):
            journal.complain(problem.message)
    return int(any(watch.unreadable for watch in watches) or any(lock.action is Action.FAILED for lock in locks))


def _narrowed(command: Parser, args: Namespace) -> tuple[Config, dict[str, list[str]]]:
    """Return the config, and for each watch to sweep, the parts of it to show."""
    has_config = options.names_a_config(args)
    config = options.load_or_exit(command, args, needs_watches=False) if has_config else Config()
    wanted, unwatched = rules.reaching(config, args.directories)
    if unwatched:
        extra = options.load_or_exit(command, Namespace(**vars(args) | {"watch": unwatched})).watches
        config = config._replace(watches=tuple({watch.path: watch for watch in (*extra, *config.watches)}.values()))
        for watch in extra:
            wanted.setdefault(watch.path, []).append(watch.path)
    if has_config and not (args.health or args.json):
        for path in unwatched:
            journal.complain(f"no watch covers {path}, so nothing there is reaped; it is judged by the defaults")
    return config, wanted


def _rounded(seconds: float | None) -> float | None:
    return None if seconds is None else round(seconds, 3)


def _lock_as_json(lock: LockStatus) -> dict[str, object]:
    return lock.as_json() | {
        "expires_in": _rounded(lock.expires_in),
        "long_held": lock.is_long_held,
        "stuck": lock.is_stuck,
        "held_since": _rounded(lock.held_since),
        "next_step": printable(lock.next_step.text),
    }


def _job_as_json(job: JobStatus) -> dict[str, object]:
    return job.as_json() | {
        "expires_in": None,
        "long_held": False,
        "stuck": False,
        "held_since": None,
        "next_step": printable(job.next_step.text),
    }


def _host_as_json(host: HostStatus) -> dict[str, object]:
    return {
        "watch": host.watch,
        "host": host.name,
        "version": host.version,
        "age": _rounded(host.silent_for),
        "state": host.state,
        "locks": host.locks,
    }


def _say(severity: Severity, what: str) -> None:
    # Monitoring systems read what follows a bar as performance data.
    print(printable(f"REAPER {severity.name}: {what}").replace("|", "\\x7c"), flush=True)
