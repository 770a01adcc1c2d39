"""Journal what the gate does in one directory."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from reaper import formats, journal
from reaper.gate import removing
from reaper.journal import Event
from reaper.linux.directory import Directory
from reaper.model import Action, Evidence, Judgement, Outcome, OwnerState, Reason, Rule, Snapshot, go
from reaper.runs import Ending
from reaper.state import records, writing
from reaper.state.own_files import CLAIM, REAPS
from reaper.status import journal_fields, wording

OnReap = Callable[[Rule, dict[str, str]], None]  # gets the journal entry


class ReapLog:
    def __init__(
        self,
        directory: Directory,
        rules: Sequence[Rule],
        now: Callable[[], float],
        on_reap: OnReap | None = None,
        user: str | None = None,
    ) -> None:
        """`user` is who asked for a removal by hand."""
        self.directory = directory
        self.rules = rules
        self.now = now
        self._on_reap = on_reap
        self._user = user
        self._judged: dict[str, Judgement] = {}
        self._reaps: dict[str, Outcome] = {}

    @property
    def reaps(self) -> list[Outcome]:
        """With those that were finished for other reapers."""
        return list(self._reaps.values())

    def has_logged(self, judgement: Judgement) -> bool:
        return any(outcome.judgement is judgement for outcome in self._reaps.values())

    def finish_for_others(self, own_names: Sequence[str]) -> list[Outcome]:
        """Returns the reaps that crashed reapers had begun, and any failure."""
        try:
            removing.tidy(self, own_names)
        except OSError as error:
            return [*self.reaps, self.failure(CLAIM.prefix, None, error)]
        return self.reaps

    def failure(self, name: str, judgement: Judgement | None, error: OSError) -> Outcome:
        message = f"{'stale, but ' if judgement else ''}cannot be removed: {wording.cause(error, self.directory)}"
        return Outcome(self.directory.prefix + name, Action.FAILED, Reason.ERROR, judgement, message)

    def expect(self, judgement: Judgement) -> None:
        self._judged[judgement.name] = judgement

    def log_reap(
        self, name: str, reason: Reason, reap_id: str, snapshot: Snapshot, companions: dict[str, Snapshot]
    ) -> None:
        if reap_id in self._reaps:
            return
        path = self.directory.prefix + name
        judgement = self._judged.get(name)
        ours = judgement and (judgement.snapshot.inode, judgement.verdict.reason) == (snapshot.inode, reason)
        if judgement is None or not ours:
            judgement = self._describe(name, reason, snapshot)
        fields = journal_fields.of_lock(path, judgement, reason)
        fields["ID"] = reap_id
        fields["REMOVED"] = journal_fields.everything_removed(name, snapshot, companions)
        message = f"reaped {path}: {wording.why_reaped(judgement, reason)}"
        if judgement.evidence.owner.exit_status is not None:
            ending = Ending(judgement.evidence.owner.exit_status)
            fields["OUTCOME"] = ending.outcome
            fields["EXIT_STATUS"] = ending.exit_status
            message += f"; its run ended: {ending}"
        if not ours:
            fields["RECOVERED"] = 1
            message += "; finished for another reaper"
        elif self._user:
            fields["USER"] = self._user
            message += f" ({self._user})"
        alive = judgement.evidence.owner.state is OwnerState.ALIVE
        entry = journal.entry(Event.REAPED, message, fields, journal.WARNING if alive else None)
        journal.log_reap(entry)
        self._reaps[reap_id] = Outcome(path, Action.REAPED, reason, judgement)
        if judgement.rule.max_reaps or reason is Reason.CLEARED:
            self._count(judgement, reason)
        if self._on_reap and judgement.rule.on_reap:
            self._on_reap(judgement.rule, entry)

    def _count(self, judgement: Judgement, reason: Reason) -> None:
        """The claim keeps other reapers from writing that record meanwhile."""
        name = judgement.name
        limit = judgement.rule.max_reaps
        has_finished = judgement.evidence.owner.exit_status == 0
        try:
            if limit and reason is not Reason.CLEARED and not has_finished:
                most, window = limit
                times = [*records.reaps_of(self.directory, name, judgement.snapshot.uid).times, round(self.now(), 3)]
                writing.write(self.directory, REAPS.name_for(name), {"times": times[-most:], "window": window})
            else:
                writing.delete(self.directory, REAPS.name_for(name))
        except OSError as error:
            path = self.directory.prefix + name
            message = f"{path}: cannot update the count for max_reaps: {wording.cause(error, self.directory)}"
            journal.log(Event.PROBLEM, message, {"LOCK": path}, echo=True)

    def _describe(self, name: str, reason: Reason, snapshot: Snapshot) -> Judgement:
        """Only for the journal: another reaper judged this lock."""
        rule = next((rule for rule in self.rules if rule.fits(name)), Rule())
        evidence = Evidence(
            formats.recognise(name, snapshot, rule.format, formats.named(self.directory.real, name)),
            life=snapshot.modified,
            age=self.now() - snapshot.modified,
        )
        return Judgement(name, rule, snapshot, evidence, go(reason))

    def log_put_back(self, name: str, lost_as: str | None) -> None:
        path = self.directory.prefix + name
        message = f"{path} changed while it was being removed, and "
        if lost_as:
            message += f"its name is taken again, so its job may run twice. It is now {self.directory.prefix}{lost_as}"
            journal.log(Event.LOST, message, {"LOCK": path})
        else:
            journal.log(Event.PUT_BACK, f"{message}was put back", {"LOCK": path})

    def log_set_aside(self, what: str, where: str) -> None:
        path = self.directory.path
        journal.log(Event.SET_ASIDE, f"{path}: no trusted reaper made {what}; it is now in {where}", {"WATCH": path})
