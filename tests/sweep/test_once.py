import json
import os
import sys

import pytest
from support import (
    ALICE,
    HOST,
    REAPER,
    ROOT,
    as_user,
    dead_pid,
    later,
    logged_reaps,
    names,
    put,
    reaper,
    run,
    sweep,
    tree,
)


def on_a_terminal(*arguments):
    return run("script", "-qec", " ".join(map(str, [*REAPER, *arguments])), "/dev/null").stdout


def test_it_prints_a_line_per_reap_and_nothing_on_a_quiet_sweep(locks):
    pid = dead_pid()
    put(locks / "dead.lock", pid)
    put(locks / "live.lock", os.getpid())
    done = reaper("--once", "-w", locks, check=True)
    assert done.stdout.startswith(f"reaped  {locks}/dead.lock  owner {pid} on {HOST} exited")
    assert done.stdout.count("\n") == 1
    again = reaper("--once", "-w", locks, check=True)
    assert (again.stdout, again.stderr, names(locks)) == ("", "", ["live.lock"])


def test_a_terminal_also_learns_what_was_kept_and_what_matched_nothing(locks):
    put(locks / "empty.lock")
    put(locks / "notes.txt")
    shown = on_a_terminal("--once", "-w", locks)
    assert f"kept  {locks}/empty.lock  empty file. Next step: if jobs flock it, it blocks nobody" in shown
    assert "1 other entry matched no pattern" in shown
    assert on_a_terminal("--once", "--quiet", "-w", locks) == ""


def test_json_has_every_field_with_null_for_the_unknown(locks):
    put(locks / "a.lock", "web9:7")
    put(locks / "b.lock")
    first, second = map(json.loads, reaper("--once", "--json", "-w", locks, command=later(100)).stdout.splitlines())
    assert 100 <= first.pop("age") < 130
    assert "web9" in first.pop("message")
    expected = {"action": "kept", "reason": "foreign-host", "format": "host-pid", "pid": 7, "host": "web9"}
    assert first == {"path": f"{locks}/a.lock", **expected}
    assert (second["format"], second["pid"], second["host"]) == (None, None, None)


def test_a_dry_run_decides_alike_and_writes_nothing(scratch, locks):
    put(locks / "a.lock", f"{HOST}:{dead_pid()}")
    put(locks / ".reaper.claim/junk")
    before = tree(scratch)
    flags = ["--shared", "true", "--metrics-file", scratch / "m.prom", "--on-reap", f"touch {scratch}/hook"]
    assert sweep(locks, "--dry-run", *flags) == {"a.lock": "would-reap owner-exited"}
    assert tree(scratch) == before


def test_patterns_depth_and_the_first_rule_that_fits(scratch, locks):
    for name in (".lock", "keep-a.lock", "x.txt", "sub/b.pid", "sub/deep/c.pid", "keep-sub/d.pid", "in.lock/e.lock"):
        put(locks / name, dead_pid())
    put(locks / "dry.lock", dead_pid())
    config = f"watch:\n- {{path: {locks}, match: dry.*, dry_run: yes}}\n- {{path: {locks}/, depth: 2, exclude: keep-*}}"
    done = reaper("--once", "--json", "-c", put(scratch / "r.yaml", config), check=True)
    judged = {os.path.relpath(o["path"], locks): o["action"] for o in map(json.loads, done.stdout.splitlines())}
    assert judged == {".lock": "reaped", "sub/b.pid": "reaped", "in.lock": "kept", "dry.lock": "would-reap"}


@pytest.mark.parametrize("where", ["locks", "locks/sub", "."])
def test_a_pause_file_keeps_everything(scratch, locks, where):
    lock, config = (
        put(locks / "sub/a.lock", dead_pid()),
        put(scratch / "r.yaml", f"watch: [{{path: {locks}, depth: 2}}]"),
    )
    pause = put(scratch / where / "PAUSE")
    assert json.loads(reaper("--once", "--json", "-c", config).stdout)["reason"] == "paused"
    pause.unlink()
    reaper("--once", "-c", config, check=True)
    assert not lock.exists()


