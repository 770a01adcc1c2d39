"""For how long a lock may block others before that is a problem. No removal depends on any of this."""

from __future__ import annotations

import time
from math import inf

from reaper.linux import machine, processes, stopped
from reaper.model import JobState, Judgement, OwnerState, Reason, Rule, Unrecognised, UsualRuns
from reaper.owners.openers import READER_GRACE
from reaper.status import appearance

CHILDREN_WARNING = 3600.0
DOUBT_WARNING = 540.0  # so that a sweep every minute reports it within ten
STOPPED_WARNING = 600.0
STUCK_WARNING = 86400.0
_UNDECIDED = (Reason.PROTECTED, Reason.UNRECOGNISED, Reason.AMBIGUOUS, Reason.OWNER_UNKNOWN, Reason.FOREIGN_HOST)


def blocks_nobody(judgement: Judgement) -> bool:
    contents = judgement.evidence.contents
    if isinstance(contents, Unrecognised) and not contents.blocks:
        return True
    return appearance.is_an_idle_flock_file(judgement)


def is_never_freed(judgement: Judgement) -> bool:
    """Whether it may block a job, and neither time nor an exit that we can see will free it."""
    evidence = judgement.evidence
    reason = judgement.verdict.reason
    if reason is Reason.HELD:  # anyone who may read a file can take a shared lock on it
        is_a_read_lock = evidence.kernel_lock is not None and not evidence.kernel_lock.exclusive
        return is_a_read_lock and remains_a_lock_once_unlocked(judgement)
    if reason not in _UNDECIDED and not evidence.in_use:
        return False
    if judgement.verdict.due is not None or evidence.owner.live_pid or blocks_nobody(judgement):
        return False
    return not is_left_to_its_host(judgement)


def is_left_to_its_host(judgement: Judgement) -> bool:
    """Whether it names another host, whose reaper is up. Without a shared directory, that would be this reaper."""
    owner = judgement.evidence.owner
    if owner.reason is not Reason.FOREIGN_HOST or owner.live_pid:
        return False
    if judgement.verdict.reason is Reason.OVERDUE and judgement.rule.if_alive != "keep":
        return False  # its heartbeat has stopped, and that host may not be watching this name
    return owner.host_up and judgement.evidence.is_shared


def remains_a_lock_once_unlocked(judgement: Judgement) -> bool:
    """Of a file with a kernel lock on it: whether it still reads as a lock once that has ended."""
    contents = judgement.contents
    return contents.format not in ("", "flock") and not contents.is_undeclared and not judgement.evidence.flock_file


def is_kept_by_another(judgement: Judgement) -> bool:
    """Whether only another process than its owner keeps it."""
    evidence = judgement.evidence
    if evidence.kernel_lock:
        is_a_flock_file = evidence.flock_file or judgement.contents.is_undeclared
        return evidence.owner.state is OwnerState.GONE and not is_a_flock_file
    if judgement.verdict.reap:
        return False
    return bool(evidence.owner.survivors) or evidence.owner.reason is Reason.IN_USE or is_kept_by_a_launcher(judgement)


def is_held_by_a_leftover(judgement: Judgement) -> bool:
    """Whether the run that took it has ended, and what that has left keeps it."""
    evidence = judgement.evidence
    if evidence.kernel_lock:
        return evidence.kernel_lock.is_inherited
    return bool(evidence.owner.survivors) or evidence.owner.reason is Reason.IN_USE


def is_kept_by_a_launcher(judgement: Judgement) -> bool:
    """Whether a script that made it has crashed, while a process that started the script runs on."""
    owner = judgement.evidence.owner
    contents = judgement.contents
    return contents.job_state is JobState.CRASHED and owner.reason is Reason.OWNER_ALIVE and not contents.may_be_no_lock


def is_kept_by_a_guess(judgement: Judgement) -> bool:
    return bool(judgement.evidence.owner.doubt) or is_kept_by_a_launcher(judgement)


def is_kept_by_a_namesake(judgement: Judgement) -> bool:
    """Whether the process that keeps it may only have the same PID as its owner on another host or in a container."""
    owner = judgement.evidence.owner
    if not owner.live_pid or owner.survivors:
        return False
    return owner.reason is Reason.FOREIGN_HOST or bool(owner.doubt)


def has_lost_its_job(judgement: Judgement) -> bool:
    """Whether the script that made it has ended, and is not known to have crashed."""
    return judgement.evidence.owner.has_ended and judgement.verdict.reason is Reason.OWNER_UNKNOWN


def is_only_left_behind(judgement: Judgement) -> bool:
    """Whether nothing says that it is a lock, nor that its job crashed. An installer leaves such a file on purpose."""
    return judgement.contents.may_be_no_lock and has_lost_its_job(judgement)


def blocked_for(judgement: Judgement) -> float | None:
    """For how long it has kept others out, at the least."""
    evidence = judgement.evidence
    if blocks_nobody(judgement) or evidence.age is None or evidence.life is None:
        return None
    # The kernel keeps no time for a lock, and the file's means nothing.
    if evidence.kernel_lock and not (is_kept_by_another(judgement) or is_never_freed(judgement)):
        return _since_it_was_taken(evidence.kernel_lock.holder_age, evidence.usual_runs)
    longest = max(evidence.quiet, evidence.owned_for)
    if judgement.contents.format:  # a heartbeat moves none of these
        now = evidence.life + evidence.age
        longest = max([longest, *(now - entry.changed for _, entry in judgement.snapshot.entries)])
        if started := judgement.contents.started:
            longest = max(longest, min(now - started, _longest_possible_hold(judgement)))
    return longest


