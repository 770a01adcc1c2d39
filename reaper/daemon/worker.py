"""One watch: sleep until a file event, an owner's exit, a deadline or the next sweep, then recheck what it concerns."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Collection
from functools import partial
from math import inf

from reaper.background import Call
from reaper.daemon.agenda import Agenda, descriptors_for_sweeps
from reaper.daemon.creation import Creations
from reaper.daemon.file_events import Events
from reaper.daemon.history_recorder import Observations
from reaper.daemon.run_counter import Expectations
from reaper.journal import Event
from reaper.linux import kernel_locks, machine, mounts
from reaper.linux.directory import Directory
from reaper.linux.family_tree import Tree
from reaper.linux.process_table import TABLE
from reaper.model import Action, Config, Judgement, Kind, Outcome, Reason, Watch
from reaper.owners.family import Family
from reaper.status import problems, time_limits, wording
from reaper.status.problems import OpenProblems, Problem
from reaper.status.summary import Summary
from reaper.sweep.before_reap import Preparations
from reaper.sweep.reap_log import OnReap
from reaper.sweep.walk import ABSENT, Access, Sweep
from reaper.watches.rules import Rules
from reaper.watches.tracked_locks import OUTAGE, Awaited, History, WatchHistory
from reaper.watches.visit import Visit

_RETRY_UNREADABLE = 1.0
_SHORTEST_INTERVAL = 1.0  # however soon a job says that it is due
_CLAIM_WAIT = 0.02  # for another reaper's claim; after that, the lock is rechecked
_AFTER_A_HURRY = 0.1  # a hurried recheck cannot see kernel locks, so a full one follows
_BEING_WRITTEN = 60.0  # a lock this young may be incomplete


class Worker(threading.Thread):
    def __init__(
        self, watch: Watch, config: Config, on_reap: OnReap, on_news: Callable[[], None], tree: Tree | None
    ) -> None:
        super().__init__(name=watch.path, daemon=True)
        self.summary = Summary()
        self.history = WatchHistory(partial(Family, tree) if tree else None)
        self.swept = threading.Event()
        self.crashed = self.has_seen_all = False
        self._watch, self._config = watch, config
        self._on_reap, self._on_news = on_reap, on_news
        self._agenda = Agenda()
        self._events = Events(self._agenda.wake)
        self._creations = Creations(watch.path, self._events, tree)
        self._expectations = Expectations(self._events)
        self._observations = Observations(watch.path, self._events, self._expectations.note_release)
        self._preparations = Preparations(config.interval, self._agenda.wake)
        self._lock_problems, self._watch_problems, self._job_problems = (OpenProblems(on_news) for _ in range(3))
        self._problems: set[str] = set()
        self._root: tuple[int, int] | None = None
        self._remote = False
        self._unseen: set[str] = set()
        self._next_sweep, self._descriptors = 0.0, 0
        self._busy_since: float | None = None
        self._stopping = False

    def reconfigure(self, watch: Watch, config: Config) -> None:
        self._watch, self._config, self._preparations.retry_after = watch, config, config.interval
        self._events.lose()

    def stop(self) -> None:
        self._stopping = True
        self._agenda.wake()

    def open_problems(self) -> list[Problem]:
        """For another thread."""
        kinds = self._lock_problems, self._job_problems, self._watch_problems
        return [problem for kind in kinds for problem in kind.open.copy().values()]

    def stalled_for(self) -> float:
        since = self._busy_since
        return 0.0 if since is None else time.monotonic() - since

    def is_wedged(self, after: float) -> bool:
        """Stuck for a reason that a restart could cure, which a hung mount is not."""
        if self.stalled_for() < after or self._remote:
            return False
        try:
            if any(m.network and mounts.is_within(self._watch.path, m.point) for m in mounts.table().values()):
                return False
            return not machine.read(f"/proc/self/task/{self.native_id}/stat").rpartition(b") ")[2].startswith(b"D")
        except OSError:
            return False

    def run(self) -> None:
        try:
            while not self._stopping:
                self._attend_to(self._sleep())
        except BaseException:
            self.crashed = True
            self._on_news()
            raise
        self._observations.take_events()
        self._observations.holds.log()
        self._preparations.close()
        self._creations.close()
        self._events.close()
        self._agenda.close()

    def _note_progress(self) -> None:
        """An outage can also begin and end in the middle of a visit."""
        if self.stalled_for() > OUTAGE:
            self.history.note_outage()
        self._busy_since = time.monotonic()

    def _sleep(self) -> list[str]:
        self._note_progress()
        self._busy_since = None
        now = time.monotonic()
        until = now
        if not self._events.pending:
            until = max(self._agenda.next_deadline(min(self._next_sweep, self._observations.holds.due)), now)
        exited = self._take_exits(until - now)
        self._busy_since = time.monotonic()
        if self._busy_since > until + OUTAGE:  # we were frozen, and so perhaps were the owners
            self.history.note_outage()
        return exited

    def _take_exits(self, timeout: float) -> list[str]:
        paths = self._agenda.take_exits(timeout)
        for path in paths:
            if history := self.history.locks.get(path):
                history.awaited = None
        return paths

    def _attend_to(self, exited: list[str]) -> None:
        try:
            self._recheck(exited, hurried=True)
            if self._events.lost or time.monotonic() >= self._next_sweep:
                self._sweep()
            self._recheck(self._events.take(), hurried=True)
            self._recheck([*self._agenda.take_due(), *self._preparations.take_ready()], hurried=False)
        except OSError as error:
            self._give_up_for_now(error)
        self._preparations.release_the_finished()
        self._observations.take_events()
        if time.monotonic() >= self._observations.holds.due:
            self._observations.holds.log()

    def _give_up_for_now(self, error: OSError) -> None:
        if self._remote or not isinstance(error, (FileNotFoundError, NotADirectoryError, PermissionError)):
            self.history.note_outage()
        self._root, self._events.lost = None, False
        self._events.take()
        self._events.end_sweep()
        self._agenda.take_due()
        self._next_sweep = time.monotonic() + min(self._config.interval, _RETRY_UNREADABLE)
        self.swept.set()
        why = "" if self._watch.optional and isinstance(error, ABSENT) else wording.why_unreadable(error)
        if not why:
            self.summary = Summary(self.summary)
        elif why != self.summary.unreadable:
            self.summary = self.summary.as_unreadable(why)
            self._watch_problems.open.pop("", None)  # another cause is worth another entry
            self._watch_problems.begin("", problems.about_watch(Event.BLIND, self._watch.path, why))
            self._on_news()

    def _begin(self, hurried: bool) -> Sweep:
        table = None if hurried else self._serve_exits_while_reading_kernel_locks()
        self._note_progress()
        sweep = Sweep(self._watch, self._config, Access.WATCH, self._on_reap, self.history, hurried, self._preparations)
        if table:
            sweep.visit.kernel_locks = table
        sweep.wait, sweep.on_enter = _CLAIM_WAIT, self._follow
        sweep.descriptors = self._descriptors
        self._remote, self._creations.followed.skew = sweep.visit.root.network, sweep.visit.site.skew
        return sweep

    def _serve_exits_while_reading_kernel_locks(self) -> kernel_locks.Table | None:
        """The kernel takes longer over its table than we take over a reap. With None, the visit reads it itself."""
        if not self._agenda.awaits_exits:
            return None
        try:
            reading = Call(kernel_locks.Table, on_end=self._agenda.wake)
        except OSError:
            return None
        while not reading.has_ended():
            self._recheck(self._take_exits(OUTAGE / 2), hurried=True)
        return reading.result()

    def _follow(self, directory: Directory, rules: Rules) -> None:
        try:
            self._events.follow(directory, rules)
        except OSError as error:
            self._problems.add(f"file events do not work ({error.strerror}), so new locks wait for the next sweep")
        if problem := self._creations.follow(directory, rules):
            self._problems.add(problem)

    def _sweep(self) -> None:
        watches = max(len(self._config.watches), 1)
        self._agenda.leave_room_for(watches)
        self._descriptors = descriptors_for_sweeps(watches) // watches
        self._events.begin_sweep()
        self._creations.begin_sweep()
        self._observations.begin_sweep(self._watch, self._config)
        self._problems, self._agenda.overflowed, self.history.beacon_names = set(), False, None
        if problem := self._expectations.begin_sweep(self._watch, self._config):
            self._problems.add(problem)
        self._unseen, summary = {*self.history.locks, *self._lock_problems.open}, Summary(self.summary)
        with self._begin(hurried=False) as sweep:
            visit, sweep.on_awaited = sweep.visit, self._unseen.difference_update
            self._root = visit.root.info.st_dev, visit.root.info.st_ino
            for outcomes in sweep.run():
                self._absorb(outcomes, visit)
                summary.count_locks(outcomes)
                if self._stopping:
                    return
                self._recheck([*self._take_exits(0), *self._events.take()], hurried=True)
        self._events.end_sweep()
        self._creations.end_sweep()
        for path in list(self._unseen):
            self._forget(path)
            self.history.locks.pop(path, None)
        if self._agenda.awaits_exits:
            TABLE.keep_warm()
        self._next_sweep = min(time.monotonic() + self._config.interval, visit.began + visit.next_resume + 0.01)
        self._observations.take_events()
        self.summary = sweep.conclude(summary)
        self._observations.end_sweep(summary)
        self._review_jobs()
        self._review_problems()
        self.has_seen_all = True
        self.swept.set()
        self._on_news()

    def _review_jobs(self) -> None:
        overdue = {job.path: job for job in self.summary.jobs if job.is_overdue}
        for path in self._job_problems.open.keys() - overdue.keys():
            self._job_problems.end(path, f"{path}: its job is no longer overdue")
        for path, job in overdue.items():
            self._job_problems.begin(path, problems.about_job(job))
        on_time = [job for job in self.summary.jobs if not job.is_overdue]
        self._events.jobs_on_time = {job.path for job in on_time}
        soonest = min((job.due_in for job in on_time), default=inf)
        self._next_sweep = min(self._next_sweep, time.monotonic() + max(soonest, _SHORTEST_INTERVAL))

    def _review_problems(self) -> None:
        found, path = {*self._problems, *wording.problems_of(self.summary)}, self._watch.path
        if self._agenda.overflowed:
            found.add("there are more live owners than descriptors to spare, so some exits are noticed later")
        for problem in self._watch_problems.open.keys() - found:
            self._watch_problems.end(problem, f"{path}: resolved: {problem}" if problem else f"{path} is watched again")
        for problem in found:
            self._watch_problems.begin(problem, problems.about_watch(Event.PROBLEM, path, problem))

    def _recheck(self, paths: Collection[str], hurried: bool) -> None:
        if not paths or self._stopping or self._root is None:
            return
        missing, exited = set(paths), []
        with self._begin(hurried) as sweep:
            root = sweep.visit.root
            if (root.info.st_dev, root.info.st_ino) != self._root:
                self._events.lose()
                return
            for outcomes in sweep.run([path.removeprefix(root.prefix) for path in missing]):
                self._absorb(outcomes, sweep.visit)
                missing.difference_update(outcome.path for outcome in outcomes)
                if self._stopping:
                    return
                exited += self._take_exits(0)
        for path in missing:
            self._forget(path)
        for path in exited:
            self._events.mark(path)

    def _absorb(self, outcomes: list[Outcome], visit: Visit) -> None:
        self._note_progress()
        self.summary.count_events(outcomes)
        for outcome in outcomes:
            path, action, reason, judgement = outcome[:4]
            self._unseen.discard(path)
            self._observations.see(outcome)
            self._expectations.see(outcome, visit)
            if action is Action.REAPED:
                self._forget(path, is_reaped=True)
                self._events.mark(path)  # if it came from a slot, its successor may be here already
                self._on_news()
                continue
            if reason is Reason.CLAIM_BUSY:
                self._preparations.try_again(path)
            if judgement:
                # A reap from a slot may just have dropped its history.
                history = self.history.locks.get(path) or self.history.locks.setdefault(path, History())
                owner = judgement.evidence.owner
                awaited = self._agenda.await_exit(path, owner.live_pid)
                # Any other process than the owner itself may stop counting without an exit.
                if awaited and owner.job and owner.job.pid == judgement.contents.pid:
                    history.awaited = self._awaited(judgement)
                    has_deadline = judgement.verdict.due is not None or time_limits.warn_after(judgement) < inf
                    if reason is Reason.OWNER_ALIVE and not (has_deadline or visit.hurried or self._lock_problems.open):
                        continue  # as for most locks, only that exit can change anything
                if (after := self._next_recheck(reason, judgement, history, visit)) < self._config.interval:
                    self._agenda.recheck_in(path, after)
            event = problems.event_for(outcome)
            if event is Event.WOULD_REAP or reason is Reason.PREPARING:
                continue
            if event and not (visit.hurried and event is Event.LONG_HELD):  # it may turn out to be a kernel lock
                if not self._lock_problems.has(path, event, judgement):
                    self._lock_problems.begin(path, problems.about_lock(event, outcome, self._config.file))
            elif not visit.hurried and path in self._lock_problems.open:
                self._lock_problems.end(path, f"{path} is in order again")

    def _awaited(self, judgement: Judgement) -> Awaited | None:
        snapshot, evidence, contents = judgement.snapshot, judgement.evidence, judgement.contents
        may_change_unseen = snapshot.kind is not Kind.FILE or self._remote or contents.by_creator
        if evidence.owner.is_a_worker:  # it becomes long held with no setting
            return None
        if may_change_unseen or judgement.verdict.reason is not Reason.OWNER_ALIVE or evidence.life is None:
            return None
        head_start = (time_limits.blocking(judgement) or 0) - evidence.quiet
        warning = time_limits.warn_after(judgement) - head_start
        patience = min(judgement.rule.ttl_for(contents) or inf, warning) - self._config.interval
        return Awaited(judgement.rule, snapshot.inode, snapshot.ctime_ns, evidence.life, patience)

    def _next_recheck(self, reason: Reason, judgement: Judgement, history: History, visit: Visit) -> float:
        rule, due = judgement.rule, judgement.verdict.due
        after = _AFTER_A_HURRY if visit.hurried or reason is Reason.CLAIM_BUSY else self._config.interval
        if reason is Reason.PREPARING:
            after = min(after, 1.0)  # it may be another host's command
        if due is not None:
            after = min(after, due - (time.monotonic() - visit.began) + 0.001)
            if self._remote and (ttl := rule.ttl_for(judgement.contents)):
                after = min(after, ttl / 3)  # so that no outage long enough to stop a heartbeat goes unnoticed
        if (limit := time_limits.warn_after(judgement)) < inf:
            blocked_for = time_limits.blocking(judgement)
            if blocked_for is not None and blocked_for < limit:
                after = min(after, limit - blocked_for + 0.01)
        if reason is Reason.CHANGED or _may_change_unnoticed(reason, judgement):
            history.polled_since = history.polled_since or visit.began
            after = min(after, max((visit.began - history.polled_since) / 2, 0.005))
        return after

    def _forget(self, path: str, is_reaped: bool = False) -> None:
        if not is_reaped:  # else the event of its removal is still to come
            self._observations.gone(path)
        self._preparations.forget(path)
        self._unseen.discard(path)
        self._agenda.forget(path)
        self._lock_problems.end(path, f"{path} is gone")
        history = self.history.locks.pop(path, None)
        if history and history.flock_file:  # some jobs make their flock file anew each time
            self.history.locks[path] = History(flock_file=True)


def _may_change_unnoticed(reason: Reason, judgement: Judgement) -> bool:
    """No event will tell when a lock directory gets its `pid`, or when a process lets go of a lock or leaves a job."""
    contents, snapshot, evidence = judgement.contents, judgement.snapshot, judgement.evidence
    if reason is Reason.HELD:
        return time_limits.blocks_by_existing(judgement)
    if time_limits.is_outlived(judgement):
        return True
    unfinished = contents.pid is None and (
        snapshot.kind is Kind.DIRECTORY or snapshot.links > 1 or bool(evidence.owner.detail)
    )
    return unfinished and evidence.quiet < _BEING_WRITTEN
