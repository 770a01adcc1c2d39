"""One visit to a watch: it reads the clock and the other hosts' beacons, and notes what is worth a warning."""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from math import inf

from reaper.compat import cached_property
from reaper.gate.site import Site
from reaper.hosts import Hosts, beacon_names
from reaper.linux import kernel_locks
from reaper.linux.directory import Directory
from reaper.model import PAUSE, Config, Watch
from reaper.state import own_files
from reaper.state.own_files import EVERY_LOCK
from reaper.text import shell_word
from reaper.watches.tracked_locks import OUTAGE, WatchHistory

_TIME_PER_ENTRY = 50e-6  # listing a large directory is no outage
_SHARE_OF_TIME_WHILE_PAUSED = 0.02  # that sweeps may take
_NOT_FOR_ALL = "is not root's or the directory owner's, so it pauses only its owner's locks"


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
        self.is_paused_from_above = False
        self.next_resume = inf  # in seconds, when the first of the pauses that we have met ends
        history, entered = history or WatchHistory(), root.opened_at
        if history.beacon_names is None:
            history.beacon_names = beacon_names(root)
            entered += len(root.listing) * _TIME_PER_ENTRY
        self.hosts = Hosts(root, watch.rules, config.host_aliases, history.beacon_names)
        trusted = {beacon.name for beacon in self.hosts.beacons}
        if ignored := [name for name in history.beacon_names if name not in trusted and root.lstat(name)]:
            self.problems.append(f"{min(ignored)} is not a trusted beacon, so it counts only for its owner's locks")
        self.began = time.monotonic()
        self.now = server_time(self) if self.hosts.shared or root.network else time.time()
        self.site = Site(self.hosts, self.now, config.file)
        self.clock = self.site.clock
        if time.monotonic() - entered > OUTAGE:
            history.note_outage()
        self.since_outage = history.since_outage(self.now, self.began)

    @cached_property
    def kernel_locks(self) -> kernel_locks.Table:
        return kernel_locks.Table()

    def note_pause(self, directory: Directory, name: str) -> bool:
        """Returns whether that file is there and in force, at least for its own user's locks."""
        left = self.site.pause_left(directory, name, None)
        if left:
            self.next_resume = min(self.next_resume, left)
        return bool(left)

    def note_pauses(self, directory: Directory) -> None:
        """A pause counts as a problem even where there are no locks."""
        is_in_force = self.note_pause(directory, PAUSE)
        if self.site.is_paused_by_config() or (is_in_force and own_files.find(directory, PAUSE, EVERY_LOCK)):
            self.paused = True
        elif is_in_force or (directory.lstat(PAUSE) and not own_files.find(directory, PAUSE, None)):
            self.problems.append(f"{directory.prefix}{PAUSE} {_NOT_FOR_ALL}")
        if directory is self.root:
            self._note_pauses_above()

    def _note_pauses_above(self) -> None:
        for path, left in self.site.pauses_above(self.root, None).items():
            self.is_paused_from_above = True
            self.next_resume = min(self.next_resume, left)
            if path in self.site.pauses_above(self.root, EVERY_LOCK):
                self.paused = True
                resume = f"reaper resume {shell_word(path)}"
                self.problems.append(f"{path} is paused, with all below it; `{resume}` ends that")
            else:
                self.problems.append(f"{os.path.join(path, PAUSE)} {_NOT_FOR_ALL}")

    def end(self) -> None:
        """No file event tells of the end of a pause above the watch, so the next sweep comes early."""
        if self.is_paused_from_above:
            took = time.monotonic() - self.began
            self.next_resume = min(self.next_resume, max(took / _SHARE_OF_TIME_WHILE_PAUSED, 1.0))
