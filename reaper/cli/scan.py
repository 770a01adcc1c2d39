"""`reaper scan`."""

from __future__ import annotations

import json
import os
import sys

from reaper import journal
from reaper.cli import optional_config, options, table
from reaper.cli.parsing import Parser, explained
from reaper.config.keys import positive_duration
from reaper.model import DEFAULT_FILE, Action
from reaper.runs import job_name
from reaper.scan import USUAL_PLACES, Scan
from reaper.scan.findings import FoundLock
from reaper.status.job_status import JobStatus
from reaper.status.lock_status import LockStatus
from reaper.text import counted, printable

_DESCRIPTION = "Finds locks, and says whose each is and what to do about it. It needs no config and changes nothing."
_EXAMPLES = """\
example:
  sudo reaper scan /srv /var/www

exit status: 0 done, 1 a directory was missing or did not answer, 2 bad usage"""
_HEADINGS = ("LOCK", "PROGRAM", "STATE", "WHY")


def parser() -> Parser:
    parser = Parser("scan", "reaper scan [--json | --suggest] [DIR ...]", _DESCRIPTION, _EXAMPLES)
    add = parser.add_argument
    form = parser.add_mutually_exclusive_group()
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
    scan = Scan(config, args.timeout, _show_progress)
    try:
        found = scan.run(args.directories)
    finally:
        _overwrite("")
    found.sort(key=lambda lock: (-lock.status.severity, lock.path))
    if args.suggest:
        from reaper.setup import suggestions

        print(*suggestions.for_scan(found, config), sep="\n")
    elif args.json:
        for fields in (*map(_job_as_json, scan.overdue_jobs(args.directories)), *map(_lock_as_json, found)):
            print(json.dumps(fields))
    else:
        _show_table(found, scan.overdue_jobs(args.directories), scan.entries)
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


def _job_as_json(job: JobStatus) -> dict[str, object]:
    more = {"program": None, "found_by": "record", "watched": False}
    return job.as_json() | more | table.cause_as_json(job)


def _lock_as_json(found: FoundLock) -> dict[str, object]:
    fields = found.status.as_json()
    return fields | {
        "path": found.path,
        "pid": fields["pid"] or found.likely_pid,
        "program": found.whose or None,
        "found_by": found.found_by,
        "watched": found.status.context.is_watched,
        **table.cause_as_json(found.status),
    }


def _show_table(found: list[FoundLock], jobs: list[JobStatus], entries: int) -> None:
    overdue = {job.path for job in jobs}
    lines: list[tuple[str, str, LockStatus | JobStatus]] = [(job.path, "", job) for job in jobs]
    lines += [(lock.path, lock.whose, lock.status) for lock in found if lock.path not in overdue]
    if lines:
        rows = [
            (status.severity, (path, whose, table.state_of(status), status.cause.why)) for path, whose, status in lines
        ]
        table.show(_HEADINGS, rows)
        table.show_next_steps([(job_name(path), status) for path, _, status in lines])
        print()
    stale = sum(lock.status.action is Action.WOULD_REAP for lock in found)
    files = "1 file" if entries == 1 else f"{entries:,} files"
    total = f"{counted(len(found), 'lock')} among {files}, {stale} stale."
    if not all(lock.status.context.is_watched for lock in found):
        total += "\n`sudo reaper setup` has them watched, and --suggest prints its rules."
    print(total)
