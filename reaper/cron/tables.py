"""Find the files that cron reads, and take them apart as it does."""

from __future__ import annotations

import os
import pwd
import re
import shutil
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from reaper.cron import files, schedules
from reaper.cron.files import Unreadable

_SCRIPT_DIRECTORIES = ("cron.hourly", "cron.daily", "cron.weekly", "cron.monthly", "cron.yearly")
PLACES = ("/etc/crontab", "/etc/cron.d", *(f"/etc/{name}" for name in _SCRIPT_DIRECTORIES), "/var/spool/cron")
MAX_LINE = 1000  # of a command, as in cron
_SETTING = re.compile(r"""([^\s='"]+|'[^']*'|"[^"]*")\s*=\s*(.*)""")
_BACKUP_SUFFIXES = ("~", ",", ",v", ".rpmsave", ".rpmorig", ".rpmnew", ".swp", ".cfsaved")
_INTERPRETERS = re.compile(r"php|python|perl|ruby|node|java|bash|docker")


class CronJob(NamedTuple):
    """One job: a line of a crontab, or a script in a directory such as cron.daily."""

    file: str
    line: int | None  # None for a script in cron.daily or its like
    user: str
    schedule: str
    command: str  # as it is written
    settings: tuple[tuple[str, str], ...] = ()
    lead: str = ""  # what stands before the command

    @property
    def written_parts(self) -> tuple[str, str]:
        """The command up to the first bare %, and the rest, which cron gives to it as input."""
        if not self.line:
            return self.command, ""
        command = re.match(r"(?s)(?:\\.?|[^%])*", self.command)
        assert command
        return command[0], self.command[command.end() :]

    @property
    def for_the_shell(self) -> str:
        return self.written_parts[0].replace("\\%", "%")


class Crontabs:
    """The jobs in some crontabs, or in all of this host's if `read` is given no paths."""

    def __init__(self) -> None:
        self.entries: list[CronJob] = []
        self.remarks: list[str] = []  # what cron refuses or ignores, and what we may not read
        self.has_failed = False  # to read a path that was asked for
        self._is_cronie = not os.path.exists("/etc/debian_version")  # RHEL's cron, and others'
        self._is_live = False  # these are the very files that cron reads

    def read(self, paths: Sequence[str]) -> None:
        self._is_live = not paths
        for path in paths or filter(os.path.lexists, PLACES):
            self._read(path)

    def _read(self, path: str) -> None:
        try:
            if os.path.isdir(path):
                self._read_directory(path)
            elif _parent_name(path) in _SCRIPT_DIRECTORIES:
                self._add_script(path)
            else:
                self._read_table(path, files.read(path))
        except (Unreadable, OSError) as error:
            why = f"cannot be read: {error.strerror}" if isinstance(error, OSError) else error
            self.remarks.append(f"{path} {why}" + ("; root sees more" if os.geteuid() else ""))
            if not self._is_live:
                self.has_failed = True

    def _read_directory(self, directory: str) -> None:
        names = sorted(os.listdir(directory))
        places = [name for name in names if name in ("cron.d", "crontabs", *_SCRIPT_DIRECTORIES)]
        if places and not _is_a_spool(directory):  # as in /etc
            names = [*(name for name in names if name == "crontab"), *places]
        for name in names:
            path = os.path.join(directory, name)
            if name.startswith(".") or (os.path.isdir(path) and name not in places):
                continue
            why = "" if name in places else self._why_ignored(path)
            if why:
                self.remarks.append(f"{path}: cron ignores it, since {why}")
            else:
                self._read(path)

    def _why_ignored(self, path: str) -> str:
        name = os.path.basename(path)
        if _is_a_spool(os.path.dirname(path)):
            return "no user has that name" if self._is_live and files.user(name).uid is None else ""
        if name.startswith("#") or name.endswith(_BACKUP_SUFFIXES):
            return "it is named like a backup"
        if not (self._is_cronie or re.fullmatch("[A-Za-z0-9_-]+", name)):
            return "its name has a character other than letters, digits, _ and -"
        if not os.path.exists(path):
            return "it is a link that leads nowhere"
        info = os.stat(path)
        if _parent_name(path) in _SCRIPT_DIRECTORIES:
            return "" if info.st_mode & 0o111 else "it is not executable"
        is_unsafe = info.st_uid != 0 or info.st_mode & 0o022
        return "others than root may write to it" if self._is_live and is_unsafe else ""

    def _add_script(self, path: str) -> None:
        os.stat(path)
        self.entries.append(CronJob(path, None, "root", "@" + _parent_name(path).removeprefix("cron."), path))

    def _read_table(self, path: str, text: str) -> None:
        if "\0" in text or files.is_compiled(text):
            raise Unreadable("is not a crontab, since it is not plain text")
        lines = [line.removesuffix("\r").strip(" \t") for line in text.removeprefix("\ufeff").split("\n")]
        self.remarks += [f"{path}: {remark}" for remark in _flaws_of(text, lines[-1])]
        user = _user_of_table(path, lines)
        settings: dict[str, str] = {}
        for number, line in enumerate(lines, 1):
            if not line or line.startswith("#"):
                continue
            if setting := _SETTING.fullmatch(line):
                settings[_unquoted(setting[1])] = _unquoted(setting[2])
                continue
            try:
                entry = self._parse_line(CronJob(path, number, user, "", line, tuple(settings.items())))
            except ValueError as fault:
                whole = "" if self._is_cronie else ", and with it the whole file"
                self.remarks.append(f"{path}:{number}: cron refuses this line{whole}: {fault}")
            else:
                self.entries.append(entry)

    def _parse_line(self, raw: CronJob) -> CronJob:
        """Split a line, which `raw` has as its command, with no user if the line names one. Raises ValueError."""
        dash = "-" if self._is_cronie and raw.command.startswith("-") else ""  # for no entry in cron's log
        fields, rest = _split_off_schedule(raw.command.removeprefix(dash))
        schedule = " ".join(fields)
        user = raw.user
        if fault := schedules.fault_in(schedule, self._is_cronie):
            raise ValueError(fault)
        lead = dash + schedule
        if not user:
            user, rest = _first_word(rest)
            lead += f" {user}"
        if not rest:
            raise ValueError("it has no command" if raw.user else "it needs a schedule, a user and a command")
        if len(rest) >= MAX_LINE:
            raise ValueError(f"its command is longer than the limit of {MAX_LINE} characters")
        if not re.fullmatch(r"[\w.@$\\-]+", user):
            raise ValueError(f"{user[:40]!r} is no user; a line in this file has one before its command")
        if not raw.user and files.user(user).uid is None:
            if self._is_live:
                raise ValueError(f"there is no user {user}")
            self.remarks.append(f"{raw.file}:{raw.line}: cron refuses this line on a host that has no user {user}")
        if self._is_cronie and rest.startswith("-n "):  # for no mail on success
            lead += " -n"
            _, rest = _first_word(rest)
        return raw._replace(user=user, schedule=schedule, command=rest, lead=lead)


