"""Every command gives the same verdict on the same lock."""

import json
import os
import re

import pytest
from support import ALICE, BOB, dead_pid, gone, names, put, reaper, stays, sweep, until
from support.marks import long_after

pytestmark = pytest.mark.host


def flock_job(spawn, lock):
    """flock(1) exits, and only the machine's own table of kernel locks then shows the lock."""
    return spawn("sh", "-c", 'exec 9>>"$1"; flock 9; echo $$ > "$1"; echo in; exec sleep 600', "sh", lock, ready=True)


def end(job):
    job.kill()
    job.wait()


def reasons(lock, *flags):
    flags = ["-w", lock.parent, *flags]
    said = {
        json.loads(reaper(*command, "--json", *flags).stdout)["reason"] for command in (["status"], ["--once", "-n"])
    }
    for command in ("explain", "clear"):
        said |= {re.search(r"(?m)^Verdict: +\w+ \((.+?)\)", reaper(command, lock, *flags).stdout)[1]}
    return said


@pytest.mark.parametrize(
    ("content", "flags", "reason"),
    [
        (dead_pid, [], "owner-exited"),
        (os.getpid, [], "owner-alive"),
        (os.getpid, ["--ttl", "1ms", "--if-alive", "keep"], "overdue"),
        (dead_pid, ["--min-age", "1h"], "too-young"),
        (dead_pid, ["--shared", "true"], "owner-unknown"),
        ("elsewhere:7", ["--ttl", "1ms"], "expired"),
        ("", [], "ambiguous"),
        ("prose", [], "unrecognised"),
    ],
)
def test_on_each_reason(locks, content, flags, reason):
    lock = put(locks / "a.lock", content() if callable(content) else content)
    assert reasons(lock, *flags) == {reason}
    assert sweep(locks, *flags)["a.lock"].split()[1] == reason


@pytest.mark.machine
@pytest.mark.parametrize("witness", ["daemon", "--once"])
@pytest.mark.parametrize("name", long_after(1, ["a.lock", "я" * 125 + ".lock"]), ids=["short", "long"])
def test_a_path_that_one_reaper_saw_flocked_stays_for_all(daemon, spawn, locks, witness, name):
    lock = locks / name
    job = flock_job(spawn, lock)
    assert daemon("-w", locks).stop() == 0 if witness == "daemon" else sweep(locks) == {name: "kept held"}
    end(job)
    assert reasons(lock) == {"kernel-managed"}
    assert sweep(locks, "--ttl", "1ms") == {name: "kept kernel-managed"}
    assert "0 stale" in reaper("check", "-w", locks).stdout
    assert reaper("run", "--lock", lock, "--", "echo", "ran").stdout == ""
    daemon("-w", locks).keeps(lock, "kernel-managed")


@pytest.mark.machine
def test_the_record_covers_a_file_that_is_made_anew_and_goes_once_the_path_is_unused(spawn, locks):
    lock = locks / "a.lock"
    flock_job(spawn, lock)
    sweep(locks)
    lock.unlink()
    put(lock, dead_pid())
    assert sweep(locks) == {"a.lock": "kept kernel-managed"}
    lock.unlink()
    assert (sweep(locks), names(locks)) == ({}, [])


def test_clear_makes_a_running_daemon_forget_it_too(daemon, spawn, locks):
    lock = locks / "a.lock"
    daemon("-w", locks)
    job = flock_job(spawn, lock)
    until((locks / ".reaper.flock.a.lock").exists)
    end(job)
    reaper("clear", lock, "--force", "--yes", check=True)
    until(lambda: names(locks) == [])  # the daemon may have the claim just now
    gone(put(lock, dead_pid()))


@pytest.mark.machine
def test_a_dry_daemon_writes_no_record_but_remembers(daemon, spawn, locks):
    job = flock_job(spawn, locks / "a.lock")
    running = daemon("-w", locks, "-n")
    until(running.says(locks / "a.lock", "kept held"))
    end(job)
    stays(lambda: "would reap" not in running.log(), running.says_again(locks / "a.lock", "kept kernel-managed"))
    assert names(locks) == ["a.lock"]


@pytest.mark.root
def test_another_users_record_counts_for_nothing_in_a_sticky_directory(locks):
    locks.chmod(0o1777)
    put(locks / "a.lock", dead_pid(), uid=ALICE)
    put(locks / ".reaper.flock.a.lock", uid=BOB)
    assert sweep(locks) == {"a.lock": "reaped owner-exited"}
