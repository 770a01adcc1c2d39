"""The verdict: a lock may go if one of its grounds is proven, and no veto stands that those grounds do not waive."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import closing
from enum import IntEnum
from typing import Optional, Union

from reaper.compat import NamedTuple
from reaper.gate import reading
from reaper.gate.case import Batch, Case
from reaper.gate.nomination import (
    Forced,
    Grounds,
    HostIsGone,
    JobIsDead,
    Nomination,
    Ordered,
    PredatesBoot,
    Released,
    TtlIsOver,
)
from reaper.gate.proving import prove
from reaper.gate.site import Site
from reaper.linux import kernel_locks
from reaper.linux.directory import Directory
from reaper.model import FileKind, Judgement, OwnerState, Reason, Unrecognised, Verdict, keep

REVIVAL_QUIET = 60.0  # how long a lock with no TTL must be quiet, after something other than its dead owner touched it


def replaced(case: Case, grounds: Grounds) -> Verdict | None:
    """It is not the lock that was nominated."""
    nominated = case.nomination.lock
    return keep(Reason.CHANGED) if nominated is not None and nominated != case.snapshot else None


def protected(case: Case, grounds: Grounds) -> Verdict | None:
    """Removing it loses data, or hides a crash from its program."""
    is_protected = isinstance(case.parsed, Unrecognised) and case.parsed.reason is Reason.PROTECTED
    return keep(Reason.PROTECTED) if is_protected else None


def held(case: Case, grounds: Grounds) -> Verdict | None:
    """The kernel lists a lock on it."""
    return keep(Reason.HELD) if case.kernel_lock else None


def excluded(case: Case, grounds: Grounds) -> Verdict | None:
    """The config does not let the reaper have this name."""
    return None if case.rule.allows(case.name) else keep(Reason.EXCLUDED)


def flock_file(case: Case, grounds: Grounds) -> Verdict | None:
    """Jobs flock it, and removing it would let two of them in."""
    return keep(Reason.KERNEL_MANAGED) if case.contents.format == "flock" or case.is_flock_file else None


def unrecognised(case: Case, grounds: Grounds) -> Verdict | None:
    """It may be no lock."""
    return keep(case.parsed.reason) if isinstance(case.parsed, Unrecognised) else None


def unread(case: Case, grounds: Grounds) -> Verdict | None:
    """The journal could not bring it back. git does not need its pending data again."""
    snapshot = case.snapshot
    known_as = case.contents.format
    if snapshot.unread and known_as != "git":
        return keep(Reason.UNRECOGNISED)
    return keep(Reason.UNRECOGNISED) if snapshot.kind is FileKind.DIRECTORY and not known_as else None


def too_young(case: Case, grounds: Grounds) -> Verdict | None:
    """It was touched within `min_age`, or after its owner's exit."""
    wanted = case.rule.min_age
    if case.is_revived:
        wanted = max(wanted, case.ttl or REVIVAL_QUIET)
    return keep(Reason.TOO_YOUNG, due=wanted - case.quiet) if case.quiet < wanted else None


def git_at_work(case: Case, grounds: Grounds) -> Verdict | None:
    """git's locks name nobody, so any git in that repository may be the owner."""
    return keep(Reason.IN_USE) if case.git_at_work else None


def may_be_no_lock(case: Case, grounds: Grounds) -> Verdict | None:
    """Its creator has crashed, but may have meant it to stay: no job has been seen to remove it."""
    return keep(Reason.AMBIGUOUS) if case.contents.may_be_no_lock else None


def second_meaning(case: Case, grounds: Grounds) -> Verdict | None:
    """It can be read in two ways, and only one says that it is stale."""
    for other in case.other_meanings():
        verdict = decide(other, Asked.ALWAYS)
        if not verdict.reap:
            case.other_meaning = other
            return verdict
    return None


def in_use(case: Case, grounds: Grounds) -> Verdict | None:
    """A process has it open, and counts as its live owner."""
    if case.owner.state is OwnerState.ALIVE:  # the grounds have allowed for that
        return None
    users = case.look_for_users()
    if users.kernel_lock:
        return keep(Reason.HELD)
    if users.owner is None:
        return None
    if isinstance(grounds, TtlIsOver):
        return keep(Reason.OVERDUE) if case.spares_a_live_owner else None
    has_time_left = case.ttl is not None and case.quiet < case.ttl
    return keep(Reason.IN_USE, due=(case.ttl or 0) - case.quiet if has_time_left else None)


def paused(case: Case, grounds: Grounds) -> Verdict | None:
    """An administrator has stopped the reaping."""
    return keep(Reason.PAUSED) if case.is_paused() else None


def crash_loop(case: Case, grounds: Grounds) -> Verdict | None:
    """It has been reaped as often as `max_reaps` allows."""
    ends_in = case.crash_loop_ends_in()
    return keep(Reason.CRASH_LOOP, due=ends_in) if ends_in > 0 else None


def dry_run(case: Case, grounds: Grounds) -> Verdict | None:
    """Its rule only observes."""
    return keep(Reason.EXCLUDED) if case.rule.dry_run else None


