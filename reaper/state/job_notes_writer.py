"""Tell the other commands on this host what a sweep has learned of each job. state/job_notes.py reads it."""

from __future__ import annotations

import errno
import os
import threading
from contextlib import closing, suppress
from itertools import islice

from reaper.compat import cached_property
from reaper.linux import machine, processes
from reaper.linux.directory import Directory
from reaper.model import Doubt, Judgement, Owner, OwnerProcess, Reason
from reaper.state import job_notes
from reaper.state.job_notes import MOST_PROCESSES, JobNote, JobStage
from reaper.state.own_files import CREATOR, LONGEST_NAME


def seen_alive(job: OwnerProcess) -> str:
    """Its descendants may have sessions of their own, and nothing will tell whose they are once it has gone."""
    below = list(islice(processes.descendants([job.pid], processes.children_of), 1, MOST_PROCESSES + 1))
    return JobNote(JobStage.SEEN, job, _with_their_starts(below)).spelled()


def _all_that_is_left(owner: Owner) -> JobNote | None:
    """Later commands clear the orphans that cannot come from these, so a part of them must not pass for all."""
    if not owner.has_no_other_survivors:
        return None
    survivors = _with_their_starts(list(owner.survivors))
    if owner.doubt is not Doubt.POSSIBLY:
        return JobNote(JobStage.SEEN if owner.doubt else JobStage.OUTLIVED, owner.outlived, survivors)
    audit_sessions = sorted(set(map(processes.audit_session_of, owner.survivors)))
    has_one_gone = any(processes.group_of(pid) is None for pid in owner.survivors)
    if has_one_gone or len(audit_sessions) > MOST_PROCESSES:
        return None
    return JobNote(JobStage.SUSPECTED, None, survivors, audit_sessions=tuple(audit_sessions))


def _with_their_starts(pids: list[int]) -> tuple[tuple[int, int], ...]:
    return tuple((pid, processes.start_ticks(pid) or job_notes.UNKNOWN_START) for pid in pids[:MOST_PROCESSES])


class JobNotesWriter:
    """For one batch of locks. If it cannot be written, the others only know less."""

    def __init__(self, directory: Directory) -> None:
        self._directory = directory
        self._fd: int | None = None
        self._is_unusable = False
        self._seen: dict[OwnerProcess, str] = {}

    @cached_property
    def _path(self) -> str:
        return f"{job_notes.home_of(os.geteuid())}/{job_notes.folder_name(self._directory)}"

    def close(self) -> None:
        if self._fd is not None:
            os.close(self._fd)
        self._fd = None

    def note(self, judgement: Judgement) -> None:
        """Of a lock that stays."""
        with suppress(OSError):
            self._note(judgement)

    def _note(self, judgement: Judgement) -> None:
        owner = judgement.evidence.owner
        lock = judgement.snapshot
        pid = judgement.contents.pid
        if pid is None or judgement.rule.children != "wait" or judgement.contents.ignores_children:
            return
        if text := self._text_for(owner):
            self._put(judgement.name, job_notes.subject(lock.inode, lock.changed, pid) + text)

    def _text_for(self, owner: Owner) -> str:
        if owner.job and owner.reason is Reason.OWNER_ALIVE:
            if owner.job not in self._seen:
                self._seen[owner.job] = seen_alive(owner.job)
            return self._seen[owner.job]
        if owner.reason is Reason.CHILDREN_RUNNING:
            left = _all_that_is_left(owner)
            return left.spelled() if left else ""
        if owner.has_ended or owner.reason in (Reason.OWNER_EXITED, Reason.PID_REUSED):
            return JobNote(JobStage.OVER, None).spelled()
        return ""

    def note_owner(self, pid: int, since: float, until: float, text: str) -> None:
        """Of the owner of every lock that names it, and last changed between those times."""
        self._put(f"{job_notes.OWNER}{pid}", job_notes.owners_subject(since, until, pid) + text)

    @cached_property
    def _forks(self) -> str:
        """It is read only before a write, which is also the time to see that we do not fill /run."""
        self._check_the_room()
        return str(machine.forks())

    def _check_the_room(self) -> None:
        space = os.statvfs(self._path)
        if space.f_favail < space.f_files // 2 or space.f_bavail < space.f_blocks // 10:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def _put(self, name: str, text: str) -> None:
        if self._is_unusable:
            return
        try:
            if self._fd is None:
                self._fd = self._open()
            stored = job_notes.text_of(self._fd, name)
            if not stored:
                with suppress(FileExistsError):
                    os.symlink(text + self._forks, name, dir_fd=self._fd)
            elif not stored.startswith(text):
                self.replace(name, text + self._forks)
        except OSError:
            self._is_unusable = True

    def replace(self, name: str, text: str) -> None:
        if self._fd is None:
            self._fd = self._open()
        self._check_the_room()
        draft = f".reaper.{threading.get_native_id()}"
        os.symlink(text, draft, dir_fd=self._fd)
        os.rename(draft, name, src_dir_fd=self._fd, dst_dir_fd=self._fd)

    def delete(self, name: str) -> None:
        with suppress(FileNotFoundError):
            os.unlink(f"{self._path}/{name}")

    def _open(self) -> int:
        with suppress(FileNotFoundError):
            return self._open_as_it_is()
        for path in (os.path.dirname(self._path), self._path):
            with suppress(FileExistsError):
                os.mkdir(path, 0o700)
                os.chmod(path, 0o711)  # others can look up a lock that they know of, and cannot list the rest
            os.close(job_notes.open_home(os.geteuid()))
        return self._open_as_it_is()

    def _open_as_it_is(self) -> int:
        os.close(job_notes.open_home(os.geteuid()))
        return os.open(self._path, os.O_RDONLY | os.O_DIRECTORY)

    def outdated(self) -> list[str]:
        """The notes of locks that have gone, and of owners that have. Drop them once the locks have been judged."""
        with suppress(OSError), closing(self):
            self._fd = self._open_as_it_is()
            names = [name for name in os.listdir(self._fd) if name not in self._directory.listing]
            return [name for name in names if not _is_a_live_owners(name) and not self._is_of_a_creator(name)]
        return []

    def _is_of_a_creator(self, name: str) -> bool:
        """Of a lock that is still there. A name that was cut short no longer tells which."""
        if not name.startswith(CREATOR.prefix):
            return False
        if len(os.fsencode(name)) == LONGEST_NAME:
            return name in map(CREATOR.name_for, self._directory.listing)
        return self._directory.lstat(CREATOR.subject_of(name)) is not None

    def drop(self, names: list[str]) -> None:
        with suppress(OSError), closing(self):
            self._fd = self._open_as_it_is()
            for name in names:
                if not self._directory.lstat(name) and not self._is_of_a_creator(name):
                    os.unlink(name, dir_fd=self._fd)
            if not self._directory.listing:
                os.rmdir(self._path)


def _is_a_live_owners(name: str) -> bool:
    pid = name.removeprefix(job_notes.OWNER)
    return pid != name and pid.isdecimal() and processes.group_of(int(pid) % 2**31) is not None
