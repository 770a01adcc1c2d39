"""Step 1: pin a lock, read it, and gather the evidence for its verdict."""

import os
import time
from functools import cached_property
from typing import NamedTuple

from reaper import creators, formats, git_activity, kernel_locks, machine, processes, snapshots
from reaper.findings import Finding, Trace
from reaper.folder import Folder
from reaper.formats.protected import protection
from reaper.lock import BLOCKS_NOBODY, Kind, Misfit, Reason, Record, Snapshot
from reaper.owners import Owners
from reaper.removal import CLAIM
from reaper.rules import Rule
from reaper.site import EVERYONE, Site
from reaper.snapshots import Pin
from reaper.verdict import NOBODY, Evidence, State, judge

_NOT_OPENED = Snapshot(Kind.SPECIAL, 0, 0, 0, 1, 0, 0.0, 0, unread="something is mounted on it or inside it")


class Opened(NamedTuple):
    name: str
    rule: Rule
    pin: Pin
    reading: Record | Misfit


def open_lock(folder: Folder, name: str, rule: Rule, is_file: bool = False) -> Opened:
    if name in folder.mounted:
        return Opened(name, rule, Pin(-1, _NOT_OPENED), Misfit(Reason.UNRECOGNISED, _NOT_OPENED.unread))
    protected = protection(folder.real, name)
    if protected or rule.format == "flock":  # their content changes nothing, so they need not be readable
        reading = Misfit(Reason.PROTECTED, protected) if protected else Record("flock")
        return Opened(name, rule, Pin(-1, snapshots.peek(folder.fd, name)), reading)
    pin = snapshots.pin(folder.fd, name, folder.count_links, is_file)
    try:
        reading = formats.recognise(name, pin.snapshot, rule.format)
        if isinstance(reading, Record):
            if reading.needs_idle_git and not git_activity.repository_of(folder.real):
                reading = Misfit(Reason.UNRECOGNISED, "it is not inside a git directory")
            elif reading.pid is None and creators.apply_to(reading, rule):
                reading = creators.attribute(folder, name, pin, reading)
    except BaseException:
        pin.close()
        raise
    return Opened(name, rule, pin, reading)


def companions_of(folder: Folder, finding: Finding) -> list[str]:
    names = [name for name in finding.record.companions if folder.lstat(name)]
    if finding.record.linked_companions and finding.snapshot.links > 1:
        names += [name for name in folder.names_of(finding.snapshot.inode) if name != finding.name]
    return [name for name in names if name.startswith(creators.PREFIX) or not protection(folder.real, name)]


def last_sign_of_life(reading: Record | Misfit, snapshot: Snapshot) -> float:
    if isinstance(reading, Misfit):
        return snapshot.modified
    if reading.mtime_is_expiry:
        return snapshot.changed
    return snapshot.modified if reading.heartbeat is None else max(snapshot.modified, reading.heartbeat)


