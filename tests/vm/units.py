"""The installed units of the guest."""

from pathlib import Path

from support import run

CONFIG = Path("/etc/reaper/reaper.yaml")


def systemctl(*arguments):
    return run("systemctl", *arguments, check=True).stdout.strip()


def show(name, unit="reaper"):
    return systemctl("show", "--value", "-p", name, unit)
