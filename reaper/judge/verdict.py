"""Evidence in, verdict out. No I/O and no clock.

A stale lock stops a job for ever, and a wrongly removed one runs it twice. So a lock goes only on proof that its owner
is gone, or on a time limit that someone set. The guards below are tried in order, and the first that fits decides.
"""

from enum import StrEnum
from math import inf
from typing import NamedTuple

from reaper.model import Contents, Reason, Unrecognised
from reaper.rules import Rule

# How long a lock with no TTL must be quiet after something other than its dead owner touched it.
REVIVAL_QUIET = 60.0


class State(StrEnum):
    ALIVE = "alive"
    GONE = "gone"
    UNKNOWN = "unknown"


class Owner(NamedTuple):
    state: State
    reason: Reason
    detail: str = ""
    live_pid: int | None = None  # the process whose exit is worth another look, as we number it
    start_ticks: int | None = None  # set if only that very process can have written the lock
    host_up: bool = False  # a reaper that could judge it is running, here or on its host


NOBODY = Owner(State.UNKNOWN, Reason.OWNER_UNKNOWN)


class Evidence(NamedTuple):
    reading: Contents | Unrecognised
    owner: Owner = NOBODY
    age: float | None = None  # since the last sign of life; negative if in the future, None without a clock
    held: bool = False
    paused: bool = False
    predates_boot: bool = False  # on a disk that no other host writes to
    seen_held: bool = False
    watched: float = 0.0  # how long the daemon has seen it unchanged
    revived: bool = False  # it showed life after the daemon saw its owner exit
    sighted: float = inf  # since the reaper last regained sight
    in_use: str = ""  # what works in its git repository

    @property
    def quiet(self) -> float:
        return max(self.age or 0.0, self.watched)


class Verdict(NamedTuple):
    reap: bool
    reason: Reason
    due: float | None = None  # time alone may change the verdict after this many seconds


def ttl_of(record: Contents, rule: Rule) -> float | None:
    if record.ttl is not None:
        return record.ttl
    return rule.ownerless_ttl if record.pid is None and rule.ownerless_ttl is not None else rule.ttl


def judge(evidence: Evidence, rule: Rule) -> Verdict:
    verdict = _judge(evidence, rule)
    return Verdict(False, Reason.PAUSED) if verdict.reap and evidence.paused else verdict


def _judge(evidence: Evidence, rule: Rule) -> Verdict:
    record, owner = evidence.reading, evidence.owner
    if isinstance(record, Unrecognised):
        if record.reason is Reason.PROTECTED:
            return Verdict(False, Reason.PROTECTED)
        if evidence.held:
            return Verdict(False, Reason.HELD)
        return Verdict(False, Reason.KERNEL_MANAGED if evidence.seen_held else record.reason)
    if evidence.held:
        return Verdict(False, Reason.HELD)
    if record.format == "flock" or (evidence.seen_held and not record.outlives_kernel_lock):
        return Verdict(False, Reason.KERNEL_MANAGED)

    ttl = ttl_of(record, rule)
    if rule.min_age or evidence.revived:
        wait = max(rule.min_age, (ttl or REVIVAL_QUIET) if evidence.revived else 0) - evidence.quiet
        if wait > 0:
            return Verdict(False, Reason.TOO_YOUNG, wait)
    if owner.state is State.GONE:
        return Verdict(True, owner.reason)
    if evidence.predates_boot and rule.format in ("pid", "dir") and record.pid is None and record.host is None:
        return Verdict(True, Reason.REBOOTED)
    if evidence.in_use:
        return Verdict(False, Reason.IN_USE)

    if ttl is None or evidence.age is None:
        return Verdict(False, owner.reason)
    if evidence.quiet <= ttl:
        return Verdict(False, owner.reason, ttl - evidence.quiet)
    if evidence.sighted < ttl:
        return Verdict(False, Reason.SETTLING, ttl - evidence.sighted)
    alive = owner.state is State.ALIVE
    if (rule.if_alive == "keep" and (alive or owner.host_up)) or (record.outlives_ttl and alive):
        return Verdict(False, Reason.OVERDUE)
    return Verdict(True, Reason.EXPIRED)
