"""Rows in aligned columns, with problems in colour."""

from __future__ import annotations

import os
from collections.abc import Sequence
from enum import IntEnum

from reaper.model import Action, Judgement, Outcome, Reason
from reaper.status import time_limits
from reaper.text import printable

_NEEDS_ATTENTION = (Reason.OVERDUE, Reason.PAUSED)
_WIDEST = 80  # one long cell must not push all other rows apart


class Severity(IntEnum):
    OK = 0
    WARNING = 1
    CRITICAL = 2


_COLOURS = {Severity.WARNING: "\033[33m", Severity.CRITICAL: "\033[31m"}


def severity_of(outcome: Outcome) -> Severity:
    judgement = outcome.judgement
    if outcome.action is not Action.KEPT or judgement is None or outcome.reason is Reason.CRASH_LOOP:
        return Severity.CRITICAL
    doubtful = (
        time_limits.is_long_held(judgement) or time_limits.never_goes(judgement) or outcome.reason in _NEEDS_ATTENTION
    )
    return Severity.WARNING if doubtful else Severity.OK


def owner_of(judgement: Judgement) -> str:
    parts = (judgement.holder,) if judgement.holder else (judgement.contents.pid, judgement.contents.host)
    return "@".join(str(part) for part in parts if part)


def verdict_of(outcome: Outcome) -> str:
    judgement = outcome.judgement
    if judgement is None:
        return "unreadable"
    verdict = f"{'STALE' if outcome.action is Action.WOULD_REAP else 'keep'}: {outcome.reason}"
    if time_limits.is_stuck(judgement):
        return f"{verdict}, STUCK"
    return f"{verdict}, LONG HELD" if time_limits.is_long_held(judgement) else verdict


def show(headings: Sequence[str], rows: Sequence[tuple[Severity, Sequence[str]]]) -> None:
    lines = [(severity, [printable(cell) or "-" for cell in row]) for severity, row in [(Severity.OK, headings), *rows]]
    widths = [min(max(map(_width, column)), _WIDEST) for column in zip(*(row for _, row in lines))]
    for severity, row in lines:
        line = "  ".join(cell + " " * (width - _width(cell)) for cell, width in zip(row, widths)).rstrip()
        print(coloured(line, severity))


def coloured(line: str, severity: Severity) -> str:
    is_wanted = severity and os.isatty(1) and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
    return f"{_COLOURS[severity]}{line}\033[0m" if is_wanted else line


def _width(text: str) -> int:
    if text.isascii():
        return len(text)
    from unicodedata import combining, east_asian_width

    return sum(0 if combining(char) else 2 if east_asian_width(char) in "WF" else 1 for char in text)
