"""Kill, freeze or fail a reaper before each system call of a removal, and see that the next sweep makes it good."""

import errno
import fcntl
import itertools
import json
import os
import shutil
import signal
import time

import pytest
from support import ALICE, BOB, names, put, sweep
from support.inprocess import before, check_that_all_faults_fired, sweep_here
from support.marks import long_after

from reaper import journal
from reaper.gate import reading, removing
from reaper.linux import boot
from reaper.linux.process_table import TABLE
from reaper.removal.slot import Slot
from reaper.state import tokens

pytestmark = pytest.mark.host
OS_CALLS = "open read lstat fstat listdir scandir mkdir rmdir rename link unlink fchmod fchown"
CALLS = [(os, name) for name in OS_CALLS.split()] + [(fcntl, "flock"), (fcntl, "fcntl"), (journal, "log_reap")]
LONG = "x" * 230 + ".lock"
LAYOUTS = ["file", "directory", "with companion", "long name"]
FAULTS = ["kill", "freeze", "ENOSPC", "EROFS", "EACCES", "EIO", "ESTALE"]
# The kernel hands out no PID below 300 again, however often these tests fork.
DEAD, LIVE = next(pid for pid in range(299, 1, -1) if not os.path.exists(f"/proc/{pid}")), os.getpid()


def make(locks, layout, pid):
    lock = locks / (LONG if layout == "long name" else "a.lock")
    if layout == "directory":
        put(lock / "pid", pid)
        put(lock / "started", "today")
    elif layout == "with companion":
        claim = locks / f"a.lock|localhost|{pid}|1"
        os.link(put(claim, claim, age=-999), lock)
    else:
        put(lock, pid)
    return lock


def owner_of(lock):
    return (lock / "pid" if lock.is_dir() else lock).read_text()


def replace(lock, layout):
    """As a job does that breaks stale locks by itself."""
    shutil.rmtree(lock) if lock.is_dir() else lock.unlink()
    make(lock.parent, layout, LIVE)


@pytest.fixture
def reaps(scratch, monkeypatch):
    """The journal entries of this process and its children."""
    log = put(scratch / "reaps")
    log.chmod(0o666)

    def send(entry):
        with log.open("a") as file:
            print(json.dumps(entry), file=file)

    def take():
        entries = [json.loads(line) for line in log.read_text().splitlines()]
        log.write_text("")
        return entries

    monkeypatch.setattr(journal, "send", send)
    return take


def in_child(body, uid=None):
    pid = os.fork()
    if not pid:
        status = 99
        try:
            if uid:
                os.setgroups([ALICE, BOB])
                os.setgid(uid)
                os.setuid(uid)
            result = body()
            check_that_all_faults_fired()
            status = result
        except BaseException as error:
            print(repr(error), flush=True)
        finally:
            os._exit(status)
    return pid


def faulty_sweep(locks, step, fault, just_before_the_move=None, uid=None):
    """Returns its PID if it is frozen, True if it met the fault, and False if a removal has fewer steps."""

    def body():
        patch, counter, state = pytest.MonkeyPatch(), itertools.count(), {"counting": False, "met": False}

        def sabotage(call):
            def sabotaged(*arguments, **options):
                if state["counting"] and next(counter) == step:
                    state["met"] = True
                    if fault.isupper():
                        raise OSError(getattr(errno, fault), fault)
                    os.kill(os.getpid(), signal.SIGKILL if fault == "kill" else signal.SIGSTOP)
                return call(*arguments, **options)

            return sabotaged

        def interfere():
            state["counting"] = False
            just_before_the_move()
            state["counting"] = True

        def uncounted(call):
            """The search of /proc takes as many calls as there are processes. Other tests make it fail."""

            def search(*arguments):
                counting, state["counting"] = state["counting"], False
                found = call(*arguments)
                state["counting"] = counting
                return found

            return search

        for owner, name in CALLS:
            patch.setattr(owner, name, sabotage(getattr(owner, name)))
        for owner, name in ((TABLE, "nested"), (TABLE, "orphans"), (boot, "earliest")):
            patch.setattr(owner, name, uncounted(getattr(owner, name)))
        before(patch, removing, "remove", lambda: state.update(counting=not just_before_the_move))
        if just_before_the_move:
            before(patch, Slot, "receive_companions", interfere)
        sweep_here(locks)
        return int(state["met"])

    pid = in_child(body, uid)
    status = os.waitpid(pid, os.WUNTRACED)[1]
    assert not os.WIFEXITED(status) or os.WEXITSTATUS(status) < 2, "the sweep raised"
    return pid if os.WIFSTOPPED(status) else status != 0


