import os
import signal

import pytest
from support import is_running, put, reaper, run, sweep, until

pytestmark = pytest.mark.host
GIT = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com"]
RULE = ["--format", "git", "--ttl", "1ms", "--depth", "4"]
WAITING_EDITOR = os.environ | {"GIT_EDITOR": "echo in; sleep 600; :"}


@pytest.fixture
def repository(scratch):
    put(scratch / "main/file", "one")
    for command in (["init"], ["add", "."], ["commit", "-m", "one"], ["worktree", "add", "../tree"]):
        run(*GIT, *command, cwd=scratch / "main", check=True)
    return scratch / "main"


@pytest.mark.parametrize(("tree", "lock"), [("main", ".git/index.lock"), ("tree", ".git/worktrees/tree/index.lock")])
def test_a_lock_stays_while_commit_waits_in_its_editor(repository, spawn, tree, lock):
    work = put(repository.parent / tree / "file", "two").parent
    commit = spawn(*GIT, "commit", "-a", cwd=work, env=WAITING_EDITOR, ready=True)
    assert sweep(repository, *RULE) == {lock: "kept in-use"}
    os.killpg(commit.pid, signal.SIGKILL)
    until(lambda: not is_running(commit.pid))
    assert run(*GIT, "commit", "-am", "two", cwd=work).returncode != 0
    assert sweep(repository, *RULE[2:]) == {lock: "kept unrecognised"}
    assert sweep(repository, "--format", "git", "--depth", "4") == {lock: "kept owner-unknown"}
    assert sweep(repository, *RULE, "--shared", "true") == {lock: "kept in-use"}
    assert sweep(repository, *RULE) == {lock: "reaped expired"}
    run(*GIT, "commit", "-am", "two", cwd=work, check=True)


@pytest.mark.parametrize("way", ["worktree", "flag", "environment", "another repository"])
def test_git_counts_wherever_it_was_started(repository, spawn, scratch, way):
    run("git", "init", scratch / "other", check=True)
    flags = [f"--git-dir={repository}/.git"] * (way == "flag")
    environment = os.environ | ({"GIT_DIR": "../main/.git"} if way == "environment" else {})
    git = spawn(
        "git",
        *flags,
        "cat-file",
        "--batch-check",
        cwd=scratch / ("tree" if way == "worktree" else "other"),
        env=environment,
    )
    print("HEAD", file=git.stdin, flush=True)
    git.stdout.readline()
    put(repository / ".git/index.lock", b"DIRC" * 100_000)
    assert sweep(repository / ".git", *RULE) == {"index.lock": "reaped expired" if "another" in way else "kept in-use"}


def test_packed_refs_new_goes_with_its_lock_and_the_work_tree_is_not_gits(repository):
    put(repository / ".git/packed-refs.lock")
    companion = put(repository / ".git/packed-refs.new")
    put(repository / "mine.lock")
    assert sweep(repository, *RULE) == {".git/packed-refs.lock": "reaped expired", "mine.lock": "kept unrecognised"}
    assert not companion.exists()
    run("git", "pack-refs", "--all", cwd=repository, check=True)


@pytest.mark.parametrize("way", ["flags", "environment", "discovered", "core.worktree"])
def test_git_that_has_changed_to_a_detached_work_tree(repository, spawn, scratch, way):
    work = put(scratch / "deep/er/file", "two").parent
    if way == "core.worktree":
        run("git", "config", "core.worktree", work, cwd=repository, check=True)
    flags = {"flags": ["--git-dir=.git", "--work-tree", work], "discovered": [f"--work-tree={work}"]}.get(way, [])
    environment = WAITING_EDITOR | ({"GIT_DIR": ".git", "GIT_WORK_TREE": str(work)} if way == "environment" else {})
    spawn(*GIT, *flags, "commit", "-a", cwd=repository, env=environment, ready=True)
    assert sweep(repository / ".git", *RULE) == {"index.lock": "kept in-use"}


def test_an_empty_lock_of_gits_is_not_taken_for_a_marker(repository, spawn):
    git = spawn("git", "update-ref", "--stdin", cwd=repository)
    print("start\ndelete refs/heads/tree\nprepare", file=git.stdin, flush=True)
    assert [git.stdout.readline() for _ in range(2)] == ["start: ok\n", "prepare: ok\n"]
    assert "`--format git`" in reaper("explain", repository / ".git/refs/heads/tree.lock").stdout
    assert set(sweep(repository, *RULE[2:], "--format", "marker").values()) == {"kept in-use"}
