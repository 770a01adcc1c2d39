"""The name of each short-lived file carries a token, which tells whether its maker still runs."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager

from reaper.linux import machine, processes
from reaper.linux.processes import Presence

TOKEN = r"([0-9a-f]{24})-([0-9]{1,7})-[0-9a-f]{12}"
PATIENCE = 10.0  # what has not changed for this long is abandoned, whoever made it

_in_use: set[str] = set()


def _pid_space() -> str:
    boot_id = machine.boot_id()
    namespace = machine.pid_namespace()
    return f"{boot_id[:16]}{namespace & 0xFFFFFFFF:08x}" if boot_id and namespace else os.urandom(12).hex()


def new() -> str:
    return f"{_pid_space()}-{os.getpid()}-{os.urandom(6).hex()}"


@contextmanager
def in_use() -> Iterator[str]:
    token = new()
    _in_use.add(token)
    try:
        yield token
    finally:
        _in_use.discard(token)


def is_token(text: str) -> bool:
    return re.fullmatch(TOKEN, text) is not None


def is_abandoned(token: str, age: float) -> bool:
    """Only politeness rests on this: taking over from a maker that is still at work is safe."""
    found = re.fullmatch(TOKEN, token)
    if not found or abs(age) > PATIENCE:
        return True
    if found[1] != _pid_space():
        return False
    pid = int(found[2])
    if pid == os.getpid():
        return token not in _in_use
    return processes.look(pid).presence is Presence.EXITED
