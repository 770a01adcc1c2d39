"""Write suggested rules as a YAML config, and read that text back. It is safe as it is, and it always loads."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator, Sequence

from reaper.compat import NamedTuple
from reaper.config import MAX_BYTES, MAX_RULES
from reaper.config.keys import MAX_DEPTH
from reaper.formats.fields import looks_like_a_lock
from reaper.text import counted, printable, yaml_word

_MANY = 20  # names with one ending in one directory, past which a wildcard is easier to read
_MAX_PATTERNS = 100  # in one rule
_MAX_LEFT_OUT = 50
_MAX_PATTERN_LENGTH = 255
_OF_JOBS = "  # The locks that cron jobs take."
_OF_A_SCAN = "  # Files that a scan found."
_OWN_DEFAULTS = """\
# Each of these, if it came from the main file's defaults, could remove a file on a guess or raise a false alarm.
defaults: {depth: 1, format: auto, owner: auto, ttl: none, ownerless_ttl: none, expect_every: none}"""
_QUOTED = r'"((?:[^"\\]|\\.)*)"'


class Setting(NamedTuple):
    key: str
    value: str
    comment: str = ""
    is_commented_out: bool = False


FLOCK = Setting("format", "flock", "never removed, but a holder that is stopped is reported")
KEEP = Setting("if_alive", "keep", "also past a time limit that the lock itself records")


class SuggestedRule(NamedTuple):
    """The rule that one lock should have."""

    path: str  # a pattern for its directory
    pattern: str
    what: str  # the lock is, for a comment
    settings: tuple[Setting, ...]
    is_job_lock: bool = False  # then it may declare a lock, so it must never be widened to other names
    depth: int = 1

    @property
    def keys(self) -> dict[str, str]:
        """Those that are in force."""
        return {setting.key: setting.value for setting in self.settings if not setting.is_commented_out}

    @property
    def lock(self) -> str:
        """Its path, without the brackets that stand around a single character."""
        return re.sub(r"\[(.)\]", r"\1", os.path.join(self.path, self.pattern))


class LeftOut(NamedTuple):
    what: str  # a lock, or the place of a job
    why: str


class _RuleKey(NamedTuple):
    """What the found locks that share one rule have in common."""

    directory: str
    settings: tuple[Setting, ...]
    depth: int


_Rules = dict[_RuleKey, dict[str, str]]  # each pattern, and what it is


def config(suggestions: Sequence[SuggestedRule], left_out: Sequence[LeftOut], rules_in_use: int) -> Iterator[str]:
    """Yield the config's text, with what is left out as comments at its end."""
    notes = [f"a name in {rule.path} that is too long" for rule in suggestions if not _fits_a_config(rule)]
    notes += [f"{what}: {why}" for what, why in left_out]
    max_rules = max(MAX_RULES - rules_in_use, 1)
    may_widen = not rules_in_use  # a wider rule could take over a name that another rule matches or excludes
    texts = _rule_texts(list(filter(_fits_a_config, suggestions)), max_rules, may_widen)
    yield f"{_OWN_DEFAULTS}\nwatch:" if texts else "watch: []"
    room = MAX_BYTES * 3 // 4
    for number, text in enumerate(texts):
        room -= len(text.encode()) + 1
        if number >= max_rules or room < 0:
            notes.insert(0, f"{counted(len(texts) - number, 'more rule')}, for which a config has no room")
            break
        yield text
    if notes:
        yield from ("", "# Left out:")
        yield from (f"# {printable(line)[:250]}" for line in notes[:_MAX_LEFT_OUT])
    if notes[_MAX_LEFT_OUT:]:
        yield f"# and {len(notes) - _MAX_LEFT_OUT} more"


