"""`reaper report`."""

from __future__ import annotations

import json
import os
import time
from collections.abc import Mapping
from contextlib import suppress
from textwrap import fill

from reaper import journal
from reaper.cli import job_names, optional_config, table
from reaper.cli.parsing import Parser
from reaper.config.keys import positive_duration
from reaper.history import timeline, totals
from reaper.history.totals import Total
from reaper.journal import Event, reader
from reaper.linux import mounts
from reaper.model import DEFAULT_FILE, Config
from reaper.status.problems import Severity
from reaper.text import counted, duration, printable

_DESCRIPTION = "Tells what happened to one job and when, or sums that up for each lock. It reads this host's journal."
_EXAMPLES = """\
example:
  sudo reaper report feed --since yesterday

WRONG counts the would-be reaps after which the owner released or renewed the lock.
UNCLEAR counts those after which the lock went, but perhaps not by its owner's hand."""
_COUNTS = {"reaps": Event.REAPED, "would_reap": Event.WOULD_REAP, "wrong": Event.WRONG_REAP, "unclear": Event.RESOLVED}
_HEADINGS = ("LOCK", "REAPS", "WOULD REAP", "WRONG", "UNCLEAR", "HOLDS", "MEDIAN", "LONGEST", "WARN_AFTER")
_MOST_LINES = 200


def parser() -> Parser:
    parser = Parser("report", "reaper report [--since TIME] [--json] [JOB | PATH ...]", _DESCRIPTION, _EXAMPLES)
    add = parser.add_argument
    add("paths", metavar="PATH", nargs="*", help="a job's name, or only the locks at or below this path")
    add("--since", metavar="TIME", default="7d", help="a duration, or a time as for journalctl (default 7d)")
    add("--json", action="store_true", help="a JSON object per lock, one a line")
    add("-c", "--config", metavar="FILE", help=f"look for a job's name in its watches too (default {DEFAULT_FILE})")
    return parser


def main(arguments: list[str]) -> int:
    command = parser()
    args = command.parse_intermixed_args(arguments)
    if "" in args.paths:
        command.error("argument PATH: the path is empty")
    if not journal.is_reached():
        raise OSError("journald is not running, and the report is made from the journal")
    start, period = _start_of(command, args.since)
    found = totals.since(start)
    config = optional_config.config_of(command, args) if any("/" not in word for word in args.paths) else Config()
    paths = [
        printable(job_names.path_for(command, config, word, is_for_a_change=False, in_the_journal=found))
        for word in args.paths
    ]
    if paths:
        found = {lock: total for lock, total in found.items() if any(mounts.is_within(lock, path) for path in paths)}
    if args.json:
        for row in _rows_of(found):
            print(json.dumps(row))
    elif len(paths) == 1 and _is_one_lock(paths[0], found):
        _show_what_happened(paths[0], found.get(paths[0], Total()), start, period)
    elif found:
        rows = _rows_of(found)
        table.show(_HEADINGS, [(Severity.CRITICAL if row["wrong"] else Severity.OK, _cells(row)) for row in rows])
        print(f"\n{_conclusion(found)}")
    else:
        print(f"The journal has nothing on any lock {period}.")
    if os.geteuid() != 0:
        journal.complain("this has only the entries that you may read; root sees all")
    if others := sorted({uid for total in found.values() for uid in total.uids} - {"0", str(os.geteuid())}):
        journal.complain(f"this includes entries of uid {', '.join(others)}; any user can write to the journal")
    return 0


def _start_of(command: Parser, since: str) -> tuple[str, str]:
    """Return it for journalctl, and in words."""
    with suppress(ValueError):
        seconds = positive_duration(since)
        return f"@{max(time.time() - seconds, 0):.0f}", f"for the last {duration(seconds)}"
    start = since.strip().lower() if since.strip().isalpha() else since.strip()
    if not reader.takes_as_a_time(start):
        command.error(
            f"argument --since: {since!r} is neither a duration like 7d nor a time like yesterday or 2026-12-24 18:00"
        )
    return start, f"since {printable(start)}"


def _is_one_lock(path: str, found: Mapping[str, Total]) -> bool:
    return found.keys() == {path} if found else not os.path.isdir(path)


def _show_what_happened(lock: str, total: Total, start: str, period: str) -> None:
    happenings = timeline.of(lock, start)
    if not (happenings or total.holds.count):
        print(f"The journal has nothing on {lock} {period}.")
        return
    if len(happenings) > _MOST_LINES:
        print(f"({len(happenings) - _MOST_LINES} earlier lines are left out)")
    for happening in happenings[-_MOST_LINES:]:
        when = _moment(happening.first)
        again = f" ({happening.times} times, until {_moment(happening.last)})" if happening.times > 1 else ""
        print(
            fill(f"{when}  {printable(happening.text)}{again}", table.width(), subsequent_indent=" " * (len(when) + 2))
        )
    print(fill(_summary(total), table.width()))


def _moment(when: float) -> str:
    is_of_this_week = time.time() - when < 6 * 86400
    return time.strftime("%a %H:%M" if is_of_this_week else "%b %d %H:%M", time.localtime(when))


def _summary(total: Total) -> str:
    holds = total.holds
    counts = [f"{counted(holds.count, 'run')} finished"]
    counts += (f"{count} {outcome}" for outcome, count in sorted(total.unfinished.items()))
    times = f" A run takes {duration(holds.median)}, and at most {duration(holds.longest)}." if holds.count else ""
    return f"{', '.join(counts)}.{times}"


def _rows_of(found: Mapping[str, Total]) -> list[dict[str, object]]:
    rows = [_as_json(path, total) for path, total in found.items()]
    return sorted(rows, key=lambda row: (not row["wrong"], str(row["path"])))


def _as_json(path: str, total: Total) -> dict[str, object]:
    holds = total.holds
    return {
        "path": path,
        **{key: len(total.ids[event]) for key, event in _COUNTS.items()},
        "holds": holds.count,
        "median_hold": round(holds.median, 3) if holds.count else None,
        "longest_hold": holds.longest if holds.count else None,
        "warn_after": total.quiet_warn_after,
    }


def _cells(row: dict[str, object]) -> list[str]:
    values = list(row.values())
    times = [duration(seconds) if isinstance(seconds, (int, float)) else "" for seconds in values[-3:]]
    return [*(str(value or "") for value in values[:-3]), *times]


def _conclusion(found: Mapping[str, Total]) -> str:
    sums = {key: sum(len(total.ids[event]) for total in found.values()) for key, event in _COUNTS.items()}
    would_reap = sums["would_reap"]
    wrong = sums["wrong"]
    unclear = sums["unclear"]
    if wrong:
        finding = f"{wrong} of {counted(would_reap, 'would-be reap')} would have been wrong"
        return f"{finding}. Raise the ttl, or say `if_alive: keep`."
    if unclear:
        finding = f"No would-be reap was shown wrong, but {unclear} of {would_reap} are unclear"
        return f"{finding}. See `reaper explain LOCK`."
    if would_reap:
        return f"None of {counted(would_reap, 'would-be reap')} was shown wrong."
    return "No reap was held back by dry_run."
