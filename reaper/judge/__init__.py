"""Decides whether a lock stays or goes. It reads, and never writes.

Every command gets its verdicts from `judge`: pin the lock, read it, gather the evidence, and let verdict.py decide.
"""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import Union

from reaper import formats
from reaper.compat import cached_property
from reaper.formats.fields import Leftover
from reaper.judge import git, records
from reaper.judge.history import History
from reaper.judge.owners import Owners
from reaper.judge.verdict import decide
from reaper.judge.visit import EVERYONE, Visit
from reaper.linux import kernel_locks, machine, processes, snapshots
from reaper.linux.directory import Directory
from reaper.linux.open_files import OpenFiles
from reaper.linux.snapshots import Pin
from reaper.model import (
    NOBODY,
    READER_GRACE,
    Contents,
    Evidence,
    Judgement,
    Kind,
    Owner,
    Reason,
    Rule,
    Snapshot,
    State,
    Unrecognised,
)

_MOUNTED = Snapshot(Kind.SPECIAL, 0, 0, 0, 1, 0, 0.0, 0, unread="something is mounted on it or inside it")
_NO_READERS: frozenset[int] = frozenset()

Lock = tuple[Pin, Union[Contents, Unrecognised]]


class Batch:
    """Locks of one directory that are judged together. They stay pinned until it is closed."""

    def __init__(self, visit: Visit, directory: Directory) -> None:
        directory.refresh()
        self.visit, self.directory = visit, directory
        self.locks: dict[str, Lock] = {}
        self.remembered: set[str] = set()
        self.histories = visit.history.locks if visit.history else None

    def add(self, name: str, rule: Rule, afresh: bool = False) -> Lock:
        # What was learned about processes before a lock was read could miss its owner.
        self.__dict__.pop("owners", None)
        lock = None if afresh else self._unchanged(name, rule)
        if lock:
            self.remembered.add(name)
        else:
            self.remembered.discard(name)
            lock = read_lock(self.directory, name, rule)
        self.locks[name] = lock
        return lock

    def _unchanged(self, name: str, rule: Rule) -> Lock | None:
        """A local file whose owner the daemon awaits need not be opened at each sweep."""
        history = self.histories.get(self.directory.prefix + name) if self.histories else None
        last = history.awaited if history else None
        if not last or last.rule is not rule or last.snapshot.kind is not Kind.FILE or self.directory.network:
            return None
        if last.contents.by_creator:  # its record may have changed
            return None
        info = os.lstat(name, dir_fd=self.directory.fd)
        same = (info.st_ino, info.st_ctime_ns) == (last.snapshot.inode, last.snapshot.ctime_ns)
        return (Pin(-1, last.snapshot), last.evidence.contents) if same else None

    @cached_property
    def owners(self) -> Owners:
        said = (each for _, contents in self.locks.values() for each in (contents, getattr(contents, "or_else", None)))
        pids = [each.pid for each in said if isinstance(each, Contents) and each.pid]
        if self.histories is None:
            return Owners(self.directory, pids, None)
        histories = (self.histories.get(self.directory.prefix + name) for name in self.locks)
        return Owners(self.directory, pids, [history.job for history in histories if history and history.job])

    @cached_property
    def pausers(self) -> set[int]:
        return self.visit.pausers(self.directory)

    @cached_property
    def open_files(self) -> OpenFiles:
        return OpenFiles(self.directory)

    @cached_property
    def is_gits(self) -> bool:
        return git.repository_of(self.directory.real) is not None

    @cached_property
    def pid_max(self) -> int:
        return machine.pid_max()

    def close(self) -> None:
        for pin, _ in self.locks.values():
            pin.close()


