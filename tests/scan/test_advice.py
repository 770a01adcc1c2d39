"""Locks from public reports: each is found, and what the reaper says of it works."""

import json
import os
import shutil
import sys

import pytest
from support import HOST, dead_pid, later, names, put, reaper, run, sweep, under, until
from support.admin import commands_in, follow, paste, scan, suggested
from support.containers import as_pid, container, end
from support.marks import long_after

from reaper.config.files import load

pytestmark = pytest.mark.host
TWO_DAYS = 2 * 86400


def explained(lock, *flags):
    return reaper("explain", lock, *flags, check=True).stdout.partition("Next:")[2].splitlines()[0].strip()


@pytest.mark.parametrize(
    "take", ["mkdir a.lock", "touch a.lock", "date +%s > a.lock", "date > a.lock", "echo hi > a.lock"]
)
def test_a_crashed_job_without_an_owner_fails_health_under_the_suggested_config(locks, scratch, take):
    run("sh", "-c", f"{take}; kill -9 $$", cwd=locks)
    config = suggested(locks, scratch / "r.yaml")
    assert "#owner: creator" in config.read_text()
    if take.startswith("touch"):  # it may as well be an idle flock file, so the warning is only offered
        assert reaper("status", "--health", "-c", config, command=later(TWO_DAYS)).returncode == 0
        put(config, config.read_text().replace("#warn_after", "warn_after"))
    assert reaper("status", "--health", "-c", config).returncode == 0
    assert "1 stuck lock" in reaper("status", "--health", "-c", config, command=later(TWO_DAYS)).stdout


@pytest.mark.parametrize("content", long_after(2, ["prose", "", "0", "far:7", "1", 1700000000, None]))
def test_every_command_gives_the_same_step_and_checks_before_force(locks, scratch, content):
    lock = put(locks / "a.lock", content or "") if content is not None else put(locks / "a.lock/data", "x").parent
    config = put(scratch / "r.yaml", f"watch: [{{path: {locks}, warn_after: 1ms}}]")
    step = scan(locks, "-c", config)["a.lock"]["next_step"]
    assert (
        explained(lock, "-c", config)
        == json.loads(reaper("status", "--json", "-c", config).stdout)["next_step"]
        == step
    )
    assert reaper("status", "-c", config).stdout.splitlines()[-1].strip() in (
        *step.split("`"),
        f"reaper explain {lock} -c {config}",
    )
    for said in (reaper("--once", "-c", config), under(lock, "-c", config, "true")):
        assert step in said.stdout + said.stderr
    assert step.index("`ps ") < step.index("--force" if content is not None else "`rm ")
    follow(step, "no such job")
    assert not lock.exists()


def test_force_is_not_offered_beside_a_process_that_uses_it(locks, spawn):
    user = spawn("sh", "-c", "exec 9> open.lock; echo in; exec sleep 600", cwd=locks, ready=True)
    put(locks / f"named.{user.pid}.lock")
    steps = [each["next_step"] for each in scan(locks).values()]
    assert [(step.startswith(f"none while process {user.pid} "), "force" in step) for step in steps] == [
        (True, False)
    ] * 2


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("backup.sh", "#!/bin/sh\ntar c /"),
        ("backup.sh", "tar c /"),
        ("notes.txt", "milk"),
        ("big.lock", "x\n" * 900),
        ("src/a", ""),
    ],
)
def test_what_is_no_lock_is_called_so(locks, name, content):
    put(locks / name, content)
    assert explained(locks / name.partition("/")[0]) == "none: this is not a lock"
    assert "force" not in reaper("clear", "--yes", locks / name.partition("/")[0]).stderr


def test_gits_lock(scratch, spawn):
    run("git", "init", "-q", scratch / "r", check=True)
    git_directory = scratch / "r/.git"
    lock = put(git_directory / "config.lock", "[core]\n\tbare = false\n" * 9)
    git = spawn("git", "-C", scratch / "r", "hash-object", "--stdin")
    until(lambda: os.readlink(f"/proc/{git.pid}/cwd") == str(scratch / "r"))
    steps = {scan(git_directory)[lock.name]["next_step"], explained(lock), explained(lock, "-w", git_directory)}
    assert [(f"git (PID {git.pid})" in step, "force" in step) for step in steps] == [(True, False)] * len(steps)
    assert "in-use" in reaper("explain", lock).stdout
    config = suggested(git_directory, scratch / "r.yaml", with_the_offers=True)
    reaper("--once", "-c", config, command=later(700), check=True)
    assert lock.exists()
    git.communicate()
    assert "on every host; if that job is not running" in explained(lock, "-w", git_directory, "--shared", "true")
    reaper("--once", "-c", config, command=later(700), check=True)
    assert not lock.exists()
    follow(scan(put(lock, "[core]").parent)[lock.name]["next_step"], "hash-object")
    run("git", "-C", scratch / "r", "config", "a.b", "c", check=True)


