"""With the kernel's process events, the daemon judges a job by its real family tree."""

import json
import os
import shlex
import signal
import sys
import time
from pathlib import Path

import pytest
from support import (
    REAPER,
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
from support.jobs import AS_CRON_DOES, BECOME_THE_WORK, LIKE_TINI, START_AN_AGENT, TAKE, Job, end, with_clone_parent
from support.marks import long_after
from support.processes import children_of, kill

pytestmark = [pytest.mark.root, pytest.mark.host, pytest.mark.machine]
NET_ADMIN = 1 << 12


def python(code):
    return "exec " + shlex.join([sys.executable, "-c", f"import os, subprocess, sys, threading, time\n{code}"])


WRITE_PID = "print(os.getpid(), file=open(os.environ['L'], 'w'))"
OUTLIVES = {
    "su -c": (f'{TAKE}; su -s /bin/sh nobody -c "exec $W"', AS_CRON_DOES),
    "setsid": (f"{TAKE}; setsid $W & wait", AS_CRON_DOES),
    "start_new_session": (
        python(f"{WRITE_PID}; subprocess.run(os.environ['W'].split(), start_new_session=True)"),
        AS_CRON_DOES,
    ),
    "from a thread": (
        python(
            f"{WRITE_PID}; start = lambda: subprocess.Popen(os.environ['W'].split(), start_new_session=True)\n"
            "threading.Thread(target=start).start(); time.sleep(600)"
        ),
        AS_CRON_DOES,
    ),
    "under tini -s": (f"{TAKE}; timeout 1h $W", [*LIKE_TINI, *AS_CRON_DOES]),
    "under reaper run": (f"{TAKE}; timeout 1h $W", [*REAPER, "run", "--lock", "outer", "--", *AS_CRON_DOES]),
}


@pytest.fixture(autouse=True)
def _in_scratch(scratch, monkeypatch):
    monkeypatch.chdir(scratch)


def kill_group(owner):
    assert kill(owner, 0)
    os.killpg(os.getpgid(owner), signal.SIGKILL)
    until(lambda: not is_running(owner))


def go_on(job):
    print(file=job.process.stdin, flush=True)


def stays_until_the_work_ends(running, job, grade="its child"):
    running.keeps(job.lock, "children-running", 0.1)
    until(lambda: grade in reaper("explain", job.lock).stdout)
    end(job.work)
    gone(job.lock)


@pytest.mark.parametrize("way", OUTLIVES)
def test_work_that_outlives_its_script(daemon, spawn, locks, way):
    running = daemon("-w", locks)
    script, launcher = OUTLIVES[way]
    running.process.send_signal(signal.SIGSTOP)  # so that it never sees the owner alive
    job = Job(spawn, locks / "a.lock", script, launcher)
    kill_group(job.owner) if way == "su -c" else end(job.owner)
    running.process.send_signal(signal.SIGCONT)
    stays_until_the_work_ends(running, job, "but its child")


@pytest.mark.parametrize("forks", [1, 2])
def test_a_program_that_writes_its_pid_and_becomes_a_daemon(daemon, spawn, locks, forks):
    running = daemon("-w", locks)
    leave = "os.fork() and os._exit(0)"
    job = Job(
        spawn,
        locks / "a.lock",
        python(f"{WRITE_PID}; {leave}; os.setsid(); {leave * (forks - 1) or 0}; {BECOME_THE_WORK}"),
    )
    stays_until_the_work_ends(running, job)


@pytest.mark.parametrize("owner_lives", ["a millisecond", "until it is killed"])
def test_a_container_is_followed_from_the_host(daemon, spawn, locks, owner_lives):
    running = daemon("-w", locks)
    # Its init starts jobs as busybox crond does, and numbers them like no process on the host.
    first = next(pid for pid in range(30_000, 999, -10) if not any(map(is_running, range(pid, pid + 10))))
    init = f"echo {first} > /proc/sys/kernel/ns_last_pid; exec {shlex.join([*LIKE_TINI, 'sh'])} $0"
    launcher = ["unshare", "--pid", "--fork", "--mount-proc", "--kill-child", "sh", "-c", init]
    is_brief = owner_lives == "a millisecond"
    running.process.send_signal(signal.SIGSTOP if is_brief else 0)
    job = Job(spawn, locks / "a.lock", f"{TAKE}; timeout 1h $W {'&' * is_brief}", launcher)
    (init,) = children_of(job.process.pid)
    if is_brief:
        until(lambda: run("ps", "-o", "comm=", "--ppid", init).stdout == "timeout\n")
        running.process.send_signal(signal.SIGCONT)
    else:
        running.keeps(job.lock, "owner-alive", 0)
        end(*children_of(init))
    running.keeps(job.lock, "children-running", 0.1)
    if not is_brief:  # else it is only a guess, in which a busy machine's other orphans may have a part
        until(lambda: "but its children" in reaper("explain", job.lock).stdout)
        end(init)
        gone(job.lock)


@pytest.mark.parametrize("start", long_after(1, ["setsid -f $W", 'su -s /bin/sh nobody -c "$W &"']))
def test_work_that_started_like_a_daemon_long_ago(daemon, spawn, locks, start):
    running = daemon("-w", locks)
    job = Job(spawn, locks / "a.lock", f"{TAKE}; {start}; exec sleep 600")
    time.sleep(1.5)
    end(job.owner)
    running.keeps(job.lock, "children-running", 0.1)
    until(lambda: "say `--children ignore`" in reaper("explain", job.lock, command=later(3700)).stdout)
    stays_until_the_work_ends(running, job, "but its child")


def test_an_agent_is_not_the_job(daemon, spawn, locks):
    daemon("-w", locks)
    job = Job(spawn, locks / "a.lock", f"{TAKE}; {START_AN_AGENT}; exec $W")
    end(job.owner)
    gone(job.lock)


def test_nor_is_the_guard_of_hold(daemon, spawn, locks):
    """Or the guards of two locks would keep each other's."""
    daemon("-w", locks)
    both = f"reaper.hold('{locks}/a.lock'), reaper.hold('{locks}/b.lock')"
    holds = f"import reaper\nwith {both}: print('in', flush=True); input()"
    end(spawn(sys.executable, "-c", holds, ready=True).pid)
    until(lambda: names(locks) == [])


NO_SHELL = [sys.executable, "-c", "import subprocess, sys; subprocess.Popen(['sh', sys.argv[1]]); input()"]
CLONES = {
    "below a shell that waits": (BECOME_THE_WORK, AS_CRON_DOES),
    "with a session of its own": (f"os.setsid(); {BECOME_THE_WORK}", ["sh", "-c", 'sh "$0"; exec sleep 600']),
    "in the owner's group": (BECOME_THE_WORK, ["sh"]),
    "that runs no other program": ("os.setsid(); print(os.getpid(), flush=True)", NO_SHELL),
}


@pytest.mark.parametrize("child", CLONES)
def test_a_child_that_was_made_with_clone_parent(daemon, spawn, locks, child):
    running = daemon("-w", locks)
    code, launcher = CLONES[child]
    job = Job(spawn, locks / "a.lock", with_clone_parent(code), launcher)
    end(job.owner)
    stays_until_the_work_ends(running, job)


@pytest.mark.parametrize("other", ["sleep 600 &", "sleep 600;", "(sleep 600; :) &"])
def test_but_another_job_of_the_same_shell_keeps_no_lock(daemon, spawn, locks, other):
    running = daemon("-w", locks)
    launcher = ["sh", "-c", f'sh "$0" & read go; {other} wait']
    job = Job(spawn, locks / "a.lock", python(f"{WRITE_PID}; {BECOME_THE_WORK}"), launcher)
    running.keeps(job.lock, "owner-alive", 0)
    go_on(job)
    until(lambda: len(children_of(job.process.pid)) == 2)
    end(job.owner)
    gone(job.lock)


def test_a_member_whose_first_thread_has_ended_still_counts(daemon, spawn, locks):
    running = daemon("-w", locks)
    rest = "threading.Thread(target=time.sleep, args=[600]).start(); print(os.getpid(), flush=True)"
    work = python(f"import ctypes; os.setsid(); {rest}; ctypes.CDLL(None).pthread_exit(0)")
    job = Job(spawn, locks / "a.lock", f"{TAKE}; ({work}) & wait")
    until(lambda: not is_running(job.work))  # it looks like a zombie
    end(job.owner)
    stays_until_the_work_ends(running, job)


@pytest.mark.parametrize("start", ["setsid", ""], ids=["a session each", "one session"])
def test_other_jobs_helpers_keep_no_lock(daemon, spawn, locks, scratch, start):
    running = daemon("-w", locks)
    job, other = put(scratch / "job", "echo $$ > $1; exec sleep 600"), put(scratch / "other", "nohup sleep 600 &")
    crowd = f"for n in $(seq 20); do {start} sh {job} {locks}/$n.lock & {start} sh {other} & done"
    spawn("sh", "-c", f"{crowd}; echo in; exec sleep 600", ready=True)
    owners = [
        int(until(lambda n=n: (locks / n).exists() and (locks / n).read_text()))
        for n in map("{}.lock".format, range(1, 21))
    ]
    end(*owners)
    until(lambda: len(logged_reaps(running.log())) == 20)
    until(lambda: names(locks) == [])  # a claim goes after its last entry is logged


@pytest.mark.alone
def test_every_command_agrees_with_the_daemon_that_the_job_runs(daemon, spawn, locks):
    running = daemon("-w", locks)
    job = Job(spawn, locks / "a.lock", f"{TAKE}; sleep .3; setsid $W & wait")  # after the daemon's looks at the owner
    end(job.owner)
    until(
        lambda: f"but its child {job.work} (sleep) is still running" in reaper("status", "--json", "-w", locks).stdout
    )
    running.process.send_signal(signal.SIGSTOP)
    assert f"`kill {job.work}`" in reaper("explain", job.lock).stdout
    assert sweep(locks) == {"a.lock": "kept children-running"}
    assert reaper("run", "--lock", job.lock, "--", "echo", "ran").stdout == ""
    assert "could run twice" in reaper("clear", "-y", job.lock).stderr
    end(job.work)
    assert sweep(locks) == {"a.lock": "reaped owner-exited"}


@pytest.mark.alone
def test_every_command_agrees_with_the_daemon_that_the_job_is_over(daemon, spawn, locks):
    put(locks / "PAUSE")
    running = daemon("-w", locks)
    launcher = ["sh", "-c", 'sh "$0" & read go; (sleep 600 &); echo left; exec sleep 600']
    job = Job(spawn, locks / "a.lock", f"{TAKE}; exec $W", launcher)
    print(file=job.process.stdin, flush=True)
    assert job.process.stdout.readline() == "left\n"
    end(job.owner)
    running.keeps(job.lock, "paused", 0)
    running.stop()
    (locks / "PAUSE").unlink()
    assert sweep(locks) == {"a.lock": "reaped owner-exited"}


@pytest.mark.parametrize("when", ["before the crash", "after the crash"])
def test_a_restart_forgets_no_child(daemon, spawn, locks, when):
    running = daemon("-w", locks)
    job = Job(spawn, locks / "a.lock", f"{TAKE}; sleep .3; setsid $W & wait")
    if when == "after the crash":
        end(job.owner)
        running.keeps(job.lock, "children-running", 0)
    running.stop()
    running = daemon("-w", locks)
    if when == "before the crash":
        running.keeps(job.lock, "owner-alive", 0)
        end(job.owner)
    stays_until_the_work_ends(running, job)


@pytest.mark.alone
def test_a_job_that_crashed_while_no_daemon_ran(daemon, spawn, locks):
    job = Job(spawn, locks / "a.lock", f"{TAKE}; setsid $W & wait")
    end(job.owner)
    stays_until_the_work_ends(daemon("-w", locks), job, "is possibly its child")


@pytest.mark.alone
@pytest.mark.parametrize("is_seen", [True, False])
def test_after_a_restart_it_follows_what_it_finds(daemon, spawn, locks, is_seen):
    """A surviving child hands the work on, and another job leaves a helper."""
    first = daemon("-w", locks) if is_seen else None
    job = Job(spawn, locks / "a.lock", f"{TAKE}; exec 3<&0; sh -c 'echo $$; read go <&3; setsid $W &' & wait")
    child = job.work
    end(job.owner)
    if first:
        first.keeps(job.lock, "children-running", 0)
        first.stop()
    running = daemon("-w", locks)
    running.keeps(job.lock, "children-running", 0)
    spawn("sh", "-c", "setsid sleep 600 &").wait()
    go_on(job)
    job.work = int(job.process.stdout.readline())
    until(lambda: not is_running(child))
    stays(job.lock.exists, running.says_again(job.lock, "kept children-running"))
    end(job.work)
    gone(job.lock)


def test_a_helper_whose_birth_it_saw_keeps_no_lock_of_an_older_job(daemon, spawn, locks):
    job = Job(spawn, locks / "a.lock", f"{TAKE}; exec $W")
    daemon("-w", locks).keeps(job.lock, "owner-alive", 0)
    spawn("sh", "-c", "setsid sleep 600 &").wait()
    end(job.owner)
    gone(job.lock)


@pytest.mark.alone
def test_a_daemon_that_was_frozen_until_it_would_forget_the_owner(daemon, spawn, locks):
    forgetful = "from reaper.linux import family_tree; family_tree.REMEMBERED = 100; import reaper.__main__"
    running = daemon("-w", locks, "--interval", "1s", command=[sys.executable, "-c", forgetful])
    running.process.send_signal(signal.SIGSTOP)
    job = Job(spawn, locks / "a.lock", f"{TAKE}; setsid $W & wait")
    end(job.owner)
    run("sh", "-c", "for n in $(seq 1000); do (:); done", check=True)
    running.process.send_signal(signal.SIGCONT)
    stays(job.lock.exists, lambda: "process events were lost" in running.log())
    end(job.work)
    gone(job.lock)


@pytest.mark.alone
@pytest.mark.long
def test_a_daemon_that_was_frozen_until_its_buffer_filled_says_so_and_guesses(daemon, spawn, locks):
    running = daemon("-w", locks, "--interval", "1s")
    job = Job(spawn, locks / "a.lock", f"{TAKE}; echo $$; read go; $W")
    running.keeps(job.lock, "owner-alive", 0)
    running.process.send_signal(signal.SIGSTOP)
    run(sys.executable, "-c", "import ctypes\nfor _ in range(300_000): ctypes.CDLL(None).prctl(15, b'x')", check=True)
    print(file=job.process.stdin, flush=True)
    job.work = int(job.process.stdout.readline())
    end(job.owner)
    running.process.send_signal(signal.SIGCONT)
    until(lambda: "process events were lost" in running.log())
    stays_until_the_work_ends(running, job, "is probably its child")


@pytest.mark.parametrize("rights", ["all", "-all,+net_admin,+dac_override"])
def test_neither_the_daemon_nor_a_hook_keeps_the_right_to_subscribe(daemon, locks, scratch, rights):
    hook = ["sh", "-c", f"cat /proc/self/status > {scratch}/new; mv {scratch}/new {scratch}/hook"]
    config = put(scratch / "reaper.yaml", f"watch: [{{path: {locks}, on_reap: {json.dumps(hook)}}}]")
    narrowed = [] if rights == "all" else [f"--bounding-set={rights}"]
    command = ["setpriv", *narrowed, "--inh-caps=+net_admin", "--ambient-caps=+net_admin", *REAPER]
    pid = daemon("-c", config, command=command).process.pid
    assert "follows the kernel's process events, so it knows" in reaper("check", "-c", config).stdout
    put(locks / "a.lock", dead_pid())
    until((scratch / "hook").exists)
    # grep and find pass over a thread or a descriptor that goes meanwhile, as those of the hook do.
    said = run("sh", "-c", f"grep -h ^Cap {scratch}/hook /proc/{pid}/task/*/status").stdout
    sets = [line.split() for line in said.splitlines()]
    assert said.count("CapEff") > 1
    assert {name for name, bits in sets if int(bits, 16) & NET_ADMIN} <= (set() if rights == "all" else {"CapBnd:"})
    network = "".join(Path("/proc/net", kind).read_text() for kind in ("tcp", "udp", "raw"))
    sockets = run("find", f"/proc/{pid}/fd", "-lname", "socket:*", "-printf", "%l ").stdout.split()
    assert sockets and not [each for each in sockets if f" {each[8:-1]} " in network]


@pytest.mark.parametrize(
    "place", ["setpriv --bounding-set=-net_admin", "unshare --net", "unshare --user --map-root-user"]
)
def test_without_the_events_the_daemon_works_and_check_says_why(daemon, locks, place):
    command = [*place.split(), *REAPER]
    running = daemon("-w", locks, command=command)
    gone(put(locks / "a.lock", dead_pid()))
    assert f"(process {running.process.pid}) follows" not in reaper("check", "-w", locks).stdout
    said = reaper("check", "-w", locks, command=command).stdout
    has_another_daemon = ") follows the kernel's" in said  # on a machine where the reaper is installed
    assert has_another_daemon or "that needs CAP_NET_ADMIN" in said
