"""Tell from what a script does with files, such as test, create and remove them, which of them are its lock files."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from enum import Enum

from reaper.compat import NamedTuple
from reaper.cron.guard_kinds import GuardKind, JobGuard

_LOCK_VARIABLE = r"""(?i)["$@{]*\w*(?:(?<![bc])lock|lck|pid)\w*[}"]*"""
_LOCK_NAME = re.compile(r"(?i)(?<![bc])lock|lck|pid|running|progress|busy|mutex")


class ScriptPath(NamedTuple):
    written: str
    value: str | None  # None unless it is certain, and absolute

    @property
    def key(self) -> str:
        """What is the same in each mention of this file, even if its path is not known."""
        return self.value or re.sub("[\"'{}]", "", self.written)

    @property
    def is_named_as_a_lock_directory(self) -> bool:
        directory, _, name = (self.value or self.written).rpartition("/")
        if _LOCK_NAME.search(name) or directory.endswith("/lock"):
            return True
        return bool(re.fullmatch(_LOCK_VARIABLE, self.written))


def path_from(written: str, value: str | None, directory: str | None) -> ScriptPath:
    """Make `value` absolute. A relative one is not known unless the working `directory` is."""
    if value and not value.startswith("/"):
        value = f"{directory}/{value}" if directory else None
    if not value or "\0" in value or len(value) > 4096:
        return ScriptPath(written, None)
    path = os.path.normpath("/" + value.lstrip("/"))
    if "/../" in value and os.path.realpath(value) != os.path.realpath(path):  # `..` after a symbolic link
        return ScriptPath(written, None)
    return ScriptPath(written, path)


class FileAction(Enum):
    TEST = "asks whether it exists, and may then give up"
    CREATE_EXCLUSIVE = "makes it in one step that fails if it exists"
    CREATE = "makes it, with nothing much in it"
    WRITE_PID = "writes its PID into it"
    REMOVE = "removes it"
    REMOVE_TREE = "removes it with all that is in it"


class FileOperation(NamedTuple):
    action: FileAction
    path: ScriptPath


def lock_file_guards(operations: Sequence[FileOperation], known: Sequence[JobGuard]) -> list[JobGuard]:
    """Return a guard for each file that is used as a lock, unless one of the `known` guards has that lock."""
    by_path: dict[str, list[FileOperation]] = {}
    for operation in operations:
        by_path.setdefault(operation.path.key, []).append(operation)
    guards: dict[str, JobGuard] = {}
    for key, on_this_path in sorted(by_path.items()):
        if key == os.devnull or os.path.dirname(key) in guards:  # a file in a lock directory is part of that lock
            continue
        actions = [operation.action for operation in on_this_path]
        has_pid = FileAction.WRITE_PID in actions
        if not has_pid and FileAction.CREATE_EXCLUSIVE in actions:
            has_pid = _writes_a_pid_inside(key, operations)
        has_a_lock_name = any(operation.path.is_named_as_a_lock_directory for operation in on_this_path)
        if _is_a_lock(actions, has_pid, has_a_lock_name):
            guards[key] = JobGuard(GuardKind.LOCK_FILE, on_this_path[0].path.value, has_pid, _is_removed(actions))
    known_locks = {guard.lock for guard in known}
    return [guard for guard in guards.values() if guard.lock not in known_locks]


def _writes_a_pid_inside(directory: str, operations: Sequence[FileOperation]) -> bool:
    return any(action is FileAction.WRITE_PID and path.key.startswith(f"{directory}/") for action, path in operations)


def _is_removed(actions: Sequence[FileAction]) -> bool:
    return FileAction.REMOVE in actions or FileAction.REMOVE_TREE in actions


def _is_a_lock(actions: Sequence[FileAction], has_pid: bool, has_a_lock_name: bool) -> bool:
    """Tell a lock from a temporary file, a stamp and a service's pid file, each of which fails one of these tests."""
    creations = [
        at
        for at, action in enumerate(actions)
        if action in (FileAction.CREATE_EXCLUSIVE, FileAction.CREATE, FileAction.WRITE_PID)
    ]
    if not creations:
        return False
    keeps_others_out = FileAction.CREATE_EXCLUSIVE in actions or FileAction.TEST in actions[: creations[-1]]
    if not keeps_others_out:
        return False
    if has_pid:
        return True
    if has_a_lock_name:
        return _is_removed(actions)
    return FileAction.REMOVE in actions[creations[0] :]
