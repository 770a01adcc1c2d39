"""Events for the systemd journal, or for standard error when there is none."""

import os
import sys
from collections.abc import Callable, Mapping
from enum import Enum
from functools import cache

from reaper.text import printable

SOCKET = "/run/systemd/journal/socket"
CRITICAL, ERROR, WARNING, NOTICE, INFO = 2, 3, 4, 5, 6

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

    def __init__(self, message_id: str, priority: int) -> None:
        self.message_id = message_id
        self.priority = priority
        self.label = self._name_.lower().replace("_", "-")


_muted = False
_echo = False
_said_unreached = False


def configure(muted: bool = False, echo: bool = False) -> None:
    """`muted` keeps everything out of the journal, for a dry run. `echo` copies everything to standard error."""
    global _muted, _echo
    _muted, _echo = muted, echo


@cache
def _sender() -> Callable[..., None] | None:
    try:
        from systemd._journal import sendv  # what systemd.journal passes on, without its slow imports
    except ImportError:
        return None
    sender: Callable[..., None] = sendv
    return sender


def why_unreached() -> str:
    if not os.access(SOCKET, os.W_OK):  # without it, the library drops entries in silence
        return "journald is not running"
    return "" if _sender() else "systemd-python is not installed; add the extra `journal`"


def entry(event: Event, message: str, fields: Fields, priority: int | None = None) -> dict[str, str]:
    named = {f"REAPER_{name}": printable(str(value)) for name, value in fields.items() if value is not None}
    named["MESSAGE"] = printable(message)
    named["MESSAGE_ID"] = event.message_id
    named["PRIORITY"] = str(priority or event.priority)
    named["REAPER_EVENT"] = event.label
    named["SYSLOG_IDENTIFIER"] = "reaper"
    return named


def send(named: dict[str, str]) -> str:
    """Returns why the journal was not reached, or ""."""
    if why := "this is a dry run" if _muted else why_unreached():
        return why
    try:
        if sender := _sender():
            sender(*[f"{name}={value}" for name, value in named.items()])
    except OSError as error:
        return error.strerror or str(error)
    return ""


def log(event: Event, message: str, fields: Fields | None = None, echo: bool = False) -> None:
    if send(entry(event, message, fields or {})) or echo or _echo:
        complain(message)


def log_reap(named: dict[str, str]) -> None:
    """Raises OSError if the entry reached nobody, so that the lock stays in its slot until one can."""
    global _said_unreached
    why = send(named)
    if why and not _said_unreached:
        _said_unreached = True
        complain(f"the journal was not reached ({why}), so reaps are logged here")
    if why:
        shown = " ".join(f"{name}={value!r}" for name, value in named.items() if name.startswith("REAPER_"))
        _write(f"{named['MESSAGE']} [{shown}]")
    elif _echo:
        complain(named["MESSAGE"])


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
