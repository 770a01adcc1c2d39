"""The pause of a directory covers all below it, however the lock is reached."""

import json

import pytest
from support import (
    ALICE,
    BOB,
    as_user,
    dead_pid,
    gone,
    later,
    put,
    reaper,
    run,
    sweep,
    under,
    until,
    wait_until_older,
)
from support.admin import scan
from support.inprocess import before, sweep_here

from reaper.linux import kernel_locks

pytestmark = pytest.mark.host
PAUSED, REAPED = {"a.lock": "kept paused"}, {"a.lock": "reaped owner-exited"}


@pytest.fixture
def lock(locks):
    return put(locks / "in/a.lock", dead_pid())


def test_every_command_heeds_it(locks, lock):
    inner = lock.parent
    reaper("pause", locks, "-w", inner, check=True)
    assert json.loads(reaper("--once", "--json", "-w", locks, "-w", inner).stdout)["reason"] == "paused"
    assert sweep(inner) == PAUSED
    assert scan(inner)["a.lock"]["reason"] == "paused"
    assert "(paused)" in reaper("explain", lock).stdout
    assert "(paused)" in under(lock, "--", "true").stderr
    assert f"{locks}/PAUSE is still there" in reaper("resume", inner).stderr
    reaper("resume", locks, check=True)
    assert sweep(inner) == REAPED


@pytest.mark.parametrize("paused", ["locks", "links"])
def test_above_the_real_path_or_the_written_one(scratch, lock, paused):
    (scratch / "links").mkdir()
    (scratch / "links/in").symlink_to(lock.parent)
    put(scratch / paused / "PAUSE")
    assert sweep(scratch / "links/in") == PAUSED


@pytest.mark.root
def test_above_the_source_of_a_bind_mount(scratch, locks, lock):
    run("mount", "--mkdir", "--bind", lock.parent, scratch / "bound", check=True)
    put(locks / "PAUSE")
    assert sweep(scratch / "bound") == PAUSED


def test_one_that_comes_between_two_reaps(locks, lock, monkeypatch):
    put(lock.with_name("b.lock"), dead_pid())
    before(monkeypatch, kernel_locks, "is_held", lambda: wait_until_older(put(locks / "PAUSE"), 0.05))
    assert sweep_here(lock.parent)["b.lock"] == "kept paused"


def test_it_is_reported_without_a_lock_and_ends_on_time(locks, lock):
    reaper("pause", locks, "--for", "2h", check=True)
    (locks / "empty").mkdir()
    health = reaper("status", "--health", "-w", locks / "empty")
    assert (health.returncode, "1 paused watch" in health.stdout) == (1, True)
    status = reaper("status", "-w", locks / "empty")
    assert f"`reaper resume {locks}`" in status.stdout + status.stderr
    assert sweep(lock.parent, command=later(7100)) == PAUSED
    assert sweep(lock.parent, command=later(7300)) == REAPED


def test_the_daemon_notices_its_end(locks, lock, daemon):
    put(locks / "PAUSE")
    running = daemon("-w", lock.parent)
    running.keeps(lock, "paused")
    until(lambda: "PAUSED" in running.status())
    reaper("resume", locks, check=True)
    gone(lock)
    until(lambda: "PAUSED" not in running.status())


@pytest.mark.root
def test_in_a_sticky_directory_it_counts_only_for_its_owners_locks(locks):
    locks.chmod(0o1777)
    put(locks / "PAUSE", uid=ALICE)
    put(locks / "in/a.lock", dead_pid(), uid=ALICE)
    put(locks / "in/b.lock", dead_pid(), uid=BOB)
    assert sweep(locks / "in") == PAUSED | {"b.lock": "reaped owner-exited"}
    assert reaper("status", "--health", "-w", locks / "in").stdout.count("paused watch") == 0


@pytest.mark.root
def test_in_a_directory_that_the_reaper_may_not_list(locks, lock, installed):
    lock.parent.chmod(0o777)
    reaper("pause", locks, check=True)
    locks.chmod(0o711)
    assert sweep(lock.parent, command=as_user(ALICE) + installed) == PAUSED


def test_a_directory_of_that_name_on_the_way_is_no_pause(locks):
    put(locks / "PAUSE/in/a.lock", dead_pid())
    assert sweep(locks / "PAUSE/in") == REAPED


@pytest.mark.root
def test_other_hosts_do_not_see_a_pause_above_their_mount(scratch, hung_mount):
    assert "other hosts do not see this pause" in reaper("pause", scratch, "-w", hung_mount, check=True).stderr
