"""Just enough of fanotify(7) to learn which process made, changed or removed a file."""

from __future__ import annotations

import ctypes
import errno
import os
import struct
from collections.abc import Iterator
from contextlib import suppress

from reaper.compat import NamedTuple
from reaper.linux import machine, snapshots

MODIFY = 0x2
ATTRIB = 0x4
CLOSE_WRITE = 0x8
OPEN = 0x20
MOVED_FROM = 0x40
MOVED_TO = 0x80
CREATE = 0x100
DELETE = 0x200
OVERFLOW = 0x4000
_ON_CHILD = 0x08000000
_ON_DIRECTORY = 0x40000000
ARRIVES = CREATE | MOVED_TO
LEAVES = DELETE | MOVED_FROM
_NAME_EVENTS = CREATE | DELETE | MOVED_FROM | MOVED_TO | MODIFY | ATTRIB | CLOSE_WRITE | _ON_CHILD | _ON_DIRECTORY
_OPEN_EVENTS = OPEN | MODIFY | CLOSE_WRITE | _ON_CHILD
_CLOEXEC_NONBLOCK = 0x3
_UNLIMITED_MARKS = 0x20  # which needs CAP_SYS_ADMIN; without that, the kernel would leave out the PIDs in silence
_REPORT_DIRECTORY_AND_NAME = 0xC00
_MARK_ADD = 0x1
_MARK_REMOVE = 0x2
_DO_NOT_FOLLOW = 0x4
_AT_FDCWD = -100
_HEAD = struct.Struct("IBBHQii")  # length, version, reserved, head length, mask, descriptor, PID
_PLACE = struct.Struct("4xI4xI4x")  # half of the file system's id, and the length of the directory's handle

_libc = ctypes.CDLL(None, use_errno=True)

DirectoryId = tuple[int, bytes]


class Event(NamedTuple):
    """The kernel merges the waiting events of one process and one file, so `mask` may have several, in any order."""

    mask: int
    pid: int
    fd: int = -1  # of the file, from a group that reports opens; the reader must close it
    directory: DirectoryId = (0, b"")  # from a group that reports names
    name: str = ""


def _checked(result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def id_of(dir_fd: int) -> DirectoryId:
    handle = snapshots.handle_of(dir_fd)
    if handle is None:
        raise OSError(errno.EOPNOTSUPP, "it gives files no handles")
    return os.fstatvfs(dir_fd).f_fsid & 0xFFFFFFFF, bytes.fromhex(handle)


class Group:
    """Reports what happens to names, or on NFS, where the kernel refuses that, who opens a file.

    Only making one needs CAP_SYS_ADMIN.
    """

    def __init__(self, by_name: bool) -> None:
        self._by_name = by_name
        flags = _CLOEXEC_NONBLOCK | _UNLIMITED_MARKS | (_REPORT_DIRECTORY_AND_NAME if by_name else 0)
        self.fd = _checked(_libc.fanotify_init(flags, os.O_RDONLY | os.O_NONBLOCK | os.O_CLOEXEC))

    def close(self) -> None:
        os.close(self.fd)

    def mark(self, dir_fd: int) -> None:
        self._change_the_mark(_MARK_ADD, dir_fd)

    def unmark(self, dir_fd: int) -> None:
        self._change_the_mark(_MARK_REMOVE, dir_fd)

    def report_opens_of(self, path: str) -> None:
        """For as long as that file exists."""
        how = _MARK_ADD | _DO_NOT_FOLLOW
        _checked(_libc.fanotify_mark(self.fd, how, ctypes.c_uint64(OPEN), _AT_FDCWD, os.fsencode(path)))

    def _change_the_mark(self, how: int, dir_fd: int) -> None:
        events = _NAME_EVENTS if self._by_name else _OPEN_EVENTS
        _checked(_libc.fanotify_mark(self.fd, how, ctypes.c_uint64(events), dir_fd, None))

    @property
    def has_events(self) -> bool:
        return bool(machine.readable([self.fd], 0))

    def drain(self) -> Iterator[Event]:
        while True:
            try:
                # The kernel opens a file for each event of an open, and drops one in silence if that fails after the
                # first of a read. So take those one at a time.
                data = os.read(self.fd, 65536 if self._by_name else _HEAD.size)
            except BlockingIOError:
                return
            except OSError as error:
                if error.errno not in snapshots.VANISHED:  # nothing matters about a file that has gone
                    yield Event(OVERFLOW, 0)
                    return
            else:
                yield from _parse(data)


def _parse(data: bytes) -> Iterator[Event]:
    offset = 0
    while offset < len(data):
        length, _, _, head_length, mask, fd, pid = _HEAD.unpack_from(data, offset)
        if length == head_length:
            yield Event(mask, pid, fd)
        else:
            file_system, handle_length = _PLACE.unpack_from(data, offset + head_length)
            handle_at = offset + head_length + _PLACE.size
            name_at = handle_at + handle_length
            name = os.fsdecode(data[name_at : data.index(b"\0", name_at)])
            yield Event(mask, pid, fd, (file_system, data[handle_at:name_at]), name)
        offset += length


def is_used_by(pid: int) -> bool | None:
    """None if we may not see that process's descriptors."""
    try:
        descriptors = os.listdir(f"/proc/{pid}/fd")
    except OSError:
        return None
    for fd in sorted(descriptors, key=int)[:64]:  # the daemon opens its groups first
        with suppress(OSError):
            if os.readlink(f"/proc/{pid}/fd/{fd}") == "anon_inode:[fanotify]":
                return True
    return False
