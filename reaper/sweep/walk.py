"""Walk a watch, judge its locks in batches, and hand the stale ones to the removal."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from reaper.findings import Action, Judgement, Outcome
from reaper.formats.protected import protection
from reaper.judge.inspection import Inspector, Opened, open_lock
from reaper.judge.owners import Owners
from reaper.judge.visit import EVERYONE, Access, explain_error
from reaper.linux import own_files, snapshots
from reaper.linux.directory import Directory
from reaper.linux.snapshots import Pin
from reaper.model import OWN_PREFIX, PAUSE, Reason
from reaper.rules import Rule
from reaper.sweep.reaping import OnReap, Reaping

BATCH = 128  # locks pinned at once, and so removed under one claim
NETWORK_BATCH = 16  # each call is a round trip there, and other hosts wait for the claim

Batches = Iterator[list[Outcome]]


class Level(NamedTuple):
    """A directory, and what applies in it."""

    directory: Directory
    rules: tuple[Rule, ...]
    depth: int = 1
    above: "Level | None" = None


def rule_for(rules: Sequence[Rule], name: str) -> Rule | None:
    for rule in rules:
        if rule.fits(name):
            return rule
    return None


def rules_below(rules: Sequence[Rule], depth: int, name: str) -> tuple[Rule, ...]:
    """The rules that reach into a subdirectory. None reach into a lock."""
    if rule_for(rules, name):
        return ()
    return tuple(rule for rule in rules if rule.depth > depth and not rule.excludes(name))


class Sweep:
    def __init__(
        self,
        inspector: Inspector,
        on_reap: OnReap | None = None,
        wait: float = own_files.PATIENCE + 2,
        on_enter: Callable[[Level], None] | None = None,
    ) -> None:
        """`wait` is for another reaper's claim; by default, until it counts as abandoned."""
        self._inspector = inspector
        self._visit = inspector.visit
        self._on_reap = on_reap
        self._wait = wait
        self._on_enter = on_enter
        self._top = Level(self._visit.root, self._visit.watch.rules)
        self.unmatched = 0
        self.paused = False

    def everything(self) -> Batches:
        return self._whole(self._top)

    def only(self, relative_paths: Iterable[str]) -> Batches:
        return self._some(self._top, list(relative_paths))

    def tidy(self, level: Level | None = None) -> list[Outcome]:
        level = level or self._top
        own = [name for name in level.directory.listing if name.startswith(OWN_PREFIX)]
        return self._reaping(level).tidy(own) if own and self._visit.access is not Access.LOOK else []

    def _whole(self, level: Level) -> Batches:
        if self._on_enter:
            self._on_enter(level)
        self._pausers(level)
        yield self.tidy(level)
        yield from self._entries(level, sorted(level.directory.listing), level.directory.listing)

    def _some(self, level: Level, paths: list[str]) -> Batches:
        below: dict[str, list[str]] = {}
        for path in paths:
            head, slash, rest = path.partition("/")
            if slash:
                below.setdefault(head, []).append(rest)
        yield from self._entries(level, [path for path in paths if "/" not in path], {})
        for name, rests in below.items():
            yield from self._descend(level, name, rests)

    def _entries(self, level: Level, names: list[str], is_file: dict[str, bool]) -> Batches:
        locks, others = [], []
        for name in names:
            if name.startswith(OWN_PREFIX) or name == PAUSE:
                continue
            if rule := rule_for(level.rules, name):
                locks.append((name, rule))
            else:
                others.append(name)
        size = NETWORK_BATCH if level.directory.network else BATCH
        for start in range(0, len(locks), size):
            yield self._batch(level, locks[start : start + size], is_file)
        self.unmatched += len(others)
        for name in others:
            if not is_file.get(name):
                yield from self._descend(level, name, None)

    def _descend(self, level: Level, name: str, paths: list[str] | None) -> Batches:
        directory, rules = level.directory, rules_below(level.rules, level.depth, name)
        if not rules or protection(directory.real, name):
            return
        try:
            child = directory.child(name)
            if child is None:
                return
            self.unmatched -= paths is None
            with child:
                inner = Level(child, rules, level.depth + 1, level)
                yield from self._whole(inner) if paths is None else self._some(inner, paths)
        except OSError as error:
            yield _unreadable(directory, name, error)

    def _reaping(self, level: Level) -> Reaping:
        return Reaping(level.directory, level.rules, self._visit.clock, self._on_reap)

    def _pausers(self, level: Level) -> tuple[int, ...]:
        pausers = self._visit.pausers_in(level.directory) + (
            self._pausers(level.above) if level.above else self._visit.pausers
        )
        self.paused = self.paused or EVERYONE in pausers
        return pausers

    def _batch(self, level: Level, locks: list[tuple[str, Rule]], is_file: dict[str, bool]) -> list[Outcome]:
        directory, outcomes = level.directory, []
        opened: list[Opened] = []
        try:
            directory.refresh()
            for name, rule in locks:
                try:
                    listed_as_file = is_file.get(name, False)
                    if listed_as_file and (known := self._inspector.still_alive(directory, name, rule)):
                        outcomes.append(Outcome(directory.prefix + name, Action.KEPT, known.verdict.reason, known))
                    else:
                        opened.append(open_lock(directory, name, rule, listed_as_file))
                except OSError as error:
                    outcomes += _unreadable(directory, name, error)
            stale = self._judge(level, opened, outcomes) if opened else []
            if stale:
                results = self._reaping(level).remove(stale, self._wait)
                held = {outcome.path for outcome in results if outcome.reason is Reason.HELD}
                for lock in opened if held else ():
                    if directory.prefix + lock.name in held:
                        self._inspector.remember_held(directory, lock)
                if any(outcome.reason is Reason.CLAIM_BUSY for outcome in results):
                    self._wait = 0  # once is enough
                outcomes += results
        finally:
            for lock in opened:
                lock.pin.close()
        return outcomes

    def _judge(self, level: Level, opened: list[Opened], outcomes: list[Outcome]) -> list[tuple[Judgement, Pin]]:
        """Adds what stays to `outcomes`, and returns what must go."""
        directory, stale = level.directory, []
        # Processes are looked up only now that the locks are read, or a new owner could be missed.
        owners, pausers = Owners(identify=self._inspector.memory is not None), self._pausers(level)
        looking = self._visit.access is Access.LOOK
        for lock in opened:
            dry = looking or lock.rule.dry_run
            try:
                judgement = self._inspector.examine(directory, lock, owners, pausers, dry)
            except OSError as error:
                outcomes += _unreadable(directory, lock.name, error)
                continue
            verdict = judgement.verdict
            if verdict.reap and not dry:
                stale.append((judgement, lock.pin))
            else:
                action = Action.WOULD_REAP if verdict.reap else Action.KEPT
                outcomes.append(Outcome(directory.prefix + lock.name, action, verdict.reason, judgement))
        return stale


def _unreadable(directory: Directory, name: str, error: OSError) -> list[Outcome]:
    if error.errno in snapshots.VANISHED:
        return []
    message = f"cannot be read: {explain_error(error, directory)}"
    return [Outcome(directory.prefix + name, Action.FAILED, Reason.ERROR, error=message)]
