"""Find the real paths of the watches, and wait only a moment for a network mount, which may hang."""

from __future__ import annotations

import os
import time
from collections.abc import Collection, Iterable
from contextlib import suppress

from reaper.background import Call
from reaper.linux import mounts, symlinks
from reaper.linux.mounts import Mount

_PATIENCE = 0.5

Points = frozenset[str]  # mount points


class Lookup:
    """Follows the symlinks of some paths that all lead through the same network mounts, and enters no other."""

    def __init__(self, entered: Points) -> None:
        self._entered = entered
        self._paths: list[str] = []
        self._avoided: Points = frozenset()
        self._call: Call[None] | None = None
        self._deadline = 0.0
        self._is_fresh = False
        self.real: dict[str, str] = {}  # while a mount hangs, its last answers stand

    def begin(self, paths: list[str], avoided: Points) -> None:
        """In a thread, unless the last one still hangs."""
        self._paths = paths
        self._avoided = avoided
        if self._call and not self._call.has_ended():
            return
        self._is_fresh = False
        self._deadline = time.monotonic() + _PATIENCE
        with suppress(OSError):  # short of threads, it counts as late
            self._call = Call(self.run)

    def run(self) -> None:
        for path in self._paths:
            self.real[path] = _real_path(path, self._avoided)
        self._is_fresh = True

    def answers_in_time(self) -> bool:
        if self._call:
            self._call.has_ended(within=self._deadline - time.monotonic())
        return self._is_fresh

    def needs_only_the_mounts_of(self, real_path: str) -> bool:
        return all(mounts.is_within(real_path, point) for point in self._entered)


_lookups: dict[Points, Lookup] = {}
os.register_at_fork(after_in_child=_lookups.clear)  # their threads are no more


def resolve(paths: Iterable[str], table: Collection[Mount]) -> tuple[dict[str, str], list[Lookup]]:
    """Each real path, and the lookups that were late. Past a mount that has never answered, a path goes by name."""
    hangs = frozenset(mounts.may_hang(table))
    # A link in /proc, as to a container's root, does not lead where it says.
    remote = hangs - {mount.point for mount in table if mount.type in mounts.KERNEL_TYPES}
    real = {path: _real_path(path, hangs) for path in paths}
    entered: dict[str, Points] = dict.fromkeys(real, frozenset())
    late = []
    while groups := _needing_more_mounts(real, entered, remote):  # a link on one mount may lead to another
        for points, group in groups.items():
            _lookups.setdefault(points, Lookup(points)).begin(group, hangs - points)
        for points, group in groups.items():
            lookup = _lookups[points]
            if not lookup.answers_in_time():
                late.append(lookup)
            for path in group:
                real[path] = lookup.real.get(path, real[path])
                entered[path] = points
    return real, late


def _needing_more_mounts(real: dict[str, str], entered: dict[str, Points], remote: Points) -> dict[Points, list[str]]:
    groups: dict[Points, list[str]] = {}
    for path, so_far in real.items():
        needed = entered[path] | {point for point in remote if mounts.is_within(so_far, point)}
        if needed != entered[path]:
            groups.setdefault(needed, []).append(path)
    return groups


def _real_path(path: str, avoided: Points) -> str:
    """A watch that root refuses to follow must not take the locks there from another."""
    real, owners = symlinks.resolve(path, avoided)
    if owners - {0} and not any(mounts.is_within(real, point) for point in avoided):
        with suppress(OSError):
            return path if symlinks.steering(owners, os.stat(real)) else real
    return real
