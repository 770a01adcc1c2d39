"""A bare PID against the time of boot and steps of the clock, on boots staged in namespaces."""

import json
import os
import sys
import time

import pytest
from support import names, put, reaper, run, sweep, wait_until_older
from support.boots import PAST_THE_SLACK, booted
from support.inprocess import sweep_here

from reaper.linux import boot

START_PID_500 = "echo 499 > /proc/sys/kernel/ns_last_pid; sleep 60 &"
FLAGS = ["--format", "pid", "--shared", "false", "--children", "ignore"]  # all here are children of init


@pytest.mark.root
def test_locks_older_than_the_boot_or_than_the_process(scratch):
    for name in ("rebooted", "reused"):
        put(scratch / name / "a.lock", 500)
        put(scratch / name / "nul.lock", b"\0" * 6)
    wait_until_older(scratch / "reused/nul.lock", PAST_THE_SLACK)
    expected = {"a.lock": "reaped rebooted", "nul.lock": "reaped rebooted"}
    assert sweep(scratch / "rebooted", *FLAGS, command=booted(START_PID_500)) == expected
    expected = {"a.lock": "reaped pid-reused", "nul.lock": "kept owner-unknown"}
    assert sweep(scratch / "reused", *FLAGS, command=booted(START_PID_500, uptime=20)) == expected


@pytest.mark.parametrize("set_back_before", [False, True])
def test_a_clock_step_does_not_make_the_owner_younger_than_its_lock(locks, spawn, monkeypatch, set_back_before):
    real = time.time
    if set_back_before:
        monkeypatch.setattr(boot, "_oldest_stamp", lambda: real() + 30 * 86400)
    put(locks / "a.lock", spawn().pid)
    assert sweep_here(locks) == {"a.lock": "kept owner-alive"}
    monkeypatch.setattr(time, "time", lambda: real() + 30 * 86400)
    assert sweep_here(locks) == {"a.lock": "kept owner-alive"}


def test_stamps_that_cannot_be_read_are_no_proof(locks, spawn, monkeypatch):
    put(locks / "a.lock", spawn().pid)
    real_time, real_stat = time.time, os.stat

    def stat(path, **options):
        if path in ("/sys", "/proc", "/dev/null"):
            raise PermissionError
        return real_stat(path, **options)

    for cached in ("_oldest_stamp", "_began_when_first_asked"):
        monkeypatch.setattr(boot, cached, getattr(boot, cached).__wrapped__)
    monkeypatch.setattr(os, "stat", stat)
    monkeypatch.setattr(time, "time", lambda: real_time() + 30 * 86400)
    assert sweep_here(locks) == {"a.lock": "kept owner-unknown"}


@pytest.mark.root
@pytest.mark.parametrize("step", [15, 86400])
def test_nor_does_a_step_after_a_slow_boot(locks, step):
    """The kernel took 20 s to reach its first mount, which hides that much of any step."""
    command = booted(f"{START_PID_500} echo 500 > {locks}/a.lock", uptime=20, step=step)
    assert sweep(locks, *FLAGS, command=command) == {"a.lock": "kept owner-alive"}


@pytest.mark.root
def test_init_and_kernel_threads_are_older_than_the_first_mount(locks):
    kernel = f"sleep 60 & sleep {PAST_THE_SLACK}"  # like a kernel thread, it has no process group here
    command = booted(f"{START_PID_500} echo 500 > {locks}/a.lock", kernel=kernel, step=86400)
    assert sweep(locks, *FLAGS, command=command) == {"a.lock": "kept owner-alive"}


@pytest.mark.root
def test_reuse_is_still_proven_after_a_slow_boot_and_a_step(locks):
    init = f"sleep 60 & echo 500 > {locks}/a.lock; sleep {PAST_THE_SLACK}; {START_PID_500}"
    assert sweep(locks, *FLAGS, command=booted(init, uptime=20, step=86400)) == {"a.lock": "reaped pid-reused"}


@pytest.mark.root
def test_a_quick_sweep_notices_reuse_too(locks):
    init = f"sleep 60 & echo 500 > {locks}/a.lock; sleep {PAST_THE_SLACK}; {START_PID_500} echo 500 > {locks}/b.lock"
    reaper("--once", "--quiet", "-w", locks, *FLAGS, command=booted(init, uptime=20), check=True)
    assert names(locks) == ["b.lock"]


def stepped(seconds):
    ahead = f"import time; real = time.time; time.time = lambda: real() + {seconds}"
    return [sys.executable, "-c", f"{ahead}; import reaper.__main__"]


@pytest.mark.host
def test_a_process_that_seems_younger_than_its_lock_after_a_step_is_a_doubt_that_is_reported(locks):
    lock = put(locks / "a.pid", os.getpid())
    step = 86400 + time.time() - os.stat("/sys").st_ctime
    unfit = "import reaper.owners.liveness as owners; owners._START_UP = -1e9; "  # it has not only just started
    command = [sys.executable, "-c", unfit + stepped(step)[-1]]
    said = json.loads(reaper("status", "--json", "-w", locks, command=command).stdout)
    assert (said["reason"], said["long_held"]) == ("owner-unknown", True)
    assert "the clock may have been set forward" in said["message"]
    assert "kill" not in reaper("explain", lock, command=command).stdout
    assert sweep(locks, "--ttl", "1h", "--if-alive", "keep", command=command) == {"a.pid": "kept overdue"}
    assert "1 long-held lock" in reaper("status", "--health", "-w", locks, command=command).stdout


def test_an_owner_that_was_seen_alive_outlasts_any_change_of_the_clock(locks, spawn, monkeypatch):
    """As when the clock was set back before the lock was written, and then forward again."""
    put(locks / "a.lock", spawn().pid)
    assert sweep_here(locks) == {"a.lock": "kept owner-alive"}
    real = time.time
    monkeypatch.setattr(time, "time", lambda: real() + 86400)
    monkeypatch.setattr(boot.Boot, "started_after", lambda *arguments: True)
    assert sweep_here(locks) == {"a.lock": "kept owner-alive"}


@pytest.mark.root
@pytest.mark.host
def test_a_container_with_the_hosts_pids_goes_by_the_hosts_stamps(locks, spawn, scratch):
    """Its own were made after the step."""
    put(locks / "a.lock", spawn().pid)
    root = scratch / "root"
    root.mkdir()
    (scratch / "empty").mkdir()
    run("mount", "-t", "tmpfs", "tmpfs", scratch / "empty", check=True)  # one layer may not lie within another
    layers = f"mount -t overlay -o lowerdir=/:{scratch}/empty overlay {root}; mount --bind {locks} {root}{locks}"
    kernels = f"mount -t proc proc {root}/proc; mount --rbind /dev {root}/dev"
    young_stamps = """import os, types; stat = os.stat
os.stat = lambda path, **more: (
    types.SimpleNamespace(st_ctime=2e10) if path in ("/sys", "/proc", "/dev/null") else stat(path, **more))
"""
    inside = ["unshare", "-m", "sh", "-ec", f'{layers}; {kernels}; exec chroot {root} "$@"', "sh"]
    command = [*inside, sys.executable, "-c", young_stamps + stepped(86400)[-1]]
    assert sweep(locks, "-n", command=command)["a.lock"].startswith("kept")
