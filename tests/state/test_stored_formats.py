"""What version 1 stored must open in every later release. Add to these samples; never change one."""

import json
import os
import time

import pytest
from support import BOOT_ID, HOST, dead_pid, later, logged_reaps, names, put, reaper, start_ticks, sweep

from reaper.hosts import read_beacons
from reaper.linux.directory import Directory
from reaper.linux.snapshots import handle_of
from reaper.model import FileKind, Snapshot
from reaper.removal.slot import digest
from reaper.state.creator_records import name_beside as creator_record

OTHER_BOOT = "0123456789abcdef0123456789abcdef"
TOKEN = "0123456789abcdefeffffffc-7-0123456789ab"
# Locks as the releases wrote them. Each has this ending, and the words in capitals stand for this host's values.
LOCK_ENDING = (
    '"host": "HOST", "boot_id": "BOOT", "pid_namespace": 4026531836, "ttl": 300.0, "if_alive": "keep", '
    '"started": 1798633004.081, "token": "7ac571d719e10417"}\n'
)
HOLD = '{"version": 1, "pid": OWNER, "start_ticks": TICKS, "command": "-c", '
RUN_UP_TO_0_2_0 = (
    '{"version": 1, "pid": OWNER, "start_ticks": TICKS, "process_group": GROUP, "keeper_pid": DEAD, '
    '"keeper_start_ticks": TICKS, "command": "cat", '
)
RUN_0_2_0_IGNORING_CHILDREN = (
    '{"version": 1, "pid": OWNER, "start_ticks": TICKS, "children": "ignore", "keeper_pid": DEAD, '
    '"keeper_start_ticks": TICKS, "command": "cat", '
)
RUN_0_3_0 = (
    '{"version": 1, "pid": OWNER, "start_ticks": TICKS, "process_group": GROUP, "process_group_of": "caller", '
    '"keeper_pid": DEAD, "keeper_start_ticks": TICKS, "wrapper_pid": DEAD, "wrapper_start_ticks": TICKS, '
    '"command": "cat", '
)


def put_lock(path, sample, owner, ticks, group):
    text = sample + LOCK_ENDING
    values = {"OWNER": owner, "TICKS": ticks, "GROUP": group, "DEAD": dead_pid(), "BOOT": BOOT_ID.replace("-", "")}
    for word, value in (values | {"HOST": HOST}).items():
        text = text.replace(word, str(value))
    put(path, text)


def test_a_lock(locks):
    lock = (
        '{"version": 1, "pid": 7, "start_ticks": 9, "process_group": 7, "keeper_pid": 8, "keeper_start_ticks": 9, '
        f'"command": "true", "host": "elsewhere", "boot_id": "{OTHER_BOOT}", "pid_namespace": 4026531836, '
        '"ttl": 300.0, "if_alive": "keep", "started": 1798232293.19, "token": "5b5414d76554f92d"}\n'
    )
    put(locks / "a.lock", lock)
    assert sweep(locks, command=later(200)) == {"a.lock": "kept foreign-host"}
    assert sweep(locks, command=later(310)) == {"a.lock": "reaped expired"}


def test_a_beacon(locks):
    put(locks / ".reaper.host.web2", f'{{"version": 1, "boot_id": "{OTHER_BOOT}", "rules": "0badcafe", "skew": 1.5}}\n')
    with Directory.open(str(locks)) as directory:
        (beacon,) = read_beacons(directory, [".reaper.host.web2"])
    assert (beacon.host, beacon.boot_id, beacon.rules, beacon.skew) == ("web2", OTHER_BOOT, "0badcafe", 1.5)


def test_the_digest_in_a_slot():
    inner = Snapshot(FileKind.FILE, 1, 12, 0, 1, 2, 1798200000.25, 5, b"7\n")
    outer = Snapshot(FileKind.DIRECTORY, 1, 11, 0, 2, 4096, 1798200000.5, 5, entries=(("pid", inner),))
    assert (digest("a.lock", inner), digest("a.lock", outer)) == (
        "aca40eca5b2fba33b19cba883e30c8eb",
        "4fadb96d32f7e121fd19cb2f72dc21cd",
    )


