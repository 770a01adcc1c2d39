"""How a run went comes from its job's exit status, and never from the mere fact that its lock went or was opened."""

import os

import pytest
from support import gone, put, reaper, run, stays, until
from support.alarms import SCRIPTS, Pager, job, runs, statuses

from reaper.linux.directory import Directory
from reaper.runs import Ending, job_name, past_runs
from reaper.runs.past_runs import PastRuns

pytestmark = [pytest.mark.root, pytest.mark.host, pytest.mark.machine, pytest.mark.long]


def past_of(lock):
    with Directory.open(str(lock.parent)) as root:
        return past_runs.of_watch(root).get(str(lock), PastRuns())


def expecting(locks, keys=""):
    return put(locks.parent / "r.yaml", f"watch: [{{path: {locks}, match: a.lock, expect_every: 1h, {keys}}}]")


@pytest.mark.parametrize("kind", SCRIPTS)
def test_finished_failed_and_killed_are_told_apart(locks, daemon, kind):
    lock = locks / "a.lock"
    config = expecting(locks)
    daemon("-c", config)
    assert runs(kind, lock)
    until(lambda: past_of(lock).finished == 1)
    success = until(lambda: statuses(config)["a.lock"].get("last_success"))
    assert runs(kind, lock, "sleep 0.3; (exit 3)")
    until(lambda: past_of(lock).failures == 1)
    assert str(past_of(lock).last_ending) == "failed (exit status 3)"
    assert runs(kind, lock, "sleep 0.3; kill -9 $$")
    until(lambda: past_of(lock).failures == 2)
    assert str(past_of(lock).last_ending) == "killed (SIGKILL)"
    assert past_of(lock).finished == 1
    assert statuses(config)["a.lock"]["last_success"] == success


@pytest.mark.parametrize("kind", ["pid file", "mkdir", "flock"])
def test_no_kill_is_a_success_on_a_busy_machine(locks, daemon, spawn, kind):
    lock = locks / "a.lock"
    config = expecting(locks)
    daemon("-c", config)
    for _ in os.sched_getaffinity(0):
        spawn("sh", "-c", "while :; do :; done")
    for number in range(30):
        until(lambda number=number: runs(kind, lock, f"sleep 0.0{number % 10}; kill -9 $$"))
    until(lambda: past_of(lock).failures >= 5)
    assert not past_of(lock).finished
    assert statuses(config)["a.lock"]["last_success"] is None


@pytest.mark.parametrize("kind", ["pid file", "touch", "mkdir"])
@pytest.mark.parametrize("removal", ["reaper clear", "rm"])
def test_nor_is_a_removal_by_hand(locks, daemon, spawn, kind, removal):
    lock = locks / "a.lock"
    config = expecting(locks)
    running = daemon("-c", config)
    spawn(*job(kind, lock, "echo in; sleep 600"), ready=True)
    until(running.says(lock, "kept owner-alive"))
    if removal == "rm":
        run("rm", "-r", lock, check=True, start_new_session=True)
    else:
        reaper("clear", "--force", "--yes", lock, "-c", config, check=True)
    stays(lambda: not past_of(lock).last_end, lambda: not lock.exists(), seconds=6)
    assert statuses(config)["a.lock"]["last_success"] is None


def test_nor_is_a_look_at_a_flock_file(locks, daemon, journal):
    lock = put(locks / "a.lock")
    config = expecting(locks, "format: flock")
    daemon("-c", config)
    reaper("scan", locks, check=True)
    reaper("explain", lock, "-c", config, check=True)
    for _ in range(5):
        reaper("report", "a", "-c", config, check=True)
    run("cat", lock, check=True)
    run("tar", "cf", locks.parent / "backup.tar", lock, check=True)
    run("sh", "-c", 'sleep 0; exec 3< "$0"; sleep 0.5', lock, check=True)
    assert runs("flock", lock, "sleep 0.3; exit 4")
    until(lambda: past_of(lock).failures)
    assert statuses(config)["a.lock"]["last_success"] is None


@pytest.mark.parametrize("skipped", ['flock -n -E 0 "$0" true', 'exec 9> "$0"; flock -n 9 || exit 0'])
def test_nor_is_a_run_that_was_locked_out_and_exits_0(locks, daemon, spawn, skipped):
    lock = put(locks / "a.lock")
    config = expecting(locks)
    running = daemon("-c", config)
    holder = spawn("flock", "-F", lock, "sh", "-c", "echo in; exec sleep 600", ready=True)
    until(running.says(lock, "kept held"))
    for _ in range(5):
        run("sh", "-c", skipped, lock, check=True)
    holder.kill()
    until(lambda: past_of(lock).failures)
    assert statuses(config)["a.lock"]["last_success"] is None


def test_a_job_that_exits_0_and_leaves_its_pid_file_has_finished(locks, daemon, scratch, journal):
    lock = locks / "a.lock"
    pager = Pager(scratch)
    config = expecting(locks, f"max_reaps: 2/1h, {pager.key}")
    daemon("-c", config)
    for _ in range(5):
        assert runs("pid file that stays", lock, "sleep 0.1")
        gone(lock)
    until(lambda: past_of(lock).finished == 5)
    assert {entry["REAPER_OUTCOME"] for entry in journal.wait_for("reaped", 5)} == {"finished"}
    assert statuses(config)["a.lock"]["last_success"]
    assert reaper("status", "--health", "-c", config).returncode == 0
    assert not pager.alarms


@pytest.mark.parametrize(
    "status, words",
    [(0, "finished"), (1 << 8, "failed (exit status 1)"), (9, "killed (SIGKILL)"), (139 << 8, "killed (SIGSEGV)")],
)
def test_an_ending_in_words(status, words):
    assert str(Ending(status)) == words


@pytest.mark.parametrize(
    "path", ["/l/feed.lock", "/l/feed.PID", "/l/feed.lockdir", "/l/feed_lock", "/l/feed", "/l/feed/lock"]
)
def test_a_job_is_named_after_its_lock(path):
    assert job_name(path) == "feed"
