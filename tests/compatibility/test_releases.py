"""The last release and this code on one directory, as while hosts are upgraded one by one."""

import json
import os
import re
import signal
import sys
import time
from importlib import import_module

import pytest
from support import (
    REAPER,
    RELEASE_DIRECTORY,
    RELEASE_PYTHON,
    RELEASE_VERSION,
    RELEASED_REAPER,
    SINGLETON,
    dead_pid,
    gone,
    is_running,
    later,
    logged_reaps,
    names,
    put,
    reaper,
    run,
    stays,
    sweep,
    until,
)
from support.creators import records
from support.jobs import end
from support.processes import kill, stat_of

NEW = [sys.executable]
pytestmark = pytest.mark.host
both_ways = pytest.mark.parametrize(
    ("one", "other"), [(RELEASE_PYTHON, NEW), (NEW, RELEASE_PYTHON)], ids=["release first", "release second"]
)


def command(python):
    return [*python, "-m", "reaper"]


def on_host(name, python):
    return ["unshare", "--uts", "sh", "-c", f'hostname {name}; exec "$@"', "sh", *command(python)]


def with_fault(python, step, fault):
    script = f"""import signal, reaper.cli; from reaper.removal.slot import Slot
def faulty(*arguments, real=Slot.{step}):
    print("reached", flush=True); signal.raise_signal({int(fault)})
    return real(*arguments)
Slot.{step} = faulty; reaper.cli.main()"""
    return [*python, "-c", script]


def test_the_old_one_is_not_this_code():
    said = run(*RELEASE_PYTHON, "-c", "import reaper; print(reaper.__version__, reaper.__file__)", check=True).stdout
    assert said.startswith(f"{RELEASE_VERSION} {RELEASE_DIRECTORY}/")


@both_ways
def test_locks(one, other, locks, spawn, scratch, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(scratch))
    lock = locks / "a.lock"
    contend = [*command(other), "run", "--lock", lock, "--busy-exit", "9", "--", "true"]
    wrapper = spawn(*command(one), "run", "--lock", lock, "--", "sh", "-c", "sleep 600 & echo $!; wait", ready=True)
    assert (run(*contend).returncode, sweep(locks, command=command(other))) == (9, {"a.lock": "kept owner-alive"})
    said = json.loads(lock.read_text())
    for pid in (wrapper.pid, said["keeper_pid"], said["pid"]):
        kill(pid)
        until(lambda pid=pid: not is_running(pid))
    assert run(*contend).returncode == 9  # the job's child works on
    kill(wrapper.said)
    until(lambda: not is_running(wrapper.said))
    done = run(*contend, check=True)
    assert ([reap["REASON"] for reap in logged_reaps(done.stderr)], names(locks)) == (["owner-exited"], [])


@both_ways
def test_hold(one, other, locks, spawn):
    script = f"import reaper\nwith reaper.hold('{locks}/a.lock'): print('in', flush=True); input()"
    holder = spawn(*one, "-c", script, ready=True)
    assert run(*command(other), "run", "--lock", locks / "a.lock", "--busy-exit", "9", "--", "true").returncode == 9
    holder.kill()
    holder.wait()
    assert run(*other, "-c", script, input="\n", check=True).stdout == "in\n"


@pytest.mark.root
@both_ways
def test_beacons(one, other, locks):
    rule = ["--ttl", "1ms", "--if-alive", "keep"]
    sweep(locks, *rule, "--shared", "true", command=on_host("web1", one))
    put(locks / "live.lock", f"web1:{os.getpid()}")
    put(locks / "down.lock", "web3:7")
    expected = {"live.lock": "kept overdue", "down.lock": "reaped expired"}
    assert sweep(locks, *rule, command=on_host("web2", other)) == expected
    assert "other rules" not in reaper("--once", "-w", locks, *rule, command=on_host("web2", other)).stderr
    assert "web1 has other rules" in reaper("--once", "-w", locks, command=on_host("web2", other)).stderr


