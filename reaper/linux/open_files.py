"""Which processes of this host have a lock open."""

from __future__ import annotations

import errno
import fcntl
import os
import signal
from collections.abc import Iterable, Sequence
from contextlib import suppress

from reaper.compat import F_SETLEASE, F_SETSIG, NamedTuple, cached_property
from reaper.linux import machine, mounts, processes, snapshots
from reaper.linux.directory import Directory
from reaper.linux.snapshots import Pin
from reaper.model import FileKind, Snapshot

_PIN_FLAGS = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
_IN_MEMORY = ("tmpfs", "ramfs", "devtmpfs", "rootfs", "overlay")


class Opener(NamedTuple):
    pid: int  # 0 for one that is hidden from us
    flags: int
    fd: str = ""

    @property
    def writes(self) -> bool:
        return self.flags & os.O_ACCMODE != os.O_RDONLY

    @property
    def is_a_reaper(self) -> bool:
        """No job opens its lock with the flags of a pin."""
        return self.flags & (_PIN_FLAGS | os.O_ACCMODE) == _PIN_FLAGS

    @classmethod
    def of(cls, pid: int, fd: str, fdinfo: bytes) -> Opener:
        return cls(pid, int(fdinfo.partition(b"flags:")[2].split()[0], 8), fd)


def is_open_elsewhere(directory: Directory, fd: int, snapshot: Snapshot, for_writing: bool = False) -> bool | None:
    """Any other descriptor rules out a write lease, and a writer's a read lease. None where the kernel grants none."""
    if directory.network or not (for_writing or _grants_write_leases(directory)):
        return None
    for name, entry in snapshot.entries:
        entry_fd = snapshots.open_patiently(fd, name)
        try:
            answer = is_open_elsewhere(directory, entry_fd, entry, for_writing)
            if answer is not False:
                return answer
        finally:
            os.close(entry_fd)
    if snapshot.kind is not FileKind.FILE:
        return False
    try:
        fcntl.fcntl(fd, F_SETSIG, signal.SIGURG)  # an open during the lease signals us, by default fatally
        fcntl.fcntl(fd, F_SETLEASE, fcntl.F_RDLCK if for_writing else fcntl.F_WRLCK)
    except OSError as error:
        return True if error.errno == errno.EAGAIN else None
    with suppress(BlockingIOError):  # the kernel has ended it, since we were frozen
        fcntl.fcntl(fd, F_SETLEASE, fcntl.F_UNLCK)
    return False


def _grants_write_leases(directory: Directory) -> bool:
    """Before Linux 5.3, the kernel took such a file system's own reference to a file for another process's."""
    return machine.kernel_version() >= (5, 3) or directory.mount.type not in _IN_MEMORY


def descriptors_by_name() -> dict[str, list[tuple[int, str]]]:
    """Of all processes. By name first, since a stat of someone's file on a hung mount would never return."""
    found: dict[str, list[tuple[int, str]]] = {}
    for pid in processes.all_pids():
        with suppress(FileNotFoundError, ProcessLookupError, PermissionError):
            for fd in os.listdir(f"/proc/{pid}/fd"):
                with suppress(FileNotFoundError):
                    found.setdefault(os.readlink(f"/proc/{pid}/fd/{fd}").rpartition("/")[2], []).append((pid, fd))
    return found


def openers_among(descriptors: Iterable[tuple[int, str]], file: Snapshot) -> list[Opener]:
    found = []
    for pid, fd in descriptors:
        with suppress(FileNotFoundError, ProcessLookupError, PermissionError):
            info = os.stat(f"/proc/{pid}/fd/{fd}")
            if (info.st_dev, info.st_ino) == (file.device, file.inode):
                found.append(Opener.of(pid, fd, machine.read(f"/proc/{pid}/fdinfo/{fd}")))
    return found


class OpenFiles:
    """Reads every process's descriptors at most once, and only if a lease leaves doubt."""

    def __init__(self, directory: Directory) -> None:
        self._directory = directory

    @cached_property
    def _by_name(self) -> dict[str, list[tuple[int, str]]]:
        return descriptors_by_name()

    def openers(self, name: str, pin: Pin) -> list[Opener]:
        """Other than reapers."""
        directory = self._directory
        snapshot = pin.snapshot
        refused = is_open_elsewhere(directory, pin.fd, snapshot)
        if refused is False:
            return []
        found = [each for name, file in self._files_of(name, snapshot) for each in self._in_proc(name, file, pin)]
        if found:
            return [opener for opener in found if not opener.is_a_reaper]
        # The NFS server keeps files open long after its clients have closed them.
        if directory.network or mounts.is_exported_by_nfs(directory.real):
            return []
        # Ask again, since it may have been closed meanwhile. Without a write lease, a read lease still finds a writer.
        is_hidden = is_open_elsewhere(directory, pin.fd, snapshot, for_writing=refused is None)
        return [Opener(0, os.O_RDWR)] if is_hidden else []

    def _files_of(self, name: str, lock: Snapshot) -> Sequence[tuple[str, Snapshot]]:
        if lock.entries:
            return lock.entries
        other_names = self._directory.names_of(lock.inode) if lock.links > 1 else []
        return [(each, lock) for each in {name, *other_names}]

    def _in_proc(self, name: str, file: Snapshot, pin: Pin) -> list[Opener]:
        our_pin = os.getpid(), str(pin.fd)
        return openers_among((each for each in self._by_name.get(name, ()) if each != our_pin), file)
