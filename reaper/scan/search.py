"""Walk one file system quickly, and pick out the names that may be locks. Nothing is opened but directories."""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Container, Iterator

from reaper import formats
from reaper.compat import NamedTuple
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


class LockSearch:
    def __init__(self, top: str, skipped: Container[str]) -> None:
        self._top = top
        self._skipped = skipped
        self.entries = 0
        self.current = top
        self.jobs: list[str] = []  # the locks of those that have a record
        self.unreadable: list[tuple[str, OSError]] = []

    def run(self) -> Iterator[Candidates]:
        queue = deque([self._top])
        to_read = READ_AT_MOST
        while queue:
            path = queue.popleft()
            self.current = path
            try:
                with os.scandir(path) as listing:
                    entries = list(listing)
                subdirectories = [entry.path for entry in entries if entry.is_dir(follow_symlinks=False)]
            except OSError as error:
                if path == self._top or not isinstance(error, (FileNotFoundError, NotADirectoryError)):
                    self.unreadable.append((path, error))
                continue
            self.entries += len(entries)
            names = [entry.name for entry in entries]
            joined = "/" + "/".join(names).lower()
            if f"/{JOB.prefix}" in joined:
                self.jobs += [os.path.join(path, JOB.subject_of(name)) for name in names if name.startswith(JOB.prefix)]
            if subdirectories:
                queue += [
                    child for child in subdirectories if child not in self._skipped and f"/{OWN_PREFIX}" not in child
                ]
            is_for_locks = path.rpartition("/")[2].lower() in _PLACES_FOR_LOCKS
            by_name = _lock_names(path, names, joined)
            others = []
            if to_read > 0 or is_for_locks:
                files = {entry.name for entry in entries if not entry.is_dir(follow_symlinks=False)}
                others = sorted(files.difference(by_name))[: READ_AT_MOST if is_for_locks else to_read]
                to_read -= len(others)
            if by_name or others:
                yield Candidates(path, by_name, others, is_for_locks or path == self._top)


def _lock_names(directory: str, names: list[str], joined: str) -> list[str]:
    """Return the names that are usual for locks. `joined` has them all in lower case, to rule most out at once."""
    if directory.endswith(PLACE_HINTS):
        return [name for name in names if _is_usual(directory, name)]
    hints = [hint for hint in HINTS if hint in joined]
    if not hints:
        return []
    hinted = {name for hint in hints for name in names if hint in f"/{name.lower()}"}
    return [name for name in hinted if _is_usual(directory, name)]


def _is_usual(directory: str, name: str) -> bool:
    return may_be_a_locks_name(name) or formats.named(directory, name) is not None
