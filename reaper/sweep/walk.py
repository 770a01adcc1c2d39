"""The one walk of a watch: find the locks, judge them in batches, and hand the stale ones to the removal."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from enum import Enum
from typing import TypeVar

from reaper import formats
from reaper.formats.fields import is_named_as_a_lock
from reaper.judge import Batch, judge
from reaper.judge.history import WatchHistory
from reaper.judge.records import PAUSED
from reaper.judge.visit import Visit, last_known_time
from reaper.linux import own_files, snapshots
from reaper.linux.directory import Directory
from reaper.model import OWN_PREFIX, PAUSE, STOP, Action, Config, JobRecord, Judgement, Outcome, Reason, Rule, Watch
from reaper.removal import CLAIM
from reaper.report import wording
from reaper.report.summary import Summary
from reaper.sweep import beacon, job_records, kept
from reaper.sweep.flock_files import remember
from reaper.sweep.preparing import Preparations
from reaper.sweep.reaping import OnReap, Reaping
from reaper.sweep.rules import Overlaps, Rules, is_anothers, rule_for, rules_below

BATCH = 128  # locks pinned at once, and so removed under one claim
NETWORK_BATCH = 16  # each call is a round trip there, and other hosts wait for the claim
OVERHEAD = 12  # descriptors that a sweep needs beside its pins

ABSENT = (FileNotFoundError, NotADirectoryError)

_S = TypeVar("_S", bound="Sweep")
Batches = Iterator[list[Outcome]]


class Access(Enum):
    WATCH = "watch"  # removes locks, and says by its beacon that this host has a reaper
    REMOVE = "remove"  # removes a lock, and promises nothing
    READ = "read"  # writes nothing


class Sweep:
    user: str | None = None  # who asked for a removal by hand
    wait = own_files.PATIENCE + 2  # for another reaper's claim: until it counts as abandoned
    descriptors = 2**20  # that it may have open at once
    on_enter: Callable[[Directory, Rules], None] | None = None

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
        """Without `preparations`, `before_reap` is left out."""
        self.preparations = preparations
        self._access = Access.READ if config.dry_run else access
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
            return last_known_time(visit)
        if self._access is Access.WATCH and visit.hosts.shared:
            try:
                return beacon.touch(visit)
            except OSError as error:
                visit.problems.append(f"cannot write this host's beacon: {wording.cause(error, visit.root)}")
                self.failed = True
        try:
            return own_files.server_time(visit.root.fd) if visit.root.network else time.time()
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

    def conclude(self, summary: Summary) -> Summary:
        """After a run through all of the watch."""
        summary.problems, summary.paused, summary.jobs = self.visit.problems, self.visit.paused, self.jobs
        summary.stops, summary.paused_locks, summary.unfinished = self.stops, self.paused_locks, self.unfinished
        summary.hosts = beacon.hosts_of(self.visit, self._named_hosts)
        summary.unmatched, summary.failed, summary.finished = self.unmatched, self.failed, time.time()
        return summary

    def choose(self, outcome: Outcome, judgement: Judgement) -> Judgement | None:
        """The judgement on which to remove a lock, if it is to go."""
        go = judgement.verdict.reap and self._access is not Access.READ and not judgement.rule.dry_run
        return judgement if go else None

    def tidy(self, directory: Directory, rules: Rules) -> list[Outcome]:
        if self._only_reads or not (own := [n for n in directory.listing if n.startswith(OWN_PREFIX) or n == PAUSE]):
            return []
        return Reaping(directory, rules, self.visit.clock, self._on_reap).tidy(own)

    def _walk(self, directory: Directory, rules: Rules, paths: Iterable[str] | None) -> Batches:
        below: dict[str, list[str]] = {}
        rules = self._overlaps.rules_in(directory, rules)
        if paths is None:
            if self.on_enter:
                self.on_enter(directory, rules)
            self.visit.pausers(directory)  # a pause counts as a problem even where there are no locks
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
        size = max(min(NETWORK_BATCH if directory.network else BATCH, self.descriptors - OVERHEAD - directory.depth), 1)
        for start in range(0, len(locks), size):
            yield self._batch(directory, rules, locks[start : start + size])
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
        self.stops += [directory.prefix + STOP] * (STOP in listing and not is_anothers(rules, STOP))
        claim = directory.lstat(CLAIM) if CLAIM in listing else None
        if claim and self.visit.clock() - claim.st_mtime > own_files.PATIENCE:
            self.unfinished.append(directory.prefix + CLAIM)
        kinds = job_records.PREFIX, PAUSED
        for name in sorted(n for n in directory.listing if n.startswith(kinds)) if directory.may_have_own_files else ():
            lock = name.split(".", 3)[3]
            if is_anothers(rules, lock):
                continue
            if name.startswith(PAUSED):
                self.paused_locks += [directory.prefix + lock] * self.visit.is_pause(directory, name, None)
            elif job := job_records.read(directory, lock, self.visit.clock(), None):
                self.jobs.append(job)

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
            yield _unreadable(directory, name, error)

    def _batch(self, directory: Directory, rules: Rules, locks: list[tuple[str, Rule]]) -> list[Outcome]:
        batch, outcomes, stale = Batch(self.visit, directory), [], []
        try:
            for name, rule in locks:  # all are read first, so that each process is looked up only once
                try:
                    batch.add(name, rule)
                except OSError as error:
                    outcomes += _unreadable(directory, name, error)
            for name, rule in locks:
                try:
                    decided = self._decide(batch, name, rule) if name in batch.locks else None
                except OSError as error:
                    outcomes += _unreadable(directory, name, error)
                    continue
                if isinstance(decided, Outcome):
                    outcomes.append(decided)
                elif decided:
                    stale.append((decided, batch.locks[name][0]))
            if stale:
                outcomes += Reaping(directory, rules, self.visit.clock, self._on_reap, self.user).remove(
                    stale, self.wait
                )
            for _, _, reason, held, _, _ in outcomes:
                if reason is Reason.CLAIM_BUSY:
                    self.wait = 0  # once is enough
                elif reason is Reason.HELD and held:
                    remember(batch, held, may_write=self._access is not Access.READ and not held.rule.dry_run)
        finally:
            batch.close()
        return outcomes

    def _decide(self, batch: Batch, name: str, rule: Rule) -> Judgement | Outcome | None:
        """The judgement on which to remove it, or why it stays, or None if it has gone."""
        judgement = judge(batch, name, rule)
        reap, reason, _ = judgement.verdict
        outcome = Outcome(batch.directory.prefix + name, Action.WOULD_REAP if reap else Action.KEPT, reason, judgement)
        if chosen := self.choose(outcome, judgement):
            preparations = self.preparations if rule.before_reap else None
            return (preparations and preparations.objection(batch.directory, chosen, self.visit.clock())) or chosen
        if (contents := judgement.contents).host:
            self._named_hosts[contents.host.lower()] += contents.ttl is None
        if self._access is Access.READ and not self.visit.history:
            outcome = outcome._replace(since=kept.taken_at(judgement, batch))
        is_plain = reason is Reason.OWNER_ALIVE or not (judgement.verdict.is_stale or judgement.is_outlived)
        return outcome if is_plain else kept.confirmed(outcome, judgement, batch)


def to_the_end(begin: Callable[[], Sweep], preparations: Preparations, first: Batches) -> Batches:
    """For a command that must wait for its `before_reap` commands. Empty batches show that it is still at work."""
    batches = first
    while True:
        for outcomes in batches:
            yield [outcome for outcome in outcomes if not preparations.is_ours(outcome.path)]
        preparations.end_turns()
        if not preparations.is_busy:
            return
        while not (paths := preparations.take_ready()):
            preparations.changed.wait(0.1)
            yield []
        batches = _again(begin, paths)


def _again(begin: Callable[[], Sweep], paths: list[str]) -> Batches:
    with begin() as sweep:
        yield from sweep.run([path.removeprefix(sweep.visit.root.prefix) for path in paths])


def _unreadable(directory: Directory, name: str, error: OSError) -> list[Outcome]:
    if error.errno in snapshots.VANISHED:
        return []
    message = f"cannot be read: {wording.cause(error, directory)}"
    return [Outcome(directory.prefix + name, Action.FAILED, Reason.ERROR, error=message)]
