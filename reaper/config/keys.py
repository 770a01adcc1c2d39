"""Every config key and how its value is read. The YAML file and the flags share this table."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from math import inf
from typing import Any

from reaper import formats
from reaper.compat import NamedTuple
from reaper.formats.generic.regex import check_regex
from reaper.model import Rule
from reaper.text import parse_duration

MAX_DEPTH = 32
MAX_REAPS = 100
_BOOLEANS = ("true", "false", "yes", "no", "on", "off")


class Key(NamedTuple):
    parse: Callable[[str], Any]  # raises ValueError with a message for the admin
    metavar: str
    help: str
    many: bool = False  # a list of such values


def suggest(word: str, choices: Iterable[str]) -> str:
    from difflib import get_close_matches

    valid = list(choices)
    near = get_close_matches(word[:60].lower(), valid, n=1)
    return f"did you mean {near[0]}?" if near else f"choose from {', '.join(valid)}"


def positive_duration(text: str) -> float:
    seconds = parse_duration(text)
    if seconds < 0.001:
        raise ValueError("must be longer than 0; leave it out for no limit")
    return seconds


def _interval(text: str) -> float:
    seconds = parse_duration(text)
    if not 0.01 <= seconds <= 86400:
        raise ValueError("must be between 10ms and 1d")
    return seconds


def absolute_path(text: str) -> str:
    if not text.startswith("/"):
        raise ValueError(f"{text[:200]!r} is not an absolute path; write it in full, from /")
    return os.path.normpath("/" + text.lstrip("/"))


def watch_path(text: str) -> str:
    if "**" in text.split("/"):
        raise ValueError("`**` is not supported; name the top directory, and set `depth`")
    return absolute_path(text)


def _duration_or_none(text: str) -> float | None:
    return None if text.strip().lower() in ("none", "never") else positive_duration(text)


def _duration_or_infinity(text: str) -> float:
    return _duration_or_none(text) or inf


def _one_of(*choices: str) -> Callable[[str], str]:
    def parse(text: str) -> str:
        word = text.strip().lower()
        if word not in choices:
            raise ValueError(f"unknown value {text[:60]!r}; {suggest(word, choices)}")
        return word

    return parse


def _boolean(text: str) -> bool:
    return _one_of(*_BOOLEANS)(text) in ("true", "yes", "on")


def _shared(text: str) -> bool | None:
    word = _one_of("auto", *_BOOLEANS)(text)
    return None if word == "auto" else _boolean(word)


def _depth(text: str) -> int:
    if not (text.strip().isdecimal() and len(text) < 9 and 1 <= int(text) <= MAX_DEPTH):
        raise ValueError(f"{text[:60]!r} is not a whole number from 1 to {MAX_DEPTH}")
    return int(text)


def _rate(text: str) -> tuple[int, float] | None:
    if text.strip().lower() in ("none", "never"):
        return None
    count, slash, window = (part.strip() for part in text.partition("/"))
    if not (slash and count.isdecimal() and len(count) < 9 and 1 <= int(count) <= MAX_REAPS):
        raise ValueError(f"{text[:60]!r} is not a rate; write it like 3/1h, with a number from 1 to {MAX_REAPS}")
    return int(count), positive_duration(f"1{window}" if window.isalpha() else window)


def _pattern(text: str) -> str:
    if not 0 < len(text) <= 255 or "/" in text:
        raise ValueError(
            f"{text[:60]!r} cannot match: a pattern fits a name, without '/'; use depth for subdirectories"
        )
    return text


def _format(text: str) -> str:
    if text.startswith(formats.REGEX):
        check_regex(text.removeprefix(formats.REGEX))
        return text
    return _one_of("auto", *formats.PARSERS)(text)


def check_expectation(path: str, rule: Rule) -> None:
    """Raise ValueError if the rule has `expect_every`, but may cover more than one lock."""
    may_be_one_lock = formats.may_name_one_lock(*os.path.split(path))
    if rule.expect_every and (rule.depth > 1 or (len(rule.match) > 1 and not may_be_one_lock)):
        raise ValueError("is for one lock: name its own directory, and give `match` a single name")


COMMAND_KEYS = ("before_reap", "on_reap", "on_problem")

# A top-level key that has no flag, and that a drop-in may set too.
FALLBACK = "fallback_on_problem"
FALLBACK_KEY = Key(str, "COMMAND", "the on_problem of every rule that has none, in whichever file", many=True)

GLOBAL_KEYS = {
    "interval": Key(_interval, "DURATION", "time between two sweeps (default 30s)"),
    "host_aliases": Key(str.strip, "NAME", "another name of this host", many=True),
    "metrics_file": Key(absolute_path, "FILE", "write Prometheus metrics here"),
}

RULE_KEYS = {
    "match": Key(
        _pattern, "GLOB", "names that are locks (default *.lock *.pid *.lockdir *.lck LCK..* lock)", many=True
    ),
    "exclude": Key(_pattern, "GLOB", "names to leave alone", many=True),
    "depth": Key(_depth, "N", "how deep to look; 1, the default, is the directory itself"),
    "format": Key(_format, "FORMAT", f"auto (default), {', '.join(formats.PARSERS)}, or regex:PATTERN"),
    "ttl": Key(_duration_or_none, "DURATION", "reap a lock this long after its last sign of life (no default)"),
    "ownerless_ttl": Key(_duration_or_none, "DURATION", "the same for a lock that names no owner (default: the ttl)"),
    "if_alive": Key(_one_of("reap", "keep"), "reap|keep", "past its ttl, with a live owner (default reap)"),
    "min_age": Key(parse_duration, "DURATION", "a lock must be untouched this long before any reap (default 0s)"),
    "warn_after": Key(
        _duration_or_infinity, "DURATION", "warn of a lock that has blocked others this long (default: only if stuck)"
    ),
    "expect_every": Key(
        _duration_or_none, "DURATION", "for one lock: its job is overdue if not seen to run for this long"
    ),
    "shared": Key(_shared, "auto|true|false", "do other hosts write here? (default auto)"),
    "owner": Key(
        _one_of("auto", "creator", "content"),
        "auto|creator|content",
        "creator: the files are locks of whoever made them; content: go by that alone (default auto)",
    ),
    "children": Key(_one_of("wait", "ignore"), "wait|ignore", "for a dead owner's children to end (default wait)"),
    "dry_run": Key(_boolean, "true|false", "judge and report, but remove nothing (default false)"),
    "max_reaps": Key(_rate, "N/DURATION", "past this, keep a lock as a crash loop, like 3/1h (no default)"),
    "before_reap": Key(str, "COMMAND", "run this before each reap; if it fails, the lock stays", many=True),
    "on_reap": Key(str, "COMMAND", "run this after each reap, without a shell", many=True),
    "on_problem": Key(str, "COMMAND", "run this when a problem begins, and when it ends", many=True),
    "on_reap_timeout": Key(positive_duration, "DURATION", "kill any such command after this long (default 30s)"),
}
