"""This host's beacon in a shared directory, and the file server's time, which touching a file tells us."""

from __future__ import annotations

import os
import stat
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress

from reaper import journal
from reaper.gate import removing
from reaper.hosts import Beacon, own_beacon_names, resembles
from reaper.journal import Event
from reaper.linux import machine, snapshots
from reaper.model import Rule
from reaper.state import writing
from reaper.status.watch_status import HostStatus
from reaper.sweep.reap_log import ReapLog
from reaper.text import duration
from reaper.version import VERSION
from reaper.watches.visit import Visit

_SKEW_TOLERANCE = 2.0
RETIRED_AFTER = 7 * 86400.0


def digest_of(rules: Sequence[Rule]) -> str:
    """Of the keys on which hosts must agree. Stored in beacons, so every release must compute it alike."""
    from zlib import crc32

    deciding = []
    for rule in rules:
        limits = rule.ttl, rule.ownerless_ttl, rule.if_alive, rule.min_age
        owner = "creator" if rule.owner == "creator" else "content"  # each host judges only its own jobs
        deciding.append((sorted(rule.match), sorted(rule.exclude), rule.depth, rule.format, *limits, owner))
    return f"{crc32(ascii(deciding).encode()):08x}"


def touch(visit: Visit) -> float:
    """Returns the file server's time."""
    by_name = {beacon.name: beacon for beacon in visit.hosts.beacons}
    name, spare = own_beacon_names()
    rival = by_name.get(name)
    if rival and rival.is_another_boot:
        now = _touch(visit, spare, by_name.get(spare))
        if rival.is_live(now):
            return now
        by_name.pop(name)
    now = _touch(visit, name, by_name.get(name))
    for beacon in by_name.values():
        if beacon.name.startswith(name + "@") and (beacon.name == spare or not beacon.is_live(now)):
            with suppress(OSError):
                writing.delete(visit.root, beacon.name)
    return now


def _touch(visit: Visit, name: str, known: Beacon | None) -> float:
    root = visit.root
    rules = digest_of(visit.watch.rules)
    dry_run = all(rule.dry_run for rule in visit.watch.rules)
    is_current = known and (known.rules, known.version, known.only_observes) == (rules, VERSION, dry_run)
    if known and is_current and known.skew is not None:
        with suppress(FileNotFoundError, PermissionError), snapshots.pin(root.fd, name, snapshots.single_link) as pin:
            if pin.snapshot.content == known.snapshot.content:
                os.utime(pin.fd)
                now = os.fstat(pin.fd).st_mtime
                if abs(now - time.time() - known.skew) <= _SKEW_TOLERANCE:
                    return now
    info = root.lstat(name)
    if info and stat.S_ISDIR(info.st_mode):
        removing.set_aside(ReapLog(root, (), time.time), root.fd, [name], "in place of our beacon")
    skew = round(writing.server_time(root.fd) - time.time(), 1)
    content = {"boot_id": machine.boot_id(), "rules": rules, "skew": skew, "reaper": VERSION, "dry_run": dry_run}
    return writing.write(root, name, content)


def forget_silent_hosts(visit: Visit, named: Collection[str]) -> None:
    """Delete the beacons of hosts that have long been silent, and that no lock names."""
    hosts = visit.hosts
    others = [beacon for beacon in _oldest_first(visit) if not hosts.is_ours(beacon)]
    # Its jobs may outlive a host's reaper, so the last sign that other hosts write here stays.
    for beacon in others if hosts.shared_without_beacons else others[:-1]:
        silent_for = 0.0 if visit.now is None else visit.now - beacon.snapshot.mtime
        if silent_for > RETIRED_AFTER and not resembles(beacon.host, named):
            with suppress(OSError):
                writing.delete(visit.root, beacon.name)
                message = f"forgot the host {beacon.host}, which has been silent for {duration(silent_for)}"
                journal.log(Event.RESOLVED, f"{visit.root.path}: {message}", {"WATCH": visit.root.path})


def _oldest_first(visit: Visit) -> list[Beacon]:
    return sorted(visit.hosts.beacons, key=lambda beacon: beacon.snapshot.mtime)


def hosts_of(visit: Visit, locks: Mapping[str, int]) -> list[HostStatus]:
    """`locks` counts them by the host that they name."""
    if not visit.hosts.shared:
        return []
    found = {name: HostStatus(visit.watch.path, name, locks=count) for name, count in locks.items()}
    for beacon in _oldest_first(visit):
        found[beacon.host] = HostStatus(
            visit.watch.path,
            beacon.host,
            beacon.version,
            silent_for=max(visit.clock() - beacon.snapshot.mtime, 0),
            is_up=beacon.is_live(visit.now),
            only_observes=beacon.only_observes,
            locks=locks.get(beacon.host, 0),
        )
    return sorted(found.values())


def delete(visit: Visit, host: str) -> bool:
    """Return whether that host had one."""
    names = [beacon.name for beacon in visit.hosts.beacons if beacon.host == host]
    for name in names:
        writing.delete(visit.root, name)
    return bool(names)


def conflicts(visit: Visit, compare_rules: bool) -> Iterator[str]:
    hosts = visit.hosts
    for beacon in hosts.beacons if hosts.shared else ():
        if not beacon.is_live(visit.now):
            continue
        if hosts.is_ours(beacon) and beacon.is_another_boot:
            yield (
                f"another machine, or this one before its reboot, used the host name {beacon.host} here in the last "
                "10m, so PIDs under that name prove nothing; give each host a name of its own"
            )
        elif compare_rules and not hosts.is_ours(beacon) and beacon.rules not in (None, digest_of(visit.watch.rules)):
            yield f"{beacon.host} has other rules for this directory; give all hosts the same"
