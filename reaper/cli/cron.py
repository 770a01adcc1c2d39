"""`reaper cron`."""

from __future__ import annotations

import gc
import json
import sys

from reaper import journal
from reaper.cli import optional_config, options, table
from reaper.cli.parsing import Parser, explained
from reaper.cron import tables
from reaper.cron.guard_kinds import GuardKind
from reaper.cron.guards import JobInspection
from reaper.cron.job_status import CronJobStatus, CronSurvey
from reaper.model import DEFAULT_FILE
from reaper.text import counted, printable

_DESCRIPTION = "Lists every cron job, how it is guarded and whether it still runs. It runs nothing and changes nothing."
_EXAMPLES = """\
example:
  sudo reaper cron --suggest | sudo tee /etc/reaper/reaper.d/cron.yaml

exit status: 0 done, 1 a path that you named could not be read, 2 bad usage"""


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
    gc.set_threshold(50_000)  # reading scripts makes many small lists and few cycles
    config = optional_config.config_of(command, args)
    found = tables.Crontabs()
    found.read(args.paths)
    inspected = [(entry, JobInspection(entry)) for entry in found.entries]
    survey = CronSurvey(config)
    if args.suggest:
        from reaper.setup import suggestions

        print(*suggestions.for_cron(inspected, config), sep="\n")
    else:
        jobs = [survey.status_of(entry, inspection) for entry, inspection in inspected]
        jobs.sort(key=lambda job: -job.finding.severity)
        for text in map(_as_json, jobs) if args.json else [*map(_described, jobs), _total(jobs)]:
            print(text)
    sys.stdout.flush()
    for remark in found.remarks:
        journal.complain(remark)
    return int(found.has_failed)


def _as_json(job: CronJobStatus) -> str:
    entry = job.entry
    return json.dumps({
        **{key: getattr(entry, key) for key in ("file", "line", "user", "schedule", "command")},
        "guard": job.inspection.kind,
        "locks": list(job.inspection.locks),
        "verdict": job.finding.verdict or None,
        "running": job.running,
        "next_step": job.finding.next_step.text,
    })  # fmt: skip


def _described(job: CronJobStatus) -> str:
    """A command is too long for a table."""
    entry = job.entry
    finding = job.finding
    guard = " ".join([job.inspection.kind, *job.inspection.locks])
    if finding.verdict:
        guard += f" ({finding.verdict})"
    lines = [
        f"{entry.file}{f':{entry.line}' if entry.line else ''}  {entry.user}  {entry.schedule}",
        f"  Command: {entry.command}",
        f"  Guard:   {guard}",
        f"  Running: {job.running}",
        f"  Next:    {finding.next_step.text}",
    ]
    first, *rest = (printable(line.replace("\t", " ")) for line in lines)
    return "\n".join([table.coloured(first, finding.severity), *rest, ""])


def _total(jobs: list[CronJobStatus]) -> str:
    kinds = [job.inspection.kind for job in jobs]
    unguarded = kinds.count(GuardKind.NONE)
    return f"{counted(len(jobs), 'job')}: {unguarded} with no guard, {kinds.count(GuardKind.UNKNOWN)} unknown."
