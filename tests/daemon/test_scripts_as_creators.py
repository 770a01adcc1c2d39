"""`owner: creator` with the process events: a lock that a script's helper makes belongs to the whole job."""

import os
import pty
import signal
import sys

import pytest
from support import RELEASED_REAPER, gone, later, names, put, reaper, sweep, until, wait_until_older
from support.creators import records
from support.jobs import Job, end
from support.processes import kill, parent_of

pytestmark = [pytest.mark.root, pytest.mark.host, pytest.mark.machine]
MARKERS = ["--owner", "creator", "--format", "marker"]
WAYS = {
    "touch": "touch $L",
    "mkdir": "mkdir $L",
    "date": "date > $L",
    "date-in-bash": "bash -c 'date > $L; :'",
    "noclobber": "(set -C; : > $L)",
    "helper-script": "sh -c 'sh -c \"touch $L; :\"; :'",
    "slow-helper": "sleep 1.3 | tee $L",
    "slow-helper-script": "sh -c ': > $L; sleep 1.3'",
}


def start_all(spawn, locks, rest, ways=WAYS):
    """At once, since each must wait out its probation."""
    jobs = [Job(spawn, locks / f"{name}.lock", f"echo $$; {way}; {rest}") for name, way in ways.items()]
    for job in jobs:
        job.script, job.work = job.work, int(job.process.stdout.readline())
    until(lambda: len(records(locks)) == len(jobs))
    return jobs


def test_it_stays_while_any_of_the_job_runs_and_goes_when_that_is_killed(daemon, spawn, locks):
    running = daemon("-w", locks, *MARKERS)
    jobs = start_all(spawn, locks, "$W; rm -r $L")
    for job in jobs:
        running.keeps(job.lock, "owner-alive", 0)
        end(job.script)
    for job in jobs:
        running.keeps(job.lock, "children-running", 0)
    assert set(sweep(locks, *MARKERS).values()) == {"kept children-running"}
    end(*(job.work for job in jobs))
    until(lambda: names(locks) == [])


def test_one_that_a_finished_job_left_behind_stays_and_is_reported(daemon, spawn, locks):
    running = daemon("-w", locks, *MARKERS)
    ways = {name: way for name, way in WAYS.items() if name != "slow-helper"}  # that counts as a program's lock
    left = [job.lock for job in start_all(spawn, locks, "echo $$", ways)]
    for lock in left:
        until(lambda lock=lock: records(locks)[lock.name]["job_state"] == "finished")
        running.keeps(lock, "owner-unknown", 0)
        until(
            lambda lock=lock: any(f"{lock} " in line and "left it behind" in line for line in running.log().split("\n"))
        )
    health = reaper("status", "--health", "-w", locks, *MARKERS)
    assert (health.returncode, "stuck lock" in health.stdout) == (1, True)
    assert set(sweep(locks, *MARKERS, "--ownerless-ttl", "1ms").values()) == {"reaped expired"}


def test_a_crash_in_its_first_second(daemon, spawn, locks):
    daemon("-w", locks, *MARKERS)
    job = Job(spawn, locks / "a.lock", "touch $L; echo $$; kill -9 $$")
    gone(job.lock)


def test_a_restarted_daemon_follows_on_but_one_that_missed_the_end_keeps_the_lock(daemon, spawn, locks):
    running = daemon("-w", locks, *MARKERS, "--shared", "true")  # so that the last release finds the records
    seen, missed = (Job(spawn, locks / name, "touch $L; exec $W") for name in ("seen.lock", "missed.lock"))
    until(lambda: len(records(locks)) == 2)
    running.stop()
    end(missed.work)
    missed.process.wait()
    kept = {"seen.lock": "kept owner-alive", "missed.lock": "kept owner-unknown"}
    assert sweep(locks, *MARKERS, command=RELEASED_REAPER) == kept
    assert sweep(locks, *MARKERS, "--ownerless-ttl", "1ms", "-n")["seen.lock"] == "kept overdue"
    running = daemon("-w", locks, *MARKERS)
    wait_until_older(put(locks / "clock"), 0.2)
    end(seen.work)
    gone(seen.lock)
    running.keeps(missed.lock, "owner-unknown", 0)
    assert reaper("status", "--health", "-w", locks, *MARKERS, command=later(601)).returncode == 1


def test_a_launcher_that_stays_keeps_it_with_a_warning_unless_the_creator_did_the_work(daemon, spawn, locks):
    running, launcher = daemon("-w", locks, *MARKERS), ["sh", "-c", 'sh "$0"; exec sleep 600']
    php = """exec php -r 'touch(getenv("L")); echo getmypid(), PHP_EOL; sleep(600);'"""
    script, program = (
        Job(spawn, locks / "a.lock", "touch $L; exec $W", launcher),
        Job(spawn, locks / "b.lock", php, launcher),
    )
    until(lambda: "a.lock" in records(locks) and "pid" in records(locks).get("b.lock", ()))
    end(script.work, program.work)
    gone(program.lock)
    until(lambda: records(locks)["a.lock"]["job_state"] == "crashed")
    shown = reaper("explain", script.lock, "-w", locks, *MARKERS, command=later(601)).stdout
    assert ("which started that job" in shown, "Warning" in shown, "kill" in shown) == (True, True, False)
    running.keeps(script.lock, "owner-alive", 0)
    script.process.kill()
    gone(script.lock)


def test_a_shell_with_a_terminal_is_never_an_owner_but_its_scripts_are(daemon, spawn, locks):
    running, (terminal, shells_end) = daemon("-w", locks, *MARKERS), pty.openpty()
    take_it = "import fcntl, os, termios; fcntl.ioctl(0, termios.TIOCSCTTY); os.execvp('sh', ['sh', '-i'])"
    shell = spawn(sys.executable, "-c", take_it, stdin=shells_end, stderr=shells_end)
    typed = f"cd {locks}; touch a.lock; : > b.lock; (: > c.lock); sh -c 'touch script.lock; echo $$; exec sleep 600'\n"
    os.write(terminal, typed.encode())
    script = int(shell.stdout.readline())
    assert parent_of(script) == shell.pid
    until(lambda: list(records(locks)) == ["script.lock"])
    kill(shell.pid, signal.SIGKILL)
    kill(script)
    gone(locks / "script.lock")
    for name in ("a.lock", "b.lock", "c.lock"):
        running.keeps(locks / name, "owner-unknown", 0)
    os.close(terminal)
    os.close(shells_end)
