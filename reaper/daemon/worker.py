"""One watch: sleep until a file event, an owner's exit, a deadline or the rescan, then look at what it problems."""

import threading
import time
from collections.abc import Callable, Collection, Sequence

from reaper.daemon.agenda import Agenda
from reaper.daemon.creation import Creations
from reaper.daemon.events import Events
from reaper.daemon.standing import Standing
from reaper.findings import Action, History, Judgement, Outcome
from reaper.judge.inspection import Inspector
from reaper.judge.verdict import State, ttl_of
from reaper.judge.visit import OUTAGE, Access, Outages, Visit
from reaper.linux import machine, mounts
from reaper.model import Kind, Reason
from reaper.report import problems
from reaper.report.journal import Event
from reaper.report.metrics import Census, Tally
from reaper.rules import Config, Watch
from reaper.sweep.once import why_blind
from reaper.sweep.reaping import OnReap
from reaper.sweep.walk import Level, Sweep

_RETRY_BLIND = 1.0
_WAIT = 0.02  # for another reaper's claim; after that, the lock gets a second look
_SECOND_LOOK = 0.1  # after a quick one, which cannot see kernel locks
_BEING_WRITTEN = 60.0  # a lock this young may be incomplete


class Worker(threading.Thread):
    def __init__(self, watch: Watch, config: Config, on_reap: OnReap, on_news: Callable[[], None]) -> None:
        super().__init__(name=watch.path, daemon=True)
        self.tally = Tally()
        self.memory: dict[str, History] = {}
        self.swept = threading.Event()
        self.crashed = False
        self._watch, self._config = watch, config
        self._prefix = watch.path.rstrip("/") + "/"
        self._on_reap, self._on_news = on_reap, on_news
        self._agenda = Agenda()
        self._events = Events(self._agenda.wake)
        self._creations = Creations(watch.path, self._events)
        self._sight = Outages()
        self._lock_problems, self._watch_problems = Standing(), Standing()
        self._problems: set[str] = set()
        self._root: tuple[int, int] | None = None
        self._beacon_names: Sequence[str] = ()
        self._remote = False
        self._unseen: set[str] = set()
        self._next_rescan = 0.0
        self._busy_since: float | None = None
        self._stopping = False

    def reconfigure(self, watch: Watch, config: Config) -> None:
        self._watch, self._config = watch, config
        for history in list(self.memory.values()):  # the new rules may judge its owner differently
            history.awaited = None
        self._events.lose()

    def stop(self) -> None:
        self._stopping = True
        self._agenda.wake()

    def stalled_for(self) -> float:
        since = self._busy_since
        return 0.0 if since is None else time.monotonic() - since

    def is_wedged(self, after: float) -> bool:
        """Stuck for a reason that a restart could cure, which a hung mount is not."""
        if self.stalled_for() < after or self._remote:
            return False
        if any(m.network and mounts.is_within(self._watch.path, m.point) for m in mounts.table().values()):
            return False
        return not machine.read(f"/proc/self/task/{self.native_id}/stat").rpartition(b") ")[2].startswith(b"D")

    def run(self) -> None:
        try:
            while not self._stopping:
                self._turn(self._sleep())
        except BaseException:
            self.crashed = True
            self._on_news()
            raise
        self._creations.close()
        self._events.close()
        self._agenda.close()

    def _note_progress(self) -> None:
        """An outage can also begin and end in the middle of a visit."""
        if self.stalled_for() > OUTAGE:
            self._sight.lose()
        self._busy_since = time.monotonic()

    def _sleep(self) -> list[str]:
        self._note_progress()
        self._busy_since = None
        now = time.monotonic()
        until = now if self._events.pending else max(self._agenda.next_deadline(self._next_rescan), now)
        exited = self._take_exits(until - now)
        self._busy_since = time.monotonic()
        if self._busy_since > until + OUTAGE:  # we were frozen, and so perhaps were the owners
            self._sight.lose()
        return exited

    def _take_exits(self, timeout: float) -> list[str]:
        paths = self._agenda.take_exits(timeout)
        for path in paths:
            if history := self.memory.get(path):
                history.awaited = None
        return paths

    def _turn(self, exited: list[str]) -> None:
        try:
            self._look(exited, quick=True)
            if self._events.lost or time.monotonic() >= self._next_rescan:
                self._rescan()
            self._look(self._events.take(), quick=True)
            self._look(self._agenda.take_due(), quick=False)
        except OSError as error:
            self._go_blind(error)

    def _go_blind(self, error: OSError) -> None:
        if self._remote or not isinstance(error, FileNotFoundError | NotADirectoryError | PermissionError):
            self._sight.lose()
        self._root, self._events.lost = None, False
        self._events.take()
        self._events.end_rescan()
        self._agenda.take_due()
        self._next_rescan = time.monotonic() + min(self._config.interval, _RETRY_BLIND)
        self.swept.set()
        why = why_blind(error)
        if why != self.tally.blind:
            self.tally.blind, self.tally.census = why, Census()
            self._watch_problems.begin("", problems.about_watch(Event.BLIND, self._watch.path, why), why)
            self._on_news()

    def _sweep(self, visit: Visit, quick: bool) -> Sweep:
        self._note_progress()
        self._remote, self._creations.scope.skew = visit.root.network, visit.skew
        return Sweep(Inspector(visit, self._sight.regain(visit), self.memory, quick), self._on_reap, _WAIT, self._enter)

    def _enter(self, level: Level) -> None:
        try:
            self._events.follow(level)
        except OSError as error:
            self._problems.add(f"no file events ({error.strerror}), so new locks wait for the rescan")
        if problem := self._creations.follow(level):
            self._problems.add(problem)

    def _rescan(self) -> None:
        self._events.begin_rescan()
        self._creations.begin_rescan()
        self._problems, self._agenda.overflowed = set(), False
        self._unseen, census = {*self.memory, *self._lock_problems.open}, Census()
        with Visit(self._watch, self._config, Access.SWEEP) as visit:
            self._root = visit.root.info.st_dev, visit.root.info.st_ino
            self._beacon_names = visit.beacon_names
            sweep = self._sweep(visit, quick=False)
            for outcomes in sweep.everything():
                self._absorb(outcomes, visit, quick=False)
                census.count(outcomes)
                if self._stopping:
                    return
                self._look([*self._take_exits(0), *self._events.take()], quick=True)
        self._events.end_rescan()
        self._creations.end_rescan()
        for path in list(self._unseen):
            self._forget(path)
            self.memory.pop(path, None)
        self._next_rescan = time.monotonic() + self._config.interval
        census.paused, census.finished = sweep.paused, time.time()
        self.tally.census, self.tally.blind = census, ""
        self._review(visit, sweep.paused)
        self.swept.set()
        self._on_news()

    def _review(self, visit: Visit, paused: bool) -> None:
        found, path = self._problems | set(visit.problems), self._watch.path
        if paused:
            found.add("a PAUSE file stops reaping")
        if self._agenda.overflowed:
            found.add("more live owners than descriptors to spare, so some exits wait for the rescan")
        for problem in self._watch_problems.open.keys() - found:
            self._watch_problems.end(problem, f"{path}: over: {problem}" if problem else f"{path} is watched again")
        for problem in found:
            self._watch_problems.begin(problem, problems.about_watch(Event.PROBLEM, path, problem))

    def _look(self, paths: Collection[str], quick: bool) -> None:
        if not paths or self._stopping:
            return
        missing, exited = set(paths), []
        with Visit(self._watch, self._config, Access.SWEEP, self._beacon_names) as visit:
            if (visit.root.info.st_dev, visit.root.info.st_ino) != self._root:
                self._events.lose()
                return
            relative = [path.removeprefix(self._prefix) for path in missing]
            for outcomes in self._sweep(visit, quick).only(relative):
                self._absorb(outcomes, visit, quick)
                missing.difference_update(outcome.path for outcome in outcomes)
                if self._stopping:
                    return
                exited += self._take_exits(0)
        for path in missing:
            self._forget(path)
        for path in exited:
            self._events.mark(path)

    def _absorb(self, outcomes: list[Outcome], visit: Visit, quick: bool) -> None:
        self._note_progress()
        self.tally.count(outcomes)
        for outcome in outcomes:
            path, action, reason, judgement, _ = outcome
            self._unseen.discard(path)
            if action is Action.REAPED:
                self._forget(path)
                self._events.mark(path)  # if it came from a slot, its successor may be here already
                self._on_news()
                continue
            if judgement:
                owner = judgement.evidence.owner
                if self._agenda.await_exit(path, owner.live_pid) and owner.state is State.ALIVE:
                    self.memory.setdefault(path, History()).awaited = judgement
                after = self._next_look(path, reason, judgement, visit, quick)
                if after < self._config.interval:
                    self._agenda.look_again(path, after)
            event = problems.event_for(outcome)
            if event:
                subject = (judgement.snapshot.inode, judgement.holder or judgement.record.pid) if judgement else None
                self._lock_problems.begin(path, problems.about_lock(event, outcome), subject)
            elif not quick and path in self._lock_problems.open:
                self._lock_problems.end(path, f"{path} is in order again")

    def _next_look(self, path: str, reason: Reason, judgement: Judgement, visit: Visit, quick: bool) -> float:
        evidence, rule = judgement.evidence, judgement.rule
        after = _SECOND_LOOK if quick or reason is Reason.CLAIM_BUSY else self._config.interval
        if judgement.verdict.due is not None:
            after = min(after, judgement.verdict.due - (time.monotonic() - visit.began) + 0.001)
            if self._remote and (ttl := ttl_of(judgement.record, rule)):
                after = min(after, ttl / 3)  # so that no outage long enough to stop a heartbeat goes unnoticed
        if rule.warn_after and judgement.blocking is not None and not judgement.is_long_held:
            after = min(after, rule.warn_after - judgement.blocking + 0.01)
        if reason is Reason.CHANGED or self._may_be_unfinished(path, reason, judgement):
            after = min(after, max(evidence.watched, 0.005))
        return after

    def _may_be_unfinished(self, path: str, reason: Reason, judgement: Judgement) -> bool:
        """No event will tell when a lock directory gets its `pid`, or a kernel lock turns out to have been a test."""
        if reason is Reason.HELD:
            return not self.memory.get(path, History()).kernel_locked
        unfinished = judgement.record.pid is None and (
            judgement.snapshot.kind is Kind.DIRECTORY or judgement.snapshot.links > 1
        )
        return unfinished and judgement.evidence.quiet < _BEING_WRITTEN

    def _forget(self, path: str) -> None:
        self._unseen.discard(path)
        self._agenda.forget(path)
        self._lock_problems.end(path, f"{path} is gone")
        history = self.memory.pop(path, None)
        if history and history.kernel_locked:  # some jobs make their flock file anew each time
            self.memory[path] = History(kernel_locked=True)
