"""Step 1: pin a lock, read it, and gather the evidence for its verdict."""

import os
import time
from functools import cached_property
from typing import NamedTuple

from reaper import formats
from reaper.findings import History, Judgement
from reaper.formats.protected import protection
from reaper.judge import creators, git_activity
from reaper.judge.owners import Owners
from reaper.judge.verdict import NOBODY, Evidence, State, judge
from reaper.judge.visit import EVERYONE, Visit
from reaper.linux import kernel_locks, machine, processes, snapshots
from reaper.linux.directory import Directory
from reaper.linux.snapshots import Pin
from reaper.model import BLOCKS_NOBODY, Contents, Kind, Reason, Snapshot, Unrecognised
from reaper.removal import CLAIM
from reaper.rules import Rule

_NOT_OPENED = Snapshot(Kind.SPECIAL, 0, 0, 0, 1, 0, 0.0, 0, unread="something is mounted on it or inside it")


class Opened(NamedTuple):
    name: str
    rule: Rule
    pin: Pin
    reading: Contents | Unrecognised


def open_lock(directory: Directory, name: str, rule: Rule, is_file: bool = False) -> Opened:
    if name in directory.mounted:
        return Opened(name, rule, Pin(-1, _NOT_OPENED), Unrecognised(Reason.UNRECOGNISED, _NOT_OPENED.unread))
    protected = protection(directory.real, name)
    if protected or rule.format == "flock":  # their content changes nothing, so they need not be readable
        reading = Unrecognised(Reason.PROTECTED, protected) if protected else Contents("flock")
        return Opened(name, rule, Pin(-1, snapshots.peek(directory.fd, name)), reading)
    pin = snapshots.pin(directory.fd, name, directory.count_links, is_file)
    try:
        reading = formats.recognise(name, pin.snapshot, rule.format)
        if isinstance(reading, Contents):
            if reading.needs_idle_git and not git_activity.repository_of(directory.real):
                reading = Unrecognised(Reason.UNRECOGNISED, "it is not inside a git directory")
            elif reading.pid is None and creators.apply_to(reading, rule):
                reading = creators.attribute(directory, name, pin, reading)
    except BaseException:
        pin.close()
        raise
    return Opened(name, rule, pin, reading)


def companions_of(directory: Directory, judgement: Judgement) -> list[str]:
    names = [name for name in judgement.record.companions if directory.lstat(name)]
    if judgement.record.linked_companions and judgement.snapshot.links > 1:
        names += [name for name in directory.names_of(judgement.snapshot.inode) if name != judgement.name]
    return [name for name in names if name.startswith(creators.PREFIX) or not protection(directory.real, name)]


def last_sign_of_life(reading: Contents | Unrecognised, snapshot: Snapshot) -> float:
    if isinstance(reading, Unrecognised):
        return snapshot.modified
    if reading.mtime_is_expiry:
        return snapshot.changed
    return snapshot.modified if reading.heartbeat is None else max(snapshot.modified, reading.heartbeat)


