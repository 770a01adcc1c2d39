"""One watch: sleep until a file event, an owner's exit, a deadline or the next sweep, then recheck what it concerns."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Collection, Sequence
from functools import partial
from math import inf

from reaper.alarms.open_problems import OpenProblems
from reaper.background import Call
from reaper.daemon import rechecks
from reaper.daemon.agenda import Agenda, descriptors_for_sweeps
from reaper.daemon.creators import Creators
from reaper.daemon.creators.inbox import Notice
from reaper.daemon.file_events import FileEvents, Turnover
from reaper.daemon.history_recorder import HistoryRecorder
from reaper.daemon.inotify import CREATED, DELETED
from reaper.daemon.kernel_events import KernelEvents
from reaper.linux import kernel_locks, machine, mounts
from reaper.linux.directory import Directory
from reaper.linux.process_table import TABLE
from reaper.model import Action, Config, Judgement, Reason, Watch
from reaper.owners.family import Family
from reaper.status import problems, wording
from reaper.status.lock_status import LockStatus
from reaper.status.problems import About, Problem, ProblemKind
from reaper.status.watch_status import LockCounts, WatchStatus
from reaper.sweep.before_reap import BeforeReapHooks
from reaper.sweep.reap_log import OnReap
from reaper.sweep.walk import ABSENT, Access, Sweep
from reaper.watches.rules import Rules
from reaper.watches.tracked_locks import OUTAGE, TrackedLock, TrackedWatch
from reaper.watches.visit import Visit

_RETRY_UNREADABLE = 1.0
_SHORTEST_INTERVAL = 1.0  # however soon a job says that it is due
_CLAIM_WAIT = 0.02  # for another reaper's claim; after that, the lock is rechecked

_Batches = list[tuple[list[LockStatus], Visit]]


class Worker(threading.Thread):
    def __init__(
        self, watch: Watch, config: Config, on_reap: OnReap, on_change: Callable[[], None], kernel: KernelEvents
    ) -> None:
        """`on_change` tells the main thread that there is something new to report."""
        super().__init__(name=watch.path, daemon=True)
        self.status = WatchStatus.unswept(watch.path)
        self.open_problems = OpenProblems()
        self.swept = threading.Event()
        self.has_crashed = False
        self.has_seen_all = False
        self._watch = watch
        self._config = config
        self._on_reap = on_reap
        self._on_change = on_change
        locks: dict[str, TrackedLock] = {}
        self._agenda = Agenda(locks)
        self._events = FileEvents(self._agenda.wake, self._hear_of_a_turnover)
        self._creators = Creators(kernel.files, kernel.tree, locks, self._events.mark, self._pass_on_notices)
        new_family = partial(Family, kernel.tree) if kernel.tree else None
        self.tracked = TrackedWatch(locks, new_family, self._creators.read_and_record)
        self._history = HistoryRecorder(watch, self._events, kernel.tree, self._creators)
        self._before_reap = BeforeReapHooks(config.interval, self._agenda.wake)
        self._warnings: list[str] = []  # of the present sweep
        self._root: tuple[int, int] | None = None  # its device and inode
        self._is_remote = False
        self._next_sweep = 0.0
        self._descriptors = 0
        self._busy_since: float | None = None
        self._is_stopping = False

    def _hear_of_a_turnover(self, turnover: Turnover) -> None:
        self._history.hear_from_inotify(turnover)
        if turnover.mask & (CREATED | DELETED):
            self._creators.hear_from_inotify(turnover.path, is_created=bool(turnover.mask & CREATED))

    def _pass_on_notices(self, path: str, notices: Sequence[Notice], is_there: bool) -> None:
        self._history.take_notices(path, notices, is_there)

    def reconfigure(self, watch: Watch, config: Config) -> None:
        self._watch = watch
        self._config = config
        self._before_reap.retry_after = config.interval
        self._events.ask_for_a_sweep()

    def stop(self) -> None:
        self._is_stopping = True
        self._agenda.wake()

    def stalled_for(self) -> float:
        since = self._busy_since
        return 0.0 if since is None else time.monotonic() - since

    def is_wedged(self, after: float) -> bool:
        """Whether it is stuck for a reason that a restart could cure, which a hung mount is not."""
        return self.stalled_for() >= after and not self.may_be_stuck_on_io()

    def may_be_stuck_on_io(self) -> bool:
        if self._is_remote:
            return True
        try:
            network_mounts = (mount for mount in mounts.table().values() if mount.network)
            if any(mounts.is_within(self._watch.path, mount.point) for mount in network_mounts):
                return True
            state = machine.read(f"/proc/self/task/{self.native_id}/stat").rpartition(b") ")[2]
        except OSError:
            return True
        return state.startswith(b"D")

    def run(self) -> None:
        try:
            while not self._is_stopping:
                self._attend_to(self._sleep())
        except BaseException:
            self.has_crashed = True
            self._on_change()
            raise
        self._history.close()
        self._before_reap.close()
        self._creators.close()
        self._events.close()
        self._agenda.close()

    def _note_progress(self) -> None:
        """An outage can also begin and end in the middle of a visit."""
        if self.stalled_for() > OUTAGE:
            self.tracked.note_outage()
        self._busy_since = time.monotonic()

    def _sleep(self) -> list[str]:
        """Return the locks whose owners have exited."""
        self._note_progress()
        self._busy_since = None
        now = time.monotonic()
        until = now
        if not self._events.are_pending:
            until = max(self._agenda.next_deadline(min(self._next_sweep, self._history.due)), now)
        exited = self._agenda.take_exits(until - now)
        self._busy_since = time.monotonic()
        if self._busy_since > until + OUTAGE:  # we were frozen, and so perhaps were the owners
            self.tracked.note_outage()
        return exited

    def _attend_to(self, exited: list[str]) -> None:
        try:
            self._recheck(exited, skips_kernel_locks=True)
            if self._events.needs_a_sweep or time.monotonic() >= self._next_sweep:
                self._sweep()
            self._creators.make_room()
            self._recheck(self._events.take(), skips_kernel_locks=True)
            self._recheck([*self._agenda.take_due(), *self._before_reap.take_ready()], skips_kernel_locks=False)
        except OSError as error:
            self._give_up_for_now(error)
        self._before_reap.release_the_finished()
        self._history.do_what_is_due()

    def _give_up_for_now(self, error: OSError) -> None:
        if self._is_remote or not isinstance(error, (FileNotFoundError, NotADirectoryError, PermissionError)):
            self.tracked.note_outage()
        self._root = None
        self._events.drop_all()
        self._agenda.take_due()
        self._next_sweep = time.monotonic() + min(self._config.interval, _RETRY_UNREADABLE)
        self.swept.set()
        may_be_missing = self._watch.optional and isinstance(error, ABSENT)
        why = "" if may_be_missing else wording.why_unreadable(error)
        self.status = WatchStatus.unswept(self._watch.path, self.status.removals, why)
        if why:
            self._update_problems(About.ACCESS, self._watch.path, self.status.blindness)

    def _begin(self, skips_kernel_locks: bool, is_whole: bool) -> Sweep:
        lock_table = None if skips_kernel_locks else self._serve_exits_while_reading_kernel_locks()
        self._note_progress()
        sweep = Sweep(
            self._watch,
            self._config,
            Access.WATCH,
            on_reap=self._on_reap,
            on_enter=self._follow,
            before_reap=self._before_reap,
            tracked=self.tracked,
            lock_table=lock_table,
            skips_kernel_locks=skips_kernel_locks,
            only_counts_live_locks=is_whole,
            claim_wait=_CLAIM_WAIT,
            descriptors=self._descriptors,
        )
        self._is_remote = sweep.visit.root.network
        return sweep

    def _serve_exits_while_reading_kernel_locks(self) -> kernel_locks.KernelLockTable | None:
        """The kernel takes longer over its table than we take over a reap. With None, the visit reads it itself."""
        if not self._agenda.awaits_exits:
            return None
        try:
            reading = Call(kernel_locks.KernelLockTable, on_end=self._agenda.wake)
        except OSError:
            return None
        while not reading.has_ended():
            self._recheck(self._agenda.take_exits(OUTAGE / 2), skips_kernel_locks=True)
        return reading.result()

    def _follow(self, directory: Directory, rules: Rules) -> None:
        try:
            self._events.follow(directory, rules)
        except OSError as error:
            self._warnings.append(f"file events do not work ({error.strerror}), so new locks wait for the next sweep")
        if self._config.dry_run:  # it may write no record
            return
        if warning := self._creators.follow(directory, rules):
            self._warnings.append(warning)

    def _sweep(self) -> None:
        self._begin_sweep()
        removals = self.status.removals
        counts = LockCounts()
        with self._begin(skips_kernel_locks=False, is_whole=True) as sweep:
            visit = sweep.visit
            self._root = visit.root.info.st_dev, visit.root.info.st_ino
            for locks in sweep.run():
                self._note_results(locks, visit)
                counts.add(locks)
                if self._is_stopping:
                    return
                self._creators.make_room()
                self._recheck([*self._agenda.take_exits(0), *self._events.take()], skips_kernel_locks=True)
        self._events.end_sweep()
        self._creators.end_sweep()
        for path in [path for path, lock in self.tracked.locks.items() if not lock.is_in_this_sweep]:
            self._note_missing(path, visit)
            self.tracked.locks.pop(path, None)
        if self._agenda.awaits_exits:
            TABLE.keep_warm()
        self._next_sweep = min(time.monotonic() + self._config.interval, visit.began + visit.next_resume + 0.01)
        self.status = sweep.watch_status(removals, counts)
        self._history.end_sweep(self.status, self.tracked.locks)
        self._review_jobs()
        self._review_the_watch()
        self.has_seen_all = True
        self.swept.set()
        self._on_change()

    def _begin_sweep(self) -> None:
        watches = max(len(self._config.watches), 1)
        self._descriptors = descriptors_for_sweeps(watches) // watches
        self._agenda.begin_sweep(watches)
        self._events.begin_sweep()
        self._creators.begin_sweep()
        self._warnings = []
        if warning := self._history.begin_sweep(self._watch, self._config):
            self._warnings.append(warning)
        self.tracked.beacon_names = None
        for lock in self.tracked.locks.values():
            lock.is_in_this_sweep = False

    def _review_jobs(self) -> None:
        found = {job.path: job.problems for job in self.status.jobs if job.kind}
        for about, path in self.open_problems.places():
            if about is About.JOB and path not in found:
                self._update_problems(About.JOB, path, [])
        for path, its_problems in found.items():
            self._update_problems(About.JOB, path, its_problems)
        on_time = [job.record for job in self.status.jobs if not job.is_overdue]
        self._events.jobs_on_time = {job.path for job in on_time}
        soonest = min((job.due_in for job in on_time), default=inf)
        self._next_sweep = min(self._next_sweep, time.monotonic() + max(soonest, _SHORTEST_INTERVAL))

    def _review_the_watch(self) -> None:
        path = self._watch.path
        if self._agenda.has_overflowed:
            warning = "there are more live owners than descriptors to spare, so some exits are noticed later"
            self._warnings.append(warning)
        found = [*(problems.setup(path, warning) for warning in self._warnings), *self.status.problems]
        self._update_problems(About.ACCESS, path, [])
        self._update_problems(About.WATCH, path, found)

    def _update_problems(self, about: About, path: str, found: Sequence[Problem], ending: str = "") -> None:
        """A problem is logged when it begins and when it ends, and not on every sweep."""
        if changes := self.open_problems.update((about, path), found):
            changes.log(ending)
            self._on_change()

    def _recheck(self, paths: Collection[str], skips_kernel_locks: bool) -> None:
        """In a burst of crashes, free all the locks first, and bring our own tables up to date afterwards."""
        postponed: _Batches = []  # empty once a lock was kept or missing
        judged = set(paths)
        try:
            exited = self._judge_and_reap(paths, skips_kernel_locks, postponed)
            # A name that comes up again may be the next job's lock by now, so its reap must be noted first.
            while exited and postponed and judged.isdisjoint(exited):
                judged.update(exited)
                exited = self._judge_and_reap(exited, skips_kernel_locks=True, postponed=postponed)
        finally:
            self._note_the_postponed(postponed)
        for path in exited:
            self._events.mark(path)

    def _judge_and_reap(self, paths: Collection[str], skips_kernel_locks: bool, postponed: _Batches) -> list[str]:
        """Return the locks whose owners have exited meanwhile. Reaps wait in `postponed` until a lock is not reaped."""
        if not paths or self._is_stopping or self._root is None:
            return []
        missing = set(paths)
        exited = []
        with self._begin(skips_kernel_locks, is_whole=False) as sweep:
            root = sweep.visit.root
            if (root.info.st_dev, root.info.st_ino) != self._root:
                self._events.ask_for_a_sweep()
                return []
            for locks in sweep.run([path.removeprefix(root.prefix) for path in missing]):
                self._note_progress()
                postponed.append((locks, sweep.visit))
                if any(lock.action is not Action.REAPED for lock in locks):
                    self._note_the_postponed(postponed)
                missing.difference_update(lock.path for lock in locks)
                if self._is_stopping:
                    return []
                exited += self._agenda.take_exits(0)
        if missing:
            self._note_the_postponed(postponed)
        for path in missing:
            self._note_missing(path, sweep.visit)
        return exited

    def _note_the_postponed(self, batches: _Batches) -> None:
        while batches:
            self._note_results(*batches.pop(0))

    def _note_results(self, locks: list[LockStatus], visit: Visit) -> None:
        self._note_progress()
        self.status.removals.add(locks)
        for lock in locks:
            self._history.see(lock, visit)
            if lock.action is Action.REAPED:
                self._note_reaped(lock.path)
                continue
            if lock.reason is Reason.CLAIM_BUSY:
                self._before_reap.try_again(lock.path)
            tracked = self.tracked.track(lock.path)
            tracked.is_in_this_sweep = True
            self._recheck_in(tracked, self._creators.next_look_in(lock.path))
            if lock.judgement:
                self._plan_the_next_look(lock.reason, lock.judgement, tracked, visit)
            self._review_lock(lock, visit)
        if any(lock.action is Action.REAPED for lock in locks):
            self._on_change()

    def _plan_the_next_look(self, reason: Reason, judgement: Judgement, tracked: TrackedLock, visit: Visit) -> None:
        owner = judgement.evidence.owner
        is_awaited = self._agenda.await_exit(tracked, owner.live_pid)
        # Any other process than the owner itself may stop counting without an exit.
        if is_awaited and owner.job and owner.job.pid == judgement.contents.pid:
            tracked.unchanged = rechecks.while_unchanged(judgement, visit, self._config.interval)
            if reason is Reason.OWNER_ALIVE and not (visit.skips_kernel_locks or rechecks.has_a_deadline(judgement)):
                return  # as for most locks, only that exit can change anything
        self._recheck_in(tracked, rechecks.next_in(reason, judgement, tracked, visit))

    def _recheck_in(self, tracked: TrackedLock, seconds: float) -> None:
        if seconds < self._config.interval:
            self._agenda.recheck_in(tracked, seconds)

    def _review_lock(self, lock: LockStatus, visit: Visit) -> None:
        kind = lock.kind_to_log
        if kind is ProblemKind.STALE or lock.reason is Reason.PREPARING:  # a dry run logs its reaps itself
            return
        if lock.reason is Reason.CHANGED:  # which says nothing, so it ends no problem
            return
        if kind is ProblemKind.LONG_HELD and self._history.has_a_run_just_ended(lock.path):  # this one may have waited
            return
        # Without the kernel's table, a long-held lock may yet turn out to be a kernel lock.
        if visit.skips_kernel_locks and kind in (None, ProblemKind.LONG_HELD, ProblemKind.STUCK):
            return
        if kind is None:
            self._update_problems(About.LOCK, lock.path, [])
        elif not self.open_problems.has(lock.path, kind, lock.holder_key) and lock.problem:
            self._update_problems(About.LOCK, lock.path, [lock.problem])

    def _note_reaped(self, path: str) -> None:
        self._creators.note_reaped(path)
        self._forget(path)
        self._events.mark(path)  # if a crashed reaper had moved it aside, the next job's may be here

    def _note_missing(self, path: str, visit: Visit) -> None:
        has_no_successor = self._creators.forget_unless_replaced(path)
        if has_no_successor:
            self._history.note_missing(path, visit)
        self._forget(path)

    def _forget(self, path: str) -> None:
        self._before_reap.forget(path)
        self._update_problems(About.LOCK, path, [], ending="{path} is gone")
        if tracked := self.tracked.locks.pop(path, None):
            self._agenda.forget(tracked)
            if tracked.is_flock_file:  # some jobs make their flock file anew each time
                self.tracked.locks[path] = TrackedLock(path, is_flock_file=True)
