"""The verdict alone, on cases whose facts are given."""

import os
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from reaper.gate.case import Case
from reaper.gate.nomination import JobIsDead, Nomination, PredatesBoot, TtlIsOver
from reaper.gate.verdict import Asked, decide
from reaper.linux.snapshots import Pin
from reaper.model import NOBODY, Contents, FileKind, Owner, OwnerState, Reason, Rule, Snapshot, Unrecognised
from reaper.owners.openers import NO_USERS, Users

PID, MARKER = Contents("pid", 7), Contents("marker")
ALIVE = Owner(OwnerState.ALIVE, Reason.OWNER_ALIVE)
GONE = Owner(OwnerState.GONE, Reason.OWNER_EXITED)
FOREIGN = Owner(OwnerState.UNKNOWN, Reason.FOREIGN_HOST)
OPEN = Users(Owner(OwnerState.ALIVE, Reason.IN_USE))
TTL, KEEP = Rule(ttl=60), Rule(ttl=60, if_alive="keep")
LOCK = Snapshot(FileKind.FILE, 1, 2, os.geteuid(), 1, 0, 0.0, 0)


def verdict_on(
    rule,
    said,
    owner=NOBODY,
    age=None,
    *,
    paused=False,
    predates_boot=False,
    revived=False,
    watched=0.0,
    since_outage=1e99,
    **facts,
):
    sharing = SimpleNamespace(shared=False, declared_local=True, before_boot=lambda moment: predates_boot)
    site = SimpleNamespace(now=age, sharing=lambda *_: sharing, is_paused=lambda *_: paused)
    batch = SimpleNamespace(site=site, directory=None, is_gits=False, pid_max=2**22)
    grounds = JobIsDead(life_at_exit=-1 if revived else None), PredatesBoot(), TtlIsOver(watched, since_outage)
    case = Case(batch, Nomination("a.lock", rule, grounds), Pin(-1, LOCK), said)
    vars(case).update({"owner": owner, "is_flock_file": False, "git_at_work": "", "users": NO_USERS} | facts)
    return decide(case, Asked.IF_PROVEN)


@pytest.mark.parametrize(
    ("rule", "lock", "facts", "expected"),
    [
        (TTL, (Unrecognised(Reason.PROTECTED, ""), NOBODY, 99), {"kernel_lock": object()}, "keep protected"),
        (TTL, (PID, GONE, 99), {"kernel_lock": object()}, "keep held"),
        (TTL, (Unrecognised(Reason.AMBIGUOUS, ""), NOBODY, 99), {"kernel_lock": object()}, "keep held"),
        (TTL, (Contents("flock"), NOBODY, 99), {}, "keep kernel-managed"),
        (TTL, (PID, GONE, 99), {"is_flock_file": True}, "keep kernel-managed"),
        (TTL, (Unrecognised(Reason.UNRECOGNISED, ""), NOBODY, 99), {}, "keep unrecognised"),
        (TTL, (Unrecognised(Reason.AMBIGUOUS, ""), NOBODY, 99), {}, "keep ambiguous"),
        (Rule(min_age=5), (PID, GONE, 4), {}, "keep too-young"),
        (Rule(min_age=5), (PID, GONE, 6), {}, "reap owner-exited"),
        (TTL, (PID, GONE, 6), {"revived": True}, "keep too-young"),
        (Rule(), (PID, GONE, -99), {}, "reap owner-exited"),
        (Rule(), (PID, GONE, 0), {"paused": True}, "keep paused"),
        (Rule(format="pid"), (Contents("pid"), NOBODY, 0), {"predates_boot": True}, "reap rebooted"),
        (Rule(format="marker"), (MARKER, NOBODY, 0), {"predates_boot": True}, "reap rebooted"),
        (Rule(format="marker"), (MARKER, ALIVE, 0), {"predates_boot": True}, "keep owner-alive"),
        (Rule(format="marker"), (MARKER, NOBODY, 0), {"predates_boot": True, "users": OPEN}, "keep in-use"),
        (Rule(), (Contents("dir", host="web2"), NOBODY, 0), {"predates_boot": True}, "keep owner-unknown"),
        (TTL, (Contents("git"), NOBODY, 99), {"git_at_work": "git"}, "keep in-use"),
        (TTL, (MARKER, NOBODY, 99), {"since_outage": 5}, "keep settling"),
        (TTL, (MARKER, NOBODY, 99), {"since_outage": 61}, "reap expired"),
        (KEEP, (PID, ALIVE, 99), {}, "keep overdue"),
        (KEEP, (PID, FOREIGN._replace(host_up=True), 99), {}, "keep overdue"),
        (KEEP, (PID, FOREIGN, 99), {}, "reap expired"),
        (TTL, (PID, ALIVE, 99), {}, "reap expired"),
        (TTL, (PID, GONE, 30), {"users": OPEN}, "keep in-use"),
        (TTL, (PID, GONE, 99), {"users": OPEN}, "reap expired"),
        (KEEP, (PID, GONE, 99), {"users": OPEN}, "keep overdue"),
        (TTL, (PID._replace(outlives_ttl=True), ALIVE, 99), {}, "keep overdue"),
        (TTL, (PID._replace(outlives_ttl=True), FOREIGN._replace(host_up=True), 99), {}, "reap expired"),
        (TTL, (PID._replace(ttl=200), FOREIGN, 99), {}, "keep foreign-host"),
        (Rule(), (PID._replace(ttl=20), FOREIGN, 30), {}, "reap expired"),
        (Rule(ttl=60, ownerless_ttl=20), (MARKER, NOBODY, 30), {}, "reap expired"),
        (Rule(ttl=60, ownerless_ttl=20), (PID, FOREIGN, 30), {}, "keep foreign-host"),
        (TTL, (MARKER, NOBODY, -999), {}, "keep owner-unknown"),
        (TTL, (MARKER, NOBODY, -999), {"watched": 61}, "reap expired"),
        (TTL, (MARKER, NOBODY, None), {"watched": 61}, "keep owner-unknown"),
        (Rule(), (PID, ALIVE, 1e9), {}, "keep owner-alive"),
    ],
)
def test_the_table(rule, lock, facts, expected):
    verdict = verdict_on(rule, *lock, **facts)
    assert f"{'reap' if verdict.reap else 'keep'} {verdict.reason}" == expected


