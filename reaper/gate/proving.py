"""Whether the grounds for a removal hold. A lock goes only on proof, after a limit that someone set, or on an order."""

from __future__ import annotations

import os

from reaper.gate.case import Case
from reaper.gate.nomination import (
    ANY_STALENESS,
    Forced,
    Grounds,
    HostIsGone,
    JobIsDead,
    Ordered,
    PredatesBoot,
    Released,
    TtlIsOver,
)
from reaper.hosts import BEACON_LIFETIME
from reaper.linux import machine
from reaper.model import OwnerState, Reason, Verdict, go, keep
from reaper.text import canonical_host

_MAY_OUTLAST_A_BOOT = ("git", "metadata", "regex")  # git's holds pending data, and the others may be another host's


def prove(grounds: Grounds, case: Case) -> Verdict:
    if isinstance(grounds, JobIsDead):
        return _job_is_dead(case)
    if isinstance(grounds, PredatesBoot):
        return _predates_boot(case)
    if isinstance(grounds, TtlIsOver):
        return _ttl_is_over(case, grounds)
    if isinstance(grounds, Ordered):
        return _is_stale(case)
    if isinstance(grounds, HostIsGone):
        return _host_shows_no_life(case, grounds.host)
    if isinstance(grounds, Released):
        return _is_our_own(case, grounds.content)
    assert isinstance(grounds, Forced)
    return go(Reason.CLEARED)


def _job_is_dead(case: Case) -> Verdict:
    return Verdict(case.owner.state is OwnerState.GONE, case.owner.reason)


def _predates_boot(case: Case) -> Verdict:
    contents = case.contents
    unproven = keep(case.owner.reason)
    if contents.pid is not None or contents.host is not None or case.owner.state is OwnerState.ALIVE:
        return unproven
    if contents.format in _MAY_OUTLAST_A_BOOT or case.sharing.shared:
        return unproven
    if machine.in_container() and not case.sharing.declared_local:
        return unproven
    return go(Reason.REBOOTED) if case.sharing.before_boot(case.snapshot.changed) else unproven


def _ttl_is_over(case: Case, grounds: TtlIsOver) -> Verdict:
    owner = case.owner
    ttl = case.ttl
    if ttl is None or case.age is None:
        return keep(owner.reason)
    if case.quiet <= ttl:
        return keep(owner.reason, due=ttl - case.quiet)
    if grounds.since_outage < ttl:
        return keep(Reason.SETTLING, due=ttl - grounds.since_outage)
    if (owner.state is OwnerState.ALIVE or owner.live_pid) and case.spares_a_live_owner:
        return keep(Reason.OVERDUE)
    if owner.host_up and case.rule.if_alive == "keep":  # that host's reaper can tell if the owner lives
        return keep(Reason.OVERDUE)
    if time_left := _time_left_by_its_hosts_beacon(case, ttl):
        return keep(Reason.OVERDUE, due=time_left)
    return go(Reason.EXPIRED)


def _time_left_by_its_hosts_beacon(case: Case, ttl: float) -> float:
    """A job can outlive its heartbeat. While its host's reaper shows life and leaves the lock, it has done so."""
    contents = case.contents
    if not contents.outlives_ttl or contents.boot_id in (None, machine.boot_id()) or case.site.now is None:
        return 0.0
    touched = case.sharing.beacon_times.get(contents.boot_id)
    return 0.0 if touched is None else max(touched + ttl - case.site.now, 0.0)


def _is_stale(case: Case) -> Verdict:
    if case.owner.state is not OwnerState.ALIVE and any(prove(grounds, case).reap for grounds in ANY_STALENESS):
        return go(Reason.CLEARED)
    return keep(case.owner.reason)


def _host_shows_no_life(case: Case, host: str) -> Verdict:
    if canonical_host(case.contents.host) != host or case.owner.state is OwnerState.ALIVE:
        return keep(case.owner.reason)
    beats_within = case.ttl or (BEACON_LIFETIME if case.contents.heartbeat else None)
    if beats_within and case.quiet <= beats_within:
        return keep(case.owner.reason, due=beats_within - case.quiet)
    return go(Reason.CLEARED)


def _is_our_own(case: Case, content: bytes) -> Verdict:
    import json

    if case.snapshot.content != content:
        return keep(Reason.CHANGED)
    try:
        fields = json.loads(content)
        is_here = (fields["boot_id"], fields["pid_namespace"]) == (machine.boot_id(), machine.pid_namespace())
        is_ours = is_here and os.getpid() == fields.get("keeper_pid", fields["pid"])
    except (ValueError, TypeError, KeyError, RecursionError):
        is_ours = False
    return go(Reason.RELEASED) if is_ours else keep(Reason.OWNER_UNKNOWN)
