"""Take a path, and return its lock's whole status. Nothing in a watch is written.

The lock's watch, rule, pauses and hosts are found here, so no caller can judge it in another context. A sweep, which
has walked to its locks already, joins in at `outcome_of` and `statuses_of`.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress

from reaper import formats
from reaper.compat import NamedTuple
from reaper.expected_runs import JobRecord, copies, job_records, watched_jobs
from reaper.gate import reading, verdict
from reaper.gate.nomination import Nomination
from reaper.gate.verdict import Failure, Result
from reaper.linux import kernel_locks, machine, snapshots
from reaper.linux.directory import Directory
from reaper.model import Action, Config, FileKind, Judgement, Outcome, Reason, Rule, Snapshot, Watch
from reaper.state import own_files
from reaper.status import appearance, empty_files, time_limits, usual_runs, wording
from reaper.status.job_status import JobStatus
from reaper.status.lock_status import LockStatus
from reaper.status.next_steps import LockContext
from reaper.watches import rules
from reaper.watches.rules import Located
from reaper.watches.visit import Visit

_BATCH = 128  # locks that are open at once
_DESCRIPTORS_FOR_A_VERDICT = 16
_ON_ANOTHER_MOUNT = "it is on another mount than its watch; give it a watch of its own"
_DEFAULT_RULE = Rule()


class Hints(NamedTuple):
    """What the caller knows of a lock."""

    rule: Rule = _DEFAULT_RULE  # for a lock that no watch covers
    is_found_by_content: bool = False  # its name is not that of a lock
    is_surely_a_lock: bool = False  # as a job's script can show
    is_no_flock_file: bool = False


_NO_HINTS = Hints()


class Inspection(NamedTuple):
    lock: LockStatus
    job: JobStatus | None  # if its job is expected to run, or has been seen to
    located: Located
    visit: Visit | None  # None if its directory is missing


def inspect(path: str, config: Config, hints: Hints = _NO_HINTS) -> Inspection:
    """Raises OSError if its directory is there, but cannot be read."""
    return Inspector(config).inspect(path, hints)


class Inspector:
    """For many locks, which share one look at the kernel's table of locks."""

    def __init__(
        self,
        config: Config,
        on_judged: Callable[[Directory, Judgement], None] | None = None,
        lock_table: kernel_locks.KernelLockTable | None = None,
    ) -> None:
        self._config = config
        self._on_judged = on_judged
        self.kernel_locks = lock_table or kernel_locks.KernelLockTable()
        self._in_advance: dict[tuple[str, Hints], Inspection] = {}

    def inspect_in_advance(self, locks: Iterable[tuple[str, Hints]]) -> None:
        """List each directory only once, and keep the answers for `inspect`. After an error, that tries for itself."""
        names_by_directory: dict[str, dict[str, Hints]] = {}
        for path, hints in locks:
            directory, name = os.path.split(path)
            names_by_directory.setdefault(directory, {})[name] = hints
        for directory, names in names_by_directory.items():
            with suppress(OSError):
                for inspection in self.inspect_all(directory, names):
                    name = inspection.located.name
                    self._in_advance[os.path.join(directory, name), names[name]] = inspection

    def inspect(self, path: str, hints: Hints = _NO_HINTS) -> Inspection:
        if (path, hints) in self._in_advance:
            return self._in_advance[path, hints]
        directory, name = os.path.split(path)
        (inspection,) = self.inspect_all(directory, {name: hints})
        return inspection

    def inspect_all(self, directory: str, names: Mapping[str, Hints]) -> Iterator[Inspection]:
        by_watch: dict[Watch | None, dict[str, Located]] = {}
        for name in sorted(names):
            located = locate(self._config, directory, name, names[name].rule)
            by_watch.setdefault(None if located.why_unwatched else located.watch, {})[name] = located
        for located_by_name in by_watch.values():
            try:
                yield from self._inspect_in_one_watch(located_by_name, names)
            except FileNotFoundError:
                for located in located_by_name.values():
                    record = _expected_by_its_rule(located)
                    yield Inspection(self._absent(located), JobStatus(record) if record else None, located, None)

    def _inspect_in_one_watch(self, locks: dict[str, Located], hints: Mapping[str, Hints]) -> Iterator[Inspection]:
        first = next(iter(locks.values()))
        with ExitStack() as stack:
            directory = stack.enter_context(Directory.open(first.watch.path))
            visit = Visit(directory, first.watch, first.config, lock_table=self.kernel_locks)
            for parent in first.parents:
                child = directory.child(parent)
                if child is None:
                    raise OSError(_ON_ANOTHER_MOUNT)
                directory = stack.enter_context(child)
            names = list(locks)
            size = _batch_size(len(names))
            for start in range(0, len(names), size):
                batch = names[start : start + size]
                find = self.kernel_locks.find
                nominations = [Nomination(name, locks[name].rule, find_kernel_lock=find) for name in batch]
                for result in verdict.judge(visit.site, directory, nominations):
                    located = locks[result.name]
                    lock = self._status_of(result, directory, visit, located, hints[result.name])
                    yield Inspection(lock, _job_of(lock, directory, visit, located), located, visit)

    def _status_of(
        self, result: Result, directory: Directory, visit: Visit, located: Located, hints: Hints
    ) -> LockStatus:
        context = self._context(located)
        if isinstance(result, Failure):
            if result.error.errno in snapshots.VANISHED:
                return self._absent(located)
            context = context._replace(program=formats.named(directory.real, result.name))
            return LockStatus(wording.unreadable(directory, result.name, result.error), context)
        if hints.is_no_flock_file:
            result = empty_files.as_coming_and_going(result)
        outcome = outcome_of(directory, result, visit.clock())
        if outcome is None:
            return self._absent(located)
        if self._on_judged:
            self._on_judged(directory, result)
        program = formats.named(directory.real, result.contents.guard or result.name)
        context = context._replace(program=program, is_found_by_content=hints.is_found_by_content)
        if hints.is_surely_a_lock:
            context = context._replace(is_meant_as_a_lock=True)
        elif located.why_unwatched:
            context = context._replace(directory_is=appearance.what_its_directory_is(directory, result, program))
        (status,) = statuses_of(visit, directory, [outcome], context, with_held_since=True)
        return status

    def _context(self, located: Located) -> LockContext:
        is_watched = not located.why_unwatched
        return LockContext(self._config.file, is_watched, is_meant_as_a_lock=is_watched)

    def _absent(self, located: Located) -> LockStatus:
        return LockStatus(Outcome(located.path, Action.ABSENT, Reason.CHANGED), self._context(located))


