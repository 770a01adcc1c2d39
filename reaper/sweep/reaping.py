"""Have the stale locks of one directory removed, and journal what the removal does."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from reaper import formats, removal
from reaper.linux.directory import Directory
from reaper.linux.snapshots import Pin
from reaper.model import OWN_PREFIX, Action, Evidence, Judgement, Outcome, Reason, Rule, Snapshot, State, Verdict
from reaper.report import journal, wording
from reaper.report.journal import Event

OnReap = Callable[[Rule, dict[str, str]], None]  # gets the journal entry


class Reaping:
    def __init__(
        self,
        directory: Directory,
        rules: Sequence[Rule],
        now: Callable[[], float],
        on_reap: OnReap | None = None,
        user: str | None = None,
    ) -> None:
        """`user` is who asked for a removal by hand."""
        self.directory, self.now = directory, now
        self._rules, self._on_reap, self._user = rules, on_reap, user
        self._judged: dict[str, Judgement] = {}
        self._reaps: dict[str, Outcome] = {}

    def tidy(self, own_names: Sequence[str]) -> list[Outcome]:
        """Finish what crashed reapers left. Returns their reaps, and any failure."""
        try:
            removal.tidy(self, own_names)
        except OSError as error:
            return [*self._reaps.values(), self._failure(removal.CLAIM, None, error)]
        from reaper.sweep import records  # a job's release of its own lock does not need the judge

        records.tidy(self.directory, own_names, self.now())
        return list(self._reaps.values())

    def remove(self, stale: Sequence[tuple[Judgement, Pin]], wait: float) -> list[Outcome]:
        self._judged = {judgement.name: judgement for judgement, _ in stale}
        targets = [
            removal.Target(j.name, pin, j.verdict.reason, self._companions(j), j.evidence.readers) for j, pin in stale
        ]
        results = removal.remove(self, targets, wait)
        outcomes = list(self._reaps.values())
        reaped = {id(outcome.judgement) for outcome in outcomes}
        for (judgement, _), result in zip(stale, results):
            if id(judgement) in reaped:
                continue
            if isinstance(result, OSError):
                outcomes.append(self._failure(judgement.name, judgement, result))
            else:
                path = self.directory.prefix + judgement.name
                outcomes.append(Outcome(path, Action.KEPT, result or Reason.CHANGED, judgement))
        return outcomes

    def _companions(self, judgement: Judgement) -> list[str]:
        directory, contents, snapshot = self.directory, judgement.contents, judgement.snapshot
        wanted = contents.companions
        if judgement.evidence.flock_file:  # only by hand
            from reaper.judge.records import flock_record

            wanted += (flock_record(judgement.name),)
        names = [name for name in wanted if directory.lstat(name)]
        if snapshot.links > 1 and contents.format and formats.TABLE[contents.format].links_go_with_it:
            linked = directory.names_of(snapshot.inode)
            names += [name for name in linked if name != judgement.name and not name.startswith(OWN_PREFIX)]
        return [name for name in names if name.startswith(OWN_PREFIX) or not formats.protection(directory.real, name)]

    def _failure(self, name: str, judgement: Judgement | None, error: OSError) -> Outcome:
        message = f"{'stale, but ' if judgement else ''}cannot be removed: {wording.cause(error, self.directory)}"
        return Outcome(self.directory.prefix + name, Action.FAILED, Reason.ERROR, judgement, message)

    def log_reap(
        self, name: str, reason: Reason, reap_id: str, snapshot: Snapshot, companions: dict[str, Snapshot]
    ) -> None:
        if reap_id in self._reaps:
            return
        path, judgement = self.directory.prefix + name, self._judged.get(name)
        ours = judgement and (judgement.snapshot.inode, judgement.verdict.reason) == (snapshot.inode, reason)
        if judgement is None or not ours:
            judgement = self._describe(name, reason, snapshot)
        fields = wording.fields(path, judgement, reason)
        fields["ID"] = reap_id
        fields["REMOVED"] = wording.everything_removed(name, snapshot, companions)
        message = f"reaped {path}: {wording.why_reaped(judgement, reason)}"
        if not ours:
            fields["RECOVERED"] = 1
            message += "; finished for another reaper"
        elif self._user:
            fields["USER"] = self._user
            message += f" ({self._user})"
        alive = judgement.evidence.owner.state is State.ALIVE
        entry = journal.entry(Event.REAPED, message, fields, journal.WARNING if alive else None)
        journal.log_reap(entry)
        self._reaps[reap_id] = Outcome(path, Action.REAPED, reason, judgement)
        if judgement.rule.max_reaps or reason is Reason.CLEARED:
            self._count(judgement, reason)
        if self._on_reap and judgement.rule.on_reap:
            self._on_reap(judgement.rule, entry)

    def _count(self, judgement: Judgement, reason: Reason) -> None:
        """The claim keeps other reapers from writing that record meanwhile."""
        from reaper.sweep import records

        name, limit = judgement.name, judgement.rule.max_reaps
        try:
            if limit and reason is not Reason.CLEARED:
                records.note_reap(self.directory, name, judgement.snapshot.uid, limit, self.now())
            else:
                records.forget_reaps(self.directory, name)
        except OSError as error:
            path, why = self.directory.prefix + name, wording.cause(error, self.directory)
            journal.log(
                Event.PROBLEM, f"{path}: cannot update the count for max_reaps: {why}", {"LOCK": path}, echo=True
            )

    def _describe(self, name: str, reason: Reason, snapshot: Snapshot) -> Judgement:
        """Only for the journal: another reaper judged this lock."""
        rule = next((rule for rule in self._rules if rule.fits(name)), Rule())
        evidence = Evidence(
            formats.recognise(name, snapshot, rule.format, formats.named(self.directory.real, name)),
            age=self.now() - snapshot.modified,
        )
        return Judgement(name, rule, snapshot, evidence, Verdict(True, reason))

    def log_put_back(self, name: str, lost_as: str | None) -> None:
        path = self.directory.prefix + name
        message = f"{path} changed while it was being removed, and "
        if lost_as:
            message += f"its name is taken again, so its job may run twice. It is now {self.directory.prefix}{lost_as}"
        journal.log(Event.LOST if lost_as else Event.PUT_BACK, message + "was put back" * (not lost_as), {"LOCK": path})

    def log_set_aside(self, what: str, where: str) -> None:
        path = self.directory.path
        journal.log(Event.SET_ASIDE, f"{path}: no trusted reaper made {what}; it is now in {where}", {"WATCH": path})
