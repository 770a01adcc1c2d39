"""What holds for all the locks of a watch: its clock, its other hosts, and any pause."""

from __future__ import annotations

import os
import time
from contextlib import suppress
from math import inf

from reaper.hosts import Hosts, Sharing
from reaper.linux import mounts, snapshots
from reaper.linux.directory import Directory, refresh
from reaper.model import PAUSE, Rule
from reaper.state import own_files, records
from reaper.state.own_files import PAUSED

_LOOK_ABOVE_EVERY = 0.001  # seconds; a look for each lock would slow a run of reaps by up to a tenth


class Site:
    def __init__(self, hosts: Hosts | None = None, now: float | None = None, config_file: str | None = None) -> None:
        """`now` is by the clock that stamps the locks. It stays fixed, so that a stall later on ages no lock."""
        self._hosts = hosts
        self.now = now
        self.knows_the_hosts = hosts is not None
        self.skew = 0.0 if now is None else now - time.time()
        self._config_directory = config_file and os.path.dirname(config_file)
        self._sharings: dict[tuple[bool | None, int], Sharing] = {}
        self._found_no_pause_above: dict[tuple[Directory, int], float] = {}  # when, for each watch and user

    def clock(self) -> float:
        return time.time() + self.skew

    def sharing(self, rule: Rule, lock_uid: int) -> Sharing:
        key = rule.shared, lock_uid
        if key not in self._sharings:
            assert self._hosts, "only a release goes without the hosts, and it does not ask"
            self._sharings[key] = self._hosts.sharing(rule, lock_uid, self.now)
        return self._sharings[key]

    def is_paused(self, directory: Directory, name: str, lock_uid: int) -> bool:
        above: Directory | None = directory
        while above:
            above.refresh()
            if self.pause_left(above, PAUSE, lock_uid):
                return True
            if above.parent is None and self._is_paused_from_above(above, lock_uid):
                return True
            above = above.parent
        return bool(self.pause_left(directory, PAUSED.name_for(name), lock_uid)) or self.is_paused_by_config()

    def pause_left(self, directory: Directory, name: str, lock_uid: int | None) -> float:
        """For how many seconds that file pauses this user's locks. Without a clock, no pause ends."""
        ends = records.pause_ends(directory, name, lock_uid)
        if ends is None:
            return 0.0
        return inf if self.now is None else max(ends - self.now, 0.0)

    def _is_paused_from_above(self, root: Directory, lock_uid: int) -> bool:
        began = time.monotonic()
        if began - self._found_no_pause_above.get((root, lock_uid), -inf) < _LOOK_ABOVE_EVERY:
            return False
        if self.pauses_above(root, lock_uid):
            return True
        self._found_no_pause_above[root, lock_uid] = began
        return False

    def pauses_above(self, root: Directory, lock_uid: int | None) -> dict[str, float]:
        """The directories above a watch that pause this user's locks, and for how many seconds."""
        pauses = {}
        for path, is_remote in root.ancestors.items():
            if is_remote:
                with suppress(PermissionError):  # we may only pass through it
                    refresh(path)
            try:
                os.lstat(f"{path}/{PAUSE}")  # to be cheap, nothing is opened until a pause is there
            except FileNotFoundError:
                continue
            with root.ancestor(path) as above:
                # The clock of the watch's file server does not stamp another file system.
                site = self if above.mount.device == root.mount.device else Site(now=time.time())
                left = site.pause_left(above, PAUSE, lock_uid)
            leads_to_the_watch = mounts.is_within(root.real, above.prefix + PAUSE)
            if left and not leads_to_the_watch:
                pauses[path] = left
        return pauses

    def is_paused_by_config(self) -> bool:
        if not self._config_directory:
            return False
        try:
            pause = snapshots.describe(os.lstat(f"{self._config_directory}/{PAUSE}"))
        except FileNotFoundError:
            return False
        return own_files.counts(os.stat(self._config_directory), pause, os.geteuid())
