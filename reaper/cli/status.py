"""`reaper status`: every lock, problems first. It reads the directories itself, and writes nothing."""

from __future__ import annotations

import json
from argparse import Namespace

from reaper import journal
from reaper.cli import options, table
from reaper.cli.parsing import Parser, explained
from reaper.cli.table import Severity, severity_of
from reaper.expected_runs import JobRecord
from reaper.linux import mounts
from reaper.model import Action, Config, Outcome, Reason
from reaper.status import advice, time_limits, wording
from reaper.status.summary import Host, Summary
from reaper.sweep.once import Once
from reaper.sweep.walk import Access
from reaper.text import counted, duration, printable
from reaper.watches import rules

_EXAMPLES = """\
example:
  reaper status /run/lock/myapp

--health exits 0 if all is well, 1 for a stuck or long-held lock, a silent host, a pause or a STOP file,
and 2 for a stale lock that is still there, a crash loop, an overdue job, a blind watch or a bad config."""
_HEADINGS = ("LOCK", "FORMAT", "OWNER", "HELD SINCE", "AGE", "VERDICT", "EXPIRES")
_HOST_HEADINGS = ("WATCH", "HOST", "VERSION", "LAST SEEN", "STATE", "LOCKS")
_JOB_HEADINGS = ("JOB", "LAST START", "HOST", "RESULT", "DURATION", "LAST SUCCESS", "EXPECTED")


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
    once = Once(config, Access.LEARN, args.timeout, only=wanted)

    def is_shown(watch: str, path: str) -> bool:
        return wanted is None or any(mounts.is_within(path, part) for part in wanted[watch])

    outcomes = [outcome for watch, batch in once.run() for outcome in batch if is_shown(watch, outcome.path)]
    outcomes = [outcome for outcome in outcomes if outcome.reason is not Reason.CHANGED or not args.health]
    outcomes.sort(key=lambda outcome: (-severity_of(outcome), outcome.path))
    jobs = [job for watch, summary in once.summaries.items() for job in summary.jobs if is_shown(watch, job.path)]
    jobs.sort(key=lambda job: not job.is_overdue)
    if args.health:
        return _health(outcomes, jobs, once.summaries, config)
    if args.hosts:
        _hosts([host for summary in once.summaries.values() for host in summary.hosts], args.json)
    elif args.json:
        for said in (*(_as_json(outcome, config.file) for outcome in outcomes), *map(_job_as_json, jobs)):
            print(json.dumps(said))
    else:
        _table(outcomes, once.summaries, config.file)
        _job_table(jobs)
    for path, summary in once.summaries.items():
        for problem in filter(None, [summary.unreadable, *wording.problems_of(summary)]):
            journal.complain(f"{path}: {problem}")
    unreadable = any(summary.unreadable for summary in once.summaries.values())
    return int(unreadable or any(outcome.action is Action.FAILED for outcome in outcomes))


def _narrowed(command: Parser, args: Namespace) -> tuple[Config, dict[str, list[str]]]:
    """And for each watch to sweep, the parts of it to show."""
    has_config = options.names_a_config(args)
    config = options.load_or_exit(command, args, needs_watches=False) if has_config else Config()
    wanted, unwatched = rules.reaching(config, args.directories)
    if unwatched:
        extra = options.load_or_exit(command, Namespace(**vars(args) | {"watch": unwatched})).watches
        config = config._replace(watches=tuple({watch.path: watch for watch in (*extra, *config.watches)}.values()))
        for watch in extra:
            wanted.setdefault(watch.path, []).append(watch.path)
        for path in unwatched if has_config and not (args.health or args.json) else ():
            journal.complain(f"no watch covers {path}, so nothing there is reaped; it is judged by the defaults")
    return config, wanted


def _as_json(outcome: Outcome, config_file: str | None) -> dict[str, object]:
    judgement = outcome.judgement
    return wording.as_json(outcome) | {
        "expires_in": _expires_in(outcome),
        "long_held": bool(judgement and time_limits.is_long_held(judgement)),
        "stuck": bool(judgement and time_limits.is_stuck(judgement)),
        "held_since": outcome.since and round(outcome.since, 3),
        "next_step": printable(advice.next_step(outcome, config_file)),
    }


def _job_as_json(job: JobRecord) -> dict[str, object]:
    return wording.job_as_json(job) | {
        "expires_in": None,
        "long_held": False,
        "stuck": False,
        "held_since": None,
        "next_step": printable(advice.next_step_for(job)),
    }


def _expires_in(outcome: Outcome) -> float | None:
    judgement = outcome.judgement
    if judgement is None or judgement.verdict.due is None or time_limits.spares_its_owner(judgement):
        return None
    return round(judgement.verdict.due, 3)


def _row(outcome: Outcome) -> tuple[str, ...]:
    judgement = outcome.judgement
    if judgement is None:
        return outcome.path, "", "", "", "", table.verdict_of(outcome), ""
    age, expires = judgement.evidence.age, _expires_in(outcome)
    if outcome.reason in (Reason.HELD, Reason.KERNEL_MANAGED):  # the file's own time means nothing
        age = time_limits.blocking(judgement)
    return (
        outcome.path,
        judgement.contents.format,
        table.owner_of(judgement),
        wording.moment(outcome.since) if outcome.since else "",
        "" if age is None else duration(age),
        table.verdict_of(outcome),
        "now" if judgement.verdict.reap else "" if expires is None else f"in {duration(expires)}",
    )


