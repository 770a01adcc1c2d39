"""Evidence in, verdict out. No I/O and no clock.

A stale lock stops a job for ever, and a wrongly removed one runs it twice. So a lock goes only on proof that its owner
is gone, or on a time limit that someone set. The guards below are tried in order, and the first that fits decides.
"""

from __future__ import annotations

from reaper.model import Evidence, Reason, Rule, State, Unrecognised, Verdict

# How long a lock with no TTL must be quiet after something other than its dead owner touched it.
REVIVAL_QUIET = 60.0


def decide(evidence: Evidence, rule: Rule) -> Verdict:
    verdict = _decide(evidence, rule)
    if verdict.reap and evidence.paused:
        return Verdict(False, Reason.PAUSED)
    if verdict.reap and evidence.loop_ends_in > 0:
        return Verdict(False, Reason.CRASH_LOOP, evidence.loop_ends_in)
    return verdict


def _decide(evidence: Evidence, rule: Rule) -> Verdict:
    contents, owner = evidence.contents, evidence.owner
    if isinstance(contents, Unrecognised):
        if contents.reason is not Reason.PROTECTED and (evidence.kernel_lock or evidence.flock_file):
            return Verdict(False, Reason.HELD if evidence.kernel_lock else Reason.KERNEL_MANAGED)
        return Verdict(False, contents.reason)
    if evidence.kernel_lock:
        return Verdict(False, Reason.HELD)
    if contents.format == "flock" or evidence.flock_file:
        return Verdict(False, Reason.KERNEL_MANAGED)

    ttl = rule.ttl_for(contents)
    if rule.min_age or evidence.revived:
        wait = max(rule.min_age, (ttl or REVIVAL_QUIET) if evidence.revived else 0) - evidence.quiet
        if wait > 0:
            return Verdict(False, Reason.TOO_YOUNG, wait)
    if owner.state is State.GONE:
        return Verdict(True, owner.reason)
    if evidence.predates_boot and contents.pid is None and contents.host is None:
        return Verdict(True, Reason.REBOOTED)
    if evidence.in_use:
        return Verdict(False, Reason.IN_USE)

    if ttl is None or evidence.age is None:
        return Verdict(False, owner.reason)
    if evidence.quiet <= ttl:
        return Verdict(False, owner.reason, ttl - evidence.quiet)
    if evidence.since_outage < ttl:
        return Verdict(False, Reason.SETTLING, ttl - evidence.since_outage)
    alive = owner.state is State.ALIVE
    if (rule.if_alive == "keep" and (alive or owner.host_up)) or (contents.outlives_ttl and alive):
        return Verdict(False, Reason.OVERDUE)
    return Verdict(True, Reason.EXPIRED)
