"""`.reaper.host.<name>`: each host's sign, in a shared directory, that its reaper is up.

A beacon is only ever a reason to keep a lock. Touching ours also tells us the file server's time.
"""

import os
import stat
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import NamedTuple

from reaper import removal
from reaper.linux import machine, own_files, snapshots
from reaper.linux.directory import Directory
from reaper.model import OWN_PREFIX, Kind, Snapshot
from reaper.rules import Rule

PREFIX = OWN_PREFIX + "host."
LIFETIME = 600.0
_MAX_BYTES = 1024
_SKEW_TOLERANCE = 2.0


class Beacon(NamedTuple):
    name: str
    snapshot: Snapshot
    boot_id: str | None
    rules: str | None
    skew: float | None  # the file server's clock less that host's

    @property
    def host(self) -> str:
        return self.name.removeprefix(PREFIX).partition("@")[0].lower()

    @property
    def is_another_boot(self) -> bool:
        return self.boot_id not in (None, machine.boot_id())

    def is_live(self, now: float | None) -> bool:
        return now is None or now - self.snapshot.mtime < LIFETIME


def own_name() -> str:
    return PREFIX + machine.host_name().lower().rstrip(".").replace("/", "_")


def own_spare_name() -> str:
    """For as long as another boot has our name, so that each of us sees the other."""
    return f"{own_name()}@{machine.boot_id()}"


def digest_of(rules: Sequence[Rule]) -> str:
    """Of the keys on which hosts must agree."""
    from zlib import crc32

    deciding = [
        (sorted(r.match), sorted(r.exclude), r.depth, r.format, r.ttl, r.ownerless_ttl, r.if_alive, r.min_age, r.owner)
        for r in rules
    ]
    return f"{crc32(ascii(deciding).encode()):08x}"


def read(directory: Directory, names: Iterable[str]) -> list[Beacon]:
    import json

    beacons = []
    for name in names:
        try:
            snapshot = snapshots.take(directory.fd, name, snapshots.single_link, limit=_MAX_BYTES)
        except OSError:
            # Unreadable, but it still tells that its host is there.
            if not (info := directory.lstat(name)):
                continue
            snapshot = snapshots.describe(info)
        if snapshot.kind is not Kind.FILE or snapshot.links > 1:
            continue
        try:
            said = json.loads(snapshot.content)
            beacons.append(Beacon(name, snapshot, said["boot_id"], said["rules"], float(said["skew"])))
        except (ValueError, TypeError, KeyError, RecursionError, OverflowError):
            beacons.append(Beacon(name, snapshot, None, None, None))
    return beacons


def shine(directory: Directory, trusted: Sequence[Beacon], rules: str) -> float:
    """Touch our beacon, and return the file server's time."""
    by_name = {beacon.name: beacon for beacon in trusted}
    name, spare = own_name(), own_spare_name()
    if (rival := by_name.get(name)) and rival.is_another_boot:
        now = _touch(directory, spare, by_name.get(spare), rules)
        if rival.is_live(now):
            return now
        by_name.pop(name)
    now = _touch(directory, name, by_name.get(name), rules)
    for beacon in trusted:
        if beacon.name.startswith(name + "@") and (beacon.name == spare or not beacon.is_live(now)):
            with suppress(OSError):
                os.unlink(beacon.name, dir_fd=directory.fd)
    return now


def _touch(directory: Directory, name: str, known: Beacon | None, rules: str) -> float:
    import json

    if known and known.rules == rules and known.skew is not None:
        with (
            suppress(FileNotFoundError, PermissionError),
            snapshots.pin(directory.fd, name, snapshots.single_link) as pin,
        ):
            if pin.snapshot.content == known.snapshot.content:
                os.utime(pin.fd)
                now = os.fstat(pin.fd).st_mtime
                if abs(now - time.time() - known.skew) <= _SKEW_TOLERANCE:
                    return now
    if (info := directory.lstat(name)) and stat.S_ISDIR(info.st_mode):
        removal.set_aside(directory, directory.fd, [name], "in place of our beacon")
    skew = round(own_files.server_time(directory.fd) - time.time(), 1)
    said = {"version": 1, "boot_id": machine.boot_id(), "rules": rules, "skew": skew}
    return own_files.replace_file(directory.fd, name, json.dumps(said).encode() + b"\n")
