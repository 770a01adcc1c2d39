"""Events, for the systemd journal. Without it they go to syslog and standard error."""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Mapping
from contextlib import suppress
from enum import Enum

from reaper.background import shared_lock
from reaper.journal import transports
from reaper.linux import machine
from reaper.text import printable

_RATE_WINDOW = 30.0  # journald's default
CRITICAL = 2
ERROR = 3
WARNING = 4
NOTICE = 5
INFO = 6

Fields = Mapping[str, object]  # named without the REAPER_ prefix; None is left out


class Event(Enum):
    REAPED = "7a107a06e0dc4d39866734aa7ae880f4", NOTICE
    WOULD_REAP = "160918fff364462099407eb863110fca", NOTICE
    FAILED = "305949e3be6d4a61baa69196b2abc364", ERROR
    PUT_BACK = "66015bda306445c78fa8331ee9b48937", ERROR
    LOST = "4810e62523ee4c22a113167131567807", CRITICAL
    SET_ASIDE = "8224492013a1456d9d49068deaadc9cf", WARNING
    LONG_HELD = "d6086dfd836949808094901c0a531692", WARNING
    PROBLEM = "2bdd74e184ba4bc4b769e5cb02ffa3f2", WARNING
    BLIND = "1f1d52cbfcc0410fa3640d2dca0c42ca", ERROR
    RESOLVED = "4f7ced4651d748068e4eaac8a2317caf", INFO
    CONFIGURED = "d4c025e6b2804a949441b462736b6e24", INFO
    BAD_CONFIG = "e122c51c55164b1fa62e44d46e0c2aa2", ERROR
    HOOK_FAILED = "59244eec55654c1493c38d88fb6d61fa", ERROR
    STARTED = "e07949729e004600a646ce32b044a786", INFO
    FINISHED = "8b731475ddb546a4a03df62174e5e1a6", INFO
    SKIPPED = "c469a281a955433399f359d50f903201", INFO
    STOPPED = "a6e3e0bcf84742db8eac882a08dcfa9a", NOTICE
    JOB_OVERDUE = "3c1f6b0e8d7a4e52a9b4c6d2f0e17a35", ERROR
    CRASH_LOOP = "b0d1c7e2f5a84b6c9e3d7a1f4c8b2e60", ERROR
    RUN_FAILED = "c7e41d9b52a6480f8b3a6e0d94f172c5", NOTICE
    WRONG_REAP = "5e8f2a9c1d374b06a7c4e9b3d6f0a812", WARNING
    HOLDS = "9a4c6e1b8f2d4075b3e7c5a9d1f6e284", INFO

    def __init__(self, message_id: str, priority: int) -> None:
        self.message_id = message_id
        self.priority = priority
        self.label = self._name_.lower().replace("_", "-")


_muted = False
_echo = False
_as_json = False
_has_said_unreached = False
_one_writer = shared_lock()


def configure(muted: bool = False, echo: bool = False, as_json: bool = False) -> None:
    """`muted` keeps all out of the system's logs, for a dry run. The others copy it to standard error or output."""
    global _muted, _echo, _as_json
    _muted = muted
    _echo = echo and not as_json
    _as_json = as_json


def is_reached() -> bool:
    return transports.is_there(transports.JOURNAL)


def stores_reaps() -> bool:
    return is_reached() and not transports.why_not_stored(Event.REAPED.priority)


def describe() -> str:
    if is_reached() and not stores_reaps():
        setting = transports.why_not_stored(Event.REAPED.priority)
        return f"the journal is reached, but with {setting} it stores no reap, so reaps go to standard error too"
    if is_reached() and transports.library():
        return "the journal is reached"
    if is_reached():
        without = "systemd-python is not installed, so the standard library is used, and nothing is lost"
        return f"the journal is reached; {without}"
    lost = "`journalctl`, `reaper report` and the history in `reaper explain` are lost"
    if transports.is_there(transports.SYSLOG):
        return f"the journal is not reached, so entries go to syslog, cut at 8,000 bytes, and to standard error; {lost}"
    return f"the journal is not reached, nor is syslog, so entries go only to standard error; {lost}"


