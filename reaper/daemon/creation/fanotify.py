"""Just enough of fanotify(7) to learn which process made a file."""

from __future__ import annotations

import ctypes
import os
import struct
from collections.abc import Iterator
from typing import NamedTuple

CLOSE_WRITE = 0x8
OPEN = 0x20
MOVED_FROM = 0x40
MOVED_TO = 0x80
CREATE = 0x100
DELETE = 0x200
OVERFLOW = 0x4000
_ON_CHILD = 0x08000000
_ON_DIRECTORY = 0x40000000
_CLOEXEC_NONBLOCK = 0x3
_REPORT_DIRECTORY_AND_NAME = 0xC00
_MARK_ADD = 0x1
_HEAD = struct.Struct("IBBHQii")  # length, version, reserved, head length, mask, descriptor, PID
_HANDLE_AT = 12  # past the information header and the file system id

_libc = ctypes.CDLL(None, use_errno=True)


class Notice(NamedTuple):
    mask: int
    pid: int
    fd: int  # of the file, from a group that reports opens; the reader must close it
    directory: str  # its handle, from a group that reports names
    name: str


def _checked(result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def _check_privilege() -> None:
    """Anyone may have a group that reports names, but without CAP_SYS_ADMIN it leaves out the PIDs."""
    os.close(_checked(_libc.fanotify_init(_CLOEXEC_NONBLOCK, os.O_RDONLY)))


class Group:
    """Reports names that come and go, or on NFS, where the kernel refuses that, opens."""

    def __init__(self, by_name: bool) -> None:
        _check_privilege()
        self.by_name = by_name
        flags = _CLOEXEC_NONBLOCK | (_REPORT_DIRECTORY_AND_NAME if by_name else 0)
        self.fd = _checked(_libc.fanotify_init(flags, os.O_RDONLY | os.O_NONBLOCK | os.O_CLOEXEC))

    def mark(self, dir_fd: int) -> None:
        names = CREATE | DELETE | MOVED_FROM | MOVED_TO | _ON_DIRECTORY
        opens = OPEN | CLOSE_WRITE | _ON_CHILD
        _checked(
            _libc.fanotify_mark(self.fd, _MARK_ADD, ctypes.c_uint64(names if self.by_name else opens), dir_fd, None)
        )

    def drain(self) -> Iterator[Notice]:
        while True:
            try:
                # The kernel opens a file for each notice of an open, and drops one in silence if that fails after the
                # first of a read. So take those one at a time.
                data = os.read(self.fd, 65536 if self.by_name else _HEAD.size)
            except BlockingIOError:
                return
            except OSError:
                yield Notice(OVERFLOW, 0, -1, "", "")
                return
            yield from _parse(data)


def _parse(data: bytes) -> Iterator[Notice]:
    offset = 0
    while offset < len(data):
        length, _, _, head_length, mask, fd, pid = _HEAD.unpack_from(data, offset)
        handle = data[offset + head_length + _HANDLE_AT : offset + length]
        end = 8 + struct.unpack_from("I", handle)[0] if handle else 0
        yield Notice(mask, pid, fd, handle[8:end].hex(), os.fsdecode(handle[end:].partition(b"\0")[0]))
        offset += length
