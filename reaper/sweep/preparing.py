"""`before_reap`: hold a stale lock back until the admin's command has succeeded. It can only keep a lock.

One reaper at a time runs it for a lock. That reaper holds a flock on `.reaper.hook.<name>` from before it checks the
lock for the last time until it has judged the lock again and removed it. The command inherits the flock, so it stays
alone even if its reaper dies.
"""

from __future__ import annotations

import fcntl
import os
import stat
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from reaper.judge.records import record_of
from reaper.linux import snapshots
from reaper.linux.directory import Directory
from reaper.model import OWN_PREFIX, Action, Judgement, Outcome, Reason
from reaper.removal.slot import digest
from reaper.report import hooks, journal, wording
from reaper.report.journal import Event

PREFIX = OWN_PREFIX + "hook."
_ABANDONED_AFTER = 600.0  # past the command's timeout: NFSv3 keeps a crashed host's flock until that host is back


class _Turn:
    def __init__(self, directory: Directory, judgement: Judgement, now: float) -> None:
        """Raises BlockingIOError if it is another reaper's."""
        self._name = record_of(PREFIX, judgement.name)
        there = directory.lstat(self._name)
        limit = judgement.rule.on_reap_timeout + _ABANDONED_AFTER
        is_genuine = there and stat.S_ISREG(there.st_mode) and there.st_nlink == 1
        if there and not (
            is_genuine and directory.trusts(there, judgement.snapshot.uid) and now - there.st_mtime < limit
        ):
            os.unlink(self._name, dir_fd=directory.fd)
        self.fd = os.open(
            self._name, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW | os.O_NONBLOCK, 0o660, dir_fd=directory.fd
        )
        try:
            fcntl.flock(self.fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            directory.refresh()
            there = directory.lstat(self._name)
            if not there or there.st_ino != os.fstat(self.fd).st_ino:  # its last holder has just deleted it
                raise BlockingIOError
            os.utime(self.fd)
            self._dir_fd = os.dup(directory.fd)
        except BaseException:
            os.close(self.fd)
            raise

    def end(self) -> None:
        with suppress(OSError):
            os.unlink(self._name, dir_fd=self._dir_fd)
        for fd in (self.fd, self._dir_fd):
            with suppress(OSError):
                os.close(fd)


def is_under_way(directory: Directory, judgement: Judgement, now: float) -> bool:
    there = directory.lstat(record_of(PREFIX, judgement.name))
    is_trusted = there and directory.trusts(there, judgement.snapshot.uid)
    return bool(there and is_trusted and now - there.st_mtime < judgement.rule.on_reap_timeout + 1)


class Preparations:
    """Of one watch. Whoever owns it rechecks the paths of `take_ready`, and then calls `end_turns`."""

    def __init__(self, retry_after: float, on_ready: Callable[[], None] = lambda: None) -> None:
        self.retry_after, self._on_ready = retry_after, on_ready
        self._turns: dict[str, _Turn] = {}
        self._running: set[str] = set()
        self._waiting: dict[str, None] = {}
        self._ready: list[str] = []
        self._results: dict[str, tuple[object, str, float]] = {}  # which lock, how its command failed, and when
        self.changed = threading.Event()

    def is_ours(self, path: str) -> bool:
        return path in self._running or path in self._ready or path in self._waiting

    @property
    def is_busy(self) -> bool:
        return bool(self._turns or self._waiting)

    def objection(self, directory: Directory, judgement: Judgement, now: float) -> Outcome | None:
        """None if the lock may go."""
        path, snapshot = directory.prefix + judgement.name, judgement.snapshot
        not_yet, lock = Outcome(path, Action.KEPT, Reason.PREPARING, judgement), (snapshot.inode, snapshot.content)
        if path in self._running:
            return not_yet
        earlier, failure, when = self._results.get(path, (None, "", 0.0))
        if earlier == lock and failure and time.monotonic() < when + self.retry_after:
            message = f"stale, but its before_reap command {judgement.rule.before_reap[0]} {failure}"
            return Outcome(path, Action.FAILED, Reason.ERROR, judgement, message)
        is_prepared = earlier == lock and not failure and path in self._turns  # or it may be the next job's by now
        if not is_prepared and len(self._running) >= hooks.MAX_RUNNING:
            self._waiting[path] = None
            return not_yet
        self._waiting.pop(path, None)
        if path not in self._turns:
            self._results.pop(path, None)
            try:
                self._turns[path] = _Turn(directory, judgement, now)
            except BlockingIOError:
                return not_yet
        if is_prepared:
            return None
        # Another reaper may have had its turn since we judged, and the next job may be running by now.
        if snapshots.take(directory.fd, judgement.name, directory.count_links) != snapshot:
            return not_yet._replace(reason=Reason.CHANGED)
        fields = wording.fields(path, judgement, judgement.verdict.reason) | {"ID": digest(judgement.name, snapshot)}
        entry = journal.entry(
            Event.REAPED, f"about to reap {path}: {wording.why_reaped(judgement, judgement.verdict.reason)}", fields
        )
        entry["REAPER_EVENT"] = "before-reap"
        self._running.add(path)
        try:
            threading.Thread(target=self._run, args=(path, lock, judgement, entry), daemon=True).start()
        except RuntimeError as error:
            self._running.discard(path)
            raise OSError(f"before_reap: {error}") from None
        return not_yet

    def _run(self, path: str, lock: object, judgement: Judgement, entry: dict[str, str]) -> None:
        rule = judgement.rule
        failure = hooks.COMMANDS.run(rule.before_reap, rule.on_reap_timeout, entry, keeps=(self._turns[path].fd,))
        self._results[path] = lock, failure, time.monotonic()
        self._ready.append(path)
        self._running.discard(path)
        self.changed.set()
        self._on_ready()

    def take_ready(self) -> list[str]:
        self.changed.clear()
        paths = [path for path in self._ready[:] if path not in self._running]
        for path in paths:
            self._ready.remove(path)
        for path in list(self._waiting)[: max(hooks.MAX_RUNNING - len(self._running), 0)]:
            del self._waiting[path]
            paths.append(path)
        return paths

    def try_again(self, path: str) -> None:
        """Keep the turn of a lock that only another reaper's claim has held up."""
        self._ready += [path] * (path in self._turns and path not in self._ready)

    def end_turns(self) -> None:
        for path in [path for path in self._turns if path not in self._running and path not in self._ready]:
            self._turns.pop(path).end()

    def forget(self, path: str) -> None:
        self._results.pop(path, None)