def thaw(frozen):
    if frozen is not True:
        os.kill(frozen, signal.SIGCONT)
        assert os.waitpid(frozen, 0)[1] == 1 << 8


def kernel_lock_of(frozen):
    """What keeps other reapers out, if it is frozen in a test of who has the lock, or has it open."""
    with open("/proc/locks") as table:
        return next((line.split()[1] for line in table if frozen is not True and f"WRITE {frozen} " in line), None)


@pytest.mark.parametrize("fault", long_after(3, FAULTS))
@pytest.mark.parametrize("layout", long_after(1, LAYOUTS))
def test_a_stale_lock_is_reaped_and_logged_and_its_successor_stays(locks, reaps, monkeypatch, layout, fault):
    if fault == "freeze":
        monkeypatch.setattr(tokens, "PATIENCE", -1)
    for step in itertools.count():
        lock = make(locks, layout, DEAD)
        reaper = faulty_sweep(locks, step, fault)
        if not reaper:
            break
        if fault == "freeze" and (kind := kernel_lock_of(reaper)):
            assert list(sweep_here(locks).values()) == ["kept held" if kind == "FLOCK" else "failed error"]
            reaper = thaw(reaper) or True
        sweep_here(locks)
        assert names(locks) == [], step
        make(locks, layout, LIVE)
        expected = names(locks)
        thaw(reaper)
        assert names(locks) == expected, step
        assert str(LIVE) in owner_of(lock)
        entries = reaps()
        assert {(e["REAPER_EVENT"], e["REAPER_LOCK"], e["REAPER_OWNER_PID"]) for e in entries} == {
            ("reaped", str(lock), str(DEAD))
        }, step
        assert len({entry["REAPER_ID"] for entry in entries}) == 1
        shutil.rmtree(locks)
        locks.mkdir()
    assert step > 25


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("layout", long_after(1, ["file", "directory", "long name"]))
def test_a_lock_replaced_at_the_last_moment_comes_back(locks, reaps, monkeypatch, layout, fault):
    if fault == "freeze":
        monkeypatch.setattr(tokens, "PATIENCE", -1)
    for step in itertools.count():
        lock = make(locks, layout, DEAD)
        reaper = faulty_sweep(locks, step, fault, lambda lock=lock: replace(lock, layout))
        sweep_here(locks)
        thaw(reaper or True)
        assert (names(locks), owner_of(lock)) == ([lock.name], str(LIVE)), step
        events = {entry["REAPER_EVENT"] for entry in reaps()}
        assert events <= {"put-back"}, step
        if not reaper:
            break
        shutil.rmtree(lock) if lock.is_dir() else lock.unlink()
    assert events == {"put-back"}
    assert step > 8


def test_an_interrupt_while_claiming_leaves_nothing_open_or_lying_around(locks, monkeypatch):
    make(locks, "file", DEAD)
    descriptors = os.listdir("/proc/self/fd")
    before(monkeypatch, os, "rename", lambda: signal.default_int_handler(signal.SIGINT, None))
    with pytest.raises(KeyboardInterrupt):
        sweep_here(locks)
    assert (names(locks), os.listdir("/proc/self/fd")) == (["a.lock"], descriptors)


