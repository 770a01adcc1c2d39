"""What `reaper run` logs: to the journal, and with --log to a file of JSON lines. Never to the job's own streams."""

from __future__ import annotations

import os
import re
from contextlib import suppress
from functools import partial

from reaper import journal
from reaper.background import Call
from reaper.journal import Event, Fields
from reaper.linux import snapshots
from reaper.run.errors import LockError

MAX_COUNTS = 32
_RESERVED_NAMES = "event time host lock command message job_pid duration exit_status outcome id reason"


class RunLog:
    def __init__(self, lock: str, command: list[str], counts_file: str) -> None:
        self._command = _quoted(command)
        self._program = _quoted(command[:1])
        self._lock = lock
        self._counts_file = counts_file
        self._counts_fd: int | None = None
        self._log_fd: int | None = None
        self._writer: Call[None] | None = None

    def open(self, path: str | None) -> None:
        try:
            self._log_fd = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NOCTTY, 0o600) if path else None
        except OSError as error:
            raise LockError(f"cannot open the log {path}: {error.strerror}") from error

    def create_counts_file(self) -> None:
        with suppress(OSError):  # the job matters more than its counts
            self._counts_fd = os.open(self._counts_file, os.O_RDONLY | os.O_CREAT | os.O_EXCL, 0o600)

    def write(self, event: Event, message: str, fields: Fields, priority: int | None = None) -> None:
        fields = {"LOCK": self._lock, "COMMAND": self._command, **fields}
        journal.send(journal.entry(event, f"{self._command}: {message}", fields, priority))
        if self._log_fd is None:
            return
        try:
            if not _is_private(self._log_fd):  # an argument may be a password
                fields = {**fields, "COMMAND": self._program}
            os.write(self._log_fd, journal.json_line(event.label, message, fields))
        except OSError as error:
            journal.complain(f"cannot write to the log: {error.strerror}")

    def write_in_background(self, event: Event, message: str, fields: Fields) -> None:
        """While the job runs, a log on a hung mount must not keep us from stopping it."""
        self._writer = Call(partial(self.write, event, message, fields))

    def finish(self, message: str, fields: Fields, failed: bool) -> None:
        if self._writer:
            self._writer.result()
        counts = self._take_counts()
        message += "".join(f", {name.lower()} {count}" for name, count in counts.items())
        self.write(Event.FINISHED, message, {**fields, **counts}, journal.WARNING if failed else None)

    def _take_counts(self) -> dict[str, float]:
        """Read and delete the job's counts: `name=number` lines or flat JSON. The last value of a name stands."""
        if self._counts_fd is None:
            return {}
        with suppress(OSError):
            os.unlink(self._counts_file)
        tail = max(os.fstat(self._counts_fd).st_size - snapshots.MAX_BYTES, 0)
        text = os.pread(self._counts_fd, snapshots.MAX_BYTES, tail).decode(errors="replace")
        pairs = re.findall(r'(?a)\b([A-Za-z]\w{0,31})"? *[=:] *(-?\d{1,18}(?:\.\d{1,9})?)(?![\w.])', text)
        counts: dict[str, float] = {}
        for name, number in pairs:
            if name.lower() not in _RESERVED_NAMES.split():
                counts[name.upper()] = float(number) if "." in number else int(number)
        return dict(list(counts.items())[:MAX_COUNTS])


def _quoted(command: list[str]) -> str:
    words = (word if re.fullmatch(r"[\w@%+=:,./-]+", word) else repr(word) for word in command)
    return " ".join(words)[:500]


def _is_private(fd: int) -> bool:
    """Return whether only this user and root can read it. What an ACL grants shows in the group's bits."""
    info = os.fstat(fd)
    return info.st_uid in (0, os.geteuid()) and not info.st_mode & 0o044
