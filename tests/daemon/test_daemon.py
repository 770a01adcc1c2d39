import contextlib
import os
import shutil
import signal
import sys
import time

import pytest
from support import (
    HAS_PIDFD,
    REAPER,
    claim_of_a_crashed_reaper,
    dead_pid,
    gone,
    logged_reaps,
    names,
    put,
    run,
    stays,
    until,
    wait_until_older,
)


@pytest.mark.host
def test_an_exit_is_enough_and_nothing_is_left_open(daemon, spawn, locks):
    running = daemon("-w", locks)
    idle = running.descriptors()
    job = spawn()
    for name in ("a.lock", "b.lock"):
        put(locks / name, job.pid)
    for name in ("a.lock", "b.lock"):
        running.keeps(locks / name, "owner-alive")
    job.kill()
    until(lambda: names(locks) == [] and running.descriptors() <= idle)
    until(lambda: running.status() == "STATUS=Watching 1 directory: 0 locks, 2 reaped")
    assert running.stop() == 0
    assert "STOPPING=1" in running.heard()


@pytest.mark.host
def test_in_a_burst_of_crashes_each_reap_counts_once_and_a_successor_is_followed(daemon, spawn, locks):
    jobs = {locks / f"{number}.lock": spawn() for number in range(200)}  # more than one batch
    for lock, job in jobs.items():
        put(lock, job.pid)
    running, successor = daemon("-w", locks), spawn()
    until(lambda: "200 locks" in running.status())
    for number, job in enumerate(jobs.values()):
        job.kill()
        if number == 150:
            gone(locks / "0.lock")
            put(locks / "0.lock", successor.pid)
    until(lambda: names(locks) == ["0.lock"])
    running.keeps(locks / "0.lock", "owner-alive", 0)
    successor.kill()
    until(lambda: running.status() == "STATUS=Watching 1 directory: 0 locks, 201 reaped")
    assert names(locks) == []


@pytest.mark.host
def test_an_exit_does_not_wait_for_the_table_of_kernel_locks(daemon, spawn, locks):
    script = f"""import os, time, reaper.cli, reaper.linux.kernel_locks as kernel_locks
def slow(real=kernel_locks.KernelLockTable):
    if os.path.exists("{locks}/a.lock"):
        print("reading", flush=True)
        time.sleep(600)
    return real()
kernel_locks.KernelLockTable = slow
reaper.cli.main()"""
    running, job = daemon("-w", locks, command=[sys.executable, "-c", script]), spawn()
    put(locks.with_name("a.lock"), job.pid).rename(locks / "a.lock")
    assert running.process.stdout.readline() == "reading\n"
    job.kill()
    gone(locks / "a.lock")


def test_a_released_lock_frees_its_pidfd(daemon, spawn, locks):
    running, owner = daemon("-w", locks), spawn().pid

    def has_the_pidfd():
        return run("grep", "-rsx", f"Pid:\t{owner}", f"/proc/{running.process.pid}/fdinfo").stdout

    idle = running.descriptors()  # at the most, since it may be reading a file
    lock = put(locks / "a.lock", owner)
    running.reload()  # the status counts a new lock only after a sweep
    until(lambda: "1 lock," in running.status())
    until(lambda: has_the_pidfd() or not HAS_PIDFD)
    lock.unlink()
    until(lambda: not has_the_pidfd() and running.descriptors() <= idle)


def test_a_heartbeat_moves_the_deadline(daemon, locks):
    running = daemon("-w", locks, "--ttl", "2s")
    lock = put(locks / "a.lock", "0")
    beating = time.monotonic() + 3
    with contextlib.suppress(FileNotFoundError):  # if this test stalls for a whole TTL, the reap is right too
        while time.monotonic() < beating:
            began = time.monotonic()
            os.utime(lock)
            last_beat = began
            time.sleep(0.02)
    gone(lock)
    assert time.monotonic() - last_beat > 1.9
    until(lambda: len(logged_reaps(running.log())) == 1)


def test_a_time_in_the_future_expires_after_a_ttl_of_watching(daemon, locks):
    lock, began = put(locks / "a.lock", "0", age=-86400), time.monotonic()
    daemon("-w", locks, "--ttl", "1s")
    gone(lock)
    assert time.monotonic() - began > 1


