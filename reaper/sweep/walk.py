"""The one walk of a watch: find the locks, and take them to the gate in batches."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from enum import Enum
from typing import TypeVar

from reaper import formats
from reaper.expected_runs import JobRecord, job_records, watched_jobs
from reaper.formats.fields import is_named_as_a_lock
from reaper.gate.nomination import Nomination
from reaper.linux import processes, snapshots
from reaper.linux.directory import Directory
from reaper.model import OWN_PREFIX, PAUSE, STOP, Action, Config, Judgement, Outcome, Reason, Watch
from reaper.state import tidying, tokens, writing
from reaper.state.job_notes_writer import Shelf
from reaper.state.own_files import CLAIM, JOB, PAUSED
from reaper.status import empty_files, time_limits, wording
from reaper.status.summary import Summary
from reaper.sweep import beacon, flock_files
from reaper.sweep.batch import Batch
from reaper.sweep.before_reap import Preparations
from reaper.sweep.nominating import Nominees, Order
from reaper.sweep.quick_look import Glance, Locks
from reaper.sweep.reap_log import OnReap, Reaping
from reaper.watches.rules import Overlaps, Rules, is_anothers, rule_for, rules_below
from reaper.watches.tracked_locks import WatchHistory
from reaper.watches.visit import Visit

BATCH = 128  # locks pinned at once, and so removed under one claim
NETWORK_BATCH = 16  # each call is a round trip there, and other hosts wait for the claim
OVERHEAD = 13  # descriptors that a sweep needs beside its pins

ABSENT = (FileNotFoundError, NotADirectoryError)

_S = TypeVar("_S", bound="Sweep")
Batches = Iterator[list[Outcome]]


class Access(Enum):
    WATCH = "watch"  # removes locks, and says by its beacon that this host has a reaper
    REMOVE = "remove"  # removes a lock, and promises nothing
    LEARN = "learn"  # writes nothing in a watch, but tells the other commands on this host what it learns of jobs
    READ = "read"  # writes nothing


class Sweep:
    orders: dict[str, Order] | None = None  # by path; with these, no other lock is looked at
    user: str | None = None  # who gave them
    wait = tokens.PATIENCE + 2  # for another reaper's claim: until it counts as abandoned
    descriptors = 2**20  # that it may have open at once
    on_enter: Callable[[Directory, Rules], None] | None = None
    on_awaited: Callable[[list[str]], None] | None = None  # with it, live locks that are as before get no outcome

    def __init__(
        self,
        watch: Watch,
        config: Config,
        access: Access,
        on_reap: OnReap | None = None,
        history: WatchHistory | None = None,
        hurried: bool = False,
        preparations: Preparations | None = None,
    ) -> None:
        """Without `preparations`, no `before_reap` is run."""
        self._preparations = preparations
        self._remembers = access is not Access.READ and not config.dry_run
        self._access = Access.READ if config.dry_run or access is Access.LEARN else access
        # A watch that is all dry runs writes its beacon, and nothing else.
        self._only_reads = self._access is Access.READ or all(rule.dry_run for rule in watch.rules)
        self._on_reap = on_reap
        self.jobs: list[JobRecord] = []
        self.stops: list[str] = []
        self.unfinished: list[str] = []
        self.paused_locks: list[str] = []
        self._named_hosts: Counter[str] = Counter()
        self.unmatched = 0
        self.failed = False
        root = Directory.open(watch.path)
        try:
            self.visit = Visit(root, watch, config, self._server_time, history, hurried)
            self.glance = Glance(self.visit)
            self._overlaps = Overlaps(watch, config, root)
        except BaseException:
            root.close()
            raise

    def __enter__(self: _S) -> _S:
        return self

    def __exit__(self, *exception: object) -> None:
        self.visit.root.close()

    def _server_time(self, visit: Visit) -> float | None:
        if self._access is Access.READ:
            return visit.hosts.last_known_time()
        if self._access is Access.WATCH and visit.hosts.shared:
            try:
                return beacon.touch(visit)
            except OSError as error:
                visit.problems.append(f"cannot write this host's beacon: {wording.cause(error, visit.root)}")
                self.failed = True
        try:
            return writing.server_time(visit.root.fd) if visit.root.network else time.time()
        except OSError as error:
            visit.problems.append(f"cannot read the file server's clock, so nothing expires: {error.strerror}")
            self.failed = True
            return None

    def run(self, relative_paths: Iterable[str] | None = None) -> Batches:
        """All of the watch, or only these paths."""
        self.visit.problems += beacon.conflicts(self.visit, compare_rules=relative_paths is None)
        yield from self._walk(self.visit.root, self.visit.watch.rules, relative_paths)
        if relative_paths is None and self._access is Access.WATCH and not self._only_reads:
            beacon.retire(self.visit, self._named_hosts)
        self.visit.end()

    def conclude(self, summary: Summary) -> Summary:
        """After a run through all of the watch."""
        jobs = {job.path: job for job in (*watched_jobs.of(self.visit.watch), *self.jobs) if job.expect_every}
        summary.jobs = [*jobs.values(), *(job for job in self.jobs if job.path not in jobs)]
        summary.problems, summary.paused = self.visit.problems, self.visit.paused
        summary.stops, summary.paused_locks, summary.unfinished = self.stops, self.paused_locks, self.unfinished
        summary.hosts = beacon.hosts_of(self.visit, self._named_hosts)
        summary.unmatched, summary.failed, summary.finished = self.unmatched, self.failed, time.time()
        if self.glance.live_locks:
            summary.states[Reason.OWNER_ALIVE] += self.glance.live_locks
            summary.oldest = max(summary.oldest, self.glance.oldest)
        return summary

    def tidy(self, directory: Directory, rules: Rules) -> list[Outcome]:
        if self._only_reads:
            return []
        own = (
            [name for name in directory.listing if name.startswith(OWN_PREFIX)] if directory.may_have_own_files else []
        )
        finished = Reaping(directory, rules, self.visit.clock, self._on_reap).finish_for_others(own)
        tidying.tidy(directory, [*own, PAUSE], self.visit.clock())
        return finished

    def _walk(self, directory: Directory, rules: Rules, paths: Iterable[str] | None) -> Batches:
        below: dict[str, list[str]] = {}
        rules = self._overlaps.rules_in(directory, rules)
        if paths is None and self.on_enter:
            self.on_enter(directory, rules)
        if paths is None or not self.visit.history:
            self.visit.note_pauses(directory)
        if paths is None:
            yield self.tidy(directory, rules)
            self._note_other_files(directory, rules)
            names = sorted(
                name for name in directory.listing if not name.startswith(OWN_PREFIX) and name not in (PAUSE, STOP)
            )
        else:
            names = []
            for path in paths:
                head, slash, rest = path.partition("/")
                (below.setdefault(head, []) if slash else names).append(rest or head)
        locks, others = [], []
        for name in names:
            if rule := rule_for(rules, name):
                locks.append((name, rule))
            else:
                others.append(name)
        tidies_the_shelf = paths is None and self._access is Access.WATCH
        outdated = Shelf(directory).outdated() if tidies_the_shelf else []
        size = max(min(NETWORK_BATCH if directory.network else BATCH, self.descriptors - OVERHEAD - directory.depth), 1)
        for start in range(0, len(locks), size):
            with closing(Shelf(directory)) as shelf:
                outcomes = self._batch(
                    directory, rules, locks[start : start + size], shelf if self._remembers else None
                )
            yield outcomes
        if tidies_the_shelf:
            Shelf(directory).drop(outdated)
        self.unmatched += len(others)
        for name in others:
            if not directory.lists_as_file(name):
                yield from self._descend(directory, rules, name, None)
        for name, rests in below.items():
            yield from self._descend(directory, rules, name, rests)

    def _note_other_files(self, directory: Directory, rules: Rules) -> None:
        listing = directory.listing
        if not directory.parent and "pid" in listing and is_named_as_a_lock(directory.path.rpartition("/")[2]):
            self.visit.problems.append("it looks like a lock itself; watch its parent, with its name in `match`")
        if STOP in listing and not is_anothers(rules, STOP):
            self.stops.append(directory.prefix + STOP)
        if not directory.may_have_own_files:
            return
        claim = directory.lstat(CLAIM.prefix) if CLAIM.prefix in listing else None
        if claim and self.visit.clock() - claim.st_mtime > tokens.PATIENCE:
            self.unfinished.append(directory.prefix + CLAIM.prefix)
        for name in sorted(name for name in listing if name.startswith((JOB.prefix, PAUSED.prefix))):
            if name.startswith(PAUSED.prefix):
                lock = PAUSED.subject_of(name)
                if not is_anothers(rules, lock) and self.visit.note_pause(directory, name):
                    self.paused_locks.append(directory.prefix + lock)
            elif not is_anothers(rules, lock := JOB.subject_of(name)):
                self.jobs += filter(None, [job_records.read(directory, lock, self.visit.clock(), None)])

    def _descend(self, directory: Directory, rules: Rules, name: str, paths: list[str] | None) -> Batches:
        rules = rules_below(rules, directory.depth, name)
        if not rules or formats.protection(directory.real, name):
            return
        try:
            if child := directory.child(name):
                self.unmatched -= paths is None
                with child:
                    yield from self._walk(child, rules, paths)
        except OSError as error:
            if error.errno not in snapshots.VANISHED:
                yield [wording.unreadable(directory, name, error)]

    def _batch(self, directory: Directory, rules: Rules, locks: Locks, shelf: Shelf | None) -> list[Outcome]:
        nominees = Nominees(self.visit, directory)
        if self.orders is not None:
            nominees.add_ordered(locks, self.orders)
        elif self.visit.history:
            nominees.add_with_their_histories(locks, self.glance if self.on_awaited else None)
            if self.on_awaited:
                self.on_awaited(nominees.awaited)
        else:
            nominees.add_at_a_glance(locks, self.glance, shelf)
        reaping = Reaping(directory, rules, self.visit.clock, self._on_reap, self.user)
        outcomes = Batch(self.visit, nominees, reaping, self._preparations).run(self._may_remove, self.wait)
        outcomes = empty_files.with_their_past(directory, outcomes, may_write=self._access is Access.WATCH)
        self.glance.note_reaps(len(reaping.reaps), len(locks))
        for outcome in outcomes:
            if outcome.judgement and outcome.action is not Action.REAPED:
                self._note(directory, outcome.reason, outcome.judgement)
                if shelf:
                    shelf.note(outcome.judgement)
        if self._access is Access.READ and not self.visit.history:
            return [outcome._replace(since=_taken_at(directory, outcome.judgement)) for outcome in outcomes]
        return outcomes

    def _may_remove(self, nomination: Nomination) -> bool:
        if self._access is Access.READ:
            return False
        return self.orders is not None or not nomination.rule.dry_run

    def _note(self, directory: Directory, reason: Reason, judgement: Judgement) -> None:
        if reason is Reason.CLAIM_BUSY:
            self.wait = 0  # once is enough
        elif reason is Reason.HELD:
            may_write = self._access is not Access.READ and not judgement.rule.dry_run
            flock_files.remember(self.visit, directory, judgement, may_write)
        if (contents := judgement.contents).host:
            self._named_hosts[contents.host.lower()] += contents.ttl is None


def _taken_at(directory: Directory, judgement: Judgement | None) -> float | None:
    """A heartbeat moves a lock's other times. Its birth stays, but may be that of an earlier owner's lock."""
    held_for = time_limits.blocking(judgement) if judgement else None
    if judgement is None or held_for is None:
        return None
    evidence = judgement.evidence
    now, pid = (evidence.life or 0) + (evidence.age or 0), evidence.owner.live_pid
    if pid and pid == judgement.contents.pid and (born := snapshots.birth_of(directory.fd, judgement.name)):
        held_for = max(held_for, min(now - born, processes.age_of(pid) or 0))
    return now - held_for


def to_the_end(begin: Callable[[], Sweep], preparations: Preparations, first: Batches) -> Batches:
    """For a command that must wait for its `before_reap` commands. Empty batches show that it is still at work."""
    batches = first
    with closing(preparations):
        while True:
            for outcomes in batches:
                yield [outcome for outcome in outcomes if not preparations.is_ours(outcome.path)]
            preparations.release_the_finished()
            if not preparations.is_busy:
                return
            while not (paths := preparations.take_ready()):
                preparations.changed.wait(0.1)
                yield []
            batches = _again(begin, paths)


def _again(begin: Callable[[], Sweep], paths: list[str]) -> Batches:
    with begin() as sweep:
        yield from sweep.run([path.removeprefix(sweep.visit.root.prefix) for path in paths])
