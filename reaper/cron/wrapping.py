"""Write a cron job's line anew, with `reaper run` around its command."""

from __future__ import annotations

import os
import re
import shlex
import sys
from itertools import groupby
from zlib import crc32

from reaper.cron import installed, schedules
from reaper.cron.guards import JobInspection
from reaper.cron.jobs import CronJob
from reaper.status.next_steps import Step
from reaper.text import duration

_LOCKS = "/run/lock"


def wrapped(entry: CronJob, inspection: JobInspection) -> Step:
    """Return the new line, or what to do instead if the job has no line or the new one cannot be written."""
    wrapper = _wrapper(entry, inspection)
    if entry.line is None:
        if not inspection.is_a_shell_script:
            return _step("move it to another directory, and call it from a script with", f"exec {wrapper} PATH")
        return _step("make this its second line", f'[ -n "$REAPER_LOCK" ] || exec {wrapper} "$0" "$@"')
    command, its_input = entry.written_parts
    if not its_input.isprintable():
        return _step("move its command and its input into a script, and call", f"{wrapper} PATH")
    if not re.fullmatch(r"/[\w./+ =:,@-]*", command):
        shell = dict(entry.settings).get("SHELL", "/bin/sh")
        command = f"{_quoted(shell)} -c {_quoted(command)}"
    whole = f"{wrapper} {command}{its_input}"
    if len(os.fsencode(whole)) > installed.cron().max_command:
        too_long = "move its command into a script, since the line would be too long for cron, and call"
        return _step(too_long, f"{wrapper} PATH")
    line = f"{entry.lead} {whole}"
    return Step(line, command=line, condition="to guard it, change its line to")


def _step(what_to_do: str, command: str) -> Step:
    return Step(f"{what_to_do}: {command}", command=command, condition=f"to guard it, {what_to_do}")


def _quoted(text: str) -> str:
    """Quote for any sh. A tab, or a byte that is not UTF-8, would not survive a terminal, so printf makes it."""
    parts = []
    for is_printable, characters in groupby(text, str.isprintable):
        part = "".join(characters)
        if is_printable:
            parts.append(shlex.quote(part))
        else:
            escapes = "".join(f"\\{byte:03o}" for byte in os.fsencode(part))
            parts.append(f"\"$(printf '{escapes}')\"")
    return "".join(parts) or "''"


def _wrapper(entry: CronJob, inspection: JobInspection) -> str:
    words = [*_our_command(), "run", "--lock", _lock_for(entry, inspection)]
    every = schedules.expect_every(entry.schedule)
    if every and not inspection.is_conditional:
        words += ["--expect-every", duration(every)]
    wrapper = shlex.join([*words, "--"])
    return wrapper.replace("%", "\\%") if entry.line else wrapper


def _our_command() -> list[str]:
    """Return the command that starts the reaper, with its full path, since cron's PATH may lack it."""
    if os.path.basename(sys.argv[0]) == "reaper":
        return [os.path.abspath(sys.argv[0])]
    return [sys.executable, "-m", "reaper"]


def _lock_for(entry: CronJob, inspection: JobInspection) -> str:
    """Choose a path for the job's lock. Lines with the same user and command share one."""
    program = os.path.basename(inspection.programs[-1][0]) if inspection.programs else "job"
    digest = crc32(os.fsencode(f"{entry.user} {entry.command}"))
    name = f"cron-{re.sub('[^A-Za-z0-9_-]', '_', program)[:40]}-{digest:08x}.lock"
    user = inspection.user
    if user.home and not user.may(os.W_OK, _LOCKS):  # as on RHEL
        return f"{user.home}/.{name}" if user.may(os.W_OK, user.home) else f"/var/tmp/{name}"
    return f"{_LOCKS}/{name}"
