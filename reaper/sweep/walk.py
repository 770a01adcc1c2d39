"""The one walk of a watch: find the locks, take them to the gate in batches, and yield the status of each."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from enum import Enum
from typing import TypeVar

from reaper import formats
from reaper.gate.nomination import Nomination
from reaper.linux import kernel_locks, snapshots
from reaper.linux.directory import Directory
from reaper.model import OWN_PREFIX, PAUSE, STOP, Action, Config, Judgement, Outcome, Reason, Watch
from reaper.state import tidying, tokens, writing
from reaper.state.job_notes_writer import JobNotesWriter
from reaper.status import inspection, problems, wording
from reaper.status.lock_status import LockStatus
from reaper.status.next_steps import LockContext
from reaper.status.problems import ProblemKind
from reaper.status.watch_status import LockCounts, Removals, WatchStatus
from reaper.sweep import beacon, flock_files
from reaper.sweep.batch import BatchAtTheGate
from reaper.sweep.before_reap import BeforeReapHooks
from reaper.sweep.nominating import Nominations, Order
from reaper.sweep.other_files import OtherFiles
from reaper.sweep.quick_look import Locks, QuickLook
from reaper.sweep.reap_log import OnReap, ReapLog
from reaper.watches.rules import Overlaps, Rules, rule_for, rules_below
from reaper.watches.tracked_locks import TrackedWatch
from reaper.watches.visit import Visit

BATCH = 128  # locks pinned at once, and so removed under one claim
NETWORK_BATCH = 16  # each call is a round trip there, and other hosts wait for the claim
OVERHEAD = 13  # descriptors that a sweep needs beside its pins
_UNTIL_A_CLAIM_IS_ABANDONED = tokens.PATIENCE + 2

ABSENT = (FileNotFoundError, NotADirectoryError)

_Self = TypeVar("_Self", bound="Sweep")
Batches = Iterator[list[LockStatus]]


class Access(Enum):
    WATCH = "watch"  # removes locks, and says by its beacon that this host has a reaper
    REMOVE = "remove"  # removes a lock, and promises nothing
    LEARN = "learn"  # writes nothing in a watch, but tells the other commands on this host what it learns of jobs
    READ = "read"  # writes nothing


class Sweep:
    def __init__(
        self,
        watch: Watch,
        config: Config,
        access: Access,
        *,
        on_reap: OnReap | None = None,
        on_enter: Callable[[Directory, Rules], None] | None = None,
        before_reap: BeforeReapHooks | None = None,  # without them, no `before_reap` is run
        orders: dict[str, Order] | None = None,  # by path; with these, no other lock is looked at
        user: str | None = None,  # who gave them
        tracked: TrackedWatch | None = None,  # what the daemon knows
        lock_table: kernel_locks.KernelLockTable | None = None,
        skips_kernel_locks: bool = False,
        only_counts_live_locks: bool = False,  # which is far quicker than a status for each
        claim_wait: float = _UNTIL_A_CLAIM_IS_ABANDONED,
        descriptors: int = 2**20,  # that it may have open at once
    ) -> None:
        self._writes_job_notes = access is not Access.READ and not config.dry_run
        self._access = Access.READ if config.dry_run or access is Access.LEARN else access
        # A watch that is all dry runs writes its beacon, and nothing else.
        self._only_reads = self._access is Access.READ or all(rule.dry_run for rule in watch.rules)
        self._context = LockContext(config.file)
        self._on_reap = on_reap
        self._on_enter = on_enter
        self._before_reap = before_reap
        self._orders = orders
        self._user = user
        self._claim_wait = claim_wait
        self._descriptors = descriptors
        self._locks_by_host: Counter[str] = Counter()
        self._unmatched = 0
        self._has_failed = False
        root = Directory.open(watch.path)
        try:
            ask_the_server = None if self._access is Access.READ else self._server_time
            self.visit = Visit(root, watch, config, ask_the_server, tracked, lock_table, skips_kernel_locks)
            self._overlaps = Overlaps(watch, config, root)
        except BaseException:
            root.close()
            raise
        self._quick_look = QuickLook(self.visit, only_counts_live_locks)
        self._other_files = OtherFiles(self.visit, may_store=self._access is Access.WATCH)

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.visit.root.close()

    def _server_time(self, visit: Visit) -> float | None:
        if self._access is Access.WATCH and visit.hosts.shared:
            try:
                return beacon.touch(visit)
            except OSError as error:
                visit.warnings.append(f"cannot write this host's beacon: {wording.cause(error, visit.root)}")
                self._has_failed = True
        try:
            return writing.server_time(visit.root.fd) if visit.root.network else time.time()
        except OSError as error:
            visit.warnings.append(f"cannot read the file server's clock, so nothing expires: {error.strerror}")
            self._has_failed = True
            return None

    def run(self, relative_paths: Iterable[str] | None = None) -> Batches:
        """Sweep all of the watch, or only these paths."""
        is_whole = relative_paths is None
        self.visit.warnings += beacon.conflicts(self.visit, compare_rules=is_whole)
        yield from self._walk(self.visit.root, self.visit.watch.rules, relative_paths)
        if is_whole:
            self._other_files.sum_up_the_jobs()
        if is_whole and self._access is Access.WATCH and not self._only_reads:
            beacon.forget_silent_hosts(self.visit, self._locks_by_host)
        self.visit.end()

    def watch_status(self, removals: Removals, locks: LockCounts) -> WatchStatus:
        """For after a run through all of the watch, with the counts of what it has yielded."""
        path = self.visit.watch.path
        hosts = beacon.hosts_of(self.visit, self._locks_by_host)
        found = [problems.setup(path, warning) for warning in self.visit.warnings]
        found += self._other_files.problems
        if self.visit.is_paused:
            found.append(problems.of_watch(ProblemKind.PAUSED_WATCH, path, path))
        for host in hosts:
            if host.is_silent_with_locks:
                found.append(problems.of_watch(ProblemKind.SILENT_HOST, path, host.name))
        locks.add_live(self._quick_look.live_locks, self._quick_look.oldest)
        return WatchStatus(
            path,
            removals,
            locks,
            problems=found,
            jobs=self._other_files.jobs,
            hosts=hosts,
            unmatched=self._unmatched,
            has_failed=self._has_failed,
            swept_at=time.time(),
        )

    def tidy(self, directory: Directory, rules: Rules) -> list[LockStatus]:
        """Finish the removals of crashed reapers, and delete own files that are of no more use."""
        if self._only_reads:
            return []
        own_names = []
        if directory.may_have_own_files:
            own_names = [name for name in directory.listing if name.startswith(OWN_PREFIX)]
        finished = ReapLog(directory, rules, self.visit.clock, self._on_reap).finish_for_others(own_names)
        tidying.tidy(directory, [*own_names, PAUSE], self.visit.clock())
        return [LockStatus(outcome, self._context) for outcome in finished]

    def _walk(self, directory: Directory, rules: Rules, paths: Iterable[str] | None) -> Batches:
        rules = self._overlaps.rules_in(directory, rules)
        if paths is None:
            yield from self._walk_all_of(directory, rules)
            return
        if not self.visit.tracked:
            self.visit.note_pauses(directory)
        names = []
        paths_below: dict[str, list[str]] = {}
        for path in paths:
            head, slash, rest = path.partition("/")
            if slash:
                paths_below.setdefault(head, []).append(rest)
            else:
                names.append(head)
        locks, others = _split_by_rule(names, rules)
        yield from self._in_batches(directory, rules, locks)
        yield from self._descend_into_all(directory, rules, others)
        for name, rests in paths_below.items():
            yield from self._descend(directory, rules, name, rests)

    def _walk_all_of(self, directory: Directory, rules: Rules) -> Batches:
        if self._on_enter:
            self._on_enter(directory, rules)
        self.visit.note_pauses(directory)
        yield self.tidy(directory, rules)
        self._other_files.look_in(directory, rules)
        names = (name for name in directory.listing if not name.startswith(OWN_PREFIX) and name not in (PAUSE, STOP))
        locks, others = _split_by_rule(sorted(names), rules)
        tidies_the_notes = self._access is Access.WATCH
        outdated_notes = JobNotesWriter(directory).outdated() if tidies_the_notes else []
        yield from self._in_batches(directory, rules, locks)
        if tidies_the_notes:
            JobNotesWriter(directory).drop(outdated_notes)
        yield from self._descend_into_all(directory, rules, others)

    def _descend_into_all(self, directory: Directory, rules: Rules, names: Sequence[str]) -> Batches:
        self._unmatched += len(names)
        for name in names:
            if not directory.lists_as_file(name):
                yield from self._descend(directory, rules, name, None)

    def _descend(self, directory: Directory, rules: Rules, name: str, paths: list[str] | None) -> Batches:
        rules = rules_below(rules, directory.depth, name)
        if not rules or formats.protection(directory.real, name):
            return
        try:
            child = directory.child(name)
            if child is None:
                return
            if paths is None:
                self._unmatched -= 1
            with child:
                yield from self._walk(child, rules, paths)
        except OSError as error:
            if error.errno not in snapshots.VANISHED:
                yield [LockStatus(wording.unreadable(directory, name, error), self._context)]

    def _in_batches(self, directory: Directory, rules: Rules, locks: Locks) -> Batches:
        largest = NETWORK_BATCH if directory.network else BATCH
        size = max(min(largest, self._descriptors - OVERHEAD - directory.depth), 1)
        for start in range(0, len(locks), size):
            with closing(JobNotesWriter(directory)) as notes:
                batch = locks[start : start + size]
                outcomes = self._to_the_gate(directory, rules, batch, notes if self._writes_job_notes else None)
            with_held_since = self._access is Access.READ and not self.visit.tracked
            may_store = self._access is Access.WATCH
            yield inspection.statuses_of(self.visit, directory, outcomes, self._context, with_held_since, may_store)

    def _to_the_gate(
        self, directory: Directory, rules: Rules, locks: Locks, notes: JobNotesWriter | None
    ) -> list[Outcome]:
        nominations = Nominations(self.visit, directory)
        if self._orders is not None:
            nominations.add_ordered(locks, self._orders)
        elif self.visit.tracked:
            nominations.add_tracked(locks, self.visit.tracked, self._quick_look)
        else:
            nominations.add_untracked(locks, self._quick_look, notes)
        log = ReapLog(directory, rules, self.visit.clock, self._on_reap, self._user)
        batch = BatchAtTheGate(self.visit, nominations, log, self._before_reap)
        outcomes = batch.run(self._may_remove, self._claim_wait)
        self._quick_look.note_reaps(len(log.reaps), len(locks))
        for outcome in outcomes:
            if outcome.judgement and outcome.action is not Action.REAPED:
                self._note_kept(directory, outcome.reason, outcome.judgement)
                if notes:
                    notes.note(outcome.judgement)
        return outcomes

    def _may_remove(self, nomination: Nomination) -> bool:
        if self._access is Access.READ:
            return False
        return self._orders is not None or not nomination.rule.dry_run

    def _note_kept(self, directory: Directory, reason: Reason, judgement: Judgement) -> None:
        if reason is Reason.CLAIM_BUSY:
            self._claim_wait = 0  # once is enough
        elif reason is Reason.HELD:
            may_write = self._access is not Access.READ and not judgement.rule.dry_run
            flock_files.remember(self.visit, directory, judgement, may_write)
        contents = judgement.contents
        if contents.host:
            host = contents.host.lower()
            self._locks_by_host.setdefault(host, 0)
            if contents.ttl is None:  # any other expires by itself
                self._locks_by_host[host] += 1


def _split_by_rule(names: Iterable[str], rules: Rules) -> tuple[Locks, list[str]]:
    """Return the names that are locks, each with its rule, and the other names."""
    locks = []
    others = []
    for name in names:
        if rule := rule_for(rules, name):
            locks.append((name, rule))
        else:
            others.append(name)
    return locks, others


def until_the_hooks_have_ended(begin: Callable[[], Sweep], hooks: BeforeReapHooks, first: Batches) -> Batches:
    """For a command that must wait for its `before_reap` commands. Empty batches show that it is still at work."""
    batches = first
    with closing(hooks):
        while True:
            for locks in batches:
                yield [lock for lock in locks if not hooks.is_pending(lock.path)]
            hooks.release_the_finished()
            if not hooks.is_busy:
                return
            paths = hooks.take_ready()
            while not paths:
                hooks.changed.wait(0.1)
                yield []
                paths = hooks.take_ready()
            batches = _sweep_again(begin, paths)


def _sweep_again(begin: Callable[[], Sweep], paths: list[str]) -> Batches:
    with begin() as sweep:
        yield from sweep.run([path.removeprefix(sweep.visit.root.prefix) for path in paths])
