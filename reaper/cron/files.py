"""Read a crontab or a script as untrusted text, and with no more rights than its job has."""

from __future__ import annotations

import os
import pwd
import stat
from functools import cache
from pathlib import PurePath

from reaper.background import Call
from reaper.compat import NamedTuple
from reaper.linux import mounts

MAX_BYTES = 1024 * 1024
MISSING = "does not exist"
_TIMEOUT = 10.0


class Unreadable(Exception):
    """A file cannot be read. The message says why, in words that follow the file's name."""


class User(NamedTuple):
    name: str
    uid: int | None = None  # None if this host does not know the name
    groups: frozenset[int] = frozenset()
    home: str | None = None

    def may(self, right: int, path: str) -> bool:
        """Return whether the file modes give this user `right`, such as os.R_OK, and the way to `path`."""
        if self.uid in (0, None):  # None for a table from another host, which no user here can run
            return True
        path = os.path.realpath(path)
        while True:
            try:
                info = os.stat(path)
            except OSError:
                return False
            if not self._rights_to(info) & right:
                return False
            if path == "/":
                return True
            path = os.path.dirname(path)
            right = os.X_OK

    def _rights_to(self, info: os.stat_result) -> int:
        if info.st_uid == self.uid:
            return (info.st_mode & stat.S_IRWXU) >> 6
        if info.st_gid in self.groups:
            return (info.st_mode & stat.S_IRWXG) >> 3
        return info.st_mode & stat.S_IRWXO


@cache
def user(name: str) -> User:
    try:
        account = pwd.getpwnam(name)
    except (KeyError, ValueError):
        return User(name)
    return User(name, account.pw_uid, frozenset(os.getgrouplist(name, account.pw_gid)), account.pw_dir)


def is_missing(path: str) -> bool:
    """Return True only if that is certain: not where we may not look, nor on a mount that may hang."""
    if _may_hang(path):
        return False
    try:
        os.stat(path)
    except (FileNotFoundError, NotADirectoryError):
        return True
    except (OSError, ValueError):
        pass
    return False


def stat_of(path: str) -> os.stat_result | None:
    """Return None if it is missing, or cannot be looked at without the risk of a hang."""
    try:
        return None if _may_hang(path) else os.stat(path)
    except (OSError, ValueError):
        return None


def is_denied(user: User, right: int, path: str) -> bool:
    """Return True only if that is certain, so not where an ACL may give more than the modes do."""
    if stat_of(path) is None or user.may(right, path):
        return False
    real = PurePath(os.path.realpath(path))
    try:
        return not any("acl" in name for each in (real, *real.parents) for name in os.listxattr(each))
    except OSError:
        return False


@cache
def read(path: str, as_user: User | None = None) -> str:
    """Return the file's text, or only the first bytes of a compiled program. Raises Unreadable."""
    if not _may_hang(path):
        return _read(path, as_user)
    call = Call(lambda: _read(path, as_user))
    if not call.has_ended(within=_TIMEOUT):
        raise Unreadable("does not answer; is its mount hung?")
    return call.result()


def is_compiled(text: str) -> bool:
    return text.startswith("\x7fELF")


@cache
def _may_hang(path: str) -> bool:
    return any(mounts.is_within(path, point) for point in _mounts_that_may_hang())


@cache
def _mounts_that_may_hang() -> set[str]:
    return mounts.may_hang(mounts.table().values())


def _read(path: str, as_user: User | None) -> str:
    try:
        handle = os.open(path, os.O_PATH)  # which opens no FIFO and no device
    except (OSError, ValueError) as error:
        raise Unreadable(_why(error)) from None
    try:
        info = os.fstat(handle)
        pinned = f"/proc/self/fd/{handle}"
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
