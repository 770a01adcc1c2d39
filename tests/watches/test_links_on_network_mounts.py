"""Watches that overlap through a symlink on a network mount, which a tmpfs plays here."""

import threading

import pytest
from support import dead_pid, put, run

from reaper.linux import mounts, symlinks
from reaper.model import Config, Rule, Watch
from reaper.sweep.walk import Access, Sweep
from reaper.watches import real_paths, rules

pytestmark = [pytest.mark.host, pytest.mark.root]


@pytest.fixture
def remote(scratch, monkeypatch):
    monkeypatch.setattr(mounts.Mount, "network", property(lambda mount: mount.point.startswith(f"{scratch}/")))

    def mount(name):
        run("mount", "--mkdir", "-t", "tmpfs", "tmpfs", scratch / name, check=True)
        return scratch / name

    return mount


def link(path, target):
    path.symlink_to(target)
    return path


def found_by_the_outer(outer, inner, *others):
    watches = [Watch(str(outer), (Rule(depth=2),)), Watch(str(inner), (Rule(exclude=("a.lock",)),))]
    config = Config((*watches, *(Watch(str(other), (Rule(),)) for other in others)))
    for name in ("a.lock", "sub/a.lock"):
        put(outer / name, dead_pid())
    with Sweep(watches[0], config, Access.READ) as sweep:
        return [outcome.path.removeprefix(f"{outer}/") for batch in sweep.run() for outcome in batch]


def test_on_the_same_mount(remote):
    nfs = remote("nfs")
    assert found_by_the_outer(nfs, link(nfs / "current", "sub")) == ["a.lock"]


def test_to_a_local_directory_by_way_of_a_second_mount(remote, locks):
    inner = link(remote("one") / "link", link(remote("two") / "link", locks / "sub"))
    assert found_by_the_outer(locks, inner) == ["a.lock"]


def test_beside_a_watch_that_leads_on_to_a_hung_mount(remote, hung_mount):
    nfs = remote("nfs")
    hung = link(nfs / "hung", hung_mount / "locks")
    assert found_by_the_outer(nfs, link(nfs / "current", "sub"), hung) == ["a.lock"]


@pytest.fixture
def stall(monkeypatch):
    """From then on, a lookup in another thread does not return."""
    resolve = symlinks.resolve
    test_has_ended = threading.Event()
    tests_thread = threading.get_ident()

    def stalled(*arguments):
        if threading.get_ident() != tests_thread:
            test_has_ended.wait()
        return resolve(*arguments)

    yield lambda: monkeypatch.setattr(symlinks, "resolve", stalled)
    test_has_ended.set()


def test_a_watch_waits_for_its_own_slow_mount(remote, stall):
    nfs = remote("nfs")
    stall()
    assert found_by_the_outer(nfs, link(nfs / "current", "sub")) == ["a.lock"]


def test_the_last_answer_stands_while_the_mount_hangs(remote, locks, stall):
    inner = link(remote("nfs") / "link", locks / "sub")
    assert found_by_the_outer(locks, inner) == ["a.lock"]
    stall()
    real, late = real_paths.resolve([str(inner)], mounts.table().values())
    assert (real, len(late)) == ({str(inner): f"{locks}/sub"}, 1)


def test_the_commands_on_one_lock_find_the_inner_watch(remote):
    nfs = remote("nfs")
    put(nfs / "sub/a.lock")
    inner = Watch(str(link(nfs / "current", "sub")), (Rule(),))
    config = Config((Watch(str(nfs), (Rule(depth=2),)), inner))
    assert rules.locate(config, f"{nfs}/sub", "a.lock", Rule()).watch == inner
    assert inner.path in rules.reaching(config, [inner.path])[0]