def _since_it_was_taken(holder_age: float | None, usual: UsualRuns | None) -> float | None:
    """Its holder may have waited for the run before."""
    if holder_age is None or usual is None:
        return holder_age
    return min(holder_age, max(time.time() - usual.last_end, 0))


def _longest_possible_hold(judgement: Judgement) -> float:
    """A recorded start may be in another time zone, or be a program's word for none."""
    job = judgement.evidence.owner.job or judgement.evidence.owner.outlived
    return machine.uptime() - job.start_ticks / processes.TICKS_PER_SECOND if job else inf


def _is_stopped(judgement: Judgement) -> bool:
    """Of whoever holds it."""
    evidence = judgement.evidence
    return evidence.kernel_lock.is_stopped if evidence.kernel_lock else evidence.owner.is_stopped


def is_stopped_for_good(judgement: Judgement) -> bool:
    """And not just throttled. This may take a moment."""
    if not _is_stopped(judgement):
        return False
    pid = judgement.holder or judgement.evidence.owner.live_pid
    return pid is None or stopped.stays_stopped(pid)


def warn_after(judgement: Judgement) -> float:
    """For how long it may block others without a warning."""
    rule = judgement.rule
    limit = rule.warn_after or min(_without_a_setting(judgement), _hung_after(judgement))
    if is_kept_by_another(judgement):
        return min(limit, _limit_if_kept_by_another(judgement))
    if has_lost_its_job(judgement) and not is_only_left_behind(judgement):
        # While it is recorded as running, a daemon may yet come to say that it crashed.
        return min(limit, DOUBT_WARNING) if judgement.contents.job_state is JobState.RUNNING else 0.0
    is_spared = judgement.verdict.reason is Reason.OVERDUE and not is_left_to_its_host(judgement)
    if is_spared or is_never_freed(judgement):
        # A lock that is past its ttl and stays is what the ttl was set to prevent.
        return min(limit, rule.ttl_for(judgement.contents) or inf)
    return limit


def quiet_for_a_live_owner(rule: Rule) -> float:
    """Up to this age, a lock whose owner is at work neither expires nor is a problem."""
    return min(rule.ttl or inf, rule.warn_after or STUCK_WARNING)


def _hung_after(judgement: Judgement) -> float:
    usual = judgement.evidence.usual_runs
    if usual is None or is_left_to_its_host(judgement):
        return inf
    return usual.hung_after if judgement.evidence.kernel_lock or appearance.seems_to_block(judgement) else inf


def _without_a_setting(judgement: Judgement) -> float:
    evidence = judgement.evidence
    if _is_stopped(judgement) and ((blocked_for(judgement) or 0) < STOPPED_WARNING or is_stopped_for_good(judgement)):
        return STOPPED_WARNING
    if evidence.owner.doubt:
        return DOUBT_WARNING
    if is_never_freed(judgement):
        if not appearance.seems_to_block(judgement):
            return inf
        if evidence.predates_boot or evidence.owner.state is OwnerState.GONE:
            return 0.0
    elif not _has_a_doubtful_owner(judgement):
        return inf
    return STUCK_WARNING if evidence.quiet >= STUCK_WARNING else inf  # a heartbeat is a sign of life


def _has_a_doubtful_owner(judgement: Judgement) -> bool:
    """Whether the live process that keeps it may well have outlived the job, or have nothing to do with it."""
    owner = judgement.evidence.owner
    if owner.is_a_worker or is_kept_by_a_namesake(judgement):
        return True
    return judgement.contents.may_outlive_its_job and not judgement.contents.may_be_no_lock


def _limit_if_kept_by_another(judgement: Judgement) -> float:
    """Under any rule, since what keeps the lock may have nothing to do with its job."""
    limit = judgement.rule.warn_after
    kernel_lock = judgement.evidence.kernel_lock
    if kernel_lock and not kernel_lock.exclusive:
        return 0.0
    if kernel_lock or judgement.evidence.owner.reason is Reason.IN_USE:
        return READER_GRACE
    if is_kept_by_a_guess(judgement):
        return DOUBT_WARNING
    return CHILDREN_WARNING if limit in (None, inf) else inf


def is_long_held(judgement: Judgement) -> bool:
    # Of a lock that stays past its ttl, only the owner's host warns.
    if judgement.verdict.reason is Reason.OVERDUE and judgement.evidence.owner.reason is not Reason.FOREIGN_HOST:
        return True
    limit = warn_after(judgement)
    if limit == inf:
        return False
    seconds = blocked_for(judgement)
    return seconds is not None and seconds >= limit


def spares_its_owner(judgement: Judgement) -> bool:
    """Whether it stays past its TTL."""
    if judgement.evidence.owner.state is not OwnerState.ALIVE:
        return False
    return judgement.rule.if_alive == "keep" or judgement.contents.outlives_ttl
