"""Parse a lock that holds a JSON object, as `reaper run` writes, or `key=value` or `key: value` lines."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

from reaper.formats.fields import ParserInput, as_boot_id, as_count, as_host, as_pid, as_start, as_time
from reaper.model import Contents, ProcessIdentity
from reaper.text import parse_duration

_NOTE_LINES = 4


def _as_ttl(text: str) -> float | None:
    return parse_duration(text) or None  # writers mean "no limit" by 0


def _as_namespace(text: str) -> int:
    return as_count(text.removeprefix("pid:[").removesuffix("]"))


_FIELDS: dict[str, Callable[[str], Any]] = {
    "pid": as_pid,
    "host": as_host,
    "heartbeat": as_time,
    "ttl": _as_ttl,
    "boot_id": as_boot_id,
    "start_ticks": as_count,
    "pid_namespace": _as_namespace,
    "audit_session": as_count,
    "process_group": as_pid,
    "keeper_pid": as_pid,
    "keeper_start_ticks": as_count,
    "wrapper_pid": as_pid,
    "wrapper_start_ticks": as_count,
    "if_alive": str.lower,
    "children": str.lower,
    "started": as_start,
    "command": str,
}


def parse(entry: ParserInput) -> Contents | None:
    if not entry.text:
        return None
    pairs = _json_pairs(entry.text) if entry.text.startswith("{") else _line_pairs(entry.text)
    texts: dict[str, str] = {}
    for spelled, value in pairs:
        key = spelled.lower().replace("hostname", "host")
        if key not in _FIELDS or not value:
            continue
        if key in texts and texts[key] != value:
            raise ValueError(f"it gives two values for {key}")
        texts[key] = value
    if "pid" not in texts and "heartbeat" not in texts:
        return None
    values = {key: _FIELDS[key](text) for key, text in texts.items()}
    group = values.pop("process_group", None)
    if group and _is_from_a_wrapper(pairs):
        group = None  # release 0.3.0 wrote its caller's group, which is not the job's alone
    return Contents(
        "metadata",
        group=group,
        keeper=_pop_helper(values, "keeper"),
        wrapper=_pop_helper(values, "wrapper"),
        outlives_ttl=values.pop("if_alive", None) == "keep",
        ignores_children=values.pop("children", None) == "ignore",
        **values,
    )


def _is_from_a_wrapper(pairs: list[tuple[str, str]]) -> bool:
    """Return whether `reaper run` of release 0.3.0 or later wrote the lock. Earlier ones name no wrapper."""
    return {"wrapper_pid", "token"} <= {key for key, _ in pairs}


def _pop_helper(values: dict[str, Any], role: str) -> ProcessIdentity | None:
    pid = values.pop(f"{role}_pid", None)
    ticks = values.pop(f"{role}_start_ticks", None)
    return ProcessIdentity(pid, ticks) if pid else None


def _line_pairs(text: str) -> list[tuple[str, str]]:
    lines = [line for line in text.split("\n") if not line.startswith("#")]
    found = [re.fullmatch(r"([\w.-]+) *[=:](.*)", line) or re.fullmatch("(?i)(pid) +([0-9]+)", line) for line in lines]
    prose = [line for line, pair in zip(lines, found) if not pair]
    if prose and not _is_a_short_note(text, prose):
        return []
    return [(pair[1], pair[2].strip().strip("\"'")) for pair in found if pair]


def _is_a_short_note(text: str, prose: list[str]) -> bool:
    """A single word may be a host's name, and more lines may be a script or a log."""
    return len(prose) == 1 and " " in prose[0] and text.count("\n") < _NOTE_LINES and not text.startswith("#!")


def _json_pairs(text: str) -> list[tuple[str, str]]:
    import json

    try:
        pairs = json.loads(text, object_pairs_hook=list, parse_int=str, parse_float=str)
    except (ValueError, RecursionError):
        raise ValueError("its JSON is broken or nested too deeply") from None
    return [(key, value.strip() if isinstance(value, str) else "[...]") for key, value in pairs if value is not None]
