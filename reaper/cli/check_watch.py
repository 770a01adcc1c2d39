"""What `reaper check` finds out about one watch: its directory, its locks and its rules."""

from __future__ import annotations

import os
import shutil
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing

from reaper.cli.check_host import ERROR, MISSED_WITHOUT_FANOTIFY, OK, WARNING, Remark
from reaper.config.keys import COMMAND_KEYS
from reaper.daemon import creators
from reaper.daemon.creators.listener import Listener
from reaper.expected_runs import watched_jobs
from reaper.linux.directory import Directory
from reaper.model import Action, Judgement, OwnerState, Reason, Rule, Watch
from reaper.status import appearance, wording
from reaper.status.lock_status import LockStatus
from reaper.status.watch_status import WatchStatus
from reaper.text import counted, duration
from reaper.watches.visit import Visit

_OPEN_TO_A_TTL = (Reason.OWNER_ALIVE, Reason.CHILDREN_RUNNING, Reason.EXPIRED, Reason.TOO_YOUNG, Reason.PAUSED)


def on_its_directory(visit: Visit) -> Iterator[Remark]:
    root = visit.root
    yield OK, f"exists, on {root.mount.type}; {'shared with other hosts' if visit.hosts.shared else 'not shared'}"
    space = os.fstatvfs(root.fd)
    if (space.f_files and space.f_favail < 2) or (space.f_blocks and not space.f_bfree):
        yield ERROR, "cannot remove locks here: the file system is out of inodes or space, and a removal needs a little"
    elif space.f_flag & os.ST_RDONLY:
        yield ERROR, "cannot remove locks here: the file system is read-only"
    elif not os.access(".", os.W_OK | os.X_OK, dir_fd=root.fd, effective_ids=True):
        yield ERROR, f"cannot remove locks here: {wording.cause(PermissionError(13, 'Permission denied'), root)}"
    elif root.sticky and root.network and os.geteuid() == 0:
        yield WARNING, "under root_squash, root cannot remove users' locks here; then run reaper@USER.service instead"
    else:
        yield OK, "may remove locks here" if root.could_remove(os.geteuid()) else "may remove this user's locks here"
    yield from _on_creators(visit)


def _on_creators(visit: Visit) -> Iterator[Remark]:
    """The host's section says it if fanotify is not to be had at all."""
    owners = {rule.owner for rule in visit.watch.rules}
    if owners == {"content"}:
        return
    with closing(Listener(None)) as listener:
        try:
            listener.mark(visit.root)
        except OSError as error:
            why = creators.why_unavailable(error, visit.root)
            if "creator" in owners:
                yield WARNING, f"`owner: creator` learns no creators: {why}"
            elif not isinstance(error, PermissionError):
                yield OK, f"{MISSED_WITHOUT_FANOTIFY}, since nobody learns who made a lock here: {why}"


def on_its_locks(watch: Watch, root: Directory, status: WatchStatus, locks: Sequence[LockStatus]) -> Iterator[Remark]:
    for lock in locks:
        if lock.judgement and not root.could_remove(os.geteuid(), lock.judgement.snapshot.uid):
            yield ERROR, f"the directory is sticky, so only root or its owner can remove {lock.path}"
            break
    yield from ((WARNING, problem.sentence) for problem in status.problems)
    yield from [(ERROR, f"{lock.path} {lock.error}") for lock in locks if lock.action is Action.FAILED][:5]
    unmatched = f"{counted(status.unmatched, 'other entry', 'other entries')} matched no pattern"
    counts = f"{counted(len(locks), 'lock')}, {status.locks.by_state['stale']} stale; {unmatched}"
    yield WARNING if status.unmatched and not locks else OK, counts
    for rule in watch.rules:
        if rule.expect_every:
            yield from _on_expect_every(rule, watch, status, _locks_of(rule, locks), root.network)
    for number, rule in enumerate(watch.rules):
        if hidden := _why_hidden(rule, watch.rules[:number]):
            yield WARNING, f"{rule.source}: {hidden}; put this rule first"
        elif rule.dry_run:
            yield WARNING, f"{rule.source}: dry_run is on, so this rule removes nothing"
        yield from _on_a_rule(rule, _locks_of(rule, locks))


