"""The lock of `rclone bisync` tells of a crash, so it is never reaped. tests/producers has the real program."""

import json

import pytest
from support import dead_pid, later, put, reaper, sweep
from support.admin import follow, scan


def as_json(pid, expires="2226"):
    times = {"TimeRenewed": "2026-01-01T00:00:00Z", "TimeExpires": f"{expires}-01-01T00:02:00Z"}
    return json.dumps({"Session": "/w/a..b", "PID": str(pid), **times})


WITHOUT_AN_EXPIRY = {
    "JSON": as_json,
    "a PID": str,
    "empty": lambda pid: "",
    "cut off": lambda pid: as_json(pid)[:30],
}


@pytest.mark.parametrize("content", WITHOUT_AN_EXPIRY.values(), ids=list(WITHOUT_AN_EXPIRY))
def test_without_an_expiry_it_is_kept_and_reported(locks, content):
    lock = put(locks / "a..b.lck", content(dead_pid()))
    assert sweep(locks) == {lock.name: "kept protected"}
    assert sweep(locks, "--format", "marker", "--ttl", "1ms") == {lock.name: "kept protected"}
    assert reaper("status", "--health", "-w", locks, command=later(90_000)).returncode != 0
    follow(scan(locks)[lock.name]["next_step"], "no such job")
    assert not lock.exists()


def test_with_an_expiry_it_needs_nobody(locks):
    lock = put(locks / "a..b.lck", as_json(dead_pid(), expires="2026"))
    assert sweep(locks) == {lock.name: "kept protected"}
    assert scan(locks)[lock.name]["next_step"].startswith("none")


def test_another_programs_lock_of_that_name_is_reaped(locks):
    lock = put(locks / "a..b.lck", f"pid={dead_pid()}")
    assert sweep(locks) == {lock.name: "reaped owner-exited"}


@pytest.mark.host
@pytest.mark.parametrize("content", [as_json, str], ids=["JSON", "a PID"])
def test_a_long_sync_raises_no_alarm_and_a_crashed_one_does_at_once(locks, spawn, content):
    sync = spawn()
    lock = put(locks / "a..b.lck", content(sync.pid))
    assert reaper("status", "--health", "-w", locks, command=later(90_000)).returncode == 0
    assert scan(locks)[lock.name]["next_step"].startswith("none")
    sync.kill()
    sync.wait()
    assert "1 stuck lock" in reaper("status", "--health", "-w", locks).stdout
    assert sweep(locks) == {lock.name: "kept protected"}
