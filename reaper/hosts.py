"""Whether other hosts write to a watch, and which of them have a reaper that is up.

Each reaper touches a beacon, `.reaper.host.<name>`, in a shared directory. A beacon is only ever a reason to keep a
lock. Host names are compared without DNS: a look-up can hang, and can be wrong.
"""

from __future__ import annotations

import os
import time
from collections.abc import Iterable, Iterator, Sequence

from reaper.compat import NamedTuple
from reaper.linux import boot, machine, mounts
from reaper.linux.directory import Directory
from reaper.model import FileKind, Rule, Snapshot
from reaper.state import own_files
from reaper.state.own_files import BEACON, EVERY_LOCK, Stored
from reaper.text import canonical_host

BEACON_LIFETIME = 600.0
CLOCK_SLACK = 5.0  # for coarse file times and drift


class Beacon(NamedTuple):
    name: str
    snapshot: Snapshot
    boot_id: str | None = None
    rules: str | None = None
    skew: float | None = None  # the file server's clock less that host's
    version: str | None = None
    only_observes: bool = False

    @property
    def host(self) -> str:
        return BEACON.subject_of(self.name).partition("@")[0].lower()

    @property
    def is_another_boot(self) -> bool:
        return self.boot_id not in (None, machine.boot_id())

    def is_live(self, now: float | None) -> bool:
        return now is None or now - self.snapshot.mtime < BEACON_LIFETIME


class Sharing(NamedTuple):
    """What a lock's directory tells us about who may have written it."""

    names: frozenset[str]  # ours
    shared: bool
    declared_local: bool  # the admin said `shared: false`
    name_cloned: bool  # another boot uses our host name here
    hosts_up: frozenset[str]
    boot: boot.Boot | None  # by the clock that stamps the locks
    beacon_times: dict[str | None, float]  # by boot id, of the reapers that do more than observe

    def before_boot(self, moment: float) -> bool:
        return self.boot is not None and moment < self.boot.began - CLOCK_SLACK

    def is_this_host(self, host: str) -> bool:
        # Among several hosts, `web1` could be web1.example or web1.other.
        return host in self.names or (not self.shared and resembles(host, self.names))


def resembles(host: str, names: Iterable[str]) -> bool:
    """Equal to one, or a short name and a full name that begins with it."""
    return any(host in (name, name.partition(".")[0]) or name == host.partition(".")[0] for name in names)


def own_beacon_names() -> tuple[str, str]:
    """The second is for as long as another boot has the first, so that each of us sees the other."""
    name = BEACON.name_for(machine.host_name().lower().rstrip(".").replace("/", "_"))
    return name, f"{name}@{machine.boot_id()}"


def beacon_names(directory: Directory) -> list[str]:
    listing = directory.listing
    return [name for name in listing if name.startswith(BEACON.prefix)] if directory.may_have_own_files else []


def read_beacons(directory: Directory, names: Iterable[str]) -> Iterator[Beacon]:
    for name in names:
        try:
            stored = own_files.read(directory, name, None)
        except OSError:  # it still tells that its host is there
            file = own_files.find(directory, name, None)
            stored = Stored(file, {}) if file else None
        if stored and stored.file.kind is FileKind.FILE and stored.file.links == 1:
            yield _beacon(name, stored)


def _beacon(name: str, stored: Stored) -> Beacon:
    fields = stored.fields
    try:
        return Beacon(
            name,
            stored.file,
            boot_id=fields["boot_id"],
            rules=fields["rules"],
            skew=float(fields["skew"]),
            version=str(fields.get("reaper", "0.1.0"))[:20],  # the one release that did not say
            only_observes=fields.get("dry_run") is True,
        )
    except (ValueError, TypeError, KeyError, OverflowError):
        return Beacon(name, stored.file)


class Hosts:
    """Those that use one watch."""

    def __init__(self, root: Directory, rules: Sequence[Rule], aliases: Iterable[str], beacons: Sequence[str]) -> None:
        self._root = root
        self._names = frozenset(filter(None, map(canonical_host, (machine.host_name(), *aliases))))
        self._is_reachable_by_others = root.network or mounts.is_exported(root.real)
        expected = beacons or self._is_reachable_by_others or any(rule.shared for rule in rules)
        self._beacons = list(read_beacons(root, sorted({*beacons, *own_beacon_names()}))) if expected else []
        self.beacons = self._trusted_for(os.geteuid())
        self.shared = any(self._is_shared(rule, EVERY_LOCK) for rule in rules)
        self.is_alone = not (self.shared or self._beacons)
        self.shared_without_beacons = self._is_reachable_by_others or all(rule.shared is not None for rule in rules)

    def _trusted_for(self, lock_uid: int) -> list[Beacon]:
        return [beacon for beacon in self._beacons if own_files.counts(self._root.info, beacon.snapshot, lock_uid)]

    def last_known_time(self) -> float:
        """For commands that write nothing: our clock, and the offset that our beacon last stored."""
        skews = (beacon.skew for beacon in self.beacons if self.is_ours(beacon) and not beacon.is_another_boot)
        return time.time() + (next(skews, 0.0) or 0.0)

    def is_ours(self, beacon: Beacon) -> bool:
        return beacon.host in self._names or BEACON.name_for(beacon.host) == own_beacon_names()[0]

    def _is_shared(self, rule: Rule, lock_uid: int) -> bool:
        if rule.shared is not None:
            return rule.shared
        return self._is_reachable_by_others or not all(map(self.is_ours, self._trusted_for(lock_uid)))

    def sharing(self, rule: Rule, lock_uid: int, now: float | None) -> Sharing:
        live = [beacon for beacon in self._trusted_for(lock_uid) if beacon.is_live(now)]
        return Sharing(
            self._names,
            shared=self._is_shared(rule, lock_uid),
            declared_local=rule.shared is False,
            name_cloned=any(self.is_ours(beacon) and beacon.is_another_boot for beacon in live),
            hosts_up=frozenset(beacon.host for beacon in live),
            boot=None if now is None else boot.earliest(now),
            beacon_times={beacon.boot_id: beacon.snapshot.mtime for beacon in live if not beacon.only_observes},
        )
