"""Somebody's lock is in the way: the same sweep as the daemon's decides, by the same config, on that one name."""

from __future__ import annotations

import os
import pwd
from contextlib import suppress
from functools import partial
from math import inf

from reaper.config import ConfigError
from reaper.model import DEFAULT_FILE, Action, Config, Reason, Rule, Watch
from reaper.run.errors import LockBusy, LockError, LockNeedsAdmin
from reaper.status.lock_status import LockStatus
from reaper.sweep.before_reap import BeforeReapHooks
from reaper.sweep.walk import Access, Sweep, until_the_hooks_have_ended
from reaper.text import printable
from reaper.watches.rules import Located, locate


def clear_if_stale(directory: str, name: str, config_file: str | None) -> LockBusy | None:
    """Return why the lock stays, or None if it is worth trying again at once."""
    config, default_rule, config_fault = _config(config_file)
    located = locate(config, directory, name, default_rule)
    # A dry run or an `exclude` holds back the watch, not a job that recovers its own lock.
    # A config that cannot be used may have a rule that would keep the lock, so then nothing is removed.
    rules = tuple(rule._replace(dry_run=bool(config_fault), is_excluded=False) for rule in located.watch.rules)
    watch = located.watch._replace(rules=rules)
    locks = _sweep(watch, located, skips_kernel_locks=True)
    if any(lock.needs_an_admin for lock in locks):  # only the slow table of kernel locks shows that it is in use
        locks = _sweep(watch, located, skips_kernel_locks=False)
    for lock in locks:
        if lock.action is Action.REAPED or lock.reason is Reason.CHANGED:
            continue
        if lock.judgement is None or lock.reason is Reason.ERROR:
            raise LockError(printable(f"{lock.path}: {lock.why}"))
        if lock.action is Action.WOULD_REAP:
            raise LockError(printable(f"{lock.path} is stale, but stays{config_fault}"))
        contents = lock.judgement.contents
        if complaint := lock.complaint_of_a_skipped_job:
            message = f"{complaint}{config_fault}. Next step: {lock.step_if_in_the_way.text}"
            return LockNeedsAdmin(printable(message), contents.pid, contents.host)
        return LockBusy(printable(f"{lock.path}: {lock.why}"), contents.pid, contents.host)
    return None


def _sweep(watch: Watch, located: Located, skips_kernel_locks: bool) -> list[LockStatus]:
    hooks = BeforeReapHooks(retry_after=inf)
    begin = partial(
        Sweep, watch, located.config, Access.REMOVE, before_reap=hooks, skips_kernel_locks=skips_kernel_locks
    )
    with begin() as sweep:
        sweep.tidy(sweep.visit.root, watch.rules)
        batches = until_the_hooks_have_ended(begin, hooks, sweep.run([located.relative]))
        return [lock for locks in batches for lock in locks]


def _config(file: str | None) -> tuple[Config, Rule, str]:
    """Return the config, the rule for a lock that it does not cover, and why it cannot be used, if so."""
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