def test_a_claim(locks):
    lock = put(locks / "a.lock", dead_pid())
    info = lock.stat()
    judged = digest(
        "a.lock", Snapshot(FileKind.FILE, 0, info.st_ino, 0, 1, info.st_size, info.st_mtime, 0, lock.read_bytes())
    )
    slot = locks / ".reaper.claim/0123456789abcdefeffffffc-7-0123456789ab"
    slot.mkdir(parents=True)
    lock.rename(slot / f"owner-exited.{judged}.a.lock")
    os.utime(slot, (1, 1))
    assert sweep(locks) == {"a.lock": "reaped owner-exited"}
    assert names(locks) == []


@pytest.mark.host
def test_a_creator_record(locks):
    assert creator_record("a.lock", "00ff") == ".reaper.owner.3000a062883745da70c913a487d5174e"
    with put(locks / "a.lock").open() as lock:
        handle, inode = handle_of(lock.fileno()), os.fstat(lock.fileno()).st_ino
    record = (
        f'{{"version": 1, "lock": "a.lock", "handle": "{handle}", "inode": {inode}, "host": "{HOST}", '
        f'"boot_id": "{OTHER_BOOT}", "pid": 4000000, "start_ticks": 9, "pid_namespace": 4026531836}}\n'
    )
    put(locks / creator_record("a.lock", handle), record)
    assert sweep(locks, "--format", "marker", "--owner", "creator") == {"a.lock": "reaped rebooted"}
    assert names(locks) == []


def test_a_flock_record(locks):
    put(locks / "a.lock", "elsewhere:7")
    put(locks / ".reaper.flock.a.lock", '{"version": 1, "lock": "a.lock", "host": "web2"}\n')
    assert sweep(locks, "--ttl", "1ms") == {"a.lock": "kept kernel-managed"}


def test_a_job_record(locks):
    put(
        locks / ".reaper.job.a.lock",
        '{"version": 1, "since": 1798200000.5, "expect_every": 600.0, "started": 1798200100.5, "exit_status": 3, '
        '"duration": 1.25, "last_success": 1798200001.5, "host": "web2", "outcome": "exited"}\n',
    )
    job = json.loads(reaper("status", "--json", "-w", locks).stdout)
    expected = {"started": 1798200100.5, "host": "web2", "exit_status": 3, "duration": 1.25, "expect_every": 600}
    assert (expected | {"last_success": 1798200001.5}).items() <= job.items()


def test_a_beacon_that_names_its_reaper(locks):
    said = f'"boot_id": "{OTHER_BOOT}", "rules": "0badcafe", "skew": 0.0, "reaper": "0.2.0", "dry_run": true'
    put(locks / ".reaper.host.web2", f'{{"version": 1, {said}}}\n')
    host = json.loads(reaper("status", "--hosts", "--json", "-w", locks).stdout)
    assert (host["host"], host["version"], host["state"]) == ("web2", "0.2.0", "observing")


def test_a_count_of_reaps(locks):
    put(locks / "a.lock", dead_pid())
    put(locks / ".reaper.reaps.a.lock", f'{{"version": 1, "times": [{time.time():.3f}], "window": 3600.0}}\n')
    assert sweep(locks, "--max-reaps", "1/1h") == {"a.lock": "kept crash-loop"}
    assert sweep(locks, "--max-reaps", "1/1h", command=later(3700)) == {"a.lock": "reaped owner-exited"}


@pytest.mark.parametrize("name", ["PAUSE", ".reaper.pause.a.lock"])
def test_a_pause_with_an_end(locks, name):
    put(locks / "a.lock", dead_pid())
    put(locks / name, '{"version": 1, "for": 7200.0, "user": "root"}\n')
    assert sweep(locks, command=later(7100)) == {"a.lock": "kept paused"}
    assert sweep(locks, command=later(7300)) == {"a.lock": "reaped owner-exited"}


def test_a_creator_record_of_a_file_that_was_kernel_locked(locks):
    with put(locks / "a.lock").open() as lock:
        handle, inode = handle_of(lock.fileno()), os.fstat(lock.fileno()).st_ino
    said = f'"handle": "{handle}", "inode": {inode}, "host": "{HOST}", "boot_id": "{OTHER_BOOT}", "kernel_locked": true'
    put(locks / creator_record("a.lock", handle), f'{{"version": 1, "lock": "a.lock", {said}}}\n')
    assert sweep(locks, "--format", "marker", "--owner", "creator", "--ttl", "1ms") == {"a.lock": "kept kernel-managed"}


