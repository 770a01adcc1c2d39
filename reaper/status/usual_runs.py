"""Add to the evidence on a lock what its job's earlier runs were like, so that a hung run can be told."""

from __future__ import annotations

from collections.abc import Sequence

from reaper.linux import machine, processes, snapshots
from reaper.linux.directory import Directory
from reaper.model import Action, Judgement, Outcome
from reaper.runs import past_runs
from reaper.status import appearance, empty_files, time_limits
from reaper.watches.visit import Visit

_EVENT_DELAY = 0.1


def added_to(outcomes: Sequence[Outcome], directory: Directory, visit: Visit) -> list[Outcome]:
    return [_completed(outcome, directory, visit) for outcome in outcomes]


def _completed(outcome: Outcome, directory: Directory, visit: Visit) -> Outcome:
    judgement = outcome.judgement
    if judgement is None or outcome.action is not Action.KEPT:
        return outcome
    if _has_let_a_run_through(outcome.path, judgement, visit):
        return outcome._replace(judgement=empty_files.as_a_flock_file(judgement))
    if not _may_be_held_for_long(judgement):
        return outcome
    past = visit.past_runs.get(outcome.path)
    if past is None or past.usual is None:
        return outcome
    owned_for = max(judgement.evidence.owned_for, held_by_its_owner_for(directory, judgement))
    evidence = judgement.evidence._replace(usual_runs=past.usual, owned_for=owned_for)
    return outcome._replace(judgement=judgement._replace(evidence=evidence))


def _has_let_a_run_through(path: str, judgement: Judgement, visit: Visit) -> bool:
    """Of an empty file. Then it is a flock file, although each hold was too short to be seen."""
    if not appearance.is_only_empty(judgement) or judgement.contents.format or judgement.evidence.comes_and_goes:
        return False
    past = visit.past_runs.get(path)
    return past is not None and past.last_end > judgement.snapshot.changed + _EVENT_DELAY


def _may_be_held_for_long(judgement: Judgement) -> bool:
    """This spares most looks the reading of the store."""
    evidence = judgement.evidence
    if evidence.kernel_lock:
        return True
    if job := evidence.owner.job:
        return machine.uptime() - job.start_ticks / processes.TICKS_PER_SECOND >= past_runs.HUNG_AFTER
    return (time_limits.blocked_for(judgement) or 0) >= past_runs.HUNG_AFTER


def held_by_its_owner_for(directory: Directory, judgement: Judgement) -> float:
    """A heartbeat moves a lock's other times. Its birth stays, but may be that of an earlier owner's lock."""
    evidence = judgement.evidence
    pid = evidence.owner.live_pid
    born = snapshots.birth_of(directory.fd, judgement.name) if pid and pid == judgement.contents.pid else None
    if not (pid and born):
        return 0.0
    now = (evidence.life or 0) + (evidence.age or 0)
    return min(now - born, processes.age_of(pid) or 0)
