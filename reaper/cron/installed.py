"""Find out which cron is installed, and so by which rules it reads a crontab. The program is read, and never run."""

from __future__ import annotations

import os
import re
from functools import cache

from reaper.compat import NamedTuple
from reaper.linux import processes

_PROGRAMS = ("/usr/sbin/cron", "/usr/sbin/crond", "/usr/bin/crond", "/sbin/crond")
_OPTION_FILES = ("/etc/default/cron", "/etc/default/cronie", "/etc/sysconfig/crond")
_PID_FILES = ("/run/crond.pid", "/run/cron.pid")
_MAX_BYTES = 32 * 1024 * 1024


class Cron(NamedTuple):
    """Where crons differ. Each default is the one that accuses no job, for a cron whose rules are not known."""

    is_debians: bool = False
    is_cronie: bool = False
    default_path: str | None = None
    spool: str | None = None  # the directory of the users' crontabs
    checks_modes: bool = False
    checks_names: bool = False
    max_command: int = 131_071  # bytes
    takes_an_empty_setting: bool = True
    takes_text_after_a_field: bool = True
    may_end_a_range_on_sunday: bool = True

    @property
    def is_known(self) -> bool:
        return self.is_debians or self.is_cronie


@cache
def cron() -> Cron:
    for path in _PROGRAMS:
        program = _content_of(path)
        if b"INSECURE MODE (mode 0600 expected)" in program:
            return _debians_cron()
        if b"cronie" in program and b"BAD FILE MODE" in program:
            return _cronie(program)
    return Cron()


@cache
def run_parts_is_debians() -> bool:
    return os.path.exists("/etc/debian_version") and _content_of("/bin/run-parts").startswith(b"\x7fELF")


@cache
def run_parts_is_red_hats() -> bool:
    return b"jobs.deny" in _content_of("/bin/run-parts")


def _debians_cron() -> Cron:
    packages = _content_of("/var/lib/dpkg/status")
    version = re.search(rb"\nPackage: cron\n(?:.+\n)*?Version: 3\.0pl1-([0-9]+)(.*)", packages)
    flags = _flags()
    inherits_its_path = not version or b"ubuntu" in version[2] or "P" in flags  # Ubuntu's unit gives it -P
    return Cron(
        is_debians=True,
        default_path=None if inherits_its_path else "/usr/bin:/bin",
        spool="/var/spool/cron/crontabs",
        checks_modes=True,
        checks_names="l" not in flags,
        max_command=998,
        takes_an_empty_setting=not version or int(version[1]) >= 187,
        may_end_a_range_on_sunday=False,
    )


def _cronie(program: bytes) -> Cron:
    found = re.search(rb"cronie ([0-9]+)\.([0-9]+)\.([0-9]+)", program)
    version = tuple(map(int, found.groups())) if found else ()
    spools = set(re.findall(rb"(/var/spool/cron(?:/tabs|/crontabs)?)\0", program))
    flags = _flags()
    return Cron(
        is_cronie=True,
        default_path=None if "P" in flags else "/usr/bin:/bin:/usr/sbin:/sbin",  # an older one has only a part of it
        spool=os.fsdecode(spools.pop()) if len(spools) == 1 else None,
        checks_modes="p" not in flags,
        checks_names=True,
        takes_text_after_a_field=version < (1, 6),
        may_end_a_range_on_sunday=not version or version > (1, 7, 2),  # the newest that was tried
    )


def _flags() -> str:
    """Return the letters of the flags that cron runs with, or is set up to be started with."""
    words = []
    for path in _OPTION_FILES:
        for options in re.findall(r"(?m)^(?:EXTRA_OPTS|CRONDARGS)=(.*)", os.fsdecode(_content_of(path))):
            words += re.split(r"""[\s'"]+""", options)
    for path in _PID_FILES:
        if pid := re.fullmatch(rb"\s*([0-9]{1,7})\s*", _content_of(path)):
            words += processes.command_of(int(pid[1]))
    return "".join(word for word in words if word.startswith("-"))


def _content_of(path: str) -> bytes:
    try:
        with open(path, "rb") as file:
            return file.read(_MAX_BYTES)
    except OSError:
        return b""
