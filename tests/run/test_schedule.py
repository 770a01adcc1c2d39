"""--min-interval and --expect-every."""

import json
import os
import time

import pytest
from support import BOB, HOST, REAPER, as_user, later, names, put, reaper, stays, under, until, wait_until_older
from support.tries import refused


@pytest.fixture
def record(lock):
    return lock.with_name(".reaper.job.job.lock")


def ran(lock, *flags, status=0):
    return under(lock, *flags, "--", "sh", "-c", f"echo ran; exit {status}").stdout == "ran\n"


def job_of(lock, **options):
    objects = map(json.loads, reaper("status", "--json", "-w", lock.parent, **options).stdout.splitlines())
    (job,) = (each for each in objects if each["action"] == "job")
    return job


def health(lock, **options):
    done = reaper("status", "--health", "-w", lock.parent, **options)
    return done.returncode, done.stdout.partition(" (")[0].strip()


def test_there_is_a_record_only_when_asked_for(lock, record):
    assert (ran(lock), names(lock.parent)) == (True, [])
    assert (ran(lock, "--min-interval", "1h"), names(lock.parent)) == (True, [record.name])


@pytest.mark.parametrize("status", [0, 3])
def test_any_run_counts_towards_the_interval(lock, record, status):
    assert ran(lock, "--min-interval", "1h", status=status)
    done = under(lock, "--min-interval", "1h", "--busy-exit", "9", "--wait", "forever", "--", "echo", "ran")
    assert (done.returncode, done.stdout, done.stderr) == (9, "", "")
    wait_until_older(record, 0.2)
    assert ran(lock, "--min-interval", "100ms")


@pytest.mark.parametrize("flags", [[], ["--wait", "1m"], ["--slots", "4"]])
def test_of_many_that_start_together_one_runs(lock, spawn, record, flags):
    runs = [spawn(*REAPER, "run", "--lock", lock, "--min-interval", "1h", *flags, "echo", "ran") for _ in range(12)]
    assert ("".join(each.stdout.read() for each in runs), {each.wait() for each in runs}) == ("ran\n", {0})
    assert names(lock.parent) == [record.name]


def test_the_interval_is_checked_again_under_the_lock(lock, start, spawn):
    holder = start("echo in; read go")
    flags = ["--min-interval", "1h", "--wait", "1m", "--expect-every", "1d"]
    runs = [spawn(*REAPER, "run", "--lock", lock, *flags, "echo", "ran") for _ in range(3)]
    stays(lambda: all(each.poll() is None for each in runs), refused(lock.parent, waiters=3))
    holder.stdin.close()
    assert "".join(each.stdout.read() for each in runs) == "ran\n"


@pytest.mark.parametrize(
    "damage",
    [
        "",
        "\0" * 40,
        "[]",
        '{"version": 1, "since": 1, "started": "soon"}',
        '{"version": 1, "since": 1, "started": NaN}',
        '{"version": 9, "since": 1, "started": 1}',
        pytest.param("[" * 4000, id="deep"),
        pytest.param(" " * 5000, id="large"),
    ],
)
def test_a_damaged_record_is_reported_and_never_stops_the_job(lock, record, damage):
    put(record, damage)
    assert health(lock) == (2, "REAPER CRITICAL: 1 overdue job")
    assert [ran(lock, "--min-interval", "1h") for _ in range(2)] == [True, False]
    assert health(lock)[0] == 0


@pytest.mark.parametrize(("second_name", "status"), [("locks/.reaper.new.x", 0), ("elsewhere", 2)])
def test_a_new_record_is_whole_while_it_still_has_its_temporary_name(lock, record, scratch, second_name, status):
    ran(lock, "--expect-every", "1h")
    os.link(record, scratch / second_name)
    assert health(lock)[0] == status


@pytest.mark.parametrize("odd", ["future", "directory", "fifo", pytest.param("planted", marks=pytest.mark.root)])
def test_nor_does_an_odd_one(lock, record, odd):
    if odd == "future":
        put(record, '{"version": 1, "since": 1, "started": 9e10}')
    elif odd == "planted":
        ran(lock, "--min-interval", "1h")
        lock.parent.chmod(0o1777)
        os.chown(record, BOB, BOB)
    else:
        os.mkfifo(record) if odd == "fifo" else record.mkdir()
    done = under(lock, "--min-interval", "1h", "--", "echo", "ran", check=True)
    assert (done.stdout, "cannot write the job's record" in done.stderr) == ("ran\n", odd == "directory")


def test_status_lists_the_job(lock):
    ran(lock, "--expect-every", "1h")
    ran(lock, "--expect-every", "1h", status=3)
    job = job_of(lock)
    expected = {"path": str(lock), "reason": "on-time", "host": HOST, "exit_status": 3, "expect_every": 3600}
    assert (expected.items() <= job.items(), job["last_success"] < job["started"], job["duration"] >= 0) == (True,) * 3
    head, row = reaper("status", "-w", lock.parent, command=later(3700)).stdout.splitlines()[:2]
    assert head.split() == ["JOB", "STATE", "FOR", "WHY"]
    assert row.split("  ") == ["job", "NOT STARTED", "1h1m", "no run was seen, and one is due every 1h"]
    assert "its last run: exit 3" in reaper("status", "-w", lock.parent).stdout
    assert "should succeed every 1h" in reaper("explain", lock, command=later(3700), check=True).stdout


