"""What any command on this host has learned of a lock's job. state/job_notes_writer.py writes it.

Each lock directory has a shelf below /run, or for a user below /dev/shm. A sighting is a symlink there, with the
lock's name, whose target is a line of text: one call reads it, and it takes no page of memory. A sweep that only
glances at live locks writes one for each owner instead.
"""

from __future__ import annotations

import errno
import os
from contextlib import ExitStack, suppress
from typing import NamedTuple

from reaper.compat import StrEnum, cached_property
from reaper.linux import machine
from reaper.linux.directory import Directory
from reaper.model import OWN_PREFIX, Contents, Job, Snapshot

_VERSION = 1
OWNER = OWN_PREFIX + "pid."  # no lock has such a name
UNKNOWN_START = 0
MOST_KIN = 100  # a symlink holds 4,095 bytes
OPEN_SHELF = os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW
_NOT_OURS_TO_READ = (errno.ENOENT, errno.EACCES, errno.ELOOP, errno.ENOTDIR, errno.EINVAL)


class Stage(StrEnum):
    SEEN = "seen"  # the owner was seen alive, and `kin` are probably of its job
    OUTLIVED = "outlived"  # the daemon followed the job, and `kin` were all that was left of it
    SUSPECTED = "suspected"  # nobody saw the owner, and all that was left of its job was among `kin`
    OVER = "over"


class Sighting(NamedTuple):
    stage: Stage
    job: Job | None
    kin: tuple[tuple[int, int], ...] = ()  # PIDs and start ticks
    is_sure: bool = True  # or the lock has been written since, perhaps by a later process with the same PID
    audit_sessions: tuple[int, ...] = ()  # those of the suspected, which stand in the text in place of the job

    def spelled(self) -> str:
        kin = (number for each in self.kin for number in each)
        return f"{self.stage};{' '.join(map(str, self.job or self.audit_sessions))};{' '.join(map(str, kin))};"


def subject(inode: int, changed: float, pid: int) -> str:
    """A sighting's text begins with this, goes on with `spelled`, and ends with the number of forks since boot."""
    return f"{inode};{pid};{changed:.6f};"


def owners_subject(since: float, until: float, pid: int) -> str:
    """For every lock that names this PID, and last changed between those times."""
    return f"{int(since)};{pid};{until:.6f};"


def home_of(uid: int) -> str:
    return f"/dev/shm/reaper-{uid}" if uid else "/run/reaper"


def shelf_name(directory: Directory) -> str:
    """PIDs mean something only in one boot and one namespace."""
    place = f"{directory.info.st_dev}-{directory.info.st_ino}"
    return f"v{_VERSION}-{(machine.boot_id() or '')[:8]}-{machine.pid_namespace()}-{place}"


def open_home(uid: int) -> int:
    """Anyone can take that name in /dev/shm."""
    home = os.open(home_of(uid), OPEN_SHELF)
    info = os.fstat(home)
    if info.st_uid != uid or info.st_mode & 0o022:
        os.close(home)
        raise PermissionError(errno.EACCES, "others can write to it", home_of(uid))
    return home


class Sightings:
    """For one batch of locks."""

    def __init__(self, directory: Directory) -> None:
        self._directory = directory
        self._trusted = {0, os.geteuid()}
        self._without_a_shelf: set[int] = set()

    @cached_property
    def _forks(self) -> int:
        return machine.forks()

    def of(self, name: str, lock: Snapshot, contents: Contents) -> list[Sighting]:
        found = []
        for uid in sorted({*self._trusted, lock.uid} - self._without_a_shelf):
            for entry, text in self._read(uid, (name, f"{OWNER}{contents.pid}")).items():
                with suppress(ValueError):
                    if sighting := self._parse(text, lock, contents, is_an_owners=entry != name):
                        # What the lock's own user says can only keep it longer.
                        found.append(sighting if uid in self._trusted else sighting._replace(is_sure=False))
        return found

    def _read(self, uid: int, names: tuple[str, ...]) -> dict[str, str]:
        with ExitStack() as stack:
            try:
                stack.callback(os.close, home := open_home(uid))
                stack.callback(os.close, shelf := os.open(shelf_name(self._directory), OPEN_SHELF, dir_fd=home))
            except OSError as error:
                if error.errno not in _NOT_OURS_TO_READ:
                    raise
                self._without_a_shelf.add(uid)
                return {}
            return {name: text for name in names if (text := text_of(shelf, name))}

    def _parse(self, text: str, lock: Snapshot, contents: Contents, is_an_owners: bool) -> Sighting | None:
        first, pid, changed, stage, job_text, kin_text, forks = text.split(";")
        is_about_it = int(first) <= lock.changed if is_an_owners else int(first) == lock.inode
        if not is_about_it or int(pid) != contents.pid:
            return None
        job = _numbers(job_text)
        kin = _numbers(kin_text)
        sighting = Sighting(Stage(stage), None, tuple(zip(kin[::2], kin[1::2])))
        if sighting.stage is Stage.SUSPECTED:
            sighting = sighting._replace(audit_sessions=tuple(job))
        elif len(job) == len(Job._fields) and 0 < job[0] < 2**31:
            sighting = sighting._replace(job=Job(*job))
        elif job:
            return None
        if not all(0 < pid < 2**31 for pid, _ in sighting.kin):
            return None
        if sighting.job and contents.start_ticks not in (None, sighting.job.start_ticks):
            return None
        is_unchanged = lock.changed <= float(changed) if is_an_owners else changed == f"{lock.changed:.6f}"
        if is_unchanged:
            return sighting
        if sighting.stage is Stage.OVER:
            return None
        is_named_exactly = sighting.job is not None and contents.start_ticks is not None
        return sighting._replace(is_sure=is_named_exactly or self._forks - int(forks) < machine.pid_max() // 4)


def text_of(shelf: int, name: str) -> str:
    try:
        return os.readlink(name, dir_fd=shelf)
    except OSError as error:
        if error.errno not in _NOT_OURS_TO_READ:
            raise
        return ""


def _numbers(text: str) -> list[int]:
    return list(map(int, text.split()))