def _table(outcomes: list[Outcome], summaries: dict[str, Summary], config_file: str | None) -> None:
    if not outcomes:
        seen = {path: summary for path, summary in summaries.items() if not summary.unreadable}
        unmatched = sum(summary.unmatched for summary in seen.values())
        others = f" ({counted(unmatched, 'entry', 'entries')} matched no pattern)" if unmatched else ""
        if seen:
            print(printable(f"no locks in {', '.join(seen)}{others}"))
        return
    table.show(_HEADINGS, [(severity_of(outcome), _row(outcome)) for outcome in outcomes])
    doubtful = [
        outcome
        for outcome in outcomes
        if severity_of(outcome) or (outcome.judgement and time_limits.is_outlived(outcome.judgement))
    ]
    if doubtful:
        print()
        for outcome in doubtful[:10]:
            print(printable(f"{outcome.path}: {wording.why(outcome)}"))
            print(printable(f"  Next step: {advice.next_step(outcome, config_file)}"))
        print("`reaper explain LOCK` shows the evidence.")


def _state_of(host: Host) -> str:
    if host.silent_for is None:
        return "no reaper"
    if not host.is_up:
        return "silent"
    return "observing" if host.only_observes else "up"


def _hosts(hosts: list[Host], as_json: bool) -> None:
    if as_json:
        for host in hosts:
            age = None if host.silent_for is None else round(host.silent_for, 3)
            said = {"watch": host.watch, "host": host.name, "version": host.version, "age": age}
            print(json.dumps(said | {"state": _state_of(host), "locks": host.locks}))
    elif hosts:
        table.show(_HOST_HEADINGS, list(map(_host_row, hosts)))
    else:
        print("no hosts, since no watched directory is shared or has a beacon")


def _host_row(host: Host) -> tuple[Severity, tuple[str, ...]]:
    ago = "" if host.silent_for is None else f"{duration(host.silent_for)} ago"
    severity = Severity.WARNING if host.is_silent_with_locks else Severity.OK
    return severity, (host.watch, host.name, host.version or "", ago, _state_of(host), str(host.locks))


def _job_row(job: JobRecord) -> tuple[str, ...]:
    start, success = (
        "-" if when is None else f"{duration(job.now - when)} ago" for when in (job.started, job.last_success)
    )
    took = "-" if job.duration is None else duration(job.duration)
    expected = f"every {duration(job.expect_every)}" if job.expect_every else "-"
    if job.is_overdue:
        expected += ", OVERDUE"
    result = "damaged" if job.damage else wording.result_of(job)
    return job.path, start, job.host or "", result, took, success, expected


def _job_table(jobs: list[JobRecord]) -> None:
    if jobs:
        print()
        table.show(
            _JOB_HEADINGS, [(Severity.CRITICAL if job.is_overdue else Severity.OK, _job_row(job)) for job in jobs]
        )
    if overdue := [printable(f"{job.path}: {wording.how_it_goes(job)}") for job in jobs if job.is_overdue]:
        print("", *overdue[:10], sep="\n")


def _health(outcomes: list[Outcome], jobs: list[JobRecord], summaries: dict[str, Summary], config: Config) -> int:
    unreadable = [f"{path}: {each.unreadable}" for path, each in summaries.items() if each.unreadable]
    long_held = [
        (o.path, time_limits.is_stuck(o.judgement))
        for o in outcomes
        if o.judgement and time_limits.is_long_held(o.judgement)
    ]
    silent = [host.name for each in summaries.values() for host in each.hosts if host.is_silent_with_locks]
    paused = {o.path for o in outcomes if o.reason is Reason.PAUSED}.union(
        *(each.paused_locks for each in summaries.values())
    )
    is_idle = config.is_empty_on_purpose and not (config.watches or config.unmatched)
    troubles = [
        (Severity.CRITICAL, "blind watch", "blind watches", unreadable),
        (Severity.CRITICAL, "stale lock", "", [o.path for o in outcomes if o.action is Action.WOULD_REAP]),
        (
            Severity.CRITICAL,
            "unfinished removal",
            "",
            [path for each in summaries.values() for path in each.unfinished],
        ),
        (Severity.CRITICAL, "crash loop", "", [o.path for o in outcomes if o.reason is Reason.CRASH_LOOP]),
        (Severity.CRITICAL, "overdue job", "", [job.path for job in jobs if job.is_overdue]),
        (Severity.CRITICAL, "unreadable lock", "", [o.path for o in outcomes if o.action is Action.FAILED]),
        (Severity.WARNING, "stuck lock", "", [path for path, is_stuck in long_held if is_stuck]),
        (Severity.WARNING, "long-held lock", "", [path for path, is_stuck in long_held if not is_stuck]),
        (Severity.WARNING, "silent host with locks", "silent hosts with locks", silent),
        (Severity.WARNING, "STOP file", "", [path for each in summaries.values() for path in each.stops]),
        (Severity.WARNING, "paused watch", "paused watches", [p for p, each in summaries.items() if each.paused]),
        (Severity.WARNING, "paused lock", "", sorted(paused)),
        (Severity.WARNING, "config that watches nothing", "", [config.file or ""] if is_idle else []),
    ]
    severity = max((severity for severity, _, _, which in troubles if which), default=Severity.OK)
    said = [f"{counted(len(which), one, many)} ({which[0]})" for _, one, many, which in troubles if which]
    fine = f"{counted(len(outcomes), 'lock')} in {counted(len(summaries), 'watch', 'watches')}"
    _say(severity, ", ".join(said) or fine)
    return severity


def _say(severity: Severity, what: str) -> None:
    # Monitoring systems read what follows a bar as performance data.
    print(printable(f"REAPER {severity.name}: {what}").replace("|", "\\x7c"), flush=True)
