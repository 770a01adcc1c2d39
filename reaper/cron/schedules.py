"""Check a schedule as cron does, and work out how long it can go without a run."""

from __future__ import annotations

import re
from collections.abc import Iterator
from datetime import datetime, timedelta
from functools import cache
from itertools import takewhile

from reaper.text import MAX_DURATION

NICKNAMES = {
    "@reboot": "",
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
}
_FIELDS = (
    ("minute", 0, 59, ""),
    ("hour", 0, 23, ""),
    ("day of the month", 1, 31, ""),
    ("month", 1, 12, "jan feb mar apr may jun jul aug sep oct nov dec"),
    ("day of the week", 0, 7, "sun mon tue wed thu fri sat"),
)
_START = datetime(2023, 12, 31, 23, 59)
_HOUR = 3600
_DAY = 86400


def fault_in(schedule: str, is_cronie: bool) -> str:
    """Return why cron would refuse the schedule, or "". cronsim cannot tell, since it takes more than cron does."""
    if schedule.startswith("@"):
        return "" if schedule in NICKNAMES else f"{schedule[:20]} is no schedule"
    for field, (name, lowest, highest, words) in zip(schedule.split(), _FIELDS):
        for part in field.lower().split(","):
            ends = _ends_of(part, is_cronie)
            if ends is None or not all(_is_within(end, lowest, highest, words) for end in ends):
                return f"{field[:20]!r} is no {name}"
    return ""


def _ends_of(part: str, is_cronie: bool) -> list[str] | None:
    """Return the values that bound one item of a field, such as 1 and 5 for `1-5/2`, or None if it is malformed."""
    layouts = [r"(?:\*|(\w+)-(\w+))(?:/0*[1-9][0-9]{0,3})?", r"(\w+)"]
    if is_cronie:
        layouts.append(r"(\w*)~(\w*)")  # a moment that it picks at random
    for layout in layouts:
        if found := re.fullmatch(layout, part, re.ASCII):
            return [end for end in found.groups() if end]
    return None


def _is_within(end: str, lowest: int, highest: int, words: str) -> bool:
    if end.isdigit():
        return len(end) < 9 and lowest <= int(end) <= highest
    return end in words.split()


def expect_every(schedule: str) -> float | None:
    """Return for how long a healthy job may go without finishing a run."""
    gap = longest_gap(schedule)
    if gap is None or gap > MAX_DURATION / 2:
        return None
    # Three runs of a frequent job, and one of a daily job, whose hour a change to summer time can skip.
    missed_runs = max(min(3 * gap, _DAY), gap / 4)
    slow_run_or_clock_change = min(gap, 2 * _HOUR)
    return max(gap + missed_runs + slow_run_or_clock_change, _HOUR)


@cache
def longest_gap(schedule: str) -> float | None:
    """Return the most seconds between two runs, or None if the schedule has no rhythm, as @reboot, or never comes."""
    from cronsim import CronSimError

    spelled_out = NICKNAMES.get(schedule, schedule)
    # Any one moment of a random range will do.
    fields = re.sub(r"(\w*)~\w*", lambda found: found[1] or "1", spelled_out).split()
    if not fields:
        return None
    try:
        minutes = [moment.minute for moment in _run_times(f"{fields[0]} * * * *", _HOUR)]
        hours = [moment.hour for moment in _run_times(f"0 {fields[1]} * * *", _DAY)]
        days = _most_days_between(*fields[2:])
    except CronSimError:
        return None
    if not (minutes and hours and days):
        return None
    times = [hour * _HOUR + minute * 60 for hour in hours for minute in minutes]
    gaps_within_a_day = [late - early for early, late in zip(times, times[1:])]
    gap_between_days = days * _DAY - times[-1] + times[0]
    return max([gap_between_days, *gaps_within_a_day])


@cache
def _most_days_between(day: str, month: str, weekday: str) -> int:
    if day == month == "*":
        span = 15
    elif weekday == "*":
        span = 5 * 366
    else:
        span = 28 * 366  # weekdays and leap years fall alike every 28 years
    moments = _run_times(f"0 0 {day} {month} {weekday}", span * _DAY)
    return max(((late - early).days for early, late in zip(moments, moments[1:])), default=0)


@cache
def _run_times(schedule: str, seconds: int) -> list[datetime]:
    from cronsim import CronSim

    runs: Iterator[datetime] = CronSim(schedule, _START)
    return list(takewhile(lambda moment: moment <= _START + timedelta(seconds=seconds), runs))