def test_owners_get_time_to_catch_up_after_a_suspend(daemon, locks):
    running = daemon("-w", locks, "--ttl", "2s", "--interval", "500ms")
    running.process.send_signal(signal.SIGSTOP)
    lock = put(locks / "a.lock", "0")
    wait_until_older(lock, 3)
    thawed = time.monotonic()
    running.process.send_signal(signal.SIGCONT)
    gone(lock)
    assert time.monotonic() - thawed > 1.9


@pytest.mark.host
def test_life_after_the_owners_exit_keeps_the_lock(daemon, spawn, locks):
    job = spawn()
    lock, pause = put(locks / "a.lock", job.pid, age=5), put(locks / "PAUSE")
    running = daemon("-w", locks)
    running.keeps(lock, "owner-alive", 0)
    job.kill()
    running.keeps(lock, "paused")
    os.utime(lock)  # as a surviving child would
    other = put(locks / "b.lock", dead_pid())
    pause.unlink()
    gone(other)
    running.keeps(lock, "too-young")


def test_new_subdirectories_are_followed(daemon, spawn, locks):
    running = daemon("-w", locks, "--depth", "3")
    gone(put(locks / "a/b/first.lock", dead_pid()))
    gone(put(locks / "a/b/second.lock", dead_pid()))
    job = spawn()
    running.keeps(put(locks / "a/live.lock", job.pid), "owner-alive")
    job.kill()
    gone(locks / "a/live.lock")


@pytest.mark.parametrize("change", ["absent", "deleted", "renamed", "symlink"])
def test_it_copes_with_a_watch_that_is(change, daemon, scratch, locks):
    watch = scratch / "watch"
    if change == "symlink":
        watch.symlink_to(locks)
    elif change != "absent":
        watch.mkdir()
    daemon("-w", watch)
    if change == "deleted":
        shutil.rmtree(watch)
    elif change == "renamed":
        watch.rename(scratch / "old")
    watch.mkdir(exist_ok=True)
    for name in ("first.lock", "second.lock"):
        gone(put(watch / name, dead_pid()))
    if change == "renamed":
        left = put(scratch / "old/a.lock", dead_pid())
        later = put(watch / "later.lock", dead_pid())
        stays(left.exists, lambda: not later.exists())


def test_a_lock_that_comes_between_the_listing_and_the_first_event_is_found(daemon, locks):
    script = f"""import reaper.cli
from reaper.daemon.inotify import INOTIFY
def late(*arguments):
    del INOTIFY.subscribe
    with open("{locks}/a.lock", "w") as lock: lock.write("{dead_pid()}")
    return INOTIFY.subscribe(*arguments)
INOTIFY.subscribe = late
reaper.cli.main()"""
    running = daemon("-w", locks, command=[sys.executable, "-c", script])
    until(lambda: len(logged_reaps(running.log())) == 1)


def test_a_symlink_that_is_pointed_elsewhere_is_followed_at_the_sweep(daemon, scratch, locks):
    (scratch / "watch").symlink_to(locks)
    daemon("-w", scratch / "watch", "--interval", "200ms")
    lock = put(scratch / "new/a.lock", dead_pid())
    (scratch / "watch").unlink()
    (scratch / "watch").symlink_to(lock.parent)
    gone(lock)


