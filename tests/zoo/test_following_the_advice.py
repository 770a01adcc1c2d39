"""For each way of locking: do what the reaper prints. A running job loses nothing, and a crashed one runs again."""

import pytest
from support import gone, later, reaper, until
from support.admin import follow, scan, suggested

from zoo.trials import Cage
from zoo.ways import AS_CRON_DOES, WAYS

pytestmark = [pytest.mark.root, pytest.mark.host, pytest.mark.long]


def ways(names_nobody):
    """How a job's work became a daemon makes no difference to the advice, so one of those is enough."""
    names = (name for name, way in WAYS.items() if way.needs != "systemd" and way.names_nobody == names_nobody)
    return [name for name in names if not WAYS[name].daemonises or name == "a daemon by setsid -f"]


def follow_the_step(cage, way):
    follow(scan(cage.lock.parent)[cage.lock.name]["next_step"], cage.directory, flocks="flock" in way.code)


def is_the_same(cage, before):
    return cage.lock.lstat().st_ino == before.st_ino and all(word == "alone" for word, _ in cage.runs())


def try_the_step(cage, way, scratch):
    """Returns the config that was suggested while the job ran."""
    cage.start_anew(way)
    before, config = cage.lock.lstat(), suggested(cage.lock.parent, scratch / "r.yaml", with_the_offers=True)
    follow_the_step(cage, way)
    reaper("--once", "-c", config, command=later(2 * 86400), check=True)
    assert (cage.try_again(), is_the_same(cage, before)) == (False, True)
    cage.crash()
    follow_the_step(cage, way)
    assert cage.try_again()
    until(cage.has_ended)
    if "exec $W" in way.code:  # it never releases its lock
        follow_the_step(cage, way)
    return config


@pytest.mark.parametrize("name", ways(names_nobody=False))
def test_a_lock_with_an_owner(scratch, name):
    way, cage = WAYS[name], Cage(scratch, has_a_daemon=False)
    with cage.holding(way.code, way.language, "unwatched"):
        config = try_the_step(cage, way, scratch)
        cage.crash()
        cage.start_anew(way)
        cage.crash()
        reaper("--once", "-c", config, check=True)
        assert cage.try_again()


@pytest.mark.machine
@pytest.mark.parametrize("name", ways(names_nobody=True))
def test_a_lock_that_names_nobody(scratch, daemon, name):
    way, cage = WAYS[name], Cage(scratch, has_a_daemon=False)
    with cage.holding(way.code, way.language, "unwatched"):
        running = daemon("-c", try_the_step(cage, way, scratch))
        cage.start_anew(way._replace(launcher=AS_CRON_DOES))
        running.keeps(cage.lock, "owner-alive", 0)
        cage.crash(spared=[running.process.pid])
        gone(cage.lock)
        assert cage.try_again()


@pytest.mark.machine
def test_a_program_that_becomes_a_daemon(scratch, daemon):
    way, cage = WAYS["Python, a PID and then a daemon"], Cage(scratch, has_a_daemon=False)
    with cage.holding(way.code, way.language, "unwatched"):
        running = daemon("-w", cage.lock.parent)
        cage.start_anew(way)
        running.keeps(cage.lock, "children-running", 0)
        follow_the_step(cage, way)
        reaper("--once", "-c", suggested(cage.lock.parent, scratch / "r.yaml", with_the_offers=True), check=True)
        assert not cage.try_again()
        cage.crash(spared=[running.process.pid])
        gone(cage.lock)
        assert cage.try_again()
