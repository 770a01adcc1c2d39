"""`reaper clear --host`: remove the locks and the beacon of a host that is gone for good."""

from __future__ import annotations

from reaper import journal
from reaper.cli import one_lock
from reaper.gate.nomination import Forced, HostIsGone
from reaper.hooks import Hooks
from reaper.journal import Event
from reaper.linux import machine
from reaper.model import Action, Config, Outcome, Reason, Watch
from reaper.status import wording
from reaper.sweep import beacon
from reaper.sweep.nominating import Order
from reaper.sweep.once import DEFAULT_TIMEOUT, Once
from reaper.sweep.walk import Access, Sweep
from reaper.text import canonical_host, counted, duration, printable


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
    orders: dict[str, dict[str, Order]] = {each.watch: {} for each in beacons}
    for path, outcome, judgement in locks:
        orders.setdefault(path, {})[outcome.path] = Order(Forced() if force else HostIsGone(host), judgement.snapshot)
    watches = [watch for watch in config.watches if watch.path in orders]
    if not force:
        signs = [f"its reaper was seen {duration(each.silent_for or 0)} ago" for each in beacons if each.is_up]
        for watch in watches:
            signs += filter(
                None, map(_sign_of_life, one_lock.carry_out(watch, config, orders[watch.path], Access.READ))
            )
        if signs:
            return _refuse(f"{host} may be up, since {signs[0]}; if you are sure that it is not, use --force")
    question = f"Remove {counted(len(locks), 'lock')} and {counted(len(beacons), 'beacon')} of {host}?"
    if objection := "" if yes else one_lock.ask(question):
        return _refuse(objection)

    hooks = Hooks(echo=True)
    done = {watch.path: _retire_in(watch, config, orders[watch.path], host, hooks) for watch in watches}
    hooks.wait()
    one_lock.count_in_metrics(config, done)
    stay = any(outcome.action is not Action.REAPED for outcomes in done.values() for outcome in outcomes)
    return int(stay or bool(hooks.failures or unreadable))


def _sign_of_life(outcome: Outcome) -> str:
    """Of a lock for which the gate would refuse the order, unless it were forced."""
    if outcome.action is not Action.KEPT or outcome.reason in (Reason.PREPARING, Reason.CHANGED, Reason.HELD):
        return ""
    if outcome.reason is Reason.KERNEL_MANAGED:
        return f"its jobs flock {outcome.path}"
    return f"{outcome.path} shows life ({outcome.reason})"


def _retire_in(watch: Watch, config: Config, orders: dict[str, Order], host: str, hooks: Hooks) -> list[Outcome]:
    outcomes = one_lock.carry_out(watch, config, orders, Access.REMOVE, hooks.submit)
    for outcome in outcomes:
        print(wording.line(outcome), flush=True)
    if all(outcome.action is Action.REAPED for outcome in outcomes):
        with Sweep(watch, config, Access.REMOVE) as sweep:
            if beacon.delete(sweep.visit, host):
                message = f"{watch.path}: forgot the host {host} ({one_lock.who()})"
                journal.log(Event.RESOLVED, message, {"WATCH": watch.path, "USER": one_lock.who()})
                print(printable(f"forgot  {host} in {watch.path}"))
    return outcomes


def _refuse(why: str) -> int:
    journal.complain(f"nothing removed: {why}")
    return 1
