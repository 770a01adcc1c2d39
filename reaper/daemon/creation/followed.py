"""The directories of one watch whose creations are tracked."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import TypeVar

from reaper.linux import snapshots
from reaper.linux.directory import Directory
from reaper.model import Rule
from reaper.watches.rules import rule_for

MAX_TRACKED = 10_000
_T = TypeVar("_T")


class Followed:
    def __init__(self, root: str) -> None:
        self._root = root
        self.directories: dict[str, tuple[str, tuple[Rule, ...]]] = {}  # prefix and rules, by handle or NFS path
        self.skew = 0.0  # the file server's clock less ours

    def locate(self, directory: str, name: str) -> tuple[str, Rule] | None:
        prefix, rules = self.directories.get(directory, ("", ()))
        rule = rule_for(rules, name)
        return (prefix + name, rule) if rule and rule.owner == "creator" else None

    @contextmanager
    def directory_of(self, path: str) -> Iterator[tuple[Directory, str]]:
        *parents, name = path.removeprefix(self._root).lstrip("/").split("/")
        with ExitStack() as stack:
            directory = stack.enter_context(Directory.open(self._root))
            for parent in parents:
                child = directory.child(parent)
                if child is None:
                    raise FileNotFoundError(path)
                directory = stack.enter_context(child)
            directory.refresh()
            yield directory, name

    @contextmanager
    def pinned(self, path: str) -> Iterator[tuple[Directory, str, snapshots.Pin]]:
        with self.directory_of(path) as (directory, name):
            pin = snapshots.pin(directory.fd, name, directory.count_links)
            with pin:
                yield directory, name, pin


def remember(table: dict[str, _T], path: str, value: _T) -> None:
    if len(table) >= MAX_TRACKED:
        table.clear()  # costs an attribution, or leaves a record to the sweep
    table[path] = value
