"""Locks that scripts make up, and those of containers: each goes once it is proven dead, and not before."""

import os
import re
import sys
import time

import pytest
from support import (
    BOOT_ID,
    HOST,
    dead_pid,
    gone,
    later,
    names,
    put,
    reaper,
    run,
    start_ticks,
    sweep,
    until,
    wait_until_older,
)
from support.containers import as_pid, container, end
from support.inprocess import sweep_here
from support.processes import children_of

pytestmark = pytest.mark.host
ALIVE, DEAD = "kept owner-alive", "reaped owner-exited"
LOCAL, KEEP = ["--shared", "false"], ["--ttl", "1ms", "--if-alive", "keep"]
MARKER = ["--format", "marker", "--ttl", "1h"]
KERNEL_THREAD = 2


def verdict(locks, content, *flags, name="a.lock", **options):
    put(locks / name, content)
    return sweep(locks, *flags, **options)[name.partition("/")[0]]


@pytest.mark.parametrize(
    "layout",
    [
        "{} 1798200000",
        "{}:1798200000\n",
        "{}\r\n1798200000.25\r\n",
        "{}|1798200000123",
        "1798200000 {}",
        "{}\nFri Dec 25 12:00:00 UTC 2026\n",
        "{} Fri Dec  4 08:00:00 PM CST 2026",
        "{} Fri, 25 Dec 2026 13:00:00 +0100",
        "{} Fr 25. Dez 13:00:00 CET 2026",
        "{} 2026-12-25 12:00:00",
        "{},2026-12-25T12:00:00+01:00",
        "{} 2026/12/25",
        "{}\0",
        "Fri Dec 25 12:00:00 UTC 2026\n{}\n",
        "2026-12-25 12:00:00 {}",
        "2026-12-25T12:00:00+01:00|{}",
        "pid={}\nnightly import of the shop\n",
        "Started by cron\r\nPID: {}\r\n",
        "PID {}",
        f"{{}}\n{HOST}\n88644\n",
        f"{{}}\n{HOST}\n1798200000\n",
    ],
)
def test_a_pid_with_a_time_or_a_nul(locks, layout):
    assert verdict(locks, layout.format(os.getpid())) == ALIVE
    assert verdict(locks, layout.format(dead_pid())) == DEAD


@pytest.mark.parametrize("layout", ["{} 4182", "{} web2 12:30:00", "{} started on web2 2026-12-25", "{}\0\0junk"])
def test_a_pid_with_something_else(locks, layout):
    assert verdict(locks, layout.format(dead_pid())) == "kept unrecognised"


def test_a_directory_with_a_named_pid_file(locks):
    assert verdict(locks, os.getpid(), name="a.lock/job.pid") == ALIVE
    assert (verdict(locks, dead_pid(), name="a.lock/job.pid"), names(locks)) == (DEAD, [])
    assert verdict(locks, dead_pid(), name="lock/nginx.pid") == "kept ambiguous"
    put(locks / "b.lock/one.pid", dead_pid())
    assert verdict(locks, dead_pid(), name="b.lock/two.pid") == "kept unrecognised"


@pytest.mark.parametrize(
    "content", ["Fri Dec 25 12:00:00 UTC 2026\n", "1798200000", "locked", bytes(range(128, 256)), '{"by": "cron"']
)
@pytest.mark.parametrize("name", ["a.lock", "a.lock/notes.txt"])
def test_a_declared_marker_may_hold_anything_small(locks, content, name):
    assert verdict(locks, content, name=name) == "kept unrecognised"
    assert sweep(locks, *MARKER) == {"a.lock": "kept owner-unknown"}
    assert (sweep(locks, *MARKER, command=later(3700)), names(locks)) == ({"a.lock": "reaped expired"}, [])


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.lock", "a\nlist\nof\ndependencies"),
        ("a.lock", b"\xff" * 2000),
        ("a.lock/data", "x" * 5000),
        ("a.lock/sub/note", ""),
        ("lock/another.lock", ""),
        ("a.lock/mysqld.pid", ""),
        ("a.lock/PAUSE", ""),
    ],
)
def test_but_not_data_or_other_locks(locks, name, content):
    assert verdict(locks, content, *MARKER, name=name, command=later(3700)) == "kept unrecognised"


