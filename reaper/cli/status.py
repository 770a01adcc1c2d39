"""`reaper status`: every lock, problems first. It reads the directories itself, and writes nothing."""

import json
import os
from enum import IntEnum

from reaper.cli import options
from reaper.cli.parsing import Parser
from reaper.model import Action, JobRecord, Outcome, Reason, State
from reaper.report import journal, wording
from reaper.report.summary import Summary
from reaper.sweep.once import Once
from reaper.sweep.walk import Access
from reaper.text import counted, duration, printable

_EXAMPLES = """\
examples:
  reaper status
  reaper status -w /run/lock/myapp --json
  reaper status --health

--health exits 0 if all is well, 1 for a long-held lock or a PAUSE file,
and 2 for a stale lock that is still there, an overdue job or a watch that cannot be read."""
_HEADINGS = ("LOCK", "FORMAT", "OWNER", "AGE", "VERDICT", "EXPIRES")
_JOB_HEADINGS = ("JOB", "LAST START", "HOST", "RESULT", "DURATION", "LAST SUCCESS", "EXPECTED")
_NEEDS_ATTENTION = (Reason.UNRECOGNISED, Reason.AMBIGUOUS, Reason.OVERDUE, Reason.PAUSED)


class Severity(IntEnum):
    OK = 0
    WARNING = 1
    CRITICAL = 2


_COLOURS = {Severity.WARNING: "\033[33m", Severity.CRITICAL: "\033[31m"}


def parser() -> Parser:
    usage = "reaper status [--health | --json] [-c FILE | -w DIR ...]"
    parser = Parser("status", usage, "Shows every lock: who holds it, since when, and what will happen.", _EXAMPLES)
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--health", action="store_true", help="one line and an exit status, for a monitoring system")
    form.add_argument("--json", action="store_true", help="a JSON object per lock, one a line")
    options.add_to(parser)
    return parser


def main(arguments: list[str]) -> int:
    command = parser()
    args = command.parse_args(arguments)
    once = Once(options.load_or_exit(command, args), Access.READ, args.timeout)
    outcomes = sorted((o for _, batch in once.run() for o in batch), key=lambda o: (-_severity(o), o.path))
    jobs = sorted((job for each in once.summaries.values() for job in each.jobs), key=lambda job: not job.is_overdue)
    if args.health:
        return _health(outcomes, jobs, once.summaries)
    if args.json:
        for outcome in outcomes:
            judgement = outcome.judgement
            extra = {"expires_in": _expires_in(outcome), "long_held": bool(judgement and judgement.is_long_held)}
            print(json.dumps(wording.as_json(outcome) | extra))
        for job in jobs:
            print(json.dumps(wording.job_as_json(job) | {"expires_in": None, "long_held": False}))
    else:
        _table(outcomes, once.summaries)
        _job_table(jobs)
    for path, summary in once.summaries.items():
        for problem in filter(None, [summary.unreadable, *summary.problems, wording.PAUSED * summary.paused]):
            journal.complain(f"{path}: {problem}")
    unreadable = any(summary.unreadable for summary in once.summaries.values())
    return int(unreadable or any(outcome.action is Action.FAILED for outcome in outcomes))


def _severity(outcome: Outcome) -> Severity:
    judgement = outcome.judgement
    if outcome.action is not Action.KEPT or judgement is None:
        return Severity.CRITICAL
    never_goes = judgement.evidence.owner.state is State.UNKNOWN and judgement.verdict.due is None
    stuck = never_goes and outcome.reason in (Reason.OWNER_UNKNOWN, Reason.FOREIGN_HOST)
    return Severity.WARNING if judgement.is_long_held or stuck or outcome.reason in _NEEDS_ATTENTION else Severity.OK


def _expires_in(outcome: Outcome) -> float | None:
    judgement = outcome.judgement
    if judgement is None or judgement.verdict.due is None or judgement.spares_its_owner:
        return None
    return round(judgement.verdict.due, 3)


def _row(outcome: Outcome) -> tuple[str, ...]:
    judgement = outcome.judgement
    if judgement is None:
        return printable(outcome.path), "-", "-", "-", "unreadable", "-"
    contents, age, expires = judgement.contents, judgement.evidence.age, _expires_in(outcome)
    pid = judgement.holder or contents.pid
    owner = "@".join(str(part) for part in (pid, None if judgement.holder else contents.host) if part) or "-"
    if outcome.reason in (Reason.HELD, Reason.KERNEL_MANAGED):  # the file's own time means nothing
        age = judgement.blocking
    verdict = (
        f"{'STALE' if judgement.verdict.reap else 'keep'}: {outcome.reason}{', LONG HELD' * judgement.is_long_held}"
    )
    when = "now" if judgement.verdict.reap else "-" if expires is None else f"in {duration(expires)}"
    return printable(outcome.path), contents.format or "-", owner, "-" if age is None else duration(age), verdict, when


