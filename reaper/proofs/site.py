"""What holds for all the locks of a watch: its clock, its other hosts, and any pause."""

from __future__ import annotations

import os
import time
from math import inf

from reaper import own_files
from reaper.linux import snapshots
from reaper.linux.directory import Directory
from reaper.model import PAUSE, Rule
from reaper.own_files import PAUSED, records
from reaper.proofs.sharing import Hosts, Sharing


class Site:
    def __init__(self, hosts: Hosts | None = None, now: float | None = None, config_file: str | None = None) -> None:
        """`now` is by the clock that stamps the locks. It stays fixed, so that a stall later on ages no lock."""
        self._hosts, self.now, self.knows_the_hosts = hosts, now, hosts is not None
        self.skew = 0.0 if now is None else now - time.time()
        self._config_directory = config_file and os.path.dirname(config_file)
        self._sharings: dict[tuple[bool | None, int], Sharing] = {}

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
            above = above.parent
        return bool(self.pause_left(directory, PAUSED.name_for(name), lock_uid)) or self.is_paused_by_config()

    def pause_left(self, directory: Directory, name: str, lock_uid: int | None) -> float:
        """For how many seconds that file pauses this user's locks. Without a clock, no pause ends."""
        ends = records.pause_ends(directory, name, lock_uid)
        if ends is None:
            return 0.0
        return inf if self.now is None else max(ends - self.now, 0.0)

    def is_paused_by_config(self) -> bool:
        if not self._config_directory:
            return False
        try:
            pause = snapshots.describe(os.lstat(f"{self._config_directory}/{PAUSE}"))
        except FileNotFoundError:
            return False
        return own_files.counts(os.stat(self._config_directory), pause, os.geteuid())
