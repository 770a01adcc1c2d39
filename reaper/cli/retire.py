"""`reaper clear --host`: remove the locks and the beacon of a host that is gone for good."""

from __future__ import annotations

from reaper.cli import single
from reaper.linux import machine
from reaper.model import Action, Config, Judgement, Outcome, Reason, Snapshot, State, Verdict, Watch
from reaper.report import journal, wording
from reaper.report.hooks import Hooks
from reaper.report.journal import Event
from reaper.sweep import beacon
from reaper.sweep.once import DEFAULT_TIMEOUT, Once
from reaper.sweep.walk import Access, Sweep
from reaper.text import canonical_host, counted, duration, printable


class _Approved(Sweep):
    """Only the very locks that the admin was shown."""

    def __init__(self, watch: Watch, config: Config, hooks: Hooks, shown: dict[str, Snapshot]) -> None:
        super().__init__(watch, config, Access.REMOVE, hooks.submit)
        self._shown, self.user = shown, single.who()

    def choose(self, outcome: Outcome, judgement: Judgement) -> Judgement | None:
        is_the_same = self._shown.get(outcome.path) == judgement.snapshot and outcome.reason is not Reason.HELD
        return judgement._replace(verdict=Verdict(True, Reason.CLEARED)) if is_the_same else None


def retire(config: Config, name: str, force: bool, yes: bool) -> int:
    host, once = canonical_host(name), Once(config, Access.READ, DEFAULT_TIMEOUT)
    if host is None or host in map(canonical_host, (machine.host_name(), *config.host_aliases)):
        return _refuse(f"{name} is this host")
    locks = [
        (watch, outcome, outcome.judgement)
        for watch, batch in once.run()
        for outcome in batch
        if outcome.judgement and canonical_host(outcome.judgement.contents.host) == host
    ]
    beacons = [
        each
        for summary in once.summaries.values()
        for each in summary.hosts
        if each.name == host and each.silent_for is not None
    ]
    unreadable = [f"{path}: {summary.unreadable}" for path, summary in once.summaries.items() if summary.unreadable]
    for problem in unreadable:
        journal.complain(problem)
    if not (locks or beacons):
        return _refuse(f"no lock and no beacon names {host}; see `reaper status --hosts`")
    for _, outcome, _ in locks:
        print(printable(f"{outcome.path}  {wording.why(outcome)}"), flush=True)
    signs = [f"its reaper was seen {duration(each.silent_for or 0)} ago" for each in beacons if each.is_up]
    signs += [f"{outcome.path} shows life" for _, outcome, judgement in locks if _shows_life(judgement)]
    if signs and not force:
        return _refuse(f"{host} may be up, since {signs[0]}; if you are sure that it is not, use --force")
    question = f"Remove {counted(len(locks), 'lock')} and {counted(len(beacons), 'beacon')} of {host}?"
    if objection := "" if yes else single.ask(question):
        return _refuse(objection)

    hooks, done = Hooks(echo=True), {}
    for watch in config.watches:
        shown = {outcome.path: judgement.snapshot for path, outcome, judgement in locks if path == watch.path}
        if shown or any(each.watch == watch.path for each in beacons):
            done[watch.path] = _retire_in(_Approved(watch, config, hooks, shown), list(shown), host)
    hooks.wait()
    single.count_in_metrics(config, done)
    stay = any(outcome.action is not Action.REAPED for outcomes in done.values() for outcome in outcomes)
    return int(stay or bool(hooks.failures or unreadable))


def _shows_life(judgement: Judgement) -> bool:
    beats = judgement.contents.ttl is not None and judgement.verdict.due is not None
    return beats or judgement.evidence.owner.state is State.ALIVE


def _retire_in(sweep: Sweep, paths: list[str], host: str) -> list[Outcome]:
    with sweep:
        root = sweep.visit.root
        outcomes = [each for batch in sweep.run([path.removeprefix(root.prefix) for path in paths]) for each in batch]
        for outcome in outcomes:
            print(wording.line(outcome), flush=True)
        if all(outcome.action is Action.REAPED for outcome in outcomes) and beacon.delete(sweep.visit, host):
            message = f"{root.path}: forgot the host {host} ({sweep.user})"
            journal.log(Event.RESOLVED, message, {"WATCH": root.path, "USER": sweep.user})
            print(printable(f"forgot  {host} in {root.path}"))
    return outcomes


def _refuse(why: str) -> int:
    journal.complain(f"nothing removed: {why}")
    return 1
