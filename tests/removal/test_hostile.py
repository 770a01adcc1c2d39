"""Root in a directory that others can write to."""

import ctypes
import errno
import os
import socket
import stat

import pytest
from support import ALICE, BOB, as_user, dead_pid, logged_reaps, names, put, reaper, run, sweep, tree
from support.inprocess import before, sweep_here

from reaper.gate import removing
from reaper.linux import snapshots
from reaper.linux.directory import Directory
from reaper.removal.slot import digest

TOKEN = "0123456789abcdefeffffffc-7-0123456789ab"


@pytest.fixture
def outside(scratch):
    """Would be reaped if it were reached. It must be neither changed nor read."""
    directory = scratch / "outside"
    for name in ("a.lock", "pid"):
        put(directory / name, dead_pid(), age=999)
    yield directory
    assert names(directory) == ["a.lock", "pid"]
    assert all(path.stat().st_atime == path.stat().st_mtime for path in directory.iterdir())


@pytest.fixture
def sticky(locks):
    locks.chmod(0o1777)
    put(locks / "victim.lock", dead_pid(), uid=ALICE)
    return locks


def bind(source, point):
    """mount(8) would look at the source first, and hang."""
    assert ctypes.CDLL(None).mount(bytes(source), bytes(point), None, 0x1000, None) == 0


def give(path, uid=BOB):
    run("chown", "-hR", f"{uid}:{uid}", path, check=True)


def test_links_lead_nowhere(locks, outside):
    (locks / "file.lock").symlink_to(outside / "a.lock")
    (locks / "dir.lock").symlink_to(outside)
    (locks / "inner.lock").mkdir()
    (locks / "inner.lock/pid").symlink_to(outside / "pid")
    os.link(outside / "a.lock", (locks / "hard.lock"))
    (locks / "inner-hard.lock").mkdir()
    os.link(outside / "pid", (locks / "inner-hard.lock/pid"))
    expected = dict.fromkeys(names(locks), "kept unrecognised")
    (locks / "sub").symlink_to(outside)
    assert sweep(locks, "--ttl", "1ms", "--depth", "3") == expected


@pytest.mark.parametrize("moment", ["child", "pin", "remove"])
def test_a_subdirectory_swapped_for_a_symlink_mid_sweep(locks, outside, monkeypatch, moment):
    put(locks / "sub/a.lock", dead_pid())

    def swap():
        (locks / "sub").rename(locks / "moved")
        (locks / "sub").symlink_to(outside)

    owner = {"child": Directory, "pin": snapshots, "remove": removing}[moment]
    before(monkeypatch, owner, moment, swap)
    assert sweep_here(locks, depth=2) == ({} if moment == "child" else {"sub/a.lock": "reaped owner-exited"})


@pytest.mark.parametrize("swap", [os.mkfifo, os.mkdir, lambda path: path.symlink_to("../outside/a.lock")])
def test_a_file_swapped_after_the_listing(locks, outside, monkeypatch, swap):
    lock = put(locks / "a.lock", dead_pid())
    before(monkeypatch, snapshots, "pin", lambda: (lock.unlink(), swap(lock)))
    assert "reaped" not in sweep_here(locks).get("a.lock", "")


@pytest.mark.parametrize("code", [errno.ENOENT, errno.ESTALE])
def test_a_lock_that_vanishes_is_skipped_quietly(locks, monkeypatch, code):
    put(locks / "a.lock", dead_pid())

    def vanish():
        raise OSError(code, os.strerror(code))

    before(monkeypatch, snapshots, "pin", vanish)
    assert sweep_here(locks) == {}
    assert sweep_here(locks) == {"a.lock": "reaped owner-exited"}


def test_odd_and_huge_entries_are_kept_and_the_sweep_goes_on(locks):
    os.mkfifo(locks / "fifo.lock")
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(locks / "socket.lock"))
    os.truncate(put(locks / "sparse.lock", dead_pid()), 2 * 2**30)
    put(locks / "nested.lock", '{"a":' * 12_000)
    put(locks / "nfs.lock/.nfs0001")
    put(locks / "nfs.lock/pid", dead_pid())
    put(locks / "tree.lock/pid/data")
    put(locks / "big.lock/cmd", "x" * 5000)
    for number in range(100):
        put(locks / f"full.lock/{number}")
    expected, untouched = dict.fromkeys(names(locks), "kept unrecognised"), tree(locks)
    put(locks / "z.lock", dead_pid())
    assert sweep(locks, "--ttl", "1ms") == expected | {"z.lock": "reaped owner-exited"}
    assert {**tree(locks), locks: None} == {**untouched, locks: None}
    said = reaper("--once", "--json", "-w", locks).stdout
    assert all(cause in said for cause in ("'.nfs0001'", "limit of 64 KiB", "limit of 4 KiB", "limit of 16 entries"))


