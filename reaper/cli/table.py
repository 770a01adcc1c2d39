"""One line for each row, fitted to the terminal, with problems in colour and their commands below."""

from __future__ import annotations

import os
from collections.abc import Sequence

from reaper.runs import job_name
from reaper.status.job_status import JobStatus
from reaper.status.lock_status import LockStatus
from reaper.status.problems import Severity
from reaper.text import printable

_USUAL_WIDTH = 80
_NARROWEST = 12  # that a column is cut to
_GAP = "  "
_CUT = "..."
_MOST_STEPS = 20

_COLOURS = {Severity.WARNING: "\033[33m", Severity.CRITICAL: "\033[31m"}


def owner_of(lock: LockStatus) -> str:
    judgement = lock.judgement
    if judgement is None:
        return ""
    parts = (judgement.holder,) if judgement.holder else (judgement.contents.pid, judgement.contents.host)
    return "@".join(str(part) for part in parts if part)


def state_of(status: LockStatus | JobStatus) -> str:
    """A problem stands out in capitals."""
    return status.cause.state.upper() if status.severity else status.cause.state


def cause_as_json(status: LockStatus | JobStatus) -> dict[str, object]:
    cause = status.cause
    step = printable(status.next_step.text)
    return {"job": job_name(status.path), "cause": cause.condition, "why": printable(cause.why), "next_step": step}


def show_next_steps(named: Sequence[tuple[str, LockStatus | JobStatus]]) -> None:
    problems = [(name, status) for name, status in named if status.severity and status.next_step.is_needed]
    if problems:
        print()
    for name, status in problems[:_MOST_STEPS]:
        show_command(name, status.next_step.condition, status.next_step.command)
    if len(problems) > _MOST_STEPS:
        print(f"`reaper explain` has the steps for the other {len(problems) - _MOST_STEPS}.")


def show(headings: Sequence[str], rows: Sequence[tuple[Severity, Sequence[str]]]) -> None:
    """A column that is empty throughout is left out. A path that is too long loses its start, other text its end."""
    used = [index for index in range(len(headings)) if any(cells[index] for _, cells in rows)]
    lines = [[printable(cells[index]) or "-" for index in used] for _, cells in [(None, headings), *rows]]
    widths = _fitted([max(map(_width, column)) for column in zip(*lines)])
    for severity, cells in zip([Severity.OK, *(severity for severity, _ in rows)], lines):
        padded = (_fit(cell, width) for cell, width in zip(cells, widths))
        print(coloured(_GAP.join(padded).rstrip(), severity))


def show_command(subject: str, condition: str, command: str) -> None:
    """The command stands whole on a line of its own, so that it can be pasted."""
    from textwrap import fill

    print(fill(printable(f"{subject}: {condition}:" if condition else f"{subject}:"), width()))
    print(f"    {printable(command)}")


def width() -> int:
    columns = os.environ.get("COLUMNS", "")
    if columns.isdecimal() and len(columns) < 6 and int(columns):
        return int(columns)
    return (os.get_terminal_size(1).columns if os.isatty(1) else 0) or _USUAL_WIDTH


def _fitted(widths: list[int]) -> list[int]:
    """Take from the widest column until all fit. The last one says why, so it may stay twice as wide as another."""
    room = width() - len(_GAP) * (len(widths) - 1)
    widths = [min(each, room) for each in widths]
    while sum(widths) > room:
        claims = {index: each for index, each in enumerate(widths) if each > _NARROWEST}
        if not claims:
            break
        last = len(widths) - 1
        widths[max(claims, key=lambda index: claims[index] / (2 if index == last else 1))] -= 1
    return widths


def _fit(cell: str, width: int) -> str:
    if _width(cell) > width:
        is_a_path = cell.startswith("/")
        cell = cell[-width:] if is_a_path else cell[:width]
        while _width(cell) > width - len(_CUT):
            cell = cell[1:] if is_a_path else cell[:-1]
        cell = _CUT + cell if is_a_path else cell + _CUT
    return cell + " " * (width - _width(cell))


def coloured(line: str, severity: Severity) -> str:
    is_wanted = severity and os.isatty(1) and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
    return f"{_COLOURS[severity]}{line}\033[0m" if is_wanted else line


def _width(text: str) -> int:
    if text.isascii():
        return len(text)
    from unicodedata import combining, east_asian_width

    return sum(2 if east_asian_width(char) in "WF" else 1 for char in text if not combining(char))
