"""Who is alive, who is gone, and who we cannot know about: with real processes and namespaces."""

import errno
import os
import shlex
import signal
import sys
import time

import pytest
from support import (
    ALICE,
    BOOT_ID,
    REAPER,
    as_user,
    dead_pid,
    gone,
    is_running,
    later,
    put,
    start_ticks,
    sweep,
    until,
)
from support.inprocess import sweep_here

from reaper.linux import machine
from reaper.linux.process_table import TABLE

pytestmark = pytest.mark.host
CONTAINER = ["unshare", "--pid", "--fork", "--mount-proc", "--kill-child"]
OTHER_BOOT = "0" * 31 + "1"


def verdict(locks, content, *flags, age=0, **options):
    put(locks / "a.lock", content)
    options = {"command": later(age)} if age else options
    return sweep(locks, *flags, **options)["a.lock"]


def after(script, *namespaces):
    """The reaper, run in new namespaces after a shell script."""
    return [*namespaces, "sh", "-c", f'{script}\n"$@"', "sh", *REAPER]


def unused_pid():
    return next(pid for pid in range(30_000, 20_000, -1) if not os.path.exists(f"/proc/{pid}"))


def test_start_ticks_tell_the_owner_from_another_process_with_its_pid(locks, spawn):
    pid = spawn().pid
    ticks = start_ticks(pid)
    assert verdict(locks, f"pid={pid}\nstart_ticks={ticks}\nboot_id={BOOT_ID}") == "kept owner-alive"
    assert verdict(locks, f"pid={pid}\nstart_ticks={ticks - 1}") == "reaped pid-reused"
    assert verdict(locks, f"localhost:{pid}:{ticks / 100 - 0.9:.2f}") == "kept owner-alive"
    assert verdict(locks, f"localhost:{pid}:{ticks / 100 - 3:.2f}") == "reaped pid-reused"


def test_another_boot_id(locks):
    assert verdict(locks, f"pid={os.getpid()}\nboot_id={OTHER_BOOT}") == "reaped rebooted"


def test_a_zombie_is_gone(locks, spawn):
    zombie = spawn("true")
    until(lambda: not is_running(zombie.pid))
    assert verdict(locks, zombie.pid) == "reaped owner-exited"


def test_a_zombie_leader_with_a_live_thread_is_alive_and_so_is_the_thread(locks, spawn):
    script = """import ctypes, threading, time
thread = threading.Thread(target=time.sleep, args=(600,)); thread.start()
print(thread.native_id, flush=True); ctypes.CDLL(None).pthread_exit(0)"""
    leader = spawn(sys.executable, "-c", script, ready=True)
    until(lambda: not is_running(leader.pid))
    assert verdict(locks, leader.pid) == "kept owner-alive"
    assert verdict(locks, leader.said) == "kept owner-alive"
    assert verdict(locks, f"pid={leader.said}\nstart_ticks={start_ticks(leader.pid) - 1}") == "reaped pid-reused"


def test_a_bare_pid_1_is_unknown(locks):
    assert verdict(locks, 1) == "kept owner-unknown"


def test_an_old_mtime_proves_nothing_against_a_live_owner(locks):
    assert sweep(put(locks / "a.lock", os.getpid(), age=10 * 365 * 86400).parent) == {"a.lock": "kept owner-alive"}


def test_a_kernel_that_will_not_say_is_no_proof(locks, monkeypatch):
    put(locks / "a.lock", dead_pid())

    def refuse(pid):
        raise OSError(errno.EPERM, "refused")

    monkeypatch.setattr("reaper.compat.pidfd_open", refuse)
    monkeypatch.setattr(os, "getpgid", refuse)
    assert sweep_here(locks) == {"a.lock": "kept owner-unknown"}


def test_a_failed_search_of_the_containers_is_no_proof(locks, monkeypatch):
    put(locks / "a.lock", dead_pid())
    monkeypatch.setattr(TABLE, "nested", lambda: os.open("/", os.O_WRONLY))
    assert sweep_here(locks) == {"a.lock": "failed error"}


def test_the_newest_sign_of_life_counts(locks):
    now = time.time()
    assert verdict(locks, f"heartbeat={now - 2400:.0f}", "--ttl", "30m") == "kept owner-unknown"
    assert verdict(locks, f"heartbeat={now + 2400:.0f}", "--ttl", "30m", age=2400) == "kept owner-unknown"
    assert sweep(put(locks / "a.lock", "0", age=-86400).parent, "--ttl", "1ms") == {"a.lock": "kept owner-unknown"}
    assert verdict(locks, f"heartbeat={now - 2400:.0f}", "--ttl", "30m", age=2400) == "reaped expired"


def test_another_hosts_pid_is_never_judged(locks):
    assert verdict(locks, f"elsewhere:{dead_pid()}", "--ttl", "1m") == "kept foreign-host"
    assert verdict(locks, f"elsewhere:{dead_pid()}", "--ttl", "1m", age=61) == "reaped expired"


def test_an_empty_pid_file_needs_a_declared_format(locks):
    assert verdict(locks, "", "--ttl", "1m", age=61) == "kept ambiguous"
    assert verdict(locks, "", "--ttl", "1m", "--format", "pid", age=61) == "reaped expired"
    assert verdict(locks, "503\n7\n", "--ttl", "1m", "--format", "pid", age=61) == "kept unrecognised"


