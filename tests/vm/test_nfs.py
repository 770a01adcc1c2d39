"""Three clients of the kernel's NFS server, on v3 and v4.2."""

import itertools
import json
import os
import signal
import sys
import time
from collections import Counter

import pytest
from support import (
    ALICE,
    REAPER,
    RELEASED_REAPER,
    ROOT,
    SINGLETON,
    as_user,
    dead_pid,
    names,
    put,
    reaper,
    run,
    stays,
    sweep,
    under,
    until,
    wait_until_older,
)
from support.processes import kill
from support.tries import refused

from vm.cluster import beating, looked_at, nfs_share

TTL = 10


def test_a_heartbeat_from_another_client_keeps_the_lock_until_it_stops(clients, share, spawn, daemon):
    job = beating(spawn, clients[0].enter, share.path / "a.lock")
    running = daemon("-w", share.path, "--ttl", TTL, "--interval", "5s", command=clients[1].reaper)
    stays(lambda: share.has("a.lock"), looked_at(running, [share], after=2 * TTL))
    job.kill()
    # Each time a busy machine stalls the guest for 2 s, the daemon rightly waits for one more TTL.
    assert share.wait_until_gone("a.lock") > TTL - 2
    until(lambda: names(share.on_server) == [".reaper.host.client2"])


def test_only_the_owners_host_judges_its_pid(clients, share, spawn, daemon):
    one, two, _ = clients
    running = daemon("-w", share.path, command=one.reaper)
    job = beating(spawn, one.enter, share.path / "a.lock")
    one.shell(f"echo {dead_pid()} > {share.path}/bare.lock; echo client3:{dead_pid()} > {share.path}/other.lock")
    kept = {"a.lock": "kept foreign-host", "bare.lock": "kept owner-unknown", "other.lock": "kept foreign-host"}
    assert sweep(share.path, command=two.reaper) == kept
    assert sweep(share.on_server) == kept
    job.kill()
    share.wait_until_gone("a.lock")  # with no ttl and no sweep, only its pidfd can do this
    assert running.stop() == 0
    assert share.has("bare.lock") and share.has("other.lock")


def test_if_alive_keep_holds_across_hosts_while_the_owners_reaper_is_up(clients, share):
    one, two, _ = clients
    flags = ["--ttl", "1ms", "--if-alive", "keep"]
    put(share.on_server / "a.lock", f"client1:{os.getpid()}")
    for client in (one, two):
        assert sweep(share.path, *flags, command=client.reaper) == {"a.lock": "kept overdue"}
    os.utime(share.on_server / ".reaper.host.client1", (time.time() - 700,) * 2)
    assert sweep(share.path, *flags, command=two.reaper) == {"a.lock": "reaped expired"}


def test_a_kernel_lock_on_another_client_is_respected(clients, share, spawn):
    takers = {"exclusive": "flock(f, LOCK_EX)", "shared": "flock(f, LOCK_SH)", "posix": "lockf(f, LOCK_EX, 1, 9)"}
    script = "from fcntl import *\n"
    for name, take in takers.items():
        put(share.on_server / f"{name}.lock", f"client2:{dead_pid()}")
        script += f"f = {name} = open('{share.path}/{name}.lock', 'r+'); {take}\n"
    holder = spawn(*clients[0].enter, sys.executable, "-c", script + "print('in', flush=True); input()", ready=True)
    # One kernel has one table of locks. A PID namespace hides the holder from it, as another machine would.
    apart = [*clients[1].enter, "unshare", "--pid", "--fork", "--mount-proc", *REAPER]
    assert sweep(share.path, "--ttl", "1ms", command=apart) == {f"{name}.lock": "kept held" for name in takers}
    holder.kill()
    holder.wait()
    unheld = {f"{name}.lock": "kept kernel-managed" for name in takers}  # as the other client's reaper recorded
    del unheld["shared.lock"]  # a reader's lock is not recorded
    until(lambda: sweep(share.path, "--ttl", "1ms", command=clients[2].reaper) == unheld)


def test_so_is_a_shared_one_on_a_file_that_the_reaper_may_not_write(clients, share, spawn):
    share.on_server.chmod(0o777)
    takers = {"flock": "flock(f, LOCK_SH)", "posix": "lockf(f, LOCK_SH, 1, 9)"}
    # NFS 4 delegates a file that is only read, and then the server never hears of a shared lock.
    modes = ["r+", "r"] if share.path.parent.name == "3" else ["r+"]
    script = "from fcntl import *\nfiles = []\n"
    expected = {"free.lock": "reaped expired"}
    for (name, take), mode in itertools.product(takers.items(), modes):
        script += f"f = open('{share.path}/{name}-{mode}.lock', '{mode}'); files.append(f); {take}\n"
        expected[f"{name}-{mode}.lock"] = "kept held"
    for name in expected:
        put(share.on_server / name, f"client1:{dead_pid()}")
    spawn(*clients[0].enter, sys.executable, "-c", script + "print('in', flush=True); input()", ready=True)
    apart = [*clients[1].enter, "unshare", "--pid", "--fork", "--mount-proc", *as_user(ALICE), *REAPER]
    assert sweep(share.path, "--ttl", "1ms", command=apart) == expected


