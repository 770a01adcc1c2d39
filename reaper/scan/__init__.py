"""`reaper scan`: find locks by name, by content and in the kernel's table. It changes nothing."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial

from reaper.background import Call
from reaper.expected_runs import watched_jobs
from reaper.linux import mounts, symlinks
from reaper.model import Config, FileKind, Reason, Snapshot
from reaper.scan.findings import BY_KERNEL, FoundLock, locks_among
from reaper.scan.search import Candidates, LockSearch
from reaper.status import wording
from reaper.status.inspection import Inspector
from reaper.status.job_status import JobStatus

USUAL_PLACES = (
    "/run", "/run/lock", "/var/lock", "/var/run", "/tmp", "/var/tmp", "/dev/shm", "/etc", "/srv", "/var/www",
    "/var/spool", "/var/lib", "/var/cache", "/var/opt", "/usr/local/var", "/opt", "/root", "/home",
)  # fmt: skip
_TICK = 0.1
_LARGEST_LOCK = 65536  # a larger file with a kernel lock is a database

OnProgress = Callable[[int, int, str], None]  # entries seen, locks found, and where it is


class Scan:
    def __init__(self, config: Config, timeout: float, on_progress: OnProgress) -> None:
        self._config = config
        self._inspector = Inspector(config)
        self._timeout = timeout
        self._on_progress = on_progress
        self._mounts = {mount.point: mount for mount in mounts.table().values()}
        self._may_hang = mounts.may_hang(self._mounts.values())
        self._found: dict[str, FoundLock] = {}
        self._locks_with_a_record: list[str] = []
        self.entries = 0
        self.denied = 0  # directories that this user may not read
        self.failures: list[tuple[str, str]] = []
        self.other_mounts: list[str] = []

    def run(self, directories: Sequence[str]) -> list[FoundLock]:
        resolved = (symlinks.resolve(path, self._may_hang)[0] for path in directories or USUAL_PLACES)
        roots = list(dict.fromkeys(resolved))
        for root in roots:
            self._search_below(root, roots, is_named=bool(directories))
        self.other_mounts = sorted(self._mounts_left_out(roots))
        failed = [path for path, _ in self.failures]
        for path in self._inspector.kernel_locks.paths():
            is_wanted = self._root_of(path, roots) if directories else not _is_within_any(path, self._may_hang)
            if is_wanted and path not in self._found and not _is_within_any(path, failed):
                self._within_the_timeout(path, partial(self._look_at_a_locked_file, path))
        found = dict(self._found)
        return [lock for path, lock in found.items() if not _is_a_lock_directory(found.get(os.path.dirname(path)))]

    def overdue_jobs(self, directories: Sequence[str]) -> list[JobStatus]:
        """Return those whose records the scan has met, and those that the config expects."""
        paths = list(self._locks_with_a_record)
        for watch in self._config.watches:
            paths += (path for path in watched_jobs.rules_of(watch) if _is_within_any(path, directories or ["/"]))
        jobs = []
        for path in dict.fromkeys(paths):
            with suppress(OSError):
                jobs.append(self._inspector.inspect(path).job)
        return [job for job in jobs if job and job.is_overdue]

    def _search_below(self, root: str, roots: Sequence[str], is_named: bool) -> None:
        search = LockSearch(root, {*self._mounts, *roots})
        self._within_the_timeout(root, partial(self._walk, search), search)
        self.entries += search.entries
        self._locks_with_a_record += search.jobs
        for path, error in search.unreadable:
            if isinstance(error, PermissionError) and not (is_named and path == root):
                self.denied += 1
            elif is_named or not isinstance(error, FileNotFoundError):
                self.failures.append((path, wording.why_unreadable(error)))

    def _mounts_left_out(self, roots: Sequence[str]) -> Iterator[str]:
        for point, mount in self._mounts.items():
            is_for_files = mount.type not in mounts.KERNEL_TYPES
            if is_for_files and point not in roots and self._root_of(os.path.dirname(point), roots):
                yield point

    def _root_of(self, path: str, roots: Sequence[str]) -> str | None:
        """Return the search root that contains `path`, unless a mount lies between them."""
        above = [directory for directory in (*self._mounts, *roots) if mounts.is_within(path, directory)]
        nearest = max(above, key=len, default=None)
        return nearest if nearest in roots else None

    def _within_the_timeout(self, path: str, work: Callable[[], None], search: LockSearch | None = None) -> None:
        """Give up once the work has made no progress for that long."""
        call = Call(work)
        last_progress = None
        progressed_at = time.monotonic()
        while not call.has_ended(within=_TICK):
            here = search.current if search else path
            entries = search.entries if search else 0
            progress = here, entries, len(self._found)
            if progress != last_progress:
                last_progress = progress
                progressed_at = time.monotonic()
            elif time.monotonic() - progressed_at > self._timeout:
                self.failures.append((path, wording.why_hung(self._timeout)))
                return
            self._on_progress(self.entries + entries, len(self._found), here)
        call.result()

    def _walk(self, search: LockSearch) -> None:
        for candidates in search.run():
            try:
                for found in locks_among(candidates, self._inspector):
                    self._found[found.path] = found
            except OSError as error:
                if not isinstance(error, FileNotFoundError):
                    search.unreadable.append((candidates.directory, error))

    def _look_at_a_locked_file(self, path: str) -> None:
        directory, name = os.path.split(path)
        with suppress(OSError):  # it has gone, or the path is a container's
            for found in locks_among(Candidates(directory, [name], [], False), self._inspector, BY_KERNEL):
                judgement = found.status.judgement
                if judgement and judgement.evidence.kernel_lock and not _is_a_database(judgement.snapshot):
                    self._found[path] = found


def _is_within_any(path: str, directories: Iterable[str]) -> bool:
    return any(mounts.is_within(path, directory) for directory in directories)


def _is_a_database(snapshot: Snapshot) -> bool:
    return snapshot.kind is FileKind.FILE and (snapshot.size > _LARGEST_LOCK or b"\0\0" in snapshot.content)


def _is_a_lock_directory(parent: FoundLock | None) -> bool:
    judgement = parent.status.judgement if parent else None
    return judgement is not None and bool(judgement.contents.format or judgement.verdict.reason is Reason.PROTECTED)