class Inspector:
    def __init__(
        self,
        site: Site,
        sighted: float,
        memory: dict[str, Trace] | None = None,
        quick: bool = False,
        detailed: bool = False,
    ) -> None:
        """`quick` skips the slow table of kernel locks: a removal tests for one anyway. `detailed` names holders."""
        self.site = site
        self.memory = memory
        self._sighted = sighted
        self._quick = quick
        self._detailed = detailed

    @cached_property
    def _table(self) -> kernel_locks.Table:
        return kernel_locks.Table()

    def still_alive(self, folder: Folder, name: str, rule: Rule) -> Finding | None:
        """The daemon's last finding, if it holds: the same local file, the same live owner, no limit passed."""
        trace = self.memory.get(folder.prefix + name) if self.memory else None
        last = trace.awaited if trace else None
        if not last or last.rule is not rule or last.verdict.reason is not Reason.OWNER_ALIVE or folder.network:
            return None
        snapshot, evidence = last.snapshot, last.evidence
        if not trace or self.site.now is None or rule.warn_after or self._table.locked_file(folder, snapshot):
            return None
        info = os.lstat(name, dir_fd=folder.fd)
        if (info.st_ino, info.st_ctime_ns) != (snapshot.inode, snapshot.ctime_ns):
            return None
        age = self.site.now - last_sign_of_life(evidence.reading, snapshot)
        evidence = Evidence(evidence.reading, evidence.owner, age, watched=max(self.site.began - trace.since, 0.0))
        verdict = judge(evidence, rule)
        return Finding(name, rule, snapshot, evidence, verdict) if verdict.reason is Reason.OWNER_ALIVE else None

    def examine(self, folder: Folder, lock: Opened, owners: Owners, pausers: tuple[int, ...], dry: bool) -> Finding:
        name, rule, pin, reading = lock
        site, snapshot = self.site, pin.snapshot
        record = reading if isinstance(reading, Record) else None
        life = last_sign_of_life(reading, snapshot)
        trace = None if self.memory is None else self._trace(self.memory, folder.prefix + name, snapshot, record)
        owner, predates_boot, in_use = NOBODY, False, ""
        if record:
            place = site.place(rule, snapshot.uid)
            if trace and trace.awaited:
                owner = trace.awaited.evidence.owner
            else:
                owner = owners.of(record, snapshot, place, trace.ticks if trace else None)
            if record.pid is None:
                predates_boot = not place.shared and place.before_boot(snapshot.changed)
                predates_boot = predates_boot and (place.vouched or not machine.in_container())
            if record.needs_idle_git:
                repository = git_activity.repository_of(folder.real) or folder.real
                in_use = git_activity.work_in(repository, place.shared, place.vouched)
        locked = None if self._quick and not dry else self._table.locked_file(folder, snapshot)
        age = None if site.now is None or snapshot is _NOT_OPENED else site.now - life
        paused = bool(pausers) and (EVERYONE in pausers or snapshot.uid in pausers)
        seen_held, watched, revived = False, 0.0, False
        if trace:
            if locked and not trace.kernel_locked and self._is_really_held(folder, name, snapshot):
                self.remember_held(folder, lock)
            if owner.state is State.ALIVE:
                trace.ticks, trace.seen_alive, trace.life_at_exit = owner.start_ticks, True, None
            elif owner.state is State.GONE and trace.seen_alive:
                trace.life_at_exit = trace.life_at_exit or life
                revived = life > trace.life_at_exit
            seen_held, watched = trace.kernel_locked, max(site.began - trace.since, 0.0)
        evidence = Evidence(
            reading, owner, age, bool(locked), paused, predates_boot, seen_held, watched, revived, self._sighted, in_use
        )
        finding = Finding(name, rule, snapshot, evidence, judge(evidence, rule))
        if self._detailed or (rule.warn_after is not None and not self._quick):
            holder = self._table.holder(locked) if locked else None
            return finding._replace(holder=holder, blocking=self._blocking(finding, holder, trace))
        return finding

    def _trace(self, memory: dict[str, Trace], path: str, snapshot: Snapshot, record: Record | None) -> Trace:
        trace = memory.get(path)
        if trace is None:
            trace = memory[path] = Trace()
        trace.observe(snapshot, record.pid if record else None, time.monotonic())
        return trace

    def _is_really_held(self, folder: Folder, name: str, snapshot: Snapshot) -> bool:
        """The table could show another reaper's test of this lock, or an earlier file with its inode number."""
        young = snapshot.changed > self._table.read_at + self.site.skew - 1
        if young and not kernel_locks.Table().locked_file(folder, snapshot):
            return False
        return not folder.lstat(CLAIM) and (info := folder.lstat(name)) is not None and info.st_ino == snapshot.inode

    def remember_held(self, folder: Folder, lock: Opened) -> None:
        trace = (self.memory or {}).get(folder.prefix + lock.name)
        if not trace:
            return
        trace.kernel_locked = True
        record = lock.reading
        attributable = isinstance(record, Record) and (record.by_creator or creators.apply_to(record, lock.rule))
        if attributable and not lock.rule.dry_run and lock.pin.fd >= 0:
            creators.write(folder, lock.name, lock.pin.fd, None)

    def _blocking(self, finding: Finding, holder: int | None, trace: Trace | None) -> float | None:
        """A heartbeat moves the mtime, so look for anything older that belongs to this holder."""
        now, snapshot, record = self.site.now, finding.snapshot, finding.record
        if finding.verdict.reason in BLOCKS_NOBODY or finding.evidence.age is None or now is None:
            return None
        if finding.evidence.held:  # the kernel keeps no time for a lock, and the file's means nothing
            ticks = processes.start_ticks(holder) if holder else None
            return None if ticks is None else machine.uptime() - ticks / processes.TICKS_PER_SECOND
        spans = [finding.evidence.quiet, *(now - entry.mtime for _, entry in snapshot.entries)]
        if record.started is not None:
            spans.append(now - record.started)
        if trace and record.pid is not None:
            spans.append(self.site.began - trace.holder_since)
        return max(spans)
