"""Beacons and outages, on a local directory that is declared shared. tests/vm has the real NFS."""

import json
import os
import time

import pytest
from support import BOOT_ID, HOST, REAPER, backdate, dead_pid, later, names, put, reaper, sweep, wait_until_older
from support.inprocess import before, sweep_here

from reaper.sweep import beacon
from reaper.watches import visit

OURS = f".reaper.host.{HOST.lower()}"
OTHER_BOOT = json.dumps({"version": 1, "boot_id": "1" * 32, "rules": None, "skew": 0})


def test_another_hosts_beacon_makes_a_directory_shared(locks):
    put(locks / "a.lock", dead_pid())
    put(locks / ".reaper.host.web2", age=86400)
    assert sweep(locks) == {"a.lock": "kept owner-unknown"}
    backdate(locks / OURS, 100)
    sweep(locks)
    assert time.time() - (locks / OURS).stat().st_mtime < 50
    assert sweep(locks, "--shared", "false") == {"a.lock": "reaped owner-exited"}


@pytest.mark.root
def test_so_does_an_nfs_export(locks):
    put(locks / "a.lock", dead_pid())
    script = (
        f"mount -t tmpfs tmpfs /var/lib; mkdir /var/lib/nfs; echo '{locks.parent} *(rw)' > /var/lib/nfs/etab; \"$@\""
    )
    assert sweep(locks, command=["unshare", "-m", "sh", "-c", script, "sh", *REAPER]) == {
        "a.lock": "kept owner-unknown"
    }


def test_a_beacon_counts_for_ten_minutes(locks):
    put(locks / "a.lock", "WEB2.example:7")
    for age, expected in ((550, "kept overdue"), (650, "reaped expired")):
        put(locks / ".reaper.host.web2", age=age)
        assert sweep(locks, "--ttl", "1ms", "--if-alive", "keep") == {"a.lock": expected}


def test_a_cloned_host_name_makes_our_pids_unknown_until_its_beacon_is_old(locks):
    clone = put(locks / OURS, OTHER_BOOT)
    put(locks / "a.lock", f"{HOST}:{dead_pid()}")
    put(locks / "b.lock", f"pid={dead_pid()}\nhost={HOST}\nboot_id={BOOT_ID}")
    assert sweep(locks, "--shared", "true") == {"a.lock": "kept owner-unknown", "b.lock": "reaped owner-exited"}
    assert clone.read_text() == OTHER_BOOT
    backdate(clone, 650)
    assert sweep(locks, "--shared", "true") == {"a.lock": "reaped owner-exited"}
    assert names(locks) == [OURS]


def test_another_boot_id_needs_a_last_sign_of_life_before_this_boot(locks):
    lock = put(locks / "a.lock", f"pid=7\nhost={HOST}\nboot_id={'1' * 32}")
    assert sweep(locks, "--shared", "true") == {"a.lock": "kept owner-unknown"}
    os.utime(lock, (1e9, 1e9))
    assert sweep(locks, "--shared", "true") == {"a.lock": "reaped rebooted"}


def test_a_sweep_that_stalled_expires_nothing(locks, monkeypatch):
    put(locks / "a.lock", "0")
    wait_until_older(locks / "a.lock", 0.5)
    monkeypatch.setattr(visit, "OUTAGE", 0.1)
    before(monkeypatch, beacon, "touch", lambda: time.sleep(0.2))
    assert sweep_here(locks, ttl=0.5, shared=True) == {"a.lock": "kept settling"}


@pytest.mark.parametrize(
    ("beacon_age", "only_observes", "expected"),
    [(0, False, "kept overdue"), (400, False, "reaped expired"), (0, True, "reaped expired")],
)
def test_a_job_that_outlives_its_heartbeat_is_left_to_its_hosts_reaper(locks, beacon_age, only_observes, expected):
    """As when the wrapper and the keeper of `reaper run` are both killed."""
    lock = {"pid": 7, "host": "web2", "boot_id": "1" * 32, "ttl": 300, "if_alive": "keep"}
    put(locks / "a.lock", json.dumps(lock))
    said = json.loads(OTHER_BOOT) | {"dry_run": only_observes}
    put(locks / ".reaper.host.web2", json.dumps(said), age=beacon_age - 1000)
    assert sweep(locks, "-n", command=later(1000))["a.lock"] == expected.replace("reaped", "would-reap")
    if expected == "kept overdue":
        assert "1 long-held lock" in reaper("status", "--health", "-w", locks, command=later(1000)).stdout
        assert "has no heartbeat" in reaper("run", "--lock", locks / "a.lock", "true", command=later(1000)).stderr
