"""Take one batch of nominations through the gate, and say what became of each."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from reaper.gate import removing, verdict
from reaper.gate.nomination import Nomination
from reaper.gate.verdict import Failure, Result
from reaper.linux import snapshots
from reaper.model import Action, Judgement, Outcome, Reason
from reaper.status import inspection, wording
from reaper.sweep.before_reap import BeforeReapHooks
from reaper.sweep.nominating import Nominations
from reaper.sweep.reap_log import ReapLog
from reaper.watches.visit import Visit


class BatchAtTheGate:
    def __init__(self, visit: Visit, nominations: Nominations, log: ReapLog, hooks: BeforeReapHooks | None) -> None:
        self._visit = visit
        self._nominations = nominations
        self._log = log
        self._hooks = hooks
        self._directory = log.directory
        self._outcomes: list[Outcome] = []

    def run(self, may_remove: Callable[[Nomination], bool], claim_wait: float) -> list[Outcome]:
        for failure in self._nominations.unreadable:
            self._note_failure(failure)
        stale = []
        doubtful = {nomination.name: nomination for nomination in self._nominations.doubtful}
        for nomination in self._nominations.likely:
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
            self._remove(stale, claim_wait)
        return [*self._log.reaps, *self._outcomes]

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
        return self._hooks is not None and bool(nomination.rule.before_reap)

    def _prepare(self, judgement: Judgement) -> bool:
        """Returns whether its `before_reap` has succeeded."""
        assert self._hooks
        try:
            objection = self._hooks.objection(self._directory, judgement, self._visit.clock())
        except OSError as error:
            self._note_failure(Failure.without_traceback(judgement.name, error))
            return False
        if objection:
            self._outcomes.append(objection)
        return objection is None

    def _remove(self, nominations: Sequence[Nomination], wait: float) -> None:
        try:
            results = removing.remove(self._visit.site, self._log, nominations, wait)
        except removing.ClaimBusy:
            for judgement in self._stale_among(nominations):
                self._outcomes.append(self._outcome(judgement, Action.KEPT, Reason.CLAIM_BUSY))
        except OSError as error:
            for judgement in self._stale_among(nominations):
                self._outcomes.append(self._log.failure(judgement.name, judgement, error))
        else:
            self._note_all_but_the_stale(results)  # those have gone, and the journal has told us

    def _note_failure(self, failure: Failure) -> None:
        name, error, judgement = failure
        has_vanished = error.errno in snapshots.VANISHED
        if judgement is None:
            if not has_vanished:
                self._outcomes.append(wording.unreadable(self._directory, name, error))
        elif self._log.has_logged(judgement):  # the next sweep finishes it
            return
        elif has_vanished:
            self._outcomes.append(self._outcome(judgement, Action.KEPT, Reason.CHANGED))
        else:
            self._outcomes.append(self._log.failure(name, judgement, error))

    def _note_kept(self, judgement: Judgement) -> None:
        try:
            judgement = self._nominations.note_kept(judgement)
            if outcome := inspection.outcome_of(self._directory, judgement, self._visit.clock()):
                self._outcomes.append(outcome)
        except OSError as error:
            self._note_failure(Failure.without_traceback(judgement.name, error))

    def _outcome(self, judgement: Judgement, action: Action, reason: Reason) -> Outcome:
        return Outcome(self._directory.prefix + judgement.name, action, reason, judgement)
