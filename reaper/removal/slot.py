"""Steps 3 and 4: a lock in a slot is verified, then journalled and deleted, or put back.

An entry is named `<reason>.<digest>.<name>`, so that any reaper can finish it without judging. If that is too long,
the entry is a directory `<reason>.<digest>.` with the lock inside. Two reapers may settle one entry at once, and either
may die between any two calls.
"""

from __future__ import annotations

import errno
import os
import re
import stat
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Protocol

from reaper import compat
from reaper.compat import NamedTuple
from reaper.linux import snapshots
from reaper.linux.directory import OPEN_DIRECTORY, Directory
from reaper.model import METADATA_NAMES, FileKind, Reason, Snapshot
from reaper.state import tokens
from reaper.state.own_files import ASIDE, GONE, LONGEST_NAME, LOST

_COMPANION = "with"
_REASONS = (Reason.OWNER_EXITED, Reason.PID_REUSED, Reason.REBOOTED, Reason.EXPIRED, Reason.CLEARED, Reason.RELEASED)
_OWNER_HAS_GONE = (Reason.OWNER_EXITED, Reason.PID_REUSED)
_ENTRY = rf"(?s)({'|'.join([*_REASONS, _COMPANION])})\.([0-9a-f]{{32}})\.(.*)"
_PLACEHOLDER_MODE = stat.S_ISVTX  # no job makes a lock that nobody may read


class RemovalLog(Protocol):
    """The directory, its clock, and the journal."""

    directory: Directory
    now: Callable[[], float]

    def log_reap(
        self, name: str, reason: Reason, reap_id: str, snapshot: Snapshot, companions: dict[str, Snapshot]
    ) -> None:
        """Raises if the reap could not be logged."""

    def log_put_back(self, name: str, lost_as: str | None) -> None: ...

    def log_set_aside(self, what: str, where: str) -> None: ...


class SlotEntry(NamedTuple):
    reason: str
    digest: str
    name: str
    boxed: bool = False

    @property
    def label(self) -> str:
        return f"{self.reason}.{self.digest}.{'' if self.boxed else self.name}"


def digest(name: str, snapshot: Snapshot) -> str:
    """Of all that a move leaves unchanged. Stored in slots, so every release must compute it alike."""
    return compat.digest(_essence(name, snapshot))


def _essence(name: str, snapshot: Snapshot) -> bytes:
    size = 0 if snapshot.kind is FileKind.DIRECTORY else snapshot.size
    head = f"{name}/{snapshot.kind}/{snapshot.inode}/{size}/{snapshot.mtime.hex()}/{len(snapshot.content)}/"
    own = os.fsencode(head) + snapshot.content
    return own + b"".join(_essence(*entry) for entry in snapshot.entries) if snapshot.entries else own


def _without_late_write_times(arrived: Snapshot, judged: Snapshot) -> Snapshot:
    """An SMB client closes a dead process's files late, or at our move, and that gives each written file a new mtime.

    Such a file must still have the same inode and content.
    """
    if arrived.content:
        return arrived._replace(mtime=judged.mtime)
    pairs = zip(arrived.entries, judged.entries)
    entries = tuple((name, _without_late_write_times(now, before)) for (name, now), (_, before) in pairs)
    return arrived._replace(entries=entries) if len(entries) == len(arrived.entries) else arrived