def judge(batch: Batch, name: str, rule: Rule) -> Judgement:
    pin, contents = batch.locks.get(name) or batch.add(name, rule)
    history = None
    if batch.histories is not None:
        path = batch.directory.prefix + name
        history = batch.histories.get(path) or batch.histories.setdefault(path, History())
    evidence = _gather(batch, name, rule, pin, contents, history)
    verdict = decide(evidence, rule)
    if verdict.is_stale and isinstance(contents, Contents):
        if name in batch.remembered:  # nothing goes on what was only remembered
            batch.add(name, rule, afresh=True)
            return judge(batch, name, rule)
        # What follows costs more, and can only keep the lock.
        for meaning in _other_meanings(batch, name, rule, contents, evidence):
            other = _gather(batch, name, rule, pin, meaning, None)._replace(watched=evidence.watched)
            if not (other_verdict := decide(other, rule)).is_stale:
                return Judgement(name, rule, pin.snapshot, other, other_verdict)
        if evidence.owner.state is not State.ALIVE:
            evidence = _with_openers(batch, name, pin, evidence)
            verdict = verdict if evidence.readers is not None else decide(evidence, rule)
        if held_back := _held_back(batch, name, rule, pin.snapshot, evidence):
            evidence, verdict = held_back, decide(held_back, rule)
    return Judgement(name, rule, pin.snapshot, evidence, verdict)


def _other_meanings(
    batch: Batch, name: str, rule: Rule, contents: Contents, evidence: Evidence
) -> Iterator[Contents | Unrecognised]:
    """Where a file can be read in two ways, it stays unless both say that it is stale."""
    if isinstance(other := contents.or_else, Contents):
        yield other._replace(ttl=max(other.ttl or 0, rule.ttl_for(contents) or 0) or None)
    elif other:
        yield other
    if contents.pid is None:
        if contents.format != "git" and name.endswith(".lock") and batch.is_gits:
            yield Contents("git")
    elif (
        rule.format == "auto"
        and contents.format in ("pid", "host-pid")
        and evidence.owner.state is State.GONE
        and contents.pid >= batch.pid_max
    ):
        why = f"{contents.pid} is above this host's highest PID, so it may be a date or a counter"
        yield Unrecognised(Reason.UNRECOGNISED, why)


def _with_openers(batch: Batch, name: str, pin: Pin, evidence: Evidence) -> Evidence:
    """A process that has the lock open counts as its owner. One that only reads does so for a short while."""
    openers = batch.open_files.openers(name, pin)
    if not openers:
        return evidence._replace(readers=_NO_READERS)
    pids = sorted({opener.pid for opener in openers})
    if kernel_lock := kernel_locks.held_by(pids, batch.directory, pin.snapshot):
        return evidence._replace(kernel_lock=kernel_lock)
    users = sorted(
        {o.pid for o in openers if o.writes or min(evidence.quiet, processes.age_of(o.pid) or 0) < READER_GRACE}
    )
    if not users:
        return evidence._replace(readers=frozenset(pids))
    who = f"process {processes.describe(users)}" if users[0] else "a process that the reaper cannot see"
    owner = Owner(
        State.ALIVE, Reason.IN_USE, f"{who} has the lock open", users[0] or None, survivors=tuple(filter(None, users))
    )
    return evidence._replace(owner=owner)


def _held_back(batch: Batch, name: str, rule: Rule, snapshot: Snapshot, evidence: Evidence) -> Evidence | None:
    """By a pause of this very lock, or by `max_reaps`."""
    directory, visit = batch.directory, batch.visit
    paused = evidence.paused or visit.is_pause(directory, records.record_of(records.PAUSED, name), snapshot.uid)
    ends_in = 0.0
    if rule.max_reaps:
        most, window = rule.max_reaps
        reaps = sorted(records.read_reaps(directory, name, snapshot.uid)[0])[-most:]
        ends_in = min(reaps[0] - visit.clock(), 0) + window if len(reaps) == most else 0.0
    return evidence._replace(paused=paused, loop_ends_in=ends_in) if paused or ends_in > 0 else None


