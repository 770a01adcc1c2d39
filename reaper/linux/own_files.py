"""The reaper's own short-lived files. Each name carries a token that tells whether its maker still runs."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from reaper.linux import machine, processes
from reaper.linux.processes import Presence
from reaper.model import OWN_PREFIX

TOKEN = r"([0-9a-f]{24})-([0-9]{1,7})-[0-9a-f]{12}"
NEW = OWN_PREFIX + "new."
PATIENCE = 10.0  # what has not changed for this long is abandoned, whoever made it

_in_use: set[str] = set()


def _pid_space() -> str:
    boot_id, namespace = machine.boot_id(), machine.pid_namespace()
    return f"{boot_id[:16]}{namespace & 0xFFFFFFFF:08x}" if boot_id and namespace else os.urandom(12).hex()


def new_token() -> str:
    return f"{_pid_space()}-{os.getpid()}-{os.urandom(6).hex()}"


@contextmanager
def token_in_use() -> Iterator[str]:
    token = new_token()
    _in_use.add(token)
    try:
        yield token
    finally:
        _in_use.discard(token)


def is_abandoned(token: str, age: float) -> bool:
    """Only politeness rests on this: taking over from a maker that is still at work is safe."""
    found = re.fullmatch(TOKEN, token)
    if not found or abs(age) > PATIENCE:
        return True
    if found[1] != _pid_space():
        return False
    pid = int(found[2])
    return token not in _in_use if pid == os.getpid() else processes.look(pid).presence is Presence.EXITED


@contextmanager
def new_file(dir_fd: int, content: bytes, durable: bool = False) -> Iterator[tuple[str, float]]:
    """A complete file under a temporary name, and the file server's time when it was written."""
    with token_in_use() as token:
        name = NEW + token
        fd = os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o644, dir_fd=dir_fd)
        try:
            with open(fd, "wb") as file:
                file.write(content)
                file.flush()
                with suppress(PermissionError):  # some file systems have no modes
                    os.fchmod(fd, 0o644)  # reapers of other users must be able to read it
                if durable:
                    os.fsync(fd)
                now = os.fstat(fd).st_mtime
            yield name, now
        finally:
            with suppress(FileNotFoundError):
                os.unlink(name, dir_fd=dir_fd)


def replace_file(dir_fd: int, name: str, content: bytes, durable: bool = False) -> float:
    with new_file(dir_fd, content, durable) as (temporary, now):
        os.rename(temporary, name, src_dir_fd=dir_fd, dst_dir_fd=dir_fd)
    return now


def server_time(dir_fd: int) -> float:
    with new_file(dir_fd, b"") as (_, now):
        return now