@both_ways
def test_a_claim_is_waited_for(one, other, locks, spawn, daemon, scratch):
    lock = put(locks / "a.lock", dead_pid())
    frozen = spawn(*with_fault(one, "receive", signal.SIGSTOP), "--once", "-w", locks, ready=True)
    until(lambda: stat_of(frozen.pid)[0] == "T")
    (slot,) = (locks / ".reaper.claim").iterdir()
    metrics = put(scratch / "m.prom")
    os.utime(slot)  # it counts as abandoned once it has not changed for 10 s
    daemon("-w", locks, "--metrics-file", metrics, command=command(other))
    stays(
        lambda: lock.exists() and os.utime(slot) is None,
        lambda: f'reaper_locks{{watch="{locks}",state="stale"}} 1' in metrics.read_text(),
    )
    frozen.kill()
    until(lambda: names(locks) == [])


@both_ways
@pytest.mark.parametrize("name", ["a.lock", "a.lock/pid"])
def test_a_crashed_removal_is_finished(one, other, locks, name):
    put(locks / name, dead_pid())
    assert run(*with_fault(one, "settle", signal.SIGKILL), "--once", "-w", locks).stdout == "reached\n"
    assert names(locks) == [".reaper.claim"]
    (reap,) = logged_reaps(reaper("--once", "-w", locks, command=command(other), check=True).stderr)
    assert (reap["LOCK"], reap["RECOVERED"], names(locks)) == (f"{locks}/a.lock", "1", [])


@pytest.mark.root
@both_ways
def test_creator_records(one, other, locks, spawn, daemon):
    running = daemon("-w", locks, "--owner", "creator", "--shared", "true", command=command(one))
    job = spawn("php", "-r", "fclose(fopen($argv[1], 'xb')); sleep(600);", locks / SINGLETON)
    until(lambda: "pid" in records(locks).get(SINGLETON, ()))
    running.stop()
    next(locks.glob(".reaper.host.*")).unlink()
    assert sweep(locks, "--owner", "creator", command=command(other)) == {SINGLETON: "kept owner-alive"}
    job.kill()
    job.wait()
    assert sweep(locks, "--owner", "creator", command=command(other)) == {SINGLETON: "reaped owner-exited"}
    assert names(locks) == []


def test_the_old_one_leaves_a_flock_record_alone(locks, spawn):
    spawn("flock", locks / "a.lock", "sh", "-c", f"echo $$ > {locks}/a.lock; echo in; sleep 600", ready=True)
    assert sweep(locks) == sweep(locks, "--match", "*", command=RELEASED_REAPER) == {"a.lock": "kept held"}
    assert names(locks) == [".reaper.flock.a.lock", "a.lock"]


@both_ways
def test_flock_records(one, other, locks, spawn):
    job = spawn(
        "flock", "-F", locks / "a.lock", "sh", "-c", f"echo $$ > {locks}/a.lock; echo in; read line", ready=True
    )
    assert sweep(locks, command=command(one)) == {"a.lock": "kept held"}
    job.communicate("\n")
    assert sweep(locks, command=command(other)) == {"a.lock": "kept kernel-managed"}
    reaper("clear", "-fy", locks / "a.lock", command=command(other), check=True)
    assert names(locks) == []


@both_ways
def test_job_records(one, other, locks):
    job = ["run", "--lock", locks / "a.lock", "--min-interval", "1h", "--expect-every", "1ms", "--", "echo", "ran"]
    assert [reaper(*job, command=command(python), check=True).stdout for python in (one, other)] == ["ran\n", ""]
    said = json.loads(reaper("status", "--json", "-w", locks, command=command(other)).stdout)
    assert (said["reason"], said["exit_status"], said["last_success"] <= time.time()) == ("overdue", 0, True)


@both_ways
def test_counts_of_reaps(one, other, locks):
    def crash_and_sweep(python):
        put(locks / "a.lock", dead_pid())
        return sweep(locks, "--max-reaps", "2/1h", command=command(python))["a.lock"]

    assert list(map(crash_and_sweep, (one, other, one))) == ["reaped owner-exited"] * 2 + ["kept crash-loop"]


