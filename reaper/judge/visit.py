"""One visit to a watch: its clock, the other hosts that use it, and whether reaping is paused."""

import os
import stat
import time
from collections.abc import Sequence
from enum import Enum
from math import inf

from reaper.judge import beacons, hosts
from reaper.judge.beacons import Beacon
from reaper.judge.owners import Sharing
from reaper.linux import boot, mounts, own_files
from reaper.linux.directory import Directory
from reaper.model import PAUSE
from reaper.rules import Config, Rule, Watch

OUTAGE = 2.0  # a stall or a clock step longer than this may have kept owners from showing life
_TIME_PER_ENTRY = 50e-6  # listing a large directory is no outage
EVERYONE = 0  # as a pauser: root, whose PAUSE counts for every lock


class Access(Enum):
    SWEEP = "sweep"  # removes locks, and says by its beacon that this host has a reaper
    VISIT = "visit"  # removes one lock, and promises nothing
    LOOK = "look"  # writes nothing


class Visit:
    def __init__(self, watch: Watch, config: Config, access: Access, beacon_names: Sequence[str] | None = None) -> None:
        """`beacon_names` from an earlier visit spare us listing the directory."""
        entered = time.monotonic()
        self.watch = watch
        self.access = Access.LOOK if all(rule.dry_run for rule in watch.rules) else access
        self.names = hosts.own_names(config.host_aliases)
        self.problems: list[str] = []
        self.failed = False
        self.pausers: tuple[int, ...] = (EVERYONE,) if config.file and _is_paused_beside(config.file) else ()
        self._places: dict[tuple[bool | None, int | None], Sharing] = {}
        self.root = Directory.open(watch.path)
        try:
            self._exposed = self.root.network or mounts.is_exported(self.root.real)
            if beacon_names is None:
                beacon_names = [name for name in self.root.listing if name.startswith(beacons.PREFIX)]
                entered += len(self.root.listing) * _TIME_PER_ENTRY
            self.beacon_names = beacon_names
            self._beacons = self._read_beacons()
            self.shared = any(self._is_shared(rule, None) for rule in watch.rules)
            self.began = time.monotonic()
            self.now = self._read_clock()  # fixed for the visit: a stall later on must not age any lock
        except BaseException:
            self.root.close()
            raise
        self.skew = 0.0 if self.now is None else self.now - time.time()
        self.stalled = time.monotonic() - entered > OUTAGE
        if self.shared:
            self._compare_beacons()

    def __enter__(self) -> "Visit":
        return self

    def __exit__(self, *exception: object) -> None:
        self.root.close()

    def clock(self) -> float:
        return time.time() + self.skew

    def _read_beacons(self) -> list[Beacon]:
        if not self.beacon_names and not self._exposed and not any(rule.shared for rule in self.watch.rules):
            return []
        names = {*self.beacon_names, beacons.own_name(), beacons.own_spare_name()}
        found = beacons.read(self.root, sorted(names))
        counting = {beacon.name for beacon in found if self._trusts(beacon, os.geteuid())}
        if ignored := [name for name in self.beacon_names if name not in counting and self.root.lstat(name)]:
            self.problems.append(f"{min(ignored)} is no trusted beacon: it counts at most for its owner's locks")
        return found

    def _trusts(self, beacon: Beacon, lock_uid: int | None) -> bool:
        return self.root.could_remove(beacon.snapshot.uid, lock_uid)

    def _is_ours(self, beacon: Beacon) -> bool:
        return beacon.host in self.names or beacons.PREFIX + beacon.host == beacons.own_name()

    def _is_shared(self, rule: Rule, lock_uid: int | None) -> bool:
        if rule.shared is not None:
            return rule.shared
        return self._exposed or any(self._trusts(b, lock_uid) and not self._is_ours(b) for b in self._beacons)

    def _read_clock(self) -> float | None:
        """Ages are measured by the clock that stamps the locks."""
        if not (self.shared or self.root.network):
            return time.time()
        trusted = [beacon for beacon in self._beacons if self._trusts(beacon, os.geteuid())]
        if self.access is Access.LOOK:
            skews = (beacon.skew for beacon in trusted if self._is_ours(beacon) and not beacon.is_another_boot)
            return time.time() + (next(skews, 0.0) or 0.0)
        if self.access is Access.SWEEP and self.shared:
            try:
                return beacons.shine(self.root, trusted, beacons.digest_of(self.watch.rules))
            except OSError as error:
                self.problems.append(f"cannot write this host's beacon: {explain_error(error, self.root)}")
                self.failed = True
        if not self.root.network:
            return time.time()
        try:
            return own_files.server_time(self.root.fd)
        except OSError as error:
            self.problems.append(f"cannot read the file server's clock, so nothing expires: {error.strerror}")
            self.failed = True
            return None

    def _compare_beacons(self) -> None:
        ours = beacons.digest_of(self.watch.rules)
        for beacon in self._beacons:
            if not (beacon.is_live(self.now) and self._trusts(beacon, os.geteuid())):
                continue
            if self._is_ours(beacon) and beacon.is_another_boot:
                self.problems.append(
                    f"another machine, or our last boot, used the host name {beacon.host} here in the last 10m, "
                    "so PIDs under that name prove nothing; give each host a name of its own"
                )
            elif not self._is_ours(beacon) and beacon.rules not in (None, ours) and self.access is not Access.VISIT:
                self.problems.append(f"{beacon.host} has other rules for this directory; give all hosts the same")

    def place(self, rule: Rule, lock_uid: int) -> Sharing:
        key = rule.shared, lock_uid if self.root.sticky else None
        place = self._places.get(key)
        if place is None:
            live = [beacon for beacon in self._beacons if self._trusts(beacon, lock_uid) and beacon.is_live(self.now)]
            place = self._places[key] = Sharing(
                self.names,
                shared=self._is_shared(rule, lock_uid),
                vouched=rule.shared is False,
                twin=any(self._is_ours(beacon) and beacon.is_another_boot for beacon in live),
                hosts_up=frozenset(beacon.host for beacon in live),
                boot=None if self.now is None else boot.earliest(self.now),
            )
        return place

    def pausers_in(self, directory: Directory) -> tuple[int, ...]:
        """Whose locks a PAUSE file in this directory protects."""
        info = directory.lstat(PAUSE)
        if info is None:
            return ()
        forged = directory.sticky and info.st_nlink > 1 and not stat.S_ISDIR(info.st_mode)  # a link to a file of root's
        if directory.could_remove(info.st_uid) and not forged:
            return (EVERYONE,)
        problem = f"{directory.prefix}{PAUSE} is not root's or the directory owner's: it pauses only its owner's locks"
        if problem not in self.problems:
            self.problems.append(problem)
        return () if forged else (info.st_uid,)


