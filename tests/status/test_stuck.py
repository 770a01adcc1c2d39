"""A lock that may block a job, and that nothing will free, is never silent."""

import json
import os
import shlex
import signal
import time

import pytest
from support import ALICE, HOST, REAPER, as_user, later, put, reaper, run, sweep, until, wait_until_older
from support.boots import PAST_THE_SLACK, booted
from support.inprocess import sweep_here
from support.processes import stat_of

from reaper.linux import machine

DAY = 86400
MONTH, LONG_AGO = 30 * DAY, 3000 * DAY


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
    assert health(locks, "--warn-after", "none")[0] == health(locks, limit, "1h", age=0)[0] == 0
    assert health(locks, limit, "1h") == (1, "REAPER WARNING: 1 stuck lock")
    assert stuck_metric(locks, limit, "1h") == 1
    assert " BLOCKED " in reaper("status", "-w", locks, limit, "1h", command=later(MONTH)).stdout


@pytest.mark.parametrize(
    ("name", "content"),
    [("a.lock", "some prose"), ("a.lock", 1798200000), ("a.lock", 0), ("a.lock/data", "x"), ("a.lock", "far.example:7"),
     ("0.output.lock", "out"), ("postmaster.pid", ""), ("mysql.sock.lock", ""), (".sync_in_progress", "")],
)  # fmt: skip
def test_with_no_setting_it_is_stuck_after_a_day(locks, name, content):
    put(locks / name, str(content).replace("1798200000", str(int(time.time()))))
    assert health(locks, "--match", "*", age=DAY - 100)[0] == 0
    assert health(locks, "--match", "*", age=DAY + 100) == (1, "REAPER WARNING: 1 stuck lock")
    assert health(locks, "--match", "*", "--warn-after", "2d", age=DAY + 100)[0] == 0


@pytest.mark.host
@pytest.mark.parametrize("layout", ["old.example:{}", "{}@pod-7", "{} backup", '{{"pid": {}, "host": "pod-7"}}'])
def test_a_process_that_has_the_pid_of_another_hosts_lock_keeps_it_but_not_in_silence(locks, spawn, layout):
    namesake = spawn()
    lock = put(locks / "a.lock", layout.format(namesake.pid))

    def job(age):
        return reaper("run", "--lock", lock, "--", "echo", "ran", command=later(age), check=True)

    assert (health(locks, age=DAY - 100)[0], job(DAY - 100).stderr) == (0, "")
    assert health(locks) == (1, "REAPER WARNING: 1 long-held lock")
    assert "may only have its owner's PID" in job(MONTH).stderr
    step = json.loads(reaper("status", "--json", "-w", locks, command=later(MONTH)).stdout)["next_step"]
    check, order = step.split("`")[1:4:2]
    assert check == f"ps -f {namesake.pid}"
    reaper(*shlex.split(order)[1:], "--yes", check=True)
    assert job(0).stdout == "ran\n"


@pytest.mark.host
def test_it_is_quiet_once_the_name_is_known_as_this_hosts(locks, spawn):
    put(locks / "service.pid", f"old.example:{spawn().pid}")
    assert "add it to host_aliases" in reaper("explain", locks / "service.pid").stdout
    assert health(locks, "--host-alias", "old.example")[0] == 0


@pytest.mark.parametrize("shared", ["auto", "true"])
def test_a_lock_that_is_spared_past_its_ttl_is_reported_even_if_no_owner_is_in_sight(locks, shared):
    put(locks / "a.lock", f"{HOST}:1")
    assert health(locks, "--ttl", "1h", "--if-alive", "keep", "--shared", shared)[0] == 1


@pytest.mark.parametrize("layout", ["%s", "%a %b %d %H:%M:%S %z %Y", "%FT%T%z"])
def test_and_at_once_if_it_is_from_before_this_boot(locks, layout):
    lock = put(locks / "a.lock", time.strftime(layout, time.localtime(time.time() - LONG_AGO)), age=LONG_AGO)
    assert health(locks, age=0) == (1, "REAPER WARNING: 1 stuck lock")
    assert "3000d ago; it is from before this boot" in reaper("explain", lock).stdout
    assert health(locks, "--shared", "true", age=0)[0] == health(locks, "--warn-after", "none", age=0)[0] == 0


@pytest.mark.root
def test_so_is_one_that_holds_no_time(locks):
    wait_until_older(put(locks / "a.lock", "prose"), PAST_THE_SLACK)
    assert reaper("status", "--health", "-w", locks).returncode == 0
    assert "1 stuck lock" in reaper("status", "--health", "-w", locks, command=booted(":")).stdout


