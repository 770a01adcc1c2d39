"""A dry run gives an answer, and `reaper report` sums it up."""

import json
import os
import signal
import time

import pytest
from support import dead_pid, gone, later, put, reaper, run, until, wait_until_older
from support.held_up import waiting_in
from support.processes import stat_of

from reaper.history.hold_times import MAX_NAMES, Holds, Times

pytestmark = pytest.mark.host


@pytest.fixture
def config(scratch, locks):
    return put(scratch / "r.yaml", f"watch: [{{path: {locks}, ttl: 300ms, dry_run: true}}]")


def report(journal, *flags):
    journal.entries()
    found = map(json.loads, reaper("report", "--json", *flags, check=True).stdout.splitlines())
    return {os.path.basename(each["path"]): each for each in found}


def counts(journal):
    return {name: (each["would_reap"], each["wrong"], each["unclear"]) for name, each in report(journal).items()}


EXPECTED = {"released.lock": (1, 1, 0), "dead.lock": (1, 0, 0), "removed.lock": (1, 0, 1), "renewed.lock": (1, 1, 0)}


def four_locks(locks):
    for name, content in (("released", os.getpid()), ("renewed", "0"), ("dead", dead_pid()), ("removed", dead_pid())):
        put(locks / f"{name}.lock", content)


def three_fates(locks):
    (locks / "released.lock").unlink()
    (locks / "removed.lock").unlink()
    os.utime(locks / "renewed.lock", (time.time() + 3600,) * 2)


def test_the_daemon_says_which_reaps_would_have_been_wrong(journal, daemon, locks, scratch):
    four_locks(locks)
    config = put(scratch / "r.yaml", f"watch: [{{path: {locks}, ttl: 2s, dry_run: true}}]")
    running = daemon("-c", config)
    journal.wait_for("would-reap", 4)
    three_fates(locks)
    said = sorted(entry["MESSAGE"].rpartition(": ")[2] for entry in journal.wait_for("wrong-reap", 2))
    running.stop()
    assert said == ["its owner has released it", "its owner has renewed it"]
    assert {name: found[1:] for name, found in counts(journal).items()} == {k: v[1:] for k, v in EXPECTED.items()}


def test_so_does_cron(journal, config, locks):
    four_locks(locks)
    for step in (three_fates, id, id):
        reaper("--once", "-c", config, command=later(5), check=True)
        journal.entries()
        step(locks)
    assert counts(journal) == EXPECTED
    assert "2 of 4 would-be reaps would have been wrong" in reaper("report").stdout


def test_a_removal_by_a_reaper_is_no_release(journal, daemon, config, locks):
    lock = put(locks / "a.lock", "0")
    daemon("-c", config)
    journal.wait_for("would-reap")
    reaper("clear", lock, "--force", "--yes", check=True)
    until(lambda: counts(journal) == {"a.lock": (1, 0, 1)})


@pytest.mark.host
def test_hold_times_come_in_one_entry(journal, daemon, spawn, locks):
    running = daemon("-w", locks)
    for seconds in (0, 0, 0, 0, 1):
        taken = time.monotonic()
        lock = put(locks / "a.lock", os.getpid())
        until(running.says(lock, "kept owner-alive", since=taken))
        os.utime(lock)  # so that the hold counts from when the daemon saw it
        wait_until_older(lock, seconds)
        lock.unlink()
    for _ in range(2):
        killed = spawn()  # one that exits with 0 has finished, and its hold counts
        killed.kill()
        killed.wait()
        gone(put(locks / "crashes.lock", killed.pid))
    until(lambda: running.outcomes(locks / "crashes.lock").count("reaped owner-exited") == 2)
    running.stop()
    found = report(journal, locks)
    held = found["a.lock"]
    assert (held["holds"], held["median_hold"] < held["longest_hold"] < held["warn_after"]) == (5, True)
    assert held["longest_hold"] > 0.5
    assert (found["crashes.lock"]["reaps"], found["crashes.lock"]["holds"]) == (2, 0)
    assert len(journal.entries("holds")) <= 2
    assert report(journal, locks / "other") == {}


def catch_up(locks):
    """Events come in order, so this lock's is the last."""
    gone(put(locks / "dead.lock", dead_pid()))


def take_or_release(lock):
    lock.unlink() if lock.exists() else put(lock, os.getpid())


