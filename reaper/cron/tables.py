"""Find the files that cron reads, and the jobs in them."""

from __future__ import annotations

import os
import pwd
import re
import shutil
from collections.abc import Sequence
from contextlib import suppress
from glob import glob

from reaper.cron import files, ignored_files, installed, tools
from reaper.cron.crontab_lines import Crontab, first_word, split_off_schedule
from reaper.cron.files import Unreadable
from reaper.cron.jobs import CronJob as CronJob
from reaper.cron.jobs import Fault

_SCRIPT_DIRECTORIES = ("cron.hourly", "cron.daily", "cron.weekly", "cron.monthly", "cron.yearly")
PLACES = ("/etc/crontab", "/etc/cron.d", *(f"/etc/{name}" for name in _SCRIPT_DIRECTORIES), "/var/spool/cron")
_SPOOLS = ("/var/spool/cron", "/var/spool/cron/crontabs", "/var/spool/cron/tabs")  # RHEL's, Debian's and SUSE's
_ANACRONTAB = "/etc/anacrontab"
# Each place is named if its pattern finds something there.
_OTHER_SCHEDULERS = {
    _ANACRONTAB: "",
    "/etc/periodic": "/*/*",
    "/etc/crontabs": "/*",
    "/etc/fcrontab": "",
    "/var/spool/fcron": "/*",
    "/var/spool/cron/atjobs": "/*",
    "/var/spool/at": "/[a-zA-Z=][0-9]*",
    "/etc/systemd/system/timers.target.wants": "/*.timer",
}
_BUILT_INS = ("cd", "exec", "source", "export", "eval", "command", "umask", "ulimit", "set", "time", "if", "for")
_INTERPRETERS = re.compile(r"php|python|perl|ruby|node|java|bash|docker")


class Crontabs:
    """The jobs in some crontabs, or in all of this host's if `read` is given no paths."""

    def __init__(self) -> None:
        self.jobs: list[CronJob] = []
        self.remarks: list[str] = []  # on lines that cron refuses, and on what is not read
        self.has_failed = False  # to read a path that was asked for
        self._reads_the_host = False

    @property
    def active_jobs(self) -> list[CronJob]:
        """The jobs that cron runs."""
        return [job for job in self.jobs if not job.ignored]

    def read(self, paths: Sequence[str]) -> None:
        self._reads_the_host = not paths
        for path in dict.fromkeys(paths) or filter(os.path.lexists, PLACES):
            self._read(path, is_in_a_listing=False)
        self.jobs = list({job.place: job for job in self.jobs}.values())  # a file may be named beside its directory
        if self._reads_the_host:
            self._ignore_scripts_that_nothing_starts()
            self._name_what_is_not_read()

    def _ignore_scripts_that_nothing_starts(self) -> None:
        """A script in cron.daily runs only if the line that starts run-parts does."""
        commands = [job.command for job in self.active_jobs if job.line]
        with suppress(Unreadable):
            commands.append(files.read(_ANACRONTAB))
        for name in _SCRIPT_DIRECTORIES:
            starter = next((job for job in self.jobs if job.line and f"/etc/{name}" in job.command), None)
            if starter is None or any(name in command for command in commands):
                continue
            fault = Fault(f"it ignores {starter.place}, which would start it")
            for at, job in enumerate(self.jobs):
                if _parent_name(job.file) == name and not job.ignored:
                    self.jobs[at] = job._replace(ignored=fault)

    def _name_what_is_not_read(self) -> None:
        if not installed.cron().is_known:
            self.remarks.append("neither Debian's cron nor cronie was found, so it is not known which jobs run")
        spools = [os.path.realpath(spool) for spool in _SPOOLS]
        found = [place for place, pattern in _OTHER_SCHEDULERS.items() if glob(place + pattern)]
        unread = [place for place in found if os.path.realpath(place) not in spools]
        if unread:
            self.remarks.append(f"note: other schedulers' jobs are not read: {', '.join(unread)}")

    def _read(self, path: str, is_in_a_listing: bool) -> None:
        try:
            if os.path.isdir(path):
                self._read_directory(path)
            else:
                self._read_file(path, checks_its_name=is_in_a_listing or _is_in_crons_places(path))
        except (Unreadable, OSError) as error:
            why = f"cannot be read: {error.strerror}" if isinstance(error, OSError) else error
            self.remarks.append(f"{path} {why}" + ("; root sees more" if os.geteuid() else ""))
            if not self._reads_the_host:
                self.has_failed = True

    def _read_directory(self, directory: str) -> None:
        names = sorted(os.listdir(directory))
        places = [name for name in names if name in ("cron.d", "crontabs", "tabs", *_SCRIPT_DIRECTORIES)]
        if places and not _is_a_spool(directory):  # as in /etc
            names = [*(name for name in names if name == "crontab"), *places]
        for name in names:
            path = os.path.join(directory, name)
            if name.startswith(".") or name in ignored_files.LISTS_OF_RUN_PARTS:
                continue
            if os.path.islink(path) and not os.path.exists(path):
                self.remarks.append(f"{path}: cron ignores it, since it is a link that leads nowhere")
            elif name in places or not os.path.isdir(path):
                self._read(path, is_in_a_listing=True)

    def _read_file(self, path: str, checks_its_name: bool) -> None:
        is_a_script = _parent_name(path) in _SCRIPT_DIRECTORIES
        fault = None
        if checks_its_name and is_a_script:
            fault = ignored_files.fault_of_script(path)
        elif checks_its_name and not _is_a_spool(os.path.dirname(path)):
            fault = ignored_files.fault_of_name(path)
        if fault and ignored_files.is_a_backup(path):
            self.remarks.append(f"{path}: cron ignores it, since it is named like a backup")
        elif is_a_script:
            os.stat(path)
            schedule = "@" + _parent_name(path).removeprefix("cron.")
            self.jobs.append(CronJob(path, None, "root", schedule, path, ignored=fault))
        else:
            self._read_crontab(path, fault)

    def _read_crontab(self, path: str, fault: Fault | None) -> None:
        try:
            text = files.read(path)
            if "\0" in text or files.is_compiled(text):
                raise Unreadable("is not a crontab, since it is not plain text")
        except Unreadable:
            if fault is None:
                raise
            self.remarks.append(f"{path}: cron ignores it, since {fault.why}")
            return
        owner = _owner_of(path, text)
        is_installed = _is_in_crons_places(path)
        if is_installed and not fault:
            fault = ignored_files.fault_of_crontab(path, owner)
        crontab = Crontab(path, text, owner, is_installed)
        self.jobs += [job._replace(ignored=fault or job.ignored) for job in crontab.jobs]
        if not fault:
            self.remarks += crontab.remarks
        elif not crontab.jobs:
            self.remarks.append(f"{path}: cron ignores it, since {fault.why}")