def test_a_pause_above_the_watch_is_seen_through_the_clients_caches(clients, share):
    put(share.on_server / "in/a.lock", f"client1:{dead_pid()}")
    script = f"""
import pytest
from reaper.gate.site import Site
from support.inprocess import before, check_that_all_faults_fired, sweep_here
before(pytest.MonkeyPatch(), Site, "is_paused", lambda: open("{share.on_server}/PAUSE", "x").close())
print(sweep_here("{share.path}/in"))
check_that_all_faults_fired()"""
    done = run(
        *clients[0].enter, "env", f"PYTHONPATH=/usr/local/lib/reaper:{ROOT}/tests", "python3", "-c", script, check=True
    )
    assert done.stdout == "{'a.lock': 'kept paused'}\n"


def test_a_successor_is_seen_through_the_clients_caches(clients, share):
    put(share.on_server / "a.lock", f"client1:{dead_pid()}")
    script = f"""
import os, pytest
from reaper.gate import reading
from reaper.removal.slot import Slot
from support.inprocess import before, check_that_all_faults_fired, sweep_here
def replace():
    os.rename("{share.on_server}/a.lock", "{share.on_server}/old")
    open("{share.on_server}/a.lock", "x").write("client2:7")
before(pytest.MonkeyPatch(), reading, "is_unchanged", replace)
Slot.receive = lambda *arguments: print("moved")
print(sweep_here("{share.path}"))
check_that_all_faults_fired()"""
    done = run(
        *clients[0].enter, "env", f"PYTHONPATH=/usr/local/lib/reaper:{ROOT}/tests", "python3", "-c", script, check=True
    )
    assert done.stdout == "{'a.lock': 'kept changed'}\n"


def test_a_lock_that_is_still_open_here_blocks_no_later_reap(clients, share, spawn):
    put(share.on_server / "a.lock", "0")
    spawn(*clients[0].enter, "sh", "-c", f"exec 3<{share.path}/a.lock; echo in; sleep 600", ready=True)
    put(share.on_server / "b.lock/pid", f"client1:{dead_pid()}")
    expected = {"a.lock": "reaped expired", "b.lock": "reaped owner-exited"}
    assert sweep(share.path, "--ttl", "1ms", command=clients[0].reaper) == expected
    assert [name[:4] for name in names(share.on_server)] == [".nfs", ".rea"]


def test_three_reapers_and_crashing_jobs(clients, share, spawn, daemon, journal, scratch):
    daemons = [daemon("-w", share.path, "--ttl", "1m", "--interval", "1s", command=c.reaper) for c in clients]
    contend = [ROOT / "contender", scratch, "0.05", f"metadata:{share.path}/a.lock"]
    witness = put(scratch / "witness.log")
    jobs = [spawn(*client.enter, *contend) for client in clients * 2]
    until(lambda: witness.read_text().count("crashed") >= 60, timeout=300)
    put(scratch / "stop")
    assert [job.wait(120) for job in jobs] == [0] * len(jobs)
    share.wait_until_gone("a.lock")
    assert [each.stop() for each in daemons] == [0, 0, 0]
    events = [line.split() for line in witness.read_text().splitlines()]
    assert {event for event, *_ in events} == {"crashed"}
    reaps = {entry["REAPER_ID"]: entry["REAPER_OWNER_PID"] for entry in journal.entries("reaped")}
    assert Counter(reaps.values()) == Counter(pid for _, _, pid in events)
    assert journal.entries("put-back") == []


def test_expiring_reapers_race_for_each_lock_and_only_one_wins(clients, share, spawn, journal):
    for number in range(60):
        put(share.on_server / f"{number}.lock", "0")
    sweeps = [spawn(*client.reaper, "--once", "-q", "-w", share.path, "--ttl", "1ms") for client in clients]
    assert [each.wait(200) for each in sweeps] == [0, 0, 0]
    assert names(share.on_server) == [f".reaper.host.{client.name}" for client in clients]
    assert len({entry["REAPER_ID"] for entry in journal.entries("reaped")}) == 60


@pytest.fixture
def shares(clients):
    """Both versions at once, for tests that mostly wait."""
    return [nfs_share("3"), nfs_share("4.2")]


def watches(shares):
    return [word for share in shares for word in ("-w", share.path)]


def all_there(shares, name):
    return lambda: all(share.has(name) for share in shares)