@pytest.mark.parametrize("cause", ["it is not started", "it fails", "a stuck lock", "a stop file", "a timeout"])
def test_it_is_overdue_for_any_cause(lock, cause):
    if cause in ("a stuck lock", "a stop file"):
        put(lock if "lock" in cause else lock.with_name("STOP"), "0")
    command = {"it fails": ["false"], "a timeout": ["sleep", "9"]}.get(cause, ["true"])
    under(lock, "--expect-every", "1h", *["--timeout", "100ms"] * ("timeout" in cause), "--", *command)
    assert (job_of(lock)["last_success"] is None) == (cause != "it is not started")
    assert (health(lock)[0], health(lock, command=later(3700))) == (
        int(cause == "a stop file"),
        (2, "REAPER CRITICAL: 1 overdue job"),
    )


def test_the_daemon_journals_it_once_and_exports_it(lock, daemon, journal, scratch):
    metrics = scratch / "m.prom"
    series = f'reaper_job_overdue{{watch="{lock.parent}",lock="{lock}"}}'
    running = daemon("-w", lock.parent, "--metrics-file", metrics)
    ran(lock, "--expect-every", "1s")
    journal.wait_for("job-overdue")
    until(lambda: f"{series} 1" in metrics.read_text())
    running.reload()
    ran(lock, "--expect-every", "1h")
    until(lambda: f"{series} 0" in metrics.read_text())
    assert "reaper_job_last_success_timestamp_seconds{" in metrics.read_text()
    assert [[entry["REAPER_LOCK"] for entry in journal.entries(e)] for e in ("job-overdue", "resolved")] == [
        [str(lock)]
    ] * 2


def test_once_logs_it(lock):
    ran(lock, "--expect-every", "1h")
    assert "should succeed every 1h" in reaper("--once", "-w", lock.parent, command=later(3700), check=True).stderr


def test_clear_forgets_a_retired_job(lock, record):
    ran(lock, "--expect-every", "1ms")
    assert "run this again to forget it" in reaper("clear", put(lock, "0"), "--force", "-y", check=True).stdout
    assert (reaper("clear", lock, input="n\n").returncode, record.exists()) == (1, True)
    reaper("clear", lock, input="y\n", check=True)
    assert (names(lock.parent), health(lock)[0]) == ([], 0)


def test_slots_take_turns_at_the_record(lock, spawn):
    guard = put(lock.with_name("job.slot0.lock"), os.getpid())
    waiter = spawn(*REAPER, "run", "--lock", lock, "--slots", "2", "--min-interval", "1h", "echo", "ran")
    until(lock.exists)
    stays(lambda: waiter.poll() is None, refused(lock.parent))
    guard.unlink()
    assert waiter.stdout.read() == "ran\n"


@pytest.mark.parametrize("status", [0, 3])
def test_a_run_with_only_min_interval_does_not_end_the_expectation(lock, status):
    ran(lock, "--expect-every", "1h")
    assert ran(lock, "--min-interval", "1ms", status=status)
    assert health(lock, command=later(3700)) == (2, "REAPER CRITICAL: 1 overdue job")


@pytest.mark.root
@pytest.mark.parametrize("order", [(BOB, 0), (0, BOB)], ids=["the user first", "root first"])
def test_one_run_as_root_in_a_sticky_directory_spoils_nothing(lock, record, installed, order):
    def ran_as(uid, interval):
        flags = ["--min-interval", interval, "--expect-every", "1h"]
        done = under(lock, *flags, "echo", "ran", command=as_user(uid) + installed)
        assert done.stderr == ""
        return done.stdout == "ran\n"

    lock.parent.chmod(0o1777)
    assert [ran_as(uid, "1ms") for uid in order] == [True, True]
    wait_until_older(max(lock.parent.iterdir(), key=os.path.getmtime), 2)
    before = job_of(lock)["last_success"]
    assert ran_as(BOB, "2s")
    job = job_of(lock)
    assert job["last_success"] > before
    assert not ran_as(BOB, "1h")
    assert job == job_of(lock) | {"message": job["message"]}
    reaper("clear", lock, "-y", check=True)
    assert names(lock.parent) == []


@pytest.mark.root
def test_a_user_cannot_vouch_for_a_job_that_root_runs_regularly(lock, record):
    lock.parent.chmod(0o1777)
    put(record, json.dumps({"version": 1, "since": 1, "started": 9999, "expect_every": 60}))
    forged = {"version": 1, "since": 1, "started": time.time(), "last_success": time.time(), "expect_every": 60}
    put(lock.with_name(f".reaper.job-of.{BOB}.job.lock"), json.dumps(forged), uid=BOB)
    assert health(lock) == (2, "REAPER CRITICAL: 1 overdue job")
