"""One visit to a watch: it reads the clock and the other hosts' beacons, and notes the pauses that it meets."""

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
from reaper.runs import past_runs
from reaper.runs.past_runs import PastRuns
from reaper.state import own_files
from reaper.state.own_files import EVERY_LOCK
from reaper.text import shell_word
from reaper.watches.tracked_locks import OUTAGE, TrackedWatch

_TIME_PER_ENTRY = 50e-6  # listing a large directory is no outage
_SHARE_OF_TIME_WHILE_PAUSED = 0.02  # that sweeps may take
_NOT_FOR_ALL = "is not root's or the directory owner's, so it pauses only its owner's locks"


class Visit:
    def __init__(
        self,
        root: Directory,
        watch: Watch,
        config: Config,
        ask_the_server: Callable[[Visit], float | None] | None = None,
        tracked: TrackedWatch | None = None,
        lock_table: kernel_locks.KernelLockTable | None = None,
        skips_kernel_locks: bool = False,
    ) -> None:
        """`ask_the_server` returns the file server's time. That takes a write, so without it an estimate must do.

        The kernel's table of locks is slow to read. A visit may skip it, since a removal tests its own file anyway.
        """
        self.tracked = tracked
        self.skips_kernel_locks = skips_kernel_locks
        self._lock_table = lock_table
        self.root = root
        self.watch = watch
        self.config = config
        self.warnings: list[str] = []
        self.is_paused = False
        self._is_paused_from_above = False
        self.next_resume = inf  # in seconds, when the first of the pauses that we have met ends
        tracked = tracked or TrackedWatch()
        entered = root.opened_at
        if tracked.beacon_names is None:
            tracked.beacon_names = beacon_names(root)
            entered += len(root.listing) * _TIME_PER_ENTRY
        self.hosts = Hosts(root, watch.rules, config.host_aliases, tracked.beacon_names)
        trusted = {beacon.name for beacon in self.hosts.beacons}
        if ignored := [name for name in tracked.beacon_names if name not in trusted and root.lstat(name)]:
            self.warnings.append(f"{min(ignored)} is not a trusted beacon, so it counts only for its owner's locks")
        self.began = time.monotonic()
        self.now = self._read_the_clock(ask_the_server)
        self.site = Site(self.hosts, self.now, config.file)
        self.clock = self.site.clock
        if time.monotonic() - entered > OUTAGE:
            tracked.note_outage()
        self.since_outage = tracked.since_outage(self.now, self.began)

    @cached_property
    def kernel_locks(self) -> kernel_locks.KernelLockTable:
        return self._lock_table or kernel_locks.KernelLockTable()

    @cached_property
    def past_runs(self) -> dict[str, PastRuns]:
        """By the path of each lock."""
        return past_runs.of_watch(self.root)

    def _read_the_clock(self, ask_the_server: Callable[[Visit], float | None] | None) -> float | None:
        if not (self.hosts.shared or self.root.network):
            return time.time()
        return ask_the_server(self) if ask_the_server else self.hosts.last_known_time()

    def note_pause(self, directory: Directory, name: str) -> bool:
        """Return whether that file is there and in force, at least for its own user's locks."""
        left = self.site.pause_left(directory, name, None)
        if left:
            self.next_resume = min(self.next_resume, left)
        return bool(left)

    def note_pauses(self, directory: Directory) -> None:
        """A pause counts as a problem even where there are no locks."""
        is_in_force = self.note_pause(directory, PAUSE)
        if self.site.is_paused_by_config() or (is_in_force and own_files.find(directory, PAUSE, EVERY_LOCK)):
            self.is_paused = True
        elif is_in_force or (directory.lstat(PAUSE) and not own_files.find(directory, PAUSE, None)):
            self.warnings.append(f"{directory.prefix}{PAUSE} {_NOT_FOR_ALL}")
        if directory is self.root:
            self._note_pauses_above()

    def _note_pauses_above(self) -> None:
        for path, left in self.site.pauses_above(self.root, None).items():
            self._is_paused_from_above = True
            self.next_resume = min(self.next_resume, left)
            if path in self.site.pauses_above(self.root, EVERY_LOCK):
                self.is_paused = True
                resume = f"reaper resume {shell_word(path)}"
                self.warnings.append(f"{path} is paused, with all below it; `{resume}` ends that")
            else:
                self.warnings.append(f"{os.path.join(path, PAUSE)} {_NOT_FOR_ALL}")

    def end(self) -> None:
        """No file event tells of the end of a pause above the watch, so the next sweep comes early."""
        if self._is_paused_from_above:
            took = time.monotonic() - self.began
            self.next_resume = min(self.next_resume, max(took / _SHARE_OF_TIME_WHILE_PAUSED, 1.0))