def test_a_claim_with_a_long_name_and_a_companion(locks):
    lock, companion = put(locks / ("x" * 230 + ".lock"), "web2:7"), put(locks / "companion")
    info = lock.stat()
    judged = digest(lock.name, Snapshot(FileKind.FILE, 0, info.st_ino, 0, 1, info.st_size, info.st_mtime, 0, b"web2:7"))
    slot = locks / ".reaper.claim" / TOKEN
    (slot / f"expired.{judged}.").mkdir(parents=True)
    lock.rename(slot / f"expired.{judged}." / lock.name)
    companion.rename(slot / f"with.{judged}.companion")
    os.utime(slot, (1, 1))
    assert (sweep(locks), names(locks)) == ({lock.name: "reaped expired"}, [])


def test_the_file_of_a_before_reap_that_is_running(locks, spawn):
    put(locks / "a.lock", "web2:7")
    hook = spawn("flock", "-F", put(locks / ".reaper.hook.a.lock"), "sh", "-c", "echo in; read line", ready=True)
    flags = ["--ttl", "1ms", "--before-reap", "true"]
    assert sweep(locks, *flags) == {"a.lock": "kept preparing"}
    hook.communicate("\n")
    assert (sweep(locks, *flags), names(locks)) == ({"a.lock": "reaped expired"}, [])


def test_what_a_crashed_reaper_leaves_goes_and_what_it_saved_stays(locks):
    put(locks / f".reaper.new.{TOKEN}", age=60)
    put(locks / f".reaper.gone.{TOKEN}/pid", 7)
    (locks / f".reaper.{TOKEN}/{TOKEN}").mkdir(parents=True)
    os.utime(locks / f".reaper.{TOKEN}", (1, 1))
    put(locks / f".reaper.aside.{TOKEN}/junk")
    put(locks / f".reaper.lost.{TOKEN}", 7)
    assert (sweep(locks, "--match", "*"), names(locks)) == ({}, [f".reaper.aside.{TOKEN}", f".reaper.lost.{TOKEN}"])


@pytest.mark.host
@pytest.mark.parametrize(("state", "outcome"), [("crashed", "reaped owner-exited"), ("finished", "kept owner-unknown")])
def test_a_creator_record_of_a_script(locks, state, outcome):
    with put(locks / "a.lock").open() as lock:
        handle, inode, pid = handle_of(lock.fileno()), os.fstat(lock.fileno()).st_ino, dead_pid()
    ticks = start_ticks(os.getpid()) + 10
    said = (
        f'"handle": "{handle}", "inode": {inode}, "host": "{HOST}", "boot_id": "{BOOT_ID}", '
        f'"pid_namespace": 4026531836, '
        f'"job_processes": [[{pid}, {ticks}]], "job_state": "{state}", "job_pid": {pid}, "job_start_ticks": {ticks}'
    )
    put(locks / creator_record("a.lock", handle), f'{{"version": 1, "lock": "a.lock", {said}}}\n')
    assert sweep(locks, "--format", "marker", "--owner", "creator") == {"a.lock": outcome}


@pytest.mark.host
@pytest.mark.parametrize(
    "sample",
    [HOLD, RUN_UP_TO_0_2_0, RUN_0_2_0_IGNORING_CHILDREN, RUN_0_3_0],
    ids=["hold", "run up to 0.2.0", "run 0.2.0 ignoring children", "run 0.3.0"],
)
def test_a_lock_of_this_host_goes_with_its_owner(locks, spawn, sample):
    owner = spawn()
    put_lock(locks / "a.lock", sample, owner.pid, start_ticks(owner.pid), group=owner.pid)
    assert sweep(locks) == {"a.lock": "kept owner-alive"}
    owner.kill()
    owner.wait()
    assert sweep(locks) == {"a.lock": "reaped owner-exited"}


@pytest.mark.host
@pytest.mark.parametrize(
    ("sample", "outcome"),
    [(RUN_UP_TO_0_2_0, "kept owner-alive"), (RUN_0_3_0, "reaped owner-exited")],
    ids=["the job's", "the caller's"],
)
def test_a_lock_whose_group_lives_on(locks, sample, outcome):
    put_lock(locks / "a.lock", sample, dead_pid(), start_ticks(os.getpid()), group=os.getpgrp())
    assert sweep(locks) == {"a.lock": outcome}