def test_it_says_when_time_alone_will_change_the_verdict():
    assert verdict_on(TTL, MARKER, age=45).due == 15
    assert verdict_on(TTL, PID, GONE, 45, users=OPEN).due == 15


def built(record, *values, **fields):
    """Given a named tuple itself, Hypothesis would also make up the fields that have a default."""
    return st.builds(lambda *values, **fields: record(*values, **fields), *values, **fields)


seconds = st.floats(0.001, 1e9)
formats = st.sampled_from(["pid", "dir", "marker", "flock", "git"])
all_contents = built(Contents, formats, st.none() | st.just(7), ttl=st.none() | seconds, outlives_ttl=st.booleans())
rules = built(
    Rule,
    format=formats | st.just("auto"),
    ttl=st.none() | seconds,
    ownerless_ttl=st.none() | seconds,
    if_alive=st.sampled_from(["reap", "keep"]),
    min_age=st.just(0) | seconds,
)
reasons_not_to_read_it = st.sampled_from([Reason.PROTECTED, Reason.UNRECOGNISED, Reason.AMBIGUOUS])
cases = st.fixed_dictionaries(
    {
        "said": all_contents | built(Unrecognised, reasons_not_to_read_it, st.just("")),
        "owner": st.sampled_from([ALIVE, GONE, FOREIGN, NOBODY, FOREIGN._replace(host_up=True)]),
        "age": st.none() | st.floats(-1e9, 1e9),
        "users": st.sampled_from([NO_USERS, OPEN]),
        "watched": seconds,
        "since_outage": seconds,
        **dict.fromkeys(["kernel_lock", "paused", "predates_boot", "is_flock_file", "revived"], st.booleans()),
    }
)


def without_a_ttl(rule, case, contents):
    return {"rule": rule._replace(ttl=None, ownerless_ttl=None), **case, "said": contents._replace(ttl=None)}


@given(cases, rules)
def test_a_held_lock_is_never_reaped(case, rule):
    assert not verdict_on(rule, **case | {"kernel_lock": object()}).reap


@given(cases, rules)
def test_a_pause_stops_every_reap(case, rule):
    assert not verdict_on(rule, **case | {"paused": True}).reap


@given(cases, all_contents, st.sampled_from([{"owner": ALIVE}, {"users": OPEN}]), rules)
def test_without_a_ttl_nothing_reaps_a_live_lock_not_even_one_from_before_the_boot(case, contents, life, rule):
    assert not verdict_on(**without_a_ttl(rule, case, contents) | life).reap


@given(cases, all_contents, st.sampled_from([FOREIGN, NOBODY]), rules)
def test_without_a_ttl_an_unknown_owners_lock_goes_only_if_it_names_nobody_and_predates_the_boot(
    case, contents, owner, rule
):
    is_proven = case["predates_boot"] and contents.pid is None
    assert is_proven or not verdict_on(**without_a_ttl(rule, case, contents) | {"owner": owner}).reap
