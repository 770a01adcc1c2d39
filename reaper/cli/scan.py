"""`reaper scan`."""

from __future__ import annotations

import json
import os
import sys
from functools import partial

from reaper import journal
from reaper.cli import optional_config, options, table
from reaper.cli.parsing import Parser, explained
from reaper.config.keys import positive_duration
from reaper.expected_runs import JobRecord
from reaper.linux import mounts
from reaper.model import DEFAULT_FILE, Action, Config
from reaper.scan import USUAL_PLACES, Scan, config_text, suggested_rules
from reaper.scan.findings import BY_CONTENT, DirectoryIs, Found
from reaper.status import advice, wording
from reaper.text import counted, printable, shell_word

_DESCRIPTION = "Finds locks, and says whose each is and what to do about it. It needs no config and changes nothing."
_EXAMPLES = """\
example:
  sudo reaper scan --suggest | sudo tee /etc/reaper/reaper.d/scan.yaml

exit status: 0 done, 1 a directory was missing or did not answer, 2 bad usage"""
_HEADINGS = ("LOCK", "PROGRAM", "OWNER", "VERDICT", "NEXT STEP")


def parser() -> Parser:
    parser = Parser("scan", "reaper scan [--json | --suggest] [DIR ...]", _DESCRIPTION, _EXAMPLES)
    add, form = parser.add_argument, parser.add_mutually_exclusive_group()
    where = f"look below this, on its own file system (default {' '.join(USUAL_PLACES)})"
    add("directories", metavar="DIR", nargs="*", type=explained(options.path_of), help=where)
    form.add_argument("--json", action="store_true", help="a JSON object per lock, one a line")
    form.add_argument("--suggest", action="store_true", help="print a config that frees or warns of each of them")
    add("-c", "--config", metavar="FILE", help=f"judge the locks that it covers by its rules (default {DEFAULT_FILE})")
    gives_up = "give up on a directory that does not answer for this long (default 10s)"
    add("--timeout", metavar="DURATION", type=explained(positive_duration), default=10.0, help=gives_up)
    return parser


def main(arguments: list[str]) -> int:
    command = parser()
    args = command.parse_intermixed_args(arguments)
    config = optional_config.config_of(command, args)
    scan = Scan(config, partial(optional_config.rule_for, config), args.timeout, _show_progress)
    try:
        found = scan.run(args.directories)
    finally:
        _overwrite("")
    found.sort(key=lambda each: (-table.severity_of(each.outcome), each.outcome.path))
    jobs = _overdue(scan, config, args.directories)
    if args.suggest:
        print(*config_text.config("scan", *suggested_rules.of(found), optional_config.rules_in(config)), sep="\n")
    elif args.json:
        for said in (*map(_job_as_json, jobs), *(_as_json(each, config) for each in found)):
            print(json.dumps(said))
    else:
        _table(found, jobs, scan, config)
    sys.stdout.flush()
    for path, why in scan.failures[:20]:
        journal.complain(f"{path}: {why}")
    if scan.denied:
        journal.complain(f"{counted(scan.denied, 'directory', 'directories')} could not be read; root sees more")
    if scan.other_mounts:
        more = f" and {len(scan.other_mounts) - 5} more" if len(scan.other_mounts) > 5 else ""
        journal.complain(
            f"other file systems are scanned only if you name them: {' '.join(scan.other_mounts[:5])}{more}"
        )
    return int(bool(scan.failures))


def _show_progress(entries: int, locks: int, directory: str) -> None:
    _overwrite(printable(f"{entries:,} files, {counted(locks, 'lock')}: {directory}"))


def _overwrite(line: str) -> None:
    if os.isatty(2) and os.environ.get("TERM") != "dumb":
        width = os.get_terminal_size(2).columns or 80
        sys.stderr.write(f"\r{line.encode('ascii', 'replace').decode()[: width - 1]}\033[K")
        sys.stderr.flush()


def _overdue(scan: Scan, config: Config, directories: list[str]) -> list[JobRecord]:
    expected = optional_config.expected_in(config)
    if directories:
        expected = [job for job in expected if any(mounts.is_within(job.path, each) for each in directories)]
    return [job for job in (*map(optional_config.record_of, scan.jobs), *expected) if job and job.is_overdue]


def _next_step(found: Found, config: Config) -> str:
    step = advice.next_step(found.outcome, config.file if found.is_watched else None, found.is_watched)
    if found.found_by == BY_CONTENT and not step.startswith("none"):
        return f"only its content looks like a lock; if it is one, {step}"
    if found.directory_is is not DirectoryIs.A_PLACE and "`reaper clear " in step:
        return f"{_for_a_mkdir_lock(found)}. If that directory is always there, {step}"
    return step


def _for_a_mkdir_lock(found: Found) -> str:
    directory = os.path.dirname(found.outcome.path)
    is_stale = found.outcome.action is Action.WOULD_REAP
    condition = f"if its job makes {directory} as its lock"
    if is_stale and os.path.basename(found.outcome.path) != "pid":  # a `pid` is in doubt only among unusual files
        return f"{condition}, both must go: `reaper clear {shell_word(directory)} --format dir`"
    return f"{condition}, never remove this file without it"


def _job_as_json(job: JobRecord) -> dict[str, object]:
    more = {"program": None, "found_by": "record", "watched": False, "next_step": printable(advice.next_step_for(job))}
    return wording.job_as_json(job) | more


def _as_json(found: Found, config: Config) -> dict[str, object]:
    said = wording.as_json(found.outcome)
    return said | {
        "pid": said["pid"] or found.likely_pid,
        "program": found.whose or None,
        "found_by": found.found_by,
        "watched": found.is_watched,
        "next_step": printable(_next_step(found, config)),
    }


def _row(found: Found, config: Config) -> tuple[str, ...]:
    outcome = found.outcome
    owner = (
        f"{found.likely_pid}?" if found.likely_pid else table.owner_of(outcome.judgement) if outcome.judgement else ""
    )
    return outcome.path, found.whose, owner, table.verdict_of(outcome), _next_step(found, config)


def _job_row(job: JobRecord) -> tuple[str, ...]:
    return job.path, "", "", "OVERDUE", f"{wording.how_it_goes(job)}; {advice.next_step_for(job)}"


def _table(found: list[Found], jobs: list[JobRecord], scan: Scan, config: Config) -> None:
    rows = [(table.Severity.CRITICAL, _job_row(job)) for job in jobs]
    rows += [(table.severity_of(each.outcome), _row(each, config)) for each in found]
    if rows:
        table.show(_HEADINGS, rows)
        print()
    stale = sum(bool(each.outcome.judgement and each.outcome.judgement.verdict.reap) for each in found)
    files = "1 file" if scan.entries == 1 else f"{scan.entries:,} files"
    total = f"{counted(len(found), 'lock')} among {files}, {stale} stale."
    if not all(each.is_watched for each in found):
        total += " `reaper scan --suggest` prints a config that watches them."
    print(total)