@pytest.mark.parametrize("offset", [3600, -3600])
def test_a_wrong_client_clock_changes_no_verdict(clients, shares, spawn, offset):
    one, two = clients[0].skewed(offset), clients[1].skewed(-offset)
    assert (
        abs(int(run(*one, "python3", "-Sc", "import time; print(int(time.time()))").stdout) - time.time() - offset) < 60
    )
    for share in shares:
        beating(spawn, two, share.path / "foreign.lock")
        beating(spawn, one, share.path / "own.lock")
        put(share.on_server / "stale.lock", "pid=7\nhost=down\nttl=1ms")
        expected = {"foreign.lock": "kept foreign-host", "own.lock": "kept owner-alive", "stale.lock": "reaped expired"}
        assert sweep(share.path, "--ttl", "2m", command=one + REAPER) == expected
        assert reaper("status", "--health", "-w", share.path, "--ttl", "2m", command=one + REAPER).returncode == 0


def test_a_clock_step_of_a_day_removes_no_live_lock(clients, shares, spawn, daemon, locks):
    """The guest has one clock, so this steps the server's, the clients' and that of a local directory."""
    jobs = [beating(spawn, clients[0].enter, share.path / "a.lock") for share in shares]
    put(locks / "quiet.pid", spawn().pid)
    running = daemon(*watches(shares), "--ttl", TTL, "--interval", "1s", command=clients[1].reaper)
    for job in jobs:
        job.send_signal(signal.SIGSTOP)  # between two heartbeats
    time.clock_settime(time.CLOCK_REALTIME, time.time() + 86400)
    try:
        stays(all_there(shares, "a.lock"), looked_at(running, shares), 2)
        for job in jobs:
            job.send_signal(signal.SIGCONT)
        assert sweep(locks) == {"quiet.pid": "kept owner-alive"}
        stays(all_there(shares, "a.lock"), looked_at(running, shares, after=TTL))
    finally:
        time.clock_settime(time.CLOCK_REALTIME, time.time() - 86400)
    stays(all_there(shares, "a.lock"), looked_at(running, shares), 3)


def test_an_outage_longer_than_the_ttl_removes_no_live_lock(clients, shares, spawn, daemon, locks, journal):
    one, two, _ = clients
    for share in shares:
        beating(spawn, one.enter, share.path / "a.lock")
        put(share.on_server / "dead.lock", "0", age=-20)
    flags = [*watches(shares), "-w", locks, "--ttl", 2 * TTL]
    running = daemon(*flags, "--interval", "2s", command=two.reaper)
    # The reaper's client comes back first, which is the dangerous order.
    with one.cut_off():
        with two.cut_off():
            began = time.monotonic()
            until(lambda: running.status().count("no answer") == 2)
            lock = put(locks / "local.lock", dead_pid())
            until(lambda: not lock.exists())
            done = reaper("--once", *flags, "--timeout", "5s", command=two.reaper)
            assert (done.returncode, done.stderr.count("no answer")) == (1, 2)
            time.sleep(max(began + 2 * TTL + 5 - time.monotonic(), 0))
        until(lambda: "BLIND" not in running.status())
        stays(all_there(shares, "a.lock"), looked_at(running, shares), 3)
    for share in shares:
        share.wait_until_gone("dead.lock")
    assert all_there(shares, "a.lock")()
    assert len(journal.entries("blind")) == 4


def test_run_admits_one_job_at_a_time(clients, share, spawn, scratch):
    job = f"cd {scratch}; mkdir inside || echo double >> log; sleep 1; echo ran >> log; rmdir inside"
    command = ["run", "--lock", share.path / "a.lock", "--wait", "5m", "--", "sh", "-c", job]
    runs = [spawn(*client.reaper, *command) for client in clients * 2]
    assert [each.wait(300) for each in runs] == [0] * 6
    assert ((scratch / "log").read_text(), names(share.on_server)) == ("ran\n" * 6, [])


def test_a_client_that_is_cut_off_stops_its_job_before_another_starts(clients, share, spawn, scratch):
    one, two, _ = clients
    command = [
        "run",
        "--lock",
        share.path / "a.lock",
        "--ttl",
        "15s",
        "--wait",
        "5m",
        "--",
        "flock",
        "-n",
        scratch / "witness",
    ]
    first = spawn(*one.reaper, *command, "sh", "-c", "trap '' TERM; echo in; sleep 600", ready=True)
    second = spawn(*two.reaper, *command, "echo", "alone")
    with one.cut_off():
        assert (second.wait(120), second.stdout.read()) == (0, "alone\n")
        assert first.wait(60) == 125
    one.shell(f"ls {share.path}")


