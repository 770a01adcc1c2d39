"""Locks that come and go faster than the daemon can look at them cost bounded memory, and crowd out no other lock."""

import errno
import gc
import os
import time
from collections import Counter
from math import inf

import pytest
from support import dead_pid, names, put, until

from reaper.daemon.creators import Creators
from reaper.daemon.creators.followed_file import FollowedFile
from reaper.daemon.creators.inbox import Inbox, Notice
from reaper.daemon.creators.listener import Listener
from reaper.daemon.runs.tracker import OpenRun, RunTracker
from reaper.linux.directory import Directory
from reaper.linux.family_tree import Node
from reaper.linux.fanotify import CLOSE_WRITE, CREATE, DELETE, OPEN
from reaper.model import Config, Rule, Watch
from reaper.sweep.walk import Access, Sweep
from reaper.watches.tracked_locks import TrackedWatch


class BusyWorker:
    """It finds time to make room after each shell command in `locks`, but looks at no lock."""

    def __init__(self, locks, spawn):
        self._locks, self._spawn, self._listener = locks, spawn, Listener(None)
        self.tracked = set()
        self.creators = Creators(self._listener, None, self.tracked, lambda path: None, lambda *notices: None)
        self.inbox = self.creators._inbox
        with Directory.open(str(locks)) as directory:
            assert self.creators.follow(directory, (Rule(owner="creator"),)) == ""

    def during(self, *commands):
        for command in commands:
            assert self._spawn("sh", "-ec", command, cwd=self._locks).wait() == 0
            self._listener.catch_up(is_remote=False)
            self.creators.make_room()

    def masks_of(self, name):
        return [notice.mask & (CREATE | DELETE) for notice in self.inbox.take(f"{self._locks}/{name}")]


@pytest.fixture
def worker(locks, spawn):
    worker = BusyWorker(locks, spawn)
    yield worker
    worker.creators.close()


def short_locks(rounds):
    for number in range(rounds):
        yield from (f"seq -f '{number}-%g.lock' 1000 | xargs {program}" for program in ("touch", "rm"))


@pytest.mark.root
@pytest.mark.host
def test_who_made_or_removed_a_lock_is_still_known_after_a_flood_of_short_ones(worker, locks):
    worker.tracked.add(str(put(locks / "seen.lock")))  # the listener passes over what its own process does
    worker.during(": > early.lock; : > again.lock; rm again.lock seen.lock; : > again.lock", *short_locks(11))
    assert worker.inbox.lost_at == -inf
    assert len(worker.inbox.paths()) < 3000
    assert CREATE in worker.masks_of("early.lock")
    assert {CREATE, DELETE} <= set(worker.masks_of("again.lock"))
    assert worker.masks_of("seen.lock") == [DELETE]


@pytest.mark.root
@pytest.mark.host
def test_a_lock_that_cannot_be_looked_at_does_not_count_as_gone(worker, monkeypatch):
    def fails(path):
        raise OSError(errno.EIO, "Input/output error")

    with monkeypatch.context() as patch:
        patch.setattr(os, "lstat", fails)
        worker.during(": > a.lock; rm a.lock; : > a.lock", *short_locks(3))
    assert CREATE in worker.masks_of("a.lock")


@pytest.mark.parametrize(("from_inotify", "is_its_creator"), [([CREATE], True), ([CREATE, DELETE], False)])
def test_on_nfs_a_creation_says_nothing_once_that_file_has_been_removed(from_inotify, is_its_creator):
    """The open of the earlier file may have been dropped, and the present one may be another host's."""
    creators, file = Creators(None, None, (), None, None), FollowedFile("handle", None, None)
    notices = [*(Notice(mask, 0, None, 1.0, None) for mask in from_inotify), Notice(OPEN, 7, None, 1.1, None, "handle")]
    creators._note_a_remote_creation("a.lock", file, notices)
    assert (file.creation is not None) == is_its_creator


def test_notices_that_are_put_back_stay_before_later_ones():
    inbox = Inbox(lambda path: None)
    inbox.put("a.lock", "removal")
    taken = inbox.take("a.lock")
    inbox.put("a.lock", "creation")
    inbox.put_back("a.lock", taken)
    assert inbox.take("a.lock") == ["removal", "creation"]


def notice(mask, pid=0):
    return Notice(mask, pid, None, time.monotonic(), None)


def test_a_full_inbox_drops_the_locks_that_have_gone_before_those_that_are_there():
    inbox = Inbox(lambda path: None)
    for mask in (CREATE, DELETE, CREATE):
        inbox.put("again.lock", notice(mask))
    inbox.put("perhaps.lock", notice(CREATE | DELETE))
    for number in range(30_000):
        for mask in (CREATE, DELETE, CLOSE_WRITE) if number % 10 else (CREATE,):
            inbox.put(f"{number}.lock", notice(mask))
    assert set(inbox.paths()) >= {"again.lock", "perhaps.lock", *(f"{number}.lock" for number in range(0, 30_000, 10))}
    assert len(inbox.paths()) <= 10_000
    assert inbox.lost_at > -inf


def test_an_inbox_that_is_full_of_locks_that_are_there_drops_the_oldest():
    inbox = Inbox(lambda path: None)
    for number in range(10_001):
        inbox.put(number, notice(CREATE))
    assert inbox.paths() == list(range(1000, 10_001))


@pytest.mark.parametrize("is_read_in_vain", [False, True])
def test_a_busy_lock_keeps_its_first_and_last_notices_and_the_loss_is_known(is_read_in_vain):
    inbox = Inbox(lambda path: None)
    for pid in range(1000):
        taken = inbox.take("busy.lock") if is_read_in_vain else []
        inbox.put("busy.lock", notice(OPEN, pid))
        inbox.put_back("busy.lock", taken)
    pids = [each.pid for each in inbox.take("busy.lock")]
    assert (pids[:50], pids[-50:]) == (list(range(50)), list(range(950, 1000)))
    assert len(pids) <= 200
    assert inbox.lost_at > -inf


def test_a_lock_that_is_taken_again_and_again_loses_only_whole_runs():
    inbox = Inbox(lambda path: None)
    for pid in range(1000):
        for mask in (CREATE, OPEN, OPEN, CLOSE_WRITE, DELETE):
            inbox.put("a.lock", notice(mask, pid))
    notices_by_pid = Counter(each.pid for each in inbox.take("a.lock"))
    assert set(notices_by_pid.values()) == {5}
    assert {0, 999} <= notices_by_pid.keys()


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
