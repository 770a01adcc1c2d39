"""Somebody's lock is in the way: the same sweep as the daemon's decides, on that one name."""

from reaper.jobs.errors import LockBusy, LockError
from reaper.model import Action, Config, Reason, Rule, Watch
from reaper.report import wording
from reaper.sweep.walk import Access, Sweep
from reaper.text import pattern_for, printable

_NO_LOCK = (Reason.UNRECOGNISED, Reason.AMBIGUOUS, Reason.KERNEL_MANAGED, Reason.PROTECTED)


def clear_if_stale(directory: str, name: str) -> LockBusy | None:
    """None if it is worth trying again at once."""
    # No TTL of ours applies: only the lock's own may expire it.
    watch = Watch(directory, (Rule(match=(pattern_for(name),)),))
    with Sweep(watch, Config(), Access.REMOVE, hurried=True) as sweep:
        sweep.tidy(sweep.visit.root, watch.rules)
        outcomes = [outcome for batch in sweep.run([name]) for outcome in batch]
    for outcome in outcomes:
        judgement = outcome.judgement
        if outcome.action is Action.REAPED or outcome.reason is Reason.CHANGED:
            continue
        message = printable(f"{outcome.path}: {wording.why(outcome)}")
        if judgement is None or outcome.reason is Reason.ERROR:
            raise LockError(message)
        if outcome.reason in _NO_LOCK:
            message = printable(f"{outcome.path} is in the way, but names no owner and will not go by itself")
            return Blocked(f"{message}; see `reaper explain`")
        return LockBusy(message, judgement.contents.pid, judgement.contents.host)
    return None


class Blocked(LockBusy):
    """Busy in a way that needs an admin. Skipping in silence would hide a job that can never run."""
