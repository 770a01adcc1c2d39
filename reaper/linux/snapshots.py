"""Read a directory entry that someone hostile may control.

Nothing here follows a symlink, opens what is known to be a FIFO or a device, or reads without a bound.
"""

from __future__ import annotations

import errno
import os
import stat
import struct
import time
from collections.abc import Callable
from functools import cache
from itertools import islice
from typing import Any

from reaper.model import FileKind, Snapshot

MAX_BYTES = 64 * 1024
MAX_ENTRIES = 16
MAX_ENTRY_BYTES = 4096

READ = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY
# The entry went or was swapped since we listed it. Whatever is there now is judged afresh.
VANISHED = (errno.ENOENT, errno.ESTALE, errno.ELOOP, errno.ENOTDIR, errno.ENXIO)
_KINDS = {stat.S_IFREG: FileKind.FILE, stat.S_IFDIR: FileKind.DIRECTORY, stat.S_IFLNK: FileKind.SYMLINK}
_FILE = FileKind.FILE
_AT_EMPTY_PATH = 0x1000
_AT_SYMLINK_NOFOLLOW = 0x100
_STATX_BTIME = 0x800
_STATX_SIZE = 256
_STATX_BIRTH = struct.Struct("=I76xqI")  # stx_mask and stx_btime
_MAX_HANDLE = 128

LinkCounter = Callable[[int], int]  # how many names in the directory lead to this inode


class ReadRefused(PermissionError):
    """The file could be opened, but not read."""


class Pin:
    """An open lock. While it is open, no other file on a local disk can get its inode number."""

    __slots__ = ("fd", "snapshot")

    def __init__(self, fd: int, snapshot: Snapshot) -> None:
        self.fd = fd
        self.snapshot = snapshot

    def close(self) -> None:
        fd = self.fd
        self.fd = -1
        if fd >= 0:
            os.close(fd)

    def __enter__(self) -> Pin:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def describe(info: os.stat_result, unread: str = "") -> Snapshot:
    kind = _KINDS.get(stat.S_IFMT(info.st_mode), FileKind.SPECIAL)
    identity = info.st_dev, info.st_ino, info.st_uid, info.st_nlink
    return Snapshot(
        kind, *identity, info.st_size, info.st_mtime, info.st_ctime_ns, b"", (), unread, info.st_mode, info.st_gid
    )


def peek(dir_fd: int, name: str) -> Snapshot:
    return describe(os.lstat(name, dir_fd=dir_fd))


def pin(dir_fd: int, name: str, links_here: LinkCounter, is_file: bool = False, limit: int = MAX_BYTES) -> Pin:
    """Open and read one entry. `is_file` is the listing's word that it is a regular file."""
    flags = READ
    if not is_file:
        mode = os.lstat(name, dir_fd=dir_fd).st_mode
        if not (stat.S_ISREG(mode) or stat.S_ISDIR(mode)):
            flags = os.O_PATH | os.O_NOFOLLOW
    fd = open_patiently(dir_fd, name, flags)
    try:
        info = os.fstat(fd)
        if flags == READ and stat.S_ISREG(info.st_mode):
            return Pin(fd, _read_file(fd, info, links_here, limit))
        snapshot = describe(info)
        if snapshot.kind is FileKind.SPECIAL:
            return Pin(fd, snapshot._replace(unread="it is a FIFO, a socket or a device"))
        if snapshot.kind is FileKind.SYMLINK:
            return Pin(fd, snapshot._replace(content=os.readlink(b"", dir_fd=fd)))
        if flags != READ or limit < MAX_BYTES:
            raise FileNotFoundError(errno.ENOENT, "swapped while it was opened")
        return Pin(fd, _read_directory(fd, snapshot))
    except BaseException:
        os.close(fd)
        raise


def open_patiently(dir_fd: int, name: str, flags: int = READ) -> int:
    """Another reaper's test of who has the file open shuts us out for an instant."""
    for _ in range(50):
        try:
            return os.open(name, flags, dir_fd=dir_fd)
        except BlockingIOError:
            time.sleep(0.002)
    return os.open(name, flags, dir_fd=dir_fd)


def take(dir_fd: int, name: str, links_here: LinkCounter, is_file: bool = False, limit: int = MAX_BYTES) -> Snapshot:
    pinned = pin(dir_fd, name, links_here, is_file, limit)
    pinned.close()
    return pinned.snapshot


@cache
def _libc() -> Any:
    import ctypes

    return ctypes.CDLL(None)


def handle_of(fd: int) -> str | None:
    """Unlike its inode number, a file's handle is never used again."""
    import ctypes

    handle = (ctypes.c_uint32 * (2 + _MAX_HANDLE // 4))(_MAX_HANDLE)
    if _libc().name_to_handle_at(fd, b"", handle, ctypes.byref(ctypes.c_int()), _AT_EMPTY_PATH) != 0:
        return None
    return bytes(handle)[8 : 8 + handle[0]].hex()


def birth_of(fd: int, name: str = "") -> float | None:
    """When the file, or that name in it, was made, where its file system keeps that."""
    import ctypes

    answer = (ctypes.c_char * _STATX_SIZE)()
    statx = getattr(_libc(), "statx", None)
    if not statx or statx(fd, os.fsencode(name), _AT_EMPTY_PATH | _AT_SYMLINK_NOFOLLOW, _STATX_BTIME, answer) != 0:
        return None
    mask, seconds, nanoseconds = _STATX_BIRTH.unpack_from(answer)
    return seconds + nanoseconds / 1e9 if mask & _STATX_BTIME else None


def single_link(inode: int) -> int:
    return 1


def any_links(inode: int) -> int:
    return 2**32


def _read_file(fd: int, info: os.stat_result, links_here: LinkCounter, limit: int) -> Snapshot:
    # A hard link can bring any file of the file system here, and its content would end up in the journal.
    if info.st_nlink > 1 and links_here(info.st_ino) < info.st_nlink:
        info = os.fstat(fd)  # a writer's temporary name may have gone meanwhile
        if info.st_nlink > 1:
            return describe(info, "it has a hard link outside this directory")
    try:
        content = os.read(fd, limit + 1) if info.st_size <= limit else None
    except PermissionError as error:
        raise ReadRefused(error.errno, error.strerror) from None
    if content is None or len(content) > limit:
        return describe(info, f"it is larger than the limit of {limit // 1024} KiB")
    return Snapshot(
        _FILE, info.st_dev, info.st_ino, info.st_uid, info.st_nlink, info.st_size, info.st_mtime, info.st_ctime_ns,
        content, (), "", info.st_mode, info.st_gid,
    )  # fmt: skip


def _read_directory(fd: int, snapshot: Snapshot) -> Snapshot:
    with os.scandir(fd) as listing:
        found = sorted((entry.name, entry.is_file(follow_symlinks=False)) for entry in islice(listing, MAX_ENTRIES + 1))
    if len(found) > MAX_ENTRIES:
        return snapshot._replace(unread=f"it holds more than the limit of {MAX_ENTRIES} entries")
    entries = (
        (name, take(fd, name, single_link, True, MAX_ENTRY_BYTES) if is_file else peek(fd, name))
        for name, is_file in found
    )
    return snapshot._replace(entries=tuple(entries))
