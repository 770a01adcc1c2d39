"""From the paths that a config names to the directories that are watched: wildcards, and single files."""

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
from reaper.formats.fields import looks_like_a_lock
from reaper.linux import mounts, symlinks
from reaper.model import MAX_DIRECTORIES, Config, Rule, Watch
from reaper.text import pattern_for

PLAIN_PATIENCE = 1.0  # after that, a path with no wildcard is taken for a directory, and its sweep reports the hang

Target = tuple[str, str]  # a directory, and the pattern of the path's own locks in it or "" for all of it


def has_wildcard(path: str) -> bool:
    return "*" in path or "?" in path or "[" in path


class Paths:
    """Each path is looked at in a thread of its own, since any may lie on a hung mount."""

    def __init__(self, config: Config, on_change: Callable[[], None] = lambda: None) -> None:
        self._config, self._on_change = config, on_change
        self._targets: dict[str, list[Target]] = {}
        self._settled: set[str] = set()
        self._looks: dict[str, Call[None]] = {}

    @property
    def may_change(self) -> bool:
        return len(self._settled) < len(self._config.watches)

    def look(self, patience: float) -> None:
        began = time.monotonic()
        hangs = mounts.may_hang(mounts.table().values())
        for watch in self._config.watches:
            earlier = self._looks.get(watch.path)
            if watch.path not in self._settled and (earlier is None or earlier.has_ended()):
                with suppress(OSError):  # short of threads, the path stays as it was
                    self._looks[watch.path] = Call(partial(self._look_at, watch, hangs))
        for path, look in self._looks.items():
            limit = patience if has_wildcard(path) else min(patience, PLAIN_PATIENCE)
            look.has_ended(within=began + limit - time.monotonic())

    def _look_at(self, watch: Watch, hangs: set[str]) -> None:
        path = watch.path
        parent, name = os.path.split(path)
        names_a_lock = ("." in name and looks_like_a_lock(name)) or bool(formats.named(parent, name))
        targets: list[Target] = [(path, "")]
        try:
            if has_wildcard(path) and not os.path.lexists(path):
                found = _directories(parent if names_a_lock else path, hangs)
                targets = [(each, name if names_a_lock else "") for each in found]
            elif names_a_lock or not _may_hang(path, hangs):
                if _is_a_file(path, if_missing=names_a_lock or self._targets.get(path, targets) != targets):
                    targets = [(parent, pattern_for(name))]
                elif not names_a_lock and os.path.exists(path):
                    self._settled.add(path)
            else:
                self._settled.add(path)
        except OSError:  # what we knew stands, or else the sweep of the path as it is written tells why
            targets = self._targets.get(path, targets)
        if self._targets.get(path) != targets:
            self._targets[path] = targets
            self._on_change()

    def config(self) -> Config:
        """In one directory, the rules for single locks come first. A directory's own rules replace a wildcard's."""
        singles: dict[str, list[Rule]] = {}
        whole: dict[str, tuple[Rule, ...]] = {}
        required = set()
        for path, rules, _ in self._config.watches:
            for directory, pattern in self._targets.get(path, [(path, "")])[:MAX_DIRECTORIES]:
                is_literal = directory == path or (directory, pattern) == (
                    os.path.dirname(path),
                    pattern_for(os.path.basename(path)),
                )
                if is_literal:
                    required.add(directory)
                own = singles.setdefault(directory, [])
                if pattern:
                    only_files = is_literal or not has_wildcard(pattern)
                    own += [rule._replace(match=(pattern,), depth=1, only_files=only_files) for rule in rules]
                elif is_literal or directory not in whole:
                    whole[directory] = rules
        watches = (Watch(path, (*own, *whole.get(path, ())), path not in required) for path, own in singles.items())
        fits = [(path, len(targets)) for path, targets in list(self._targets.items())]
        return self._config._replace(
            watches=tuple(watches),
            unmatched=tuple(path for path, count in fits if not count),
            crowded=tuple(path for path, count in fits if count > MAX_DIRECTORIES),
        )


def expanded(config: Config, patience: float) -> Config:
    paths = Paths(config)
    paths.look(patience)
    return paths.config()


def _may_hang(path: str, hangs: set[str]) -> bool:
    real = symlinks.resolve(path, hangs)[0] if hangs else path
    return any(mounts.is_within(real, point) for point in hangs)


def _is_a_file(path: str, if_missing: bool) -> bool:
    try:
        return not stat.S_ISDIR(os.stat(path).st_mode)
    except FileNotFoundError:
        return if_missing


def _directories(pattern: str, hangs: set[str]) -> list[str]:
    """As in a shell, `*` skips hidden names. What may hang is taken on trust, since a watch may turn out missing."""
    found = ["/"]
    for part in filter(None, pattern.split("/")):
        if has_wildcard(part):
            found = [os.path.join(parent, name) for parent in found for name in _fitting(parent, part)]
        else:
            found = [os.path.join(parent, part) for parent in found]
        found = found[: 10 * MAX_DIRECTORIES]
    return [path for path in found if _may_hang(path, hangs) or os.path.isdir(path)]


def _fitting(directory: str, pattern: str) -> list[str]:
    try:
        with os.scandir(directory) as entries:
            names = [entry.name for entry in entries if not entry.is_file(follow_symlinks=False)]
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return []
    return sorted(name for name in names if fnmatchcase(name, pattern) and (name[0] != "." or pattern[0] == "."))
