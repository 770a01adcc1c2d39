"""Rows in aligned columns, with problems in colour."""

from __future__ import annotations

import os
from collections.abc import Sequence

from reaper.status.lock_status import LockStatus
from reaper.status.problems import Severity
from reaper.text import printable

_WIDEST = 80  # one long cell must not push all other rows apart


_COLOURS = {Severity.WARNING: "\033[33m", Severity.CRITICAL: "\033[31m"}


def owner_of(lock: LockStatus) -> str:
    judgement = lock.judgement
    if judgement is None:
        return ""
    parts = (judgement.holder,) if judgement.holder else (judgement.contents.pid, judgement.contents.host)
    return "@".join(str(part) for part in parts if part)


def show(headings: Sequence[str], rows: Sequence[tuple[Severity, Sequence[str]]]) -> None:
    severities = [Severity.OK, *(severity for severity, _ in rows)]
    lines = [[printable(cell) or "-" for cell in row] for row in (headings, *(row for _, row in rows))]
    widths = [min(max(map(_width, column)), _WIDEST) for column in zip(*lines)]
    for severity, cells in zip(severities, lines):
        padded = (cell + " " * (width - _width(cell)) for cell, width in zip(cells, widths))
        print(coloured("  ".join(padded).rstrip(), severity))


def coloured(line: str, severity: Severity) -> str:
    is_wanted = severity and os.isatty(1) and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
    return f"{_COLOURS[severity]}{line}\033[0m" if is_wanted else line


def _width(text: str) -> int:
    if text.isascii():
        return len(text)
    from unicodedata import combining, east_asian_width

    return sum(2 if east_asian_width(char) in "WF" else 1 for char in text if not combining(char))
