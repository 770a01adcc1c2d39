"""Learn from the kernel who made each lock, and record that for the gate and for the other commands.

A wrong record removes a live lock, so every doubt ends with none. On a local disk the kernel names the creator. On NFS
it only names who opens a file, so the creator is the first to open, for writing, a name that this host has just made.

    listener.py       reads the kernel's events
    inbox.py          holds them until the worker reads them
    lineage.py        finds the creator's ancestors, which make up its job
    job.py            says how that job has ended
    writer.py         says what its writer tells about a lock that does name a PID
    learning.py       notes the names that jobs make and remove again
    followed_file.py  puts all that together for one lock
"""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Container, Sequence
from contextlib import suppress
from functools import partial
from math import inf
from typing import Any

from reaper.daemon.creators.followed_file import FollowedFile, Look
from reaper.daemon.creators.inbox import Inbox, Notice, Place
from reaper.daemon.creators.learning import Learning
from reaper.daemon.creators.listener import Key, Listener
from reaper.gate import reading
from reaper.gate.site import Site
from reaper.linux import snapshots
from reaper.linux.directory import Directory
from reaper.linux.family_tree import FamilyTree
from reaper.linux.fanotify import ARRIVES, CREATE, DELETE, LEAVES, MOVED_TO, OPEN
from reaper.linux.snapshots import Pin
from reaper.model import Contents, JobState, Rule, Unrecognised
from reaper.owners import creators
from reaper.state import creator_records, creator_records_writer
from reaper.watches.rules import Rules, rule_for

_SAME_MOMENT = 0.5  # between inotify's word of a creation and fanotify's of the open that did it
_MAKE_ROOM_ABOVE = 2000  # paths in the inbox
_TRIES = 3  # to read a lock while nobody changes it


def why_unavailable(error: OSError, directory: Directory) -> str:
    if isinstance(error, PermissionError):
        return "that needs CAP_SYS_ADMIN at the daemon's start, as under reaper.service"
    return f"that does not work on this {directory.mount.type} file system or this kernel ({error.strerror})"


def _wait_for_removals_in(directory: str) -> None:
    """A name goes before fanotify is told. The remover has the directory locked until then, and a listing waits."""
    with suppress(OSError), os.scandir(directory) as entries:
        next(entries, None)


def _has_an_arrival(notices: Sequence[Notice]) -> bool:
    return any(notice.mask & ARRIVES for notice in notices)


def _has_a_removal(notices: Sequence[Notice]) -> bool:
    return any(notice.mask & LEAVES for notice in notices)


def _is_surely_gone(path: str) -> bool:
    try:
        os.lstat(path)
    except OSError as error:
        return isinstance(error, FileNotFoundError)
    return False


