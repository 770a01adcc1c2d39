"""What a reaper must still know after a reboot. Without it, the reaper only keeps more locks and tells less.

Each file is one JSON object. Its name is a digest, so other users can look up only what they know the path of.
"""

from __future__ import annotations

import errno
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from reaper.state.own_files import FORMAT_VERSION

_HOME_OF_ROOT = "/var/lib/reaper"


def home_of(uid: int) -> str:
    top = os.environ.get("REAPER_STATE_DIRECTORY")
    if not uid:
        return top or _HOME_OF_ROOT
    if top:
        return f"{top}-{uid}"
    users_home = os.path.expanduser("~")
    return f"{users_home}/.local/state/reaper" if os.access(users_home, os.W_OK) else f"/var/tmp/reaper-{uid}"


def digest(text: str) -> str:
    from hashlib import sha256

    return sha256(os.fsencode(text)).hexdigest()[:32]


@contextmanager
def _home(uid: int) -> Iterator[int]:
    """Anyone can take that name in /var/tmp."""
    fd = os.open(home_of(uid), os.O_PATH | os.O_DIRECTORY)
    try:
        info = os.fstat(fd)
        if info.st_uid != uid or info.st_mode & 0o022:
            raise PermissionError(errno.EACCES, "others can write to it", home_of(uid))
        yield fd
    finally:
        os.close(fd)


def read(kind: str, subject: str, uid: int) -> dict[str, Any]:
    """Empty if that user has stored nothing that we can read."""
    with suppress(OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError), _home(uid) as home:
        import json

        with open(os.open(f"{kind}.{digest(subject)}", os.O_RDONLY, dir_fd=home), "rb") as file:
            stored = json.load(file)
        if stored["version"] == FORMAT_VERSION:
            # We store nothing nested, and what is nested deeply enough could not be written back.
            return {key: value for key, value in stored[kind].items() if not isinstance(value, (list, dict))}
    return {}


def write(kind: str, subject: str, fields: dict[str, Any], is_private: bool = False) -> None:
    """With nothing to say, the file goes."""
    import json

    path = home_of(os.geteuid())
    name = f"{kind}.{digest(subject)}"
    if not os.path.lexists(path):
        os.makedirs(path, 0o700, exist_ok=True)
        os.chmod(path, 0o711)
    with _home(os.geteuid()) as home:
        if not fields:
            with suppress(FileNotFoundError):
                os.unlink(name, dir_fd=home)
            return
        draft = f"{name}.{threading.get_native_id()}"
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600, dir_fd=home), "w") as file:
            os.fchmod(file.fileno(), 0o600 if is_private else 0o644)
            json.dump({"version": FORMAT_VERSION, kind: fields}, file)
        os.rename(draft, name, src_dir_fd=home, dst_dir_fd=home)
