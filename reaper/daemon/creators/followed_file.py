"""Follow one lock from its making on, and work out what its record should say."""

from __future__ import annotations

import os
import stat
import time
from collections.abc import Callable, Iterable, Sequence
from math import inf
from typing import Any

from reaper.compat import NamedTuple
from reaper.daemon.creators import lineage, writer
from reaper.daemon.creators.inbox import Notice
from reaper.daemon.creators.job import CreatorsJob
from reaper.daemon.creators.lineage import Link
from reaper.daemon.creators.writer import Container, NamedChild
from reaper.linux import machine
from reaper.linux.directory import Directory
from reaper.linux.family_tree import FamilyTree, Node
from reaper.linux.fanotify import ARRIVES, ATTRIB, CLOSE_WRITE, MODIFY
from reaper.model import Contents, FileKind, JobState, ProcessIdentity, Rule, Snapshot, Unrecognised
from reaper.owners import creators
from reaper.state import known_locks

_WRITES = ARRIVES | MODIFY
_CHANGES = MODIFY | ATTRIB | CLOSE_WRITE
_SECOND = 1e9


class Look(NamedTuple):
    """A lock as it is now, and the notices of it since the last look."""

    directory: Directory
    name: str
    rule: Rule
    snapshot: Snapshot
    parsed: Contents | Unrecognised
    notices: Sequence[Notice]
    age: float  # since it last changed
    is_shared: bool
    lost_at: float  # when events were last lost

    @property
    def real_path(self) -> str:
        return os.path.join(self.directory.real, self.name)


