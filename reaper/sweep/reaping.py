"""Remove the locks of one directory that were judged stale, and put each reap on the record."""

from collections.abc import Callable, Iterable, Sequence

from reaper import formats, removal
from reaper.findings import Action, Judgement, Outcome
from reaper.judge import creators
from reaper.judge.inspection import companions_of, last_sign_of_life
from reaper.judge.verdict import Evidence, State, Verdict
from reaper.judge.visit import explain_error
from reaper.linux.directory import Directory
from reaper.linux.snapshots import Pin
from reaper.model import Reason, Snapshot
from reaper.removal import Target
from reaper.report import journal, wording
from reaper.report.journal import Event
from reaper.rules import Rule

OnReap = Callable[[Rule, dict[str, str]], None]  # gets the journal entry


class Reaping:
    def __init__(
        self,
        directory: Directory,
        rules: Sequence[Rule],
        clock: Callable[[], float],
        on_reap: OnReap | None = None,
        user: str | None = None,
    ) -> None:
        """`user` is who asked for a removal by hand."""
        self._directory = directory
        self._rules = rules
        self._on_reap = on_reap
        self._user = user
        self._judged: dict[str, Judgement] = {}
        self._announced: dict[str, Outcome] = {}
        self.context = removal.Context(directory, self._announce, clock)

    def tidy(self, own_names: Iterable[str]) -> list[Outcome]:
        """Finish what crashed reapers left. Returns their reaps, and any failure."""
        names = list(own_names)
        try:
            removal.tidy(self.context, names)
        except OSError as error:
            return [*self._collect(), self._failure(removal.CLAIM, None, error)]
        creators.tidy(self._directory, names)
        return self._collect()

    def remove(self, stale: Sequence[tuple[Judgement, Pin]], wait: float) -> list[Outcome]:
        directory = self._directory
        self._judged = {judgement.name: judgement for judgement, _ in stale}
        targets = [Target(f.name, pin, f.verdict.reason, companions_of(directory, f)) for f, pin in stale]
        results = removal.remove(self.context, targets, wait)
        outcomes = self._collect()
        reaped = {id(outcome.judgement) for outcome in outcomes}
        for (judgement, _), result in zip(stale, results, strict=True):
            if id(judgement) in reaped:
                continue
            if isinstance(result, OSError):
                outcomes.append(self._failure(judgement.name, judgement, result))
            else:
                outcomes.append(
                    Outcome(directory.prefix + judgement.name, Action.KEPT, result or Reason.CHANGED, judgement)
                )
        return outcomes

    def _collect(self) -> list[Outcome]:
        outcomes, self._announced = list(self._announced.values()), {}
        return outcomes

    def _failure(self, name: str, judgement: Judgement | None, error: OSError) -> Outcome:
        message = f"{'stale, but ' if judgement else ''}cannot be removed: {explain_error(error, self._directory)}"
        return Outcome(self._directory.prefix + name, Action.FAILED, Reason.ERROR, judgement, message)

    def _announce(self, name: str, reason: Reason, reap_id: str, snapshot: Snapshot) -> None:
        if reap_id in self._announced:
            return
        path = self._directory.prefix + name
        judgement = self._judged.get(name)
        recovered = judgement is None or (judgement.snapshot.inode, judgement.verdict.reason) != (
            snapshot.inode,
            reason,
        )
        if judgement is None or recovered:
            judgement = self._reread(name, reason, snapshot)
        fields = wording.fields(path, judgement, reason)
        fields["ID"] = reap_id
        message = f"reaped {path}: {wording.why_reaped(judgement, reason)}"
        if recovered:
            fields["RECOVERED"] = 1
            message += "; finished for another reaper"
        elif self._user:
            fields["USER"] = self._user
            message += f" ({self._user})"
        alive = judgement.evidence.owner.state is State.ALIVE
        entry = journal.entry(Event.REAPED, message, fields, journal.WARNING if alive else None)
        journal.log_reap(entry)
        self._announced[reap_id] = Outcome(path, Action.REAPED, reason, judgement)
        if self._on_reap and judgement.rule.on_reap:
            self._on_reap(judgement.rule, entry)

    def _reread(self, name: str, reason: Reason, snapshot: Snapshot) -> Judgement:
        """Only for the record: another reaper judged this lock."""
        rule = next((rule for rule in self._rules if rule.fits(name)), Rule())
        reading = formats.recognise(name, snapshot, rule.format)
        evidence = Evidence(reading, age=self.context.now() - last_sign_of_life(reading, snapshot))
        return Judgement(name, rule, snapshot, evidence, Verdict(True, reason))
