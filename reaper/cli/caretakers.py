"""Does anything run the reaper on this host?"""

from __future__ import annotations

import os
import re
import subprocess
from collections.abc import Iterator
from contextlib import suppress
from glob import glob

from reaper.cli.parsing import COMMANDS
from reaper.linux import machine, processes

_CRONTABS = ("/etc/crontab", "/etc/cron.d/*", "/etc/cron.hourly/*", "/var/spool/cron/*", "/var/spool/cron/crontabs/*")
_NO_DAEMON = {*COMMANDS, "--once", "-n", "--dry-run"}


def find() -> str | None:
    return next(_all(), None)


def is_a_daemon(pid: int) -> bool:
    return processes.is_a_reaper(pid) and not _NO_DAEMON.intersection(processes.command_of(pid))


def _all() -> Iterator[str]:
    for pid in filter(is_a_daemon, processes.all_pids()):
        yield f"a daemon (process {pid})"
    with suppress(OSError, subprocess.TimeoutExpired):
        if not subprocess.run(
            ["systemctl", "is-active", "reaper-once.timer"], capture_output=True, timeout=10
        ).returncode:
            yield "reaper-once.timer"
    for file in (file for pattern in _CRONTABS for file in glob(pattern) if os.path.isfile(file)):
        with suppress(OSError):
            if re.search(rb"(?m)^[^#\n]*\breaper\b[^#\n]* --once\b", machine.read(file)):
                yield f"a cron job in {file}"
