"""Follow fanotify's notices, and record each creator that comes through its probation."""

from __future__ import annotations

import os
import select
import threading
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress

from reaper.daemon.creation import candidates, fanotify
from reaper.daemon.creation.candidates import PROBATION, Candidate
from reaper.daemon.creation.fanotify import Group, Notice
from reaper.daemon.creation.followed import MAX_TRACKED, Followed, remember
from reaper.daemon.creation.recording import Recorder
from reaper.linux import kernel_locks, snapshots
from reaper.linux.family_tree import FamilyTree
from reaper.linux.wakeup import Wakeup
from reaper.model import Rule
from reaper.state import tidying

_SAME_MOMENT = 0.5  # between inotify's word of a creation and fanotify's of the open that did it


class Tracker(threading.Thread):
    def __init__(
        self, followed: Followed, group: Group, tree: FamilyTree | None, on_record: Callable[[str], None]
    ) -> None:
        super().__init__(name="creators", daemon=True)
        self.group = group
        self._followed = followed
        self._tree = tree
        self._wake = Wakeup()
        self._recorder = Recorder(followed, tree, self._wake.ring, on_record)
        self._stopping = False
        self._pending: dict[str, tuple[Candidate, Rule]] = {}
        self._created: dict[str, float] = {}  # when inotify said so
        self._to_resume: list[str] = []
        self._removed: list[tuple[str, str]] = []
        self._lost_at = -PROBATION

    def stop(self) -> None:
        self._stopping = True
        self._wake.ring()

    def hear(self, path: str, created: bool) -> None:
        if created and not self.group.by_name:
            remember(self._created, path, time.monotonic())
        elif not created and (record := self._recorder.forget(path)):
            self._removed.append((path, record))
            self._wake.ring()

    def resume(self, paths: list[str]) -> None:
        self._to_resume += paths
        self._wake.ring()

    def run(self) -> None:
        poll = select.poll()
        poll.register(self.group.fd, select.POLLIN)
        poll.register(self._wake.fd, select.POLLIN)
        try:
            while not self._stopping:
                first = min((candidate.noticed for candidate, _ in self._pending.values()), default=None)
                poll.poll(None if first is None else max(first + PROBATION - time.monotonic(), 0) * 1000 + 1)
                self._wake.clear()
                self._read_names() if self.group.by_name else self._read_opens()
                self._decide()
                while self._to_resume:
                    with suppress(OSError):
                        self._recorder.resume(self._to_resume.pop())
                self._recorder.bring_up_to_date()
                while self._removed:
                    path, record = self._removed.pop()
                    with suppress(OSError), self._followed.directory_of(path) as (directory, _):
                        tidying.tidy(directory, [record], time.time())
        finally:
            os.close(self.group.fd)
            self._wake.close()

    def _lose(self) -> None:
        self._pending.clear()
        self._lost_at = time.monotonic()

    def _read_names(self) -> None:
        """A file is the one a notice meant only if no later notice names it once we have looked at it."""
        while notices := list(self.group.drain()):
            if any(notice.mask & fanotify.OVERFLOW for notice in notices):
                self._lose()
                continue
            located = [(found, n) for n in notices if (found := self._followed.locate(n.directory, n.name))]
            # The kernel merges a process's notices of one name, so with two arrivals their order is lost.
            arrivals = Counter(path for (path, _), n in located if n.mask & (fanotify.CREATE | fanotify.MOVED_TO))
            for (path, rule), notice in {found[0]: (found, n) for found, n in located}.values():
                self._pending.pop(path, None)
                if notice.mask & 0xFFFF == fanotify.CREATE and arrivals[path] == 1:
                    with suppress(OSError), self._followed.directory_of(path) as (directory, name):
                        fd = os.open(name, os.O_PATH | os.O_NOFOLLOW, dir_fd=directory.fd)
                        self._nominate(path, rule, notice._replace(fd=fd), wrote=True)

    def _read_opens(self) -> None:
        for notice in self.group.drain():
            if notice.fd < 0:
                self._lose()
                continue
            found = self._followed.locate(*os.path.split(os.readlink(f"/proc/self/fd/{notice.fd}")))
            if not found or notice.pid == os.getpid():
                os.close(notice.fd)
                continue
            path, rule = found
            wrote = bool(notice.mask & fanotify.CLOSE_WRITE)
            if path not in self._pending:
                with suppress(OSError):
                    self._nominate(path, rule, notice if notice.mask & fanotify.OPEN else notice._replace(pid=0), wrote)
                continue
            first = self._pending[path][0]
            handle = snapshots.handle_of(notice.fd)
            os.close(notice.fd)
            if handle != first.handle:
                self._pending[path] = first._replace(links=()), rule
            elif wrote and first.links and notice.pid == first.links[0].pid:
                self._pending[path] = first._replace(wrote=True), rule

    def _nominate(self, path: str, rule: Rule, notice: Notice, wrote: bool) -> None:
        try:
            if len(self._pending) >= MAX_TRACKED:
                self._lose()
            candidate = candidates.nominate(notice.pid, notice.fd, self._followed.skew, wrote, self._tree)
            self._pending[path] = candidate, rule
        except OSError:
            self._lose()
        finally:
            os.close(notice.fd)

    def _decide(self) -> None:
        now = time.monotonic()
        table = None
        for path, (candidate, rule) in list(self._pending.items()):
            if now < candidate.noticed + PROBATION:
                continue
            del self._pending[path]
            made_here = self.group.by_name or abs(self._created.pop(path, -now) - candidate.noticed) < _SAME_MOMENT
            if made_here and candidate.links and candidate.noticed > self._lost_at + PROBATION:
                with suppress(OSError):
                    table = table or kernel_locks.KernelLockTable()
                    self._recorder.begin(path, rule, candidate, table)