def read_lock(directory: Directory, name: str, rule: Rule) -> Lock:
    if name in directory.mounted:
        return Pin(-1, _MOUNTED), Unrecognised(Reason.UNRECOGNISED, _MOUNTED.unread)
    program = formats.named(directory.real, name)
    # Their content changes nothing, so they need not be readable.
    if rule.format == "flock" or (program and (program.protected or program.leftover is Leftover.KERNEL_LOCK)):
        unopened = Pin(-1, snapshots.peek(directory.fd, name)._replace(unread="it is never opened"))
        if program and program.protected:
            blocks = formats.may_block(program, unopened.snapshot)
            return unopened, Unrecognised(Reason.PROTECTED, program.advice, blocks=blocks)
        return unopened, Contents("flock")
    pin = snapshots.pin(directory.fd, name, directory.count_links, directory.lists_as_file(name))
    try:
        contents = formats.recognise(name, pin.snapshot, rule.format, program)
        if rule.only_files and pin.snapshot.kind is Kind.DIRECTORY:
            contents = Unrecognised(Reason.UNRECOGNISED, "it is a directory, and the rule's path names a file")
        if isinstance(contents, Contents) and contents.pid is None:
            if formats.TABLE[contents.format].needs_idle_git and not git.repository_of(directory.real):
                contents = Unrecognised(Reason.UNRECOGNISED, "it is not inside a git directory")
            elif records.wants_creator(contents, rule):
                contents = records.with_creator(directory, name, pin, contents)
    except BaseException:
        pin.close()
        raise
    return pin, contents


def _last_sign_of_life(contents: Contents | Unrecognised, snapshot: Snapshot) -> float:
    """A lock that was linked, moved or copied into place brings an old mtime along, but its ctime tells."""
    life = snapshot.changed
    if isinstance(contents, Contents):
        if formats.TABLE[contents.format].mtime_is_expiry:
            return life
        if contents.heartbeat:
            life = max(life, contents.heartbeat)
    modified = snapshot.modified
    return life if life > modified else modified


def _gather(
    batch: Batch, name: str, rule: Rule, pin: Pin, contents: Contents | Unrecognised, history: History | None
) -> Evidence:
    visit, directory, pausers, snapshot = batch.visit, batch.directory, batch.pausers, pin.snapshot
    now, life = visit.now, _last_sign_of_life(contents, snapshot)
    age = None if now is None or snapshot is _MOUNTED else now - life
    paused = bool(pausers) and (EVERYONE in pausers or snapshot.uid in pausers)
    # A dry run has no removal that would test for one.
    kernel_lock = None if visit.hurried and not rule.dry_run else visit.kernel_locks.find(directory, snapshot)
    watched = owned_for = 0.0
    if history:
        history.note_lock(snapshot, contents.pid if isinstance(contents, Contents) else None)
        watched = max(visit.began - history.since, 0.0)
    if isinstance(contents, Unrecognised):
        if contents is formats.EMPTY and batch.is_gits:
            contents = Unrecognised(Reason.AMBIGUOUS, "it is empty, and inside a git directory", "git")
        flock_file = bool(history and history.flock_file) or records.is_flock_file(directory, name, snapshot.uid)
        return Evidence(contents, NOBODY, age, kernel_lock, paused, flock_file=flock_file, watched=watched)

    traits, sharing = formats.TABLE[contents.format], visit.sharing(rule, snapshot.uid)
    if history and history.awaited and history.awaited.rule is rule:
        owner = history.awaited.evidence.owner
    else:
        owner = batch.owners.of(contents, pin, rule, sharing, history)
        if history and visit.hurried and owner.live_pid and not kernel_lock:  # a short job is over by the next visit
            kernel_lock = kernel_locks.held_by([owner.live_pid], directory, snapshot)
    revived = history.note_owner(owner, life) if history else False

    predates_boot, in_use = False, ""
    if contents.pid is None:
        sees_the_host = sharing.declared_local or not machine.in_container()
        predates_boot = not sharing.shared and sees_the_host and sharing.before_boot(snapshot.changed)
        predates_boot = predates_boot and contents.format not in ("git", "metadata", "regex")
        in_use = git.work_in(directory.real, sharing) if traits.needs_idle_git else ""
    elif history:
        owned_for = visit.began - history.owner_since
    if now is not None and (snapshot.entries or contents.started):
        owned_for = max(owned_for, now - min([contents.started or now, *(e.changed for _, e in snapshot.entries)]))

    flock_file = history is not None and history.flock_file
    if owner.state is not State.ALIVE or directory.may_have_own_files:
        flock_file = flock_file or records.is_flock_file(directory, name, snapshot.uid)
    flock_file = flock_file and not formats.blocks_by_existing(contents)
    return Evidence(
        contents, owner, age, kernel_lock, paused, predates_boot, flock_file, watched, revived, visit.since_outage,
        in_use, owned_for,
    )  # fmt: skip
