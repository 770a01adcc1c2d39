"""Sort a batch of locks by what the gate should do with each. A mistake here costs time, and never a lock."""

from __future__ import annotations

from functools import partial
from typing import NamedTuple

from reaper.compat import cached_property
from reaper.gate import reading
from reaper.gate.nomination import FindKernelLock, Grounds, JobIsDead, Nomination, PredatesBoot, TtlIsOver
from reaper.gate.verdict import Failure
from reaper.linux import kernel_locks, machine, processes
from reaper.linux.directory import Directory
from reaper.linux.process_table import TABLE
from reaper.linux.processes import Presence
from reaper.model import NOTHING, Contents, Judgement, Reason, Rule, Snapshot
from reaper.state.job_notes_writer import Shelf
from reaper.sweep.quick_look import Glance, Locks
from reaper.watches.tracked_locks import History
from reaper.watches.visit import Visit


class Order(NamedTuple):
    """An administrator's, for the very lock that they were shown."""

    grounds: Grounds
    lock: Snapshot


class Nominees:
    def __init__(self, visit: Visit, directory: Directory) -> None:
        self._visit, self._directory = visit, directory
        self._histories = visit.history.locks if visit.history else None
        self.likely: list[Nomination] = []  # worth the claim as they are
        self.doubtful: list[Nomination] = []  # to be judged without it first
        self.unreadable: list[Failure] = []
        self.awaited: list[str] = []  # the paths of those of which there is nothing new to tell

    def add_ordered(self, locks: Locks, orders: dict[str, Order]) -> None:
        for name, rule in locks:
            if order := orders.get(self._directory.prefix + name):
                self.likely.append(Nomination(name, rule, (order.grounds,), order.lock, self._visit.kernel_locks.find))

    def add_at_a_glance(self, locks: Locks, glance: Glance, shelf: Shelf | None) -> None:
        dead, doubtful = glance.sort(self._directory, locks, shelf)
        grounds = JobIsDead(), PredatesBoot(), TtlIsOver(since_outage=self._visit.since_outage)
        for chosen, some in ((self.doubtful if self._visit.paused else self.likely, dead), (self.doubtful, doubtful)):
            chosen += [Nomination(name, rule, grounds, None, self._finder(rule)) for name, rule in some]

    def add_with_their_histories(self, locks: Locks, glance: Glance | None) -> None:
        """With a glance, those whose live owner is awaited are only counted."""
        assert self._histories is not None
        self._directory.refresh()
        for name, rule in locks:
            history = self._histories.get(self._directory.prefix + name)
            try:
                if glance and history and glance.is_as_awaited(self._directory, name, rule, history):
                    self.awaited.append(self._directory.prefix + name)
                else:
                    self._add_as_it_is_now(name, rule)
            except OSError as error:
                self.unreadable.append(Failure(name, error))

    def _add_as_it_is_now(self, name: str, rule: Rule) -> None:
        assert self._histories is not None
        visit, path = self._visit, self._directory.prefix + name
        pin, said = reading.read(self._directory, name, rule)
        pin.close()
        contents = said if isinstance(said, Contents) else NOTHING
        history = self._histories.get(path) or self._histories.setdefault(path, History())
        if history.note_lock(pin.snapshot, contents.pid):
            self._find_in_the_tree(history, contents, pin.snapshot)
        nomination = Nomination(
            name,
            rule,
            grounds=history.grounds(visit.began, visit.since_outage),
            lock=pin.snapshot,
            find_kernel_lock=self._finder(rule),
            was_seen_flocked=history.flock_file,
        )
        pid = history.job.pid if history.job else contents.pid
        if pid and processes.look(pid).presence is Presence.EXITED:
            is_ours = history.seen_alive or (contents.host is None and not visit.hosts.shared)
            is_news, history.outlives_its_owner = not history.outlives_its_owner, True
            (self.likely if is_ours and is_news else self.doubtful).append(nomination)
            return
        if pid and not nomination.find_kernel_lock:  # a short job is over by the next visit
            nomination = nomination._replace(find_kernel_lock=partial(kernel_locks.held_by, [pid]))
        self.doubtful.append(nomination)

    def _find_in_the_tree(self, history: History, contents: Contents, lock: Snapshot) -> None:
        assert self._visit.history
        new_family = self._visit.history.new_family
        if new_family is None or contents.pid is None:
            return
        pids = [contents.pid] if contents.pid_namespace in (None, machine.pid_namespace()) else []
        if contents.pid_namespace != machine.pid_namespace():
            pids += (self._containers_pids or {}).get(contents.pid, ())
        history.family = history.family or new_family()
        history.family.note_writing(pids, seconds_ago=self._visit.clock() - lock.changed)

    def _finder(self, rule: Rule) -> FindKernelLock | None:
        """A dry run has no removal that would test for a kernel lock."""
        return None if self._visit.hurried and not rule.dry_run else self._visit.kernel_locks.find

    def noted(self, judgement: Judgement) -> Judgement:
        """Remember a lock that stays. Returns the judgement, with what only its history can add to a message."""
        history = self._histories and self._histories.get(self._directory.prefix + judgement.name)
        if not history or judgement.verdict.reason is Reason.CHANGED:
            return judgement
        history.note_kept(judgement, self._is_sole)
        if judgement.contents.pid is None:
            return judgement
        return judgement._replace(
            evidence=judgement.evidence._replace(owned_for=self._visit.began - history.owner_since)
        )

    def _is_sole(self, contents: Contents) -> bool:
        if contents.pid_namespace is not None:
            return contents.pid_namespace == machine.pid_namespace()
        return self._containers_pids is not None and contents.pid not in self._containers_pids

    @cached_property
    def _containers_pids(self) -> dict[int, list[int]] | None:
        return TABLE.nested() if machine.sees_all_processes() else None
