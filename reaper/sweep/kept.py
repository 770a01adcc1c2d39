"""A lock that we do not remove, as it should be shown."""

from __future__ import annotations

from reaper.judge import Batch
from reaper.linux import processes, snapshots
from reaper.model import Action, Judgement, Outcome, Reason
from reaper.sweep.preparing import is_under_way


def confirmed(outcome: Outcome, judgement: Judgement, batch: Batch) -> Outcome | None:
    """A short job may end between our reading of its lock and our look at its PID. None if the lock has gone since."""
    directory, snapshot = batch.directory, judgement.snapshot
    directory.refresh()
    there = directory.lstat(judgement.name)
    if not there or (there.st_ino, there.st_ctime_ns) != (snapshot.inode, snapshot.ctime_ns):
        return there and outcome._replace(action=Action.KEPT, reason=Reason.CHANGED)
    if (
        judgement.verdict.reap
        and judgement.rule.before_reap
        and is_under_way(directory, judgement, batch.visit.clock())
    ):
        return outcome._replace(action=Action.KEPT, reason=Reason.PREPARING)
    return outcome


def taken_at(judgement: Judgement, batch: Batch) -> float | None:
    """A heartbeat moves a lock's other times. Its birth stays, but may be that of an earlier owner's lock."""
    now, blocking, pid = batch.visit.now, judgement.blocking, judgement.evidence.owner.live_pid
    if now is None or blocking is None:
        return None
    born = snapshots.birth_of(batch.locks[judgement.name][0].fd) if pid == judgement.contents.pid and pid else None
    return now - max(blocking, min(now - born, processes.age_of(pid) or 0) if born and pid else 0)
