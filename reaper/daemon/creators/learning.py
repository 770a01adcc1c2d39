"""Learn that a name is a lock's, by seeing one job make it and remove it again."""

from __future__ import annotations

import os
import time
from collections.abc import Sequence
from contextlib import suppress

from reaper.daemon.creators import lineage
from reaper.daemon.creators.followed_file import FollowedFile
from reaper.daemon.creators.inbox import Notice
from reaper.daemon.creators.lineage import Link
from reaper.linux import processes
from reaper.linux.family_tree import FamilyTree
from reaper.linux.fanotify import CREATE, DELETE, MOVED_FROM
from reaper.state import known_locks

_MOST_IN_A_WINDOW = 200  # names that hold a date or a PID never come again, and a program may make thousands
_WINDOW = 10.0
_LATE = 0.1  # by which we may hear of a removal only after its job's end
_SECOND = 1e9


class Learning:
    def __init__(self, tree: FamilyTree) -> None:
        self._tree = tree
        self._window_began = 0.0
        self._lessons = 0  # in this window

    def learn_from(self, name: str, earlier: FollowedFile | None, notices: Sequence[Notice], is_there: bool) -> None:
        """`earlier` is the file that had the name at the last look."""
        links = earlier.job.links if earlier and earlier.job else None
        uid = earlier.uid if earlier else None
        creation = None
        for notice in notices:
            if notice.mask & CREATE and notice.mask & DELETE and is_there:
                return  # one process did both, and perhaps the removal first
            if notice.mask & CREATE:
                creation = notice
                links = None
                uid = None
            if notice.mask & DELETE and (links or creation) and self._has_room():
                self._learn(name, links or self._line_of(creation), notice, uid)
            if notice.mask & (DELETE | MOVED_FROM):
                creation = None
                links = None

    def _has_room(self) -> bool:
        if time.monotonic() > self._window_began + _WINDOW:
            self._window_began = time.monotonic()
            self._lessons = 0
        self._lessons += 1
        return self._lessons <= _MOST_IN_A_WINDOW

    def _line_of(self, creation: Notice | None) -> list[Link]:
        """For a job that was over before we came to look."""
        return lineage.of(creation.pid, time.monotonic() - creation.at, self._tree) if creation else []

    def _learn(self, name: str, links: Sequence[Link], removal: Notice, uid: int | None) -> None:
        place = removal.place
        if place.is_remote:
            depth = _depth_by_who_was_running(links, removal.at)
        else:
            depth = lineage.nearest_common(links, removal.node, self._tree)
        if depth is None:
            return
        if place.is_sticky and uid is None:
            uid = next(iter(processes.status_numbers(links[depth].pid, b"Uid")[1:]), None)
            if uid is None or not links[depth].is_running:
                return
        with suppress(OSError):  # `reaper check` says if the state cannot be written
            known_locks.note_lock(os.path.join(place.real, name), uid if place.is_sticky else None, depth)


def _depth_by_who_was_running(links: Sequence[Link], removed_at: float) -> int | None:
    """NFS says only that this host has removed it. That counts while the creator or its parent is still at work."""
    for depth, link in enumerate(links[:2]):
        if link.node and link.node.died > (removed_at - _LATE) * _SECOND and (depth or link.node.has_forked):
            return depth
    creator = links[0].node if links else None
    return 0 if creator and creator.died > (removed_at - _LATE) * _SECOND else None
