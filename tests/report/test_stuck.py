"""A lock that may block a job, and that nothing will free, is never silent."""

import json
import os
import time

import pytest
from support import ALICE, as_user, later, put, reaper, sweep, until

MONTH = 30 * 86400


def health(locks, *flags, age=MONTH):
    done = reaper("status", "--health", "-w", locks, *flags, command=later(age))
    return done.returncode, done.stdout.partition(" (")[0].strip()


def stuck_metric(locks, *flags):
    file = locks.parent / "m.prom"
    reaper("--once", "-w", locks, "--metrics-file", file, *flags, command=later(MONTH), check=True)
    return int(file.read_text().partition(f'reaper_stuck_locks{{watch="{locks}"}} ')[2].split()[0])


@pytest.mark.parametrize("limit", ["--ttl", "--warn-after"])
@pytest.mark.parametrize(
    ("name", "content"),
    [("a.lock", "some prose"), ("a.lock", ""), ("a.lock/data", "x"), ("0.output.lock", "out"), ("postmaster.pid", "")],
)
def test_past_a_limit_it_fails_health_and_shows_in_a_metric(locks, name, content, limit):
    put(locks / name, content)
    assert health(locks)[0] == health(locks, limit, "1h", age=0)[0] == 0
    assert health(locks, limit, "1h") == (1, "REAPER WARNING: 1 stuck lock")
    assert stuck_metric(locks, limit, "1h") == 1
    assert ", STUCK" in reaper("status", "-w", locks, limit, "1h", command=later(MONTH)).stdout


@pytest.mark.parametrize("name", ["composer.lock", "mongod.lock", "postmaster.pid", "dpkg/lock"])
def test_what_blocks_nobody_is_never_stuck(locks, name):
    assert health(put(locks / name, "7\n").parent, "--ttl", "1h")[0] == 0


@pytest.mark.host
@pytest.mark.machine
def test_nor_is_an_idle_file_that_was_seen_flocked(locks, spawn):
    holder = spawn("sh", "-c", f"exec 9>{locks}/a.lock; flock 9; echo in; exec sleep 600", ready=True)
    assert sweep(locks, "--warn-after", "1h") == {"a.lock": "kept held"}
    holder.kill()
    holder.wait()
    assert health(locks, "--ttl", "1h", "--warn-after", "1h")[0] == 0


@pytest.mark.root
def test_another_users_shared_flock(locks, spawn):
    put(locks / "a.lock", "0")
    reader = spawn(*as_user(ALICE), "flock", "-s", "-F", locks / "a.lock", "sh", "-c", "echo in; read line", ready=True)
    assert (health(locks, "--ttl", "1h"), stuck_metric(locks, "--ttl", "1h")) == (
        (1, "REAPER WARNING: 1 stuck lock"),
        1,
    )
    reader.communicate("\n")
    assert sweep(locks, "--ttl", "1ms") == {"a.lock": "reaped expired"}


def test_a_forgotten_stop_file(locks, daemon):
    running = daemon("-w", locks, "--match", "*", "--format", "marker", "--ttl", "1ms")
    put(locks / "STOP")
    until(lambda: "STOP stops the jobs" in running.log())
    assert (health(locks), stuck_metric(locks)) == ((1, "REAPER WARNING: 1 STOP file"), 1)


def test_it_is_journalled_once_also_from_cron(locks, journal, daemon):
    lock = put(locks / "a.lock", "prose")
    for _ in range(3):
        sweep(locks, "--ttl", "1ms")
        journal.wait_for("long-held")
    (entry,) = journal.entries("long-held")
    assert "is stuck" in entry["MESSAGE"]
    put(lock, "other prose")
    sweep(locks, "--ttl", "1ms")
    assert len(journal.entries("long-held")) == 2
    lock.unlink()
    daemon("-w", locks, "--ttl", "300ms")
    put(lock, "prose")
    assert len(journal.wait_for("long-held", 3)) == 3


@pytest.mark.host
def test_status_shows_since_when_although_the_lock_is_touched(locks):
    lock, taken = put(locks / "a.lock", os.getpid()), time.time()
    until(lambda: time.time() > taken + 2.5)
    lock.touch()
    said = json.loads(reaper("status", "--json", locks).stdout)
    assert said["held_since"] < taken + 0.5 < time.time() - said["age"] - 1
    assert time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(said["held_since"])) in reaper("status", locks).stdout