@pytest.mark.parametrize("layout", ["file", "directory"])
def test_a_lock_replaced_after_the_verdict_is_never_moved(locks, reaps, monkeypatch, layout):
    lock = make(locks, layout, DEAD)
    before(monkeypatch, reading, "is_unchanged", lambda: replace(lock, layout))
    assert sweep_here(locks) == {"a.lock": "kept changed"}
    assert (owner_of(lock), reaps()) == (str(LIVE), [])


@pytest.mark.parametrize("layout", ["file", "directory"])
def test_what_cannot_go_back_is_kept_and_logged_as_critical(locks, reaps, monkeypatch, layout):
    lock = make(locks, layout, DEAD)
    before(monkeypatch, Slot, "receive", lambda: replace(lock, layout))
    before(monkeypatch, Slot, "settle", lock.mkdir if layout == "directory" else lock.touch)
    sweep_here(locks)
    (lost,) = locks.glob(".reaper.lost.*")
    assert (owner_of(lost), lock.exists()) == (str(LIVE), True)
    assert [(entry["REAPER_EVENT"], entry["PRIORITY"]) for entry in reaps()] == [("lost", "2")]


@pytest.mark.root
@pytest.mark.parametrize(
    ("mode", "first", "second"),
    long_after(1, [(0o770, ALICE, BOB), (0o770, 0, BOB), (0o770, BOB, 0), (0o1777, BOB, 0), (0o1777, BOB, BOB)]),
)
@pytest.mark.parametrize("replaced", [False, True])
def test_reapers_of_different_users_recover_each_other(locks, reaps, mode, first, second, replaced):
    os.chown(locks, 0, ALICE)
    locks.chmod(mode)
    sweep_here(make(locks, "file", DEAD).parent)  # so that the children need import nothing
    reaps()
    for step in itertools.count():
        lock = put(locks / "a.lock", DEAD, uid=BOB)
        crashed = faulty_sweep(
            locks, step, "kill", (lambda lock=lock: replace(lock, "file")) if replaced else None, first
        )
        assert os.waitpid(in_child(lambda: len(sweep_here(locks)), second), 0)[1] != 99 << 8
        # An empty stage that its maker had no time to share is the one thing that another user may be unable to enter.
        left = [name for name in names(locks) if not (second not in (0, first) and name[8:].count("-") == 2)]
        assert left == ["a.lock"] * replaced, step
        assert any(entry["REAPER_EVENT"] == "reaped" for entry in reaps()) != replaced, step
        sweep_here(locks)
        lock.unlink(missing_ok=True)
        if not crashed:
            break


def test_a_sweep_waits_for_a_frozen_reaper_and_then_takes_over(locks):
    def freeze_before_the_move():
        before(pytest.MonkeyPatch(), Slot, "receive", lambda: os.kill(os.getpid(), signal.SIGSTOP))
        return int(sweep_here(locks) == {"a.lock": "kept changed"})

    make(locks, "file", DEAD)
    began, frozen = time.monotonic(), in_child(freeze_before_the_move)
    os.waitpid(frozen, os.WUNTRACED)
    try:
        assert sweep(locks) == {"a.lock": "reaped owner-exited"}
        assert time.monotonic() - began > tokens.PATIENCE - 0.1
        lock = make(locks, "file", LIVE)
    finally:
        thaw(frozen)
    assert (names(locks), owner_of(lock)) == (["a.lock"], str(LIVE))


def test_a_frozen_reapers_test_for_a_flock_is_not_remembered_as_a_jobs(locks, monkeypatch):
    def freeze_while_testing():
        patch, flock = pytest.MonkeyPatch(), fcntl.flock
        patch.setattr(
            fcntl, "flock", lambda *given: (flock(*given), patch.undo(), os.kill(os.getpid(), signal.SIGSTOP))
        )
        return len(sweep_here(locks))

    make(locks, "file", DEAD)
    frozen = in_child(freeze_while_testing)
    os.waitpid(frozen, os.WUNTRACED)
    monkeypatch.setattr(tokens, "PATIENCE", -1)
    assert sweep_here(locks) == sweep(locks) == {"a.lock": "kept held"}
    thaw(frozen)
    assert sweep(locks) == {"a.lock": "reaped owner-exited"}
