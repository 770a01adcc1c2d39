"""Follow fanotify's notices, and record each creator that comes through its probation."""

from __future__ import annotations

import os
import select
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import TypeVar

from reaper.daemon.creation import candidates, fanotify
from reaper.daemon.creation.candidates import PROBATION, Candidate
from reaper.daemon.creation.fanotify import Group, Notice
from reaper.linux import kernel_locks, machine, snapshots
from reaper.linux.directory import Directory
from reaper.linux.wakeup import Wakeup
from reaper.model import Contents, Rule
from reaper.own_files import tidying, writing
from reaper.own_files.records import creator_record
from reaper.proofs import reading
from reaper.proofs.creators import wants_creator
from reaper.sweep.rules import rule_for

MAX_TRACKED = 10_000
_SAME_MOMENT = 0.5  # between inotify's word of a creation and fanotify's of the open that did it
_T = TypeVar("_T")


class Followed:
    """The directories of one watch whose creations are tracked."""

    def __init__(self, root: str) -> None:
        self._root = root
        self.directories: dict[str, tuple[str, tuple[Rule, ...]]] = {}  # prefix and rules, by handle or NFS path
        self.skew = 0.0  # the file server's clock less ours

    def locate(self, directory: str, name: str) -> tuple[str, Rule] | None:
        prefix, rules = self.directories.get(directory, ("", ()))
        rule = rule_for(rules, name)
        return (prefix + name, rule) if rule and rule.owner == "creator" else None

    @contextmanager
    def directory_of(self, path: str) -> Iterator[tuple[Directory, str]]:
        *parents, name = path.removeprefix(self._root).lstrip("/").split("/")
        with ExitStack() as stack:
            directory = stack.enter_context(Directory.open(self._root))
            for parent in parents:
                child = directory.child(parent)
                if child is None:
                    raise FileNotFoundError(path)
                directory = stack.enter_context(child)
            directory.refresh()
            yield directory, name


class Tracker(threading.Thread):
    def __init__(self, followed: Followed, group: Group, on_record: Callable[[str], None]) -> None:
        super().__init__(name="creators", daemon=True)
        self.group = group
        self._followed = followed
        self._on_record = on_record
        self._wake = Wakeup()
        self._stopping = False
        self._pending: dict[str, tuple[Candidate, Rule]] = {}
        self._created: dict[str, float] = {}  # when inotify said so
        self._records: dict[str, str] = {}
        self._removed: list[tuple[str, str]] = []
        self._lost_at = -PROBATION

    def stop(self) -> None:
        self._stopping = True
        self._wake.ring()

    def hear(self, path: str, created: bool) -> None:
        if created and not self.group.by_name:
            _remember(self._created, path, time.monotonic())
        elif not created and (record := self._records.pop(path, None)):
            self._removed.append((path, record))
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
            first, handle = self._pending[path][0], snapshots.handle_of(notice.fd)
            os.close(notice.fd)
            if handle != first.handle:
                self._pending[path] = first._replace(start_ticks=None), rule
            elif notice.pid == first.pid and wrote:
                self._pending[path] = first._replace(wrote=True), rule

    def _nominate(self, path: str, rule: Rule, notice: Notice, wrote: bool) -> None:
        try:
            if len(self._pending) >= MAX_TRACKED:
                self._lose()
            self._pending[path] = candidates.nominate(notice.pid, notice.fd, self._followed.skew, wrote), rule
        except OSError:
            self._lose()
        finally:
            os.close(notice.fd)

    def _decide(self) -> None:
        now, table = time.monotonic(), None
        for path, (candidate, rule) in list(self._pending.items()):
            if now < candidate.noticed + PROBATION:
                continue
            del self._pending[path]
            made_here = self.group.by_name or abs(self._created.pop(path, -now) - candidate.noticed) < _SAME_MOMENT
            if made_here and candidate.start_ticks is not None and candidate.noticed > self._lost_at + PROBATION:
                with suppress(OSError):
                    table = table or kernel_locks.Table()
                    self._record(path, rule, candidate, table)

    def _record(self, path: str, rule: Rule, candidate: Candidate, table: kernel_locks.Table) -> None:
        with self._followed.directory_of(path) as (directory, name):
            pin, contents = reading.read(directory, name, rule)
            with pin:
                ownerless = isinstance(contents, Contents) and wants_creator(contents, rule)
                if not ownerless or not candidate.handle or snapshots.handle_of(pin.fd) != candidate.handle:
                    return
                if table.find(directory, pin.snapshot):
                    writing.write_creator(directory, name, pin.fd, {"kernel_locked": True})
                elif candidate.start_ticks is not None and candidates.has_passed(candidate, f"{directory.real}/{name}"):
                    creator = {"pid": candidate.pid, "start_ticks": candidate.start_ticks}
                    writing.write_creator(directory, name, pin.fd, creator | {"pid_namespace": machine.pid_namespace()})
                else:
                    return
            _remember(self._records, path, creator_record(name, candidate.handle))
        self._on_record(path)


def _remember(table: dict[str, _T], path: str, value: _T) -> None:
    if len(table) >= MAX_TRACKED:
        table.clear()  # costs an attribution, or leaves a record to the sweep
    table[path] = value
