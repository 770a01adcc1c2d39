"""Jobs that should run regularly, by `expect_every` in a rule or by `reaper run --expect-every`."""

from __future__ import annotations

import time
from math import inf

from reaper.compat import NamedTuple


class JobRecord(NamedTuple):
    """What `reaper run` notes of a job, if asked to. Times are by the file server's clock."""

    path: str  # of its lock
    now: float  # when this was read
    since: float = 0.0  # when the record began
    expect_every: float | None = None
    started: float | None = None
    host: str | None = None
    outcome: str | None = None  # none until that run has finished
    exit_status: int | None = None
    duration: float | None = None
    last_success: float | None = None
    damage: str = ""
    is_from_the_daemon: bool = False  # and not from `reaper run`, as for a rule's `expect_every`
    lacks_a_daemon: bool = False  # and none is running

    @classmethod
    def of_a_seen_job(cls, path: str) -> JobRecord:
        """For one that has no record and is not expected, but that the daemon has seen run."""
        return cls(path, time.time(), is_from_the_daemon=True)

    @property
    def due_in(self) -> float:
        return max(self.last_success or 0, self.since) + (self.expect_every or inf) - self.now

    @property
    def is_overdue(self) -> bool:
        """A damaged record could hide that it is."""
        return bool(self.damage) or self.due_in < 0