def _flaws_of(text: str, last_line: str) -> Iterator[str]:
    if text.startswith("\ufeff"):
        yield "cron refuses its first line, which begins with a byte order mark (BOM)"
    if "\r\n" in text:
        yield "it has Windows line ends (CRLF), which cron takes for part of each command"
    if last_line and not last_line.startswith("#"):
        yield "its last line has no line end, so cron ignores that line or the whole file"


def _split_off_schedule(line: str) -> tuple[list[str], str]:
    """Return the fields of the schedule, and the rest of the line."""
    fields = []
    for _ in range(1 if line.startswith("@") else 5):
        field, line = _first_word(line)
        fields.append(field)
    return fields, line


def _first_word(text: str) -> tuple[str, str]:
    word, *rest = re.split("[ \t]+", text, maxsplit=1)
    return word, "".join(rest)


def _unquoted(text: str) -> str:
    return text[1:-1] if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"" else text


def _parent_name(path: str) -> str:
    return os.path.basename(os.path.dirname(path))


def _is_a_spool(directory: str) -> bool:
    """Return whether the directory holds a crontab for each user, named after that user."""
    return directory.endswith(("/crontabs", "/spool/cron"))


def _user_of_table(path: str, lines: list[str]) -> str:
    """Return the user whose crontab this is, or "" if each line names its user."""
    if _is_a_spool(os.path.dirname(path)):
        return os.path.basename(path)
    if _parent_name(path) == "cron.d" or path.endswith("/etc/crontab"):
        return ""
    if any(_names_a_user(_split_off_schedule(line)[1]) for line in lines if re.match(r"[0-9*@]", line)):
        return ""
    try:
        return pwd.getpwuid(os.stat(path).st_uid).pw_name
    except KeyError:
        return str(os.stat(path).st_uid)


def _names_a_user(rest: str) -> bool:
    """Guess whether what follows a schedule begins with a user, and not with the command."""
    word, command = _first_word(rest)
    if not (command and re.fullmatch(r"[a-z_][\w-]*", word)):
        return False
    is_a_program = word in ("cd", "exec") or _INTERPRETERS.match(word) or shutil.which(word)
    if files.user(word).uid is not None:
        return not (is_a_program and command.startswith("-"))  # such as `sync -f`
    return not is_a_program and command.startswith("/")
