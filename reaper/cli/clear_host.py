"""`reaper clear --host`: remove the locks and the beacon of a host that is gone for good."""

from __future__ import annotations

from collections import defaultdict

from reaper import journal
from reaper.cli import one_lock
from reaper.gate.nomination import Forced, HostIsGone
from reaper.hooks import Hooks
from reaper.journal import Event
from reaper.linux import machine
from reaper.model import Action, Config, Reason, Watch
from reaper.status.lock_status import LockStatus
from reaper.sweep import beacon
from reaper.sweep.nominating import Order
from reaper.sweep.once import DEFAULT_TIMEOUT, SweepOnce
from reaper.sweep.walk import Access, Sweep
from reaper.text import canonical_host, counted, duration, printable


def clear_host(config: Config, name: str, force: bool, yes: bool) -> int:
    host = canonical_host(name)
    if host is None or host in map(canonical_host, (machine.host_name(), *config.host_aliases)):
        return _refuse(f"{name} is this host")
    once = SweepOnce(config, Access.READ, DEFAULT_TIMEOUT)
    orders: dict[str, dict[str, Order]] = defaultdict(dict)  # by watch, and then by lock
    locks = []
    for watch_path, batch in once.run():
        for lock in batch:
            if lock.judgement and canonical_host(lock.judgement.contents.host) == host:
                orders[watch_path][lock.path] = Order(Forced() if force else HostIsGone(host), lock.judgement.snapshot)
                locks.append(lock)
    hosts = [known for watch in once.watches.values() for known in watch.hosts]
    beacons = [known for known in hosts if known.name == host and known.silent_for is not None]
    blindness = [problem for watch in once.watches.values() for problem in watch.blindness]
    for problem in blindness:
        journal.complain(problem.message)
    if not (locks or beacons):
        return _refuse(f"no lock and no beacon names {host}; see `reaper status --hosts`")
    for lock in locks:
        print(printable(f"{lock.path}  {lock.why}"), flush=True)
    concerned = {*orders, *(known.watch for known in beacons)}
    watches = [watch for watch in config.watches if watch.path in concerned]
    if not force:
        signs = [f"its reaper was seen {duration(known.silent_for or 0)} ago" for known in beacons if known.is_up]
        for watch in watches:
            answers = one_lock.carry_out(watch, config, orders[watch.path], Access.READ)
            signs += filter(None, map(_sign_of_life, answers))
        if signs:
            return _refuse(f"{host} may be up, since {signs[0]}; if you are sure that it is not, use --force")
    question = f"Remove {counted(len(locks), 'lock')} and {counted(len(beacons), 'beacon')} of {host}?"
    objection = "" if yes else one_lock.ask(question)
    if objection:
        return _refuse(objection)

    hooks = Hooks(echo=True)
    done = {watch.path: _clear_in(watch, config, orders[watch.path], host, hooks) for watch in watches}
    hooks.wait()
    one_lock.count_in_metrics(config, done)
    do_some_stay = any(lock.action is not Action.REAPED for batch in done.values() for lock in batch)
    return int(do_some_stay or bool(hooks.failures or blindness))


def _sign_of_life(lock: LockStatus) -> str:
    """Of a lock for which the gate would refuse the order, unless it were forced."""
    if lock.action is not Action.KEPT or lock.reason in (Reason.PREPARING, Reason.CHANGED, Reason.HELD):
        return ""
    if lock.reason is Reason.KERNEL_MANAGED:
        return f"its jobs flock {lock.path}"
    return f"{lock.path} shows life ({lock.reason})"


def _clear_in(watch: Watch, config: Config, orders: dict[str, Order], host: str, hooks: Hooks) -> list[LockStatus]:
    locks = one_lock.carry_out(watch, config, orders, Access.REMOVE, hooks.submit)
    for lock in locks:
        print(lock.line, flush=True)
    if all(lock.action is Action.REAPED for lock in locks):
        with Sweep(watch, config, Access.REMOVE) as sweep:
            if beacon.delete(sweep.visit, host):
                message = f"{watch.path}: forgot the host {host} ({one_lock.who()})"
                journal.log(Event.RESOLVED, message, {"WATCH": watch.path, "USER": one_lock.who()})
                print(printable(f"forgot  {host} in {watch.path}"))
    return locks


def _refuse(why: str) -> int:
    journal.complain(f"nothing removed: {why}")
    return 1
