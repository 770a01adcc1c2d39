"""Which processes of this host have a lock open."""

from __future__ import annotations

import errno
import fcntl
import os
import signal
from contextlib import suppress
from typing import NamedTuple

from reaper.compat import F_SETLEASE, F_SETSIG, cached_property
from reaper.linux import machine, mounts, processes, snapshots
from reaper.linux.directory import Directory
from reaper.linux.snapshots import Pin
from reaper.model import Kind, Snapshot

_PIN_FLAGS = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK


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
    if directory.network:
        return None
    for name, entry in snapshot.entries:
        entry_fd = snapshots.open_patiently(fd, name)
        try:
            if (answer := is_open_elsewhere(directory, entry_fd, entry, for_writing)) is not False:
                return answer
        finally:
            os.close(entry_fd)
    if snapshot.kind is not Kind.FILE:
        return False
    try:
        fcntl.fcntl(fd, F_SETSIG, signal.SIGURG)  # an open during the lease signals us, by default fatally
        fcntl.fcntl(fd, F_SETLEASE, fcntl.F_RDLCK if for_writing else fcntl.F_WRLCK)
    except OSError as error:
        return True if error.errno == errno.EAGAIN else None
    with suppress(BlockingIOError):  # the kernel has ended it, since we were frozen
        fcntl.fcntl(fd, F_SETLEASE, fcntl.F_UNLCK)
    return False


class OpenFiles:
    """Reads every process's descriptors at most once, and only if a lease leaves doubt."""

    def __init__(self, directory: Directory) -> None:
        self._directory = directory

    @cached_property
    def _by_name(self) -> dict[str, list[tuple[int, str]]]:
        # By name first, since a stat of someone's file on a hung mount would never return.
        found: dict[str, list[tuple[int, str]]] = {}
        for pid in processes.all_pids():
            with suppress(FileNotFoundError, ProcessLookupError, PermissionError):
                for fd in os.listdir(f"/proc/{pid}/fd"):
                    with suppress(FileNotFoundError):
                        found.setdefault(os.readlink(f"/proc/{pid}/fd/{fd}").rpartition("/")[2], []).append((pid, fd))
        return found

    def openers(self, name: str, pin: Pin) -> list[Opener]:
        """Other than reapers."""
        directory, snapshot = self._directory, pin.snapshot
        refused = is_open_elsewhere(directory, pin.fd, snapshot)
        if refused is False:
            return []
        found = []
        names = {name, *directory.names_of(snapshot.inode)} if snapshot.links > 1 else {name}
        for each, wanted in snapshot.entries or [(each, snapshot) for each in names]:
            for pid, fd in self._by_name.get(each, ()):
                with suppress(FileNotFoundError, ProcessLookupError, PermissionError):
                    info = os.stat(f"/proc/{pid}/fd/{fd}")
                    if (info.st_dev, info.st_ino) == (wanted.device, wanted.inode) and (pid, fd) != (
                        os.getpid(),
                        str(pin.fd),
                    ):
                        found.append(Opener.of(pid, fd, machine.read(f"/proc/{pid}/fdinfo/{fd}")))
        # The NFS server keeps files open long after its clients have closed them.
        if refused and not found and not mounts.is_exported(directory.real):
            return [Opener(0, os.O_RDWR)] if is_open_elsewhere(directory, pin.fd, snapshot) else []
        return [opener for opener in found if not opener.is_a_reaper]
