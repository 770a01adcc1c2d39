"""A config for the locks that were found. It is safe as it is, and it always loads."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from reaper.config import MAX_BYTES, MAX_RULES
from reaper.config.keys import MAX_DEPTH
from reaper.formats.fields import looks_like_a_lock
from reaper.text import counted, pattern_for, printable, yaml_word

_MANY = 20  # names with one ending in one directory, past which a wildcard is easier to read
_MOST_PATTERNS = 100  # in one rule
_MOST_LEFT_OUT = 50
_LONGEST_PATTERN = 255
_DATE = r"20[0-9]{2}-?[01][0-9]-?[0-3][0-9]"


class Setting(NamedTuple):
    key: str
    value: str
    comment: str = ""
    is_offered: bool = False  # only as a comment


class Wish(NamedTuple):
    """One lock, and its rule."""

    directory: str
    pattern: str
    what: str
    settings: tuple[Setting, ...]


class _Place(NamedTuple):
    directory: str
    settings: tuple[Setting, ...]
    depth: int = 1
    only: str = ""  # the pattern, if the rule can have no other


_Rules = dict[_Place, dict[str, str]]  # each pattern, and what it is


def pattern_like(name: str) -> str:
    """The next lock may have another date or number. A long run of hex digits is a digest, and stays."""
    parts = re.split(r"((?<![0-9a-zA-Z])[0-9a-fA-F]{16,})|([0-9]+(?:[._:T-][0-9]+)*)", name)
    return "".join("[0-9]*" if at % 3 == 2 else pattern_for(part) for at, part in enumerate(parts) if part)


def config(command: str, wishes: list[Wish], left_out: list[str], rules_in_use: int = 0) -> Iterator[str]:
    rules = _grouped(filter(_fits_a_config, wishes))
    left_out = [
        *(f"a name in {wish.directory} that is too long" for wish in wishes if not _fits_a_config(wish)),
        *left_out,
    ]
    most = max(MAX_RULES - rules_in_use, 1)
    while len(rules) > most // 2 and (fewer := _one_level_up(rules)) != rules:
        rules = fewer
    yield f"# Made by `reaper {command} --suggest`. It removes a lock only once its whole job is proven dead,"
    yield "# and warns of the rest. Where keys are commented out, read the comment, and take the # away if it holds."
    yield f"# Save it as /etc/reaper/reaper.d/{command}.yaml, then: reaper check && systemctl reload-or-restart reaper"
    yield "# It leaves out what is watched already, so do not let it replace an earlier file."
    yield "watch:" if rules else "watch: []"
    room = MAX_BYTES * 3 // 4
    texts = [
        "\n".join(_rule(place, list(patterns.items())[start : start + _MOST_PATTERNS]))
        for place, patterns in rules.items()
        for start in range(0, len(patterns), _MOST_PATTERNS)
    ]
    for number, text in enumerate(texts):
        room -= len(text.encode()) + 1
        if number >= most or room < 0:
            left_out = [f"{counted(len(texts) - number, 'more rule')}, for which a config has no room", *left_out]
            break
        yield text
    if left_out:
        yield from ("", "# Left out:")
        yield from (f"# {printable(line)[:250]}" for line in left_out[:_MOST_LEFT_OUT])
    if left_out[_MOST_LEFT_OUT:]:
        yield f"# and {len(left_out) - _MOST_LEFT_OUT} more"


def _fits_a_config(wish: Wish) -> bool:
    return 0 < len(wish.pattern) <= _LONGEST_PATTERN


def _grouped(wishes: Iterable[Wish]) -> _Rules:
    rules: _Rules = {}
    for wish in sorted(wishes, key=lambda wish: wish[:2]):
        is_for_one_lock = any(setting.key == "expect_every" for setting in wish.settings)
        place = _Place(_with_any_date(wish.directory), wish.settings, only=wish.pattern if is_for_one_lock else "")
        rules.setdefault(place, {})[wish.pattern] = wish.what
    return _in_order(rules)


def _in_order(rules: _Rules) -> _Rules:
    """The first rule that fits wins, so one that never removes comes first, and a wildcard for a whole ending last."""
    short = {place: _by_ending(patterns) for place, patterns in rules.items()}

    def rank(place: _Place) -> tuple[str, bool, bool]:
        never_removes = any(
            (each.key, each.value) in (("format", "flock"), ("dry_run", "true")) for each in place.settings
        )
        return place.directory, short[place] != rules[place], not never_removes

    return {place: short[place] for place in sorted(rules, key=rank)}


def _with_any_date(directory: str) -> str:
    """And with no other wildcard, whatever is in its name."""
    return re.sub(f"(?<=/){_DATE}(?=/|$)", "20[0-9]*", pattern_for(directory))


def _by_ending(patterns: dict[str, str]) -> dict[str, str]:
    groups: dict[str, dict[str, str]] = {}
    for pattern, what in patterns.items():
        groups.setdefault(os.path.splitext(pattern)[1], {})[pattern] = what
    short: dict[str, str] = {}
    for ending, group in groups.items():
        is_a_locks = looks_like_a_lock(ending)
        short |= {f"*{ending}": counted(len(group), "name")} if is_a_locks and len(group) > _MANY else group
    return short


def _one_level_up(rules: _Rules) -> _Rules:
    """The deepest directories give way to their parents."""
    deepest = max(place.directory.count("/") for place in rules)
    merged: _Rules = {}
    for place, patterns in rules.items():
        if place.directory.count("/") == deepest > 1 and place.depth < MAX_DEPTH and not place.only:
            place = _Place(os.path.dirname(place.directory), place.settings, place.depth + 1)
        merged.setdefault(place, {}).update(patterns)
    return _in_order(merged)


def _rule(place: _Place, patterns: Iterable[tuple[str, str]]) -> Iterator[str]:
    yield f"  - path: {yaml_word(place.directory)}"
    yield "    match:"
    yield from (f"      - {yaml_word(pattern)}  # {printable(what)[:100]}" for pattern, what in patterns)
    if place.depth > 1:
        yield f"    depth: {place.depth}"
    for key, value, comment, is_offered in place.settings:
        yield f"    {'#' if is_offered else ''}{key}: {value}" + (f"  # {printable(comment)}" if comment else "")
