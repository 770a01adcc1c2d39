"""Walk one file system quickly, and pick out the names that may be locks. Nothing is opened but directories."""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Container, Iterator
from typing import NamedTuple

from reaper import formats
from reaper.formats.fields import may_be_a_locks_name
from reaper.model import OWN_PREFIX
from reaper.state.own_files import JOB

# Every usual name holds one of these, or lies in a directory whose path does. A test checks that.
HINTS = (
    "lock",
    "lck",
    "pid",
    "running",
    "progress",
    "busy",
    ".lk",
    ".sw",
    "/.#",
    "/lk",
    "wc.db",
    "current_mirror",
    "logrotate",
)
PLACE_HINTS = ("/locks", "/anacron", "/logrotate", "/claims", "/subsys")
READ_AT_MOST = 5000  # files with other names, nearest the top
_PLACES_FOR_LOCKS = ("lock", "locks", "run", "pid", "pids", "tmp")


class Candidates(NamedTuple):
    directory: str
    by_name: list[str]
    others: list[str]  # only their content can tell
    is_for_locks: bool


class Search:
    def __init__(self, top: str, skipped: Container[str]) -> None:
        self._top, self._skipped = top, skipped
        self.entries = 0
        self.current = top
        self.jobs: list[str] = []  # the locks of those that have a record
        self.unreadable: list[tuple[str, OSError]] = []

    def run(self) -> Iterator[Candidates]:
        queue, to_read = deque([self._top]), READ_AT_MOST
        while queue:
            path = self.current = queue.popleft()
            try:
                with os.scandir(path) as listing:
                    entries = list(listing)
                below = [entry.path for entry in entries if entry.is_dir(follow_symlinks=False)]
            except OSError as error:
                if path == self._top or not isinstance(error, (FileNotFoundError, NotADirectoryError)):
                    self.unreadable.append((path, error))
                continue
            self.entries += len(entries)
            names = [entry.name for entry in entries]
            joined = "/" + "/".join(names).lower()
            if f"/{JOB.prefix}" in joined:
                self.jobs += [os.path.join(path, JOB.subject_of(name)) for name in names if name.startswith(JOB.prefix)]
            if below:
                queue += [each for each in below if each not in self._skipped and f"/{OWN_PREFIX}" not in each]
            is_for_locks = path.rpartition("/")[2].lower() in _PLACES_FOR_LOCKS
            by_name, others = [], []
            if path.endswith(PLACE_HINTS):
                by_name = [name for name in names if _is_usual(path, name)]
            elif hints := [hint for hint in HINTS if hint in joined]:
                hinted = {name for hint in hints for name in names if hint in f"/{name.lower()}"}
                by_name = [name for name in hinted if _is_usual(path, name)]
            if to_read > 0 or is_for_locks:
                files = {entry.name for entry in entries if not entry.is_dir(follow_symlinks=False)}
                others = sorted(files.difference(by_name))[: READ_AT_MOST if is_for_locks else to_read]
                to_read -= len(others)
            if by_name or others:
                yield Candidates(path, by_name, others, is_for_locks or path == self._top)


def _is_usual(directory: str, name: str) -> bool:
    return may_be_a_locks_name(name) or formats.named(directory, name) is not None