@pytest.mark.parametrize(("in_time", "late", "holds"), [(0, 1, 1), (0, 2, 1), (1, 1, 1), (1, 2, 2), (2, 1, 2)])
def test_no_hold_is_lost_if_a_sweep_comes_before_the_events(journal, daemon, locks, scratch, in_time, late, holds):
    lock, hold_up = locks / "a.lock", scratch / "hold-up"
    running = daemon("-w", locks, command=waiting_in("file_events._Listener._hear_of_a_lock", hold_up))
    for _ in range(in_time):
        take_or_release(lock)
        catch_up(locks)
    put(hold_up)
    for _ in range(late):
        take_or_release(lock)
        running.reload()
        until(lambda: f": {int(lock.exists())} lock" in running.status())
    hold_up.unlink()
    catch_up(locks)
    lock.unlink(missing_ok=True)
    catch_up(locks)
    running.stop()
    assert report(journal, locks)["a.lock"]["holds"] == holds


def test_no_hold_is_lost_if_the_next_job_begins_as_the_lock_is_found_missing(journal, daemon, locks, scratch):
    hold_up = scratch / "hold-up"
    running = daemon("-w", locks, command=waiting_in("history_recorder.HistoryRecorder.note_missing", hold_up))
    lock = put(locks / "a.lock", os.getpid())
    catch_up(locks)
    put(hold_up)
    lock.unlink()
    until(lambda: hold_up.stat().st_size)
    put(lock, os.getpid())
    time.sleep(0.2)  # for its event, of which nothing shows while the daemon waits
    hold_up.unlink()
    catch_up(locks)
    lock.unlink()
    catch_up(locks)
    running.stop()
    assert report(journal, locks)["a.lock"]["holds"] == 2


@pytest.mark.root
@pytest.mark.machine
@pytest.mark.alone
def test_the_next_jobs_crash_is_logged_even_if_no_event_comes(journal, daemon, spawn, locks, scratch):
    config = put(scratch / "r.yaml", f"watch: [{{path: {locks}, owner: content}}]")
    lock = put(locks / "a.lock", os.getpid())
    running = daemon(
        "-c", config, command=waiting_in("file_events._Listener._hear_of_a_lock", put(scratch / "hold-up"))
    )
    lock.unlink()
    running.reload()
    until(lambda: "0 locks" in running.status())
    spawn("sh", "-c", f"echo $$ > {lock}; kill -9 $$").wait()
    running.reload()
    assert journal.wait_for("run-failed")[0]["REAPER_OUTCOME"] == "killed"


@pytest.mark.root
@pytest.mark.machine
def test_no_hold_is_lost_if_the_kernel_merges_a_release_with_the_next_creation(journal, daemon, locks):
    running = daemon("-w", locks)
    lock = put(locks / "a.lock", os.getpid())
    running.keeps(lock, "owner-alive", 0)
    running.process.send_signal(signal.SIGSTOP)
    until(lambda: stat_of(running.process.pid)[0] == "T")
    lock.unlink()
    put(lock, os.getpid())
    run("touch", lock, check=True)
    running.process.send_signal(signal.SIGCONT)
    until(running.says_again(lock, "kept owner-alive"))
    lock.unlink()
    running.reload()
    until(lambda: "0 locks" in running.status())
    running.stop()
    assert report(journal, locks)["a.lock"]["holds"] == 2


def test_memory_is_bounded_and_the_median_is_close():
    holds, times = Holds("/w"), Times()
    for number in range(3 * MAX_NAMES):
        holds.add(f"/w/{number}", 1)
        times.add(number)
    assert len(holds._times) == MAX_NAMES + 1
    assert times.median == pytest.approx(1500, rel=0.1)


def test_explain_shows_the_last_events_also_when_the_lock_has_gone(journal, locks):
    for _ in range(7):
        reaper("--once", "-w", put(locks / "a.lock", dead_pid()).parent, check=True)
    journal.wait_for("reaped", 7)
    assert reaper("explain", locks / "a.lock").stdout.count(f" reaped {locks}/a.lock: owner") == 5
    assert "History:" in reaper("explain", put(locks / "a.lock", 7), check=True).stdout


@pytest.mark.root
def test_without_a_journal_the_report_says_so():
    done = reaper("report")
    assert (done.returncode, "journald is not running" in done.stderr) == (1, True)