@pytest.mark.parametrize("layout", ["pid={}", f"{HOST}:{{}}", "{} 1798200000"])
@pytest.mark.parametrize("name", ["a.lock", "a.lock/pid"])
def test_nor_does_it_hide_a_live_owner(locks, layout, name):
    if "/" in name:
        put(locks / "a.lock/notes.txt", "hello")
    assert verdict(locks, layout.format(os.getpid()), *MARKER, name=name, command=later(3700)) == "kept overdue"


def test_a_marker_from_before_this_boot(locks, monkeypatch):
    put(locks / "touched.lock")
    (locks / "made.lock").mkdir()
    assert set(sweep_here(locks, format="marker").values()) == {"kept owner-unknown"}
    monkeypatch.setattr("reaper.hosts.Sharing.before_boot", lambda *arguments: True)
    assert set(sweep_here(locks, format="marker", shared=True).values()) == {"kept owner-unknown"}
    (next(locks.glob(".reaper.host.*"))).unlink()
    assert sweep_here(locks) == {"made.lock": "reaped rebooted", "touched.lock": "kept ambiguous"}
    assert sweep_here(locks, format="marker") == {"touched.lock": "reaped rebooted"}


def test_firefoxs_link_goes_by_the_file_beside_it(locks, spawn, daemon):
    script = (
        "import fcntl; f = open('.parentlock', 'w'); fcntl.lockf(f, fcntl.LOCK_EX); print('in', flush=True); input()"
    )
    holder = spawn(sys.executable, "-c", script, cwd=locks, ready=True)
    (locks / "lock").symlink_to(f"127.0.1.1:+{dead_pid()}")
    assert sweep(locks) == {"lock": ALIVE}
    (locks / "lock").unlink()
    (locks / "lock").symlink_to(f"127.0.1.1:+{os.getpid()}")
    daemon("-w", locks)
    holder.kill()
    until(lambda: names(locks) == [".parentlock"])


def test_emacs_with_an_at_sign_in_its_users_name(locks):
    (locks / ".#a").symlink_to(f"user@corp@{HOST}.{dead_pid()}:1798200000")
    assert sweep(locks, "--match", ".#*") == {".#a": DEAD}


def test_a_lock_that_names_nobody_stays_while_its_program_or_an_orphan_runs(scratch, spawn):
    lock, declared = put(scratch / "pacman/db.lck"), ["--format", "pacman"]
    assert sweep(lock.parent) == {"db.lck": "kept ambiguous"}
    assert "`--format pacman`" in reaper("status", "--json", "-w", lock.parent).stdout
    (scratch / "pacman-static").symlink_to("/bin/sh")
    pacman = spawn(scratch / "pacman-static", "-c", "sleep 600 & echo in; read line", ready=True)
    wait_until_older(lock, 1)
    assert "(pacman-static) may have made it" in reaper("status", "--json", "-w", lock.parent, *declared).stdout
    (hook,) = children_of(pacman.pid)
    pacman.kill()
    pacman.wait()
    assert f"{hook} (sleep)" in reaper("status", "--json", "-w", lock.parent, *declared).stdout
    assert sweep(lock.parent, *declared) == {"db.lck": "kept owner-unknown"}
    lonely = [*declared, "--children", "ignore"]
    assert sweep(lock.parent, *lonely, "--shared", "true", "-n") == {"db.lck": "kept owner-unknown"}
    with lock.open("a"):
        assert sweep(lock.parent, *lonely) == {"db.lck": "kept in-use"}
    assert sweep(lock.parent, *lonely) == {"db.lck": DEAD}
    put(lock)
    assert sweep(lock.parent, *lonely, command=later(-60)) == {"db.lck": "kept owner-unknown"}


@pytest.mark.root
@pytest.mark.machine
def test_a_containers_pid_that_is_a_kernel_threads_here(locks, spawn, daemon):
    box = container(spawn, as_pid(KERNEL_THREAD, f"echo $$ > {locks}/a.pid"))
    assert sweep(locks, *KEEP) == {"a.pid": "kept overdue"}
    # Any orphan of the machine's may look like a child of so low a PID.
    daemon("-w", locks, "--children", "ignore").keeps(locks / "a.pid", "owner-unknown")
    end(box)
    gone(locks / "a.pid")


