"""`reaper scan`: find locks by name, by content and in the kernel's table. It changes nothing."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

from reaper.background import Call
from reaper.linux import mounts, symlinks
from reaper.model import Config, Kind, Reason, Snapshot
from reaper.scan.findings import BY_KERNEL, Examiner, Found, RuleFor
from reaper.scan.search import Candidates, Search
from reaper.status import wording

USUAL_PLACES = (
    "/run", "/run/lock", "/var/lock", "/var/run", "/tmp", "/var/tmp", "/dev/shm", "/etc", "/srv", "/var/www",
    "/var/spool", "/var/lib", "/var/cache", "/var/opt", "/usr/local/var", "/opt", "/root", "/home",
)  # fmt: skip
_TICK = 0.1
_LARGEST_LOCK = 65536  # a larger file with a kernel lock is a database

OnProgress = Callable[[int, int, str], None]  # entries seen, locks found, and where it is


class Scan:
    def __init__(self, config: Config, rule_for: RuleFor, timeout: float, on_progress: OnProgress) -> None:
        self._examiner, self._timeout, self._on_progress = Examiner(config, rule_for), timeout, on_progress
        self._mounts = {mount.point: mount for mount in mounts.table().values()}
        self._hangs = mounts.may_hang(self._mounts.values())
        self._found: dict[str, Found] = {}
        self._steps = 0
        self.entries = 0
        self.denied = 0  # directories that this user may not read
        self.failures: list[tuple[str, str]] = []
        self.other_mounts: list[str] = []
        self.jobs: list[str] = []  # the locks of those that have a record

    def run(self, directories: Sequence[str]) -> list[Found]:
        tops = list(dict.fromkeys(symlinks.resolve(path, self._hangs)[0] for path in directories or USUAL_PLACES))
        for top in tops:
            search = Search(top, {*self._mounts, *tops})
            self._in_time(top, partial(self._walk, search), search)
            self.entries += search.entries
            self.jobs += search.jobs
            for path, error in search.unreadable:
                if isinstance(error, PermissionError) and not (directories and path == top):
                    self.denied += 1
                elif directories or not isinstance(error, FileNotFoundError):
                    self.failures.append((path, wording.why_unreadable(error)))
        self.other_mounts = sorted(
            point
            for point, mount in self._mounts.items()
            if mount.type not in mounts.KERNEL_TYPES
            and point not in tops
            and self._top_of(os.path.dirname(point), tops)
        )
        hung = [path for path, _ in self.failures]
        for path in self._examiner.kernel_locks.paths():
            wanted = (
                self._top_of(path, tops) if directories else not any(mounts.is_within(path, p) for p in self._hangs)
            )
            if wanted and path not in self._found and not any(mounts.is_within(path, each) for each in hung):
                self._in_time(path, partial(self._look_at_locked, path))
        found = dict(self._found)
        return [each for path, each in found.items() if not _is_part_of(found.get(os.path.dirname(path)))]

    def _top_of(self, path: str, tops: Sequence[str]) -> str | None:
        """The one whose walk reaches it."""
        top = max((each for each in (*self._mounts, *tops) if mounts.is_within(path, each)), key=len, default=None)
        return top if top in tops else None

    def _in_time(self, path: str, work: Callable[[], None], search: Search | None = None) -> None:
        call, progress, since = Call(work), None, time.monotonic()
        while not call.has_ended(within=_TICK):
            here, entries = (search.current, search.entries) if search else (path, 0)
            if progress != (progress := (here, entries, self._steps)):
                since = time.monotonic()
            elif time.monotonic() - since > self._timeout:
                self.failures.append((path, wording.why_hung(self._timeout)))
                return
            self._on_progress(self.entries + entries, len(self._found), here)
        call.result()

    def _walk(self, search: Search) -> None:
        for candidates in search.run():
            try:
                for found in self._examiner.examine(candidates):
                    self._found[found.outcome.path], self._steps = found, self._steps + 1
            except OSError as error:
                if not isinstance(error, FileNotFoundError):
                    search.unreadable.append((candidates.directory, error))

    def _look_at_locked(self, path: str) -> None:
        directory, name = os.path.split(path)
        with suppress(OSError):  # it has gone, or the path is a container's
            for found in self._examiner.examine(Candidates(directory, [name], [], False), BY_KERNEL):
                judgement = found.outcome.judgement
                if judgement and judgement.evidence.kernel_lock and not _is_a_database(judgement.snapshot):
                    self._found[path] = found


def _is_a_database(snapshot: Snapshot) -> bool:
    return snapshot.kind is Kind.FILE and (snapshot.size > _LARGEST_LOCK or b"\0\0" in snapshot.content)


def _is_part_of(parent: Found | None) -> bool:
    judgement = parent.outcome.judgement if parent else None
    return judgement is not None and bool(judgement.contents.format or judgement.verdict.reason is Reason.PROTECTED)