def test_a_config_error_exits_2_before_anything_is_touched(scratch, locks):
    lock = put(locks / "a.lock", dead_pid())
    config = put(scratch / "r.yaml", f"watch:\n  - {locks}\n  - path: /x\n    tll: 1m\n")
    for mode in (["--once"], [], ["check"], ["status"]):
        done = reaper(*mode, "-c", config)
        assert (done.returncode, done.stderr) == (2, f"reaper: {config}:4: tll: unknown key; did you mean ttl?\n")
    assert lock.exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--once", "-w", "/x", "--ttl", "soon"], "not a duration"),
        (["--once", "-w", "/x", "--format", "regex:("], "not a valid regex"),
        (["--once", "-c", "/x", "--ttl", "1m"], "--ttl needs -w"),
        (["--once", "-c", "/x", "-w", "/y"], "not allowed with"),
        (["--once", "-c", "/nonexistent.yaml"], "No such file"),
        (["--once", "-c", "/dev/null"], "nothing to watch"),
        (["--once", "-w", ""], "empty"),
        (["--onec"], "did you mean --once?"),
        (["staus"], "did you mean status?"),
    ],
)
def test_bad_usage(arguments, message):
    done = reaper(*arguments)
    assert done.returncode == 2
    assert message in done.stderr


def test_version_and_help():
    assert reaper("--version").stdout.startswith("reaper 0.")
    shown = reaper("--once", "--help", check=True).stdout
    assert ("examples:" in shown, "--ownerless-ttl" in shown) == (True, True)


def test_a_missing_watch_fails_alone(scratch, locks):
    put(locks / "a.lock", dead_pid())
    done = reaper("--once", "-w", scratch / "missing", "-w", locks)
    assert (done.returncode, names(locks)) == (1, [])
    assert f"{scratch}/missing: no such directory" in done.stderr


@pytest.mark.root
def test_an_unreadable_lock_fails_alone(locks, installed):
    locks.chmod(0o777)
    put(locks / "a.lock", dead_pid()).chmod(0o600)
    put(locks / "b.lock", dead_pid())
    result = sweep(locks, command=as_user(ALICE) + installed, status=1)
    assert result == {"a.lock": "failed error", "b.lock": "reaped owner-exited"}


@pytest.mark.root
def test_a_hung_mount_is_given_up_on_alone(locks, hung_mount):
    put(locks / "a.lock", dead_pid())
    done = reaper("--once", "--timeout", "2s", "-w", hung_mount, "-w", locks)
    assert (done.returncode, names(locks)) == (1, [])
    assert f"{hung_mount}: no answer for 2s" in done.stderr


def test_without_a_journal_it_says_so_once_and_logs_to_standard_error(locks):
    odd = [b"a\nb.lock", b"\x1b[2J.lock", b"\xff.lock", b"x" * 250 + b".lock"]
    for name in odd:
        put(locks / os.fsdecode(name), dead_pid())
    done = reaper("--once", "-w", locks, check=True)
    assert names(locks) == []
    assert done.stderr.count("the journal was not reached") == 1
    assert len(logged_reaps(done.stderr)) == len(done.stdout.splitlines()) == len(odd)
    assert all(line.isprintable() for line in (done.stdout + done.stderr).split("\n"))


def test_a_reap_that_cannot_be_logged_is_logged_by_the_next_sweep(locks):
    put(locks / "a.lock", dead_pid())
    assert run("sh", "-c", '"$@" 2>/dev/full', "sh", *REAPER, "--once", "-w", locks).returncode == 1
    assert [reap["LOCK"] for reap in logged_reaps(reaper("--once", "-w", locks).stderr)] == [f"{locks}/a.lock"]


def test_it_never_imports_watchdog(locks):
    put(locks / "a.lock", dead_pid())
    imports = run(sys.executable, "-X", "importtime", "-m", "reaper", "--once", "-w", locks, check=True).stderr
    assert "reaper.sweep.walk" in imports
    assert "watchdog" not in imports


def test_the_cron_example_runs_as_written(locks):
    line = (ROOT / "config/reaper.cron").read_text().splitlines()[-1]
    put(locks / "a.lock", dead_pid())
    reaper(*line.replace("/srv/app/locks", str(locks)).split()[7:], check=True)
    assert names(locks) == []