class Creators:
    """Of one watch. Only its worker calls it, except where a method says otherwise."""

    def __init__(
        self,
        listener: Listener,
        tree: FamilyTree | None,
        tracked: Container[str],
        recheck: Callable[[str], None],
        pass_on: Callable[[str, Sequence[Notice], bool], None],
    ) -> None:
        """`tracked` has the paths of the locks that the worker has met.

        `pass_on` gets each lock's notices, once, and whether the lock is there after them.
        """
        self._pass_on = pass_on
        self._tracked = tracked
        self._listener = listener
        self._tree = tree
        self._recheck = recheck
        self._inbox = Inbox(recheck)
        self._learning = Learning(tree) if tree else None
        self._places: dict[Key, Place] = {}
        self._by_prefix: dict[str, Place] = {}
        self._outdated: set[Key] = set()
        self._files: dict[str, FollowedFile] = {}
        self._unclaimed_creations: dict[str, float] = {}  # on a network mount: when, by path

    def follow(self, directory: Directory, rules: Rules) -> str:
        """Return a warning if a rule asks for creators, and none can be learned."""
        owners = {rule.owner for rule in rules if not rule.is_anothers}
        if owners <= {"content"} or (self._tree is None and "creator" not in owners):
            return ""
        try:
            key, place = self._listener.follow(directory, rules, self._inbox)
        except OSError as error:
            warning = f"`owner: creator` learns no creators: {why_unavailable(error, directory)}"
            return f"{warning}. Locks stay ownerless, under their ttl" if "creator" in owners else ""
        self._places[key] = place
        self._by_prefix[place.prefix] = place
        self._outdated.discard(key)
        return ""

    def begin_sweep(self) -> None:
        self._outdated = set(self._places)

    def end_sweep(self) -> None:
        for key in self._outdated:
            self._listener.unfollow(key, self._places.pop(key))
        self._outdated = set()
        self._by_prefix = {place.prefix: place for place in self._places.values()}
        for path in self._inbox.paths():  # such as one that is no lock of ours, or that inotify has missed
            self._recheck(path)

    def close(self) -> None:
        for key, place in self._places.items():
            self._listener.unfollow(key, place)
        for file in self._files.values():
            file.close()

    def hear_from_inotify(self, path: str, is_created: bool) -> None:
        """From inotify's thread. On a network mount, only that tells of what this host makes and removes."""
        place = self._place_of(path)
        if place and place.is_remote:
            self._inbox.put(path, Notice(CREATE if is_created else DELETE, 0, None, time.monotonic(), place))

    def _place_of(self, path: str) -> Place | None:
        return self._by_prefix.get(path[: path.rfind("/") + 1])

    def knows_who_acts(self, path: str) -> bool:
        """Whether the kernel names each process that makes or removes this lock. Any thread may ask."""
        place = self._place_of(path)
        if place is None or place.is_remote or self._tree is None:
            return False
        rule = rule_for(place.rules, os.path.basename(path))
        return rule is not None and rule.owner != "content"

    def hear_of_opens(self, path: str) -> None:
        """A job that flocks its file leaves no other trace."""
        place = self._place_of(path)
        if place and self.knows_who_acts(path):
            with suppress(OSError):
                self._listener.report_opens_of(os.path.join(place.real, os.path.basename(path)))

    def next_look_in(self, path: str) -> float:
        file = self._files.get(path)
        return file.next_look_in if file else inf

    def make_room(self) -> None:
        """In a flood, drop the notices of locks that are gone and were never read, so the inbox does not overflow."""
        paths = self._inbox.paths()
        if len(paths) <= _MAKE_ROOM_ABOVE:
            return
        for path in paths:
            if path in self._tracked or path in self._files:
                continue
            notices = self._inbox.take(path)  # before the look, or we could drop those of a lock made just after it
            if not (_has_a_removal(notices) and _is_surely_gone(path)):
                self._inbox.put_back(path, notices)

    def note_reaped(self, path: str) -> None:
        notices = self._take_notices(path)
        # If we have only completed a removal that a crashed reaper began, the file that we follow is the next job's.
        if (path in self._files or _has_an_arrival(notices)) and os.path.lexists(path):
            self._inbox.put_back(path, notices)
        else:
            self._forget(path, notices)

    def forget_unless_replaced(self, path: str) -> bool:
        """Someone else has removed the lock. Return False if the next one is there already."""
        notices = self._notices_up_to_the_removal(path)
        if _has_an_arrival(notices) and os.path.lexists(path):
            self._inbox.put_back(path, notices)
            return False
        self._forget(path, notices)
        return True

    def _notices_up_to_the_removal(self, path: str) -> list[Notice]:
        notices = self._take_notices(path)
        place = self._place_of(path)
        was_there = notices or path in self._tracked
        if place and not place.is_remote and was_there and not _has_a_removal(notices):
            _wait_for_removals_in(place.real)
            notices += self._take_notices(path)
        return notices

    def _take_notices(self, path: str) -> list[Notice]:
        if place := self._place_of(path):
            self._listener.catch_up(place.is_remote)
        return self._inbox.take(path)

    def _forget(self, path: str, notices: Sequence[Notice]) -> None:
        file = self._files.pop(path, None)
        self._unclaimed_creations.pop(path, None)
        self._pass_on(path, notices, False)
        self._learn(path, file, notices, is_there=False)
        if file is None:
            return
        file.close()
        place = self._place_of(path)
        if file.recorded and place:
            with suppress(OSError), Directory.open(place.real) as directory:
                creator_records_writer.delete(directory, os.path.basename(path), file.record_name)

    def _learn(self, path: str, file: FollowedFile | None, notices: Sequence[Notice], is_there: bool) -> None:
        if self._learning and any(notice.mask & DELETE for notice in notices):
            self._learning.learn_from(os.path.basename(path), file, notices, is_there)

    def read_and_record(self, directory: Directory, name: str, rule: Rule, site: Site) -> reading.Lock:
        """Read a lock as `reading.read` does, once its record is up to date. Call it just before the lock is judged."""
        path = directory.prefix + name
        is_followed = rule.owner != "content" and directory.prefix in self._by_prefix
        may_catch_up_later = path in self._files and not directory.network  # `_read_while_unchanged` does that
        if not (is_followed and (may_catch_up_later or self._listener.catch_up(directory.network))):
            return reading.read(directory, name, rule)
        notices = self._inbox.take(path)
        is_new = path not in self._tracked
        may_have_a_record = is_new and (directory.may_have_own_files or creator_records.has_a_note(directory, name))
        if not (notices or path in self._files or may_have_a_record):
            return reading.read(directory, name, rule)
        try:
            pin, parsed = self._read_while_unchanged(directory, name, rule, notices)
        except OSError:
            self._inbox.put_back(path, notices)
            raise
        try:
            self._pass_on(path, notices, True)
            age = max(site.clock() - pin.snapshot.changed, 0)
            is_shared = site.sharing(rule, pin.snapshot.uid).shared
            look = Look(directory, name, rule, pin.snapshot, parsed, notices, age, is_shared, self._inbox.lost_at)
            self._update_the_record(look, pin)
            if pin.fd < 0:  # it kept changing, or is never opened
                return reading.read(directory, name, rule)
            return pin, creators.completed(directory, name, rule, pin, parsed)
        except BaseException:
            pin.close()
            raise

    def _update_the_record(self, look: Look, pin: Pin) -> None:
        file = self._file_for(look.directory, look.name, pin, look.notices)
        if file is None:
            return
        with suppress(OSError):  # an earlier record is of another state of the lock, or keeps it
            self._record(file, file.fields(look), look)
        if not file.is_worth_following:
            self._files.pop(look.directory.prefix + look.name).close()

    def _read_while_unchanged(
        self, directory: Directory, name: str, rule: Rule, notices: list[Notice]
    ) -> tuple[Pin, Contents | Unrecognised]:
        """Add to `notices` until they are those of the very file that was read."""
        path = directory.prefix + name
        for _ in range(_TRIES):
            pin, parsed = reading.read_content(directory, name, rule)
            is_caught_up = self._listener.catch_up(directory.network)
            later = self._inbox.take(path)
            if is_caught_up and not later:
                return pin, parsed
            pin.close()
            notices += later
        self._inbox.put_back(path, notices)
        notices.clear()
        self._recheck(path)
        return Pin(-1, pin.snapshot), parsed

    def _file_for(self, directory: Directory, name: str, pin: Pin, notices: Sequence[Notice]) -> FollowedFile | None:
        path = directory.prefix + name
        handle = snapshots.handle_of(pin.fd) if pin.fd >= 0 else None
        if handle is None:
            return None
        earlier = self._files.get(path)
        self._learn(path, earlier, notices, is_there=True)
        file = earlier if earlier and earlier.handle == handle else None
        if file is None:
            file = FollowedFile(handle, self._tree, partial(self._recheck, path))
            self._files[path] = file
        if earlier and earlier is not file:
            earlier.close()
            with suppress(OSError):
                creator_records_writer.delete(directory, name, earlier.record_name)
        if directory.network:
            self._note_a_remote_creation(path, file, notices)
        elif earlier is not file:
            file.creation = self._only_creation_among(notices)
        if earlier is None and not _has_an_arrival(notices):
            self._resume(file, directory, name, pin)
        return file

    def _only_creation_among(self, notices: Sequence[Notice]) -> Notice | None:
        """The kernel merges a process's events, so with two arrivals their order is lost."""
        arrivals = [notice for notice in notices if notice.mask & ARRIVES]
        if len(arrivals) != 1 or arrivals[0].mask & MOVED_TO or self._may_have_lost_some_after(arrivals[0]):
            return None
        return arrivals[0]

    def _may_have_lost_some_after(self, notice: Notice) -> bool:
        return self._inbox.lost_at > notice.at - _SAME_MOMENT

    def _note_a_remote_creation(self, path: str, file: FollowedFile, notices: Sequence[Notice]) -> None:
        """The word of the creation and that of the first open come by two ways, in either order."""
        opens = [notice for notice in notices if notice.handle]
        for notice in notices:
            if notice.mask & CREATE:
                self._unclaimed_creations[path] = notice.at
            elif notice.mask & DELETE:  # a file that has this name now may be another host's
                self._unclaimed_creations.pop(path, None)
        if not opens or file.job:
            return
        first = opens[0]
        created_at = self._unclaimed_creations.pop(path, None)
        is_one_file = all(notice.handle == file.handle for notice in opens)
        is_the_creation = created_at is not None and abs(created_at - first.at) < _SAME_MOMENT and first.mask & OPEN
        if is_one_file and is_the_creation and not self._may_have_lost_some_after(first):
            file.creation = first

    @staticmethod
    def _resume(file: FollowedFile, directory: Directory, name: str, pin: Pin) -> None:
        record = creator_records.read(directory, name, pin)
        if record:
            with suppress(KeyError, TypeError, ValueError, OverflowError):
                file.resume(record.fields)
            if file.job:
                file.recorded = record.fields
                file.record_name = record.name

    def _record(self, file: FollowedFile, fields: dict[str, Any] | None, look: Look) -> None:
        if fields == file.recorded:
            return
        if fields is None:
            creator_records_writer.delete(look.directory, look.name, file.record_name)
        elif look.is_shared and "named_pid" not in fields and not look.rule.dry_run:  # other hosts need it too
            if _differs_only_by_a_heartbeat(fields, file.recorded):
                return
            file.record_name = creator_records_writer.write_beside(
                look.directory, look.name, look.snapshot, file.handle, fields
            )
        else:
            creator_records_writer.write_note(look.directory, look.name, file.handle, fields)
        file.recorded = fields


def _differs_only_by_a_heartbeat(fields: dict[str, Any], recorded: dict[str, Any] | None) -> bool:
    """The record of a running job holds all the same, and each write to a shared directory waits for its disk."""
    if recorded is None or fields.get("job_state") is not JobState.RUNNING:
        return False
    return {**recorded, "changed": None} == {**fields, "changed": None}
