"""Read fanotify's events for all watches, and put those of locks into the inbox of their watch."""

from __future__ import annotations

import errno
import os
import select
import threading
import time
from contextlib import suppress
from typing import Union

from reaper.daemon.creators.inbox import Inbox, Notice, Place
from reaper.linux import fanotify, processes, snapshots
from reaper.linux.directory import Directory
from reaper.linux.family_tree import FamilyTree, Node
from reaper.linux.fanotify import DirectoryId, Event, Group
from reaper.watches.rules import Rules, rule_for

_GATHER = 0.05  # events cost less in a batch, and a worker that needs them sooner reads them itself
_PATIENCE = 0.2  # for the events of a network mount, whose reading can hang

Key = Union[DirectoryId, str]  # on a network mount, the real path


class Listener:
    def __init__(self, tree: FamilyTree | None) -> None:
        self._tree = tree
        self._own_pid = os.getpid()
        self._groups: dict[bool, Group] = {}  # by whether it is for network mounts
        self._errors: dict[bool, OSError] = {}
        self._threads: dict[bool, threading.Thread] = {}
        self._places: dict[Key, dict[Inbox, Place]] = {}
        self._guard = threading.Lock()
        self._reading_names = threading.Lock()
        self._reading_opens_since: float | None = None
        for is_remote in (False, True):
            try:
                self._groups[is_remote] = Group(by_name=not is_remote)
            except OSError as error:
                self._errors[is_remote] = error

    def close(self) -> None:
        """Only for one that has followed nothing."""
        for group in self._groups.values():
            group.close()

    def mark(self, directory: Directory) -> Key:
        """Raises OSError if the kernel will not tell who writes there."""
        if directory.network in self._errors:
            error = self._errors[directory.network]
            raise OSError(error.errno, error.strerror)
        key = _key_of(directory)
        self._groups[directory.network].mark(directory.fd)
        return key

    def follow(self, directory: Directory, rules: Rules, inbox: Inbox) -> tuple[Key, Place]:
        key = self.mark(directory)
        place = Place(inbox, directory.prefix, directory.real, rules, directory.sticky, directory.network)
        with self._guard:
            self._start_reading(directory.network)
            self._places[key] = {**self._places.get(key, {}), inbox: place}  # a reader may be going through the old
        return key, place

    def unfollow(self, key: Key, place: Place) -> None:
        with self._guard:
            others = {inbox: other for inbox, other in self._places.pop(key, {}).items() if inbox is not place.inbox}
            if others:
                self._places[key] = others
                return
        with suppress(OSError), Directory.open(place.real) as directory:
            if _key_of(directory) == key and key not in self._places:
                self._groups[place.is_remote].unmark(directory.fd)

    def report_opens_of(self, real_path: str) -> None:
        self._groups[False].report_opens_of(real_path)

    def catch_up(self, is_remote: bool) -> bool:
        """Return whether every event until now is in its inbox."""
        if not is_remote:
            self._read_names()
            return True
        deadline = (self._reading_opens_since or time.monotonic()) + _PATIENCE
        while self._groups[True].has_events or self._reading_opens_since:
            if time.monotonic() > deadline:
                return False
            time.sleep(0.001)
        return True

    def _start_reading(self, is_remote: bool) -> None:
        if is_remote in self._threads:
            return
        thread = threading.Thread(target=self._keep_reading, args=(is_remote,), name="fanotify", daemon=True)
        try:
            thread.start()
        except RuntimeError as error:
            raise OSError(errno.EAGAIN, str(error)) from None
        self._threads[is_remote] = thread

    def _keep_reading(self, is_remote: bool) -> None:
        poll = select.poll()
        poll.register(self._groups[is_remote].fd, select.POLLIN)
        while True:
            poll.poll()
            if is_remote:  # at once, since a waiting event keeps its file from being deleted there
                self._read_opens()
            else:
                time.sleep(_GATHER)
                self._read_names()

    def _read_names(self) -> None:
        with self._reading_names:
            for event in self._groups[False].drain():
                self._deliver(event, event.directory, event.name)

    def _read_opens(self) -> None:
        self._reading_opens_since = time.monotonic()
        for event in self._groups[True].drain():
            try:
                path = os.readlink(f"/proc/self/fd/{event.fd}") if event.fd >= 0 else ""
                self._deliver(event, *os.path.split(path))
            except OSError:
                self._note_a_loss()
            finally:
                with suppress(OSError):
                    os.close(event.fd)
            self._reading_opens_since = time.monotonic()
        self._reading_opens_since = None

    def _deliver(self, event: Event, key: Key, name: str) -> None:
        if event.mask & fanotify.OVERFLOW:
            self._note_a_loss()
            return
        if event.pid == self._own_pid:
            return
        is_only_a_local_open = event.mask == fanotify.OPEN and event.fd < 0
        if is_only_a_local_open and processes.is_a_reaper(event.pid):  # or two daemons would wake each other for ever
            return
        for place in self._places.get(key, {}).values():
            rule = rule_for(place.rules, name)
            if rule is None or rule.owner == "content":
                continue
            handle = snapshots.handle_of(event.fd) if place.is_remote else None
            notice = Notice(event.mask, event.pid, self._node_of(event.pid), time.monotonic(), place, handle)
            place.inbox.put(place.prefix + name, notice)
            if place.is_remote or event.mask & fanotify.OPEN:
                place.inbox.on_notice(place.prefix + name)

    def _node_of(self, pid: int) -> Node | None:
        if self._tree is None:
            return None
        with self._tree.guard, suppress(OSError):
            self._tree.catch_up()
            return self._tree.find(pid)
        return None

    def _note_a_loss(self) -> None:
        for places in list(self._places.values()):
            for inbox in places:
                inbox.lost_at = time.monotonic()


def _key_of(directory: Directory) -> Key:
    directory_id = fanotify.id_of(directory.fd)  # a record is tied to its lock's handle, so each place needs those
    return directory.real if directory.network else directory_id