def unprepared(case: Case, grounds: Grounds) -> Verdict | None:
    """Its `before_reap` has not succeeded."""
    return keep(Reason.PREPARING) if case.rule.before_reap and not case.nomination.is_prepared else None


def taken(case: Case, grounds: Grounds) -> Verdict | None:
    """We cannot take its kernel lock. That also finds a holder on another host."""
    return keep(Reason.HELD) if kernel_locks.is_held(case.directory, case.pin.fd, case.snapshot) else None


def changed(case: Case, grounds: Grounds) -> Verdict | None:
    """It changed while it was being judged, as when its job ended and the next one began."""
    return None if reading.is_unchanged(case.directory, case.name, case.pin) else keep(Reason.CHANGED)


class Asked(IntEnum):
    ALWAYS = 0  # it explains a lock better than grounds that do not hold
    IF_PROVEN = 1  # it costs more, or can get in a live job's way
    BEFORE_THE_MOVE = 2  # it means nothing to a command that only looks


Veto = Callable[[Case, Grounds], Optional[Verdict]]

VETOES: tuple[tuple[Veto, Asked], ...] = (
    (replaced, Asked.ALWAYS),
    (protected, Asked.ALWAYS),
    (held, Asked.ALWAYS),
    (excluded, Asked.ALWAYS),
    (flock_file, Asked.ALWAYS),
    (unrecognised, Asked.ALWAYS),
    (unread, Asked.ALWAYS),
    (too_young, Asked.ALWAYS),
    (git_at_work, Asked.ALWAYS),
    (may_be_no_lock, Asked.IF_PROVEN),
    (second_meaning, Asked.IF_PROVEN),
    (in_use, Asked.IF_PROVEN),
    (paused, Asked.IF_PROVEN),
    (crash_loop, Asked.IF_PROVEN),
    (dry_run, Asked.BEFORE_THE_MOVE),
    (unprepared, Asked.BEFORE_THE_MOVE),
    (taken, Asked.BEFORE_THE_MOVE),
    (changed, Asked.BEFORE_THE_MOVE),
)

_HOLD_BACK_A_SWEEP: set[Veto] = {paused, crash_loop, dry_run, unprepared}
_DOUBTS: set[Veto] = {
    excluded,
    flock_file,
    unrecognised,
    too_young,
    git_at_work,
    may_be_no_lock,
    second_meaning,
    in_use,
}
WAIVED: dict[type, set[Veto]] = {
    JobIsDead: set(),
    PredatesBoot: set(),
    TtlIsOver: set(),
    Ordered: _HOLD_BACK_A_SWEEP,
    HostIsGone: _HOLD_BACK_A_SWEEP,
    Forced: _HOLD_BACK_A_SWEEP | _DOUBTS,
    # An owner that lets go is not bound by a kernel lock that someone else has put on its file.
    Released: _HOLD_BACK_A_SWEEP | _DOUBTS | {held, taken},
}


def decide(case: Case, up_to: Asked) -> Verdict:
    last_veto = None
    for grounds in case.nomination.grounds:
        proof = prove(grounds, case)
        if not proof.reap:
            continue
        last_veto = _first_veto(case, grounds, up_to)
        if last_veto is None:
            return proof
    if last_veto:
        return last_veto
    # No grounds hold. A veto may still say better why the lock stays.
    return _first_veto(case, grounds, Asked.ALWAYS) or proof


def _first_veto(case: Case, grounds: Grounds, up_to: Asked) -> Verdict | None:
    waived = WAIVED[type(grounds)]
    for veto, asked in VETOES:
        if asked > up_to or veto in waived:
            continue
        if verdict := veto(case, grounds):
            return verdict
    return None


def judgement_of(case: Case, up_to: Asked) -> Judgement:
    verdict = decide(case, up_to)
    return Judgement(case.name, case.rule, case.snapshot, case.evidence(), verdict)


class Failure(NamedTuple):
    name: str
    error: OSError
    judgement: Judgement | None = None  # if it was stale, and could not be removed

    @classmethod
    def without_traceback(cls, name: str, error: OSError, judgement: Judgement | None = None) -> Failure:
        """The error's traceback would keep the whole batch in memory, and many locks vanish while they are read."""
        return cls(name, error.with_traceback(None), judgement)


Result = Union[Judgement, Failure]


def judge(site: Site, directory: Directory, nominations: Sequence[Nomination]) -> list[Result]:
    """What a removal would come to. This takes no claim and writes nothing."""
    with closing(Batch(site, directory, nominations)) as batch:
        results: list[Result] = [Failure.without_traceback(name, error) for name, error in batch.unreadable.items()]
        for case in batch.cases:
            try:
                results.append(judgement_of(case, Asked.IF_PROVEN))
            except OSError as error:
                results.append(Failure.without_traceback(case.name, error))
    return results


def load_ahead() -> None:
    """Load now what a verdict may need. After an upgrade, or short of descriptors, a daemon could not do so later."""
    import reaper.owners.liveness  # noqa: F401
