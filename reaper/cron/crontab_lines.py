"""Take the text of one crontab apart as the installed cron does: into settings, jobs and lines that it refuses."""

from __future__ import annotations

import os
import re

from reaper.cron import files, installed, schedules
from reaper.cron.jobs import CronJob, Fault
from reaper.text import shell_word

_MAX_SETTINGS = 100  # each job has a copy of them
_ALWAYS_KEPT = ("HOME", "PATH", "SHELL")
_DEBIANS_MAX_LINES = 10_000
_CRONIES_MAX_SETTINGS = 1000  # in a user's crontab
_BOM = "\ufeff"
_SETTING = re.compile(r"""([^\s=]+|'[^'=]*'|"[^"=]*")\s*=\s*(.*)""", re.ASCII)
_QUOTED = re.compile(r"""'[^']*'|"[^"]*\"""")


class Crontab:
    """`owner` is "" if each line names its user. `is_for_this_host` if a user who is missing here is a fault."""

    def __init__(self, path: str, text: str, owner: str, is_for_this_host: bool) -> None:
        self.jobs: list[CronJob] = []
        self.remarks: list[str] = []
        self._path = path
        self._owner = owner
        self._is_for_this_host = is_for_this_host
        self._cron = installed.cron()
        self._settings: dict[str, str] = {}
        self._shared_settings: tuple[tuple[str, str], ...] = ()
        self._setting_lines = 0
        self._has_all_settings = True
        self._first_refusal: Fault | None = None
        lines = text.split("\n")
        if "\r\n" in text:
            self.remarks.append(f"{path}: it has Windows line ends (CRLF), which cron takes for part of each command")
        if text.startswith(_BOM) and _SETTING.fullmatch(lines[0]):
            self.remarks.append(f"{path}:1: cron takes its byte order mark (BOM) for part of the setting's name")
        for number, line in enumerate(lines, 1):
            self._read_line(number, line.lstrip(" \t"), has_an_end=number < len(lines))
        if fault := self._fault_of_the_whole(len(lines)):
            self.jobs = [job._replace(ignored=job.ignored or fault) for job in self.jobs]

    def _fault_of_the_whole(self, lines: int) -> Fault | None:
        if self._cron.is_debians and lines > _DEBIANS_MAX_LINES + 5:  # it allows for a header
            return Fault(f"its file has more than the limit of {_DEBIANS_MAX_LINES} lines")
        if self._cron.is_cronie and self._owner and self._setting_lines > _CRONIES_MAX_SETTINGS:
            return Fault(f"its file has more than the limit of {_CRONIES_MAX_SETTINGS} settings")
        return self._first_refusal if self._cron.is_debians else None

    def _read_line(self, number: int, line: str, has_an_end: bool) -> None:
        if not line or line.startswith("#"):
            return
        job = None
        if setting := _SETTING.fullmatch(line.rstrip(" \t\r")):
            fault = self._read_setting(_unquoted(setting[1]), setting[2])
        else:
            job, fault = self._read_job(number, line)
        if not has_an_end and not fault:
            fault = Fault("it has no line end", f"echo >> {shell_word(self._path)}")
        if fault:
            self._refuse(number, fault, job)
        elif job:
            self._accept(job)

    def _accept(self, job: CronJob) -> None:
        why = schedules.why_it_never_comes(job.schedule, self._cron) if self._cron.is_known else ""
        self.jobs.append(job._replace(ignored=Fault(why)) if why else job)

    def _refuse(self, number: int, fault: Fault, job: CronJob | None) -> None:
        place = f"{self._path}:{number}"
        if not self._cron.is_known:
            self.remarks.append(f"{place}: this line is left out, since most crons refuse it: {fault.why}")
            return
        whole = ", and with it the whole file" if self._cron.is_debians else ""
        self.remarks.append(f"{place}: cron refuses this line{whole}: {fault.why}")
        if self._first_refusal is None:
            self._first_refusal = fault._replace(why=f"line {number} spoils the whole file: {fault.why}")
        if job:
            self.jobs.append(job._replace(ignored=fault))

    def _read_setting(self, name: str, value: str) -> Fault | None:
        if not value and not self._cron.takes_an_empty_setting:
            return Fault(f'{name[:40]} has no value; write {name[:40]}=""')
        if value.startswith(("'", '"')) and not _QUOTED.fullmatch(value):
            return Fault(f"the quotes do not enclose the whole value of {name[:40]}")
        self._setting_lines += 1
        if len(self._settings) < _MAX_SETTINGS or name in self._settings or name in _ALWAYS_KEPT:
            self._settings[name] = _unquoted(value)
            self._shared_settings = tuple(self._settings.items())
        else:
            self._has_all_settings = False
        return None

    def _read_job(self, number: int, line: str) -> tuple[CronJob | None, Fault | None]:
        """Return the job, if the line has the parts of one, and why cron refuses the line, if it does."""
        if line.rstrip(" \t") == "\r":
            return None, Fault("it holds only a Windows line end", f"sed -i 's/\\r$//' {shell_word(self._path)}")
        text = line.removeprefix(_BOM).removesuffix("\r")
        dash = "-" if text.startswith("-") else ""  # for no entry in cronie's log
        fields, rest = split_off_schedule(text.removeprefix(dash))
        schedule = " ".join(fields)
        lead = dash + schedule
        user = self._owner
        if not user:
            user, rest = first_word(rest)
            lead += f" {user}"
        if not self._cron.is_debians and re.match("-n[ \t]", rest):  # for no mail on success
            lead += " -n"
            _, rest = first_word(rest)
        job = CronJob(
            self._path,
            number,
            user,
            schedule,
            rest.rstrip(" \t"),
            self._shared_settings,
            lead,
            self._has_all_settings,
            ends_in_crlf=line.endswith("\r"),
        )
        if line.startswith(_BOM):
            remedy = f"sed -i '1s/^\\xef\\xbb\\xbf//' {shell_word(self._path)}"
            fault: Fault | None = Fault("it begins with a byte order mark (BOM)", remedy)
        else:
            why = self._why_refused(job, line, rest)
            fault = Fault(why) if why else None
        is_a_job = job.command and re.match(r"[0-9*@~]", schedule)
        return (job if is_a_job else None), fault

    def _why_refused(self, job: CronJob, line: str, command: str) -> str:
        if line.startswith("-"):
            if self._cron.is_debians:
                return "only cronie takes a - before the schedule"
            if self._owner and files.user(self._owner).uid != 0:
                return "only root may put a - before the schedule"
        if why := schedules.fault_in(job.schedule, self._cron):
            return why
        if not command:
            if self._cron.is_debians and (self._owner or (job.user and line.endswith((" ", "\t")))):
                return ""  # it runs an empty command
            return "it has no command" if self._owner else "it needs a schedule, a user and a command"
        if self._owner and command.startswith("*") and not job.schedule.startswith("@"):
            return "its schedule has more than five fields"
        if len(os.fsencode(command)) > self._cron.max_command:
            return f"its command is longer than the limit of {self._cron.max_command} bytes"
        return "" if self._owner else self._why_no_user(job)

    def _why_no_user(self, job: CronJob) -> str:
        if files.user(job.user).uid is not None:
            return ""
        if not re.fullmatch(r"[\w.@$\\-]+", job.user):
            return f"{job.user[:40]!r} is no user; a line in this file has one before its command"
        if self._is_for_this_host:
            return f"there is no user {job.user[:40]}"
        self.remarks.append(f"{job.place}: cron refuses this line on a host that has no user {job.user}")
        return ""


def split_off_schedule(line: str) -> tuple[list[str], str]:
    """Return the fields of the schedule, and the rest of the line."""
    fields = []
    for _ in range(1 if line.startswith("@") else 5):
        field, line = first_word(line)
        fields.append(field)
    return fields, line


def first_word(text: str) -> tuple[str, str]:
    word, *rest = re.split("[ \t]+", text, maxsplit=1)
    return word, "".join(rest)


def _unquoted(text: str) -> str:
    return text[1:-1] if _QUOTED.fullmatch(text) else text