@pytest.mark.root
def test_pid_1_goes_once_no_containers_init_can_have_written_it(locks, spawn, scratch):
    box = container(spawn, f"echo $$ > {locks}/server.pid; echo $$ > {locks}/flag.lock")
    assert sweep(locks, *LOCAL) == dict.fromkeys(["flag.lock", "server.pid"], "kept owner-unknown")
    end(box)
    assert sweep(locks) == dict.fromkeys(["flag.lock", "server.pid"], "kept owner-unknown")
    assert sweep(locks, *LOCAL) == {"flag.lock": "kept ambiguous", "server.pid": DEAD}


def test_the_hosts_own_init_keeps_a_lock_that_surely_names_it(locks):
    assert verdict(locks, f"pid=1\nstart_ticks={start_ticks(1)}", *LOCAL) == ALIVE


@pytest.mark.root
def test_a_container_without_the_volume_cannot_have_written_it(locks, spawn):
    volume = locks / "volume"
    volume.mkdir()
    run("mount", "-t", "tmpfs", "tmpfs", volume, check=True)
    container(spawn, ":", before=f"umount {volume}")
    assert verdict(volume, 1, *LOCAL, name="a.pid") == DEAD
    container(spawn, ":")
    assert verdict(volume, 1, *LOCAL, name="a.pid") == "kept owner-unknown"


@pytest.mark.root
@pytest.mark.parametrize(
    ("name", "layout", "flags"),
    [
        ("3f2a1b9c0d4e", "$(hostname):$$", []),
        ("box", f"pid=$$\nhost=box\nboot_id={BOOT_ID}", []),
        ("box", "box:$$", LOCAL),
    ],
    ids=["a runtime's name", "this boot", "declared local"],
)
def test_a_lock_that_names_a_containers_host(locks, spawn, name, layout, flags):
    box = container(spawn, as_pid(dead_pid(), f'echo "{layout}" > {locks}/a.lock'), name)
    assert sweep(locks, *flags, *KEEP) == {"a.lock": "kept overdue"}
    end(box)
    assert sweep(locks, "-n", "--shared", "true")["a.lock"].startswith("kept")
    assert sweep(locks, *flags) == {"a.lock": DEAD}


def test_a_former_name_needs_the_admins_word_and_says_so(locks):
    assert verdict(locks, f"old-name:{dead_pid()}") == "kept foreign-host"
    assert "former name of this host, say `shared: false`" in reaper("status", "--json", "-w", locks).stdout
    beacon = put(locks / ".reaper.host.old-name", "{}")
    assert sweep(locks, *LOCAL) == {"a.lock": "kept foreign-host"}
    beacon.unlink()
    assert verdict(locks, f"web2.example:{dead_pid()}", *LOCAL, name="b.lock") == "kept foreign-host"
    (locks / "b.lock").unlink()
    put(locks / "a.lock", f"old-name:{dead_pid()}")
    assert sweep(locks, *LOCAL) == {"a.lock": DEAD}


def test_beacons_of_hosts_that_have_gone(locks):
    for host, days in (("gone", 30), ("has-a-lock", 30), ("down", 2)):
        put(locks / f".reaper.host.{host}", "{}", age=days * 86400)
    put(locks / "a.lock", "has-a-lock:7")

    def hosts():
        return {name.removeprefix(".reaper.host.") for name in names(locks)} - {HOST.lower(), "a.lock"}

    assert "forgot the host gone" in reaper("--once", "-w", locks).stderr
    assert hosts() == {"has-a-lock", "down"}
    (locks / "a.lock").unlink()
    os.utime(locks / ".reaper.host.down", (time.time() - 8 * 86400,) * 2)
    sweep(locks)
    assert hosts() == {"down"}  # the only sign that the directory is shared
    sweep(locks, "--shared", "true")
    assert hosts() == set()


@pytest.mark.root
@pytest.mark.parametrize("kind", ["ramfs", "overlay"])
def test_creator_says_where_it_cannot_work(locks, scratch, daemon, kind):
    layers = ",".join(f"{name}dir={put(scratch / name / 'x').parent}" for name in ("lower", "upper", "work"))
    run("mount", "-t", kind, "-o", layers if kind == "overlay" else "mode=755", kind, locks, check=True)
    said = f"learns no creators: that does not work on this {kind} file system"
    assert re.search(f"warning .*{said}", reaper("check", "-w", locks, "--owner", "creator").stdout)
    running = daemon("-w", locks, "--owner", "creator")
    until(lambda: said in running.log())