def _parent_name(path: str) -> str:
    return os.path.basename(os.path.dirname(path))


def _is_in_crons_places(path: str) -> bool:
    """Return whether cron itself looks at this file. A copy elsewhere may have any owner and mode."""
    directories = ("/etc/cron.d", *_SPOOLS, *(f"/etc/{name}" for name in _SCRIPT_DIRECTORIES))
    return path == "/etc/crontab" or os.path.dirname(path) in directories


def _is_a_spool(directory: str) -> bool:
    """Return whether the directory holds a crontab for each user, named after that user."""
    return directory.endswith(("/crontabs", "/cron/tabs", "/spool/cron"))


def _owner_of(path: str, text: str) -> str:
    """Return the user whose crontab this is, or "" if each line names its user."""
    if _is_a_spool(os.path.dirname(path)):
        return os.path.basename(path)
    if _parent_name(path) == "cron.d" or path.endswith("/etc/crontab"):
        return ""
    lines = re.findall(r"(?m)^[ \t\ufeff]*-?([0-9*@~].*)", text)
    if any(_names_a_user(split_off_schedule(line)[1]) for line in lines):
        return ""
    try:
        return pwd.getpwuid(os.stat(path).st_uid).pw_name
    except KeyError:
        return str(os.stat(path).st_uid)


def _names_a_user(rest: str) -> bool:
    """Guess whether what follows a schedule begins with a user, and not with the command."""
    word, command = first_word(rest)
    if not (command and re.fullmatch(r"[a-z_][\w-]*", word)):
        return False
    is_a_program = word in _BUILT_INS or word in tools.TOOLS or _INTERPRETERS.match(word) or shutil.which(word)
    if files.user(word).uid is not None:
        return not (is_a_program and command.startswith("-"))  # such as `sync -f`
    return not is_a_program and command.startswith("/")