class Slot:
    def __init__(self, context: RemovalLog, fd: int) -> None:
        self._context = context
        self.directory = context.directory
        self.fd = fd

    def receive(self, name: str, reason: str, judged: str) -> SlotEntry:
        entry = SlotEntry(reason, judged, name)
        label = entry.label
        if len(os.fsencode(label)) <= LONGEST_NAME:
            os.rename(name, label, src_dir_fd=self.directory.fd, dst_dir_fd=self.fd)
            return entry
        entry = entry._replace(boxed=True)
        with suppress(FileExistsError):
            os.mkdir(entry.label, 0o700, dir_fd=self.fd)
        with self._place_of(entry) as (box, _):
            share(box, self.directory)
            os.rename(name, name, src_dir_fd=self.directory.fd, dst_dir_fd=box)
        return entry

    def receive_companions(self, names: Sequence[str], judged: str) -> list[SlotEntry]:
        return [self.receive(name, _COMPANION, judged) for name in names]

    @contextmanager
    def _place_of(self, entry: SlotEntry) -> Iterator[tuple[int, str]]:
        if not entry.boxed:
            yield self.fd, entry.label
            return
        with opened(self.fd, entry.label) as box:
            yield box, entry.name
        with suppress(OSError):  # still full, or gone
            os.rmdir(entry.label, dir_fd=self.fd)

    def settle(self, entry: SlotEntry, companions: Sequence[SlotEntry], judged: Snapshot | None = None) -> bool:
        """Returns whether the entry was the lock that had been judged. `judged` is that lock, if we judged it."""
        if not entry.boxed:
            return self._settle(self.fd, entry.label, entry, companions, judged)
        with self._place_of(entry) as (fd, name):
            return self._settle(fd, name, entry, companions, judged)

    def undo(self, entry: SlotEntry, companions: Sequence[SlotEntry]) -> None:
        with self._place_of(entry) as place:
            self._put_back(*place, entry.name)
        self._return_companions(companions)

    def _settle(
        self, fd: int, name: str, entry: SlotEntry, companions: Sequence[SlotEntry], judged: Snapshot | None
    ) -> bool:
        # Its other links were counted when it was judged.
        arrived = snapshots.take(fd, name, snapshots.any_links, judged is not None and judged.kind is FileKind.FILE)
        if judged and self.directory.mount.is_smb and entry.reason in _OWNER_HAS_GONE:
            arrived = _without_late_write_times(arrived, judged)
        inside = [inner for inner, _ in arrived.entries]
        # Anyone can forge an entry in a slot. So a directory that holds more than metadata goes back to be judged anew.
        unknown_files = judged is None and any(inner.lower() not in METADATA_NAMES for inner in inside)
        if unknown_files or digest(entry.name, arrived) != entry.digest:
            self._put_back(fd, name, entry.name)
            self._return_companions(companions)
            return False
        along = self._files_among(companions)
        if entry.reason != Reason.RELEASED:
            files = {companion.name: file for companion, file in along.items()}
            self._context.log_reap(entry.name, Reason(entry.reason), entry.digest, arrived, files)
        for companion in along:
            with suppress(FileNotFoundError), self._place_of(companion) as place:
                self._delete(*place, FileKind.FILE)
        self._delete(fd, name, arrived.kind, inside)
        return True

    def _files_among(self, companions: Sequence[SlotEntry]) -> dict[SlotEntry, Snapshot]:
        """Anything else goes back. It could not be deleted, and would block the claim for good."""
        files = {}
        for companion in companions:
            with suppress(FileNotFoundError), self._place_of(companion) as place:
                if snapshots.peek(*place).kind is FileKind.FILE:
                    files[companion] = snapshots.take(*place, snapshots.single_link)
                else:
                    self._put_back(*place, companion.name, quietly=True)
        return files

    def _delete(self, fd: int, name: str, kind: FileKind, verified: Sequence[str] = ()) -> None:
        try:
            if kind is not FileKind.DIRECTORY and not self.directory.network:
                os.unlink(name, dir_fd=fd)
                return
            # Out of the slot in one step first: a half-deleted directory would fail to verify and be put back, and an
            # NFS file that is still open somewhere would leave a .nfs entry that blocks the slot.
            gone = GONE.name_for(tokens.new())
            os.rename(name, gone, src_dir_fd=fd, dst_dir_fd=self.directory.fd)
        except FileNotFoundError:
            return
        with suppress(OSError):  # the next sweep tries again
            delete_gone(self.directory, gone, verified)

    def _return_companions(self, companions: Sequence[SlotEntry]) -> None:
        for companion in companions:
            with suppress(FileNotFoundError), self._place_of(companion) as place:
                self._put_back(*place, companion.name, quietly=True)

    def _put_back(self, fd: int, held_as: str, name: str, quietly: bool = False) -> None:
        directory = self.directory
        info = os.lstat(held_as, dir_fd=fd)
        lost = None
        if not _restore(fd, held_as, info, directory, name):
            lost = LOST.name_for(tokens.new())
            os.rename(held_as, lost, src_dir_fd=fd, dst_dir_fd=directory.fd)
        if lost or not quietly:
            self._context.log_put_back(name, lost)

    def finish(self, makers: Sequence[int] = ()) -> None:
        """Settle whatever is here. `makers` are the users who could have filled the slot, if it is not ours."""
        entries, junk = self._entries()
        genuine = []
        for entry in entries:
            with suppress(FileNotFoundError):
                if all(self._could_have_moved(uid, entry) for uid in makers):
                    genuine.append(entry)
                else:
                    junk.append(entry.label)
        companions = [entry for entry in genuine if entry.reason == _COMPANION]
        for entry in genuine:
            if entry.reason != _COMPANION:
                with suppress(FileNotFoundError):
                    self.settle(entry, [companion for companion in companions if companion.digest == entry.digest])
        self._return_companions(companions)
        set_aside(self._context, self.fd, junk, "in a claim")

    def _entries(self) -> tuple[list[SlotEntry], list[str]]:
        entries = []
        junk = []
        for label in os.listdir(self.fd):
            found = re.fullmatch(_ENTRY, label)
            if not found or found[3] in (".", ".."):
                junk.append(label)
            elif found[3]:
                entries.append(SlotEntry(found[1], found[2], found[3]))
            else:
                try:
                    with self._place_of(SlotEntry(found[1], found[2], "", boxed=True)) as (box, _):
                        entries += [SlotEntry(found[1], found[2], name, boxed=True) for name in os.listdir(box)]
                except FileNotFoundError:
                    continue
                except NotADirectoryError:
                    junk.append(label)
        return entries, junk

    def _could_have_moved(self, uid: int, entry: SlotEntry) -> bool:
        """In a sticky directory a user's reaper can only have moved that user's lock, not one that is still there."""
        if self.directory.could_remove(uid):
            return True
        with self._place_of(entry) as (fd, name):
            owner = os.lstat(name, dir_fd=fd).st_uid
        successor = self.directory.lstat(entry.name)
        return owner == uid and (successor is None or successor.st_uid == uid)


