"""flock, POSIX and OFD locks: who holds one, without getting in a job's way."""

import fcntl
import os
import struct
import time
from functools import cached_property

from reaper.linux import machine, processes
from reaper.linux.directory import Directory
from reaper.linux.snapshots import READ
from reaper.model import Kind, Snapshot

_WHOLE_FILE_WRITE = struct.pack("hhqqi4x", fcntl.F_WRLCK, os.SEEK_SET, 0, 0, 0)
_UNLOCKED = struct.pack("h", fcntl.F_UNLCK)

FileId = tuple[int, int]  # device and inode


def _parse(line: bytes) -> tuple[FileId, int] | None:
    fields = line.split()  # 1: FLOCK ADVISORY WRITE 4182 fe:00:131 0 EOF
    if len(fields) != 8 or fields[1] not in (b"FLOCK", b"POSIX", b"OFDLCK") or fields[5].count(b":") != 2:
        return None  # a waiter or a lease
    major, minor, inode = fields[5].split(b":")
    return (os.makedev(int(major, 16), int(minor, 16)), int(inode)), int(fields[4])


class Table:
    """/proc/locks, read at most once: the kernel takes milliseconds to produce it.

    It misses holders on other hosts and outside our PID namespace, so `is_held` has the last word before a removal.
    """

    def __init__(self) -> None:
        self.read_at = time.time()
        self._pids: dict[FileId, int] = {}
        try:
            self._pids.update(filter(None, map(_parse, machine.read("/proc/locks").splitlines())))
        except (FileNotFoundError, PermissionError):
            pass
        self._inodes = {inode for _, inode in self._pids}

    def locked_file(self, directory: Directory, snapshot: Snapshot) -> FileId | None:
        if snapshot.inode in self._inodes:
            # btrfs and overlayfs give stat another device than the one in the table.
            for device in (snapshot.device, directory.mount.device):
                if (device, snapshot.inode) in self._pids:
                    return device, snapshot.inode
        for _, entry in snapshot.entries:
            if found := self.locked_file(directory, entry):
                return found
        return None

    def holder(self, file: FileId) -> int | None:
        """The table may name a helper that has exited, as after `exec 9>f; flock 9`, so ask who has it open."""
        listed = self._pids[file]
        if listed > 0 and file in _files_locked_by(listed):
            return listed
        if file in self._holders:
            return self._holders[file]
        return listed if listed > 0 and processes.look(listed).presence is processes.Presence.RUNNING else None

    @cached_property
    def _holders(self) -> dict[FileId, int]:
        return {file: pid for pid in reversed(processes.all_pids()) for file in _files_locked_by(pid)}


def _files_locked_by(pid: int) -> set[FileId]:
    files: set[FileId] = set()
    try:
        descriptors = os.listdir(f"/proc/{pid}/fdinfo")
    except OSError:
        return files
    for fd in descriptors:
        try:
            lines = machine.read(f"/proc/{pid}/fdinfo/{fd}").split(b"\nlock:")[1:]
        except OSError:
            continue
        files.update(lock[0] for line in lines if (lock := _parse(line.partition(b"\n")[0])))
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
