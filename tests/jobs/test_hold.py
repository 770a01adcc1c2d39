import os
import sys
import time
from datetime import timedelta

import pytest
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st
from support import HOST, dead_pid, names, put, sweep, until, wait_for_heartbeats
from support.inprocess import sweep_here

import reaper


def test_the_public_names():
    assert sorted(reaper.__all__) == ["Lock", "LockBusy", "LockError", "LockLost", "hold"]


def test_it_holds_beats_and_releases(locks):
    path = put(locks / "a.lock", dead_pid())
    with reaper.hold(path, ttl=timedelta(seconds=5)) as lock:
        wait_for_heartbeats(path, 3)
        assert (lock.path, lock.lost, sweep(locks)) == (str(path), False, {"a.lock": "kept owner-alive"})
    assert names(locks) == []


@given(ttl=st.floats(min_value=0) | st.floats(0.5, 600), command=st.text())
@example(ttl=700 * 0.001, command="job")
@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=100)
def test_every_lock_that_it_writes_can_be_read(locks, monkeypatch, ttl, command):
    monkeypatch.setattr(sys, "argv", [command])
    if not 0.5 <= ttl <= 3650 * 86400:
        with pytest.raises(ValueError, match="from 500ms to 3650d"), reaper.hold(locks / "a.lock", ttl=ttl):
            pass
        return
    with reaper.hold(locks / "a.lock", ttl=ttl):
        assert sweep_here(locks) == {"a.lock": "kept owner-alive"}


def test_busy_names_the_holder(locks):
    began = time.monotonic()
    with (
        reaper.hold(locks / "a.lock"),
        pytest.raises(reaper.LockBusy) as busy,
        reaper.hold(locks / "a.lock", wait="300ms"),
    ):
        pass
    assert (busy.value.pid, busy.value.host) == (os.getpid(), HOST)
    assert time.monotonic() - began >= 0.3


def test_it_learns_of_a_loss_and_leaves_the_successor(locks):
    path = locks / "a.lock"
    with reaper.hold(path) as lock:
        path.unlink()
        put(path, "successor:7")
        until(lambda: lock.lost)
        with pytest.raises(reaper.LockLost):
            lock.check()
    assert path.read_text() == "successor:7"


def test_an_exception_releases_but_a_forked_child_does_not(locks):
    with pytest.raises(KeyError), reaper.hold(locks / "a.lock"):
        raise KeyError
    with reaper.hold(locks / "a.lock"):
        if child := os.fork():
            os.waitpid(child, 0)
            assert names(locks) == ["a.lock"]
    if not child:
        os._exit(0)


def test_errors(locks):
    with pytest.raises(reaper.LockError, match="does not exist"), reaper.hold(locks / "missing/a.lock"):
        pass
    with pytest.raises(ValueError, match="not a duration"), reaper.hold(locks / "a.lock", ttl="soon"):
        pass