def _restore(fd: int, held_as: str, info: os.stat_result, directory: Directory, name: str) -> bool:
    """Move an entry back without replacing anything. NFS has no RENAME_NOREPLACE."""
    is_directory = stat.S_ISDIR(info.st_mode)
    if not is_directory and _link_back(fd, held_as, info, directory, name):
        with suppress(FileNotFoundError):
            os.unlink(held_as, dir_fd=fd)
        return True
    try:
        if is_directory:
            os.mkdir(name, _PLACEHOLDER_MODE, dir_fd=directory.fd)
        else:
            os.close(os.open(name, os.O_CREAT | os.O_EXCL, _PLACEHOLDER_MODE, dir_fd=directory.fd))
    except FileExistsError:
        if not _is_placeholder(directory.lstat(name), is_directory):
            return False
    try:
        os.rename(held_as, name, src_dir_fd=fd, dst_dir_fd=directory.fd)
    except FileNotFoundError:  # another reaper settled it
        if _is_placeholder(directory.lstat(name), is_directory):
            (os.rmdir if is_directory else os.unlink)(name, dir_fd=directory.fd)
        raise
    return True


def _link_back(fd: int, held_as: str, info: os.stat_result, directory: Directory, name: str) -> bool:
    try:
        os.link(held_as, name, src_dir_fd=fd, dst_dir_fd=directory.fd, follow_symlinks=False)
    except (PermissionError, FileExistsError):
        # Linking to another user's file may be forbidden. And a reaper that then crashed may have done it already.
        there = directory.lstat(name)
        return there is not None and there.st_ino == info.st_ino
    return True


def _is_placeholder(info: os.stat_result | None, is_directory: bool) -> bool:
    return (
        info is not None and info.st_mode & 0o1777 == _PLACEHOLDER_MODE and stat.S_ISDIR(info.st_mode) == is_directory
    )


def delete_gone(directory: Directory, name: str, verified: Sequence[str] = ()) -> None:
    """Delete a lock that is journalled already. Anyone can forge the name, so a later reaper deletes only metadata."""
    try:
        os.unlink(name, dir_fd=directory.fd)
    except IsADirectoryError:
        with opened(directory.fd, name) as fd:
            inner = os.listdir(fd)
            if all(entry.lower() in METADATA_NAMES or entry in verified or entry.startswith(".nfs") for entry in inner):
                for entry in inner:
                    with suppress(FileNotFoundError):
                        os.unlink(entry, dir_fd=fd)
        os.rmdir(name, dir_fd=directory.fd)


def set_aside(context: RemovalLog, fd: int, names: Sequence[str], where: str) -> None:
    """Move what no reaper made out of the way, into a directory that only we can enter."""
    if not names:
        return
    with aside(context, f"{names[0]!r} {where}") as aside_fd:
        for name in names:
            with suppress(FileNotFoundError):
                os.rename(name, name, src_dir_fd=fd, dst_dir_fd=aside_fd)


@contextmanager
def aside(context: RemovalLog, what: str) -> Iterator[int]:
    directory = context.directory
    name = ASIDE.name_for(tokens.new())
    try:
        with made(directory, directory.fd, name) as fd:
            yield fd
    finally:
        try:
            os.rmdir(name, dir_fd=directory.fd)
        except OSError as error:
            if error.errno == errno.ENOTEMPTY:
                context.log_set_aside(what, name)


@contextmanager
def opened(dir_fd: int, name: str) -> Iterator[int]:
    fd = os.open(name, OPEN_DIRECTORY, dir_fd=dir_fd)
    try:
        yield fd
    finally:
        os.close(fd)


@contextmanager
def made(directory: Directory, dir_fd: int, name: str) -> Iterator[int]:
    """A new private directory. Whoever can write to its parent could swap it before we open it, so check."""
    os.mkdir(name, 0o700, dir_fd=dir_fd)
    with opened(dir_fd, name) as fd:
        with opened(fd, ".") as listed:  # CIFS cannot rename a directory while a listed subdirectory is open
            is_empty = not os.listdir(listed)
        if not is_empty or not (directory.network or os.fstat(fd).st_uid == os.geteuid()):
            raise FileNotFoundError(errno.ENOENT, "our own directory was swapped")
        yield fd


def share(fd: int, directory: Directory) -> None:
    """Give a directory of ours the directory's owners and mode, so that whoever can reap here can recover it."""
    mode = directory.info.st_mode & 0o777 | 0o700
    # In a sticky directory others could not remove it anyway, only plant things in it.
    with suppress(PermissionError):
        os.fchmod(fd, mode & 0o755 if directory.sticky else mode)
    with suppress(OSError):  # not our group, a squashed root, or an id that this namespace lacks
        os.fchown(fd, directory.info.st_uid if os.geteuid() == 0 else -1, directory.info.st_gid)