def entry(event: Event, message: str, fields: Fields, priority: int | None = None) -> dict[str, str]:
    named = {"REAPER_" + name: printable(str(value)) for name, value in fields.items() if value is not None}
    named["MESSAGE"] = printable(message)
    named["MESSAGE_ID"] = event.message_id
    named["PRIORITY"] = str(priority or event.priority)
    named["REAPER_EVENT"] = event.label
    named["SYSLOG_IDENTIFIER"] = "reaper"
    return named


def send(named: dict[str, str]) -> str:
    """Returns why the journal was not reached, or ""."""
    if _muted:
        return "this is a dry run"
    try:
        transports.to_journal(named)
    except OSError as error:
        if transports.is_there(transports.SYSLOG):
            transports.to_syslog(int(named["PRIORITY"]), _in_one_line(named))
        return error.strerror or str(error)
    return ""


def _in_one_line(named: dict[str, str]) -> str:
    shown = " ".join([f"{name}={value!r}" for name, value in named.items() if name.startswith("REAPER_")])
    return f"{named['MESSAGE']} [{shown}]"


def json_line(event: str, message: str, fields: Fields) -> bytes:
    import json

    head = {"time": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime()), "event": event, "host": machine.host_name()}
    return json.dumps({**head, "message": message, **{name.lower(): v for name, v in fields.items()}}).encode() + b"\n"


def _print_json(named: dict[str, str]) -> None:
    fields = {name.removeprefix("REAPER_"): value for name, value in named.items() if name != "SYSLOG_IDENTIFIER"}
    line = json_line(named["REAPER_EVENT"], named["MESSAGE"], fields)
    with _one_writer:
        while line:
            line = line[os.write(1, line) :]


def log(event: Event, message: str, fields: Fields | None = None, echo: bool = False, fallback: bool = True) -> None:
    """Without `fallback` it stays off standard error, also where there is no journal."""
    named = entry(event, message, fields or {})
    is_missed = bool(send(named))
    if _as_json:
        with suppress(OSError):
            _print_json(named)
            is_missed = False
    if (is_missed or echo or _echo) and fallback:
        complain(message)


def log_reap(named: dict[str, str]) -> None:
    """Raises OSError if the entry reached nobody, so that the lock stays in its slot until one can."""
    global _has_said_unreached
    why = send(named)
    if _as_json:
        _print_json(named)
    elif why or _rate_limit.may_drop_the_next_reap():
        if why and not _has_said_unreached:
            _has_said_unreached = True
            complain(f"the journal was not reached ({why}), so reaps are logged here")
        _write(_in_one_line(named))
    elif _echo:
        complain(named["MESSAGE"])


class _RateLimit:
    """journald drops in silence what it is set not to store, and all past a rate limit that other jobs use up too."""

    def __init__(self) -> None:
        self._window_began = -_RATE_WINDOW
        self._reaps = 0  # in this window
        self._stores_reaps = True

    def may_drop_the_next_reap(self) -> bool:
        if time.monotonic() > self._window_began + _RATE_WINDOW:
            self._window_began = time.monotonic()
            self._reaps = 0
            self._stores_reaps = not transports.why_not_stored(Event.REAPED.priority)
        if not self._stores_reaps:
            return True
        self._reaps += 1
        safe = transports.journal_burst() / 2
        if self._reaps - 1 <= safe < self._reaps:  # a warning has a limit of its own
            danger = f"more than {safe:.0f} reaps in a row: journald's rate limit may drop some"
            log(Event.PROBLEM, f"{danger}, so the rest go to standard error too", echo=True)
        return self._reaps > safe


_rate_limit = _RateLimit()


def complain(message: str) -> None:
    try:
        _write(printable(message))
    except OSError:
        pass


def _write(line: str) -> None:
    if sys.stderr is None:
        raise OSError("standard error is closed")
    sys.stderr.write(f"reaper: {line}\n")
    sys.stderr.flush()
