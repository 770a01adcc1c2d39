"""Locks that come and go faster than the daemon can look at them cost bounded memory, and crowd out no other lock."""

import gc
import os
import time
from math import inf

import pytest
from support import dead_pid, names, put, until

from reaper.daemon.creators.listener import Inbox, Listener
from reaper.daemon.runs.tracker import OpenRun, RunTracker
from reaper.linux.directory import Directory
from reaper.linux.family_tree import Node
from reaper.linux.fanotify import CREATE, DELETE
from reaper.model import Config, Rule, Watch
from reaper.sweep.walk import Access, Sweep
from reaper.watches.tracked_locks import TrackedWatch


@pytest.fixture
def inbox_after(locks, spawn):
    """Runs shell commands in `locks`, one by one, while no worker takes any notice."""
    listener, inbox = Listener(None), Inbox(lambda path: None)
    with Directory.open(str(locks)) as directory:
        followed = listener.follow(directory, (Rule(),), inbox)

    def inbox_after(*commands):
        for command in commands:
            assert spawn("sh", "-ec", command, cwd=locks).wait() == 0
            listener.catch_up(is_remote=False)
        return inbox

    yield inbox_after
    listener.unfollow(*followed)


def short_locks(rounds):
    for number in range(rounds):
        yield from (f"seq -f '{number}-%g.lock' 1000 | xargs {program}" for program in ("touch", "rm"))


@pytest.mark.root
@pytest.mark.host
def test_who_made_a_lock_is_still_known_after_a_flood_of_short_ones(inbox_after, locks):
    put(locks / "ends.lock")  # the listener passes over what its own process does
    again = ["touch again.lock", "rm again.lock", "touch again.lock"]
    inbox = inbox_after("touch early.lock", *short_locks(11), "touch late.lock", *again, "rm ends.lock")
    assert (inbox.lost_at, len(inbox.paths()) < 3000) == (-inf, True)
    for name in ("early", "late", "again"):
        assert inbox.take(f"{locks}/{name}.lock")[0].mask & CREATE
    assert inbox.take(f"{locks}/ends.lock")[0].mask & DELETE


@pytest.mark.root
@pytest.mark.host
def test_a_lock_that_one_process_removes_and_makes_again_does_not_count_as_gone(inbox_after, locks):
    inbox = inbox_after(*short_locks(3), "perl -e 'open F, q(>a.lock); unlink q(a.lock); open F, q(>a.lock)'")
    assert inbox.take(f"{locks}/a.lock")[-1].mask & CREATE


def test_no_run_is_lost_while_many_jobs_outlive_their_locks():
    tracker, job, settled = RunTracker(None), Node(os.getpid(), None, 0), []
    for number in range(12_000):
        run = OpenRun(time.monotonic(), is_timed=True)
        run.holder = job
        tracker.note_end(str(number), run, time.monotonic() + 600, counts_without_a_status=True)
        if tracker.has_many_ended_runs:
            settled += tracker.take_settled(is_the_last_time=False)
    awaited = tracker.take_settled(is_the_last_time=True)
    assert [run.lock for run in settled + awaited] == list(map(str, range(12_000)))
    assert len(awaited) == 1000


@pytest.mark.host
def test_all_dead_locks_of_a_burst_are_freed_without_a_sweep(daemon, locks):
    daemon("-w", locks)
    pid = dead_pid()
    for number in range(2500):
        put(locks / f"{number}.lock", pid)
    until(lambda: not names(locks))


@pytest.mark.parametrize("tracked", [TrackedWatch(), None], ids=["daemon", "single sweep"])
def test_a_lock_that_has_vanished_leaves_no_reference_cycle(locks, tracked):
    vanished = [f"{number}.lock" for number in range(500)]
    gc.collect()
    gc.disable()
    try:
        with Sweep(Watch(str(locks), (Rule(),)), Config(), Access.READ, tracked=tracked) as sweep:
            assert not any(sweep.run(vanished))
        assert gc.collect() < len(vanished)
    finally:
        gc.enable()
