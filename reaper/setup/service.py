"""Have systemd run the daemon with the new config."""

from __future__ import annotations

import os
import subprocess

from reaper.model import DEFAULT_FILE
from reaper.setup import SetupError

UNIT = "reaper.service"


def has_systemd() -> bool:
    return os.path.isdir("/run/systemd/system")


def can_run(config_file: str) -> bool:
    """The unit reads only the default config, and pip installs no unit."""
    if config_file != DEFAULT_FILE or not has_systemd():
        return False
    return _systemctl("show", "--value", "--property=LoadState").stdout.strip() not in ("not-found", "")


def is_active(also_at_boot: bool = False) -> bool:
    if also_at_boot and _systemctl("is-enabled").returncode:
        return False
    return _systemctl("is-active").returncode == 0


def start_or_reload() -> str:
    """Return which of the two it was."""
    is_running = is_active()
    for verb in ("enable", "reload" if is_running else "start"):
        done = _systemctl(verb)
        if done.returncode:
            raise SetupError(f"`systemctl {verb} {UNIT}` failed: {' '.join(done.stderr.split())}")
    return "reloaded" if is_running else "started"


def _systemctl(*arguments: str) -> subprocess.CompletedProcess[str]:
    command = ["systemctl", *arguments, UNIT]
    return subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
