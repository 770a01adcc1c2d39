"""Read a crontab or a script as untrusted text, and with no more rights than its job has."""

from __future__ import annotations

import os
import pwd
import stat
from functools import cache
from typing import NamedTuple

from reaper.background import Call
from reaper.linux import mounts

MAX_BYTES = 1024 * 1024
MISSING = "does not exist"
_PATIENCE = 10.0


class Unreadable(Exception):
    """The message says why."""


class User(NamedTuple):
    name: str
    uid: int | None = None  # None if this host does not know the name
    groups: frozenset[int] = frozenset()
    home: str | None = None

    def may(self, right: int, path: str) -> bool:
        """By the modes alone. `right` is os.R_OK or os.W_OK."""
        if self.uid in (0, None):  # None for a table from another host, which no user here can run
            return True
        path = os.path.realpath(path)
        while True:
            try:
                info = os.stat(path)
            except OSError:
                return False
            shift = 6 if info.st_uid == self.uid else 3 if info.st_gid in self.groups else 0
            if not info.st_mode >> shift & right:
                return False
            if path == "/":
                return True
            path, right = os.path.dirname(path), os.X_OK


@cache
def user(name: str) -> User:
    try:
        known = pwd.getpwnam(name)
    except (KeyError, ValueError):
        return User(name)
    return User(name, known.pw_uid, frozenset(os.getgrouplist(name, known.pw_gid)), known.pw_dir)


@cache
def read(path: str, as_user: User | None = None) -> str:
    """Of a compiled program, only its first bytes."""
    if not any(mounts.is_within(path, point) for point in _may_hang()):
        return _read(path, as_user)
    call = Call(lambda: _read(path, as_user))
    if not call.has_ended(within=_PATIENCE):
        raise Unreadable("does not answer; is its mount hung?")
    return call.result()


def is_compiled(text: str) -> bool:
    return text.startswith("\x7fELF")


@cache
def _may_hang() -> set[str]:
    return mounts.may_hang(mounts.table().values())


def _read(path: str, as_user: User | None) -> str:
    try:
        handle = os.open(path, os.O_PATH)  # which opens no FIFO and no device
    except (OSError, ValueError) as error:
        raise Unreadable(_why(error)) from None
    try:
        info, pinned = os.fstat(handle), f"/proc/self/fd/{handle}"
        if not stat.S_ISREG(info.st_mode):
            raise Unreadable("is not a plain file")
        if as_user and not as_user.may(os.R_OK, pinned):
            raise Unreadable(f"may not be read by {as_user.name}")
        with open(pinned, "rb") as file:
            data = file.read(min(info.st_size, 4))  # the files in /proc have no size, and some never end
            if data != b"\x7fELF":
                if info.st_size > MAX_BYTES:
                    raise Unreadable("is larger than the limit of 1 MiB")
                data += file.read(info.st_size - len(data))
    except OSError as error:
        raise Unreadable(_why(error)) from None
    finally:
        os.close(handle)
    return os.fsdecode(data)


def _why(error: Exception) -> str:
    if isinstance(error, (FileNotFoundError, NotADirectoryError, ValueError)):
        return MISSING
    return f"cannot be read: {getattr(error, 'strerror', error)}"
