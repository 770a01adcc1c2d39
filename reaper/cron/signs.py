"""From what a script does with files to how it is guarded. The readers of each language only list those deeds."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Sequence
from enum import Enum
from typing import NamedTuple

from reaper.compat import StrEnum

_MENTIONS = re.compile(
    r"(?i)(?<![bc])(?<!dead)lock|\blck|\.lck|(?<!--)pid_?file|\bpgrep\b|\bpidof\b|mutex|withoutOverlap"
)
_A_LOCKS_VARIABLE = r"""(?i)["$@{]*\w*(?:(?<![bc])lock|lck|pid)\w*[}"]*"""
_NAMED_SO = re.compile(r"(?i)(?<![bc])lock|lck|pid|running|progress|busy|mutex")


class Kind(StrEnum):
    FLOCK = "flock"
    REAPER = "reaper"
    LOCK_FILE = "lock-file"
    NONE = "none"
    UNKNOWN = "unknown"


class Path(NamedTuple):
    written: str
    value: str | None  # None unless it is certain, and absolute

    @property
    def key(self) -> str:
        return self.value or re.sub("[\"'{}]", "", self.written)

    @property
    def is_named_as_a_lock(self) -> bool:
        name = (self.value or self.written).rpartition("/")
        return bool(
            _NAMED_SO.search(name[2]) or name[0].endswith("/lock") or re.fullmatch(_A_LOCKS_VARIABLE, self.written)
        )


def mentions_a_lock(code: str) -> bool:
    folded = code.lower()
    return any(part in folded for part in ("ck", "pid", "pgrep", "mutex", "overlap")) and bool(_MENTIONS.search(code))


def path_from(written: str, value: str | None, directory: str | None) -> Path:
    if value and not value.startswith("/"):
        value = directory and f"{directory}/{value}"
    if not value or "\0" in value or len(value) > 4096:
        return Path(written, None)
    return Path(written, os.path.normpath("/" + value.lstrip("/")))


class Guard(NamedTuple):
    kind: Kind
    lock: str | None = None
    names_its_owner: bool = False
    is_released: bool = True  # or the next run takes it over
    why: str = ""  # it is unknown


class Act(Enum):
    TEST = "asks whether it exists, and may then give up"
    TAKE = "makes it in one step that fails if it exists"
    MAKE = "makes it, with nothing much in it"
    SIGN = "writes its PID into it"
    REMOVE = "removes it"
    PURGE = "removes it with all that is in it"


class Deed(NamedTuple):
    act: Act
    path: Path


def lock_files(deeds: Sequence[Deed]) -> list[Guard]:
    by_path: dict[str, list[Deed]] = {}
    for deed in deeds:
        by_path.setdefault(deed.path.key, []).append(deed)
    guards: dict[str, Guard] = {}
    for key, own in sorted(by_path.items()):
        inside = [deed.act for deed in deeds if deed.path.key.startswith(f"{key}/")] if _is_taken(own) else []
        acts = [deed.act for deed in own]
        is_signed = Act.SIGN in acts or Act.SIGN in inside
        is_named = any(deed.path.is_named_as_a_lock for deed in own)
        if _is_a_lock(acts, is_signed, is_named) and os.path.dirname(key) not in guards and key != os.devnull:
            guards[key] = Guard(Kind.LOCK_FILE, own[0].path.value, is_signed, _is_removed(acts))
    return list(guards.values())


def _is_taken(deeds: Iterable[Deed]) -> bool:
    return any(deed.act is Act.TAKE for deed in deeds)


def _is_removed(acts: Sequence[Act]) -> bool:
    return Act.REMOVE in acts or Act.PURGE in acts


def _is_a_lock(acts: Sequence[Act], is_signed: bool, is_named: bool) -> bool:
    """A temporary file, a stamp and a service's pid file each lack one of these signs."""
    makings = [at for at, act in enumerate(acts) if act in (Act.TAKE, Act.MAKE, Act.SIGN)]
    if not makings or not (Act.TAKE in acts or Act.TEST in acts[: makings[-1]]):
        return False
    if is_signed:
        return True
    if is_named:
        return _is_removed(acts)
    return Act.REMOVE in acts[makings[0] :]