@both_ways
@pytest.mark.parametrize("target", ["", "a.lock"])
def test_pauses(one, other, locks, target):
    put(locks / "a.lock", dead_pid())
    reaper("pause", locks / target, "--for", "2h", command=command(one), check=True)
    assert sweep(locks, command=command(other)) == {"a.lock": "kept paused"}
    afterwards = [*other, *later(7300)[1:]]
    assert (sweep(locks, command=afterwards), names(locks)) == ({"a.lock": "reaped owner-exited"}, [])


@both_ways
def test_one_of_them_runs_before_reap(one, other, locks, scratch, spawn):
    put(locks / "a.lock", dead_pid())
    began = put(scratch / "began")
    flags = ["--before-reap", f"sh -c 'echo >> {began}; until [ -e {scratch}/go ]; do sleep 0.02; done'"]
    first = spawn(*command(one), "--once", "-w", locks, *flags)
    until(began.read_text)
    assert sweep(locks, *flags, command=command(other)) == {"a.lock": "kept preparing"}
    put(scratch / "go")
    assert (first.wait(60), began.read_text(), names(locks)) == (0, "\n", [])


def test_three_daemons_reap_each_lock_once(locks, daemon):
    daemons = [daemon("-w", locks, command=command(python)) for python in (RELEASE_PYTHON, RELEASE_PYTHON, NEW)]
    for lock in [put(locks / f"{number}.lock", dead_pid()) for number in range(200)]:
        gone(lock)
    until(lambda: names(locks) == [])  # a claim goes after its last entry is logged
    assert ([each.process.poll() for each in daemons], daemons[-1].stop()) == ([None] * 3, 0)
    reaps = [reap for each in daemons for reap in logged_reaps(each.log())]
    assert (len({reap["ID"] for reap in reaps}), len(reaps)) == (200, 200)


def what_programs_rely_on(python, directory, commands):
    def said(*arguments):
        return reaper(*arguments, command=command(python))

    found = set(run(*python, "-c", "import reaper; print(*reaper.__all__)", check=True).stdout.split())
    for name in ([], *([each] for each in commands)):
        found |= {
            (*name, flag)
            for flag in re.findall(r"(?<![\w-])--?[a-z][a-z-]*", said(*(name or ["--once"]), "--help").stdout)
        }
    put(directory / "dead.lock", dead_pid())
    put(directory / "foreign.lock", "elsewhere:7")
    found |= {("health", said("status", "--health", "-w", directory).returncode)}
    for name in (["status"], ["--once", "--metrics-file", directory / "m.prom"]):
        done = said(*name, "--json", "-w", directory)
        for each in map(json.loads, done.stdout.splitlines()):
            found |= {(name[0], done.returncode, each["action"], each["reason"], k, type(v)) for k, v in each.items()}
    found |= set(logged_reaps(done.stderr)[0])
    return found | set(re.findall(r"(?m)^reaper_\S+", (directory / "m.prom").read_text().replace(str(directory), "")))


def test_flags_fields_metrics_and_names_are_all_still_there(scratch):
    commands = set(re.findall(r"(?m)^ +reaper ([a-z|]+) ", reaper("--help", command=RELEASED_REAPER).stdout))
    commands = sorted(each for listed in commands for each in listed.split("|"))
    released = what_programs_rely_on(RELEASE_PYTHON, scratch / "old", commands)
    assert (len(commands) >= 5, len(released) > 150) == (True, True)
    parsers = {name: import_module(f"reaper.cli.{name}").parser() for name in commands}
    accepted = {(name, flag) for name in commands for flag in parsers[name]._option_string_actions}  # not all in --help
    assert released - what_programs_rely_on(NEW, scratch / "new", commands) - accepted == set()


@pytest.mark.host
def test_the_old_one_waits_for_the_last_child_of_a_run_that_was_killed(locks, spawn, scratch):
    command = [*REAPER, "run", "--lock", locks / "a.lock", "--", "sh", "-c", "sleep 600 & echo $!; wait"]
    wrapper = spawn(*command, ready=True, env=os.environ | {"TMPDIR": str(scratch)})
    said = json.loads((locks / "a.lock").read_text())
    end(wrapper.pid, said["keeper_pid"], said["pid"])
    assert sweep(locks, command=RELEASED_REAPER)["a.lock"].startswith("kept")
