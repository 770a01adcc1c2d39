"""Write the YAML config that `--suggest` prints for some locks. It is safe as it is, and it always loads."""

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
_MAX_PATTERNS = 100  # in one rule
_MAX_LEFT_OUT = 50
_MAX_PATTERN_LENGTH = 255
_DATE = r"20[0-9]{2}-?[01][0-9]-?[0-3][0-9]"


class Setting(NamedTuple):
    key: str
    value: str
    comment: str = ""
    is_offered: bool = False  # only as a comment


class SuggestedRule(NamedTuple):
    """The rule that one lock should have."""

    directory: str
    pattern: str
    what: str  # the lock is, for a comment
    settings: tuple[Setting, ...]


class _RuleKey(NamedTuple):
    """What the locks that share one rule have in common."""

    directory: str
    settings: tuple[Setting, ...]
    depth: int = 1
    only: str = ""  # the pattern, if the rule can have no other


_Rules = dict[_RuleKey, dict[str, str]]  # each pattern, and what it is


def pattern_like(name: str) -> str:
    """Return a pattern that also fits this name with another date or number. A long run of hex digits stays."""
    # The parts come in threes: plain text, a digest, a number.
    parts = re.split(r"((?<![0-9a-zA-Z])[0-9a-fA-F]{16,})|([0-9]+(?:[._:T-][0-9]+)*)", name)
    return "".join("[0-9]*" if at % 3 == 2 else pattern_for(part) for at, part in enumerate(parts) if part)


def config(command: str, suggestions: list[SuggestedRule], left_out: list[str], rules_in_use: int = 0) -> Iterator[str]:
    """Yield the config's text, with the reasons in `left_out` as comments at its end."""
    too_long = [suggestion for suggestion in suggestions if not _fits_a_config(suggestion)]
    left_out = [f"a name in {suggestion.directory} that is too long" for suggestion in too_long] + left_out
    rules = _grouped(filter(_fits_a_config, suggestions))
    max_rules = max(MAX_RULES - rules_in_use, 1)
    while len(rules) > max_rules // 2:
        merged = _one_level_up(rules)
        if merged == rules:
            break
        rules = merged
    yield f"# Made by `reaper {command} --suggest`. It removes a lock only once its whole job is proven dead,"
    yield "# and warns of the rest. Where keys are commented out, read the comment, and take the # away if it holds."
    yield f"# Save it as /etc/reaper/reaper.d/{command}.yaml, then: reaper check && systemctl reload-or-restart reaper"
    yield "# It leaves out what is watched already, so do not let it replace an earlier file."
    yield "watch:" if rules else "watch: []"
    room = MAX_BYTES * 3 // 4
    texts = [
        "\n".join(_rule_lines(rule_key, list(patterns.items())[start : start + _MAX_PATTERNS]))
        for rule_key, patterns in rules.items()
        for start in range(0, len(patterns), _MAX_PATTERNS)
    ]
    for number, text in enumerate(texts):
        room -= len(text.encode()) + 1
        if number >= max_rules or room < 0:
            left_out = [f"{counted(len(texts) - number, 'more rule')}, for which a config has no room", *left_out]
            break
        yield text
    if left_out:
        yield from ("", "# Left out:")
        yield from (f"# {printable(line)[:250]}" for line in left_out[:_MAX_LEFT_OUT])
    if left_out[_MAX_LEFT_OUT:]:
        yield f"# and {len(left_out) - _MAX_LEFT_OUT} more"


def _fits_a_config(suggestion: SuggestedRule) -> bool:
    return 0 < len(suggestion.pattern) <= _MAX_PATTERN_LENGTH


def _grouped(suggestions: Iterable[SuggestedRule]) -> _Rules:
    rules: _Rules = {}
    for suggestion in sorted(suggestions, key=lambda suggestion: (suggestion.directory, suggestion.pattern)):
        is_for_one_lock = any(setting.key == "expect_every" for setting in suggestion.settings)
        only = suggestion.pattern if is_for_one_lock else ""
        rule_key = _RuleKey(_with_any_date(suggestion.directory), suggestion.settings, only=only)
        rules.setdefault(rule_key, {})[suggestion.pattern] = suggestion.what
    return _in_order(rules)


def _in_order(rules: _Rules) -> _Rules:
    """Sort the rules. The first that fits wins, so one that never removes comes first, and a `*.ending` last."""
    short = {rule_key: _by_ending(patterns) for rule_key, patterns in rules.items()}

    def rank(rule_key: _RuleKey) -> tuple[str, bool, bool]:
        never_removes = any(
            (setting.key, setting.value) in (("format", "flock"), ("dry_run", "true")) for setting in rule_key.settings
        )
        return rule_key.directory, short[rule_key] != rules[rule_key], not never_removes

    return {rule_key: short[rule_key] for rule_key in sorted(rules, key=rank)}


def _with_any_date(directory: str) -> str:
    """Return a pattern for the directory in which only a date is a wildcard."""
    return re.sub(f"(?<=/){_DATE}(?=/|$)", "20[0-9]*", pattern_for(directory))


def _by_ending(patterns: dict[str, str]) -> dict[str, str]:
    """Replace many names with one lock-like ending by a wildcard."""
    groups: dict[str, dict[str, str]] = {}
    for pattern, what in patterns.items():
        groups.setdefault(os.path.splitext(pattern)[1], {})[pattern] = what
    short: dict[str, str] = {}
    for ending, group in groups.items():
        if looks_like_a_lock(ending) and len(group) > _MANY:
            short[f"*{ending}"] = counted(len(group), "name")
        else:
            short |= group
    return short


def _one_level_up(rules: _Rules) -> _Rules:
    """Move the rules of the deepest directories to their parents, where several may become one."""
    deepest = max(rule_key.directory.count("/") for rule_key in rules)
    merged: _Rules = {}
    for rule_key, patterns in rules.items():
        if rule_key.directory.count("/") == deepest > 1 and rule_key.depth < MAX_DEPTH and not rule_key.only:
            rule_key = _RuleKey(os.path.dirname(rule_key.directory), rule_key.settings, rule_key.depth + 1)
        merged.setdefault(rule_key, {}).update(patterns)
    return _in_order(merged)


def _rule_lines(rule_key: _RuleKey, patterns: Iterable[tuple[str, str]]) -> Iterator[str]:
    yield f"  - path: {yaml_word(rule_key.directory)}"
    yield "    match:"
    yield from (f"      - {yaml_word(pattern)}  # {printable(what)[:100]}" for pattern, what in patterns)
    if rule_key.depth > 1:
        yield f"    depth: {rule_key.depth}"
    for key, value, comment, is_offered in rule_key.settings:
        line = f"#{key}: {value}" if is_offered else f"{key}: {value}"
        if comment:
            line += f"  # {printable(comment)}"
        yield f"    {line}"