def _batch_size(locks: int) -> int:
    if locks == 1:  # which spares the daemon a count of its many descriptors
        return 1
    return max(min(_BATCH, machine.spare_descriptors() - _DESCRIPTORS_FOR_A_VERDICT), 1)


def locate(config: Config, directory: str, name: str, default: Rule) -> Located:
    """Find a lock's watch and rule. One that no rule covers is judged as its program's, if that is known."""
    if default.format == "auto":
        default = default._replace(format=reading.usual_format(os.path.realpath(directory), name))
    return rules.locate(config, directory, name, default)


def _job_of(lock: LockStatus, directory: Directory, visit: Visit, located: Located) -> JobStatus | None:
    record = job_records.read(directory, located.name, visit.clock(), None)
    record = copies.carried_over(record, copies.from_earlier_boots(directory, visit.clock()).get(located.name))
    if not (record and record.expect_every):
        record = _expected_by_its_rule(located) or record
    past = visit.past_runs.get(located.path)
    if record is None and past and past.is_regular:
        record = JobRecord.of_a_seen_job(located.path)
    return JobStatus(record, located.rule, past, lock) if record else None


def _expected_by_its_rule(located: Located) -> JobRecord | None:
    if not located.rule.expect_every:
        return None
    return next((record for record in watched_jobs.of(located.watch) if record.path == located.path), None)


def outcome_of(directory: Directory, judgement: Judgement, now: float) -> Outcome | None:
    """Return what to say of a lock that has been judged and not removed, or None if it has gone meanwhile."""
    path = directory.prefix + judgement.name
    reason = judgement.verdict.reason
    if reason is Reason.OWNER_ALIVE or not (judgement.verdict.is_stale or time_limits.is_kept_by_another(judgement)):
        return Outcome(path, Action.KEPT, reason, judgement)
    # A short job may end between our reading of its lock and our look at its PID, which is no cause for alarm.
    directory.refresh()
    there = directory.lstat(judgement.name)
    if there is None:
        return None
    if (there.st_ino, there.st_ctime_ns) != (judgement.snapshot.inode, judgement.snapshot.ctime_ns):
        return Outcome(path, Action.KEPT, Reason.CHANGED, judgement)
    if not judgement.verdict.reap:
        return Outcome(path, Action.KEPT, reason, judgement)
    if judgement.rule.before_reap and _is_before_reap_running(directory, judgement, now):
        return Outcome(path, Action.KEPT, Reason.PREPARING, judgement)
    return Outcome(path, Action.WOULD_REAP, reason, judgement)


def before_reap_file(directory: Directory, judgement: Judgement) -> Snapshot | None:
    """Return the file that a reaper flocks while it runs this lock's `before_reap`."""
    file = own_files.find(directory, own_files.HOOK.name_for(judgement.name), judgement.snapshot.uid)
    return file if file and file.kind is FileKind.FILE and file.links == 1 else None


def _is_before_reap_running(directory: Directory, judgement: Judgement, now: float) -> bool:
    file = before_reap_file(directory, judgement)
    return file is not None and now - file.mtime < judgement.rule.on_reap_timeout + 1


def statuses_of(
    visit: Visit,
    directory: Directory,
    outcomes: Sequence[Outcome],
    context: LockContext,
    with_held_since: bool,
    may_store: bool = False,
) -> list[LockStatus]:
    outcomes = empty_files.with_their_history(directory, outcomes, may_store)
    outcomes = usual_runs.added_to(outcomes, directory, visit)
    if with_held_since:
        return [LockStatus(outcome, context, _held_since(directory, outcome.judgement)) for outcome in outcomes]
    return [LockStatus(outcome, context) for outcome in outcomes]


def _held_since(directory: Directory, judgement: Judgement | None) -> float | None:
    held_for = time_limits.blocked_for(judgement) if judgement else None
    if judgement is None or held_for is None:
        return None
    evidence = judgement.evidence
    now = (evidence.life or 0) + (evidence.age or 0)
    return now - max(held_for, usual_runs.held_by_its_owner_for(directory, judgement))
