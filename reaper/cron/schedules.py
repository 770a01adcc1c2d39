"""Check a schedule as cron does, and work out how long it can go without a run."""

from __future__ import annotations

import re
from collections.abc import Iterator
from datetime import datetime, timedelta
from functools import cache
from itertools import takewhile

from reaper.compat import NamedTuple
from reaper.cron.installed import Cron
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


class _Field(NamedTuple):
    name: str
    lowest: int
    highest: int
    names: str = ""


_FIELDS = (
    _Field("minute", 0, 59),
    _Field("hour", 0, 23),
    _Field("day of the month", 1, 31),
    _Field("month", 1, 12, "jan feb mar apr may jun jul aug sep oct nov dec"),
    _Field("day of the week", 0, 7, "sun mon tue wed thu fri sat"),
)
_ITEM = re.compile(
    r"(?:\*|(?P<first>[a-z0-9]+)-(?P<last>[a-z0-9]+)(?![a-z0-9]))(?:/(?P<step>[a-z0-9]+)|(?!/))"
    r"|(?P<single>[a-z0-9]+)(?![a-z0-9/-])"
)
_RANDOM_ITEM = re.compile(r"(?P<first>[a-z0-9]*)~(?P<last>[a-z0-9]*)")  # cronie picks one of these values
_MONTH_LENGTHS = (31, 29, 31, 30, 31, 30, 31, 31, 30, 31, 30, 31)
_START = datetime(2023, 12, 31, 23, 59)
_HOUR = 3600
_DAY = 86400


def fault_in(schedule: str, cron: Cron) -> str:
    """Return why cron would refuse the schedule, or "". cronsim cannot tell, since it takes more than cron does."""
    if schedule.startswith("@"):
        return "" if schedule in NICKNAMES else f"{schedule[:20]} is no schedule"
    for text, field in zip(schedule.split(" "), _FIELDS):
        if _values_of(text, field, cron) is None:
            return f"{text[:20]!r} is no {field.name}"
    return ""


def why_it_never_comes(schedule: str, cron: Cron) -> str:
    """For a schedule that cron accepts. Return "" if it may come."""
    if schedule.startswith("@"):
        return ""
    texts = schedule.split(" ")
    values = _all_values_of(schedule, cron)
    minutes, hours, days, months, weekdays = values
    has_a_date = any(day <= _MONTH_LENGTHS[month - 1] for month in months for day in days)
    # Cron takes either of the day and the weekday, unless one of them begins with a star.
    needs_both = texts[2].startswith("*") or texts[4].startswith("*")
    has_a_day = (has_a_date and weekdays) if needs_both else (has_a_date or weekdays)
    if minutes and hours and months and has_a_day:
        return ""
    backwards = [text for text, each in zip(texts, values) if not each]
    if not backwards:
        return "the date in its schedule does not exist"
    hint = "; at the end of a range, write Sunday as 7" if backwards == [texts[4]] else ""
    return f"the range {backwards[0][:20]} runs backwards, so it is empty{hint}"


def surely_coincide(one: str, other: str, cron: Cron) -> bool:
    """Return whether there is a minute in which both schedules start their jobs."""
    one = NICKNAMES.get(one, one)
    other = NICKNAMES.get(other, other)
    if "~" in one + other:
        return False
    if not (one and other):  # @reboot
        return one == other
    ours = _all_values_of(one, cron)
    theirs = _all_values_of(other, cron)
    return all(mine & yours for mine, yours in zip(ours, theirs))


def _all_values_of(schedule: str, cron: Cron) -> list[frozenset[int]]:
    return [_values_of(text, field, cron) or frozenset() for text, field in zip(schedule.split(" "), _FIELDS)]


@cache
def _values_of(text: str, field: _Field, cron: Cron) -> frozenset[int] | None:
    """Return the values that one field stands for, or None if cron refuses it."""
    values: set[int] = set()
    for item in text.lower().split(","):
        found = None if cron.is_debians else _RANDOM_ITEM.match(item)
        found = found or _ITEM.match(item)
        if not found:
            return None
        rest = item[found.end() :]
        if rest and not cron.takes_text_after_a_field:
            return None
        of_item = _values_of_item(found, field, cron)
        if of_item is None:
            return None
        values.update(of_item)
        if rest:  # cron skips all that is left of the field
            break
    if field is _FIELDS[-1]:
        values = {value % 7 for value in values}  # Sunday is 0 and 7
    return frozenset(values)


def _values_of_item(found: re.Match[str], field: _Field, cron: Cron) -> range | None:
    parts = found.groupdict()
    single = parts.get("single")
    first = _number(single or parts["first"] or str(field.lowest), field)
    last = _number(single or parts["last"] or str(field.highest), field)
    step = parts.get("step") or "1"
    if first is None or last is None or not re.fullmatch("0*[1-9][0-9]{0,8}", step):
        return None
    if first > last and "~" in found[0]:
        return None
    if field is _FIELDS[-1] and first > last == 0 and cron.may_end_a_range_on_sunday:
        last = 7
    return range(first, last + 1, int(step[-9:]))


def _number(word: str, field: _Field) -> int | None:
    names = field.names.split()
    if word in names:
        return field.lowest + names.index(word)
    if word.isdigit() and len(word) < 9 and field.lowest <= int(word) <= field.highest:
        return int(word)
    return None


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
