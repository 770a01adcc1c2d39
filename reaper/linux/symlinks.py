"""Follow a path's symlinks one by one, to learn whose they are."""

from __future__ import annotations

import errno
import os
import stat
from collections.abc import Container

_MAX_LINKS = 40  # as in the kernel


def resolve(path: str, avoid: Container[str] = ()) -> tuple[str, set[int]]:
    """The real path, and the owners of its links. Past a part that fails, or one to avoid, it goes by name."""
    parts = path.split("/")[::-1]
    real = "/"
    owners = set()
    links = 0
    fd = os.open("/", os.O_PATH)
    try:
        while parts and links <= _MAX_LINKS:
            here = os.path.normpath(os.path.join(real, parts[-1]))
            if here in avoid:
                break
            try:
                inner = os.open(parts[-1] or ".", os.O_PATH | os.O_NOFOLLOW, dir_fd=fd)
            except OSError as error:
                if error.errno in (errno.EMFILE, errno.ENFILE, errno.ENOMEM):
                    raise
                break
            parts.pop()
            try:
                info = os.fstat(inner)
                if not stat.S_ISLNK(info.st_mode):
                    fd, inner = inner, fd  # so that the outer one is closed
                    real = here
                    continue
                target = os.readlink("", dir_fd=inner)
                links = links + 1
                owners.add(info.st_uid)
                parts += target.split("/")[::-1]
                if target.startswith("/"):
                    parts.append("/")
            finally:
                os.close(inner)
    finally:
        os.close(fd)
    return os.path.normpath(os.path.join(real, *parts[::-1])), owners


def steering(owners: set[int], target: os.stat_result) -> set[int]:
    """Those whose links would lead root to a directory where they could not remove any file themselves."""
    open_to_all = target.st_mode & (stat.S_ISVTX | stat.S_IWOTH | stat.S_IXOTH) == stat.S_IWOTH | stat.S_IXOTH
    return set() if open_to_all or os.geteuid() != 0 else owners - {0, target.st_uid}
