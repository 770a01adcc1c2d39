"""The tree forgets, and must still answer as one that forgets nothing."""

import gc
import random
from math import inf
from types import SimpleNamespace

import pytest

from reaper.linux import family_tree
from reaper.linux.family_tree import FamilyTree, Node
from reaper.linux.process_events import EXIT, FORK, SETSID
from reaper.owners.family import Family, _living_from

ROOT, SECOND = 2**23, 10**9


class Host:
    """Made-up processes, with their whole history beside the tree's."""

    def __init__(self, monkeypatch):
        self.now, self._queue, self._next_pid = 0, [], ROOT
        monkeypatch.setattr(family_tree, "REMEMBERED", 8)
        monkeypatch.setattr(family_tree.processes, "all_pids", lambda: [ROOT])
        monkeypatch.setattr(family_tree.time, "monotonic_ns", lambda: self.now)
        self.tree = FamilyTree(SimpleNamespace(take=self._take, has_lost_some=False))
        self.living = {ROOT: SimpleNamespace(parent=None)}

    def _take(self):
        taken, self._queue = self._queue, []
        return taken, False

    def _tell(self, kind, *numbers):
        self.now += SECOND // 7
        self._queue.append((0, 0, kind, 0, self.now, *numbers))
        self.tree.catch_up()

    def fork(self, parent):
        pid = self._next_pid = self._next_pid + 1
        self._tell(FORK, parent, parent, pid, pid)
        self.living[pid] = SimpleNamespace(parent=self.living[parent], died=inf)
        return pid

    def setsid(self, pid):
        self._tell(SETSID, pid, pid, 0, 0)

    def exit(self, pid, status):
        self._tell(EXIT, pid, pid, status, 0)
        self.living.pop(pid).died = self.now

    def job_of(self, owner):
        for pid, process in self.living.items():
            line = [process]
            while line[-1] is not None and line[-1] is not owner:
                line.append(line[-1].parent)
            if line.pop() is owner and line:
                yield pid


@pytest.mark.parametrize("seed", range(30))
def test_it_knows_each_job_as_the_whole_history_does(monkeypatch, seed):
    host, chance, watched = Host(monkeypatch), random.Random(seed), []
    for _ in range(600):
        pid, action = chance.choice(list(host.living)[-6:]), chance.random()
        if action < 0.5 or pid == ROOT:
            child = host.fork(pid)
            if chance.random() < 0.1:
                watched.append((Family(host.tree), host.tree.find(child), host.living[child]))
                watched[-1][0].note_writing([child], 0)
        elif action < 0.55:
            host.setsid(pid)
        else:
            host.exit(pid, chance.choice([0, 9]))
    ended = [(node, process) for _, node, process in watched if process.died != inf]
    assert ended and not host.tree.gaps
    for node, process in ended:
        assert {each.pid for each in _living_from(node.children or ())} == set(host.job_of(process))


def test_a_process_that_respawns_for_ever_takes_no_more_memory(monkeypatch):
    def nodes():
        gc.collect()
        return sum(isinstance(each, Node) for each in gc.get_objects())

    before, host = nodes(), Host(monkeypatch)
    pid = host.fork(ROOT)
    for _ in range(2000):
        family = Family(host.tree)  # as if each wrote the same pid file
        family.note_writing([pid], 0)
        pid, last = host.fork(pid), pid
        host.exit(last, 0)
    assert nodes() - before < 30
