"""`owner: creator`: learn from the kernel which process made an ownerless lock, and store that beside it.

A wrong attribution removes a live lock, so every doubt ends with no record. On a local disk the kernel names the
creator. On NFS it only names who opens a file, so the creator is the first to open, for writing, a name that inotify
says this host has just created. The family tree then names the job for which the creator worked.
"""

from __future__ import annotations

import errno
import os
from contextlib import suppress

from reaper.daemon.creation.fanotify import Group
from reaper.daemon.creation.followed import Followed
from reaper.daemon.creation.tracker import Tracker
from reaper.daemon.file_events import FileEvents
from reaper.linux import snapshots
from reaper.linux.directory import Directory
from reaper.linux.family_tree import FamilyTree
from reaper.state import records
from reaper.state.own_files import CREATOR
from reaper.watches.rules import Rules


def why_unavailable(error: OSError, directory: Directory) -> str:
    cause = f"that does not work on this {directory.mount.type} file system ({error.strerror})"
    if isinstance(error, PermissionError):
        cause = "the daemon needs CAP_SYS_ADMIN; enable the unit's drop-in creator.conf"
    return f"`owner: creator` learns no creators: {cause}. Locks stay ownerless, under their ttl"


def obstacle(directory: Directory) -> str:
    """Why no creator can be learned in this directory, or ""."""
    try:
        group = Group(by_name=not directory.network)
        try:
            _key_of(directory)
            group.mark(directory.fd)
        finally:
            os.close(group.fd)
    except OSError as error:
        return why_unavailable(error, directory)
    return ""


def _key_of(directory: Directory) -> str:
    handle = snapshots.handle_of(directory.fd)
    if handle is None:  # a record is tied to its lock's
        raise OSError(errno.EOPNOTSUPP, "it gives files no handles")
    return directory.real if directory.network else handle


def _recorded_locks(directory: Directory) -> list[str]:
    found = []
    for name in directory.listing:
        with suppress(OSError):
            if name.startswith(CREATOR.prefix) and (stored := records.read_creator(directory, name, None)):
                found.append(directory.prefix + stored.fields["lock"])
    return found


class Creations:
    def __init__(self, root: str, events: FileEvents, tree: FamilyTree | None) -> None:
        self.followed = Followed(root)
        self._events = events
        self._tree = tree
        self._tracker: Tracker | None = None
        self._outdated: set[str] = set()

    def follow(self, directory: Directory, rules: Rules) -> str:
        """Returns what stands in the way, if anything."""
        if not any(rule.owner == "creator" and not rule.dry_run for rule in rules):
            return ""
        try:
            if not (self._tracker and self._tracker.is_alive() and self._tracker.group.by_name != directory.network):
                self.close()
                self.followed.directories.clear()
                self._outdated.clear()
                group = Group(by_name=not directory.network)
                self._tracker = Tracker(self.followed, group, self._tree, self._events.mark)
                self._events.on_name = self._tracker.hear
                self._tracker.start()
            key = _key_of(directory)
            if key not in self.followed.directories:
                self._tracker.resume(_recorded_locks(directory))
            self.followed.directories[key] = directory.prefix, rules
            self._outdated.discard(key)
            self._tracker.group.mark(directory.fd)
        except OSError as error:
            return why_unavailable(error, directory)
        return ""

    def begin_sweep(self) -> None:
        self._outdated = set(self.followed.directories)

    def end_sweep(self) -> None:
        for key in self._outdated:
            del self.followed.directories[key]
        if not self.followed.directories:
            self.close()

    def close(self) -> None:
        if self._tracker:
            self._tracker.stop()
        self._tracker = self._events.on_name = None
