"""The ways out for an entry: journald, through systemd-python or its own protocol, and syslog."""

from __future__ import annotations

import errno
import os
import re
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from math import inf

from reaper.linux import machine

JOURNAL = "/run/systemd/journal/socket"
SYSLOG = "/dev/log"
_DAEMON_FACILITY = 3
_LONGEST_SYSLOG_LINE = 8000
_DEFAULT_BURST = 10_000
_LEVELS = ("emerg", "alert", "crit", "err", "warning", "notice", "info", "debug")
_SETTINGS = ("/usr/lib/systemd", "/usr/local/lib/systemd", "/run/systemd", "/etc/systemd")  # the later ones win


@cache
def library() -> Callable[..., None] | None:
    try:
        from systemd._journal import sendv  # what systemd.journal passes on, without its slow imports
    except ImportError:
        return None
    sender: Callable[..., None] = sendv
    return sender


def is_there(socket: str) -> bool:
    return os.access(socket, os.W_OK)


def to_journal(entry: dict[str, str]) -> None:
    """No value may hold a newline."""
    if not is_there(JOURNAL):  # the library would drop the entry in silence
        raise OSError(errno.ENOENT, "journald is not running")
    lines = [f"{name}={value}" for name, value in entry.items()]
    if sender := library():
        sender(*lines)
    else:
        _send(JOURNAL, "\n".join([*lines, ""]).encode())


def to_syslog(priority: int, line: str) -> None:
    head = f"<{_DAEMON_FACILITY * 8 + priority}>reaper[{os.getpid()}]"
    with suppress(OSError):
        _send(SYSLOG, f"{head}: {line}".encode()[:_LONGEST_SYSLOG_LINE])


def _send(address: str, data: bytes) -> None:
    import socket

    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
        try:
            sender.sendto(data, address)
        except OSError as error:
            if error.errno not in (errno.EMSGSIZE, errno.ENOBUFS):
                raise
            from tempfile import TemporaryFile

            with TemporaryFile(dir="/dev/shm") as file:  # journald takes a large entry as a deleted file
                file.write(data)
                file.flush()
                sender.connect(address)
                socket.send_fds(sender, [b""], [file.fileno()])


@cache
def journal_burst() -> float:
    """How many entries in a row journald takes from our unit, which under cron is cron's own, before it drops any."""
    for burst in (_of_our_unit("log-rate-limit-burst"), _of_journald("RateLimitBurst")):
        if burst.isdecimal():
            return int(burst) or inf
    return _DEFAULT_BURST


def why_not_stored(priority: int) -> str:
    """The setting with which journald takes such an entry and stores it nowhere, or ""."""
    if _of_journald("Storage") == "none":
        return "Storage=none"
    level = _of_journald("MaxLevelStore")
    with suppress(OSError):  # the kernel's command line wins
        given = re.findall(
            r"\bsystemd\.journald\.max[_-]level[_-]store=(\w+)", os.fsdecode(machine.read("/proc/cmdline"))
        )
        level = given[-1] if given else level
    for key, limit in (("MaxLevelStore", level), ("LogLevelMax", _of_our_unit("log-level-max"))):
        if limit in _LEVELS[:priority] or limit in map(str, range(priority)):
            return f"{key}={limit}"
    return ""


def _of_our_unit(setting: str) -> str:
    with suppress(OSError, IndexError):
        unit = re.findall(r"[^/\n]+\.service", os.fsdecode(machine.read("/proc/self/cgroup")))[0]
        return os.readlink(f"/run/systemd/units/{setting}:{unit}")
    return ""


def _of_journald(key: str) -> str:
    files = {}  # by the name that orders them
    for top in _SETTINGS:
        if os.path.exists(f"{top}/journald.conf"):
            files[""] = f"{top}/journald.conf"
        with suppress(OSError):
            names = os.listdir(f"{top}/journald.conf.d")
            files.update({name: f"{top}/journald.conf.d/{name}" for name in names if name.endswith(".conf")})
    values = [""]
    for _, file in sorted(files.items()):
        with suppress(OSError):
            values += re.findall(rf"(?m)^[ \t]*{key}[ \t]*=[ \t]*(\w*)", os.fsdecode(machine.read(file)))
    return values[-1]
