"""Which rule applies to a name. A lock has one rule, however many watches reach it.

Within a watch, the first rule that fits wins. Among watches, the innermost wins, and the first of equals. The others
leave alone what it matches or excludes.
"""

import time
from collections.abc import Sequence
from functools import lru_cache

from reaper.linux import mounts, symlinks
from reaper.linux.directory import Directory
from reaper.linux.mounts import Origin
from reaper.model import Config, Rule, Watch
from reaper.text import pattern_for

Rules = tuple[Rule, ...]
_ELSEWHERE = "another watch"  # as the source of a rule that only marks names as not ours


def rule_for(rules: Sequence[Rule], name: str) -> Rule | None:
    for rule in rules:
        if rule.fits(name):
            return None if rule.source is _ELSEWHERE else rule
    return None


def rules_below(rules: Sequence[Rule], depth: int, name: str) -> Rules:
    """The rules that reach into a subdirectory. None reach into a lock."""
    below = tuple(rule for rule in rules if rule.depth > depth and not rule.excludes(name))
    ours = any(rule.source is not _ELSEWHERE for rule in below)
    return below if ours and not any(rule.fits(name) for rule in rules) else ()


def origins(config: Config) -> dict[str, Origin]:
    """Where each watch really is, by its path. All sweeps of the same second share the answer."""
    return _origins(tuple(watch.path for watch in config.watches), int(time.monotonic()))


@lru_cache(maxsize=1)
def _origins(paths: tuple[str, ...], second: int) -> dict[str, Origin]:
    table = mounts.table().values()
    hangs = {mount.point for mount in table if mount.network} - {"/"}  # one watch must not wait for another's mount
    return {path: mounts.origin(symlinks.resolve(path, hangs)[0], table) for path in paths}


class Overlaps:
    """The other watches, as one watch meets them."""

    def __init__(self, watch: Watch, config: Config, root: Directory) -> None:
        self._rooted: dict[Origin, list[Watch]] = {}
        self._roots_in: dict[Origin, list[str]] = {}
        if len(config.watches) < 2 or watch.path not in origins(config):
            return
        known, earlier = origins(config), True
        for other in config.watches:
            device, path = origin = known[other.path]
            earlier = earlier and other.path != watch.path
            if other.path != watch.path and (earlier or origin != root.origin):
                self._rooted.setdefault(origin, []).append(other)
                parent, _, name = path.rpartition("/")
                self._roots_in.setdefault((device, parent or "/"), []).append(name)

    def rules_in(self, directory: Directory, rules: Rules) -> Rules:
        if not self._rooted:
            return rules
        taken = [
            Rule(rule.match + rule.exclude, depth=rule.depth + directory.depth - 1, source=_ELSEWHERE)
            for watch in self._rooted.get(directory.origin, ())
            for rule in watch.rules
        ]
        # A watched directory is never a lock, whatever its name.
        roots = [pattern_for(name) for name in self._roots_in.get(directory.origin, ()) if rule_for(rules, name)]
        return (*taken, *[Rule(tuple(roots), source=_ELSEWHERE)] * bool(roots), *rules)
