"""flock, POSIX and OFD locks: who holds one, without getting in a job's way."""

from __future__ import annotations

import fcntl
import os
import struct
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial

from reaper.background import Call
from reaper.compat import F_OFD_GETLK, NamedTuple, cached_property
from reaper.linux import machine, processes
from reaper.linux.directory import Directory
from reaper.linux.open_files import Opener
from reaper.linux.processes import Presence
from reaper.linux.snapshots import any_links, open_patiently, pin
from reaper.model import FileKind, Snapshot

_WHOLE_FILE_WRITE = struct.pack("hhqqi4x", fcntl.F_WRLCK, os.SEEK_SET, 0, 0, 0)
_WHOLE_FILE_READ = struct.pack("hhqqi4x", fcntl.F_RDLCK, os.SEEK_SET, 0, 0, 0)
_UNLOCKED = struct.pack("h", fcntl.F_UNLCK)

_TABLE = "/proc/locks"

FileId = tuple[int, int]  # device and inode


def _parse(line: bytes) -> tuple[FileId, int, bool] | None:
    """The file, the PID that took the lock, and whether it is exclusive."""
    fields = line.split()  # 1: FLOCK ADVISORY WRITE 4182 fe:00:131 0 EOF
    if len(fields) != 8 or fields[1] not in (b"FLOCK", b"POSIX", b"OFDLCK") or fields[5].count(b":") != 2:
        return None  # a waiter or a lease
    major, minor, inode = fields[5].split(b":")
    return (os.makedev(int(major, 16), int(minor, 16)), int(inode)), int(fields[4]), fields[3] == b"WRITE"


class _Listed(NamedTuple):
    """A kernel lock, as the descriptor that holds it shows it."""

    file: FileId
    opener: Opener
    exclusive: bool

    def is_on(self, device: int) -> bool:
        try:
            return os.stat(f"/proc/{self.opener.pid}/fd/{self.opener.fd}").st_dev == device
        except OSError:
            return True  # we cannot tell, and doubt keeps the lock


def _files_of(directory: Directory, snapshot: Snapshot) -> list[FileId]:
    """On btrfs and overlayfs the table has the mount's device, on which two files can have the same inode number."""
    inodes = [snapshot.inode, *(entry.inode for _, entry in snapshot.entries)]
    return [(device, inode) for inode in inodes for device in (snapshot.device, directory.mount.device)]


class HeldKernelLock:
    def __init__(self, exclusive: bool, listed_pid: int, find_opener: Callable[[], Opener | None]) -> None:
        self.exclusive = exclusive
        self._listed = listed_pid
        self._find_opener = find_opener
        self.may_be_another_files = False

    @classmethod
    def among(cls, locks: Sequence[_Listed]) -> HeldKernelLock | None:
        if not locks:
            return None
        strongest = max(locks, key=lambda each: each.exclusive)
        return cls(strongest.exclusive, strongest.opener.pid, lambda: strongest.opener)

    @cached_property
    def opener(self) -> Opener | None:
        """The descriptor that holds it, if we may see that."""
        return self._find_opener()

    @cached_property
    def holder(self) -> int | None:
        if self.opener:
            return self.opener.pid
        is_running = self._listed > 0 and processes.look(self._listed).presence is Presence.RUNNING
        return self._listed if is_running else None

    @cached_property
    def holder_age(self) -> float | None:
        return processes.age_of(self.holder) if self.holder else None

    @cached_property
    def is_stopped(self) -> bool:
        return self.holder is not None and processes.look(self.holder).is_stopped

    @cached_property
    def is_inherited(self) -> bool:
        """Whether only a child of the process that took it still has it.

        After `exec 9>f; flock 9` the taker has gone too, but there the holder is older, as the order of the PIDs shows.
        """
        if self._listed <= 0 or self.holder in (None, self._listed):
            return False
        pid_max = machine.pid_max()
        return ((self.holder or 0) - self._listed) % pid_max < pid_max / 2


_read_ahead: list[Call[bytes]] = []


def read_the_table_ahead() -> None:
    """For the next Table. The kernel's wait then passes while the rest of the reaper loads."""
    with suppress(OSError):
        _read_ahead.append(Call(partial(machine.read, _TABLE)))


def _read_the_table() -> bytes:
    try:
        return _read_ahead.pop().result()
    except IndexError:
        return machine.read(_TABLE)


