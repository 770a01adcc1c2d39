"""`reaper cron`."""

from __future__ import annotations

import json
import os
import sys
from textwrap import fill

from reaper import journal
from reaper.cli import optional_config, options, table
from reaper.cli.parsing import Parser, explained
from reaper.cron import tables
from reaper.cron.copies import working_programs
from reaper.cron.guard_kinds import GuardKind
from reaper.cron.guards import JobInspection
from reaper.cron.job_status import CronJobStatus, CronSurvey, urgency
from reaper.cron.jobs import Finding
from reaper.model import DEFAULT_FILE
from reaper.status.problems import Severity
from reaper.text import counted, printable

_DESCRIPTION = "Lists every cron job, how it is guarded and whether it still runs. It runs nothing and changes nothing."
_EXAMPLES = """\
example:
  sudo reaper cron /etc/cron.d/shop

exit status: 0 done, 1 a path that you named could not be read, 2 bad usage"""
_MOST_PLACES = 3  # that are named above one piece of advice


def parser() -> Parser:
    parser = Parser("cron", "reaper cron [--json | --suggest] [FILE|DIR ...]", _DESCRIPTION, _EXAMPLES)
    add = parser.add_argument
    form = parser.add_mutually_exclusive_group()
    where = f"a crontab, or a directory of them (default {' '.join(tables.PLACES)})"
    add("paths", metavar="FILE|DIR", nargs="*", type=explained(options.path_of), help=where)
    form.add_argument("--json", action="store_true", help="a JSON object per job, one a line")
    form.add_argument("--suggest", action="store_true", help="print a config for the jobs' locks")
    add("-c", "--config", metavar="FILE", help=f"judge the locks that it covers by its rules (default {DEFAULT_FILE})")
    return parser


def main(arguments: list[str]) -> int:
    command = parser()
    args = command.parse_intermixed_args(arguments)
    config = optional_config.config_of(command, args)
    found = tables.Crontabs()
    found.read(args.paths)
    inspected = [(entry, JobInspection(entry)) for entry in found.active_jobs]
    survey = CronSurvey(config)
    if args.suggest:
        from reaper.setup import suggestions

        print(*suggestions.for_cron(inspected, config), sep="\n")
    else:
        inspected += [(entry, JobInspection(entry)) for entry in found.jobs if entry.ignored]
        jobs = survey.statuses_of(inspected)
        jobs.sort(key=lambda job: urgency(job.finding), reverse=True)
        if args.json:
            for job in jobs:
                print(_as_json(job))
        else:
            _show(jobs)
    sys.stdout.flush()
    for remark in [*found.remarks, *(_left_out(found) if args.suggest else ())]:
        journal.complain(remark)
    return int(found.has_failed)


def _left_out(found: tables.Crontabs) -> list[str]:
    remarks = [f"{job.file}: cron ignores a job, since {job.ignored.why}" for job in found.jobs if job.ignored]
    return list(dict.fromkeys(remarks))


def _as_json(job: CronJobStatus) -> str:
    entry = job.entry
    return json.dumps({
        **{key: getattr(entry, key) for key in ("file", "line", "user", "schedule", "command")},
        "guard": job.inspection.kind,
        "locks": list(job.inspection.locks),
        "verdict": job.verdict or None,
        "running": job.running,
        "problem": job.finding.problem,
        "message": job.finding.why or None,
        "next_step": job.finding.next_step.text,
    })  # fmt: skip


def _show(jobs: list[CronJobStatus]) -> None:
    if jobs:
        table.show(("JOB", "PROGRAM", "GUARD", "STATE"), [(job.finding.severity, _cells(job)) for job in jobs])
        print()
    places: dict[Finding, list[str]] = {}  # one fault in a file is that of all its jobs
    for job in jobs:
        for finding in job.findings:
            if finding.severity:
                places.setdefault(finding, []).append(job.entry.place)
    for finding in sorted(places, key=urgency, reverse=True):
        _advise(places[finding], finding)
    if places:
        print()
    print(_total(jobs))


def _cells(job: CronJobStatus) -> list[str]:
    state = job.finding.state
    if job.running and job.finding.problem is None:
        state = "running" if job.finding.severity is Severity.OK else f"running; {state}"
    return [job.entry.place, _program_of(job), job.inspection.kind.replace("-", " "), state]


def _program_of(job: CronJobStatus) -> str:
    """A whole command is too long for a table."""
    if job.entry.line is None:
        return os.path.basename(job.entry.file)
    programs = working_programs([[name] for name in job.inspection.program_names])
    return programs[0][0] if programs else job.entry.command.replace("\t", " ")


def _advise(places: list[str], finding: Finding) -> None:
    subject = ", ".join(places[:_MOST_PLACES])
    if places[_MOST_PLACES:]:
        subject += f" and {len(places) - _MOST_PLACES} more"
    step = finding.next_step
    if step.command:
        table.show_command(subject, "; ".join(filter(None, [finding.why, step.condition])), step.command)
    else:
        sentence = "; ".join(dict.fromkeys(filter(None, [finding.why, step.text])))
        print(fill(printable(f"{subject}: {sentence}."), table.width(), break_on_hyphens=False))


def _total(jobs: list[CronJobStatus]) -> str:
    kinds = [job.inspection.kind for job in jobs]
    problems = sum(job.finding.problem is not None for job in jobs)
    guards = f"{kinds.count(GuardKind.NONE)} with no guard, {kinds.count(GuardKind.UNKNOWN)} whose guard is unknown"
    return f"{counted(len(jobs), 'job')}: {problems} with a problem, {guards}."
