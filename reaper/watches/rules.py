"""Which rule applies to a name. A lock has one rule, however many watches reach it.

Within a watch, the first rule that fits wins. Among watches, the innermost wins, and the first of equals. The others
leave alone what it matches or excludes.
"""

from __future__ import annotations

import os
import time
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from reaper import formats
from reaper.background import shared_lock
from reaper.linux import mounts
from reaper.linux.directory import Directory
from reaper.linux.mounts import Origin
from reaper.model import Config, Rule, Watch
from reaper.text import pattern_for
from reaper.watches import real_paths

Rules = tuple[Rule, ...]
_one_at_a_time = shared_lock()
os.register_at_fork(before=_one_at_a_time.acquire, after_in_parent=_one_at_a_time.release)


def rule_for(rules: Sequence[Rule], name: str) -> Rule | None:
    for rule in rules:
        if rule.fits(name):
            return None if rule.is_anothers else rule
    return None


def is_anothers(rules: Sequence[Rule], name: str) -> bool:
    return any(rule.is_anothers and rule.fits(name) for rule in rules)


def rules_below(rules: Sequence[Rule], depth: int, name: str) -> Rules:
    """The rules that reach into a subdirectory. None reach into a lock."""
    below = tuple(rule for rule in rules if rule.depth > depth and not rule.excludes(name))
    ours = any(not rule.is_anothers for rule in below)
    return below if ours and not any(rule.fits(name) for rule in rules) else ()


class _Layout(NamedTuple):
    origins: dict[str, Origin]  # where each watch really is, by its path
    rooted: dict[Origin, list[int]]  # the numbers of the watches that start there
    roots_in: dict[Origin, list[str]]  # the names of those that start just below
    late: list[real_paths.Lookup]  # those that have not answered in time


def origins(config: Config, near: str = "/") -> dict[str, Origin]:
    return _layout(config, near).origins


def _layout(config: Config, near: str) -> _Layout:
    """All sweeps of the same second share the answer. `near` is the real path of the directory in question."""
    paths = tuple(watch.path for watch in config.watches)
    with _one_at_a_time:
        layout = _layout_at(paths, int(time.monotonic()))
    # The caller depends on its own mounts anyway, so it waits for them however slow they are.
    late = [lookup for lookup in layout.late if lookup.needs_only_the_mounts_of(near)]
    if not late:
        return layout
    for lookup in late:
        lookup.run()
    with _one_at_a_time:
        _layout_at.cache_clear()
        return _layout_at(paths, int(time.monotonic()))


@lru_cache(maxsize=1)
def _layout_at(paths: tuple[str, ...], second: int) -> _Layout:
    table = mounts.table().values()
    real, late = real_paths.resolve(paths, table)
    layout = _Layout({}, {}, {}, late)
    for number, path in enumerate(paths):
        device, inside = layout.origins[path] = mounts.origin(real[path], table)
        layout.rooted.setdefault((device, inside), []).append(number)
        parent, _, name = inside.rpartition("/")
        layout.roots_in.setdefault((device, parent or "/"), []).append(name)
    return layout


class Overlaps:
    """The other watches, as one watch meets them."""

    def __init__(self, watch: Watch, config: Config, root: Directory) -> None:
        self._watch, self._watches, self._root = watch, config.watches, root
        self._layout = _layout(config, root.real) if len(config.watches) > 1 else None

    def rules_in(self, directory: Directory, rules: Rules) -> Rules:
        if not self._layout or self._watch.path not in self._layout.origins:
            return rules
        taken = []
        for other in map(self._watches.__getitem__, self._layout.rooted.get(directory.origin, ())):
            if other.path != self._watch.path:
                above = directory.depth - 1
                taken += [Rule(r.match + r.exclude, depth=r.depth + above, is_anothers=True) for r in other.rules]
            elif directory is self._root:
                break  # the rest are its equals, and come later
        # A watched directory is never a lock, whatever its name.
        roots = [pattern_for(name) for name in self._layout.roots_in.get(directory.origin, ()) if rule_for(rules, name)]
        if roots:
            taken.append(Rule(tuple(roots), is_anothers=True))
        return (*taken, *rules)


class Located(NamedTuple):
    """How to sweep one lock."""

    config: Config
    watch: Watch
    relative: str
    uncovered: str = ""  # why no rule applies, if none does


def locate(config: Config, directory: str, name: str, default: Rule) -> Located:
    uncovered, excluded = "", default.excludes(name)
    real = os.path.realpath(directory) if config.watches else directory
    roots = origins(config, near=real) if config.watches else {}
    device, inside = mounts.origin(real, mounts.table().values()) if roots else (0, "")
    for watch in sorted(config.watches, key=lambda watch: -len(roots[watch.path][1])):
        if roots[watch.path][0] == device and mounts.is_within(inside, root := roots[watch.path][1]):
            parts = [*filter(None, inside.removeprefix(root).split("/")), name]
            why = _why_uncovered(watch, root, parts[:-1], name)
            if not why:
                return Located(config, watch, "/".join(parts))
            excluded = any(rule.excludes(part) for rule in watch.rules for part in parts[: rule.depth])
            uncovered = why if excluded else uncovered or why
            if excluded:
                break
    uncovered = uncovered or ("no watch covers its directory" if config.file or roots else "there is no config")
    rule = default._replace(match=(pattern_for(name),), exclude=(), is_excluded=excluded)
    return Located(config._replace(watches=()), Watch(directory, (rule,)), name, uncovered)


def reaching(config: Config, directories: Sequence[str]) -> tuple[dict[str, list[str]], list[str]]:
    """The parts of each watch that lie in these directories, and those directories that no watch covers."""
    parts: dict[str, list[str]] = {}
    unwatched, table, roots = [], mounts.table().values(), origins(config)
    real, _ = real_paths.resolve(directories, table)
    for directory in directories:
        device, inside = mounts.origin(real[directory], table)
        is_covered = False
        for watch in config.watches:
            root_device, root = roots[watch.path]
            below = [*filter(None, inside.removeprefix(root).split("/"))]
            if root_device == device and mounts.is_within(inside, root):
                if any(rule.depth > len(below) for rule in watch.rules) or rule_for(watch.rules, below[0]):
                    parts.setdefault(watch.path, []).append(os.path.join(watch.path, *below))
                    is_covered = True
            elif mounts.is_within(watch.path, directory) or (root_device == device and mounts.is_within(root, inside)):
                parts.setdefault(watch.path, []).append(watch.path)
        if not is_covered:
            unwatched.append(directory)
    return parts, unwatched


def _why_uncovered(watch: Watch, root: str, parents: list[str], name: str) -> str:
    rules = watch.rules
    for depth, parent in enumerate(parents, 1):
        if rule_for(rules, parent) or formats.protection(os.path.join(root, *parents[: depth - 1]), parent):
            return f"it lies inside {parent}, which is itself a lock or protected"
        rules = rules_below(rules, depth, parent)
    if rule_for(rules, name):
        return ""
    if not rules:
        return f"the watch on {watch.path} does not reach it: it needs `depth: {len(parents) + 1}`, and no exclude"
    if any(rule.excludes(name) for rule in rules):
        return f"the watch on {watch.path} excludes it"
    patterns = " ".join(pattern for rule in rules for pattern in rule.match)
    return f"its name fits no pattern of the watch on {watch.path} ({patterns}); add one to `match`"
