"""Two clients of a real Samba server, with the default mount options."""

import os
import shutil
import sys
import uuid
from collections import Counter
from pathlib import Path

import pytest
from support import REAPER, ROOT, dead_pid, names, put, reaper, run, stays, sweep, under, until

from vm.cluster import Share, beating, looked_at
from vm.units import systemctl

SERVED, MOUNTED = Path("/srv/samba"), Path("/mnt/cifs")
CONFIG = Path("/etc/samba/smb.conf")
TTL = 10


@pytest.fixture(scope="module")
def two_clients(clients):
    SERVED.mkdir(exist_ok=True)
    put(CONFIG, f"[global]\nload printers = no\n[locks]\npath = {SERVED}\nread only = no\n")
    password = uuid.uuid4().hex
    run("smbpasswd", "-s", "-a", "root", input=f"{password}\n{password}\n", check=True)
    systemctl("start", "smbd")
    for client in clients[:2]:
        client.shell(f"mount --mkdir -t cifs -o user=root,pass={password} //{client.server}/locks {MOUNTED}")
    yield clients[:2]
    for client in clients[:2]:
        client.shell(f"umount --lazy {MOUNTED}")
    systemctl("stop", "smbd")
    put(CONFIG, "")
    shutil.rmtree(SERVED)  # or a later `reaper setup` would watch the locks that are left


@pytest.fixture
def share(two_clients):
    return Share(SERVED, MOUNTED)


def test_only_the_owners_host_frees_a_dead_lock(two_clients, share, spawn, daemon):
    one, two = two_clients
    job = beating(spawn, one.enter, share.path / "a.lock")
    one.shell(f"cd {share.path}; echo {dead_pid()} > bare.lock; mkdir d.lock; echo client1:{dead_pid()} > d.lock/pid")
    kept = {"a.lock": "kept foreign-host", "bare.lock": "kept owner-unknown", "d.lock": "kept foreign-host"}
    assert sweep(share.on_server) == kept
    assert sweep(share.path, command=two.reaper) == kept
    running = daemon("-w", share.path, command=one.reaper)
    share.wait_until_gone("d.lock")
    assert share.has("a.lock")
    job.kill()
    share.wait_until_gone("a.lock")
    assert running.stop() == 0
    until(lambda: [name for name in names(share.on_server) if ".host." not in name] == ["bare.lock"])


def test_a_heartbeat_from_another_client_keeps_the_lock_until_it_stops(two_clients, share, spawn, daemon):
    one, two = two_clients
    job = beating(spawn, one.enter, share.path / "a.lock")
    running = daemon("-w", share.path, "--ttl", TTL, "--interval", "2s", command=two.reaper)
    stays(lambda: share.has("a.lock"), looked_at(running, [share], after=2 * TTL))
    job.kill()
    assert share.wait_until_gone("a.lock") > TTL - 2


def test_a_kernel_lock_on_another_client_is_respected(two_clients, share, spawn, journal):
    one, two = two_clients
    takers = {"exclusive": "flock(f, LOCK_EX)", "shared": "flock(f, LOCK_SH)", "posix": "lockf(f, LOCK_EX, 1, 9)"}
    script = "from fcntl import *\n"
    for name, take in takers.items():
        put(share.on_server / f"{name}.lock", f"client2:{dead_pid()}")
        script += f"f = {name} = open('{share.path}/{name}.lock', 'r+'); {take}\n"
    spawn(*one.enter, sys.executable, "-c", script + "print('in', flush=True); input()", ready=True)
    apart = [*two.enter, "unshare", "--pid", "--fork", "--mount-proc", *REAPER]
    for command in (apart, one.reaper):
        assert sweep(share.path, "--ttl", "1ms", command=command) == {f"{name}.lock": "kept held" for name in takers}
        reaper("status", "--health", "-w", share.path, "--ttl", "1h", command=command, check=True)
    assert [entry["MESSAGE"] for entry in journal.entries("problem") if "cannot" in entry["MESSAGE"]] == []


def test_a_lock_that_its_owner_had_open_until_it_died_goes_without_an_alarm(two_clients, share, spawn, daemon, journal):
    one, _ = two_clients
    daemon("-w", share.path, command=one.reaper)
    script = f"cd {share.path}; mkdir d.lock; exec 3>a.lock 4>d.lock/pid; echo client1:$$ >&3; echo client1:$$ >&4"
    job = spawn(*one.enter, "sh", "-c", f"{script}; sleep 5; echo in; read x", ready=True)
    job.kill()
    journal.wait_for("reaped", 2)
    assert journal.entries("put-back") == []


def test_two_reapers_and_crashing_jobs(two_clients, share, spawn, daemon, journal, scratch):
    daemons = [daemon("-w", share.path, "--interval", "1s", command=client.reaper) for client in two_clients]
    contend = [ROOT / "contender", scratch, "0.05", f"metadata:{share.path}/a.lock"]
    witness = put(scratch / "witness.log")
    jobs = [spawn(*client.enter, *contend) for client in two_clients * 2]
    until(lambda: witness.read_text().count("crashed") >= 20, timeout=300)
    put(scratch / "stop")
    assert [job.wait(120) for job in jobs] == [0] * len(jobs)
    share.wait_until_gone("a.lock")
    assert [each.stop() for each in daemons] == [0, 0]
    events = [line.split() for line in witness.read_text().splitlines()]
    assert {event for event, *_ in events} == {"crashed"}
    reaps = {entry["REAPER_ID"]: entry["REAPER_OWNER_PID"] for entry in journal.entries("reaped")}
    assert Counter(reaps.values()) == Counter(pid for _, _, pid in events)
    assert journal.entries("put-back") + journal.entries("lost") == []


def test_expiring_reapers_race_for_each_lock_and_only_one_wins(two_clients, share, spawn, journal):
    for number in range(30):
        put(share.on_server / f"{number}.lock", "0", age=60)
    sweeps = [spawn(*client.reaper, "--once", "-q", "-w", share.path, "--ttl", "1ms") for client in two_clients]
    assert [each.wait(200) for each in sweeps] == [0, 0]
    until(lambda: names(share.on_server) == [f".reaper.host.{client.name}" for client in two_clients])
    assert len({entry["REAPER_ID"] for entry in journal.entries("reaped")}) == 30


def test_run_admits_one_job_at_a_time(two_clients, share, spawn, scratch):
    job = f"cd {scratch}; mkdir inside || echo double >> log; sleep 2; echo ran >> log; rmdir inside"
    command = ["run", "--lock", share.path / "a.lock", "--wait", "5m", "--", "sh", "-c", job]
    runs = [spawn(*client.reaper, *command) for client in two_clients * 2]
    assert [each.wait(300) for each in runs] == [0] * 4
    assert (scratch / "log").read_text() == "ran\n" * 4
    until(lambda: os.listdir(share.on_server) == [])


def test_run_outlasts_its_ttl_and_starts_once_for_each_tick(two_clients, share, spawn):
    one, two = two_clients
    lock = share.path / "a.lock"
    flags = ["--ttl", TTL, "--min-interval", "30m"]
    first = spawn(*one.reaper, "run", "--lock", lock, *flags, "--", "sh", "-c", "echo in; read x", ready=True)
    assert under(lock, "--wait", 2 * TTL, "--", "echo", "ran", command=two.reaper, check=True).stdout == ""
    first.communicate("\n")
    assert first.returncode == 0
    assert under(lock, *flags, "--", "echo", "ran", command=two.reaper, check=True).stdout == ""
    assert under(lock, "--", "echo", "ran", command=two.reaper, check=True).stdout == "ran\n"
