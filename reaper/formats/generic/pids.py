"""Parse a lock file that holds a PID, alone or with a time or a host."""

from __future__ import annotations

import re

from reaper.formats.fields import HOST, PID, ParserInput, as_pid, as_start
from reaper.model import Contents, Reason, Unrecognised
from reaper.text import canonical_host

_HOST_AND_PID = (
    rf"(?!(?i:pid|heartbeat):){HOST}:{PID}(?::(?P<uptime>[0-9]{{1,9}}\.[0-9]+))?",  # `pid:7` is metadata
    rf"{PID}(?:@|\s+){HOST}",
)
_EPOCH = r"(?:1[0-9]{9}|2[0-9]{9})(?:[0-9]{3}|\.[0-9]+)?"
_WORD = r"[^\W\d_]{2,4}\.?"
_CLOCK = r"\d\d:\d\d:\d\d(?: [AP]M)?"
_DATES = (
    r"20\d\d[-/]\d\d[-/]\d\d(?:[ Tt_]\d\d:\d\d[\d:.,]*)?(?: ?(?:[+-][\d:]+|[A-Z]{1,5}))?",
    rf"{_WORD},? (?:{_WORD} +\d\d?| ?\d\d?\.? {_WORD}(?: \d{{4}})?) {_CLOCK}(?: [A-Z]{{2,5}}| [+-]\d+)?(?: \d{{4}})?",
)
_TIME = "|".join([_EPOCH, *_DATES])
_PID_AND_TIME = (
    rf"(?P<pid>[0-9]{{1,7}})(?: *[:|,;] *|\s+)(?P<time>{_TIME})",
    rf"(?P<time>{_EPOCH})(?: *[:|,;] *|\s+)(?P<pid>[0-9]{{1,7}})",
    # With a clock time, or `2026-12-25 1230` would have a PID.
    rf"(?=.*\d:\d\d)(?P<time>{'|'.join(_DATES)})(?: *[|,;] *|\s+)(?P<pid>[0-9]{{1,7}})",
)
_PID_AND_MACHINE = rf"{PID}\s+(?P<machine>[0-9a-fA-F]{{32}})"
_MAX_LENGTH = 100
_TICKS_PER_SECOND = 100
_PORTS = (80, 443, 3000, 3306, 5000, 5432, 6379, 8000, 8080, 8443, 8888, 9000, 9090, 9200, 11211, 27017)
_MAY_BE_A_FLAG = Unrecognised(Reason.AMBIGUOUS, "it holds 1, which may be a flag and not a PID", "pid")


def pid(entry: ParserInput) -> Contents | None:
    text = entry.text
    if not text or text == "0":
        return None
    if not text.isdigit():
        text = text.removesuffix("\0")  # as a C program leaves it
        if not text.isdigit():
            return _with_machine(text) or _with_time(text)
    if text == "1" and not (entry.declared or re.search("(?i)(?<![a-z])pid", entry.name)):
        return Contents("pid", 1, or_else=_MAY_BE_A_FLAG)
    return Contents("pid", as_pid(text))


def only_a_time(entry: ParserInput) -> Unrecognised | None:
    """Recognise a file that holds a time and nothing else, as `date > LOCK` leaves it."""
    if not (entry.text and re.fullmatch(_TIME, entry.text)):
        return None
    return Unrecognised(Reason.UNRECOGNISED, "it holds a time, and no PID", "marker", time=as_start(entry.text))


def _with_machine(text: str) -> Contents | None:
    found = re.fullmatch(_PID_AND_MACHINE, text)
    return Contents("pid", as_pid(found["pid"]), machine_id=found["machine"].lower()) if found else None


def _with_time(text: str) -> Contents | None:
    if len(text) > _MAX_LENGTH or text[0] == "{" or re.fullmatch(_TIME, text):  # a year is no PID
        return None
    for layout in _PID_AND_TIME:
        if found := re.fullmatch(layout, text):
            return Contents("pid", as_pid(found["pid"]), started=as_start(found["time"]))
    return None


def host_pid_or_address(entry: ParserInput) -> Contents | Unrecognised | None:
    contents = host_pid(entry)
    if not contents or entry.declared or (entry.text or "").count(":") != 1:
        return contents
    address = Unrecognised(Reason.AMBIGUOUS, "it may be a host and a port, and not a PID", "host-pid")
    if not canonical_host(contents.host):
        return address
    return contents._replace(or_else=address) if contents.pid in _PORTS else contents


def host_pid(entry: ParserInput) -> Contents | None:
    if not entry.text:
        return None
    for layout in _HOST_AND_PID:
        if found := re.fullmatch(layout, entry.text):
            uptime = found.groupdict().get("uptime")
            # Writers derive this from a boot time in whole seconds, so it may be off by one.
            started_by = round((float(uptime) + 2) * _TICKS_PER_SECOND) if uptime else None
            return Contents("host-pid", as_pid(found["pid"]), found["host"], started_by_tick=started_by)
    return None
