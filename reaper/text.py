"""Text helpers: escape untrusted names, match name patterns, and parse and print durations."""

from __future__ import annotations

import re
from collections.abc import Callable
from fnmatch import translate
from functools import lru_cache

_UNITS = {
    "ms": 0.001,
    **dict.fromkeys(["s", "sec", "secs", "second", "seconds"], 1),
    **dict.fromkeys(["m", "min", "mins", "minute", "minutes"], 60),
    **dict.fromkeys(["h", "hr", "hrs", "hour", "hours"], 3600),
    **dict.fromkeys(["d", "day", "days"], 86400),
}
_NUMBER = r"[0-9]{1,12}(?:\.[0-9]{1,24})?"  # room for a float as programs print it
MAX_DURATION = 3650 * 86400


def printable(text: str) -> str:
    """Escape what a terminal or a log reader could take for anything but text."""
    if text.isprintable():
        return text
    without_newlines = text.replace("\n", "\\n")
    if without_newlines.isprintable():  # as most locks are
        return without_newlines
    return "".join(char if char.isprintable() else _escape(char) for char in text)


def _escape(char: str) -> str:
    if "\udc80" <= char <= "\udcff":  # a byte that was not UTF-8
        return f"\\x{ord(char) - 0xDC00:02x}"
    return ascii(char)[1:-1]


def shell_word(text: str) -> str:
    """Quoted so that it can be pasted into bash, also after `printable`."""
    if text.isprintable():
        return text if re.fullmatch(r"[\w@%+=:,./-]+", text) else "'{}'".format(text.replace("'", "'\\''"))
    kept = (char if char.isprintable() and char not in "'\\" else _as_bytes(char) for char in text)
    return f"$'{''.join(kept)}'"


def _as_bytes(char: str) -> str:
    return "".join(f"\\x{byte:02x}" for byte in char.encode(errors="surrogateescape"))


def yaml_word(text: str) -> str:
    """Quote the text for YAML, which reads Python's escapes alike."""
    return '"{}"'.format(text.encode("unicode_escape").decode().replace('"', '\\"'))


def excerpt(content: bytes, limit: int | None) -> str:
    text = printable(content[:limit].decode(errors="surrogateescape"))
    return text + "..." if limit and len(content) > limit else text


@lru_cache(maxsize=4096)
def matcher(patterns: tuple[str, ...]) -> Callable[[str], object]:
    return re.compile("|".join(map(translate, patterns))).match


def pattern_for(name: str) -> str:
    """Return a pattern that fits this name alone."""
    return re.sub(r"([*?[])", r"[\1]", name)


def canonical_host(host: str | None) -> str | None:
    name = (host or "").lower().rstrip(".")
    return None if name in ("", "localhost", "localhost.localdomain") else name


def parse_duration(text: str) -> float:
    spelled = text.strip().lower()
    if re.fullmatch(_NUMBER, spelled):
        spelled += "s"
    part = rf"({_NUMBER}) *([a-z]+) *"
    parts = re.findall(part, spelled) if len(spelled) < 100 and re.fullmatch(f"(?:{part})+", spelled) else []
    if not parts or any(unit not in _UNITS for _, unit in parts):
        raise ValueError(f"{text[:60]!r} is not a duration; write it like 90s, 5m or 1h30m (units: ms, s, m, h, d)")
    seconds: float = sum(float(number) * _UNITS[unit] for number, unit in parts)
    if seconds > MAX_DURATION:
        raise ValueError(f"{text!r} is longer than the limit of 3650d")
    return seconds


def duration(seconds: float) -> str:
    """Write a duration in its two largest units, such as 1h30m."""
    if seconds < 0.9995:
        return f"{seconds * 1000:.0f}ms" if seconds > 0 else "0s"
    if seconds < 10:
        return f"{round(seconds, 1):g}s"
    minutes, secs = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    parts = [(days, "d"), (hours, "h"), (minutes, "m"), (secs, "s")]
    first = next(index for index, (count, _) in enumerate(parts) if count)
    return "".join(f"{count}{unit}" for count, unit in parts[first : first + 2] if count)


def counted(count: int, singular: str, plural: str = "") -> str:
    if count == 1:
        return f"{count} {singular}"
    return f"{count} {plural or singular + 's'}"