@pytest.mark.parametrize("suffix", ["lock", "txt"])
def test_lost_events_lead_to_a_sweep(daemon, locks, suffix):
    running = daemon("-w", locks)
    running.process.send_signal(signal.SIGSTOP)
    with open("/proc/sys/fs/inotify/max_queued_events") as limit:
        for number in range(min(int(limit.read()), 100_000) // 2 + 1):
            put(locks / f"{number}.{suffix}").unlink()
    lock = put(locks / "last.lock", dead_pid())
    running.process.send_signal(signal.SIGCONT)
    gone(lock)


@pytest.mark.host
def test_past_the_limit_of_pidfds_polling_takes_over(daemon, spawn, locks):
    jobs = [spawn() for _ in range(170)]
    for job in jobs:
        put(locks / f"{job.pid}.lock", job.pid)
    running = daemon("-w", locks, command=["prlimit", "--nofile=300", *REAPER])
    until(lambda: "some exits are noticed later" in running.log() or not HAS_PIDFD)
    for job in jobs:
        job.kill()
    until(lambda: names(locks) == [])


def test_it_runs_with_a_thousand_inherited_descriptors(daemon, locks):
    hoard = 'ulimit -n 4096; for fd in {3..1100}; do eval "exec $fd</dev/null"; done; exec "$@"'
    running = daemon("-w", locks, command=["bash", "-c", hoard, "bash", *REAPER])
    gone(put(locks / "a.lock", dead_pid()))
    assert running.stop() == 0


def test_a_reload_applies_a_good_config_and_survives_a_bad_one(daemon, scratch, locks):
    other = put(scratch / "other/a.lock", dead_pid()).parent
    config = put(scratch / "r.yaml", f"watch: [{locks}]")
    running = daemon("-c", config)
    config.write_text(f"watch: [{{path: {other}, tll: 1}}]")
    running.reload()
    assert "the old config stays in force" in running.log()
    assert "did you mean ttl?" in running.log()
    gone(put(locks / "a.lock", dead_pid()))
    config.write_text(f"watch: [{other}]")
    running.reload()
    gone(other / "a.lock")
    dropped = put(locks / "b.lock", dead_pid())
    later = put(other / "b.lock", dead_pid())
    stays(dropped.exists, lambda: not later.exists())


def test_a_dry_rule_and_a_long_held_lock_are_each_logged_once(daemon, spawn, locks):
    put(locks / "dead.lock", dead_pid())
    holder = spawn("flock", locks / "held.lock", "sh", "-c", "echo in; sleep 600", ready=True)
    running = daemon("-w", locks, "-n", "--warn-after", "1s", "--interval", "50ms")
    until(lambda: "held.lock has blocked others" in running.log() and "would reap" in running.log())
    now = time.monotonic()
    stays(
        lambda: running.log().count("held.lock") == running.log().count("would reap") == 1,
        lambda: all(len(running.outcomes(lock, since=now)) > 3 for lock in locks.iterdir()),
    )
    assert f"process {holder.pid} holds" in running.log()
    assert logged_reaps(running.log()) == []


@pytest.mark.root
def test_a_hung_mount_stalls_only_its_watch(daemon, locks, hung_mount):
    running = daemon("-w", hung_mount, "-w", locks, env={"WATCHDOG_USEC": "3000000"})
    gone(put(locks / "a.lock", dead_pid()))
    until(lambda: f"BLIND: {hung_mount}" in running.status())
    assert f"{hung_mount}: no answer" in running.log()
    fed = running.heard().count("WATCHDOG=1")
    until(lambda: running.heard().count("WATCHDOG=1") > fed)
    assert running.stop() == 0


def with_fault(body):
    """A daemon that does this before its first removal."""
    script = f"""import time, reaper.cli, reaper.gate.removing as removing
def faulty(*arguments, real=removing.remove):
    removing.remove = real
    {body}
    return real(*arguments)
removing.remove = faulty
reaper.cli.main()"""
    return [sys.executable, "-c", script]


def test_the_watchdog_starves_when_a_worker_is_stuck(daemon, locks):
    running = daemon("-w", locks, command=with_fault("time.sleep(600)"), env={"WATCHDOG_USEC": "600000"})
    until(lambda: running.heard().count("WATCHDOG=1") > 2)
    put(locks / "a.lock", dead_pid())

    def is_starved_for_a_second():
        fed = running.heard().count("WATCHDOG=1")
        time.sleep(1)
        return running.heard().count("WATCHDOG=1") == fed

    until(is_starved_for_a_second)


@pytest.mark.long
def test_a_local_watch_that_is_only_slow_is_not_called_hung(daemon, locks):
    running = daemon("-w", locks, "--interval", "1s", command=with_fault("time.sleep(13)"))
    gone(put(locks / "a.lock", dead_pid()))
    assert "no answer" not in running.log()


def test_a_stall_in_the_middle_of_a_visit_is_an_outage_too(daemon, locks):
    lock = locks / "a.lock"
    stall = f"open('{lock}', 'w').write('0'); time.sleep(3); print(time.monotonic(), flush=True)"
    running = daemon("-w", locks, "--ttl", "2s", command=with_fault(stall))
    put(locks / "b.lock", dead_pid())
    back = float(running.process.stdout.readline())
    gone(lock)
    assert time.monotonic() - back > 1.9


def test_it_exits_when_a_worker_dies(daemon, locks):
    running = daemon("-w", locks, command=with_fault("exit()"))
    put(locks / "a.lock", dead_pid())
    assert running.process.wait(20) == 1


def test_a_reload_cannot_change_what_the_metrics_writer_is_writing(daemon, scratch):
    """The writer is held up while a reload replaces every watch."""
    metrics, first, second = scratch / "m.prom", put(scratch / "a/x").parent, put(scratch / "b/x").parent
    config = put(scratch / "r.yaml", f"metrics_file: {metrics}\nwatch: [{first}]")
    script = f"""import os, time, reaper.cli
from reaper.daemon.reporter import Reporter
real, held = Reporter._write_metrics, []
def write(*arguments):
    if not held:
        held.append(print("held", flush=True))
        while not os.path.exists("{scratch}/go"): time.sleep(0.01)
        real(*arguments)
        os.link("{metrics}", "{scratch}/first.prom")
    else:
        real(*arguments)
Reporter._write_metrics = write
reaper.cli.main()"""
    running = daemon("-c", config, command=[sys.executable, "-c", script])
    assert running.process.stdout.readline() == "held\n"
    config.write_text(f"metrics_file: {metrics}\nwatch: [{second}]")
    running.reload()
    put(scratch / "go")
    until((scratch / "first.prom").exists)
    assert [f'"{path}"' in (scratch / "first.prom").read_text() for path in (first, second)] == [True, False]


@pytest.mark.host
def test_a_lock_that_was_only_remembered_is_opened_again_before_it_expires(daemon, spawn, locks):
    lock = put(locks / "a.lock", spawn().pid)
    rewrite = f"open('{lock}', 'w').write('elsewhere:7'); print('nominated', flush=True)"
    running = daemon("-w", locks, "--ttl", "2s", "--interval", "200ms", command=with_fault(rewrite))
    assert running.process.stdout.readline() == "nominated\n"
    gone(lock)
    assert [reap["OWNER_PID"] for reap in until(lambda: logged_reaps(running.log()))] == ["7"]


@pytest.mark.host
def test_a_reap_is_counted_before_its_name_is_read_again(daemon, spawn, locks):
    """A file event brings the lock up, its owner exits just then, and the daemon hears of that after the reap."""
    owner = spawn()
    script = f"""import os, time, reaper.cli
from reaper.daemon.creators import Creators
from reaper.daemon.worker import Worker
def read(*arguments, real=Creators.read_and_record):
    if os.path.exists("{locks}/go"):
        print("read", flush=True)
        os.kill({owner.pid}, 9)
        time.sleep(0.2)
    return real(*arguments)
def forget(*arguments, real=Worker._forget, **options):
    print("forget", flush=True)
    real(*arguments, **options)
Creators.read_and_record, Worker._forget = read, forget
reaper.cli.main()"""
    lock = put(locks / "a.lock", owner.pid)
    running = daemon("-w", locks, command=[sys.executable, "-c", script])
    until(lambda: "1 lock," in running.status())
    put(locks / "go")
    lock.chmod(0o600)
    assert [running.process.stdout.readline() for _ in range(2)] == ["read\n", "forget\n"]
    assert not lock.exists()


def test_finishing_a_crashed_reap_of_the_same_name_does_not_upset_it(daemon, locks, scratch):
    claim = claim_of_a_crashed_reaper(scratch / "other/a.lock")
    # It meets that claim in the middle of a removal, which then finds its own lock changed.
    meddle = f"import os; os.rename('{claim}', '{locks}/.reaper.claim'); os.utime('{locks}/a.lock')"
    running = daemon("-w", locks, command=with_fault(meddle))
    put(scratch / "a.lock", dead_pid()).rename(locks / "a.lock")
    until(lambda: len(logged_reaps(running.log())) == 2 or running.process.poll())
    assert running.stop() == 0
