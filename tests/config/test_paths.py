"""Wildcards, single files and defaults."""

import json
import os
import shutil

import pytest
from support import ALICE, dead_pid, gone, names, put, reaper, stays, sweep, until

from reaper.config import ConfigError, paths
from reaper.config.files import load


def reaped(config):
    done = reaper("--once", "--json", "-c", config, check=True)
    found = map(json.loads, done.stdout.splitlines())
    return sorted(row["path"].removeprefix(f"{config.parent}/") for row in found if row["action"] == "reaped")


def test_a_wildcard_and_a_directorys_own_rule(scratch):
    for name in ("a/locks", "b/locks", "own/locks", ".hidden/locks", "c/other"):
        put(scratch / "home" / name / "x.lock", dead_pid())
    config = put(
        scratch / "r.yaml", f"watch: ['{scratch}/home/*/locks', {{path: {scratch}/home/own/locks, dry_run: on}}]"
    )
    assert reaped(config) == ["home/a/locks/x.lock", "home/b/locks/x.lock"]


def test_a_wildcard_that_fits_nothing_is_no_fault(scratch):
    assert sweep(scratch / "*/locks") == {}
    assert "fits no directory yet" in reaper("check", "-w", scratch / "*/locks", check=True).stdout
    assert reaper("status", "--health", "-w", scratch / "*/locks").returncode == 0


def test_a_directory_with_such_a_character_in_its_name_is_itself(scratch):
    put(scratch / "app1/x.lock", dead_pid())
    assert sweep(put(scratch / "app[1]/a.lock", dead_pid()).parent) == {"a.lock": "reaped owner-exited"}
    assert names(scratch / "app1") == ["x.lock"]


def test_the_daemon_follows_directories_as_they_come_and_go(scratch, daemon):
    running = daemon("-w", scratch / "home/*/locks")
    for user in ("a", "b", "a"):
        gone(put(scratch / "home" / user / "locks/x.lock", dead_pid()))
        until(lambda: "Watching 1 directory" in running.status())
        until(lambda user=user: not names(scratch / "home" / user / "locks"))  # the claim goes after the lock
        shutil.rmtree(scratch / "home" / user)
        until(lambda: "Watching 0 directories" in running.status())
    assert "no such directory" not in running.log()


@pytest.mark.root
def test_a_users_symlink_does_not_steer_root_through_a_wildcard(scratch):
    theirs = put(scratch / "roots/x.lock", dead_pid())
    ours = put(scratch / "home/b/locks/x.lock", dead_pid())
    link = put(scratch / "home/a/x").with_name("locks")
    link.symlink_to(theirs.parent)
    os.lchown(link, ALICE, ALICE)
    done = reaper("--once", "-w", scratch / "home/*/locks")
    assert (done.returncode, f"symlink of uid {ALICE}" in done.stderr) == (1, True)
    assert (theirs.exists(), ours.exists()) == (True, False)


@pytest.mark.root
def test_a_hung_mount_holds_up_no_other_directory(scratch, hung_mount):
    lock = put(scratch / "a/locks/x.lock", dead_pid())
    done = reaper("--once", "-w", scratch / "*/locks", "--timeout", "2s")
    assert (f"{hung_mount}/locks: no answer" in done.stderr, lock.exists()) == (True, False)


def test_too_many_directories_are_reported(scratch):
    for number in range(1001):
        (scratch / str(number)).mkdir()
    config = paths.expanded(load(str(put(scratch / "r.yaml", f"watch: ['{scratch}/*']"))), 60)
    assert (len(config.watches), config.crowded) == (1000, (f"{scratch}/*",))


@pytest.mark.parametrize("name", ["job.pid", "RUNNING_PID", "busy"])
def test_a_single_file(locks, daemon, name):
    neighbour = put(locks / "other.lock", dead_pid())
    lock = put(locks / name, dead_pid())
    running = daemon("-w", lock)
    gone(lock)
    # It looks at its paths again every two seconds, and must not take the missing file for a missing directory.
    fed = running.heard().count("WATCHDOG=1")
    stays(
        lambda: "BLIND" not in running.status(), lambda: running.heard().count("WATCHDOG=1") > fed + 1 or name != "busy"
    )
    gone(put(lock, dead_pid()))
    assert neighbour.exists()
    assert reaper("--once", "-w", lock).returncode == (name == "busy")  # nothing says that it is no directory


def test_single_files_by_wildcard(scratch):
    for name in ("a/x.pid", "b/y.pid", "b/y.lock", "b/RUNNING_PID"):
        put(scratch / "srv" / name, dead_pid())
    config = put(scratch / "r.yaml", f"watch: ['{scratch}/srv/*/*.pid', '{scratch}/srv/*/RUNNING_PID']")
    assert reaped(config) == ["srv/a/x.pid", "srv/b/RUNNING_PID", "srv/b/y.pid"]


def test_a_directory_that_appears_under_a_files_name_is_watched_and_not_reaped(locks, daemon):
    running = daemon("-w", locks / "app.lock", "--ttl", "1ms", "--interval", "200ms")
    (locks / "app.lock").mkdir()
    stays((locks / "app.lock").exists, lambda: "directories came or went" in running.log())
    put(locks / "app.lock/pid", "7")
    gone(put(locks / "app.lock/a.lock", dead_pid()))
    until(lambda: "looks like a lock itself" in running.log())


def test_defaults(scratch):
    put(scratch / "reaper.d/a.yaml", "watch: [/c]")
    put(scratch / "reaper.d/b.yaml", "watch: [/d]\ndefaults: {ttl: 3s}")
    config = put(scratch / "r.yaml", "watch: [/a, {path: /b, ttl: none}]\nDefaults:\n  TTL: 1s\n  if-alive: keep")
    rules = [rule for watch in load(str(config)).watches for rule in watch.rules]
    assert [(rule.ttl, rule.if_alive) for rule in rules] == [(1, "keep"), (None, "keep"), (1, "keep"), (3, "keep")]
    for text, cause in (("defaults: {path: /a}", "belongs to one watch"), ("watch: [/a/**]", "set `depth`")):
        with pytest.raises(ConfigError, match=cause):
            load(str(put(config, text)))


def test_status_of_a_directory(scratch, locks):
    for name in ("locks/a.lock", "locks/sub/b.lock", "other/c.lock", "unwatched/d.lock"):
        put(scratch / name, "elsewhere:7")
    (scratch / "link").symlink_to(locks)
    config = put(scratch / "r.yaml", f"defaults: {{ttl: 1h, depth: 2}}\nwatch: [{locks}, {scratch}/other]")

    def shown(*arguments):
        found = map(json.loads, reaper("status", *arguments, "--json", cwd=scratch, check=True).stdout.splitlines())
        return {row["path"].rpartition("/")[2]: bool(row["expires_in"]) for row in found}

    assert shown(locks) == {"a.lock": False}
    assert shown(locks, "--ttl", "1h") == {"a.lock": True}
    assert shown("link", "-c", config) == {"a.lock": True, "b.lock": True}
    assert shown("locks/sub", "unwatched", "-c", config) == {"b.lock": True, "d.lock": False}
    assert "no watch covers" in reaper("status", scratch / "unwatched", "-c", config).stderr