class KernelLockTable:
    """/proc/locks, read once: the kernel takes milliseconds to produce it.

    It misses holders on other hosts and outside our PID namespace, so `is_held` has the last word before a removal.
    """

    def __init__(self) -> None:
        self._locks: dict[FileId, list[tuple[bool, int]]] = {}  # whether each is exclusive, and who took it
        with suppress(FileNotFoundError, PermissionError):
            for file, pid, exclusive in filter(None, map(_parse, _read_the_table().splitlines())):
                self._locks.setdefault(file, []).append((exclusive, pid))
        self.inodes = {inode for _, inode in self._locks}

    def paths(self) -> list[str]:
        """Of the locked files, as their holders opened them."""
        holders = (self._opener(file, pid) for file, locks in self._locks.items() for _, pid in locks)
        found = []
        for holder in filter(None, holders):
            with suppress(OSError):
                found.append(os.readlink(f"/proc/{holder.pid}/fd/{holder.fd}"))
        return found

    def find(self, directory: Directory, snapshot: Snapshot) -> HeldKernelLock | None:
        if snapshot.inode not in self.inodes and not snapshot.entries:
            return None
        for file in filter(self._locks.__contains__, _files_of(directory, snapshot)):
            exclusive, pid = max(self._locks[file])
            held = HeldKernelLock(exclusive, pid, partial(self._opener, file, pid))
            if file[0] == snapshot.device:
                return held
            # Only the holders' descriptors tell which file with that inode number they have.
            seen = [each for each in self._locked_by_anyone if each.file == file]
            if confirmed := HeldKernelLock.among([each for each in seen if each.is_on(snapshot.device)]):
                return confirmed
            if len(seen) < len(self._locks[file]):
                held.may_be_another_files = True
                return held
        return None

    def _opener(self, file: FileId, listed_pid: int) -> Opener | None:
        """The table may name a helper that has exited, as after `exec 9>f; flock 9`, so ask who has it open."""
        for each in _locked_by(listed_pid):
            if each.file == file:
                return each.opener
        return next((each.opener for each in self._locked_by_anyone if each.file == file), None)

    @cached_property
    def _locked_by_anyone(self) -> list[_Listed]:
        return [each for pid in processes.all_pids() for each in _locked_by(pid)]


def held_by(pids: Iterable[int], directory: Directory, snapshot: Snapshot) -> HeldKernelLock | None:
    """Far quicker than the table, where it is clear whom to ask."""
    files = _files_of(directory, snapshot)
    alike = [each for pid in pids for each in _locked_by(pid) if each.file in files and not each.opener.is_a_reaper]
    return HeldKernelLock.among(
        [each for each in alike if each.file[0] == snapshot.device or each.is_on(snapshot.device)]
    )


def _locked_by(pid: int) -> list[_Listed]:
    found: list[_Listed] = []
    try:
        descriptors = os.listdir(f"/proc/{pid}/fdinfo")
    except OSError:
        return found
    for fd in descriptors:
        try:
            head, *lines = machine.read(f"/proc/{pid}/fdinfo/{fd}").split(b"\nlock:")
        except OSError:
            continue
        for file, _, exclusive in filter(None, (_parse(line.partition(b"\n")[0]) for line in lines)):
            found.append(_Listed(file, Opener.of(pid, fd, head), exclusive))
    return found


def posix_holder(directory: Directory, name: str) -> int | None:
    """Of a file that we only ask about: a PID, 0 for one that is hidden from us, or None if it is free."""
    with pin(directory.fd, name, any_links, limit=0) as file:
        if file.snapshot.kind is not FileKind.FILE:
            raise FileNotFoundError
        kind, _, _, _, pid = struct.unpack("hhqqi4x", fcntl.fcntl(file.fd, F_OFD_GETLK, _WHOLE_FILE_WRITE))
    return None if kind == fcntl.F_UNLCK else max(int(pid), 0)


def is_held_exclusively(fd: int) -> bool:
    return _is_taken(fd, fcntl.LOCK_SH, _WHOLE_FILE_READ)


def is_held(directory: Directory, fd: int, snapshot: Snapshot) -> bool:
    """Find out by trying. That can make a `flock -n` job skip a run, so only ever ask of a lock that is about to go."""
    if snapshot.kind is FileKind.FILE:
        return _is_held_remotely(fd) if directory.network else _is_taken(fd, fcntl.LOCK_EX)
    if snapshot.kind is not FileKind.DIRECTORY:
        return False
    for name, entry in snapshot.entries:
        entry_fd = open_patiently(fd, name)
        try:
            if is_held(directory, entry_fd, entry):
                return True
        finally:
            os.close(entry_fd)
    return _is_taken(fd, fcntl.LOCK_EX)


def _is_held_remotely(fd: int) -> bool:
    try:
        writable = os.open(f"/proc/self/fd/{fd}", os.O_RDWR | os.O_NONBLOCK)
    except PermissionError:
        return _is_held_remotely_as_a_reader(fd)
    try:
        return _is_taken(writable, fcntl.LOCK_EX)
    finally:
        os.close(writable)


def _is_held_remotely_as_a_reader(fd: int) -> bool:
    try:
        return _is_taken(fd, fcntl.LOCK_EX)  # on NFS 3, nothing else finds a shared holder
    except OSError:
        # NFS 4 grants that only to a writer. There the query finds a shared holder, unless the file is delegated.
        return _is_taken(fd, fcntl.LOCK_SH)


def _is_taken(fd: int, mode: int, query: bytes = _WHOLE_FILE_WRITE) -> bool:
    # flock and POSIX locks do not see each other.
    if not fcntl.fcntl(fd, F_OFD_GETLK, query).startswith(_UNLOCKED):
        return True
    try:
        fcntl.flock(fd, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    fcntl.flock(fd, fcntl.LOCK_UN)
    return False