@pytest.mark.host
@pytest.mark.parametrize("other_key", ["command", "token", "wrapper_pid"])
def test_a_group_in_a_lock_that_a_job_wrote_itself(locks, other_key):
    put(locks / "a.lock", json.dumps({"pid": dead_pid(), "process_group": os.getpgrp(), other_key: dead_pid()}))
    assert sweep(locks) == {"a.lock": "kept owner-alive"}


@pytest.mark.parametrize(
    ("ending", "version"), [("", "0.1.0"), (', "reaper": "0.2.0", "dry_run": false', "0.2.0")], ids=["0.1.0", "0.2.0"]
)
def test_a_beacon_keeps_its_hosts_locks_and_tells_its_rules(locks, ending, version):
    rule = ["--ttl", "1ms", "--if-alive", "keep"]
    beacon = f'{{"version": 1, "boot_id": "{OTHER_BOOT}", "rules": "da4969b2", "skew": -0.0{ending}}}\n'
    put(locks / ".reaper.host.web2", beacon)
    host = json.loads(reaper("status", "--hosts", "--json", "-w", locks).stdout)
    assert (host["host"], host["version"], host["state"]) == ("web2", version, "up")
    put(locks / "live.lock", "web2:7")
    put(locks / "down.lock", "web3:7")
    assert sweep(locks, *rule) == {"live.lock": "kept overdue", "down.lock": "reaped expired"}
    assert "other rules" not in reaper("--once", "-w", locks, *rule).stderr
    assert "web2 has other rules" in reaper("--once", "-w", locks).stderr


def test_a_claim_that_holds_a_directory(locks):
    pid_file = put(locks / "a.lock/pid", dead_pid())
    inner = pid_file.stat()
    outer = pid_file.parent.stat()
    entry = Snapshot(FileKind.FILE, 0, inner.st_ino, 0, 1, inner.st_size, inner.st_mtime, 0, pid_file.read_bytes())
    lock = Snapshot(FileKind.DIRECTORY, 0, outer.st_ino, 0, 2, 0, outer.st_mtime, 0, entries=(("pid", entry),))
    slot = locks / ".reaper.claim" / TOKEN
    slot.mkdir(parents=True)
    pid_file.parent.rename(slot / f"owner-exited.{digest('a.lock', lock)}.a.lock")
    os.utime(slot, (1, 1))
    (reap,) = logged_reaps(reaper("--once", "-w", locks, check=True).stderr)
    assert (reap["LOCK"], reap["RECOVERED"], names(locks)) == (f"{locks}/a.lock", "1", [])


@pytest.mark.host
def test_a_creator_record_of_this_boot(locks, spawn):
    creator = spawn()
    with put(locks / "a.lock").open() as lock:
        handle = handle_of(lock.fileno())
        inode = os.fstat(lock.fileno()).st_ino
    record = (
        f'{{"version": 1, "lock": "a.lock", "handle": "{handle}", "inode": {inode}, "host": "{HOST}", '
        f'"boot_id": "{BOOT_ID.replace("-", "")}", "pid": {creator.pid}, "start_ticks": {start_ticks(creator.pid)}, '
        '"pid_namespace": 4026531836}\n'
    )
    put(locks / creator_record("a.lock", handle), record)
    flags = ["--format", "marker", "--owner", "creator"]
    assert sweep(locks, *flags) == {"a.lock": "kept owner-alive"}
    creator.kill()
    creator.wait()
    assert (sweep(locks, *flags), names(locks)) == ({"a.lock": "reaped owner-exited"}, [])


def test_a_second_users_job_record(locks):
    locks.chmod(0o1777)
    put(locks / ".reaper.job.a.lock", '{"version": 1, "since": 1798200000.5, "started": 1798200000.5}\n')
    put(
        locks / f".reaper.job-of.{os.geteuid()}.a.lock",
        '{"version": 1, "since": 1798200000.5, "started": 1798200100.5}\n',
    )
    assert json.loads(reaper("status", "--json", "-w", locks).stdout)["started"] == 1798200100.5
