"""What a lock's job is doing and why, in one word and one short sentence.

`status`, the health line, the journal and the hooks all show these very words. wording.py has the longer explanation.
"""

from __future__ import annotations

from math import inf

from reaper.compat import NamedTuple, StrEnum
from reaper.linux import processes
from reaper.model import Action, Doubt, JobState, Judgement, Outcome, OwnerState, Reason, Unrecognised
from reaper.runs import Ending
from reaper.status import appearance, time_limits
from reaper.text import counted, duration


class Condition(StrEnum):
    HUNG = "hung"
    BLOCKED = "blocked"
    CRASHING = "crashing"
    LEFTOVER = "leftover"  # it is held by what an earlier run has left
    NOT_STARTED = "not-started"
    FAILING = "failing"
    STALE = "stale"
    PAUSED = "paused"
    UNKNOWN = "unknown"
    RUNNING = "running"
    IDLE = "idle"
    KEPT = "kept"  # and nothing says that it blocks a job


class Cause(NamedTuple):
    condition: Condition
    why: str
    seconds: float | None = None  # for how long it has been so

    @property
    def state(self) -> str:
        return self.condition.replace("-", " ")

    def __str__(self) -> str:
        return f"{self.state}: {self.why}"


def of_lock(outcome: Outcome, is_long_held: bool) -> Cause:
    judgement = outcome.judgement
    if judgement is None:
        return Cause(Condition.UNKNOWN, outcome.error)
    condition, why = _of_judged(outcome, judgement, is_long_held)
    return Cause(condition, why, time_limits.blocked_for(judgement))


def _of_judged(outcome: Outcome, judgement: Judgement, is_long_held: bool) -> tuple[Condition, str]:
    reason = outcome.reason
    evidence = judgement.evidence
    if outcome.action is Action.FAILED:
        return Condition.BLOCKED, outcome.error
    if reason is Reason.CRASH_LOOP and judgement.rule.max_reaps:
        most, window = judgement.rule.max_reaps
        return Condition.CRASHING, f"reaped {counted(most, 'time')} within {duration(window)}, so its lock stays"
    if reason is Reason.PAUSED:
        return Condition.PAUSED, "its lock is stale, but reaping is paused"
    if reason is Reason.CHANGED:
        return Condition.UNKNOWN, "its lock changed while it was read"
    if judgement.verdict.reap or reason is Reason.PREPARING:
        return Condition.STALE, _why_stale(judgement)
    if appearance.is_an_idle_flock_file(judgement):
        return Condition.IDLE, "its flock is free"
    if evidence.kernel_lock or evidence.owner.state is OwnerState.ALIVE:
        return _of_a_holder(judgement, is_long_held)
    if time_limits.is_left_to_its_host(judgement):
        return Condition.RUNNING, f"host {judgement.contents.host} holds it"
    return Condition.BLOCKED if is_long_held else Condition.KEPT, _why_undecided(judgement)


def _why_stale(judgement: Judgement) -> str:
    owner = judgement.evidence.owner
    if owner.reason is Reason.REBOOTED or judgement.verdict.reason is Reason.REBOOTED:
        return "its lock is from before the reboot"
    if owner.state is not OwnerState.GONE:
        return "its lock is past its ttl"
    if owner.exit_status is not None:
        return f"its last run ended: {Ending(owner.exit_status)}"
    return f"its owner {judgement.contents.pid} has gone" if judgement.contents.pid else "its program has gone"


def _of_a_holder(judgement: Judgement, is_long_held: bool) -> tuple[Condition, str]:
    evidence = judgement.evidence
    owner = evidence.owner
    pid = judgement.holder if evidence.kernel_lock else next(iter(owner.survivors), owner.live_pid)
    process = f"process {pid}" if pid else "a process"
    described = processes.describe([pid]) if pid else "a process"
    if time_limits.is_held_by_a_leftover(judgement):
        if owner.reason is Reason.IN_USE:
            return Condition.LEFTOVER, f"its owner has gone, but {described} has it open"
        doubt = f"{owner.doubt} " if owner.doubt is not Doubt.NONE else ""
        return Condition.LEFTOVER, f"held by {described}, {doubt}left by an earlier run"
    if not is_long_held:
        return Condition.RUNNING, f"process {described} holds it" if pid else "a process holds it"
    if time_limits.is_stopped_for_good(judgement):
        return Condition.HUNG, f"{process} holds it, and is stopped"
    if owner.is_a_worker:
        return Condition.BLOCKED, f"it names {described}, which outlives its requests"
    if judgement.contents.may_outlive_its_job:
        return Condition.BLOCKED, f"its holder is done, but {described} runs on"
    if time_limits.is_never_freed(judgement):
        return Condition.BLOCKED, f"{process} has a shared flock on it"
    return Condition.HUNG, f"{process} holds it{_past_which_limit(judgement)}"


def _past_which_limit(judgement: Judgement) -> str:
    usual = judgement.evidence.usual_runs
    if judgement.verdict.reason is Reason.OVERDUE:
        return ", past its ttl"
    if judgement.rule.warn_after not in (None, inf):
        return f", past its warn_after of {duration(judgement.rule.warn_after or 0)}"
    return f"; its longest run took {duration(usual.longest)}" if usual else ""


def _why_undecided(judgement: Judgement) -> str:
    contents = judgement.contents
    evidence = judgement.evidence
    reason = judgement.verdict.reason
    if reason is Reason.EXCLUDED:
        return "the config excludes it"
    if reason is Reason.PROTECTED:
        return "its program must clear this file itself"
    if reason in (Reason.TOO_YOUNG, Reason.SETTLING):
        return f"its lock is judged again in {duration(judgement.verdict.due or 0)}"
    if evidence.in_use:
        return "git may be at work there"
    if contents.job_state is JobState.CRASHED:
        return "its job crashed; the file may be no lock"
    if time_limits.has_lost_its_job(judgement):
        is_known = contents.job_state is JobState.FINISHED
        return "its script finished and left the file" if is_known else "its job ended unseen, and left the file"
    if appearance.is_plainly_no_lock(judgement):
        return "it is no lock"
    if isinstance(evidence.contents, Unrecognised):
        return "it is empty, and names no owner" if appearance.is_only_empty(judgement) else "it names no clear owner"
    if time_limits.is_kept_by_a_namesake(judgement):
        return f"process {evidence.owner.live_pid} may only have its owner's PID"
    if evidence.owner.reason is Reason.FOREIGN_HOST:
        return f"only host {contents.host} can check its owner"
    return f"cannot tell if its owner {contents.pid} lives" if contents.pid else "it names no owner"
