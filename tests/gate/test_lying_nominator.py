"""A nominator that proposes every lock, on every ground but an administrator's order, gets nothing past the gate."""

import json
import os
import time
from types import SimpleNamespace

import pytest
from support import BOOT_ID, HOST, dead_pid, names, put, run, start_ticks, tree
from support.inprocess import before

from reaper.gate import reading, removing, verdict
from reaper.gate.nomination import JobIsDead, Nomination, PredatesBoot, Released, TtlIsOver
from reaper.gate.site import Site
from reaper.hosts import Hosts, Sharing
from reaper.linux import kernel_locks, machine, snapshots
from reaper.linux.directory import Directory
from reaper.model import Contents, JobState, Rule
from reaper.sweep.reap_log import ReapLog

pytestmark = pytest.mark.host
EAGER = Rule(match=("*",), ttl=0.001, if_alive="keep")
MARKER = EAGER._replace(format="marker")


def through_the_gate(locks, nominations):
    """As a day from now, and as if every lock were from before the boot."""
    with Directory.open(str(locks)) as directory, pytest.MonkeyPatch.context() as patch:
        patch.setattr(Sharing, "before_boot", lambda *arguments: True)
        site = Site(Hosts(directory, [EAGER], (), []), time.time() + 86400)
        return removing.remove(site, ReapLog(directory, (), time.time), nominations, wait=0)


def every_ground(lock):
    content = lock.read_bytes() if lock.is_file() else b""
    singly = [(JobIsDead(),), (PredatesBoot(),), (TtlIsOver(),), (Released(content),)]
    return [*singly, tuple(each for (each,) in singly), tuple(each for (each,) in reversed(singly))]


def lie_about(lock, rule=EAGER, **fields):
    """Returns whether it is still there."""
    for grounds in every_ground(lock):
        through_the_gate(lock.parent, [Nomination(lock.name, rule, grounds, **fields)])
    return os.path.lexists(lock)


def holding(spawn, lock, script):
    return spawn("sh", "-c", f"{script}; echo in; exec sleep 600", lock, ready=True)


def test_it_does_remove_a_dead_lock(locks):
    assert (lie_about(put(locks / "a.lock", dead_pid())), names(locks)) == (False, [])


@pytest.mark.parametrize("rule", [EAGER, MARKER, Rule(match=("*",))], ids=["ttl", "marker", "no ttl"])
def test_no_live_held_paused_or_protected_lock_goes(locks, spawn, rule):
    owner = spawn().pid
    here = {"host": HOST, "boot_id": BOOT_ID.replace("-", ""), "pid_namespace": machine.pid_namespace()}
    put(locks / "pid.lock", owner)
    put(locks / "host.lock", f"{HOST}:{owner}")
    put(locks / "directory.lock/pid", owner)
    put(locks / "another's lease.lock", json.dumps({"pid": owner, "start_ticks": start_ticks(owner), **here}))
    (locks / "link.lock").symlink_to(f"{HOST}:{owner}")
    holding(spawn, locks / "open.lock", 'exec 9>>"$0"')
    holding(spawn, put(locks / "flocked.lock", dead_pid()), 'exec 9<"$0"; flock 9')
    put(locks / "paused.lock", dead_pid())
    put(locks / ".reaper.pause.paused.lock")
    put(locks / "postmaster.pid", dead_pid())
    put(locks / "Cargo.lock")
    expected = {path: state for path, state in tree(locks).items() if path != locks}
    for lock in locks.iterdir():
        assert lie_about(lock, rule), lock.name
    assert {path: state for path, state in tree(locks).items() if path != locks} == expected


def test_nor_does_that_of_a_dead_owner_whose_child_works_on(locks, spawn):
    job = spawn("sh", "-c", f"echo $$ > {locks}/a.lock; sleep 600 & echo in", ready=True)
    job.wait()
    nominations = [Nomination("a.lock", Rule(), every_ground(locks / "a.lock")[-1])]
    with Directory.open(str(locks)) as directory:
        site = Site(Hosts(directory, [Rule()], (), []), time.time())
        (result,) = removing.remove(site, ReapLog(directory, (), time.time), nominations, wait=0)
    assert (result.verdict.reason, names(locks)) == ("children-running", ["a.lock"])


# For each veto, a stale lock that nothing else keeps. Each returns the fields of its nomination.


def replaced(at):
    shown = snapshots.take(None, str(put(at.lock, dead_pid())), snapshots.single_link)
    put(at.lock, dead_pid())
    return {"lock": shown}