class Inspector:
    def __init__(
        self,
        visit: Visit,
        sighted: float,
        memory: dict[str, History] | None = None,
        quick: bool = False,
        detailed: bool = False,
    ) -> None:
        """`quick` skips the slow table of kernel locks: a removal tests for one anyway. `detailed` names holders."""
        self.visit = visit
        self.memory = memory
        self._sighted = sighted
        self._quick = quick
        self._detailed = detailed

    @cached_property
    def _table(self) -> kernel_locks.Table:
        return kernel_locks.Table()

    def still_alive(self, directory: Directory, name: str, rule: Rule) -> Judgement | None:
        """The daemon's last judgement, if it holds: the same local file, the same live owner, no limit passed."""
        history = self.memory.get(directory.prefix + name) if self.memory else None
        last = history.awaited if history else None
        if not last or last.rule is not rule or last.verdict.reason is not Reason.OWNER_ALIVE or directory.network:
            return None
        snapshot, evidence = last.snapshot, last.evidence
        if not history or self.visit.now is None or rule.warn_after or self._table.locked_file(directory, snapshot):
            return None
        info = os.lstat(name, dir_fd=directory.fd)
        if (info.st_ino, info.st_ctime_ns) != (snapshot.inode, snapshot.ctime_ns):
            return None
        age = self.visit.now - last_sign_of_life(evidence.reading, snapshot)
        evidence = Evidence(evidence.reading, evidence.owner, age, watched=max(self.visit.began - history.since, 0.0))
        verdict = judge(evidence, rule)
        return Judgement(name, rule, snapshot, evidence, verdict) if verdict.reason is Reason.OWNER_ALIVE else None

    def examine(
        self, directory: Directory, lock: Opened, owners: Owners, pausers: tuple[int, ...], dry: bool
    ) -> Judgement:
        name, rule, pin, reading = lock
        visit, snapshot = self.visit, pin.snapshot
        record = reading if isinstance(reading, Contents) else None
        life = last_sign_of_life(reading, snapshot)
        history = None if self.memory is None else self._trace(self.memory, directory.prefix + name, snapshot, record)
        owner, predates_boot, in_use = NOBODY, False, ""
        if record:
            place = visit.place(rule, snapshot.uid)
            if history and history.awaited:
                owner = history.awaited.evidence.owner
            else:
                owner = owners.of(record, snapshot, place, history.ticks if history else None)
            if record.pid is None:
                predates_boot = not place.shared and place.before_boot(snapshot.changed)
                predates_boot = predates_boot and (place.vouched or not machine.in_container())
            if record.needs_idle_git:
                repository = git_activity.repository_of(directory.real) or directory.real
                in_use = git_activity.work_in(repository, place.shared, place.vouched)
        locked = None if self._quick and not dry else self._table.locked_file(directory, snapshot)
        age = None if visit.now is None or snapshot is _NOT_OPENED else visit.now - life
        paused = bool(pausers) and (EVERYONE in pausers or snapshot.uid in pausers)
        seen_held, watched, revived = False, 0.0, False
        if history:
            if locked and not history.kernel_locked and self._is_really_held(directory, name, snapshot):
                self.remember_held(directory, lock)
            if owner.state is State.ALIVE:
                history.ticks, history.seen_alive, history.life_at_exit = owner.start_ticks, True, None
            elif owner.state is State.GONE and history.seen_alive:
                history.life_at_exit = history.life_at_exit or life
                revived = life > history.life_at_exit
            seen_held, watched = history.kernel_locked, max(visit.began - history.since, 0.0)
        evidence = Evidence(
            reading, owner, age, bool(locked), paused, predates_boot, seen_held, watched, revived, self._sighted, in_use
        )
        judgement = Judgement(name, rule, snapshot, evidence, judge(evidence, rule))
        if self._detailed or (rule.warn_after is not None and not self._quick):
            holder = self._table.holder(locked) if locked else None
            return judgement._replace(holder=holder, blocking=self._blocking(judgement, holder, history))
        return judgement

    def _trace(self, memory: dict[str, History], path: str, snapshot: Snapshot, record: Contents | None) -> History:
        history = memory.get(path)
        if history is None:
            history = memory[path] = History()
        history.observe(snapshot, record.pid if record else None, time.monotonic())
        return history

    def _is_really_held(self, directory: Directory, name: str, snapshot: Snapshot) -> bool:
        """The table could show another reaper's test of this lock, or an earlier file with its inode number."""
        young = snapshot.changed > self._table.read_at + self.visit.skew - 1
        if young and not kernel_locks.Table().locked_file(directory, snapshot):
            return False
        return (
            not directory.lstat(CLAIM) and (info := directory.lstat(name)) is not None and info.st_ino == snapshot.inode
        )

    def remember_held(self, directory: Directory, lock: Opened) -> None:
        history = (self.memory or {}).get(directory.prefix + lock.name)
        if not history:
            return
        history.kernel_locked = True
        record = lock.reading
        attributable = isinstance(record, Contents) and (record.by_creator or creators.apply_to(record, lock.rule))
        if attributable and not lock.rule.dry_run and lock.pin.fd >= 0:
            creators.write(directory, lock.name, lock.pin.fd, None)

    def _blocking(self, judgement: Judgement, holder: int | None, history: History | None) -> float | None:
        """A heartbeat moves the mtime, so look for anything older that belongs to this holder."""
        now, snapshot, record = self.visit.now, judgement.snapshot, judgement.record
        if judgement.verdict.reason in BLOCKS_NOBODY or judgement.evidence.age is None or now is None:
            return None
        if judgement.evidence.held:  # the kernel keeps no time for a lock, and the file's means nothing
            ticks = processes.start_ticks(holder) if holder else None
            return None if ticks is None else machine.uptime() - ticks / processes.TICKS_PER_SECOND
        spans = [judgement.evidence.quiet, *(now - entry.mtime for _, entry in snapshot.entries)]
        if record.started is not None:
            spans.append(now - record.started)
        if history and record.pid is not None:
            spans.append(self.visit.began - history.holder_since)
        return max(spans)