def _table(outcomes: list[Outcome], summaries: dict[str, Summary]) -> None:
    if not outcomes:
        seen = {path: summary for path, summary in summaries.items() if not summary.unreadable}
        unmatched = sum(summary.unmatched for summary in seen.values())
        others = f" ({counted(unmatched, 'entry', 'entries')} matched no pattern)" if unmatched else ""
        if seen:
            print(printable(f"no locks in {', '.join(seen)}{others}"))
        return
    _print_aligned([_HEADINGS, *map(_row, outcomes)], [Severity.OK, *map(_severity, outcomes)])
    doubtful = [
        outcome for outcome in outcomes if _severity(outcome) or (outcome.judgement and outcome.judgement.is_outlived)
    ]
    if doubtful:
        print()
        for outcome in doubtful[:10]:
            print(printable(f"{outcome.path}: {wording.why(outcome)}"))
        print("`reaper explain LOCK` shows the evidence and the next step.")


def _job_row(job: JobRecord) -> tuple[str, ...]:
    start, success = (
        "-" if when is None else f"{duration(job.now - when)} ago" for when in (job.started, job.last_success)
    )
    took = "-" if job.duration is None else duration(job.duration)
    expected = (f"every {duration(job.expect_every)}" if job.expect_every else "-") + ", OVERDUE" * job.is_overdue
    result = "damaged" if job.damage else wording.result_of(job)
    return tuple(map(printable, (job.path, start, job.host or "-", result, took, success, expected)))


def _job_table(jobs: list[JobRecord]) -> None:
    if jobs:
        print()
        severities = [Severity.CRITICAL if job.is_overdue else Severity.OK for job in jobs]
        _print_aligned([_JOB_HEADINGS, *map(_job_row, jobs)], [Severity.OK, *severities])
    if overdue := [printable(f"{job.path}: {wording.how_it_goes(job)}") for job in jobs if job.is_overdue]:
        print("", *overdue[:10], sep="\n")


def _print_aligned(rows: list[tuple[str, ...]], severities: list[Severity]) -> None:
    widths = [max(map(_width, column)) for column in zip(*rows, strict=True)]
    coloured = os.isatty(1) and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
    for row, severity in zip(rows, severities, strict=True):
        line = "  ".join(cell + " " * (width - _width(cell)) for cell, width in zip(row, widths, strict=True)).rstrip()
        print(f"{_COLOURS[severity]}{line}\033[0m" if coloured and severity else line)


def _width(text: str) -> int:
    if text.isascii():
        return len(text)
    from unicodedata import combining, east_asian_width

    return sum(0 if combining(char) else 2 if east_asian_width(char) in "WF" else 1 for char in text)


def _health(outcomes: list[Outcome], jobs: list[JobRecord], summaries: dict[str, Summary]) -> int:
    unreadable = [f"{path}: {each.unreadable}" for path, each in summaries.items() if each.unreadable]
    troubles = [
        (Severity.CRITICAL, "blind watch", "blind watches", unreadable),
        (Severity.CRITICAL, "stale lock", "", [o.path for o in outcomes if o.action is Action.WOULD_REAP]),
        (Severity.CRITICAL, "overdue job", "", [job.path for job in jobs if job.is_overdue]),
        (Severity.CRITICAL, "unreadable lock", "", [o.path for o in outcomes if o.action is Action.FAILED]),
        (
            Severity.WARNING,
            "long-held lock",
            "",
            [o.path for o in outcomes if o.judgement and o.judgement.is_long_held],
        ),
        (Severity.WARNING, "paused watch", "paused watches", [p for p, each in summaries.items() if each.paused]),
        (Severity.WARNING, "paused lock", "", [o.path for o in outcomes if o.reason is Reason.PAUSED]),
    ]
    severity = max((severity for severity, _, _, which in troubles if which), default=Severity.OK)
    said = [f"{counted(len(which), one, many)} ({which[0]})" for _, one, many, which in troubles if which]
    fine = f"{counted(len(outcomes), 'lock')} in {counted(len(summaries), 'watch', 'watches')}"
    # Monitoring systems read what follows a bar as performance data.
    print(printable(f"REAPER {severity.name}: {', '.join(said) or fine}").replace("|", "\\x7c"))
    return severity
