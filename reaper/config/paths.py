"""Turn the paths in a config, which may have wildcards or name single files, into the directories to watch."""

from __future__ import annotations

import os
import stat
import time
from collections.abc import Callable
from contextlib import suppress
from fnmatch import fnmatchcase
from functools import partial

from reaper import formats
from reaper.background import Call
from reaper.linux import mounts, symlinks
from reaper.model import MAX_DIRECTORIES, Config, Rule, Watch
from reaper.text import pattern_for

PLAIN_PATIENCE = 1.0  # after that, a path with no wildcard is taken for a directory, and its sweep reports the hang

Target = tuple[str, str]  # a directory, and the pattern of the path's own locks in it or "" for all of it


def has_wildcard(path: str) -> bool:
    return "*" in path or "?" in path or "[" in path


class Paths:
    """What a config's paths lead to. Each is resolved in a thread of its own, since any may lie on a hung mount."""

    def __init__(self, config: Config, on_change: Callable[[], None] = lambda: None) -> None:
        self._config = config
        self._on_change = on_change
        self._targets: dict[str, list[Target]] = {}
        self._settled: set[str] = set()  # plain directories, which need not be resolved again
        self._calls: dict[str, Call[None]] = {}

    @property
    def may_change(self) -> bool:
        return len(self._settled) < len(self._config.watches)

    def resolve(self, patience: float) -> None:
        """Resolve each path that may have changed, and wait up to `patience` seconds for the answers."""
        began = time.monotonic()
        slow_mounts = mounts.may_hang(mounts.table().values())
        for watch in self._config.watches:
            earlier = self._calls.get(watch.path)
            if watch.path not in self._settled and (earlier is None or earlier.has_ended()):
                with suppress(OSError):  # short of threads, the path stays as it was
                    self._calls[watch.path] = Call(partial(self._resolve, watch.path, slow_mounts))
        for path, call in self._calls.items():
            limit = patience if has_wildcard(path) else min(patience, PLAIN_PATIENCE)
            call.has_ended(within=began + limit - time.monotonic())

    def _resolve(self, path: str, slow_mounts: set[str]) -> None:
        try:
            targets = self._targets_of(path, slow_mounts)
        except OSError:  # what we knew stands, or else the sweep of the path as it is written tells why
            targets = self._targets.get(path, [(path, "")])
        if self._targets.get(path) != targets:
            self._targets[path] = targets
            self._on_change()

    def _targets_of(self, path: str, slow_mounts: set[str]) -> list[Target]:
        parent, name = os.path.split(path)
        names_a_lock = formats.may_name_one_lock(parent, name)
        if has_wildcard(path) and not os.path.lexists(path):
            if names_a_lock:
                return [(directory, name) for directory in _directories(parent, slow_mounts)]
            return [(directory, "") for directory in _directories(path, slow_mounts)]
        as_a_directory = [(path, "")]
        if not names_a_lock and _may_hang(path, slow_mounts):
            self._settled.add(path)
            return as_a_directory
        was_a_file = self._targets.get(path, as_a_directory) != as_a_directory
        if _is_a_file(path, if_missing=names_a_lock or was_a_file):
            return [(parent, pattern_for(name))]
        if not names_a_lock and os.path.exists(path):
            self._settled.add(path)
        return as_a_directory

    def config(self) -> Config:
        """Return the config with a watch for each directory that its paths lead to.

        In one directory, the rules for single locks come first. A directory's own rules replace a wildcard's.
        """
        lock_rules: dict[str, list[Rule]] = {}
        directory_rules: dict[str, tuple[Rule, ...]] = {}
        required = set()
        for path, rules, _ in self._config.watches:
            parent, name = os.path.split(path)
            for directory, pattern in self._targets.get(path, [(path, "")])[:MAX_DIRECTORIES]:
                is_literal = directory == path or (directory == parent and pattern == pattern_for(name))
                if is_literal:
                    required.add(directory)
                lock_rules.setdefault(directory, [])
                if pattern:
                    only_files = is_literal or not has_wildcard(pattern)
                    for rule in rules:
                        lock_rules[directory].append(rule._replace(match=(pattern,), depth=1, only_files=only_files))
                elif is_literal or directory not in directory_rules:
                    directory_rules[directory] = rules
        watches = []
        for directory, first_rules in lock_rules.items():
            all_rules = (*first_rules, *directory_rules.get(directory, ()))
            watches.append(Watch(directory, all_rules, directory not in required))
        counts = [(path, len(targets)) for path, targets in list(self._targets.items())]
        return self._config._replace(
            watches=tuple(watches),
            unmatched=tuple(path for path, count in counts if not count),
            crowded=tuple(path for path, count in counts if count > MAX_DIRECTORIES),
            is_resolving=any(path not in self._targets for path, _, _ in self._config.watches),
        )


def expanded(config: Config, patience: float) -> Config:
    paths = Paths(config)
    paths.resolve(patience)
    return paths.config()


def _may_hang(path: str, slow_mounts: set[str]) -> bool:
    real = symlinks.resolve(path, slow_mounts)[0] if slow_mounts else path
    return any(mounts.is_within(real, point) for point in slow_mounts)


def _is_a_file(path: str, if_missing: bool) -> bool:
    try:
        return not stat.S_ISDIR(os.stat(path).st_mode)
    except FileNotFoundError:
        return if_missing


def _directories(pattern: str, slow_mounts: set[str]) -> list[str]:
    """Return the directories that fit a pattern. As in a shell, `*` skips hidden names.

    What may hang is taken on trust, since a watch may turn out missing.
    """
    found = ["/"]
    for part in filter(None, pattern.split("/")):
        if has_wildcard(part):
            found = [os.path.join(parent, name) for parent in found for name in _matching_names(parent, part)]
        else:
            found = [os.path.join(parent, part) for parent in found]
        found = found[: 10 * MAX_DIRECTORIES]
    return [path for path in found if _may_hang(path, slow_mounts) or os.path.isdir(path)]


def _matching_names(directory: str, pattern: str) -> list[str]:
    try:
        with os.scandir(directory) as entries:
            names = [entry.name for entry in entries if not entry.is_file(follow_symlinks=False)]
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return []
    return sorted(name for name in names if fnmatchcase(name, pattern) and (name[0] != "." or pattern[0] == "."))