@pytest.mark.root
@pytest.mark.parametrize("content", ["pod-a:1", "far.example:1", "pod-a:43"])
def test_a_lock_of_a_pod_that_has_gone_is_reported_although_others_have_its_pid(locks, scratch, spawn, content):
    run("mount", "-t", "tmpfs", "tmpfs", locks, check=True)
    container(spawn, as_pid(43, ":"), before=f"umount {locks}")
    put(locks / "a.lock", content)
    for flags in ([], ["--ttl", "1d", "--if-alive", "keep"]):
        assert reaper("status", "--health", "-w", locks, *flags, command=later(TWO_DAYS)).returncode == 1
    config = suggested(locks, scratch / "r.yaml", with_the_offers=True)
    reaper("--once", "-c", config, command=later(TWO_DAYS), check=True)
    assert names(locks) == []


@pytest.mark.root
@pytest.mark.parametrize(("content", "offer"), [("4321", "in this very container"), ("pod-a:4321", "`if_alive: reap`")])
def test_a_sidecar_reports_what_it_cannot_see_and_says_what_its_offer_promises(locks, content, offer):
    put(locks / "a.lock", content)
    sidecar = ["unshare", "--pid", "--fork", "--mount-proc", *later(TWO_DAYS)]
    assert reaper("status", "--health", "-w", locks, command=sidecar).returncode == 1
    assert offer in json.loads(reaper("scan", "--json", locks, command=sidecar).stdout)["next_step"]


@pytest.mark.root
@pytest.mark.parametrize("pid", [1, 43])
def test_a_containers_pid_file(locks, scratch, spawn, pid):
    run("mount", "-t", "tmpfs", "tmpfs", locks, check=True)
    script = f"echo $$ > {locks}/server.pid"
    container(spawn, ":" if pid == 1 else as_pid(pid, ":"), before=f"umount {locks}")
    box = container(spawn, script if pid == 1 else as_pid(pid, script))
    step = scan(locks)["server.pid"]["next_step"]
    assert ("`shared: false`" in step, "ttl" in step) == (True, False)
    config = suggested(locks, scratch / "r.yaml", with_the_offers=True)
    reaper("--once", "-c", config, command=later(TWO_DAYS), check=True)
    assert names(locks) == ["server.pid"]
    end(box)
    assert reaper("status", "--health", "-w", locks, command=later(TWO_DAYS)).returncode == 1
    reaper("--once", "-c", config, check=True)
    assert names(locks) == []


@pytest.mark.parametrize(
    ("name", "content"),
    [("celerybeat.pid", "1\n"), ("celerybeat.pid", "{}\n"), (".gnupg/pubring.kbx.lock", "        17\nbuilder\n"),
     (".gnupg/pubring.kbx.lock", "{}\n0123456789ab\n"),
     ("mysql.sock.lock", ""), ("mysqlx.sock.lock", "X{}\n"),
     ("a\tb.lock", "{}"), ("it's\n\\\udcff.lock", "{}"), ("00LOCK-name/name/DESCRIPTION", "old"),
     ("postmaster.pid", "")],
)  # fmt: skip
def test_the_step_frees_it(locks, name, content):
    put(locks / name, content.format(dead_pid()))
    ((path, found),) = scan(locks).items()
    follow(found["next_step"], "no such job")
    assert not os.path.lexists(locks / path)


def test_a_directory_with_notes_and_no_pid_gets_no_time_limit(locks):
    put(locks / "a.lock/owner", "backup")
    assert "ttl" not in scan(locks)["a.lock"]["next_step"]


def test_a_wildcard_in_a_directorys_name_stays_a_name(locks, scratch):
    put(locks / "*/a.lock", dead_pid())
    put(locks / "**/a.lock", dead_pid())
    config = suggested(locks, scratch / "r.yaml")
    shutil.rmtree(locks / "*")
    other = put(locks / "other/a.lock", dead_pid())
    reaper("--once", "-c", config, check=True)
    assert (other.exists(), names(locks / "**")) == (True, [])


def test_the_step_keeps_the_flags_by_which_it_is_stale(locks):
    lock = put(locks / "a.lock", "prose")
    (command,) = commands_in(explained(lock, "-w", locks, "--format", "marker", "--ttl", "1ms"))
    assert (paste(command).returncode, lock.exists()) == (0, False)


def test_explain_in_another_directory_names_the_watched_locks(locks, scratch):
    config = put(scratch / "r.yaml", f"watch: [{{path: {locks}, depth: 2}}]")
    both = put(locks / "a.lock", "prose"), put(locks / "more/a.lock", "prose")
    done = reaper("explain", "./a.lock", "-c", config, cwd=scratch)
    assert (done.returncode, done.stderr.partition("did you mean ")[2]) == (1, f"{both[0]} or {both[1]}?\n")
    assert "blocks nothing" in reaper("explain", "b.lock", "-c", config, cwd=scratch).stderr