def test_a_cloned_host_name_and_rule_drift(clients, share, journal):
    one, two, three = clients
    clone = [
        *two.enter,
        "unshare",
        "--uts",
        "sh",
        "-c",
        'echo client1 > /proc/sys/kernel/hostname; exec "$@"',
        "sh",
        *REAPER,
    ]
    sweep(share.path, command=one.reaper)
    put(share.on_server / "a.lock", f"client1:{dead_pid()}")
    for command in (clone, one.reaper):
        assert sweep(share.path, command=command) == {"a.lock": "kept owner-unknown"}
    sweep(share.path, "--ttl", "1h", command=three.reaper)
    problems = " ".join(entry["MESSAGE"] for entry in journal.entries("problem"))
    assert "give each host a name of its own" in problems
    assert "client1 has other rules" in problems


CREATE = "fclose(fopen($argv[1], 'xb')); echo 'in', PHP_EOL; sleep(600);"


def test_the_creator_owns_a_lock_on_nfs(clients, share, spawn, daemon):
    one, two, _ = clients
    flags = ["--owner", "creator", "--format", "marker", "--ttl", "1h", "--if-alive", "keep"]
    daemon("-w", share.path, *flags, command=one.reaper)

    # Made on another client, then opened here by a reader and a writer that stay.
    two.shell(f"touch {share.path}/foreign.lock")
    opener = "fclose(fopen($argv[1], 'r')); fclose(fopen($argv[1], 'a')); echo 'in', PHP_EOL; sleep(600);"
    later = [spawn(*one.enter, "php", "-r", opener, share.path / "foreign.lock", ready=True)]
    spawn(*one.enter, "sh", "-c", f"touch {share.path}/helper.lock; :").wait()  # a job that finishes
    later.append(spawn(*one.enter, "php", "-r", opener, share.path / "helper.lock", ready=True))
    job = spawn(*one.enter, "php", "-r", CREATE, share.path / SINGLETON, ready=True)
    later.append(spawn(*one.enter, "php", "-r", opener, share.path / SINGLETON, ready=True))
    (record,) = until(
        lambda: [each for each in share.on_server.glob(".reaper.owner.*") if "import" in each.read_text()]
    )
    assert json.loads(record.read_text())["pid"] == job.pid
    for process in later:
        process.kill()

    # A client has a network namespace of its own, and so no process events.
    ownerless = dict.fromkeys(["foreign.lock", "helper.lock"], "kept owner-unknown")
    seen_from_two = sweep(share.path, *flags, "--ttl", "1ms", "--ownerless-ttl", "1h", command=two.reaper)
    assert seen_from_two == ownerless | {SINGLETON: "kept overdue"}
    job.kill()
    share.wait_until_gone(SINGLETON)
    until(lambda: not record.exists())
    assert share.has("foreign.lock") and share.has("helper.lock")


def release(client):
    return [*client.enter, *RELEASED_REAPER]


def test_a_job_that_left_its_group_keeps_the_lock_from_an_old_host(clients, share, spawn):
    lock, work = share.path / "a.lock", "sh -c 'echo $$; exec sleep 600'"
    command = [*clients[0].skewed(-3600), *REAPER, "run", "--lock", lock, "--ttl", TTL]
    wrapper = spawn(*command, "--", "sh", "-c", f"setsid {work}; :", ready=True)
    kill(json.loads((share.on_server / "a.lock").read_text())["pid"])
    assert wrapper.wait(60) == 137
    waiters = [
        spawn(*release(client), "run", "--lock", lock, "--wait", "5m", "--", "echo", "ran") for client in clients[1:]
    ]
    stays(lambda: all(each.poll() is None for each in waiters), refused(share.on_server, waiters=2), TTL + 5)
    kill(wrapper.said)
    assert [each.communicate(timeout=120)[0] for each in waiters] == ["ran\n"] * 2


def test_one_run_per_tick_and_an_overdue_job_whatever_the_clocks(clients, share):
    lock, record = share.path / "a.lock", share.on_server / ".reaper.job.a.lock"
    behind, ahead = clients[0].skewed(-3600) + REAPER, clients[1].skewed(3600) + REAPER

    def ran(command, *flags):
        return under(lock, *flags, "--", "echo", "ran", command=command, check=True).stdout == "ran\n"

    def health(command):
        sweep(share.path, command=command)  # its beacon tells `status` the server's time
        return reaper("status", "--health", "-w", share.path, command=command).returncode

    flags = ["--min-interval", "30m", "--expect-every", "30m"]
    assert [ran(command, *flags) for command in (behind, ahead, behind)] == [True, False, False]
    stored = record.read_text()
    assert ran(release(clients[2]))  # without the flags, a run neither reads nor writes the record
    assert sweep(share.path, command=release(clients[2])) == {}
    assert not ran(release(clients[2]), *flags)
    assert (record.read_text(), health(ahead)) == (stored, 0)
    assert ran(behind, "--min-interval", "1ms", "--expect-every", "3s")
    wait_until_older(record, 6)
    assert health(behind) == 2
