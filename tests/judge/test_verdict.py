import pytest
from hypothesis import given
from hypothesis import strategies as st

from reaper.judge.verdict import decide
from reaper.model import NOBODY, Contents, Evidence, Owner, Reason, Rule, State, Unrecognised

PID, MARKER = Contents("pid", 7), Contents("marker")
ALIVE = Owner(State.ALIVE, Reason.OWNER_ALIVE)
GONE = Owner(State.GONE, Reason.OWNER_EXITED)
FOREIGN = Owner(State.UNKNOWN, Reason.FOREIGN_HOST)
TTL, KEEP = Rule(ttl=60), Rule(ttl=60, if_alive="keep")


@pytest.mark.parametrize(
    ("evidence", "rule", "expected"),
    [
        (Evidence(Unrecognised(Reason.PROTECTED, ""), age=99, kernel_lock=object()), TTL, "keep protected"),
        (Evidence(PID, GONE, 99, kernel_lock=object()), TTL, "keep held"),
        (Evidence(Unrecognised(Reason.AMBIGUOUS, ""), age=99, kernel_lock=object()), TTL, "keep held"),
        (Evidence(Contents("flock"), age=99), TTL, "keep kernel-managed"),
        (Evidence(PID, GONE, 99, flock_file=True), TTL, "keep kernel-managed"),
        (Evidence(Unrecognised(Reason.UNRECOGNISED, ""), age=99), TTL, "keep unrecognised"),
        (Evidence(Unrecognised(Reason.AMBIGUOUS, ""), age=99), TTL, "keep ambiguous"),
        (Evidence(PID, GONE, 4), Rule(min_age=5), "keep too-young"),
        (Evidence(PID, GONE, 6), Rule(min_age=5), "reap owner-exited"),
        (Evidence(PID, GONE, 6, revived=True), TTL, "keep too-young"),
        (Evidence(PID, GONE, -99), Rule(), "reap owner-exited"),
        (Evidence(PID, GONE, 0, paused=True), Rule(), "keep paused"),
        (Evidence(Contents("pid"), age=0, predates_boot=True), Rule(format="pid"), "reap rebooted"),
        (Evidence(MARKER, age=0, predates_boot=True), Rule(format="marker"), "reap rebooted"),
        (Evidence(Contents("dir", host="web2"), age=0, predates_boot=True), Rule(), "keep owner-unknown"),
        (Evidence(Contents("git"), age=99, in_use="git"), TTL, "keep in-use"),
        (Evidence(MARKER, age=99, since_outage=5), TTL, "keep settling"),
        (Evidence(MARKER, age=99, since_outage=61), TTL, "reap expired"),
        (Evidence(PID, ALIVE, 99), KEEP, "keep overdue"),
        (Evidence(PID, FOREIGN._replace(host_up=True), 99), KEEP, "keep overdue"),
        (Evidence(PID, FOREIGN, 99), KEEP, "reap expired"),
        (Evidence(PID, ALIVE, 99), TTL, "reap expired"),
        (Evidence(PID._replace(outlives_ttl=True), ALIVE, 99), TTL, "keep overdue"),
        (Evidence(PID._replace(outlives_ttl=True), FOREIGN._replace(host_up=True), 99), TTL, "reap expired"),
        (Evidence(PID._replace(ttl=200), FOREIGN, 99), TTL, "keep foreign-host"),
        (Evidence(PID._replace(ttl=20), FOREIGN, 30), Rule(), "reap expired"),
        (Evidence(MARKER, age=30), Rule(ttl=60, ownerless_ttl=20), "reap expired"),
        (Evidence(PID, FOREIGN, 30), Rule(ttl=60, ownerless_ttl=20), "keep foreign-host"),
        (Evidence(MARKER, age=-999), TTL, "keep owner-unknown"),
        (Evidence(MARKER, age=-999, watched=61), TTL, "reap expired"),
        (Evidence(MARKER, age=None, watched=61), TTL, "keep owner-unknown"),
        (Evidence(PID, ALIVE, 1e9), Rule(), "keep owner-alive"),
    ],
)
def test_the_table(evidence, rule, expected):
    verdict = decide(evidence, rule)
    assert f"{'reap' if verdict.reap else 'keep'} {verdict.reason}" == expected


def test_it_says_when_time_alone_will_change_the_verdict():
    assert decide(Evidence(MARKER, age=45), TTL).due == 15


seconds = st.floats(0.001, 1e9)
formats = st.sampled_from(["pid", "dir", "marker", "flock", "git"])
all_contents = st.builds(Contents, formats, st.none() | st.just(7), ttl=st.none() | seconds, outlives_ttl=st.booleans())
rules = st.builds(
    Rule,
    format=formats | st.just("auto"),
    ttl=st.none() | seconds,
    ownerless_ttl=st.none() | seconds,
    if_alive=st.sampled_from(["reap", "keep"]),
    min_age=st.just(0) | seconds,
)
evidences = st.builds(
    Evidence,
    all_contents | st.builds(Unrecognised, st.sampled_from([Reason.PROTECTED, Reason.UNRECOGNISED, Reason.AMBIGUOUS])),
    st.sampled_from([ALIVE, GONE, FOREIGN, NOBODY, FOREIGN._replace(host_up=True)]),
    st.none() | st.floats(-1e9, 1e9),
    *[st.booleans()] * 4,
    watched=seconds,
    revived=st.booleans(),
    since_outage=seconds,
)


@given(evidences, rules)
def test_a_held_lock_is_never_reaped(evidence, rule):
    assert not decide(evidence._replace(kernel_lock=object()), rule).reap


@given(evidences, rules)
def test_a_pause_stops_every_reap(evidence, rule):
    assert not decide(evidence._replace(paused=True), rule).reap


@given(evidences, all_contents, st.sampled_from([ALIVE, FOREIGN, NOBODY]), rules)
def test_without_a_ttl_only_proof_reaps(evidence, contents, owner, rule):
    # Being from before this boot is proof, and is only ever said of a lock that names nobody.
    from_last_boot = evidence.predates_boot and contents.pid is not None
    evidence = evidence._replace(contents=contents._replace(ttl=None), owner=owner, predates_boot=from_last_boot)
    assert not decide(evidence, rule._replace(ttl=None, ownerless_ttl=None)).reap
