"""Tell whether cron, or the run-parts that it starts, passes over a file for its name, its place, owner or mode."""

from __future__ import annotations

import os
import re
import stat

from reaper.cron import files, installed
from reaper.cron.jobs import Fault
from reaper.text import shell_word

LISTS_OF_RUN_PARTS = ("jobs.deny", "jobs.allow")
_SKIPPED_BY_CRONIE = ("~", ".rpmsave", ".rpmorig", ".rpmnew")
_SKIPPED_BY_RED_HATS_RUN_PARTS = (*_SKIPPED_BY_CRONIE, ",", ",v", ".swp", ".cfsaved")
_BACKUP = re.compile(r"#.*|.*(?:[~,]|,v|\.(?:rpm\w+|dpkg-\w+|ucf-\w+|swp|cfsaved|bak|old|orig|save|disabled|off))")
_DEBIANS_NAMES = re.compile("[A-Za-z0-9_-]+")
_BAD_NAME = Fault("its file's name has a character other than letters, digits, _ and -")
_BACKUP_NAME = Fault("it is named like a backup")


def is_a_backup(path: str) -> bool:
    """Return whether the name shows that the file is not meant to run."""
    return bool(_BACKUP.fullmatch(os.path.basename(path)))


def fault_of_script(path: str) -> Fault | None:
    directory, name = os.path.split(path)
    if installed.run_parts_is_debians() and not _DEBIANS_NAMES.fullmatch(name):
        return _BAD_NAME
    if installed.run_parts_is_red_hats():
        if name.endswith(_SKIPPED_BY_RED_HATS_RUN_PARTS):
            return _BACKUP_NAME
        if _is_listed(name, f"{directory}/jobs.deny"):
            return Fault(f"it is listed in {directory}/jobs.deny")
        if _is_listed(name, f"{directory}/jobs.allow") is False:
            return Fault(f"it is not listed in {directory}/jobs.allow")
    if not os.stat(path).st_mode & 0o111:
        return Fault("it is not executable", f"chmod +x {shell_word(path)}")
    return None


def _is_listed(name: str, path: str) -> bool | None:
    """Return None if there is no such list."""
    try:
        return name in files.read(path).split("\n")
    except files.Unreadable:
        return None


def fault_of_name(path: str) -> Fault | None:
    """For a file in cron.d."""
    cron = installed.cron()
    name = os.path.basename(path)
    if cron.is_debians and cron.checks_names:
        return None if _DEBIANS_NAMES.fullmatch(name) else _BAD_NAME
    return _BACKUP_NAME if name.startswith("#") or name.endswith(_SKIPPED_BY_CRONIE) else None


def fault_of_crontab(path: str, owner: str) -> Fault | None:
    """For a file in one of cron's own places. `owner` is the user whose crontab it is, or "" for the system's."""
    cron = installed.cron()
    uid = files.user(owner).uid if owner else 0
    if uid is None:
        return Fault("no user has the name of its file")
    directory = os.path.dirname(path)
    if owner and cron.spool and os.path.realpath(directory) != os.path.realpath(cron.spool):
        return Fault(f"this cron looks for a user's crontab only in {cron.spool}")
    if not cron.checks_modes:
        return None
    info = os.stat(path)
    word = shell_word(path)
    if cron.is_debians and os.path.islink(path):
        if owner:
            return Fault("its file is a symbolic link")
        if os.lstat(path).st_uid != 0:
            return Fault("its file is a symbolic link that is not root's", f"chown -h root {word}")
    if info.st_uid not in (0, uid):
        rightful = owner or "root"
        return Fault(f"its file does not belong to {rightful}", f"chown {shell_word(rightful)} {word}")
    if why := _why_a_bad_mode(stat.S_IMODE(info.st_mode), is_a_users=bool(owner)):
        # Neither cron looks at a file again for a new mode alone.
        return Fault(why, f"chmod {600 if owner else 644} {word} && touch {word}")
    if info.st_nlink != 1 and (owner or cron.is_debians):
        return Fault("its file has a second hard link")
    return None


def _why_a_bad_mode(mode: int, is_a_users: bool) -> str:
    if mode & 0o022:
        return "its file is writable by its group or by others"
    if installed.cron().is_debians:
        return f"its file has mode {mode:03o}, and not 600" if is_a_users and mode != 0o600 else ""
    if mode & 0o111:
        return "its file is executable"
    return f"its file has mode {mode:03o}" if mode & 0o7400 != 0o400 else ""
