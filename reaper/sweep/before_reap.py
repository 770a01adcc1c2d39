"""`before_reap`: hold a stale lock back until the admin's command has succeeded. It can only keep a lock.

One reaper at a time runs it for a lock. That reaper holds a flock on `.reaper.hook.<name>` from before it checks the
lock for the last time until it has judged the lock again and removed it. The command inherits the flock, so it stays
alone even if its reaper dies.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from functools import partial

from reaper import hooks, journal
from reaper.background import Call
from reaper.compat import NamedTuple
from reaper.gate.removing import digest
from reaper.journal import Event
from reaper.linux import snapshots
from reaper.linux.directory import Directory
from reaper.model import Action, Judgement, Outcome, Reason
from reaper.state import writing
from reaper.state.hook_lock import HookLock
from reaper.state.own_files import HOOK
from reaper.status import journal_fields, wording
from reaper.status.inspection import before_reap_file

_ABANDONED_AFTER = 600.0  # past the command's timeout: NFSv3 keeps a crashed host's flock until that host is back
_MAX_HELD = 2 * hooks.MAX_RUNNING  # each takes descriptors, also while its lock waits to be judged again


class _Result(NamedTuple):
    lock: tuple[int, bytes] | None = None  # its inode and content
    failure: str = ""
    at: float = 0.0


def _take_hook_lock(directory: Directory, judgement: Judgement, now: float) -> HookLock:
    name = HOOK.name_for(judgement.name)
    if directory.lstat(name):
        file = before_reap_file(directory, judgement)
        is_abandoned = file is not None and now - file.mtime > judgement.rule.on_reap_timeout + _ABANDONED_AFTER
        is_planted = file is None and directory.lstat(name) is not None
        if is_abandoned or is_planted:
            writing.delete(directory, name)
    return HookLock(directory, name)


class BeforeReapHooks:
    """Of one watch. Whoever owns it rechecks the paths of `take_ready`, and then calls `release_the_finished`."""

    def __init__(self, retry_after: float, on_ready: Callable[[], None] = lambda: None) -> None:
        self._on_ready = on_ready
        self.retry_after = retry_after
        self._held: dict[str, HookLock] = {}
        self._running: set[str] = set()
        self._waiting: dict[str, None] = {}
        self._ready: list[str] = []
        self._results: dict[str, _Result] = {}
        self.changed = threading.Event()

    @property
    def _room(self) -> int:
        """For more commands."""
        return max(min(hooks.MAX_RUNNING - len(self._running), _MAX_HELD - len(self._held)), 0)

    def is_pending(self, path: str) -> bool:
        return path in self._running or path in self._ready or path in self._waiting

    @property
    def is_busy(self) -> bool:
        return bool(self._held or self._waiting)

    def objection(self, directory: Directory, judgement: Judgement, now: float) -> Outcome | None:
        """None if the lock may go."""
        path = directory.prefix + judgement.name
        snapshot = judgement.snapshot
        lock = snapshot.inode, snapshot.content
        not_yet = Outcome(path, Action.KEPT, Reason.PREPARING, judgement)
        if path in self._running:
            return not_yet
        earlier, failure, when = self._results.get(path, _Result())
        if earlier == lock and failure and time.monotonic() < when + self.retry_after:
            message = f"stale, but its before_reap command {judgement.rule.before_reap[0]} {failure}"
            return Outcome(path, Action.FAILED, Reason.ERROR, judgement, message)
        is_prepared = earlier == lock and not failure and path in self._held  # or it may be the next job's by now
        if not is_prepared and not self._room:
            self._waiting[path] = None
            return not_yet
        self._waiting.pop(path, None)
        if path not in self._held:
            self._results.pop(path, None)
            try:
                self._held[path] = _take_hook_lock(directory, judgement, now)
            except BlockingIOError:
                return not_yet
        if is_prepared:
            return None
        # Another reaper may have removed it since we judged, and the next job may be running by now.
        if snapshots.take(directory.fd, judgement.name, directory.count_links) != snapshot:
            return not_yet._replace(reason=Reason.CHANGED)
        reason = judgement.verdict.reason
        fields = journal_fields.of_lock(path, judgement, reason) | {"ID": digest(judgement.name, snapshot)}
        entry = journal.entry(Event.REAPED, f"about to reap {path}: {wording.why_reaped(judgement, reason)}", fields)
        entry["REAPER_EVENT"] = "before-reap"
        self._running.add(path)
        try:
            Call(partial(self._run, path, lock, judgement, entry))
        except OSError:
            self._running.discard(path)
            raise
        return not_yet

    def _run(self, path: str, lock: tuple[int, bytes], judgement: Judgement, entry: dict[str, str]) -> None:
        rule = judgement.rule
        failure = hooks.COMMANDS.run(rule.before_reap, rule.on_reap_timeout, entry, (self._held[path].fd,), self)
        self._results[path] = _Result(lock, failure, time.monotonic())
        self._ready.append(path)
        self._running.discard(path)
        self.changed.set()
        self._on_ready()

    def take_ready(self) -> list[str]:
        self.changed.clear()
        paths = [path for path in self._ready[:] if path not in self._running]
        for path in paths:
            self._ready.remove(path)
        for path in list(self._waiting)[: self._room]:
            del self._waiting[path]
            paths.append(path)
        return paths

    def try_again(self, path: str) -> None:
        """Keep the flock for a lock that only another reaper's claim has held up."""
        if path in self._held and path not in self._ready:
            self._ready.append(path)

    def release_the_finished(self) -> None:
        for path in [path for path in self._held if path not in self._running and path not in self._ready]:
            self._held.pop(path).end()
        if self._waiting and self._room:
            self._on_ready()

    def forget(self, path: str) -> None:
        self._results.pop(path, None)
        self._waiting.pop(path, None)

    def close(self) -> None:
        """Nobody will act on a command's success any more, and a flock that stayed would hold up every other reaper."""
        while self._running:
            hooks.COMMANDS.end_all(self)
            self.changed.wait(0.01)
            self.changed.clear()
        self._ready.clear()
        self._waiting.clear()
        self.release_the_finished()