@pytest.mark.root
@pytest.mark.parametrize(
    ("ours", "named", "flags", "expected"),
    [
        ("n1.example", "N1", [], "reaped owner-exited"),
        ("n1", "n1.example.", [], "reaped owner-exited"),
        ("n1.example", "localhost", ["--format", "host-pid"], "reaped owner-exited"),
        ("n1.example", "n1.other", [], "kept foreign-host"),
        ("n1.example", "n10", [], "kept foreign-host"),
        ("n1.example", "old", ["--host-alias", "OLD"], "reaped owner-exited"),
        ("n1.example", "N1.example", ["--shared", "true"], "reaped owner-exited"),
        ("n1.example", "n1", ["--shared", "true"], "kept foreign-host"),
        ("n1.example", "n1", ["--shared", "true", "--host-alias", "n1"], "reaped owner-exited"),
        ("localhost", "localhost", ["--shared", "true", "--format", "host-pid"], "kept owner-unknown"),
    ],
)
def test_host_names(locks, ours, named, flags, expected):
    command = after(f"hostname {ours}", "unshare", "--uts")
    assert verdict(locks, f"{named}:{dead_pid()}", *flags, command=command) == expected


@pytest.mark.root
@pytest.mark.parametrize("hidepid", [0, 1, 2])
def test_an_unprivileged_reaper(locks, installed, hidepid):
    locks.chmod(0o777)
    put(locks / "live.lock", os.getpid())
    put(locks / "own.lock", dead_pid(), uid=ALICE)
    put(locks / "other.lock", dead_pid())
    script = f'mount -t proc -o hidepid={hidepid} proc /proc && exec "$@"'
    assert sweep(locks, command=["unshare", "-m", "sh", "-c", script, "sh", *as_user(ALICE), *installed]) == {
        "live.lock": "kept owner-alive",
        "own.lock": "reaped owner-exited",
        "other.lock": "kept owner-unknown" if hidepid else "reaped owner-exited",
    }


@pytest.mark.root
def test_a_reaper_in_a_container_cannot_judge_the_hosts_pids(locks):
    assert verdict(locks, os.getpid(), command=CONTAINER + REAPER) == "kept owner-unknown"
    recorded = f"pid={os.getpid()}\npid_namespace={machine.pid_namespace()}"
    assert verdict(locks, recorded, "--shared", "false", command=CONTAINER + REAPER) == "kept owner-unknown"
    assert verdict(locks, unused_pid(), "--shared", "false", command=CONTAINER + REAPER) == "reaped owner-exited"


@pytest.mark.root
def test_another_namespaces_proc_is_no_proof(locks):
    command = ["unshare", "--pid", "--fork", *REAPER]
    assert verdict(locks, unused_pid(), "--shared", "false", command=command) == "kept owner-unknown"


def contained_job(spawn, pid, script):
    setup = (
        f"echo {pid - 1} > /proc/sys/kernel/ns_last_pid; sh -c {shlex.quote(script + '; echo in; exec sleep 600')}; :"
    )
    return spawn(*CONTAINER, "sh", "-c", setup, ready=True)


@pytest.mark.root
def test_an_owner_in_a_container(locks, spawn, daemon):
    script = f"""echo $$ > {locks}/bare.lock
        printf 'pid=%s\\npid_namespace=%s' $$ $(readlink /proc/$$/ns/pid) > {locks}/full.lock
        printf 'pid=%s\\nboot_id={OTHER_BOOT}' $$ > {locks}/own-boot-id.lock"""
    container = contained_job(spawn, unused_pid(), script)
    expected = {"bare.lock": "kept owner-unknown", "full.lock": "kept owner-alive"}
    assert sweep(locks) == expected | {"own-boot-id.lock": "kept owner-unknown"}
    daemon("-w", locks)
    container.kill()
    until(lambda: not os.listdir(locks))


@pytest.mark.root
def test_the_exit_of_a_host_process_with_the_same_pid_is_not_the_owners(locks, spawn, daemon):
    other = spawn()
    contained_job(spawn, other.pid, f"echo $$ > {locks}/a.lock")
    running = daemon("-w", locks)
    running.keeps(locks / "a.lock", "owner-alive", 0)
    canary = put(locks / "b.lock", f"pid={other.pid}\npid_namespace={machine.pid_namespace()}")
    other.kill()
    until(lambda: not canary.exists())
    running.keeps(locks / "a.lock", "owner-unknown")


@pytest.mark.root
def test_an_owner_in_a_time_namespace_counts_other_ticks(locks, spawn):
    script = f"""echo "pid=$$\nstart_ticks=$(cut -d' ' -f22 /proc/$$/stat)" > {locks}/a.lock; echo in; exec sleep 600"""
    spawn("unshare", "--time", "--boottime", "1000", "--fork", "sh", "-c", script, ready=True)
    assert sweep(locks) == {"a.lock": "kept owner-alive"}


@pytest.mark.root
def test_the_daemon_knows_an_owner_it_has_seen_from_the_next_one_with_its_pid(locks, spawn):
    script = f"""sleep 600 & owner=$!; echo $owner > {locks}/a.lock
        "$@" -w {locks} --shared false --children ignore --interval 1h 2>&1 & daemon=$!
        read go; kill -STOP $daemon; kill -KILL $owner; wait $owner 2>/dev/null
        echo $((owner - 1)) > /proc/sys/kernel/ns_last_pid; sleep 600 & [ $! = $owner ] && kill -CONT $daemon; wait"""
    container = spawn(*CONTAINER, "sh", "-c", script, "sh", *REAPER, ready=True)
    for _ in range(2):  # the second goes only after the sweep that saw the owner
        gone(put(locks / "canary.lock", unused_pid()))
    print("go", file=container.stdin, flush=True)
    until(lambda: not (locks / "a.lock").exists())
    container.send_signal(signal.SIGKILL)
