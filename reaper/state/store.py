"""What a reaper must still know after a reboot. Without it, the reaper only keeps more locks and tells less.

Each file is one JSON object. Its name is a digest, so other users can look up only what they know the path of.
What cannot be written to its home, as on a full disk, waits below /run, where every reader looks first.
"""

from __future__ import annotations

import errno
import fcntl
import os
import threading
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from reaper import compat
from reaper.compat import NamedTuple
from reaper.state import job_notes, own_files
from reaper.state.own_files import FORMAT_VERSION

_HOME_OF_ROOT = "/var/lib/reaper"
_WITHOUT_A_SUBJECT_FOR = 30 * 86400.0  # for a file that does not say which directory it is about


class Readers(NamedTuple):
    """Who may read a file."""

    mode: int
    group: int = -1

    @classmethod
    def of(cls, directory: os.stat_result) -> Readers:
        """Those who may list that directory, for a file that has the names of its locks."""
        return cls(0o600 | directory.st_mode & 0o044, directory.st_gid)


EVERYONE = Readers(0o644)
ONLY_US = Readers(0o600)


def home_of(uid: int) -> str:
    top = os.environ.get("REAPER_STATE_DIRECTORY")
    if not uid:
        return top or _HOME_OF_ROOT
    if top:
        return f"{top}-{uid}"
    users_home = os.path.expanduser("~")
    return f"{users_home}/.local/state/reaper" if os.access(users_home, os.W_OK) else f"/var/tmp/reaper-{uid}"


def _refuge_of(uid: int) -> str:
    return f"{job_notes.home_of(uid)}/unsaved-{digest(home_of(uid))[:8]}"


def digest(text: str) -> str:
    sha256 = compat.own_sha256()
    return str(sha256(os.fsencode(text)).hexdigest())[:32]


@contextmanager
def _opened(path: str, uid: int, flags: int = os.O_PATH) -> Iterator[int]:
    """Anyone can take that name in /var/tmp."""
    fd = os.open(path, flags | os.O_DIRECTORY)
    try:
        info = os.fstat(fd)
        if info.st_uid != uid or info.st_mode & 0o022:
            raise PermissionError(errno.EACCES, "others can write to it", path)
        yield fd
    finally:
        os.close(fd)


def read(kind: str, subject: str, uid: int) -> dict[str, Any]:
    """Empty if that user has stored nothing that we can read."""
    for place in (_refuge_of(uid), home_of(uid)):
        with suppress(OSError), _opened(place, uid) as directory:
            fields = _read(directory, f"{kind}.{digest(subject)}").get(kind)
            # We store nothing nested, and what is nested deeply enough could not be written back.
            items = fields.items() if isinstance(fields, dict) else ()
            return {key: value for key, value in items if not isinstance(value, (list, dict))}
    return {}


def read_any(kind: str, subject: str) -> dict[str, Any]:
    """What root has stored, and over that what our own user has."""
    fields = read(kind, subject, 0)
    return fields | read(kind, subject, os.geteuid()) if os.geteuid() else fields


def _read(directory: int, name: str) -> dict[str, Any]:
    with open(os.open(name, os.O_RDONLY, dir_fd=directory), "rb") as file:
        return own_files.parse(file.read())


def write(kind: str, subject: str, fields: dict[str, Any], readers: Readers = EVERYONE) -> None:
    """With nothing to say, the file goes. Raises OSError if it can be kept nowhere."""
    import json

    name = f"{kind}.{digest(subject)}"
    uid = os.geteuid()
    if not fields:
        for place in (home_of(uid), _refuge_of(uid)):
            with suppress(FileNotFoundError), _opened(place, uid) as directory:
                os.unlink(name, dir_fd=directory)
        return
    content = json.dumps({"version": FORMAT_VERSION, kind: fields, "subject": subject}).encode()
    try:
        _write(home_of(uid), name, content, readers)
    except OSError:
        _make(job_notes.home_of(uid))
        os.close(job_notes.open_home(uid))
        _write(_refuge_of(uid), name, content, readers)
    else:
        with suppress(OSError):
            os.unlink(f"{_refuge_of(uid)}/{name}")