@pytest.mark.root
def test_devices_and_mounts_are_left_alone(locks, outside, hung_mount):
    os.mknod(locks / "zero.lock", stat.S_IFCHR | 0o666, os.makedev(1, 5))
    for point, source in (("sub", outside), ("dir.lock", outside), ("hung", hung_mount), ("hung.lock", hung_mount)):
        (locks / point).mkdir()
        bind(source, locks / point)
    for point in ("file.lock", "inner.lock/pid"):
        bind(outside / "pid", put(locks / point))
    judged = sweep(locks, "--ttl", "1ms", "--depth", "3")
    assert judged == dict.fromkeys(
        ["zero.lock", "dir.lock", "hung.lock", "file.lock", "inner.lock"], "kept unrecognised"
    )


@pytest.mark.parametrize("declared", ["auto", "pid", "marker", "git", "regex:(?s)(?P<pid>[0-9]+).*"])
def test_protected_names_stay_under_any_format(locks, declared):
    protected = "postmaster.pid .s.PGSQL.5432.lock .parentlock .terraform.tfstate.lock.info agent_disabled.lock"
    for name in [*protected.split(), "lock.exclusive", "lock.roster", ".nfs0001", "Cargo.lock", "yarn.lock"]:
        put(locks / name, dead_pid())
    assert sweep(locks, "--match", "*", "--ttl", "1ms", "--format", declared) == dict.fromkeys(
        names(locks), "kept protected"
    )


@pytest.mark.root
def test_the_init_systems_records_are_protected(scratch):
    put(scratch.joinpath("/run/lock/subsys/a.lock"), dead_pid())  # the tests have a /run of their own
    (scratch / "alias").symlink_to("/run/lock")
    assert sweep(scratch / "alias", "--depth", "2") == {"subsys/a.lock": "kept protected"}


@pytest.mark.root
@pytest.mark.parametrize("plant", ["file", "symlink", "fifo", "junk", "fresh slot", "slot symlink", "forged reap"])
def test_a_planted_claim_stops_nothing_and_logs_nothing_false(sticky, outside, plant):
    claim = sticky / ".reaper.claim"
    if plant == "file":
        put(claim)
    elif plant == "symlink":
        claim.symlink_to(outside)
    elif plant == "fifo":
        os.mkfifo(claim)
    elif plant == "junk":
        put(claim / "deep/er")
    elif plant == "slot symlink":
        claim.mkdir()
        (claim / TOKEN).symlink_to(outside)
    else:
        (claim / TOKEN).mkdir(parents=True)
    if plant == "forged reap":
        fake = put(claim / TOKEN / "fake", 4242)
        judged = digest("victim.lock", snapshots.take(None, str(fake), snapshots.single_link))
        fake.rename(fake.with_name(f"expired.{judged}.victim.lock"))
    give(claim)
    done = reaper("--once", "-w", sticky, check=True, timeout=8)
    assert [(reap["LOCK"], reap["REASON"]) for reap in logged_reaps(done.stderr)] == [
        (f"{sticky}/victim.lock", "owner-exited")
    ]
    assert plant == "fresh slot" or "no trusted reaper made" in done.stderr
    assert all(name.startswith(".reaper.aside.") for name in names(sticky))


@pytest.mark.root
@pytest.mark.parametrize("name", ["PAUSE", ".reaper.host.elsewhere"])
def test_a_planted_pause_or_beacon_counts_only_for_its_owners_locks(sticky, name):
    put(sticky / name, uid=BOB)
    put(sticky / "bobs.lock", dead_pid(), uid=BOB)
    kept = "kept paused" if name == "PAUSE" else "kept owner-unknown"
    assert sweep(sticky) == {"victim.lock": "reaped owner-exited", "bobs.lock": kept}
    assert name in reaper("--once", "-w", sticky).stderr


@pytest.mark.root
@pytest.mark.parametrize("plant", [os.mkdir, os.mkfifo, lambda path: path.symlink_to("../outside/pid")])
def test_a_plant_at_our_own_beacon_is_replaced(sticky, outside, plant):
    beacon = sticky / f".reaper.host.{os.uname().nodename.lower()}"
    plant(beacon)
    give(beacon)
    assert sweep(sticky, "--shared", "true", "--ttl", "1ms") == {"victim.lock": "reaped expired"}
    assert stat.S_ISREG(beacon.lstat().st_mode)


def test_a_directory_renamed_to_look_like_litter_is_not_emptied(locks):
    data = put(locks / f".reaper.gone.{TOKEN}/data")
    assert sweep(locks) == {}
    assert data.exists()


@pytest.mark.root
def test_a_reaper_that_cannot_remove_reports_it(sticky, installed):
    assert sweep(sticky, command=as_user(BOB) + installed, status=1) == {"victim.lock": "failed error"}
    assert names(sticky) == ["victim.lock"]
