"""Which rule applies to a name. A lock has one rule, however many watches reach it.

Within a watch, the first rule that fits wins. Among watches, the innermost wins, and the first of equals. The others
leave alone what it matches or excludes.
"""

from __future__ import annotations

import os
import time
from collections.abc import Iterator, Sequence
from functools import lru_cache

from reaper import formats
from reaper.background import shared_lock
from reaper.compat import NamedTuple
from reaper.linux import mounts
from reaper.linux.directory import Directory
from reaper.linux.mounts import Origin
from reaper.model import Config, Rule, Watch
from reaper.text import pattern_for
from reaper.watches import real_paths

Rules = tuple[Rule, ...]
_layout_lock = shared_lock()
os.register_at_fork(before=_layout_lock.acquire, after_in_parent=_layout_lock.release)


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
    with _layout_lock:
        layout = _layout_at(paths, int(time.monotonic()))
    # The caller depends on its own mounts anyway, so it waits for them however slow they are.
    late = [lookup for lookup in layout.late if lookup.needs_only_the_mounts_of(near)]
    if not late:
        return layout
    for lookup in late:
        lookup.run()
    with _layout_lock:
        _layout_at.cache_clear()
        return _layout_at(paths, int(time.monotonic()))


@lru_cache(maxsize=1)
def _layout_at(paths: tuple[str, ...], second: int) -> _Layout:
    table = mounts.table().values()
    real, late = real_paths.resolve(paths, table)
    layout = _Layout({}, {}, {}, late)
    for number, path in enumerate(paths):
        device, inside = mounts.origin(real[path], table)
        layout.origins[path] = device, inside
        layout.rooted.setdefault((device, inside), []).append(number)
        parent, _, name = inside.rpartition("/")
        layout.roots_in.setdefault((device, parent or "/"), []).append(name)
    return layout


class Overlaps:
    """The other watches, as one watch meets them."""

    def __init__(self, watch: Watch, config: Config, root: Directory) -> None:
        self._watch = watch
        self._watches = config.watches
        self._root = root
        self._layout = _layout(config, root.real) if len(config.watches) > 1 else None

    def rules_in(self, directory: Directory, rules: Rules) -> Rules:
        if not self._layout or self._watch.path not in self._layout.origins:
            return rules
        taken = []
        for other in map(self._watches.__getitem__, self._layout.rooted.get(directory.origin, ())):
            if other.path != self._watch.path:
                above = directory.depth - 1
                for rule in other.rules:
                    taken.append(Rule(rule.match + rule.exclude, depth=rule.depth + above, is_anothers=True))
            elif directory is self._root:
                break  # the rest are its equals, and come later
        # A watched directory is never a lock, whatever its name.
        roots = [pattern_for(name) for name in self._layout.roots_in.get(directory.origin, ()) if rule_for(rules, name)]
        if roots:
            taken.append(Rule(tuple(roots), is_anothers=True))
        return (*taken, *rules)


class Located(NamedTuple):
    """A lock's watch and rule. One that no rule covers gets a watch of its own, on its directory."""

    config: Config
    watch: Watch
    rule: Rule
    parents: tuple[str, ...]  # the directories between the watch and the lock
    name: str
    why_unwatched: str = ""

    @property
    def relative(self) -> str:
        return "/".join([*self.parents, self.name])

    @property
    def path(self) -> str:
        return os.path.join(self.watch.path, self.relative)


def locate(config: Config, directory: str, name: str, default: Rule) -> Located:
    why_unwatched = ""
    is_excluded = default.excludes(name)
    for watch, root, parents in _watches_above(config, directory):
        rule = _rule_in(watch, root, parents, name)
        if isinstance(rule, Rule):
            return Located(config, watch, rule, parents, name)
        parts = (*parents, name)
        is_excluded = any(other.excludes(part) for other in watch.rules for part in parts[: other.depth])
        if is_excluded or not why_unwatched:
            why_unwatched = rule
        if is_excluded:
            break
    if not why_unwatched:
        why_unwatched = "no watch covers its directory" if config.file or config.watches else "there is no config"
    rule = default._replace(match=(pattern_for(name),), exclude=(), is_excluded=is_excluded)
    return Located(config._replace(watches=()), Watch(directory, (rule,)), rule, (), name, why_unwatched)


def _watches_above(config: Config, directory: str) -> Iterator[tuple[Watch, str, tuple[str, ...]]]:
    """Yield each, the innermost first, with its path within its file system and the directories on the way down."""
    if not config.watches:
        return
    real = os.path.realpath(directory)
    roots = origins(config, near=real)
    device, inside = mounts.origin(real, mounts.table().values())
    for watch in sorted(config.watches, key=lambda watch: -len(roots[watch.path][1])):
        root_device, root = roots[watch.path]
        if root_device == device and mounts.is_within(inside, root):
            yield watch, root, _parts_below(root, inside)


def _parts_below(root: str, path: str) -> tuple[str, ...]:
    return tuple(filter(None, path.removeprefix(root).split("/")))


def is_a_watch(config: Config, path: str) -> bool:
    return mounts.origin(os.path.realpath(path), mounts.table().values()) in origins(config).values()


def reaching(config: Config, directories: Sequence[str]) -> tuple[dict[str, list[str]], list[str]]:
    """Return the parts of each watch that lie in these directories, and those directories that no watch covers."""
    parts: dict[str, list[str]] = {}
    unwatched = []
    table = mounts.table().values()
    roots = origins(config)
    real, _ = real_paths.resolve(directories, table)
    for directory in directories:
        device, inside = mounts.origin(real[directory], table)
        is_covered = False
        for watch in config.watches:
            root_device, root = roots[watch.path]
            below = _parts_below(root, inside)
            if root_device == device and mounts.is_within(inside, root):
                if any(rule.depth > len(below) for rule in watch.rules) or rule_for(watch.rules, below[0]):
                    parts.setdefault(watch.path, []).append(os.path.join(watch.path, *below))
                    is_covered = True
            elif mounts.is_within(watch.path, directory) or (root_device == device and mounts.is_within(root, inside)):
                parts.setdefault(watch.path, []).append(watch.path)
        if not is_covered:
            unwatched.append(directory)
    return parts, unwatched


def _rule_in(watch: Watch, root: str, parents: Sequence[str], name: str) -> Rule | str:
    """Return the watch's rule for that lock, or why it has none."""
    rules = watch.rules
    for depth, parent in enumerate(parents, 1):
        if rule_for(rules, parent) or formats.protection(os.path.join(root, *parents[: depth - 1]), parent):
            return f"it lies inside {parent}, which is itself a lock or protected"
        rules = rules_below(rules, depth, parent)
    if rule := rule_for(rules, name):
        return rule
    if not rules:
        return f"the watch on {watch.path} does not reach it: it needs `depth: {len(parents) + 1}`, and no exclude"
    if any(rule.excludes(name) for rule in rules):
        return f"the watch on {watch.path} excludes it"
    patterns = " ".join(pattern for rule in rules for pattern in rule.match)
    return f"its name fits no pattern of the watch on {watch.path} ({patterns}); add one to `match`"