class FollowedFile:
    def __init__(self, handle: str, tree: FamilyTree | None, on_exit: Callable[[], None]) -> None:
        self.handle = handle
        self.uid: int | None = None
        self.creation: Notice | None = None  # until its job has been looked up
        self.job: CreatorsJob | None = None
        self.recorded: dict[str, Any] | None = None
        self.record_name = ""  # if its record lies beside it
        self.next_look_in = inf
        self._tree = tree
        self._on_exit = on_exit
        self._awaited: set[Node] = set()
        self._container: Container | None = None  # while all changes since its write are known to be its own
        self._writers_init: ProcessIdentity | None = None  # the first process of the container that last wrote it
        self._child: NamedChild | None = None
        self._named_pid: int | None = None  # in the lock, at the last look
        self._has_written = False  # its creator has; on a network mount, a mere reader may have opened it first
        self._explained_change: float | None = None  # the latest change time that is known to be its own job's

    @property
    def is_worth_following(self) -> bool:
        """It has a record, or the next heartbeat of its job or its container may give it one."""
        return bool(self.recorded or self.job or self._writers_init)

    def close(self) -> None:
        self._await_exits(())

    def fields(self, look: Look) -> dict[str, Any] | None:
        """Return what its record should say now, or None if it should have none."""
        self.uid = look.snapshot.uid
        self.next_look_in = inf
        if self._tree:
            with self._tree.guard:
                self._tree.catch_up()
        nameless = creators.as_nameless(look.directory, look.name, look.rule, look.snapshot, look.parsed)
        if nameless:
            return self._of_its_creator(look, nameless)
        self.creation = None
        self.job = None
        if isinstance(look.parsed, Contents) and look.parsed.pid and self._tree:
            return self._of_its_writer(look, look.parsed, self._tree)
        self.close()
        return None

    def _of_its_creator(self, look: Look, nameless: Contents) -> dict[str, Any] | None:
        if self.creation:
            self._look_up_the_job(self.creation, look)
        job = self.job
        if job is None:
            return None
        self._note_how_it_was_made(job, look)
        if not self._has_written:
            return None
        is_declared = look.rule.owner == "creator"  # then the admin vouches that nobody takes the lock over
        if is_declared:
            self.next_look_in = job.end_the_probation()
        elif not self._is_still_its_own(job, look):
            return None
        known = known_locks.look_up(look.real_path, look.snapshot.uid if look.directory.sticky else None)
        fields = job.fields(known.depth if known else None, takes_any_signal=is_declared)
        if fields is None or is_declared:
            return fields
        is_an_empty_file = look.snapshot.kind is FileKind.FILE and not look.snapshot.size
        if nameless.may_be_no_lock and is_an_empty_file and job.may_be_a_flock_user(fields["job_state"]):
            return None
        return fields | {"changed": look.snapshot.changed}

    def _look_up_the_job(self, creation: Notice, look: Look) -> None:
        self.creation = None
        seconds_ago = max(look.age, time.monotonic() - creation.at)
        if links := lineage.of(creation.pid, seconds_ago, self._tree):
            self.job = CreatorsJob(links, creation.at)
            self._has_written = not look.directory.network
            self._explained_change = look.snapshot.changed
            self._await_exits(link.node for link in links)

    def _note_how_it_was_made(self, job: CreatorsJob, look: Look) -> None:
        creator = job.links[0]
        for notice in look.notices:
            if notice.pid != creator.pid:
                continue
            if notice.mask & ATTRIB:
                job.was_touched = True
            if notice.mask & (MODIFY | CLOSE_WRITE):
                self._has_written = True
            if notice.mask & CLOSE_WRITE and not creator.status:  # or it was closed by its failure
                job.was_closed_early = True
        if not self._has_written:
            self._has_written = _has_open_for_writing(creator.pid, look.real_path)

    def _is_still_its_own(self, job: CreatorsJob, look: Look) -> bool:
        """Another job may take a lock over, as with `touch`, and then the first one's end must not free it."""
        if self._tree is None:
            return False
        if look.lost_at > job.since or self._tree.unbroken_since > job.since * _SECOND:
            job.has_a_gap = True
        changes = [notice for notice in look.notices if notice.mask & _CHANGES]
        if any(lineage.nearest_common(job.links, notice.node, self._tree) is None for notice in changes):
            self.job = None
            return False
        for notice in _since_the_last_arrival(look.notices):
            if notice.mask & _CHANGES:
                depth = lineage.nearest_common(job.links, notice.node, self._tree) or 0
                job.highest_changer = max(job.highest_changer, depth)
        if changes or job.has_a_gap or look.snapshot.kind is FileKind.DIRECTORY:  # we hear nothing from inside that
            self._explained_change = look.snapshot.changed
        return self._explained_change == look.snapshot.changed

    def _of_its_writer(self, look: Look, contents: Contents, tree: FamilyTree) -> dict[str, Any] | None:
        changes = [notice for notice in look.notices if notice.mask & (ARRIVES | _CHANGES)]
        is_written = any(notice.mask & _WRITES for notice in changes)
        if is_written or contents.pid != self._named_pid:
            self._named_pid = contents.pid
            self._doubt_the_earlier_writer()
        if is_written:
            self._look_up_the_writer(look, contents, changes, tree)
        elif self._explained_change != look.snapshot.changed:
            self._look_up_who_touched_it(look, contents, changes, tree)
        fields = self._container.fields() if self._container else {}
        if self._child:
            fields |= self._child.fields(tree)
        if not fields:
            return None
        return fields | {"named_pid": contents.pid, "changed": look.snapshot.changed}

    def _doubt_the_earlier_writer(self) -> None:
        """The lock has been written again, and we may fail to learn by whom."""
        self._container = None
        self._writers_init = None
        if self._child:
            self._child.may_be_overwritten = True

    def _look_up_the_writer(self, look: Look, contents: Contents, changes: Sequence[Notice], tree: FamilyTree) -> None:
        assert contents.pid
        self._explained_change = look.snapshot.changed
        says_it_all = contents.start_ticks is not None or contents.pid_namespace is not None
        if says_it_all or look.age > lineage.FRESH:
            return
        self._container = self._container_of_all(look, contents, changes, tree)
        self._writers_init = self._container.init if self._container else None
        with tree.guard:
            named = self._container.owner if self._container else tree.find(contents.pid)
        if self._child and self._child.child is named:
            self._child.may_be_overwritten = False
        else:
            writers = [notice for notice in _since_the_last_arrival(changes) if notice.mask & _WRITES]
            self._child = writer.named_child(named, writers, time.monotonic() - look.age, tree)
        self._await_the_named_processes()

    def _look_up_who_touched_it(
        self, look: Look, contents: Contents, changes: Sequence[Notice], tree: FamilyTree
    ) -> None:
        """A touch can only confirm the writer's container. It may come from any other, as with `chown -R`."""
        self._container = None
        if not (changes and self._writers_init) or look.age > lineage.FRESH:
            return
        container = self._container_of_all(look, contents, changes, tree)
        if container and container.init == self._writers_init:
            self._container = container
            self._explained_change = look.snapshot.changed
            self._await_the_named_processes()

    def _await_the_named_processes(self) -> None:
        awaited = [self._container.owner] if self._container else []
        if self._child:
            awaited += [self._child.child, self._child.script]
        self._await_exits(awaited)

    @staticmethod
    def _container_of_all(
        look: Look, contents: Contents, changes: Sequence[Notice], tree: FamilyTree
    ) -> Container | None:
        """We cannot tell which of them came last, so they must agree."""
        if look.is_shared or look.lost_at >= changes[0].at:
            return None
        containers = []
        for notice in {notice.node: notice for notice in changes}.values():
            container = writer.container_of(notice, contents, look.directory, tree)
            if container is None:
                return None
            containers.append(container)
        return containers[-1] if len({each.init for each in containers}) == 1 else None

    def resume(self, record: dict[str, Any]) -> None:
        """Take over what an earlier daemon followed. Raises an error of any usual kind if its record is damaged."""
        tree = self._tree
        if tree is None or record["boot_id"] != machine.boot_id():
            return
        if "container" in record:
            self._named_pid = record["named_pid"]
            self._writers_init = ProcessIdentity(*record["container"])
        with tree.guard:
            tree.catch_up()
            if "job_processes" in record and record.get("job_state", JobState.RUNNING) == JobState.RUNNING:
                self._resume_the_job(record, tree)

    def _resume_the_job(self, record: dict[str, Any], tree: FamilyTree) -> None:
        recorded = [Link(int(pid), int(ticks)) for pid, ticks in record["job_processes"]]
        links = [link._replace(node=tree.find(link.pid)) if link.is_running else link for link in recorded]
        first_running = next((index for index, link in enumerate(links) if link.node), 0)
        self.job = CreatorsJob(links, time.monotonic(), max(int(record.get("job_depth", first_running)), 0))
        self.job.is_a_program = "pid" in record
        owners_depths = (depth for depth, link in enumerate(links) if link.pid == record.get("job_pid"))
        self.job.highest_changer = next(owners_depths, 0)
        self.job.was_touched = True
        self._has_written = True
        self._explained_change = record.get("changed")
        self._await_exits(link.node for link in links)

    def _await_exits(self, nodes: Iterable[Node | None]) -> None:
        if self._tree is None:
            return
        with self._tree.guard:
            for node in self._awaited:
                node.stop_telling(self._on_exit)
            self._awaited = set(filter(None, nodes))
            for node in self._awaited:
                node.tell_of_its_exit(self._on_exit)


def _since_the_last_arrival(notices: Sequence[Notice]) -> Sequence[Notice]:
    """Those before it are of an earlier file with this name."""
    arrivals = [at for at, notice in enumerate(notices) if notice.mask & ARRIVES]
    return notices[arrivals[-1] :] if arrivals else notices


def _has_open_for_writing(pid: int, real_path: str) -> bool:
    try:
        links = [f"/proc/{pid}/fd/{fd}" for fd in os.listdir(f"/proc/{pid}/fd")]
        return any(os.readlink(link) == real_path and os.lstat(link).st_mode & stat.S_IWUSR for link in links)
    except OSError:
        return False
