"""The kinds of guard that keep a cron job from running twice at once, and the words in code that hint at one."""

from __future__ import annotations

import re

from reaper.compat import NamedTuple, StrEnum

_LOCK_WORDS = re.compile(
    r"(?i)(?<![bc])(?<!dead)lock|\blck|\.lck|(?<!--)pid_?file|\bpgrep\b|\bpidof\b|mutex|withoutOverlap"
)


class GuardKind(StrEnum):
    FLOCK = "flock"
    REAPER = "reaper"
    LOCK_FILE = "lock-file"
    NONE = "none"
    UNKNOWN = "unknown"


class JobGuard(NamedTuple):
    kind: GuardKind
    lock: str | None = None  # None if its path is not known before the job runs
    names_its_owner: bool = False
    is_released: bool = True  # or the next run takes it over
    is_a_wrapper: bool = False  # so it guards only the command that it starts
    has_slots: bool = False  # for several copies at once


def mentions_a_lock(code: str) -> bool:
    lowered = code.lower()
    if not any(part in lowered for part in ("ck", "pid", "pgrep", "mutex", "overlap")):  # faster than the regex
        return False
    return bool(_LOCK_WORDS.search(code))
