"""Walk a watch, judge its locks in batches, and hand the stale ones to the removal."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from reaper import scratch, snapshots
from reaper.findings import Action, Finding, Outcome
from reaper.folder import Folder
from reaper.formats.protected import protection
from reaper.inspection import Inspector, Opened, open_lock
from reaper.lock import OWN_PREFIX, PAUSE, Reason
from reaper.owners import Owners
from reaper.reaping import OnReap, Reaping
from reaper.rules import Rule
from reaper.site import EVERYONE, Access, explain_error
from reaper.snapshots import Pin

BATCH = 128  # locks pinned at once, and so removed under one claim
NETWORK_BATCH = 16  # each call is a round trip there, and other hosts wait for the claim

Batches = Iterator[list[Outcome]]


class Level(NamedTuple):
    """A folder, and what applies in it."""

    folder: Folder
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
        wait: float = scratch.PATIENCE + 2,
        on_enter: Callable[[Level], None] | None = None,
    ) -> None:
        """`wait` is for another reaper's claim; by default, until it counts as abandoned."""
        self._inspector = inspector
        self._site = inspector.site
        self._on_reap = on_reap
        self._wait = wait
        self._on_enter = on_enter
        self._top = Level(self._site.root, self._site.watch.rules)
        self.unmatched = 0
        self.paused = False

    def everything(self) -> Batches:
        return self._whole(self._top)

    def only(self, relative_paths: Iterable[str]) -> Batches:
        return self._some(self._top, list(relative_paths))

    def tidy(self, level: Level | None = None) -> list[Outcome]:
        level = level or self._top
        own = [name for name in level.folder.listing if name.startswith(OWN_PREFIX)]
        return self._reaping(level).tidy(own) if own and self._site.access is not Access.LOOK else []

    def _whole(self, level: Level) -> Batches:
        if self._on_enter:
            self._on_enter(level)
        self._pausers(level)
        yield self.tidy(level)
        yield from self._entries(level, sorted(level.folder.listing), level.folder.listing)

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
        size = NETWORK_BATCH if level.folder.network else BATCH
        for start in range(0, len(locks), size):
            yield self._batch(level, locks[start : start + size], is_file)
        self.unmatched += len(others)
        for name in others:
            if not is_file.get(name):
                yield from self._descend(level, name, None)

    def _descend(self, level: Level, name: str, paths: list[str] | None) -> Batches:
        folder, rules = level.folder, rules_below(level.rules, level.depth, name)
        if not rules or protection(folder.real, name):
            return
        try:
            child = folder.child(name)
            if child is None:
                return
            self.unmatched -= paths is None
            with child:
                inner = Level(child, rules, level.depth + 1, level)
                yield from self._whole(inner) if paths is None else self._some(inner, paths)
        except OSError as error:
            yield _unreadable(folder, name, error)

    def _reaping(self, level: Level) -> Reaping:
        return Reaping(level.folder, level.rules, self._site.clock, self._on_reap)

    def _pausers(self, level: Level) -> tuple[int, ...]:
        pausers = self._site.pausers_in(level.folder) + (
            self._pausers(level.above) if level.above else self._site.pausers
        )
        self.paused = self.paused or EVERYONE in pausers
        return pausers

    def _batch(self, level: Level, locks: list[tuple[str, Rule]], is_file: dict[str, bool]) -> list[Outcome]:
        folder, outcomes = level.folder, []
        opened: list[Opened] = []
        try:
            folder.refresh()
            for name, rule in locks:
                try:
                    listed_as_file = is_file.get(name, False)
                    if listed_as_file and (known := self._inspector.still_alive(folder, name, rule)):
                        outcomes.append(Outcome(folder.prefix + name, Action.KEPT, known.verdict.reason, known))
                    else:
                        opened.append(open_lock(folder, name, rule, listed_as_file))
                except OSError as error:
                    outcomes += _unreadable(folder, name, error)
            stale = self._judge(level, opened, outcomes) if opened else []
            if stale:
                results = self._reaping(level).remove(stale, self._wait)
                held = {outcome.path for outcome in results if outcome.reason is Reason.HELD}
                for lock in opened if held else ():
                    if folder.prefix + lock.name in held:
                        self._inspector.remember_held(folder, lock)
                if any(outcome.reason is Reason.CLAIM_BUSY for outcome in results):
                    self._wait = 0  # once is enough
                outcomes += results
        finally:
            for lock in opened:
                lock.pin.close()
        return outcomes

    def _judge(self, level: Level, opened: list[Opened], outcomes: list[Outcome]) -> list[tuple[Finding, Pin]]:
        """Adds what stays to `outcomes`, and returns what must go."""
        folder, stale = level.folder, []
        # Processes are looked up only now that the locks are read, or a new owner could be missed.
        owners, pausers = Owners(identify=self._inspector.memory is not None), self._pausers(level)
        looking = self._site.access is Access.LOOK
        for lock in opened:
            dry = looking or lock.rule.dry_run
            try:
                finding = self._inspector.examine(folder, lock, owners, pausers, dry)
            except OSError as error:
                outcomes += _unreadable(folder, lock.name, error)
                continue
            verdict = finding.verdict
            if verdict.reap and not dry:
                stale.append((finding, lock.pin))
            else:
                action = Action.WOULD_REAP if verdict.reap else Action.KEPT
                outcomes.append(Outcome(folder.prefix + lock.name, action, verdict.reason, finding))
        return stale


def _unreadable(folder: Folder, name: str, error: OSError) -> list[Outcome]:
    if error.errno in snapshots.VANISHED:
        return []
    message = f"cannot be read: {explain_error(error, folder)}"
    return [Outcome(folder.prefix + name, Action.FAILED, Reason.ERROR, error=message)]
