"""Hold what the kernel has told of a watch's locks until its worker reads them, in bounded memory."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Sequence
from math import inf

from reaper.compat import NamedTuple
from reaper.linux.family_tree import Node
from reaper.linux.fanotify import ARRIVES, LEAVES
from reaper.watches.rules import Rules

_MOST_PATHS = 10_000
_PATHS_TO_DROP = 1000  # at once, since choosing them means sorting all
_MOST_NOTICES = 200  # for one path
_KEPT_AT_EACH_END = 50  # of those, when there are too many


class Place(NamedTuple):
    """A directory whose files are followed for a watch."""

    inbox: Inbox
    prefix: str  # of its locks' paths
    real: str  # its path without symlinks
    rules: Rules
    is_sticky: bool
    is_remote: bool


class Notice(NamedTuple):
    """What one process has done to one lock."""

    mask: int
    pid: int  # 0 if the kernel did not say
    node: Node | None  # that process in the family tree
    at: float  # when we heard of it, by the monotonic clock
    place: Place
    handle: str | None = None  # of the file, on a network mount


class Inbox:
    def __init__(self, on_notice: Callable[[str], None]) -> None:
        """`on_notice` asks for a look at a path, if its notice may come after inotify's word of the same change."""
        self.on_notice = on_notice
        self.lost_at = -inf  # when events were last lost
        self._guard = threading.Lock()
        self._notices: dict[str, list[Notice]] = {}

    def put(self, path: str, notice: Notice) -> None:
        with self._guard:
            self._notices.setdefault(path, []).append(notice)
            self._keep_within_the_limits(path)

    def put_back(self, path: str, notices: Sequence[Notice]) -> None:
        """For the next look at that path. They go before any that have come since they were taken."""
        if notices:
            with self._guard:
                self._notices[path] = [*notices, *self._notices.get(path, ())]
                self._keep_within_the_limits(path)

    def take(self, path: str) -> list[Notice]:
        with self._guard:
            return self._notices.pop(path, [])

    def paths(self) -> list[str]:
        with self._guard:
            return list(self._notices)

    def _keep_within_the_limits(self, grown_path: str) -> None:
        """The notices of locks that are there go last, since a lock whose writer is unknown may be freed early."""
        if len(self._notices[grown_path]) > _MOST_NOTICES:
            _shorten(self._notices[grown_path])
            self.lost_at = time.monotonic()
        if len(self._notices) > _MOST_PATHS:
            gone_first = sorted(self._notices, key=lambda path: _chance_that_it_is_there(self._notices[path]))
            for path in gone_first[:_PATHS_TO_DROP]:
                del self._notices[path]
            self.lost_at = time.monotonic()


def _shorten(notices: list[Notice]) -> None:
    """Drop whole runs of the job if that is enough, so that no run's beginning is paired with another's end."""
    removals = [at for at, notice in enumerate(notices) if notice.mask & LEAVES]
    arrivals = [at for at, notice in enumerate(notices) if notice.mask & ARRIVES]
    if removals and arrivals:
        del notices[removals[0] + 1 : arrivals[-1]]
    if len(notices) > _MOST_NOTICES:
        del notices[_KEPT_AT_EACH_END:-_KEPT_AT_EACH_END]


def _chance_that_it_is_there(notices: Sequence[Notice]) -> float:
    last = next((notice for notice in reversed(notices) if notice.mask & (ARRIVES | LEAVES)), None)
    if last is None or not last.mask & LEAVES:
        return 1
    return 0.5 if last.mask & ARRIVES else 0  # the kernel merges one process's events, and their order is lost