def test_a_php_fpm_worker(locks, scratch, spawn):
    server = shutil.copy(shutil.which("perl"), scratch / "php-fpm8.2")
    master = spawn(server, "-e", '$| = 1; if (!fork) { print "$$\\n" } sleep 600', ready=True)
    put(locks / "fpm.pid", master.pid)
    put(locks / "request.lock", master.said)
    found = scan(locks)
    assert found["fpm.pid"]["next_step"].startswith("none")
    assert "php-fpm8.2 worker, which outlives its request" in found["request.lock"]["next_step"]
    assert "long-held lock" in reaper("status", "--health", "-w", locks, command=later(TWO_DAYS)).stdout
    reaper("--once", "-c", suggested(locks, scratch / "r.yaml", with_the_offers=True), command=later(3700), check=True)
    assert names(locks) == ["fpm.pid"]


def test_a_machine_id_is_no_host_name(locks):
    ours = f"from reaper.linux import machine; machine.machine_id = lambda: '{'ab' * 16}'; import reaper.__main__"
    put(locks / "here.lk", f"{dead_pid()}\n{'AB' * 16}\n")
    put(locks / "there.lk", f"{dead_pid()}\n{'cd' * 16}\n")
    found = scan(locks, command=[sys.executable, "-c", ours])
    assert [(found[name]["host"], found[name]["reason"]) for name in sorted(found)] == [
        (None, "owner-exited"),
        (None, "owner-unknown"),
    ]
    assert set(sweep(locks, "--match", "*", "--shared", "false").values()) == {"reaped owner-exited"}


@pytest.mark.parametrize("name", ["tmp/sync.py", "app/tmp/sync", "app/sync.sh"])
def test_a_pid_under_an_odd_name(locks, name):
    put(locks / name, dead_pid())
    assert scan(locks)[name]["next_step"].startswith("only its content looks like a lock; if it is one, `reaper clear")


@pytest.mark.parametrize("name", ["zlib-1.2.11.lock", "gcc-12.2.310.lock", "job-2026-12-28.lock", "worker-3.lock"])
def test_a_number_in_a_name_that_is_no_pid(locks, name):
    put(locks / name)
    assert scan(locks)[name]["pid"] is None


def test_a_place_for_locks_is_not_held_by_a_file_in_it(locks, spawn):
    spawn("flock", put(locks / "lock/job"), "sh", "-c", "echo in; exec sleep 600", ready=True)
    assert list(scan(locks)) == ["lock/job"]


def test_an_overdue_job(locks):
    under(locks / "late.lock", "--expect-every", "1ms", "true")
    under(locks / "fine.lock", "--expect-every", "1h", "true")
    assert {name: each["reason"] for name, each in scan(locks).items()} == {"late.lock": "overdue"}
    assert "NOT STARTED" in reaper("scan", locks).stdout


@pytest.mark.parametrize(
    ("today", "tomorrow"),
    [(".batch_20261228.lock", ".batch_20261229.lock"), ("a-2026-12-28T01:00.pid", "a-2027-01-01T02:30.pid"),
     ("worker3[x].lock", "worker12[x].lock"), ("2026-12-28/a.lock", "2026-12-29/a.lock")],
)  # fmt: skip
def test_the_suggested_rule_covers_tomorrows_name(locks, scratch, today, tomorrow):
    lock = put(locks / today, dead_pid())
    config = suggested(locks, scratch / "r.yaml")
    later_one, other = put(locks / tomorrow, dead_pid()), put(locks / "other.lock", dead_pid())
    reaper("--once", "-c", config, check=True)
    assert [each.exists() for each in (lock, later_one, other)] == [False, False, True]


def test_a_suggestion_with_nothing_in_it_loads(locks, scratch):
    config = suggested(locks, scratch / "r.yaml")
    for command in ("--once", "status", "check"):
        reaper(command, "-c", config, check=True)
    assert "watches nothing" in reaper("status", "--health", "-c", config).stdout


def letters(number):
    return "".join(chr(ord("g") + int(digit)) for digit in str(number))


@pytest.mark.long
@pytest.mark.parametrize("layout", ["{}.lock", "{}/a.lock", "{0}/{0}.lock"])
def test_so_does_one_for_7000_locks(locks, scratch, layout):
    owner = f"{HOST}:{os.getpid()}"
    paths = [put(locks / layout.format(letters(number)), owner) for number in range(7000)]
    (watch,) = load(str(suggested(locks, scratch / "r.yaml"))).watches
    depth = layout.count("/") + 1
    assert all(any(rule.fits(path.name) and rule.depth == depth for rule in watch.rules) for path in paths)
