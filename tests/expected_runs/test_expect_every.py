"""A job that nobody has changed is overdue once the daemon has not seen a run of it finish."""

import json
import shutil

import pytest
from support import dead_pid, gone, later, put, reaper, run, stays, until
from support.admin import scan
from support.crontabs import table

JOBS = {
    "pid file": ("auto", "echo $$ > a.lock; rm a.lock"),
    "mkdir": ("marker", "mkdir a.lock; rmdir a.lock"),
    "flock": ("flock", "flock -n a.lock true"),
    "flock on a descriptor": ("flock", "exec 9> a.lock; flock -n 9"),
}


def config_for(locks, keys):
    return put(locks.parent / "r.yaml", f"watch: [{{path: {locks}, match: a.lock, {keys}}}]")


def record(config, command=None):
    said = reaper("status", "--json", "-c", config, command=command or later(0)).stdout.splitlines()
    return next((each for each in map(json.loads, said) if each["action"] == "job"), {})


def is_overdue(config, after):
    return reaper("status", "--health", "-c", config, command=later(after)).stdout.startswith(
        "REAPER CRITICAL: 1 overdue job"
    )


@pytest.mark.parametrize("name", JOBS)
def test_a_run_ends_the_alarm(locks, daemon, scratch, name):
    declared, job = JOBS[name]
    heard, metrics = put(scratch / "heard"), scratch / "m.prom"
    hook = put(scratch / "hook", f"echo $REAPER_EVENT >> {heard}")
    config = config_for(locks, f"format: {declared}, expect_every: 2s, on_problem: [sh, {hook}]")
    daemon("-c", config, "--metrics-file", metrics)
    until(lambda: heard.read_text() == "job-overdue\n")
    until(lambda: f'lock="{locks}/a.lock"}} 1' in metrics.read_text())
    assert scan(locks, "-c", config)["a.lock"]["reason"] == "overdue"
    assert "should run every 2s" in reaper("explain", locks / "a.lock", "-c", config).stdout
    assert "OVERDUE" in reaper("cron", table(scratch, f"flock {locks}/a.lock true"), "-c", config).stdout
    until(lambda: run("sh", "-c", job, cwd=locks) and "resolved" in heard.read_text())
    assert record(config)["last_success"]


@pytest.mark.host
def test_a_reap_is_no_release(locks, daemon):
    config = config_for(locks, "expect_every: 1h")
    running = daemon("-c", config)
    gone(put(locks / "a.lock", dead_pid()))
    stays(lambda: not record(config)["last_success"], running.says(locks / "a.lock", "reaped owner-exited"))


def test_nor_is_a_run_that_finds_the_flock_taken(locks, daemon, spawn):
    config = config_for(locks, "format: flock, expect_every: 1h")
    holder = spawn("flock", "-F", locks / "a.lock", "sh", "-c", "echo in; exec sleep 600", ready=True)
    running = daemon("-c", config)
    assert run("flock", "-n", locks / "a.lock", "true").returncode == 1
    stays(lambda: not record(config)["last_success"], running.says_again(locks / "a.lock", "kept held"))
    holder.kill()
    until(lambda: record(config)["last_success"])


def test_a_reboot_does_not_make_it_healthy_and_without_a_daemon_it_raises_no_alarm(locks, daemon):
    config = config_for(locks, "expect_every: 1h")
    assert not is_overdue(config, 4000)
    running = daemon("-c", config)
    until(lambda: record(config))
    assert (is_overdue(config, 3000), is_overdue(config, 4000)) == (False, True)
    assert "raises no alarm" not in reaper("check", "-c", config).stdout
    running.stop()
    assert not is_overdue(config, 4000)
    assert "only a daemon sees a lock come and go" in reaper("check", "-c", config).stdout
    shutil.rmtree(locks)
    locks.mkdir()
    rebooted = [
        *later(4000)[:-1],
        f"from reaper.linux import machine as m; m.boot_id = lambda: '1' * 32; m.uptime = lambda: 9; {later(4000)[-1]}",
    ]
    running = daemon("-c", config, command=rebooted)
    until(lambda: "has not been seen to finish for 1h" in running.log())


@pytest.mark.parametrize("keys", ["", "match: [a, b],", "match: a, depth: 2,"])
def test_it_is_for_one_lock(scratch, keys):
    done = reaper("check", "-c", put(scratch / "r.yaml", f"watch: [{{path: {scratch}, {keys} expect_every: 1h}}]"))
    assert (done.returncode, "r.yaml:1: expect_every: is for one lock" in done.stderr) == (2, True)
    assert reaper("check", "-w", scratch, "--expect-every", "1h").returncode == 2
    assert reaper("check", "-w", scratch / "a.lock", "--expect-every", "1h").returncode == 0
