"""`reaper status`: every lock, problems first. It reads the directories itself, and writes nothing."""

from __future__ import annotations

import json
from argparse import Namespace

from reaper import journal
from reaper.alarms import health
from reaper.cli import options, status_tables, table
from reaper.cli.parsing import Parser, explained
from reaper.linux import machine, mounts
from reaper.model import Action, Config
from reaper.status import problems, wording
from reaper.status.job_status import JobStatus
from reaper.status.lock_status import LockStatus
from reaper.status.problems import Problem, ProblemKind, Severity
from reaper.status.watch_status import HostStatus, WatchStatus
from reaper.sweep.once import SweepOnce
from reaper.sweep.walk import Access
from reaper.text import printable
from reaper.watches import rules

_EXAMPLES = """\
example:
  reaper status /run/lock/myapp

--health exits 0 if all is well, 1 for a stuck or long-held lock, a silent host, a pause or a STOP file,
and 2 for a stale lock that is still there, a crashing or overdue job, a blind watch or a bad config."""


def parser() -> Parser:
    usage = "reaper status [--health | --json] [--hosts] [DIR ...] [-c FILE | -w DIR ...]"
    parser = Parser("status", usage, "Shows each job: how it is doing, since when, and why.", _EXAMPLES)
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
    watches = _with_those_out_of_sight(once.watches, config)
    hosts_problems = problems.unsaved_state()
    jobs = [job for watch in watches for job in watch.jobs if is_shown(watch.path, job.path)]
    jobs.sort(key=lambda job: -job.severity)
    hosts = [host for watch in watches for host in watch.hosts]
    if args.health:
        hosts_problems += _for_want_of_a_daemon(config)
        severity, line = health.of(locks, jobs, watches, hosts_problems, config)
        _say(severity, line)
        return severity
    if args.json:
        jobs = [job for job in jobs if job.kind or not job.is_unscheduled]
        objects = map(_host_as_json, hosts) if args.hosts else (*map(_lock_as_json, locks), *map(_job_as_json, jobs))
        for fields in objects:
            print(json.dumps(fields))
    elif args.hosts:
        status_tables.show_hosts(hosts)
    else:
        status_tables.show_jobs(locks, jobs, watches)
    for problem in hosts_problems:
        journal.complain(problem.message)
    for watch in watches:
        for problem in (*watch.blindness, *watch.problems):
            journal.complain(problem.message)
    return int(any(watch.unreadable for watch in watches) or any(lock.action is Action.FAILED for lock in locks))


def _with_those_out_of_sight(watches: dict[str, WatchStatus], config: Config) -> list[WatchStatus]:
    private = filter(mounts.is_in_a_private_tmp, (*watches, *config.unmatched))
    blind = {path: WatchStatus.unswept(path, unreadable=wording.PRIVATE_TMP) for path in private}
    return list((watches | blind).values())


def _for_want_of_a_daemon(config: Config) -> list[Problem]:
    """Without one, a rule's `owner: creator` frees nothing."""
    in_need = [watch.path for watch in config.watches if any(rule.owner == "creator" for rule in watch.rules)]
    if not in_need or not machine.sees_all_processes():
        return []
    from reaper.cli import running_reapers

    if running_reapers.daemons_of(config):
        return []
    return [problems.of_watch(ProblemKind.NO_DAEMON, path, path) for path in in_need]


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
        **table.cause_as_json(lock),
    }


def _job_as_json(job: JobStatus) -> dict[str, object]:
    return job.as_json() | {
        "expires_in": None,
        "long_held": False,
        "stuck": False,
        "held_since": None,
        **table.cause_as_json(job),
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
