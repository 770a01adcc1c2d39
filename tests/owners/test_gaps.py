"""A gap in the process events never ends in a reap that a sweep without them would refuse."""

import ctypes
import os
import signal
import socket
from contextlib import closing
from functools import partial
from math import inf

import pytest
from support import until
from support.jobs import TAKE, Job, end
from support.processes import wait_until_collected

from reaper.linux import process_events
from reaper.linux.family_tree import FamilyTree
from reaper.model import Config, Rule, Watch
from reaper.owners.family import Family
from reaper.sweep.walk import Access, Sweep
from reaper.watches.tracked_locks import TrackedWatch

pytestmark = [pytest.mark.root, pytest.mark.host, pytest.mark.machine]
KEPT = "kept children-running"
ON_A_WORD = f"{TAKE}; echo $$; read go; sh -c '$W &'; read go"


@pytest.fixture
def tree():
    with closing(process_events.Subscription()) as events:
        yield FamilyTree(events)


@pytest.fixture
def visit(tree, locks):
    history = TrackedWatch(new_family=partial(Family, tree))

    def visit():
        """It reads no sighting of its own, so only the tree and the fallback count."""
        with Sweep(Watch(str(locks), (Rule(),)), Config(), Access.READ, tracked=history) as sweep:
            (outcome,) = [outcome for batch in sweep.run() for outcome in batch]
        return f"{outcome.action} {outcome.reason} {outcome.judgement.evidence.owner.doubt}".strip()

    return visit


def start_the_work(job):
    print(file=job.process.stdin, flush=True)
    job.work = int(job.process.stdout.readline())


def lose(monkeypatch, tree, is_lost, shows):
    """Unless it `shows`, that CPU has had no event since."""
    receive = tree.events._receive

    def lossy():
        tree.events._next_numbers.clear() if not shows else None
        kept = [message for message in receive() if not is_lost(message)]
        return kept if shows else [(0, *message[1:3], n, *message[4:]) for n, message in enumerate(kept)]

    monkeypatch.setattr(tree.events, "_receive", lossy)


def test_without_a_gap_it_is_sure(visit, spawn, locks):
    job = Job(spawn, locks / "a.lock", ON_A_WORD)
    start_the_work(job)
    end(job.owner)
    assert visit() == KEPT


def test_a_full_buffer(visit, tree, spawn, locks):
    job = Job(spawn, locks / "a.lock", ON_A_WORD)
    assert visit() == "kept owner-alive"
    tree.events._socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1)
    for _ in range(5):
        spawn("true").wait()
    start_the_work(job)
    end(job.owner)
    assert (visit(), tree.gaps > 0) == (f"{KEPT} probably", True)


@pytest.mark.parametrize("shows", [True, False])
@pytest.mark.parametrize("lost", ["the work's birth", "its parent's birth", "all of the job's"])
def test_a_lost_event(visit, tree, spawn, locks, monkeypatch, lost, shows):
    job = Job(spawn, locks / "a.lock", ON_A_WORD)
    assert visit() == "kept owner-alive"
    start_the_work(job)
    owner = job.owner
    end(owner)

    def is_lost(message):
        kind, parent, child = message[2], message[6], message[8]
        if lost == "all of the job's":
            return owner not in message[5:7] or kind == process_events.FORK
        return kind == process_events.FORK and (child == job.work if lost == "the work's birth" else parent == owner)

    lose(monkeypatch, tree, is_lost, shows)
    assert visit() == f"{KEPT} probably"
    end(job.work)
    until(lambda: visit() != f"{KEPT} probably")


@pytest.mark.parametrize("hears_exits", [True, False])
def test_an_earlier_count_of_the_births_does_not_cover_a_later_loss(
    visit, tree, spawn, locks, monkeypatch, hears_exits
):
    def counts_anew():
        tree.note_gap()
        tree.catch_up()
        return tree.has_heard_of_every_birth(born_before=inf)

    def is_lost(message):
        kind, child = message[2], message[8]
        return (kind == process_events.FORK and child == job.work) or (kind == process_events.EXIT and not hears_exits)

    until(counts_anew)
    job = Job(spawn, locks / "a.lock", ON_A_WORD)
    assert visit() == "kept owner-alive"
    monkeypatch.setattr(tree, "latest_exit", -inf)  # as on a host where nothing has exited since that count
    start_the_work(job)
    end(job.owner)
    lose(monkeypatch, tree, is_lost, shows=False)
    assert visit() == f"{KEPT} probably"


def test_a_gap_shows_in_the_numbering_alone(tree, spawn, monkeypatch):
    lose(monkeypatch, tree, lambda message: message[2] == 0x2, shows=True)  # an exec, which the tree has no use for
    until(lambda: (spawn("true").wait(), tree.catch_up(), tree.gaps)[-1])
    assert tree.unbroken_since > 0


def with_the_pid(pid, then):
    """A child with that very PID, as after the kernel has gone round."""
    wanted, arguments = ctypes.c_int(pid), (ctypes.c_uint64 * 11)()
    arguments[4], arguments[8], arguments[9] = signal.SIGCHLD, ctypes.addressof(wanted), 1
    result = ctypes.PyDLL(None).syscall(435, arguments, ctypes.sizeof(arguments))
    if result == 0:
        then()
    return result == pid


@pytest.mark.parametrize("successor", [["true"], ["sleep", "600"]], ids=["has ended too", "runs"])
def test_the_owners_pid_comes_round_again(visit, spawn, locks, successor):
    job = Job(spawn, locks / "a.lock", f"{TAKE}; setsid $W & wait")
    owner = job.owner
    end(owner)
    until(lambda: with_the_pid(owner, lambda: os.execvp(successor[0], successor)))
    if successor == ["true"]:
        os.waitpid(owner, 0)
    assert visit().startswith("kept")
    if successor != ["true"]:
        end(owner)
    assert visit() == KEPT


def test_a_childs_pid_comes_round_again(visit, spawn, locks):
    job = Job(spawn, locks / "a.lock", f"{TAKE}; setsid $W & wait")
    end(job.owner, job.work)
    wait_until_collected(job.work)
    until(lambda: with_the_pid(job.work, lambda: os.execvp("sleep", ["sleep", "600"])))
    assert visit() == "would-reap owner-exited"
