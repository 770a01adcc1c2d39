"""Take one batch of nominees through the gate, and say what became of each."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from reaper.gate import removing, verdict
from reaper.gate.nomination import Nomination
from reaper.gate.verdict import Failure, Result
from reaper.linux import snapshots
from reaper.model import Action, Judgement, Outcome, Reason
from reaper.status import time_limits, wording
from reaper.sweep import before_reap
from reaper.sweep.before_reap import Preparations
from reaper.sweep.nominating import Nominees
from reaper.sweep.reap_log import Reaping
from reaper.watches.visit import Visit


class Batch:
    def __init__(self, visit: Visit, nominees: Nominees, reaping: Reaping, preparations: Preparations | None) -> None:
        self._visit, self._nominees, self._reaping, self._preparations = visit, nominees, reaping, preparations
        self._directory = reaping.directory
        self._outcomes: list[Outcome] = []

    def run(self, may_remove: Callable[[Nomination], bool], wait: float) -> list[Outcome]:
        """`wait` is for another reaper's claim."""
        for failure in self._nominees.unreadable:
            self._note_failure(failure)
        stale, doubtful = [], {each.name: each for each in self._nominees.doubtful}
        for nomination in self._nominees.likely:
            if may_remove(nomination) and not self._needs_preparing(nomination):
                stale.append(nomination)
            else:
                doubtful[nomination.name] = nomination
        for judgement in self._stale_among(list(doubtful.values())):
            nomination = doubtful[judgement.name]._replace(lock=judgement.snapshot)
            if not may_remove(nomination):
                self._note_kept(judgement)
            elif not self._needs_preparing(nomination):
                stale.append(nomination)
            elif self._prepare(judgement):
                stale.append(nomination._replace(is_prepared=True))
        if stale:
            self._remove(stale, wait)
        return [*self._reaping.reaps, *self._outcomes]

    def _stale_among(self, nominations: Sequence[Nomination]) -> list[Judgement]:
        if not nominations:
            return []
        return self._note_all_but_the_stale(verdict.judge(self._visit.site, self._directory, nominations))

    def _note_all_but_the_stale(self, results: Sequence[Result]) -> list[Judgement]:
        stale = []
        for result in results:
            if isinstance(result, Failure):
                self._note_failure(result)
            elif result.verdict.reap:
                stale.append(result)
            else:
                self._note_kept(result)
        return stale

    def _needs_preparing(self, nomination: Nomination) -> bool:
        return self._preparations is not None and bool(nomination.rule.before_reap)

    def _prepare(self, judgement: Judgement) -> bool:
        """Returns whether its `before_reap` has succeeded."""
        assert self._preparations
        try:
            objection = self._preparations.objection(self._directory, judgement, self._visit.clock())
        except OSError as error:
            self._note_failure(Failure(judgement.name, error))
            return False
        if objection:
            self._outcomes.append(objection)
        return objection is None

    def _remove(self, nominations: Sequence[Nomination], wait: float) -> None:
        try:
            results = removing.remove(self._visit.site, self._reaping, nominations, wait)
        except removing.ClaimBusy:
            for judgement in self._stale_among(nominations):
                self._outcomes.append(self._outcome(judgement, Action.KEPT, Reason.CLAIM_BUSY))
        except OSError as error:
            for judgement in self._stale_among(nominations):
                self._outcomes.append(self._reaping.failure(judgement.name, judgement, error))
        else:
            self._note_all_but_the_stale(results)  # those have gone, and the journal has told us

    def _note_failure(self, failure: Failure) -> None:
        name, error, judgement = failure
        has_vanished = error.errno in snapshots.VANISHED
        if judgement is None:
            if not has_vanished:
                self._outcomes.append(wording.unreadable(self._directory, name, error))
        elif self._reaping.has_logged(judgement):  # the next sweep finishes it
            return
        elif has_vanished:
            self._outcomes.append(self._outcome(judgement, Action.KEPT, Reason.CHANGED))
        else:
            self._outcomes.append(self._reaping.failure(name, judgement, error))

    def _note_kept(self, judgement: Judgement) -> None:
        try:
            judgement = self._nominees.noted(judgement)
            is_plain = not (judgement.verdict.is_stale or time_limits.is_outlived(judgement))
            if is_plain or judgement.verdict.reason is Reason.OWNER_ALIVE:
                self._outcomes.append(self._outcome(judgement, Action.KEPT, judgement.verdict.reason))
            else:
                self._confirm(judgement)
        except OSError as error:
            self._note_failure(Failure(judgement.name, error))

    def _confirm(self, judgement: Judgement) -> None:
        """A short job may end between our reading of its lock and our look at its PID, which is no cause for alarm."""
        directory, snapshot = self._directory, judgement.snapshot
        directory.refresh()
        there = directory.lstat(judgement.name)
        if there is None:
            return
        if (there.st_ino, there.st_ctime_ns) != (snapshot.inode, snapshot.ctime_ns):
            action, reason = Action.KEPT, Reason.CHANGED
        elif not judgement.verdict.reap:
            action, reason = Action.KEPT, judgement.verdict.reason
        elif judgement.rule.before_reap and before_reap.is_under_way(directory, judgement, self._visit.clock()):
            action, reason = Action.KEPT, Reason.PREPARING
        else:
            action, reason = Action.WOULD_REAP, judgement.verdict.reason
        self._outcomes.append(self._outcome(judgement, action, reason))

    def _outcome(self, judgement: Judgement, action: Action, reason: Reason) -> Outcome:
        return Outcome(self._directory.prefix + judgement.name, action, reason, judgement)
