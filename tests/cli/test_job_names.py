"""Commands take a job's name, and their tables fit a terminal."""

import time

import pytest
from support import dead_pid, gone, put, reaper, under, until
from support.alarms import runs

pytestmark = pytest.mark.host


def test_explain_pause_resume_and_clear_take_a_name(locks):
    lock = put(locks / "feed.lock", dead_pid())
    assert str(lock) in reaper("explain", "feed", "-w", locks, check=True).stdout
    assert str(lock) in reaper("pause", "feed", "-w", locks, check=True).stdout
    reaper("--once", "-w", locks, check=True)
    assert lock.exists()
    assert "resumed" in reaper("resume", "feed.lock", "-w", locks, check=True).stdout
    reaper("clear", "--yes", "feed", "-w", locks, check=True)
    assert not lock.exists()


@pytest.mark.parametrize("command", [["explain"], ["pause"], ["clear", "--yes", "--force"]])
def test_a_name_that_fits_several_lists_them_and_does_nothing(locks, command):
    both = [put(locks / name, dead_pid()) for name in ("feed.lock", "feed.pid")]
    done = reaper(*command, "feed", "-w", locks)
    assert (done.returncode, done.stdout) == (1, "")
    assert all(str(lock) in done.stderr for lock in both)
    assert sorted(locks.iterdir()) == both


def test_a_file_of_that_name_here_holds_up_only_a_change(locks, scratch):
    lock = put(locks / "feed.lock", dead_pid())
    here = put(scratch / "feed")
    assert str(here) in reaper("clear", "--yes", "feed", "-w", locks, cwd=scratch).stderr
    assert str(lock) in reaper("explain", "feed", "-w", locks, cwd=scratch, check=True).stdout


def test_a_free_lock_is_known_by_its_jobs_record(locks):
    under(locks / "feed.lock", "--expect-every", "1ms", "true")
    assert "not started" in reaper("explain", "feed", "-w", locks, check=True).stdout


@pytest.mark.root
@pytest.mark.parametrize("since", ["yesterday", "Today", "1h", "-1h", "1 hour ago", time.strftime("%Y-%m-%d"), "@1"])
def test_report_tells_of_a_wrapped_job(locks, journal, since):
    for work in ("true", "exit 3", "kill -9 $$", "true"):
        under(locks / "feed.lock", "sh", "-c", work)
    journal.wait_for("finished", 4)
    lines = reaper("report", "feed", f"--since={since}", check=True).stdout.splitlines()
    assert [line.partition("  ")[2] for line in lines[:-1]] == ["failed (exit status 3)", "killed (SIGKILL)"]
    assert lines[-1].startswith("2 runs finished, 1 failed, 1 killed. A run takes ")


@pytest.mark.root
def test_a_time_that_is_none_is_refused(journal):
    done = reaper("report", "--since", "last night")
    assert done.returncode == 2 and "neither a duration" in done.stderr


@pytest.mark.root
@pytest.mark.machine
@pytest.mark.long
@pytest.mark.parametrize("kind", ["pid file", "mkdir", "flock"])
def test_report_tells_of_a_watched_job(locks, daemon, journal, kind):
    lock = locks / "feed.lock"
    running = daemon("-w", locks)
    for work in ("sleep 0.3", "sleep 0.3; kill -9 $$", "sleep 0.3"):
        until(lambda work=work: runs(kind, lock, work))
        time.sleep(0.3)
    if kind != "flock":
        gone(lock)
    running.stop()
    journal.wait_for("holds")
    *happenings, summary = reaper("report", "feed", check=True).stdout.splitlines()
    reap = "" if kind == "flock" else "; its lock was reaped"
    assert [line.partition("  ")[2] for line in happenings if "killed" in line] == [f"killed (SIGKILL){reap}"]
    assert summary.startswith("2 runs finished, 1 killed.")


@pytest.mark.parametrize("command", ["status", "scan"])
def test_a_table_fits_80_columns_with_problems_first(locks, spawn, command):
    deep = locks / ("long-" * 12)
    put(deep / "a-live-job-with-a-name-that-goes-on-and-on.lock", spawn().pid)
    put(deep / "z.lock", dead_pid())
    head, first, second, *rest = reaper(command, deep).stdout.splitlines()
    assert "STALE" in first and "running" in second
    assert all(len(line) <= 80 for line in (head, first, second, *rest) if not line.startswith("    "))
    assert f"    reaper clear {deep}/z.lock" in rest


def test_the_main_help_fits_on_a_screen():
    lines = reaper("--help", check=True).stdout.splitlines()
    assert len(lines) < 24 and max(map(len, lines)) <= 80
