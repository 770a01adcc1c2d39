"""Somebody's lock is in the way: the same sweep as the daemon's decides, by the same config, on that one name."""

from __future__ import annotations

import os
import pwd
from contextlib import suppress
from functools import partial
from math import inf

from reaper.config import ConfigError
from reaper.model import DEFAULT_FILE, Action, Config, Judgement, Outcome, Reason, Rule, State
from reaper.run.errors import Blocked, LockBusy, LockError
from reaper.status import advice, time_limits, wording
from reaper.sweep.before_reap import Preparations
from reaper.sweep.walk import Access, Sweep, to_the_end
from reaper.text import printable
from reaper.watches.rules import locate

_NEEDS_AN_ADMIN = (Reason.UNRECOGNISED, Reason.AMBIGUOUS, Reason.KERNEL_MANAGED, Reason.PROTECTED, Reason.PAUSED)


def clear_if_stale(directory: str, name: str, config_file: str | None) -> LockBusy | None:
    """None if it is worth trying again at once."""
    config, rule, fault = _config(config_file)
    located = locate(config, directory, name, rule)
    # A dry run or an `exclude` holds back the watch, not a job that recovers its own lock.
    # A config that cannot be used may have a rule that would keep the lock, so then nothing is removed.
    rules = tuple(each._replace(dry_run=bool(fault), is_excluded=False) for each in located.watch.rules)
    watch = located.watch._replace(rules=rules)
    outcomes, preparations = [], Preparations(retry_after=inf)
    for hurried in (True, False):  # only the slow table of kernel locks shows that an empty file is in use
        begin = partial(Sweep, watch, located.config, Access.REMOVE, hurried=hurried, preparations=preparations)
        with begin() as sweep:
            sweep.tidy(sweep.visit.root, watch.rules)
            outcomes = [
                outcome for batch in to_the_end(begin, preparations, sweep.run([located.relative])) for outcome in batch
            ]
        if not any(outcome.reason in _NEEDS_AN_ADMIN for outcome in outcomes):
            break
    for outcome in outcomes:
        judgement = outcome.judgement
        if outcome.action is Action.REAPED or outcome.reason is Reason.CHANGED:
            continue
        if judgement is None or outcome.reason is Reason.ERROR:
            raise LockError(printable(f"{outcome.path}: {wording.why(outcome)}"))
        if outcome.action is Action.WOULD_REAP:
            raise LockError(printable(f"{outcome.path} is stale, but stays{fault}"))
        owner = judgement.contents.pid, judgement.contents.host
        if trouble := _trouble(outcome, judgement):
            step = advice.next_step(outcome, config_file)
            return Blocked(printable(f"{outcome.path} {trouble}{fault}. Next step: {step}"), *owner)
        return LockBusy(printable(f"{outcome.path}: {wording.why(outcome)}"), *owner)
    return None


def _config(file: str | None) -> tuple[Config, Rule, str]:
    """And the rule for a lock that it does not cover, under which only the lock's own TTL can expire it."""
    candidates = [DEFAULT_FILE]
    with suppress(KeyError):  # as reaper@USER.service
        candidates.insert(0, f"{os.path.dirname(DEFAULT_FILE)}/{pwd.getpwuid(os.geteuid()).pw_name}/reaper.yaml")
    file = file or next(filter(os.path.lexists, candidates), None)
    if file is None:
        return Config(), Rule(), ""
    from reaper.config import files, paths

    try:
        return paths.expanded(files.load(file), paths.PLAIN_PATIENCE), Rule(), ""
    except ConfigError as error:  # it may say that the directory is shared, so assume that
        return Config(file=file), Rule(shared=True), f"; the config could not be used ({error})"


def _trouble(outcome: Outcome, judgement: Judgement) -> str:
    """Nothing if the lock has a live owner, or will go in time."""
    owner, why = judgement.evidence.owner, wording.why(outcome)
    if outcome.reason is Reason.CRASH_LOOP:
        return f"is kept: {why}"
    if owner.survivors and judgement.contents.keeper:
        return f"is kept by what an earlier run left behind: {why}; end that, or use `--children ignore`"
    if time_limits.is_outlived(judgement) and time_limits.is_long_held(judgement):
        return f"is kept by another process than its owner: {why}"
    if owner.reason is Reason.FOREIGN_HOST and outcome.reason is Reason.OVERDUE and judgement.verdict.due:
        return f"has no heartbeat, but the reaper of its host has not freed it: {why}"
    if time_limits.is_stopped(judgement) and time_limits.is_long_held(judgement):
        return f"is held by a job that makes no progress: {why}"
    if time_limits.is_long_kept_by_a_namesake(judgement):
        return f"is kept by a process that may only have its owner's PID: {why}"
    unknown = owner.state is State.UNKNOWN and outcome.reason is owner.reason and judgement.verdict.due is None
    may_be_alive = owner.live_pid or time_limits.is_left_to_its_host(judgement)
    if outcome.reason in _NEEDS_AN_ADMIN or (unknown and not may_be_alive):
        return f"is in the way and will not go by itself ({outcome.reason}): {why}"
    return ""
