"""Sort a batch of locks by what the gate should do with each. A mistake here costs time, and never a lock."""

from __future__ import annotations

from functools import partial

from reaper.compat import NamedTuple, cached_property
from reaper.gate.nomination import FindKernelLock, Grounds, JobIsDead, Nomination, PredatesBoot, TtlIsOver
from reaper.gate.verdict import Failure
from reaper.linux import kernel_locks, machine, processes
from reaper.linux.directory import Directory
from reaper.linux.process_table import TABLE
from reaper.linux.processes import Presence
from reaper.model import NOTHING, Contents, Judgement, Reason, Rule, Snapshot
from reaper.state.job_notes_writer import JobNotesWriter
from reaper.sweep.quick_look import Locks, QuickLook
from reaper.watches.tracked_locks import TrackedLock, TrackedWatch
from reaper.watches.visit import Visit


class Order(NamedTuple):
    """An administrator's, for the very lock that they were shown."""

    grounds: Grounds
    lock: Snapshot


class Nominations:
    def __init__(self, visit: Visit, directory: Directory) -> None:
        self._visit = visit
        self._directory = directory
        self.likely: list[Nomination] = []  # worth the claim as they are
        self.doubtful: list[Nomination] = []  # to be judged without it first
        self.unreadable: list[Failure] = []

    def add_ordered(self, locks: Locks, orders: dict[str, Order]) -> None:
        for name, rule in locks:
            if order := orders.get(self._directory.prefix + name):
                self.likely.append(Nomination(name, rule, (order.grounds,), order.lock, self._visit.kernel_locks.find))

    def add_untracked(self, locks: Locks, quick_look: QuickLook, notes: JobNotesWriter | None) -> None:
        dead, doubtful = quick_look.triage(self._directory, locks, notes)
        if self._visit.is_paused:
            self.doubtful += self._on_any_grounds(dead)
        else:
            self.likely += self._on_any_grounds(dead)
        self.doubtful += self._on_any_grounds(doubtful)

    def _on_any_grounds(self, locks: Locks) -> list[Nomination]:
        grounds = JobIsDead(), PredatesBoot(), TtlIsOver(since_outage=self._visit.since_outage)
        return [Nomination(name, rule, grounds, None, self._kernel_lock_finder(rule)) for name, rule in locks]

    def add_tracked(self, locks: Locks, watch: TrackedWatch, quick_look: QuickLook) -> None:
        self._directory.refresh()
        for name, rule in locks:
            tracked = watch.locks.get(self._directory.prefix + name)
            try:
                if tracked and quick_look.count_if_unchanged(self._directory, name, rule, tracked):
                    tracked.is_in_this_sweep = True
                else:
                    self._add_as_it_is_now(name, rule, watch)
            except OSError as error:
                self.unreadable.append(Failure.without_traceback(name, error))

    def _add_as_it_is_now(self, name: str, rule: Rule, watch: TrackedWatch) -> None:
        visit = self._visit
        pin, parsed = watch.read_lock(self._directory, name, rule, visit.site)
        pin.close()
        contents = parsed if isinstance(parsed, Contents) else NOTHING
        tracked = watch.track(self._directory.prefix + name)
        if tracked.note_file(pin.snapshot, contents.pid):
            self._find_in_the_tree(watch, tracked, contents, pin.snapshot)
        nomination = Nomination(
            name,
            rule,
            grounds=tracked.grounds(visit.began, visit.since_outage),
            lock=pin.snapshot,
            find_kernel_lock=self._kernel_lock_finder(rule),
            was_seen_flocked=tracked.is_flock_file,
        )
        pid = tracked.job.pid if tracked.job else contents.pid
        if pid and processes.look(pid).presence is Presence.EXITED:
            is_this_hosts = tracked.was_seen_alive or (contents.host is None and not visit.hosts.shared)
            if is_this_hosts and not tracked.outlives_its_owner:
                self.likely.append(nomination)
            else:
                self.doubtful.append(nomination)
            tracked.outlives_its_owner = True
            return
        if pid and not nomination.find_kernel_lock:  # a short job is over by the next visit
            nomination = nomination._replace(find_kernel_lock=partial(kernel_locks.held_by, [pid]))
        self.doubtful.append(nomination)

    def _find_in_the_tree(self, watch: TrackedWatch, tracked: TrackedLock, contents: Contents, lock: Snapshot) -> None:
        if watch.new_family is None or contents.pid is None:
            return
        pids = [contents.pid] if contents.pid_namespace in (None, machine.pid_namespace()) else []
        if contents.pid_namespace != machine.pid_namespace():
            namesakes = (self._containers_pids or {}).get(contents.pid, ())
            pids += (pid for pid in namesakes if _may_be_in(contents.pid_namespace, pid))
        tracked.family = tracked.family or watch.new_family()
        tracked.family.note_writing(pids, seconds_ago=self._visit.clock() - lock.changed)

    def _kernel_lock_finder(self, rule: Rule) -> FindKernelLock | None:
        """A dry run has no removal that would test for a kernel lock."""
        if self._visit.skips_kernel_locks and not rule.dry_run:
            return None
        return self._visit.kernel_locks.find

    def note_kept(self, judgement: Judgement) -> Judgement:
        """Remember a lock that stays. Return the judgement, with how long the daemon has seen it with this owner."""
        watch = self._visit.tracked
        tracked = watch.locks.get(self._directory.prefix + judgement.name) if watch else None
        if not tracked or judgement.verdict.reason is Reason.CHANGED:
            return judgement
        tracked.note_kept(judgement, self._has_a_unique_pid)
        if judgement.contents.pid is None:
            return judgement
        evidence = judgement.evidence._replace(owned_for=self._visit.began - tracked.owner_since)
        return judgement._replace(evidence=evidence)

    def _has_a_unique_pid(self, contents: Contents) -> bool:
        if contents.pid_namespace is not None:
            return contents.pid_namespace == machine.pid_namespace()
        return self._containers_pids is not None and contents.pid not in self._containers_pids

    @cached_property
    def _containers_pids(self) -> dict[int, list[int]] | None:
        return TABLE.nested() if machine.sees_all_processes() else None


def _may_be_in(namespace: int | None, pid: int) -> bool:
    return namespace is None or processes.namespace_of(pid) in (namespace, None)
