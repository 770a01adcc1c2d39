"""A lock that a process has open is not reaped on its PID's death."""

import errno
import fcntl
import os
import sys

import pytest
from support import ALICE, REAPER, as_user, dead_pid, gone, later, names, put, reaper, sweep, until
from support.inprocess import before, sweep_here

from reaper.gate import removing
from reaper.linux import kernel_locks, snapshots
from reaper.model import Config, Reason, Rule, Watch
from reaper.removal.slot import Slot
from reaper.sweep.walk import Access, Sweep

pytestmark = pytest.mark.host
WITHOUT_LEASES = ["setpriv", "--bounding-set=-lease", *REAPER]


def opener(spawn, lock, redirection=">>", *prefix):
    return spawn(
        *prefix, "sh", "-c", f'exec 9{redirection}"$0"; echo in; read go; exec 9<&-; read go', lock, ready=True
    )


def close(process):
    print(file=process.stdin, flush=True)


@pytest.mark.parametrize("name", ["a.lock", "a.lock/pid"])
@pytest.mark.parametrize("redirection", [">>", "<>", "<"])
def test_it_stays_until_the_file_is_closed(spawn, locks, daemon, name, redirection):
    process = opener(spawn, put(locks / name, dead_pid()), redirection)
    assert sweep(locks) == {"a.lock": "kept in-use"}
    assert f"process {process.pid} (sh) has the lock open" in reaper("status", "--json", "-w", locks).stdout
    daemon("-w", locks).keeps(locks / "a.lock", "in-use", 0.2)
    close(process)
    gone(locks / "a.lock")


@pytest.mark.root
def test_without_the_right_to_a_lease_it_looks_through_proc(spawn, locks):
    opener(spawn, put(locks / "open.lock", dead_pid(), uid=ALICE))
    put(locks / "closed.lock", dead_pid(), uid=ALICE)
    assert sweep(locks, command=WITHOUT_LEASES) == {"open.lock": "kept in-use", "closed.lock": "reaped owner-exited"}


@pytest.mark.root
def test_a_lease_also_finds_a_process_that_the_reaper_may_not_inspect(spawn, locks, installed):
    locks.chmod(0o777)
    opener(spawn, put(locks / "a.lock", dead_pid(), uid=ALICE))
    assert sweep(locks, command=as_user(ALICE) + installed) == {"a.lock": "kept in-use"}


def test_a_daemon_that_forks_and_rewrites_its_pid_file(spawn, locks, daemon):
    script = """import os, sys
file = open(sys.argv[1], "x"); print(os.getpid(), file=file, flush=True); go = os.dup(0)
if os.fork(): os._exit(0)
os.setsid(); print(os.getpid(), flush=True); os.read(go, 1)
file.seek(0); file.truncate(); print(os.getpid(), file=file); file.close(); os.read(go, 1)"""
    running = daemon("-w", locks, "--children", "ignore")  # or that could keep it, if seen before `setsid`
    forking = spawn(sys.executable, "-c", script, locks / "a.pid", ready=True)
    running.keeps(locks / "a.pid", "in-use")
    close(forking)
    until(lambda: sweep(locks) == {"a.pid": "kept owner-alive"})
    close(forking)
    gone(locks / "a.pid")


def test_a_marker_that_its_owner_holds_open_is_alive(spawn, locks):
    opener(spawn, locks / "a.lock")
    flags = ["--format", "marker", "--ttl", "1ms"]
    assert sweep(locks, *flags, "--if-alive", "keep") == {"a.lock": "kept overdue"}
    assert sweep(locks, *flags) == {"a.lock": "reaped expired"}


def test_a_reader_counts_only_for_a_while_and_a_writer_is_reported(spawn, locks):
    reader = spawn("tail", "-f", put(locks / "read.lock", f"{dead_pid()}\n"), ready=True)
    opener(spawn, put(locks / "written.lock", dead_pid()))
    assert sweep_here(locks) == {"read.lock": "kept in-use", "written.lock": "kept in-use"}
    done = reaper("--once", "-w", locks, command=later(11))
    assert "written.lock has blocked others" in done.stderr
    assert reaper("status", "--health", "-w", locks, command=later(11)).returncode == 1
    assert (os.listdir(locks), sweep_here(locks)) == (["written.lock"], {"written.lock": "kept in-use"})
    assert reader.poll() is None


def test_a_shared_flock_is_reported_and_not_remembered(spawn, locks, daemon):
    lock = put(locks / "a.lock", dead_pid())
    reader = spawn("flock", "-s", "-F", lock, "sh", "-c", "echo in; read go", ready=True)
    running = daemon("-w", locks)
    until(lambda: f"but process {reader.pid} holds a kernel lock" in running.log())
    assert reaper("status", "--health", "-w", locks).returncode == 1
    close(reader)
    until(lambda: names(locks) == [])


@pytest.mark.root
def test_nor_is_the_flock_of_a_user_who_may_only_read(spawn, locks, daemon):
    lock = put(locks / "a.lock", dead_pid())
    reader = spawn(*as_user(ALICE), "flock", "-F", lock, "sh", "-c", "echo in; read go", ready=True)
    daemon("-w", locks)
    assert sweep(locks) == {"a.lock": "kept held"}
    close(reader)
    until(lambda: names(locks) == [])


