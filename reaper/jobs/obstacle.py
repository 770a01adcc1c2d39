"""Somebody's lock is in the way: the same sweep as the daemon's decides, on that one name."""

import re

from reaper.findings import Action
from reaper.jobs.errors import LockBusy, LockError
from reaper.judge.inspection import Inspector
from reaper.judge.visit import Access, Outages, Visit
from reaper.model import Reason
from reaper.report import wording
from reaper.rules import Config, Rule, Watch
from reaper.sweep.walk import Sweep
from reaper.text import printable

_NO_LOCK = (Reason.UNRECOGNISED, Reason.AMBIGUOUS, Reason.KERNEL_MANAGED, Reason.PROTECTED)


def clear_if_stale(directory: str, name: str) -> LockBusy | None:
    """None if it is worth trying again at once."""
    # No TTL of ours applies: only the lock's own may expire it.
    watch = Watch(directory, (Rule(match=(re.sub(r"([*?[])", r"[\1]", name),)),))
    with Visit(watch, Config(), Access.VISIT) as visit:
        sweep = Sweep(Inspector(visit, Outages().regain(visit), quick=True))
        sweep.tidy()
        outcomes = [outcome for batch in sweep.only([name]) for outcome in batch]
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
        return LockBusy(message, judgement.record.pid, judgement.record.host)
    return None


class Blocked(LockBusy):
    """Busy in a way that needs an admin. Skipping in silence would hide a job that can never run."""
