"""What any command on this host has learned of a lock's job. state/job_notes_writer.py writes it.

Each lock directory has a folder below /run, or for a user below /dev/shm. A note is a symlink there, with the
lock's name, whose target is a line of text: one call reads it, and it takes no page of memory. A sweep that only
counts its live locks writes one for each owner instead.
"""

from __future__ import annotations

import errno
import os
from contextlib import ExitStack, suppress
from functools import lru_cache

from reaper.compat import NamedTuple, StrEnum, cached_property
from reaper.linux import machine
from reaper.linux.directory import Directory
from reaper.model import OWN_PREFIX, Contents, OwnerProcess, Snapshot

_VERSION = 1
OWNER = OWN_PREFIX + "pid."  # no lock has such a name
UNKNOWN_START = 0
MOST_PROCESSES = 100  # a symlink holds 4,095 bytes
OPEN_FOLDER = os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW
_NOT_OURS_TO_READ = (errno.ENOENT, errno.EACCES, errno.ELOOP, errno.ENOTDIR, errno.EINVAL)


class JobStage(StrEnum):
    SEEN = "seen"  # the owner was seen alive, and `processes` are probably of its job
    OUTLIVED = "outlived"  # the daemon followed the job, and `processes` were all that was left of it
    SUSPECTED = "suspected"  # nobody saw the owner, and all that was left of its job was among `processes`
    OVER = "over"


class JobNote(NamedTuple):
    stage: JobStage
    job: OwnerProcess | None
    processes: tuple[tuple[int, int], ...] = ()  # PIDs and start ticks
    is_sure: bool = True  # or the lock has been written since, perhaps by a later process with the same PID
    audit_sessions: tuple[int, ...] = ()  # those of the suspected, which stand in the text in place of the job

    def spelled(self) -> str:
        processes = (number for each in self.processes for number in each)
        return f"{self.stage};{' '.join(map(str, self.job or self.audit_sessions))};{' '.join(map(str, processes))};"


def subject(inode: int, changed: float, pid: int) -> str:
    """A note's text begins with this, goes on with `spelled`, and ends with the number of forks since boot."""
    return f"{inode};{pid};{changed:.6f};"


def owners_subject(since: float, until: float, pid: int) -> str:
    """For every lock that names this PID, and last changed between those times."""
    return f"{int(since)};{pid};{until:.6f};"


def home_of(uid: int) -> str:
    return f"/dev/shm/reaper-{uid}" if uid else "/run/reaper"


def folder_name(directory: Directory) -> str:
    """PIDs mean something only in one boot and one namespace."""
    return _folder_name(machine.boot_id(), machine.pid_namespace(), directory.info.st_dev, directory.info.st_ino)


@lru_cache(maxsize=256)
def _folder_name(boot_id: str | None, namespace: int | None, device: int, inode: int) -> str:
    return f"v{_VERSION}-{(boot_id or '')[:8]}-{namespace}-{device}-{inode}"


def open_home(uid: int) -> int:
    """Anyone can take that name in /dev/shm."""
    home = os.open(home_of(uid), OPEN_FOLDER)
    info = os.fstat(home)
    if info.st_uid != uid or info.st_mode & 0o022:
        os.close(home)
        raise PermissionError(errno.EACCES, "others can write to it", home_of(uid))
    return home


class JobNotes:
    """For one batch of locks."""

    def __init__(self, directory: Directory) -> None:
        self._directory = directory
        self._trusted = {0, os.geteuid()}
        self._without_a_folder: set[int] = set()

    @cached_property
    def _forks(self) -> int:
        return machine.forks()

    def of(self, name: str, lock: Snapshot, contents: Contents) -> list[JobNote]:
        found = []
        for uid in sorted({*self._trusted, lock.uid} - self._without_a_folder):
            for entry, text in self._read(uid, (name, f"{OWNER}{contents.pid}")).items():
                with suppress(ValueError):
                    if note := self._parse(text, lock, contents, is_an_owners=entry != name):
                        # What the lock's own user says can only keep it longer.
                        found.append(note if uid in self._trusted else note._replace(is_sure=False))
        return found

    def _read(self, uid: int, names: tuple[str, ...]) -> dict[str, str]:
        with ExitStack() as stack:
            try:
                home = open_home(uid)
                stack.callback(os.close, home)
                folder = os.open(folder_name(self._directory), OPEN_FOLDER, dir_fd=home)
                stack.callback(os.close, folder)
            except OSError as error:
                if error.errno not in _NOT_OURS_TO_READ:
                    raise
                self._without_a_folder.add(uid)
                return {}
            texts = {name: text_of(folder, name) for name in names}
        return {name: text for name, text in texts.items() if text}

    def _parse(self, text: str, lock: Snapshot, contents: Contents, is_an_owners: bool) -> JobNote | None:
        first, pid, changed, stage, job_text, processes_text, forks = text.split(";")
        if is_an_owners:  # see `owners_subject`
            is_about_it = int(first) <= lock.changed
            is_unchanged = lock.changed <= float(changed)
        else:
            is_about_it = int(first) == lock.inode
            is_unchanged = changed == f"{lock.changed:.6f}"
        if not is_about_it or int(pid) != contents.pid:
            return None
        job = _numbers(job_text)
        processes = _numbers(processes_text)
        note = JobNote(JobStage(stage), None, tuple(zip(processes[::2], processes[1::2])))
        if note.stage is JobStage.SUSPECTED:
            note = note._replace(audit_sessions=tuple(job))
        elif len(job) == len(OwnerProcess._fields) and 0 < job[0] < 2**31:
            note = note._replace(job=OwnerProcess(*job))
        elif job:
            return None
        if not all(0 < pid < 2**31 for pid, _ in note.processes):
            return None
        if note.job and contents.start_ticks not in (None, note.job.start_ticks):
            return None
        if is_unchanged:
            return note
        if note.stage is JobStage.OVER:
            return None
        is_named_exactly = note.job is not None and contents.start_ticks is not None
        return note._replace(is_sure=is_named_exactly or self._forks - int(forks) < machine.pid_max() // 4)


def trusted_text(directory: Directory, name: str) -> str:
    """Return a note of root's or of our own user's, or "". Most locks have none, which takes one call to learn."""
    for uid, folder in _trusted_folders(folder_name(directory), os.geteuid()):
        try:
            text = os.readlink(folder + name)
            os.close(open_home(uid))
            return text
        except OSError as error:
            if error.errno not in _NOT_OURS_TO_READ:
                raise
    return ""


@lru_cache(maxsize=256)
def _trusted_folders(name: str, own_uid: int) -> list[tuple[int, str]]:
    return [(uid, f"{home_of(uid)}/{name}/") for uid in sorted({0, own_uid})]


def text_of(folder: int, name: str) -> str:
    try:
        return os.readlink(name, dir_fd=folder)
    except OSError as error:
        if error.errno not in _NOT_OURS_TO_READ:
            raise
        return ""


def _numbers(text: str) -> list[int]:
    return list(map(int, text.split()))
