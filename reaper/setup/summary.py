"""Say in a few lines what `reaper setup` will watch, what it leaves out, and what has changed."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from reaper.setup import found_rules, job_rules, other_rules
from reaper.setup.config_text import LeftOut, SuggestedRule
from reaper.text import counted

_MOST_LINES = 20  # of one list
_MOST_NAMES = 3  # on one line
_WIDEST_COLUMN = 44
_WHY_DROPPED = "cron no longer runs its job, its directory has gone, or your rules cover it"
_ONLY_COUNTED = {
    job_rules.NO_LOCK: ("job", "with no lock; `reaper cron` shows how to add one"),
    job_rules.UNKNOWN_LOCK: ("job", "whose lock, if there is one, is not known; `reaper cron` says why"),
    other_rules.WATCHED_ALREADY: ("lock", "that your own rules watch"),
    found_rules.BLOCKS_NOBODY: ("flock file", "that cannot go stale"),
    found_rules.KERNEL_LOCK: ("kernel lock", "that cannot go stale"),
}


def of_rules(rules: Sequence[SuggestedRule]) -> Iterator[str]:
    of_jobs = [rule for rule in rules if rule.is_job_lock]
    others = [rule.lock for rule in rules if not rule.is_job_lock]
    if of_jobs:
        yield f"To watch, {counted(len(of_jobs), 'lock')} of cron jobs:"
        yield from _columns([(rule.lock, _effect(rule)) for rule in of_jobs])
    if others:
        yield f"To watch, {counted(len(others), 'other lock')}, freed only if known to be a dead process's:"
        yield f"  {_some(others)}"
    if not rules:
        yield "Found no lock that needs a rule."


def of_changes(before: Sequence[SuggestedRule], after: Sequence[SuggestedRule]) -> Iterator[str]:
    old = {rule.lock: rule for rule in before}
    new = {rule.lock: rule for rule in after}
    rows = [(f"- {lock}", _WHY_DROPPED) for lock in old if lock not in new]
    for lock, rule in new.items():
        if lock not in old:
            rows.append((f"+ {lock}", _effect(rule)))
        elif rule.keys != old[lock].keys:
            rows.append((f"~ {lock}", f"{_effect(rule)} (was: {_effect(old[lock])})"))
    if rows:
        yield f"Changes, after which there are rules for {counted(len(after), 'lock')}:"
        yield from _columns(rows)
    else:
        yield f"The rules for {counted(len(after), 'lock')} stay as they are."


def of_left_out(left_out: Sequence[LeftOut]) -> Iterator[str]:
    by_reason: dict[str, list[str]] = {}
    for what, why in left_out:
        by_reason.setdefault(why, []).append(what)
    lines = []
    for why, names in by_reason.items():
        if why in _ONLY_COUNTED:
            noun, rest = _ONLY_COUNTED[why]
            lines.append(f"  {counted(len(names), noun)} {rest}")
        else:
            lines.append(f"  {_some(names)}: {why}")
    if lines:
        yield "Left out:"
        yield from _shortened(lines)


def _effect(rule: SuggestedRule) -> str:
    keys = rule.keys
    if keys.get("format") == "flock":
        effect = "a flock, which frees itself"
    elif "dry_run" in keys:
        effect = "only reported"
    elif rule.is_job_lock and ("format" in keys or "owner" in keys):
        effect = "freed after a crash"
    else:
        effect = "freed if it is known to be a dead process's"
    if "expect_every" in keys:
        return f"{effect}; alarm after {keys['expect_every']} without a run"
    return f"{effect}; no alarm for missed runs" if rule.is_job_lock else effect


def _columns(rows: list[tuple[str, str]]) -> list[str]:
    width = min(max(len(left) for left, _ in rows), _WIDEST_COLUMN)
    return _shortened([f"  {left:<{width}}  {right}" for left, right in rows])


def _shortened(lines: list[str]) -> list[str]:
    if len(lines) <= _MOST_LINES + 1:
        return lines
    return [*lines[:_MOST_LINES], f"  and {len(lines) - _MOST_LINES} more"]


def _some(names: list[str]) -> str:
    shown = ", ".join(names[:_MOST_NAMES])
    return f"{shown} and {len(names) - _MOST_NAMES} more" if names[_MOST_NAMES:] else shown