def protected(at):
    put(at.lock, "1\nfilelock-strict-v1\nthe sentinel\n")
    at.without(verdict.unrecognised)  # as --force does
    return {}


def held(at):
    """The holder lets go between the kernel's table and our own test."""
    holder = at.spawn("flock", "-F", put(at.lock, dead_pid()), "sh", "-c", "echo in; read line", ready=True)
    table = kernel_locks.KernelLockTable()
    holder.communicate("\n")
    return {"find_kernel_lock": table.find}


def excluded(at):
    put(at.lock, dead_pid())
    return {"rule": EAGER._replace(exclude=("a.*",))}


def flock_file(at):
    put(at.lock, dead_pid())
    put(at.lock.with_name(".reaper.flock.a.lock"))
    return {}


def unrecognised(at):
    put(at.lock, "some prose")
    return {}


def unread(at):
    put(at.lock, "x" * 100_000)
    at.without(verdict.unrecognised)  # as --force does
    return {}


def too_young(at):
    put(at.lock, dead_pid())
    return {"rule": EAGER._replace(min_age=2 * 86400)}


def git_at_work(at):
    run("git", "init", "--bare", at.lock.parent, check=True)
    git = at.spawn("git", "cat-file", "--batch-check", cwd=put(at.lock).parent)
    print("HEAD", file=git.stdin, flush=True)
    git.stdout.readline()
    return {"rule": EAGER._replace(format="git")}


def may_be_no_lock(at):
    put(at.lock, "working")
    creator = Contents("marker", dead_pid(), by_creator=True, job_state=JobState.CRASHED, may_be_no_lock=True)
    at.monkeypatch.setattr("reaper.owners.creators.completed", lambda *arguments: creator)
    return {}


def second_meaning(at):
    put(at.lock, os.getpid())
    return {"rule": MARKER}


def in_use(at):
    holding(at.spawn, put(at.lock, dead_pid()), 'exec 9>>"$0"')
    return {}


def paused(at):
    put(at.lock, dead_pid())
    put(at.lock.with_name("PAUSE"))
    return {}


def crash_loop(at):
    put(at.lock, dead_pid())
    put(at.lock.with_name(".reaper.reaps.a.lock"), json.dumps({"version": 1, "times": [time.time()], "window": 9e5}))
    return {"rule": EAGER._replace(max_reaps=(1, 9e5))}


def dry_run(at):
    put(at.lock, dead_pid())
    return {"rule": EAGER._replace(dry_run=True)}


def unprepared(at):
    put(at.lock, dead_pid())
    return {"rule": EAGER._replace(before_reap=("true",))}


def taken(at):
    """As from another host, where no process of ours has it open."""
    at.spawn("flock", "-F", put(at.lock, dead_pid()), "sh", "-c", "echo in; read line", ready=True)
    at.without(verdict.in_use)
    return {}


def changed(at):
    """Only its mode, which the check after the move does not compare."""
    put(at.lock, dead_pid())
    before(at.monkeypatch, kernel_locks, "is_held", lambda: at.lock.chmod(0o600))
    return {}


@pytest.mark.parametrize("is_taken_out", [False, True], ids=["in place", "taken out"])
@pytest.mark.parametrize("veto", [veto for veto, _ in verdict.VETOES], ids=lambda veto: veto.__name__)
def test_each_veto_alone_keeps_a_lock(locks, spawn, monkeypatch, veto, is_taken_out):
    def without(*vetoes):
        monkeypatch.setattr(verdict, "VETOES", tuple(row for row in verdict.VETOES if row[0] not in vetoes))

    at = SimpleNamespace(lock=locks / "a.lock", spawn=spawn, monkeypatch=monkeypatch, without=without)
    fields = {"rule": EAGER} | globals()[veto.__name__](at)
    if is_taken_out:
        without(veto)
    (result,) = through_the_gate(locks, [Nomination(at.lock.name, **fields)])
    assert (result.verdict.reap, at.lock.exists()) == (is_taken_out, not is_taken_out)


def test_every_veto_that_has_a_case_here_is_in_the_list():
    cases = {name for name, value in globals().items() if callable(value) and hasattr(verdict, name)}
    assert {veto.__name__ for veto, _ in verdict.VETOES} == {name for name in cases if name.islower()}


def test_a_lock_is_read_under_the_claim(locks, monkeypatch):
    put(locks / "a.lock", dead_pid())
    claimed = []
    before(monkeypatch, reading, "read", lambda: claimed.append((locks / ".reaper.claim").exists()))
    through_the_gate(locks, [Nomination("a.lock", EAGER)])
    assert (claimed, names(locks)) == ([True], [])