def test_nor_are_the_tests_of_two_other_reapers(locks, monkeypatch):
    """Each reading of the kernel's table meets one, and the second reaper is done before we look for its claim."""
    lock, table = put(locks / "a.lock", dead_pid()), kernel_locks.KernelLockTable
    pin = os.open(lock, snapshots.READ)

    def the_first_ends():
        fcntl.flock(pin, fcntl.LOCK_UN)
        before(monkeypatch, kernel_locks, "KernelLockTable", the_second_begins)

    def the_second_begins():
        fcntl.flock(pin, fcntl.LOCK_EX)
        before(monkeypatch, table, "find", it_reaps_and_the_next_job_crashes)

    def it_reaps_and_the_next_job_crashes():
        lock.unlink()
        put(lock, dead_pid())

    fcntl.flock(pin, fcntl.LOCK_EX)
    before(monkeypatch, table, "_opener", the_first_ends)
    with Sweep(Watch(str(locks), (Rule(),)), Config(), Access.WATCH) as thorough:
        assert [outcome.reason for batch in thorough.run() for outcome in batch] == [Reason.HELD]
    os.close(pin)
    assert sweep_here(locks) == {"a.lock": "reaped owner-exited"}


@pytest.mark.parametrize("mode", ["a", "r"])
def test_the_removal_checks_again(locks, monkeypatch, mode):
    lock, opened = put(locks / "a.lock", dead_pid()), []
    before(monkeypatch, removing, "remove", lambda: opened.append(lock.open(mode)))
    monkeypatch.delattr(Slot, "receive")
    assert sweep_here(locks) == {"a.lock": "kept in-use"}
    opened[0].close()


@pytest.mark.parametrize("mode", ["a", "r+"])
@pytest.mark.parametrize("name", ["a.lock", "a.lock/pid"])
def test_a_lock_that_is_opened_for_writing_as_it_is_moved_is_put_back(locks, monkeypatch, name, mode):
    lock, opened = put(locks / name, dead_pid()), []
    before(monkeypatch, Slot, "receive", lambda: opened.append(lock.open(mode)))
    assert sweep_here(locks) == {"a.lock": "kept changed"}
    with opened[0] as file:
        assert (names(locks), os.path.samestat(lock.stat(), os.fstat(file.fileno()))) == (["a.lock"], True)


@pytest.mark.parametrize("name", ["a.lock", "a.lock/pid"])
@pytest.mark.parametrize("error", [errno.EACCES, errno.EINVAL, errno.ENOMEM])
def test_it_is_put_back_also_where_no_lease_is_granted(locks, monkeypatch, name, error):
    lock, opened, real = put(locks / name, dead_pid()), [], fcntl.fcntl

    def without_leases(fd, command, argument):
        if command == fcntl.F_SETLEASE:
            raise OSError(error, os.strerror(error))
        return real(fd, command, argument)

    monkeypatch.setattr(fcntl, "fcntl", without_leases)
    before(monkeypatch, Slot, "receive", lambda: opened.append(lock.open("a")))
    assert sweep_here(locks) == {"a.lock": "kept changed"}
    with opened[0] as file:
        assert os.path.samestat(lock.stat(), os.fstat(file.fileno()))


def test_another_reapers_pins_cost_no_search_for_each_lock(locks, monkeypatch):
    pins = [os.open(put(locks / f"{number}.lock", dead_pid()), snapshots.READ) for number in range(20)]
    searches, listdir = [], os.listdir
    monkeypatch.setattr(os, "listdir", lambda path: searches.append(path) or listdir(path))
    assert set(sweep_here(locks).values()) == {"reaped owner-exited"}
    assert searches.count(f"/proc/{os.getpid()}/fd") == 1
    for pin in pins:
        os.close(pin)


def test_an_open_during_the_lease_neither_kills_the_reaper_nor_fails(locks, monkeypatch, spawn):
    lock, real, openers = put(locks / "a.lock", dead_pid()), fcntl.fcntl, []

    def open_before_the_release(fd, command, argument):
        if (command, argument) == (fcntl.F_SETLEASE, fcntl.F_UNLCK) and not openers:
            openers.append(spawn("sh", "-c", 'exec 9>>"$0"; echo in; read go', lock))
            until(lambda: real(fd, fcntl.F_GETLEASE) != fcntl.F_WRLCK)
            real(fd, command, argument)
            return openers[0].stdout.readline()
        return real(fd, command, argument)

    monkeypatch.setattr(fcntl, "fcntl", open_before_the_release)
    assert sweep_here(locks) == {"a.lock": "kept changed"}


def test_the_daemon_learns_of_a_flock_at_its_first_quick_recheck(spawn, locks, daemon):
    slow = "import reaper.cli, reaper.daemon.rechecks as r; r._FULL_RECHECK_AFTER = 3600; reaper.cli.main()"
    running = daemon("-w", locks, command=[sys.executable, "-c", slow])
    spawn("sh", "-c", 'exec 9>>"$0"; flock 9; echo $$ > "$0"; read go', locks / "a.lock")
    until(lambda: "it will never be reaped" in running.log())
    assert (locks / ".reaper.flock.a.lock").exists()
