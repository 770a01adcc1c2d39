"""Every order in which two reapers and two jobs can make their calls, with the real sweep on a real file system.

Each actor is a greenlet that yields before each call that another actor could affect. A depth-first search replays
schedules, and stops at a state that it has seen: the same files, and the same results so far for each actor. A claim
may be declared abandoned at any moment, as if its holder had frozen there, once by each reaper.
"""

import itertools
import os
import re
import shutil
import stat
import tempfile
from pathlib import Path

import pytest
from greenlet import getcurrent, greenlet
from support.inprocess import sweep_here

from reaper import journal
from reaper.linux import mounts, processes
from reaper.linux.open_files import OpenFiles
from reaper.linux.process_table import TABLE
from reaper.linux.processes import Presence, Process
from reaper.owners.children import Children, Survivors
from reaper.removal.claim import CLAIM
from reaper.state import tokens
from reaper.state.job_notes import JobNotes
from reaper.state.job_notes_writer import JobNotesWriter

pytestmark = [pytest.mark.host, pytest.mark.long]
LOCK, CRASHED = "a.lock", 101
REAL = {name: getattr(os, name) for name in ("open", "lstat", "listdir", "rename", "rmdir", "unlink", "link")}


class Actor(greenlet):
    def __init__(self, name, body):
        super().__init__(body)
        self.name, self.history, self.tokens, self.may_fence = name, [], itertools.count(), True
        self.can_move = lambda: True


class World:
    def __init__(self, directory, switched_off):
        self.directory, self.lock, self.switched_off = directory, directory / LOCK, switched_off
        self.actors = []

    def end(self):
        self.over = True
        for actor in self.actors:
            while not actor.dead:
                actor.throw()
        shutil.rmtree(self.directory)

    def reset(self):
        self.end()
        self.directory.mkdir()
        self.lock.write_text(str(CRASHED))
        self.over, self.dead, self.inside, self.events = False, {CRASHED}, set(), set()
        self.actors = [Actor(name, lambda: sweep_here(self.directory, only=[LOCK])) for name in (1, 2)]
        self.actors += [Actor(102, lambda: self.job(crashes=True)), Actor(103, lambda: self.job(crashes=False))]
        for actor in self.actors:
            actor.switch()

    def job(self, crashes):
        actor = getcurrent()
        actor.can_move = lambda: not self.lock.exists()
        actor.parent.switch()
        self.lock.write_text(str(actor.name))
        self.inside.add(actor.name)
        actor.history.append("inside")
        actor.can_move = lambda: True
        actor.parent.switch()
        self.inside.remove(actor.name)
        if crashes:
            self.dead.add(actor.name)
        elif self.lock.exists():
            REAL["unlink"](self.lock)

    def gate(self, name):
        def gated(*arguments, **options):
            actor = getcurrent()
            if not isinstance(actor, Actor) or actor.name > 2 or self.over:
                return REAL[name](*arguments, **options)
            if self.switched_off == "claim":
                arguments = [f"{CLAIM}{actor.name}" if each == CLAIM else each for each in arguments]
            if self.is_private(name, arguments[0], options):
                return REAL[name](*arguments, **options)
            actor.parent.switch()
            try:
                result = self.perform(actor, name, arguments, options)
            except OSError as error:
                actor.history.append((name, error.errno))
                raise
            actor.history.append((name, self.summary(name, result)))
            return result

        return gated

    def is_private(self, name, target, options):
        """Nobody else can see a stage, and nobody changes what lies outside the directory."""
        descriptor = target if isinstance(target, int) else options.get("dir_fd", options.get("src_dir_fd"))
        if descriptor is None or target in ("PAUSE", f".reaper.pause.{LOCK}", f".reaper.flock.{LOCK}"):
            return True
        where = f"{os.readlink(f'/proc/self/fd/{descriptor}')}/{target}"
        return name != "rename" and "/.reaper.000" in where

    def perform(self, actor, name, arguments, options):
        revoking = (
            name == "rmdir" and re.fullmatch(tokens.TOKEN, arguments[0]) and f"-{actor.name}-" not in arguments[0]
        )
        if revoking and self.switched_off == "fence":  # the claim is broken, but its holder can still use the slot
            away = self.directory / f"revoked-{arguments[0]}"
            return REAL["rename"](arguments[0], away, src_dir_fd=options["dir_fd"])
        return REAL[name](*arguments, **options)

    def summary(self, name, result):
        if name == "open":
            is_file = stat.S_ISREG(os.fstat(result).st_mode)
            return os.pread(result, 9, 0) if is_file else tuple(sorted(map(plain, REAL["listdir"](result))))
        return tuple(sorted(map(plain, result))) if name == "listdir" else None

    def look(self, pid):
        presence = Presence.EXITED if pid in self.dead else Presence.RUNNING
        getcurrent().history.append(presence)
        return Process(presence)

    def is_abandoned(self, token, age):
        actor = getcurrent()
        may, actor.may_fence = actor.may_fence, False
        return may

    def state(self):
        files = sorted(
            (plain(f"{root}/{name}"), Path(root, name).read_bytes() if name in names else b"")
            for root, directories, names in os.walk(self.directory)
            for name in directories + names
        )
        one, two, *jobs = (repr((actor.history, actor.dead)) for actor in self.actors)
        # The two reapers are alike, so a state and its mirror image count as one.
        mirrored_files = sorted((mirrored(name), content) for name, content in files)
        return repr(min([files, one, two, jobs], [mirrored_files, mirrored(two), mirrored(one), jobs]))

    def movers(self):
        return [index for index, actor in enumerate(self.actors) if not actor.dead and actor.can_move()]


