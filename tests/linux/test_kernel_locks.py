import fcntl
import struct
import sys

import pytest
from support import REAPER, dead_pid, names, put, sweep
from support.inprocess import sweep_here

TAKE = {
    "flock": "fcntl.flock(f, fcntl.LOCK_EX)",
    "shared flock": "fcntl.flock(f, fcntl.LOCK_SH)",
    "POSIX": "fcntl.lockf(f, fcntl.LOCK_EX)",
    "POSIX range": "fcntl.lockf(f, fcntl.LOCK_SH, 1, 500)",
    "OFD": f"fcntl.fcntl(f, fcntl.F_OFD_SETLK, {struct.pack('hhqqi4x', fcntl.F_WRLCK, 0, 0, 0, 0)!r})",
}


def hold(spawn, path, kind):
    script = f"import fcntl, sys; f = open(sys.argv[1], 'r+'); {TAKE[kind]}; print('in', flush=True); input()"
    return spawn(sys.executable, "-c", script, path, ready=True)


@pytest.mark.parametrize("kind", TAKE)
def test_a_held_lock_stays_whatever_else_is_known(locks, spawn, kind):
    hold(spawn, put(locks / "old.lock"), kind)
    hold(spawn, put(locks / "dead.lock", dead_pid()), kind)
    hold(spawn, put(locks / "dir.lock/pid", dead_pid()), kind)
    held = dict.fromkeys(names(locks), "kept held")
    assert sweep(locks, "--ttl", "1ms", "--dry-run") == held
    # Without the kernel's table, the test before the removal must find it.
    assert sweep_here(locks, format="marker", ttl=0.001) == held
    assert sweep(locks, "--ttl", "1ms", "--format", "marker") == held


@pytest.mark.root
def test_a_holder_that_the_table_hides_from_a_container(locks, spawn):
    hold(spawn, put(locks / "a.lock", "0"), "flock")
    assert sweep(locks, "--ttl", "1ms", command=["unshare", "-pf", "--mount-proc", *REAPER]) == {"a.lock": "kept held"}


def test_a_lock_that_stays_is_never_probed(locks, monkeypatch):
    put(locks / "a.lock")
    put(locks / "b.lock", "0")
    monkeypatch.delattr(fcntl, "flock")
    assert sweep_here(locks, ttl=60) == {"a.lock": "kept ambiguous", "b.lock": "kept owner-unknown"}
