"""One open directory in a watch. All access goes through its descriptor, so swapping a path cannot redirect it."""

from __future__ import annotations

import errno
import os
import stat
import time
from collections.abc import Mapping

from reaper.compat import cached_property
from reaper.linux import mounts, symlinks
from reaper.linux.mounts import Mount
from reaper.model import OWN_PREFIX

OPEN_DIRECTORY = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW


def refresh(path: str) -> None:
    """Make an NFS client ask the server again: for 30 s, a name may lead to the file that used to have it."""
    os.close(os.open(path, os.O_RDONLY | os.O_DIRECTORY))


def _parents(path: str) -> list[str]:
    slashes = [at for at, char in enumerate(path) if char == "/"]
    return [path[:at] or "/" for at in reversed(slashes)]


class Directory:
    def __init__(
        self, fd: int, path: str, real: str, table: Mapping[int, Mount], parent: Directory | None = None
    ) -> None:
        self.fd = fd
        self.parent = parent
        self.depth: int = parent.depth + 1 if parent else 1
        self.opened_at = time.monotonic()
        self._listing: dict[str, bool] | None = None
        self.may_have_own_files = True  # until a listing shows none
        self.path = path  # as the admin wrote it
        self.real = real
        self.prefix = path.rstrip("/") + "/"
        self._table = table
        self.info = os.fstat(fd)
        self.sticky = bool(self.info.st_mode & stat.S_ISVTX)
        self._mount_id = mounts.mount_id(fd)
        # A chroot's own mount is missing from the table.
        self.mount = table.get(self._mount_id) or Mount(0, "/", "unknown")
        self.network = self.mount.network
        inside = real.rstrip("/") + "/"
        self._mounts_below = {mount.point[len(inside) :] for mount in table.values() if mount.point.startswith(inside)}
        self.mounted = {below.partition("/")[0] for below in self._mounts_below}  # names at or above a mount point

    @classmethod
    def open(cls, path: str) -> Directory:
        """Open the root of a watch, whose path alone may hold symlinks."""
        began = time.monotonic()
        fd = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
        try:
            directory = cls(fd, path, os.readlink(f"/proc/self/fd/{fd}"), mounts.table())
            if directory.real != path and os.geteuid() == 0:
                directory._check_symlinks()
            directory.opened_at = began  # so that a stall in here shows
            directory.refresh()
        except BaseException:
            os.close(fd)
            raise
        return directory

    def _check_symlinks(self) -> None:
        real, owners = symlinks.resolve(self.path)
        if real.casefold() != self.real.casefold():  # some file systems ignore case
            raise FileNotFoundError(errno.ENOENT, "it changed while it was opened")
        if others := symlinks.steering(owners, self.info):
            why = f"a symlink of uid {min(others)} leads to {real}, which is not that user's"
            raise OSError(errno.ELOOP, f"{why}; name the real path, or give the link to root with `chown -h`")

    @property
    def origin(self) -> mounts.Origin:
        return self.mount.origin_of(self.real)

    def child(self, name: str) -> Directory | None:
        """None for a mount point. The table is asked first, since merely opening a hung mount blocks."""
        if name in self._mounts_below:
            return None
        fd = os.open(name, OPEN_DIRECTORY, dir_fd=self.fd)
        try:
            child = Directory(fd, self.prefix + name, os.path.join(self.real, name), self._table, self)
            if child._mount_id == self._mount_id:
                return child
        except BaseException:
            os.close(fd)
            raise
        os.close(fd)
        return None

    @cached_property
    def ancestors(self) -> dict[str, bool]:
        """The real path of each directory above it, nearest first, and whether that is on a network mount.

        They are those of its real path, of its path as it was written, and of the source of a bind mount.
        """
        found = _parents(self.real)
        if self.path != self.real:
            for written in _parents(self.path):
                real = os.path.realpath(written)
                found += [real, *_parents(real)]
        table = self._table.values()
        aliases = [path for path in mounts.paths_to(self.origin, table) if path != self.real]
        hangs = mounts.may_hang(mount for mount in table if mount.device != self.mount.device) if aliases else ()
        for alias in aliases:
            if not any(mounts.is_within(alias, point) for point in hangs):
                found += [path for path in _parents(alias) if os.access(path, os.X_OK, effective_ids=True)]
        remote = [mount.point for mount in table if mount.type not in mounts.KERNEL_TYPES and mount.network]
        return {path: any(mounts.is_within(path, point) for point in remote) for path in found if path != self.real}

    def ancestor(self, real: str) -> Directory:
        """Only to look names up in, which needs no right to list it."""
        fd = os.open(real, os.O_PATH | os.O_DIRECTORY)
        try:
            return Directory(fd, real, real, self._table)
        except BaseException:
            os.close(fd)
            raise

    def close(self) -> None:
        os.close(self.fd)

    def __enter__(self) -> Directory:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def refresh(self) -> None:
        if self.network:
            refresh(f"/proc/self/fd/{self.fd}")

    @property
    def listing(self) -> dict[str, bool]:
        """Each name, and whether it is a regular file."""
        if self._listing is None:
            with os.scandir(self.fd) as entries:
                self._listing = {entry.name: entry.is_file(follow_symlinks=False) for entry in entries}
            self.may_have_own_files = f"/{OWN_PREFIX}" in "/".join(["", *self._listing])
        return self._listing

    def lists_as_file(self, name: str) -> bool:
        return self._listing is not None and self._listing.get(name, False)

    @cached_property
    def _names_by_inode(self) -> dict[int, list[str]]:
        names: dict[int, list[str]] = {}
        with os.scandir(self.fd) as entries:
            for entry in entries:
                names.setdefault(entry.inode(), []).append(entry.name)
        return names

    def names_of(self, inode: int) -> list[str]:
        """The listing may be out of date, so each is checked."""
        found = {name: self.lstat(name) for name in self._names_by_inode.get(inode, ())}
        return [name for name, info in found.items() if info and info.st_ino == inode]

    def count_links(self, inode: int) -> int:
        return len(self.names_of(inode))

    def lstat(self, name: str) -> os.stat_result | None:
        try:
            return os.lstat(name, dir_fd=self.fd)
        except OSError as error:
            if error.errno in (errno.ENOENT, errno.ESTALE):
                return None
            raise

    def could_remove(self, uid: int, lock_uid: int | None = None) -> bool:
        """Whether a user who could create a file here could also remove that user's lock, or with None, any lock."""
        return not self.sticky or uid in (0, self.info.st_uid, lock_uid)