def rules_in(text: str) -> list[SuggestedRule]:
    """Read what `config` has written, with its comments, which a YAML parser would drop."""
    rules = []
    for section, is_job_lock in zip(text.split(f"\n{_OF_A_SCAN}\n"), (True, False)):
        for block in re.split(r"(?m)^  - path: ", section)[1:]:
            path = _unquoted(re.findall(_QUOTED, block)[0])
            lines = re.findall(r"(?m)^    (#?)(\w+): (\S+)(?:  # (.*))?$", block)
            depth = next((int(value) for _, key, value, _ in lines if key == "depth"), 1)
            settings = tuple(Setting(key, value, why, bool(mark)) for mark, key, value, why in lines if key != "depth")
            for pattern, what in re.findall(rf"(?m)^      - {_QUOTED}  # (.*)$", block):
                rules.append(SuggestedRule(path, _unquoted(pattern), what, settings, is_job_lock, depth))
    return rules


def _unquoted(text: str) -> str:
    return text.encode().decode("unicode_escape")


def _fits_a_config(suggestion: SuggestedRule) -> bool:
    return 0 < len(suggestion.pattern) <= _MAX_PATTERN_LENGTH


def _rule_texts(suggestions: list[SuggestedRule], max_rules: int, may_widen: bool) -> list[str]:
    """The first rule that fits wins, so those of jobs come before any with a wildcard."""
    of_jobs = [
        _rule_text(_RuleKey(rule.path, rule.settings, rule.depth), [(rule.pattern, rule.what)])
        for rule in suggestions
        if rule.is_job_lock
    ]
    rules = _in_order(_grouped(rule for rule in suggestions if not rule.is_job_lock), may_widen)
    while may_widen and len(rules) > max_rules // 2:
        merged = _one_level_up(rules)
        if merged == rules:
            break
        rules = merged
    of_a_scan = [
        _rule_text(rule_key, list(patterns.items())[start : start + _MAX_PATTERNS])
        for rule_key, patterns in rules.items()
        for start in range(0, len(patterns), _MAX_PATTERNS)
    ]
    for heading, texts in ((_OF_JOBS, of_jobs), (_OF_A_SCAN, of_a_scan)):
        if texts:
            texts[0] = f"{heading}\n{texts[0]}"
    return of_jobs + of_a_scan


def _grouped(suggestions: Iterable[SuggestedRule]) -> _Rules:
    rules: _Rules = {}
    for suggestion in sorted(suggestions):
        rule_key = _RuleKey(suggestion.path, suggestion.settings, suggestion.depth)
        rules.setdefault(rule_key, {})[suggestion.pattern] = suggestion.what
    return rules


def _in_order(rules: _Rules, may_widen: bool) -> _Rules:
    """Sort the rules. The first that fits wins, so one that never removes comes first, and a `*.ending` last."""
    short = {rule_key: _by_ending(patterns) if may_widen else patterns for rule_key, patterns in rules.items()}

    def rank(rule_key: _RuleKey) -> tuple[str, bool, bool]:
        never_removes = any(
            (setting.key, setting.value) in (("format", "flock"), ("dry_run", "true")) for setting in rule_key.settings
        )
        fits_any_name = any(pattern.startswith("*") for pattern in short[rule_key])
        return rule_key.directory, fits_any_name, not never_removes

    return {rule_key: short[rule_key] for rule_key in sorted(rules, key=rank)}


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
        if rule_key.directory.count("/") == deepest > 1 and rule_key.depth < MAX_DEPTH:
            rule_key = _RuleKey(os.path.dirname(rule_key.directory), rule_key.settings, rule_key.depth + 1)
        merged.setdefault(rule_key, {}).update(patterns)
    return _in_order(merged, may_widen=True)


def _rule_text(rule_key: _RuleKey, patterns: Iterable[tuple[str, str]]) -> str:
    lines = [f"  - path: {yaml_word(rule_key.directory)}", "    match:"]
    if re.search(r"\[\w\][^/]*$", rule_key.directory):
        lines[0] += "  # with the brackets, it is no alarm if the directory is missing"
    lines += [f"      - {yaml_word(pattern)}  # {printable(what)[:100]}" for pattern, what in patterns]
    if rule_key.depth > 1:
        lines.append(f"    depth: {rule_key.depth}")
    for key, value, comment, is_commented_out in rule_key.settings:
        line = f"#{key}: {value}" if is_commented_out else f"{key}: {value}"
        if comment:
            line += f"  # {printable(comment)}"
        lines.append(f"    {line}")
    return "\n".join(lines)
