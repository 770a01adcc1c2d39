"""The admin's own layout: a pattern with the groups `pid`, `host` and `heartbeat`."""

from __future__ import annotations

import re
from functools import lru_cache

from reaper.formats.fields import ParserInput, as_host, as_pid, as_time
from reaper.formats.generic.matching import TOO_SLOW, fullmatch
from reaper.model import Contents

MAX_BYTES = 1024
_match = lru_cache(maxsize=4096)(fullmatch)


def check_regex(pattern: str) -> None:
    try:
        groups = set(re.compile(pattern).groupindex)
    except (re.error, RecursionError, OverflowError) as error:
        raise ValueError(f"not a valid regex: {error}") from None
    if unknown := groups - {"pid", "host", "heartbeat"}:
        raise ValueError(f"unknown group {min(unknown)!r} in the regex; choose from pid, host, heartbeat")
    if not groups & {"pid", "heartbeat"}:
        raise ValueError(r"the regex needs a group named pid or heartbeat, like (?P<pid>\d+)")


def parse(entry: ParserInput, pattern: str) -> Contents | None:
    if not entry.text or entry.snapshot.size > MAX_BYTES:
        return None
    # A pattern may be written for the exact bytes or for the trimmed lines.
    found = _match(pattern, (entry.text, entry.text + "\n", entry.snapshot.content.decode()))
    if found == TOO_SLOW:
        raise ValueError("the regex takes too long on it; avoid a repeat inside a repeat, such as (\\w+\\s?)+")
    if not isinstance(found, dict):
        return None
    fields = {name: value.strip() for name, value in found.items() if value is not None}
    return Contents(
        "regex",
        as_pid(fields["pid"]) if "pid" in fields else None,
        as_host(fields["host"]) if "host" in fields else None,
        heartbeat=as_time(fields["heartbeat"]) if "heartbeat" in fields else None,
    )
