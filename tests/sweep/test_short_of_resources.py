"""Short of descriptors, threads or disk, it slows down and does not stop."""

import os
import shlex

import pytest
from support import REAPER, dead_pid, gone, is_running, later, logged_reaps, names, put, reaper, run, sweep, until
from support.processes import children_of

pytestmark = pytest.mark.host


def limited(*limits):
    return ["prlimit", *limits, *REAPER]


def fill(scratch, watches, count):
    pid = dead_pid()
    directories = [
        put(scratch / f"w/{watch}/{number}.lock", pid).parent for watch in range(watches) for number in range(count)
    ]
    return sorted(set(directories))


@pytest.mark.parametrize(("watches", "count", "limit"), [(1, 300, 64), (20, 200, 1024), (100, 3, 64)])
def test_once_with_few_descriptors(scratch, watches, count, limit):
    directories = fill(scratch, watches, count)
    flags = [word for directory in directories for word in ("-w", directory)]
    reaper("--once", "-q", *flags, command=limited(f"--nofile={limit}"), check=True)
    assert not any(map(names, directories))


@pytest.mark.long
def test_the_daemon_with_few_descriptors(scratch, daemon):
    directories = fill(scratch, 20, 200)
    running = daemon("-w", scratch / "w/*", command=limited("--nofile=1024"))
    until(lambda: not any(map(names, directories)), 60)
    assert "Too many open files" not in running.log()


def test_the_daemon_with_more_owners_than_descriptors(locks, spawn, daemon):
    jobs = [spawn() for _ in range(150)]
    for job in jobs:
        put(locks / f"{job.pid}.lock", job.pid)
    running = daemon("-w", locks, command=limited("--nofile=256"))
    for job in jobs:
        job.kill()
    until(lambda: names(locks) == [])
    assert "Too many open files" not in running.log()


def test_watches_that_cannot_be_started_are_named_with_the_cause(scratch, daemon):
    directories = fill(scratch, 20, 1)
    running = daemon("-w", scratch / "w/*", "--interval", "1s", command=limited("--nofile=64"))
    until(lambda: "too few file descriptors" in running.status() and not names(directories[0]))


def test_a_hundred_watches_in_2_gb_of_address_space(scratch, daemon):
    directories = fill(scratch, 100, 1)
    reaper("--once", "-q", "-w", scratch / "w/*", command=limited(f"--as={2**31}"), check=True)
    assert not any(map(names, directories))
    fill(scratch, 100, 1)
    daemon("-w", scratch / "w/*", command=limited(f"--as={2**31}"))
    until(lambda: not any(map(names, directories)))


@pytest.mark.parametrize("output", [">/dev/full", "| true", ">&-"])
def test_the_sweep_ends_although_its_output_fails(scratch, output):
    (locks,) = fill(scratch, 1, 600)
    done = run("sh", "-c", f"{shlex.join(REAPER)} --once -w {locks} {output}")
    assert (names(locks), len(logged_reaps(done.stderr))) == ([], 600)


def test_run_exits_as_its_job_does_although_its_output_is_full(locks):
    lock = put(locks / "a.lock", dead_pid())
    assert run("sh", "-c", f"{shlex.join(REAPER)} run --lock {lock} -- sh -c 'exit 7' >/dev/full").returncode == 7


def test_with_no_log_at_all_health_fails(locks):
    put(locks / "a.lock", dead_pid())
    run("sh", "-c", f"{shlex.join(REAPER)} --once -w {locks} 2>/dev/full")
    assert names(locks) == [".reaper.claim"]
    done = reaper("status", "--health", "-w", locks, command=later(11))
    assert (done.returncode, "1 unfinished removal" in done.stdout) == (2, True)


def test_a_slow_regex_keeps_only_that_lock(locks, scratch, daemon):
    declared = ["--format", r"regex:^(\w+\s?)+ pid (?P<pid>\d+)"]
    put(locks / "slow.lock", "the quickest brownest foxes jumping over the laziest sleeping doggies!")
    put(locks / "z.lock", f"job pid {dead_pid()}")
    assert sweep(locks, *declared) == {"slow.lock": "kept unrecognised", "z.lock": "reaped owner-exited"}
    assert "regex takes too long" in reaper("status", "--json", "-w", locks, *declared).stdout
    running = daemon("-w", locks, *declared)
    running.keeps(locks / "slow.lock", "unrecognised", 0)
    until(lambda: not any(map(is_running, children_of(running.process.pid))))  # its matcher leaves when idle
    gone(put(locks / "z.lock", f"job pid {dead_pid()}"))
    assert running.stop() == 0


@pytest.mark.root
def test_with_no_inodes_left_it_is_reported(locks):
    run("mount", "-t", "tmpfs", "-o", "nr_inodes=2", "tmpfs", locks, check=True)
    put(locks / "a.lock", dead_pid())
    assert (os.statvfs(locks).f_favail, sweep(locks, status=1)) == (0, {"a.lock": "failed error"})
    done = reaper("check", "-w", locks)
    assert (done.returncode, "out of inodes" in done.stdout) == (1, True)