def plain(name):
    return re.sub(r"\.[0-9a-f]{32}\.", ".", name)


def mirrored(text):
    """With the two reapers' numbers swapped in their tokens."""
    return text.replace("0-1-", "0-x-").replace("0-2-", "0-1-").replace("0-x-", "0-2-")


@pytest.fixture
def explore(monkeypatch):
    def search(switched_off):
        world, table = World(Path(tempfile.mkdtemp(dir="/dev/shm")), switched_off), mounts.table()
        for name in REAL:
            monkeypatch.setattr(os, name, world.gate(name))
        monkeypatch.setattr(mounts, "table", lambda pid="self": table)
        monkeypatch.setattr(processes, "look", world.look)
        monkeypatch.setattr(TABLE, "nested", dict)
        monkeypatch.setattr(Children, "of", lambda *arguments: Survivors())
        # These concern only children, and would outlast a schedule, so that its replay took another course.
        monkeypatch.setattr(JobNotes, "of", lambda *arguments: [])
        monkeypatch.setattr(JobNotesWriter, "note", lambda *arguments: None)
        monkeypatch.setattr(OpenFiles, "openers", lambda *arguments: [])  # these jobs keep nothing open
        monkeypatch.setattr(tokens, "is_abandoned", world.is_abandoned)
        monkeypatch.setattr(tokens, "new", lambda: f"{0:024}-{getcurrent().name}-{next(getcurrent().tokens):012}")
        monkeypatch.setattr(journal, "send", lambda entry: world.events.add(entry["REAPER_EVENT"]))
        monkeypatch.setattr(journal._rate_limit, "may_drop_the_next_reap", bool)  # these thousands are no burst
        seen, schedules, events = set(), [[]], set()
        try:
            while schedules:
                schedule = schedules.pop()
                world.reset()
                for index in schedule:
                    world.actors[index].switch()
                while (state := hash(world.state())) not in seen:
                    seen.add(state)
                    events |= world.events
                    if len(world.inside) > 1:
                        return "double run", len(seen), events
                    if not (movers := world.movers()):
                        break
                    schedules += [[*schedule, index] for index in movers[1:]]
                    schedule = [*schedule, movers[0]]
                    world.actors[movers[0]].switch()
            return "safe", len(seen), events
        finally:
            world.end()

    descriptors = len(os.listdir("/proc/self/fd"))
    yield search
    assert len(os.listdir("/proc/self/fd")) <= descriptors, "a sweep that was cut short left something open"


def test_no_interleaving_runs_a_job_twice(explore):
    result, states, events = explore(switched_off=None)
    print(f"{states} states")
    assert (result, events) == ("safe", {"reaped"})  # so no live lock was even moved
    assert states > 1000


@pytest.mark.parametrize("guard", ["claim", "fence"])
def test_the_search_finds_a_double_run_without_the(guard, explore):
    assert explore(switched_off=guard)[0] == "double run"
