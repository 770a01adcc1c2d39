"""Remove the locks of one folder that were judged stale, and put each reap on the record."""

from collections.abc import Callable, Iterable, Sequence

from reaper import creators, formats, journal, removal, wording
from reaper.findings import Action, Finding, Outcome
from reaper.folder import Folder
from reaper.inspection import companions_of, last_sign_of_life
from reaper.journal import Event
from reaper.lock import Reason, Snapshot
from reaper.removal import Target
from reaper.rules import Rule
from reaper.site import explain_error
from reaper.snapshots import Pin
from reaper.verdict import Evidence, State, Verdict

OnReap = Callable[[Rule, dict[str, str]], None]  # gets the journal entry


class Reaping:
    def __init__(
        self,
        folder: Folder,
        rules: Sequence[Rule],
        clock: Callable[[], float],
        on_reap: OnReap | None = None,
        user: str | None = None,
    ) -> None:
        """`user` is who asked for a removal by hand."""
        self._folder = folder
        self._rules = rules
        self._on_reap = on_reap
        self._user = user
        self._judged: dict[str, Finding] = {}
        self._announced: dict[str, Outcome] = {}
        self.context = removal.Context(folder, self._announce, clock)

    def tidy(self, own_names: Iterable[str]) -> list[Outcome]:
        """Finish what crashed reapers left. Returns their reaps, and any failure."""
        names = list(own_names)
        try:
            removal.tidy(self.context, names)
        except OSError as error:
            return [*self._collect(), self._failure(removal.CLAIM, None, error)]
        creators.tidy(self._folder, names)
        return self._collect()

    def remove(self, stale: Sequence[tuple[Finding, Pin]], wait: float) -> list[Outcome]:
        folder = self._folder
        self._judged = {finding.name: finding for finding, _ in stale}
        targets = [Target(f.name, pin, f.verdict.reason, companions_of(folder, f)) for f, pin in stale]
        results = removal.remove(self.context, targets, wait)
        outcomes = self._collect()
        reaped = {id(outcome.finding) for outcome in outcomes}
        for (finding, _), result in zip(stale, results, strict=True):
            if id(finding) in reaped:
                continue
            if isinstance(result, OSError):
                outcomes.append(self._failure(finding.name, finding, result))
            else:
                outcomes.append(Outcome(folder.prefix + finding.name, Action.KEPT, result or Reason.CHANGED, finding))
        return outcomes

    def _collect(self) -> list[Outcome]:
        outcomes, self._announced = list(self._announced.values()), {}
        return outcomes

    def _failure(self, name: str, finding: Finding | None, error: OSError) -> Outcome:
        message = f"{'stale, but ' if finding else ''}cannot be removed: {explain_error(error, self._folder)}"
        return Outcome(self._folder.prefix + name, Action.FAILED, Reason.ERROR, finding, message)

    def _announce(self, name: str, reason: Reason, reap_id: str, snapshot: Snapshot) -> None:
        if reap_id in self._announced:
            return
        path = self._folder.prefix + name
        finding = self._judged.get(name)
        recovered = finding is None or (finding.snapshot.inode, finding.verdict.reason) != (snapshot.inode, reason)
        if finding is None or recovered:
            finding = self._reread(name, reason, snapshot)
        fields = wording.fields(path, finding, reason)
        fields["ID"] = reap_id
        message = f"reaped {path}: {wording.why_reaped(finding, reason)}"
        if recovered:
            fields["RECOVERED"] = 1
            message += "; finished for another reaper"
        elif self._user:
            fields["USER"] = self._user
            message += f" ({self._user})"
        alive = finding.evidence.owner.state is State.ALIVE
        entry = journal.entry(Event.REAPED, message, fields, journal.WARNING if alive else None)
        journal.log_reap(entry)
        self._announced[reap_id] = Outcome(path, Action.REAPED, reason, finding)
        if self._on_reap and finding.rule.on_reap:
            self._on_reap(finding.rule, entry)

    def _reread(self, name: str, reason: Reason, snapshot: Snapshot) -> Finding:
        """Only for the record: another reaper judged this lock."""
        rule = next((rule for rule in self._rules if rule.fits(name)), Rule())
        reading = formats.recognise(name, snapshot, rule.format)
        evidence = Evidence(reading, age=self.context.now() - last_sign_of_life(reading, snapshot))
        return Finding(name, rule, snapshot, evidence, Verdict(True, reason))
