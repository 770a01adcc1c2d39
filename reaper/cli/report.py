"""`reaper report`."""

from __future__ import annotations

import json
import os

from reaper import journal
from reaper.cli import options, table
from reaper.cli.parsing import Parser, explained
from reaper.config.keys import positive_duration
from reaper.history import totals
from reaper.history.totals import Total
from reaper.journal import Event
from reaper.linux import mounts
from reaper.status.problems import Severity
from reaper.text import counted, duration, printable

_DESCRIPTION = "Sums up this host's journal for each lock: reaps, would-be reaps, and how long it is held."
_EXAMPLES = """\
example:
  sudo reaper report --since 30d /mnt/shared/locks

WRONG counts the would-be reaps after which the owner released or renewed the lock.
UNCLEAR counts those after which the lock went, but perhaps not by its owner's hand."""
_COUNTS = {"reaps": Event.REAPED, "would_reap": Event.WOULD_REAP, "wrong": Event.WRONG_REAP, "unclear": Event.RESOLVED}
_HEADINGS = ("LOCK", "REAPS", "WOULD REAP", "WRONG", "UNCLEAR", "HOLDS", "MEDIAN", "LONGEST", "QUIET WARN_AFTER")


def parser() -> Parser:
    parser = Parser("report", "reaper report [--since DURATION] [--json] [PATH ...]", _DESCRIPTION, _EXAMPLES)
    add = parser.add_argument
    add("paths", metavar="PATH", nargs="*", type=explained(options.path_of), help="only the locks at or below this")
    add(
        "--since", metavar="DURATION", type=explained(positive_duration), default="7d", help="how far back (default 7d)"
    )
    add("--json", action="store_true", help="a JSON object per lock, one a line")
    return parser


def main(arguments: list[str]) -> int:
    args = parser().parse_intermixed_args(arguments)
    if not journal.is_reached():
        raise OSError("journald is not running, and the report is made from the journal")
    found = {
        path: total
        for path, total in totals.since(args.since).items()
        if not args.paths or any(mounts.is_within(path, printable(wanted)) for wanted in args.paths)
    }
    rows = [_as_json(path, total) for path, total in found.items()]
    rows.sort(key=lambda row: (not row["wrong"], str(row["path"])))
    if args.json:
        for row in rows:
            print(json.dumps(row))
    elif rows:
        table.show(_HEADINGS, [(Severity.CRITICAL if row["wrong"] else Severity.OK, _cells(row)) for row in rows])
        sums = {key: sum(len(total.ids[event]) for total in found.values()) for key, event in _COUNTS.items()}
        print(f"\n{_conclusion(sums['would_reap'], sums['wrong'], sums['unclear'])}")
    else:
        print(f"The journal has nothing on any lock for the last {duration(args.since)}.")
    if os.geteuid() != 0:
        journal.complain("this has only the entries that you may read; root sees all")
    if others := sorted({uid for total in found.values() for uid in total.uids} - {"0", str(os.geteuid())}):
        journal.complain(f"this includes entries of uid {', '.join(others)}; any user can write to the journal")
    return 0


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
    return [*map(str, values[:-3]), *times]


def _conclusion(would_reap: int, wrong: int, unclear: int) -> str:
    if wrong:
        finding = f"{wrong} of {counted(would_reap, 'would-be reap')} would have been wrong"
        return f"{finding}. Raise the ttl, or say `if_alive: keep`."
    if unclear:
        finding = f"No would-be reap was shown wrong, but {unclear} of {would_reap} are unclear"
        return f"{finding}. See `reaper explain LOCK`."
    if would_reap:
        return f"None of {counted(would_reap, 'would-be reap')} was shown wrong."
    return "No reap was held back by dry_run."