def _locks_of(rule: Rule, locks: Sequence[LockStatus]) -> dict[LockStatus, Judgement]:
    return {lock: lock.judgement for lock in locks if lock.judgement and lock.judgement.rule is rule}


def _on_expect_every(
    rule: Rule, watch: Watch, status: WatchStatus, locks: dict[LockStatus, Judgement], is_remote: bool
) -> Iterator[Remark]:
    path = next((path for path, expecting in watched_jobs.rules_of(watch).items() if expecting == rule), None)
    if path is None:
        yield ERROR, f"{rule.source}: expect_every is for one lock, so give `match` a single name"
    elif all(job.path != path or job.lacks_a_daemon for job in status.jobs):
        why = "only a daemon sees a lock come and go, and none watches it"
        yield WARNING, f"{rule.source}: expect_every raises no alarm for {path}: {why}"
    if is_remote:
        yield WARNING, f"{rule.source}: expect_every counts only the runs on this host"
    if rule.format != "flock" and any(map(_may_be_flocked, locks.values())):
        yield WARNING, f"{rule.source}: if its job flocks the file, expect_every needs `format: flock`"


def _may_be_flocked(judgement: Judgement) -> bool:
    return bool(judgement.evidence.kernel_lock) or judgement.evidence.flock_file or appearance.is_only_empty(judgement)


def _why_hidden(rule: Rule, earlier_rules: Sequence[Rule]) -> str:
    """Taking a pattern for a name finds one that lies wholly within another."""
    rivals = [earlier for earlier in earlier_rules if _reaches_as_far(earlier, rule)]
    hidden = [(pattern, rival) for pattern in rule.match for rival in rivals if rival.fits(pattern)]
    is_a_fallback = rule.match == Rule().match and {pattern for pattern, _ in hidden} != set(rule.match)
    if is_a_fallback or not hidden:
        return ""
    pattern, rival = hidden[0]
    fate = ", which is no dry run" if rule.dry_run and not rival.dry_run else ""
    return f"{pattern} is decided by the earlier rule {rival.source}{fate}"


def _reaches_as_far(earlier: Rule, rule: Rule) -> bool:
    """Whether it enters every subdirectory that `rule` enters."""
    if rule.depth == 1:
        return True
    return earlier.depth >= rule.depth and set(earlier.exclude) <= set(rule.exclude)


def _on_a_rule(rule: Rule, locks: dict[LockStatus, Judgement]) -> Iterator[Remark]:
    for key in COMMAND_KEYS:
        command = getattr(rule, key)
        if command and not shutil.which(command[0]):
            yield ERROR, f"{rule.source}: {key}: {command[0]} is not an executable"
    never_freed = [lock for lock in locks if lock.is_never_freed]
    for reason, count in Counter(lock.reason for lock in never_freed).items():
        example = next(lock for lock in never_freed if lock.reason is reason)
        finding = f"can never reap {counted(count, 'lock')} like {example.path}: {example.why}"
        yield WARNING, f"{rule.source}: {finding}. Next step: {example.next_step.text}"
    exposed = [
        lock for lock, judgement in locks.items() if lock.reason in _OPEN_TO_A_TTL and _lives_by_its_rule(judgement)
    ]
    if exposed and rule.ttl and rule.if_alive == "reap":
        first = min(exposed, key=lambda lock: lock.reason is not Reason.EXPIRED)
        when = "now" if first.reason is Reason.EXPIRED else f"once it is untouched for {duration(rule.ttl)}"
        finding = f"the ttl would remove {first.path} {when}, though its owner is alive"
        yield WARNING, f"{rule.source}: {finding}; {wording.setting(rule, 'if_alive', 'keep')} stops that"


def _lives_by_its_rule(judgement: Judgement) -> bool:
    """Whether its owner is alive, and the lock has no ttl of its own."""
    return judgement.evidence.owner.state is OwnerState.ALIVE and judgement.contents.ttl is None
