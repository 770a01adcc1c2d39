"""When the daemon should look at a lock again, if no event comes first."""

from __future__ import annotations

import time
from math import inf

from reaper.model import NOBODY, FileKind, Judgement, Reason
from reaper.runs import past_runs
from reaper.status import time_limits
from reaper.watches.tracked_locks import TrackedLock, Unchanged
from reaper.watches.visit import Visit

_FULL_RECHECK_AFTER = 0.1  # a recheck that has skipped the kernel's locks is followed by one that does not
_BEING_WRITTEN = 60.0  # a lock this young may be incomplete


def while_unchanged(judgement: Judgement, visit: Visit, interval: float) -> Unchanged | None:
    """For a lock whose owner's exit is awaited. None if every sweep must judge it all the same."""
    snapshot = judgement.snapshot
    evidence = judgement.evidence
    may_change_unseen = snapshot.kind is not FileKind.FILE or visit.root.network or judgement.contents.by_creator
    if evidence.owner.is_a_worker:  # it becomes long held with no setting
        return None
    if may_change_unseen or judgement.verdict.reason is not Reason.OWNER_ALIVE or evidence.life is None:
        return None
    blocked_for = time_limits.blocked_for(judgement) or 0
    limit = time_limits.warn_after(judgement)
    if blocked_for < past_runs.HUNG_AFTER:  # only then are its earlier runs looked up
        limit = min(limit, past_runs.HUNG_AFTER)
    warning_at_age = limit - (blocked_for - evidence.quiet)
    ttl = judgement.rule.ttl_for(judgement.contents) or inf
    up_to_age = min(ttl, warning_at_age) - interval
    return Unchanged(judgement.rule, snapshot.inode, snapshot.ctime_ns, evidence.life, up_to_age)


def has_a_deadline(judgement: Judgement) -> bool:
    return judgement.verdict.due is not None or time_limits.warn_after(judgement) < inf


def next_in(reason: Reason, judgement: Judgement, lock: TrackedLock, visit: Visit) -> float:
    """Return the seconds until the next recheck, which may be infinite."""
    delays = [inf]
    if visit.skips_kernel_locks or reason is Reason.CLAIM_BUSY:
        delays.append(_FULL_RECHECK_AFTER)
    if reason is Reason.PREPARING:
        delays.append(1.0)  # it may be another host's command
    if judgement.verdict.due is not None:
        delays.append(judgement.verdict.due - (time.monotonic() - visit.began) + 0.001)
        ttl = judgement.rule.ttl_for(judgement.contents)
        if visit.root.network and ttl:
            delays.append(ttl / 3)  # so that no outage long enough to stop a heartbeat goes unnoticed
    limit = time_limits.warn_after(judgement)
    blocked_for = time_limits.blocked_for(judgement) if limit < inf else None
    if blocked_for is not None and blocked_for < limit:
        delays.append(limit - blocked_for + 0.01)
    if reason is Reason.CHANGED or _may_change_unnoticed(reason, judgement):
        lock.rechecked_since = lock.rechecked_since or visit.began
        delays.append(max((visit.began - lock.rechecked_since) / 2, 0.005))
    return min(delays)


def _may_change_unnoticed(reason: Reason, judgement: Judgement) -> bool:
    """No event will tell when a lock directory gets its `pid`, or when a process lets go of a lock or leaves a job."""
    if reason is Reason.HELD:
        return time_limits.remains_a_lock_once_unlocked(judgement)
    if time_limits.is_kept_by_another(judgement):
        return True
    if judgement.contents.pid is not None or judgement.evidence.quiet >= _BEING_WRITTEN:
        return False
    snapshot = judgement.snapshot
    return snapshot.kind is FileKind.DIRECTORY or snapshot.links > 1 or judgement.evidence.owner != NOBODY
