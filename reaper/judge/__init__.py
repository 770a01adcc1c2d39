"""Decides whether a lock stays or goes. It reads, and never writes.

Every command gets its verdicts from `judge`: pin the lock, read it, gather the evidence, and let verdict.py decide.
"""

import os
from functools import cached_property

from reaper import formats
from reaper.judge import git, records
from reaper.judge.history import History
from reaper.judge.owners import Owners
from reaper.judge.verdict import decide
from reaper.judge.visit import EVERYONE, Visit
from reaper.linux import machine, snapshots
from reaper.linux.directory import Directory
from reaper.linux.snapshots import Pin
from reaper.model import NOBODY, Contents, Evidence, Judgement, Kind, Reason, Rule, Snapshot, State, Unrecognised

_MOUNTED = Snapshot(Kind.SPECIAL, 0, 0, 0, 1, 0, 0.0, 0, unread="something is mounted on it or inside it")

Lock = tuple[Pin, Contents | Unrecognised]


class Batch:
    """Locks of one directory that are judged together. They stay pinned until it is closed."""

    def __init__(self, visit: Visit, directory: Directory) -> None:
        directory.refresh()
        self.visit, self.directory = visit, directory
        self.locks: dict[str, Lock] = {}
        self.histories = visit.history.locks if visit.history else None

    def add(self, name: str, rule: Rule) -> Lock:
        # What was learned about processes before a lock was read could miss its owner.
        self.__dict__.pop("owners", None)
        lock = self.locks[name] = self._unchanged(name, rule) or read_lock(self.directory, name, rule)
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
        return Owners(identify=self.histories is not None)

    @cached_property
    def pausers(self) -> set[int]:
        return self.visit.pausers(self.directory)

    def close(self) -> None:
        for pin, _ in self.locks.values():
            pin.close()


def judge(batch: Batch, name: str, rule: Rule) -> Judgement:
    pin, contents = batch.locks.get(name) or batch.add(name, rule)
    history = None
    if batch.histories is not None:
        path = batch.directory.prefix + name
        history = batch.histories.get(path) or batch.histories.setdefault(path, History())
    evidence = _gather(batch, name, rule, pin.snapshot, contents, history)
    verdict = decide(evidence, rule)
    if verdict.reap and pin.fd < 0 and history and history.awaited:  # nothing goes on what was only remembered
        history.awaited = None
        batch.add(name, rule)
        return judge(batch, name, rule)
    return Judgement(name, rule, pin.snapshot, evidence, verdict)


def read_lock(directory: Directory, name: str, rule: Rule) -> Lock:
    if name in directory.mounted:
        return Pin(-1, _MOUNTED), Unrecognised(Reason.UNRECOGNISED, _MOUNTED.unread)
    protected = formats.protection(directory.real, name)
    if protected or rule.format == "flock":  # their content changes nothing, so they need not be readable
        unopened = Pin(-1, snapshots.peek(directory.fd, name)._replace(unread="it is never opened"))
        return unopened, Unrecognised(Reason.PROTECTED, protected) if protected else Contents("flock")
    pin = snapshots.pin(directory.fd, name, directory.count_links, directory.lists_as_file(name))
    try:
        contents = formats.recognise(name, pin.snapshot, rule.format)
        if isinstance(contents, Contents) and contents.pid is None:
            if formats.TABLE[contents.format].needs_idle_git and not git.repository_of(directory.real):
                contents = Unrecognised(Reason.UNRECOGNISED, "it is not inside a git directory")
            elif records.wants_creator(contents, rule):
                contents = records.with_creator(directory, name, pin, contents)
    except BaseException:
        pin.close()
        raise
    return pin, contents


def last_sign_of_life(contents: Contents | Unrecognised, snapshot: Snapshot) -> float:
    if isinstance(contents, Unrecognised):
        return snapshot.modified
    if formats.TABLE[contents.format].mtime_is_expiry:
        return snapshot.changed
    return snapshot.modified if contents.heartbeat is None else max(snapshot.modified, contents.heartbeat)


def _gather(
    batch: Batch, name: str, rule: Rule, snapshot: Snapshot, contents: Contents | Unrecognised, history: History | None
) -> Evidence:
    visit, directory, pausers = batch.visit, batch.directory, batch.pausers
    now, life = visit.now, last_sign_of_life(contents, snapshot)
    age = None if now is None or snapshot is _MOUNTED else now - life
    paused = bool(pausers) and (EVERYONE in pausers or snapshot.uid in pausers)
    # A dry run has no removal that would test for one.
    kernel_lock = None if visit.hurried and not rule.dry_run else visit.kernel_locks.find(directory, snapshot)
    watched = owned_for = 0.0
    if history:
        history.note_lock(snapshot, contents.pid if isinstance(contents, Contents) else None)
        watched = max(visit.began - history.since, 0.0)
    if isinstance(contents, Unrecognised):
        return Evidence(contents, NOBODY, age, kernel_lock, paused, watched=watched)

    traits, sharing = formats.TABLE[contents.format], visit.sharing(rule, snapshot.uid)
    if history and history.awaited and history.awaited.rule is rule:
        owner = history.awaited.evidence.owner
    else:
        owner = batch.owners.of(contents, snapshot, sharing, history.ticks if history else None)
    revived = history.note_owner(owner, life) if history else False

    predates_boot, in_use = False, ""
    if contents.pid is None:
        sees_the_host = sharing.declared_local or not machine.in_container()
        predates_boot = not sharing.shared and sees_the_host and sharing.before_boot(snapshot.changed)
        in_use = git.work_in(directory.real, sharing) if traits.needs_idle_git else ""
    elif history:
        owned_for = visit.began - history.owner_since
    if now is not None and (snapshot.entries or contents.started):
        owned_for = max(owned_for, now - min([contents.started or now, *(e.mtime for _, e in snapshot.entries)]))

    flock_file = history is not None and history.flock_file
    if owner.state is not State.ALIVE or directory.may_have_own_files:
        flock_file = flock_file or records.is_flock_file(directory, name, snapshot.uid)
    flock_file = flock_file and not traits.blocks_by_existing
    return Evidence(
        contents, owner, age, kernel_lock, paused, predates_boot, flock_file, watched, revived, visit.since_outage,
        in_use, owned_for,
    )  # fmt: skip