def _make(path: str) -> None:
    if not os.path.lexists(path):
        os.makedirs(path, 0o700, exist_ok=True)
        os.chmod(path, 0o711)


def _write(place: str, name: str, content: bytes, readers: Readers) -> None:
    _make(place)
    draft = f"{name}.{threading.get_native_id()}"
    with _opened(place, os.geteuid()) as directory:
        try:
            with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600, dir_fd=directory), "wb") as file:
                _let_read(file.fileno(), readers)
                file.write(content)
            os.rename(draft, name, src_dir_fd=directory, dst_dir_fd=directory)
        except BaseException:
            with suppress(OSError):
                os.unlink(draft, dir_fd=directory)
            raise


def _let_read(fd: int, readers: Readers) -> None:
    try:
        os.fchown(fd, -1, readers.group)
    except OSError:  # not our group
        os.fchmod(fd, readers.mode if readers.mode & 0o004 else 0o600)
    else:
        os.fchmod(fd, readers.mode)


@contextmanager
def changing(kind: str, subject: str, readers: Readers = EVERYONE) -> Iterator[dict[str, Any]]:
    """Yield what is stored, and store what is made of it. Meanwhile no other process of this user changes the store."""
    with _alone():
        before = read(kind, subject, os.geteuid())
        fields = dict(before)
        yield fields
        if fields != before:
            write(kind, subject, fields, readers)


@contextmanager
def _alone() -> Iterator[None]:
    """After a second we go on all the same, since the other may be frozen."""
    try:
        _make(home_of(os.geteuid()))
        fd = os.open(home_of(os.geteuid()), os.O_RDONLY | os.O_DIRECTORY)
    except OSError:
        yield
        return
    try:
        for _ in range(200):
            with suppress(OSError):
                fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            time.sleep(0.005)
        yield
    finally:
        with suppress(OSError):
            fcntl.flock(fd, fcntl.LOCK_UN)  # a hook that is being started may hold a copy
        os.close(fd)


def save_the_unsaved() -> None:
    """Move home what has had to wait, if there is room by now."""
    uid = os.geteuid()
    refuge = _refuge_of(uid)
    if not os.path.lexists(refuge):
        return
    with suppress(OSError), _alone(), _opened(refuge, uid, os.O_RDONLY) as directory:
        for name in os.listdir(directory):
            with open(os.open(name, os.O_RDONLY, dir_fd=directory), "rb") as file:
                info = os.fstat(file.fileno())
                _write(home_of(uid), name, file.read(), Readers(info.st_mode & 0o777, info.st_gid))
            os.unlink(name, dir_fd=directory)
        os.rmdir(refuge)


def unwritable_home() -> str | None:
    """Return root's home or our own, if something has had to wait for it."""
    return next((home_of(uid) for uid in sorted({0, os.geteuid()}) if os.path.lexists(_refuge_of(uid))), None)


def forget_gone_directories(kinds: Collection[str], watched: Collection[str]) -> None:
    """Delete the files of these kinds whose subject is a directory that has gone. This may hang with a mount."""
    spared = set(map(digest, watched))
    with suppress(OSError), _opened(home_of(os.geteuid()), os.geteuid(), os.O_RDONLY) as home:
        for name in os.listdir(home):
            kind, _, subjects_digest = name.partition(".")
            if kind in kinds and subjects_digest not in spared:
                with suppress(OSError):
                    if _is_of_a_gone_directory(home, name):
                        os.unlink(name, dir_fd=home)


def _is_of_a_gone_directory(home: int, name: str) -> bool:
    subject = _read(home, name).get("subject")
    if isinstance(subject, str):
        return not os.path.lexists(subject)
    return time.time() - os.lstat(name, dir_fd=home).st_mtime > _WITHOUT_A_SUBJECT_FOR
