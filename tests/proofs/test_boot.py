"""A bare PID against the time of boot and steps of the clock, on boots staged in namespaces."""

import os
import time

import pytest
from support import names, put, reaper, sweep, wait_until_older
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
