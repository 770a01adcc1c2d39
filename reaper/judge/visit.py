"""The evidence that all locks of a watch share during one visit: the clock, the other hosts, and any pause."""

from __future__ import annotations

import os
import stat
import time
from collections.abc import Callable
from math import inf

from reaper.compat import cached_property
from reaper.judge import records
from reaper.judge.history import OUTAGE, WatchHistory
from reaper.judge.sharing import BEACON, Hosts, Sharing
from reaper.linux import kernel_locks
from reaper.linux.directory import Directory
from reaper.model import PAUSE, Config, Rule, Watch

EVERYONE = 0  # as a pauser: root, whose PAUSE counts for every lock
_TIME_PER_ENTRY = 50e-6  # listing a large directory is no outage


class Visit:
    def __init__(
        self,
        root: Directory,
        watch: Watch,
        config: Config,
        server_time: Callable[[Visit], float | None],
        history: WatchHistory | None,
        hurried: bool,
    ) -> None:
        """A `hurried` visit skips the kernel's slow table of locks. A removal tests for a kernel lock anyway."""
        self.root, self.watch, self.history, self.hurried = root, watch, history, hurried
        self.problems: list[str] = []
        self.paused = False
        self.next_resume = inf  # in seconds, when the first of the pauses that we have met ends
        self._paused_by_config = bool(config.file and _is_paused_beside(config.file))
        self._sharings: dict[tuple[bool | None, int | None], Sharing] = {}
        history, entered = history or WatchHistory(), root.opened_at
        if history.beacon_names is None:
            history.beacon_names = [name for name in root.listing if name.startswith(BEACON)]
            entered += len(root.listing) * _TIME_PER_ENTRY
        self.hosts = Hosts(root, watch.rules, config.host_aliases, history.beacon_names)
        trusted = {beacon.name for beacon in self.hosts.beacons}
        if ignored := [name for name in history.beacon_names if name not in trusted and root.lstat(name)]:
            self.problems.append(f"{min(ignored)} is not a trusted beacon, so it counts only for its owner's locks")
        self.began = time.monotonic()
        # By the clock that stamps the locks, and fixed for the visit: a stall later on must not age any lock.
        self.now = server_time(self) if self.hosts.shared or root.network else time.time()
        self.skew = 0.0 if self.now is None else self.now - time.time()
        if time.monotonic() - entered > OUTAGE:
            history.note_outage()
        self.since_outage = history.since_outage(self.now, self.began)

    def clock(self) -> float:
        return time.time() + self.skew

    @cached_property
    def kernel_locks(self) -> kernel_locks.Table:
        return kernel_locks.Table()

    def sharing(self, rule: Rule, lock_uid: int) -> Sharing:
        key = rule.shared, lock_uid if self.root.sticky else None
        if key not in self._sharings:
            self._sharings[key] = self.hosts.sharing(rule, lock_uid, self.now)
        return self._sharings[key]

    def _has_ended(self, directory: Directory, name: str) -> bool:
        left = inf if self.now is None else records.pause_ends(directory, name) - self.now
        self.next_resume = min(self.next_resume, left if left > 0 else inf)
        return left <= 0

    def is_pause(self, directory: Directory, name: str, lock_uid: int | None) -> bool:
        """Whether that file is there and in force: for this user's lock, or with None, for its own user's."""
        info = directory.lstat(name)
        if not info or not directory.trusts(info, info.st_uid if lock_uid is None else lock_uid):
            return False
        return not self._has_ended(directory, name)

    def pausers(self, directory: Directory) -> set[int]:
        """The users whose locks a PAUSE file protects in this directory."""
        pausers = self.pausers(directory.parent) if directory.parent else set()
        info = directory.lstat(PAUSE)
        if info and self._has_ended(directory, PAUSE):
            info = None
        if self._paused_by_config or (info and directory.trusts(info)):
            self.paused = True
            return {EVERYONE}
        if info:
            problem = (
                f"{directory.prefix}{PAUSE} is not root's or the directory owner's, so it pauses only its owner's locks"
            )
            self.problems += [problem] * (problem not in self.problems)
            pausers |= {info.st_uid} if directory.trusts(info, info.st_uid) else set()
        return pausers


def last_known_time(visit: Visit) -> float:
    """For commands that write nothing: our clock, and the offset that our beacon last stored."""
    skews = (b.skew for b in visit.hosts.beacons if visit.hosts.is_ours(b) and not b.is_another_boot)
    return time.time() + (next(skews, 0.0) or 0.0)


def _is_paused_beside(config_file: str) -> bool:
    directory = os.path.dirname(config_file)
    try:
        uid, parent = os.lstat(os.path.join(directory, PAUSE)).st_uid, os.stat(directory)
    except FileNotFoundError:
        return False
    return not parent.st_mode & stat.S_ISVTX or uid in (0, parent.st_uid, os.geteuid())
