"""flock, POSIX and OFD locks: who holds one, without getting in a job's way."""

import fcntl
import os
import struct
from functools import cached_property

from reaper.linux import machine, processes
from reaper.linux.directory import Directory
from reaper.linux.snapshots import READ
from reaper.model import Kind, Snapshot

_WHOLE_FILE_WRITE = struct.pack("hhqqi4x", fcntl.F_WRLCK, os.SEEK_SET, 0, 0, 0)
_UNLOCKED = struct.pack("h", fcntl.F_UNLCK)
_PIN_FLAGS = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK

FileId = tuple[int, int]  # device and inode


def _parse(line: bytes) -> tuple[FileId, int] | None:
    fields = line.split()  # 1: FLOCK ADVISORY WRITE 4182 fe:00:131 0 EOF
    if len(fields) != 8 or fields[1] not in (b"FLOCK", b"POSIX", b"OFDLCK") or fields[5].count(b":") != 2:
        return None  # a waiter or a lease
    major, minor, inode = fields[5].split(b":")
    return (os.makedev(int(major, 16), int(minor, 16)), int(inode)), int(fields[4])


class Table:
    """/proc/locks, read once: the kernel takes milliseconds to produce it.

    It misses holders on other hosts and outside our PID namespace, so `is_held` has the last word before a removal.
    """

    def __init__(self) -> None:
        self._pids: dict[FileId, int] = {}
        try:
            self._pids.update(filter(None, map(_parse, machine.read("/proc/locks").splitlines())))
        except (FileNotFoundError, PermissionError):
            pass
        self._inodes = {inode for _, inode in self._pids}

    def find(self, directory: Directory, snapshot: Snapshot) -> "Held | None":
        if snapshot.inode in self._inodes:
            # btrfs and overlayfs give stat another device than the one in the table.
            for file in ((snapshot.device, snapshot.inode), (directory.mount.device, snapshot.inode)):
                if file in self._pids:
                    return Held(self, file, self._pids[file])
        for _, entry in snapshot.entries:
            if found := self.find(directory, entry):
                return found
        return None

    @cached_property
    def holders(self) -> dict[FileId, int]:
        return {file: pid for pid in reversed(processes.all_pids()) for file in _files_locked_by(pid)}


class Held:
    def __init__(self, table: Table, file: FileId, listed_pid: int) -> None:
        self._table, self._file, self._listed = table, file, listed_pid

    @cached_property
    def holder(self) -> int | None:
        """The table may name a helper that has exited, as after `exec 9>f; flock 9`, so ask who has it open."""
        listed = self._listed
        if listed > 0 and self._file in _files_locked_by(listed):
            return listed
        if self._file in self._table.holders:
            return self._table.holders[self._file]
        return listed if listed > 0 and processes.look(listed).presence is processes.Presence.RUNNING else None

    @cached_property
    def holder_age(self) -> float | None:
        ticks = processes.start_ticks(self.holder) if self.holder else None
        return None if ticks is None else machine.uptime() - ticks / processes.TICKS_PER_SECOND

    @property
    def is_a_reapers_test(self) -> bool:
        """No job opens its lock with the flags of a pin."""
        return _files_locked_by(self._listed).get(self._file, 0) & (_PIN_FLAGS | os.O_ACCMODE) == _PIN_FLAGS


def _files_locked_by(pid: int) -> dict[FileId, int]:
    """And the flags with which each was opened."""
    files: dict[FileId, int] = {}
    try:
        descriptors = os.listdir(f"/proc/{pid}/fdinfo")
    except OSError:
        return files
    for fd in descriptors:
        try:
            head, *lines = machine.read(f"/proc/{pid}/fdinfo/{fd}").split(b"\nlock:")
        except OSError:
            continue
        for lock in filter(None, (_parse(line.partition(b"\n")[0]) for line in lines)):
            files[lock[0]] = int(head.partition(b"flags:")[2].split()[0], 8)
    return files


def is_held(directory: Directory, fd: int, snapshot: Snapshot) -> bool:
    """Find out by trying. That can make a `flock -n` job skip a run, so only ever ask of a lock that is about to go."""
    if snapshot.kind is Kind.FILE:
        return _is_held_remotely(fd) if directory.network else _is_taken(fd, fcntl.LOCK_EX)
    if snapshot.kind is not Kind.DIRECTORY:
        return False
    for name, entry in snapshot.entries:
        entry_fd = os.open(name, READ, dir_fd=fd)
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
        # NFS grants an exclusive lock only to a writer. A shared one still finds every exclusive holder.
        return _is_taken(fd, fcntl.LOCK_SH)
    try:
        return _is_taken(writable, fcntl.LOCK_EX)
    finally:
        os.close(writable)


def _is_taken(fd: int, mode: int) -> bool:
    # flock and POSIX locks do not see each other.
    if not fcntl.fcntl(fd, fcntl.F_OFD_GETLK, _WHOLE_FILE_WRITE).startswith(_UNLOCKED):
        return True
    try:
        fcntl.flock(fd, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    fcntl.flock(fd, fcntl.LOCK_UN)
    return False