@pytest.mark.host
def test_with_no_setting_these_stay_quiet(locks, spawn):
    quiet = {"flock.lock": "", "yarn.lock": "a", "deps.lock": "a = 1\n" * 50, "service.pid": spawn().pid}
    for name, content in (quiet | {"lock/README": "a", "tool.lock": "#!/bin/sh\n"}).items():
        put(locks / name, content)
    spawn("flock", locks / "held.pid", "sh", "-c", "echo in; exec sleep 600", ready=True)
    sweep(locks)
    (locks / "flock.lock").write_text("")
    assert (health(locks)[0], stuck_metric(locks)) == (0, 0)


def test_an_empty_file_counts_once_it_has_come_and_gone(locks, daemon):
    running, lock = daemon("-w", locks), put(locks / "a.lock")
    running.keeps(lock, "ambiguous", 0.05)
    assert health(locks)[0] == 0
    lock.unlink()
    since = time.monotonic()
    put(lock)
    until(running.says(lock, "kept ambiguous", since))
    running.stop()
    assert health(locks) == (1, "REAPER WARNING: 1 stuck lock")
    assert "seen to come and go" in reaper("explain", lock).stdout


@pytest.mark.host
def test_unless_its_job_flocks_it_or_a_reboot_took_it(locks, spawn, monkeypatch):
    holder = spawn("flock", "-F", locks / "a.lock", "sh", "-c", "echo in; exec sleep 600", ready=True)
    put(locks / "b.lock")
    with monkeypatch.context() as last_boot:
        last_boot.setattr(machine, "boot_id", lambda: "1" * 32)
        sweep_here(locks, ["b.lock"])
    for name in ("b.lock", "a.lock"):
        put(locks / "new").replace(locks / name)
        sweep(locks)
    holder.kill()
    assert health(locks)[0] == 0


@pytest.mark.host
@pytest.mark.parametrize(
    "take", ["echo $$ > a.lock; exec", "exec flock a.lock", f"exec {shlex.join(REAPER)} run --lock a.lock"]
)
def test_a_holder_that_is_stopped(locks, spawn, take):
    job = spawn("sh", "-c", f"{take} sh -c 'echo $$; read x; :'", cwd=locks, ready=True)
    command = later(601)
    flags = ["-w", locks, "--if-alive", "keep"]
    os.killpg(job.pid, signal.SIGSTOP)
    until(lambda: stat_of(job.pid)[0] == stat_of(job.said)[0] == "T")
    assert health(locks, age=0)[0] == 0
    assert "1 long-held lock" in reaper("status", "--health", *flags, command=command).stdout
    assert "has blocked others for 10m" in reaper("--once", *flags, command=command).stderr
    step = json.loads(reaper("scan", "--json", locks).stdout)["next_step"]
    assert "stopped" in step
    run("sh", "-c", step.split("`")[1], check=True)
    job.communicate("\n", timeout=60)


@pytest.mark.host
def test_the_daemon_notices_that_a_holder_has_been_stopped(locks, spawn, daemon):
    job = spawn()
    running = daemon("-w", put(locks / "a.lock", job.pid).parent, "--interval", "50ms", command=later(601))
    job.send_signal(signal.SIGSTOP)
    until(lambda: "kill -CONT" in running.log())
    job.send_signal(signal.SIGCONT)
    until(lambda: "in order again" in running.log())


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
    assert float(reaper("status", locks).stdout.splitlines()[1].split()[2].removesuffix("s")) >= 2.5


@pytest.mark.parametrize("owner", ["alive", "on another host"])
@pytest.mark.parametrize("unset", ["0001-01-01T00:00:00Z", "1970-01-01T00:00:00Z", "1601-01-01T00:00:00Z", "000000000"])
def test_a_start_that_was_never_set_raises_no_alarm(locks, spawn, owner, unset):
    host = {"host": "elsewhere"} if owner == "on another host" else {}
    put(locks / "a.lock", json.dumps({"pid": spawn().pid, "started": unset} | host))
    assert health(locks, "--warn-after", "1h", age=0)[0] == 0


def test_nor_does_one_from_before_its_owner_began(locks, spawn):
    """As a time in UTC is, if it names no zone and is read east of Greenwich."""
    put(locks / "a.lock", json.dumps({"pid": spawn().pid, "started": time.time() - 7200}))
    assert health(locks, "--warn-after", "1h", age=0)[0] == 0
    assert health(locks, "--warn-after", "1h", age=3601)[0] == 1