class Outages:
    """When the reaper last came out of a blindness, during which owners may have been unable to show life too."""

    def __init__(self) -> None:
        self._regained = -inf
        self._offset: float | None = None
        self._lost = False

    def lose(self) -> None:
        self._lost = True

    def regain(self, visit: Visit) -> float:
        """Returns for how long it has been able to see."""
        # Against the monotonic clock, both a step and a suspend show as a jump.
        offset = None if visit.now is None else visit.now - visit.began
        jumped = offset is not None and self._offset is not None and abs(offset - self._offset) > OUTAGE
        if self._lost or jumped or visit.stalled:
            self._regained = time.monotonic()
        self._offset, self._lost = offset, offset is None
        return max(visit.began - self._regained, 0.0)


def _is_paused_beside(config_file: str) -> bool:
    directory = os.path.dirname(config_file)
    try:
        uid, parent = os.lstat(os.path.join(directory, PAUSE)).st_uid, os.stat(directory)
    except FileNotFoundError:
        return False
    return not parent.st_mode & stat.S_ISVTX or uid in (0, parent.st_uid, os.geteuid())


def explain_error(error: OSError, directory: Directory | None = None) -> str:
    text = error.strerror or str(error)
    if isinstance(error, PermissionError) and os.geteuid() != 0:
        return f"{text}; run the reaper as root, or as the user who owns the locks"
    if isinstance(error, PermissionError) and (directory is None or directory.network):
        cause = "the file server treats" if directory else "if this is NFS, the server probably treats"
        return f"{text}: {cause} root as nobody (root_squash); run reaper@USER.service as the jobs' user"
    return text
