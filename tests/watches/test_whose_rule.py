"""One lock has one rule, and no other user's file can steer root."""

import json
import os

import pytest
from support import ALICE, BOB, dead_pid, names, put, reaper, run, stays, sweep, until

pytestmark = pytest.mark.host


def judged(scratch, *watches):
    config = put(scratch / "r.yaml", f"watch: [{', '.join(watches)}]")
    objects = list(map(json.loads, reaper("--once", "--json", "-c", config).stdout.splitlines()))
    for each in objects:
        if each["action"] != "reaped":
            assert f"({each['reason']})" in reaper("explain", each["path"], "-c", config).stdout
    return sorted(f"{os.path.relpath(each['path'], scratch)} {each['action']} {each['reason']}" for each in objects)


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ("format: flock", ["locks/sub/a.lock kept kernel-managed"]),
        ("dry_run: true", ["locks/sub/a.lock would-reap owner-exited"]),
        ("exclude: a.*", []),
        ("match: other", ["locks/sub/a.lock reaped owner-exited"]),
    ],
)
def test_the_innermost_watch_decides(scratch, locks, order, keys, expected):
    put(locks / "sub/a.lock", dead_pid())
    watches = [f"{{path: {locks}, depth: 3}}", f"{{path: {locks}/sub, {keys}}}"]
    assert judged(scratch, *watches[::order]) == expected


def test_as_deep_as_it_reaches(scratch, locks):
    for name in ("sub/2/a.lock", "sub/2/3/a.lock"):
        put(locks / name, dead_pid())
    assert judged(scratch, f"{{path: {locks}, depth: 9}}", f"{{path: {locks}/sub, depth: 2, format: flock}}") == [
        "locks/sub/2/3/a.lock reaped owner-exited",
        "locks/sub/2/a.lock kept kernel-managed",
    ]


@pytest.mark.parametrize("alias", ["symlink", pytest.param("bind mount", marks=pytest.mark.root)])
def test_and_the_first_of_equals(scratch, locks, alias, daemon):
    lock = put(locks / "a.lock", dead_pid())
    if alias == "symlink":
        (scratch / "alias").symlink_to("locks")
    else:
        run("mount", "--mkdir", "--bind", locks, scratch / "alias", check=True)
    watches = [f"{{path: {scratch}/alias, format: flock}}", str(locks)]
    assert judged(scratch, *watches) == ["alias/a.lock kept kernel-managed"]
    running = daemon("-c", scratch / "r.yaml")
    put(lock, dead_pid())
    stays(lock.exists, running.says_again(scratch / "alias/a.lock", "kept kernel-managed"))
    running.stop()
    assert judged(scratch, *watches[::-1]) == ["locks/a.lock reaped owner-exited"]


def test_a_watched_directory_is_never_a_lock(scratch, locks):
    (locks / "app.lock").mkdir()
    assert judged(scratch, f"{{path: {locks}, ttl: 1ms}}", f"{locks}/app.lock") == []
    for command in (["explain"], ["clear", "--force", "--yes"]):
        done = reaper(*command, locks / "app.lock", "-c", scratch / "r.yaml")
        assert (done.returncode, "is a watched directory" in done.stderr) == (1, True)


def link(path, target, uid):
    path.parent.mkdir(exist_ok=True)
    path.symlink_to(target)
    os.lchown(path, uid, uid)
    return path


@pytest.mark.root
@pytest.mark.parametrize("way", ["the watch", "a parent", "behind a link of root's", "to a sticky directory"])
def test_a_users_symlink_leads_root_to_nothing_of_anothers(scratch, locks, way):
    lock = put(locks / "a.lock", dead_pid())
    watch = link(scratch / "home/watch", scratch if way == "a parent" else locks, ALICE)
    watch = {"a parent": watch / "locks"}.get(way, watch)
    if "root's" in way:
        watch = link(scratch / "roots", "home/watch", 0)
    locks.chmod(0o1777 if "sticky" in way else 0o755)
    done = reaper("--once", "-w", watch)
    assert (done.returncode, f"a symlink of uid {ALICE}" in done.stderr) == (1, True)
    assert reaper("clear", "-y", watch / "a.lock").returncode == 1
    assert lock.exists()


@pytest.mark.root
def test_nor_does_one_that_replaces_the_watch_of_a_running_daemon(scratch, locks, daemon):
    watch = put(scratch / "home/watch/x").parent
    running = daemon("-w", watch, "--interval", "50ms")
    lock = put(locks / "a.lock", dead_pid())
    watch.rename(scratch / "home/old")
    link(scratch / "home/new", locks, ALICE).rename(watch)
    until(lambda: "a symlink of uid" in running.log())
    assert lock.exists()


@pytest.mark.root
@pytest.mark.parametrize(("link_uid", "directory_uid"), [(0, BOB), (ALICE, ALICE)])
def test_roots_links_work_and_so_do_a_users_to_their_own_directory(scratch, locks, link_uid, directory_uid):
    put(locks / "a.lock", dead_pid())
    os.chown(locks, directory_uid, directory_uid)
    assert sweep(link(scratch / "var/lock", "../locks", link_uid)) == {"a.lock": "reaped owner-exited"}


@pytest.mark.root
@pytest.mark.parametrize("fault", ["file", "directory", "symlink", "target", "mode"])
def test_root_refuses_a_drop_in_that_another_user_controls(scratch, locks, fault):
    put(locks / "a.lock", dead_pid())
    text, config = f"watch: [{{path: {locks}, on_reap: [touch, {locks}/ran]}}]", put(scratch / "r.yaml")
    drop_in = scratch / "reaper.d/a.yaml"
    if fault in ("symlink", "target"):
        link(drop_in, put(scratch / "real", text, uid=ALICE * (fault == "target")), ALICE * (fault == "symlink"))
    else:
        put(drop_in, text, uid=ALICE * (fault == "file")).chmod(0o666 if fault == "mode" else 0o644)
        os.chown(drop_in.parent, ALICE * (fault == "directory"), 0)
    done = reaper("--once", "-c", config)
    assert (done.returncode, "could then act as root" in done.stderr, names(locks)) == (2, True, ["a.lock"])


@pytest.mark.root
@pytest.mark.parametrize("target", ["../locks", "x" * 300, "watch"])
def test_nor_can_a_users_symlink_stop_another_watch(scratch, locks, target):
    put(locks / "a.lock", dead_pid())
    watch = link(scratch / "home/watch", target, ALICE)
    assert judged(scratch, f"{{path: {watch}, format: flock}}", str(locks)) == ["locks/a.lock reaped owner-exited"]
