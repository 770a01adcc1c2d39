"""What happened to one job and when, from the journal."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from reaper.compat import NamedTuple
from reaper.journal import Event, reader
from reaper.runs import Ending, RunOutcome
from reaper.text import duration, printable

Entry = Mapping[str, str]

_SAME_RUN = 10.0  # a reap and the news of how its run ended are at most so far apart
_WHY_REAPED = {
    "expired": "its lock was past its ttl, and was reaped",
    "rebooted": "its lock was from before the reboot, and was reaped",
}
_ALARMS = (Event.LONG_HELD, Event.JOB_OVERDUE, Event.CRASH_LOOP)
_AS_THEY_ARE = (
    Event.FAILED,
    Event.PUT_BACK,
    Event.LOST,
    Event.PROBLEM,
    Event.HOOK_FAILED,
    Event.WOULD_REAP,
    Event.WRONG_REAP,
)


class Happening(NamedTuple):
    first: float
    last: float
    text: str
    times: int = 1  # in a row


def of(lock: str, since: str) -> list[Happening]:
    entries = list(reader.entries(f"REAPER_LOCK={printable(lock)}", "--all", f"--since={since}"))
    happenings: list[Happening] = []
    for when, text in _told(entries, printable(lock)):
        if happenings and happenings[-1].text == text:
            happenings[-1] = happenings[-1]._replace(last=when, times=happenings[-1].times + 1)
        else:
            happenings.append(Happening(when, when, text))
    return happenings


def _time_of(entry: Entry) -> float:
    return int(entry.get("__REALTIME_TIMESTAMP", 0)) / 1e6


def _is(entry: Entry, *events: Event) -> bool:
    return any(entry.get("MESSAGE_ID") == event.message_id for event in events)


def _told(entries: Sequence[Entry], lock: str) -> Iterator[tuple[float, str]]:
    open_problems: set[str] = set()  # `--once` logs some at each run
    for index, entry in enumerate(entries):
        problem = entry.get("REAPER_PROBLEM", "")
        if _is(entry, *_ALARMS):
            text = "" if problem in open_problems else _alarm(entry)
            open_problems.add(problem)
        elif _is(entry, Event.RESOLVED):
            is_news = problem in open_problems and not _is_followed_by_a_reap(entry, entries[index + 1 : index + 3])
            text = "in order again" if is_news else ""
            open_problems.discard(problem)
        elif _is(entry, Event.RUN_FAILED) and _is_told_by_a_reap(entry, entries[max(index - 20, 0) : index]):
            text = ""
        else:
            text = _text_of(entry, lock)
        if _is(entry, Event.REAPED):
            open_problems -= {"stuck", "long-held", "crash-loop"}
        if text:
            yield _time_of(entry), text


def _alarm(entry: Entry) -> str:
    if "REAPER_WHY" not in entry:
        return entry.get("MESSAGE", "")
    overdue = "overdue, " if _is(entry, Event.JOB_OVERDUE) else ""
    return f"{overdue}{entry.get('REAPER_CAUSE', '').replace('-', ' ')}: {entry['REAPER_WHY']}"


def _is_followed_by_a_reap(entry: Entry, later: Sequence[Entry]) -> bool:
    """The daemon sees the lock go before `reaper clear` has logged that."""
    return any(_is(each, Event.REAPED) and _time_of(each) < _time_of(entry) + 1 for each in later)


def _is_told_by_a_reap(run: Entry, earlier: Sequence[Entry]) -> bool:
    reaps = (entry for entry in earlier if _is(entry, Event.REAPED) and _time_of(entry) > _time_of(run) - _SAME_RUN)
    return any(reap.get("REAPER_EXIT_STATUS") == run.get("REAPER_EXIT_STATUS") for reap in reaps)


def _text_of(entry: Entry, lock: str) -> str:
    ending = ending_of(entry)
    if _is(entry, Event.REAPED):
        return _reap(entry, ending)
    if _is(entry, Event.RUN_FAILED, Event.FINISHED):
        if entry.get("REAPER_OUTCOME") in ("timeout", "lock-lost"):
            return "timed out" if entry["REAPER_OUTCOME"] == "timeout" else "lost its lock, and was ended"
        return str(ending) if ending and ending.status else ""
    if _is(entry, Event.SKIPPED):
        return "skipped, since its lock was busy or it was too soon"
    if _is(entry, Event.STOPPED):
        return "not started, since a STOP file was there"
    if _is(entry, *_AS_THEY_ARE):
        return entry.get("MESSAGE", "").removeprefix(lock).lstrip(": ").partition(". Next step")[0][:300]
    return ""


def _reap(entry: Entry, ending: Ending | None) -> str:
    reason = entry.get("REAPER_REASON", "")
    if reason == "cleared":
        age = seconds_in(entry, "REAPER_AGE")
        blocked = "" if age is None else f"blocked for {duration(age)}, "
        return f"{blocked}cleared by {entry.get('REAPER_USER', 'hand')}"
    if reason in _WHY_REAPED:
        return _WHY_REAPED[reason]
    if ending is None:
        return "its owner had gone; its lock was reaped"
    return f"{ending}; its lock was reaped" if ending.status else ""  # the runs that finished are only counted


def ending_of(entry: Entry) -> Ending | None:
    status = entry.get("REAPER_EXIT_STATUS", "")
    if not (status.isdecimal() and len(status) < 4 and int(status) < 256):
        return None
    is_a_signal = 128 < int(status) <= 128 + 64 and entry.get("REAPER_OUTCOME") != RunOutcome.FAILED
    return Ending(int(status) - 128 if is_a_signal else int(status) << 8)


def seconds_in(entry: Entry, field: str) -> float | None:
    """Any user can write an entry."""
    try:
        seconds = float(entry.get(field, ""))
    except ValueError:
        return None
    return seconds if 0 <= seconds < 1e10 else None
