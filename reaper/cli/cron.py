"""`reaper cron`."""

from __future__ import annotations

import gc
import json
import os
import sys
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from reaper import journal
from reaper.cli import optional_config, options, table
from reaper.cli.parsing import Parser, explained
from reaper.cli.table import Severity
from reaper.cron import suggested_rules, tables, wrapping
from reaper.cron.copies import Copies
from reaper.cron.guards import Inspection
from reaper.cron.signs import Guard, Kind
from reaper.cron.tables import Entry
from reaper.model import DEFAULT_FILE, Config
from reaper.scan import config_text
from reaper.scan.findings import BY_NAME, Examiner, Found
from reaper.status import advice, wording
from reaper.text import counted, printable

_DESCRIPTION = "Lists every cron job, how it is guarded and whether it still runs. It runs nothing and changes nothing."
_EXAMPLES = """\
example:
  sudo reaper cron --suggest | sudo tee /etc/reaper/reaper.d/cron.yaml

exit status: 0 done, 1 a path that you named could not be read, 2 bad usage"""


class _Finding(NamedTuple):
    severity: Severity
    verdict: str
    next_step: str


class _Job(NamedTuple):
    entry: Entry
    inspection: Inspection
    running: int
    finding: _Finding


def parser() -> Parser:
    parser = Parser("cron", "reaper cron [--json | --suggest] [FILE|DIR ...]", _DESCRIPTION, _EXAMPLES)
    add, form = parser.add_argument, parser.add_mutually_exclusive_group()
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
    config, found = optional_config.config_of(command, args), tables.Tables()
    found.read(args.paths)
    inspected, survey = [(entry, Inspection(entry)) for entry in found.entries], _Survey(config)
    if args.suggest:
        wished = suggested_rules.of(inspected, survey.is_watched)
        print(*config_text.config("cron", *wished, optional_config.rules_in(config)), sep="\n")
    else:
        jobs = sorted((survey.job(*each) for each in inspected), key=lambda job: -job.finding.severity)
        for text in map(_as_json, jobs) if args.json else [*map(_described, jobs), _total(jobs)]:
            print(text)
    sys.stdout.flush()
    for remark in found.remarks:
        journal.complain(remark)
    return int(found.has_failed)


class _Survey:
    def __init__(self, config: Config) -> None:
        self._config, self._copies = config, Copies()
        self._examiner = Examiner(config, partial(optional_config.rule_for, config))
        self._expected = {job.path: job for job in optional_config.expected_in(config)}

    def is_watched(self, lock: str) -> bool:
        return optional_config.rule_for(self._config, *os.path.split(lock)) is not None

    def job(self, entry: Entry, inspection: Inspection) -> _Job:
        running = self._copies.of(entry, inspection)
        findings = [self._of_lock(*each) for each in inspection.locks.items()]
        finding = max(findings, key=lambda each: each.severity, default=None) or _without_a_lock(entry, inspection)
        if running > 1 and not inspection.guards:
            finding = finding._replace(severity=Severity.CRITICAL)
        return _Job(entry, inspection, running, finding)

    def _of_lock(self, lock: str, guard: Guard) -> _Finding:
        finding = _Finding(Severity.OK, "free", "none")
        if found := self._judged(lock, guard):
            step = advice.next_step(found.outcome, self._config.file if found.is_watched else None, is_watched=True)
            finding = _Finding(table.severity_of(found.outcome), table.verdict_of(found.outcome), step)
        record = self._expected.get(lock) or (optional_config.record_of(lock) if guard.kind is Kind.REAPER else None)
        if record and record.is_overdue:
            step = finding.next_step if finding.severity else advice.next_step_for(record)
            return _Finding(Severity.CRITICAL, f"{finding.verdict}; OVERDUE: {wording.how_it_goes(record)}", step)
        if guard.kind is Kind.LOCK_FILE and not (finding.severity or self.is_watched(lock)):
            step = "a crash would leave its lock, so have that watched: `reaper cron --suggest`"
            return finding._replace(severity=Severity.WARNING, next_step=step)
        return finding

    def _judged(self, lock: str, guard: Guard) -> Found | None:
        directory, name = os.path.split(lock)
        if not os.path.lexists(lock):
            return None
        with suppress(OSError):
            for found in self._examiner.judge(directory, {name: BY_NAME}, "flock" if guard.kind is Kind.FLOCK else ""):
                judgement = found.outcome.judgement
                if judgement and guard.kind is Kind.LOCK_FILE:  # its script shows that it is no idle flock file
                    judgement = judgement._replace(evidence=judgement.evidence._replace(comes_and_goes=True))
                return found._replace(outcome=found.outcome._replace(judgement=judgement))
        return None


def _without_a_lock(entry: Entry, inspection: Inspection) -> _Finding:
    if inspection.kind is Kind.NONE:
        return _Finding(Severity.WARNING, "", wrapping.wrapped(entry, inspection))
    if inspection.kind is Kind.UNKNOWN and any(words[0].endswith("run-parts") for words in inspection.programs):
        return _Finding(
            Severity.OK, "", "none: it only starts the scripts of a directory, and each is a job of its own"
        )
    if inspection.kind is Kind.UNKNOWN:
        step = f"cannot tell, since {inspection.doubts[0]}. If it has no guard: {wrapping.wrapped(entry, inspection)}"
        return _Finding(Severity.OK, "", step)
    if inspection.kind is Kind.LOCK_FILE:
        return _Finding(
            Severity.WARNING, "", "its lock's path is not known before it runs; `reaper scan` finds it then"
        )
    return _Finding(Severity.OK, "", "none: its lock's path is not known, but that kind of lock needs no reaper")


def _as_json(job: _Job) -> str:
    entry = job.entry
    return json.dumps({
        **{key: getattr(entry, key) for key in ("file", "line", "user", "schedule", "command")},
        "guard": job.inspection.kind,
        "locks": list(job.inspection.locks),
        "verdict": job.finding.verdict or None,
        "running": job.running,
        "next_step": job.finding.next_step,
    })  # fmt: skip


def _described(job: _Job) -> str:
    """A command is too long for a table."""
    entry, finding = job.entry, job.finding
    guard = " ".join([job.inspection.kind, *job.inspection.locks]) + (
        f" ({finding.verdict})" if finding.verdict else ""
    )
    lines = [
        f"{entry.file}{f':{entry.line}' if entry.line else ''}  {entry.user}  {entry.schedule}",
        f"  Command: {entry.command}",
        f"  Guard:   {guard}",
        f"  Running: {job.running}",
        f"  Next:    {finding.next_step}",
    ]
    first, *rest = (printable(line.replace("\t", " ")) for line in lines)
    return "\n".join([table.coloured(first, finding.severity), *rest, ""])


def _total(jobs: list[_Job]) -> str:
    kinds = [job.inspection.kind for job in jobs]
    return f"{counted(len(jobs), 'job')}: {kinds.count(Kind.NONE)} with no guard, {kinds.count(Kind.UNKNOWN)} unknown."
