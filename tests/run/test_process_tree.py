"""Every process that a job starts holds its lock, as it would hold that of flock(1)."""

import ctypes
import json
import os
import shlex
import signal
import time

import pytest
from support import (
    REAPER,
    dead_pid,
    gone,
    is_running,
    later,
    put,
    reaper,
    run,
    start_ticks,
    sweep,
    under,
    until,
    wait_for_heartbeats,
)
from support.jobs import end
from support.processes import children_of, kill, stat_of

WORK = "sh -c 'echo $$; exec sleep 600'"
PTRACE_SEIZE, PTRACE_INTERRUPT, PTRACE_DETACH = 0x4206, 0x4207, 17
ESCAPES = [
    f"timeout 600 {WORK}; :",
    f"setsid {WORK}; :",
    f"( setsid {WORK} & ); sleep 600",
    f"{shlex.join(REAPER)} run --lock $REAPER_LOCK.inner -- setsid {WORK}; :",
    pytest.param(f"su -s /bin/sh nobody -c {shlex.quote(WORK)}; :", marks=pytest.mark.root),
]


def is_busy(lock):
    return under(lock, "--busy-exit", "9", "--", "true").returncode == 9


@pytest.mark.parametrize("script", ESCAPES)
def test_the_lock_outlives_the_jobs_process_group(lock, start, script):
    wrapper = start(script, "--ttl", "5s")
    os.killpg(wrapper.pid, signal.SIGKILL)
    wrapper.wait()
    wait_for_heartbeats(lock, 1)
    assert is_busy(lock)
    kill(wrapper.said)
    gone(lock)


@pytest.mark.parametrize("script", ESCAPES)
@pytest.mark.parametrize("ending", ["timeout", "lost lock", "dead keeper"])
def test_all_of_it_is_stopped(lock, start, script, ending):
    limit = "10s" if "$REAPER_LOCK.inner" in script else "2s"  # a busy machine is slow to start the inner Python
    flags = ["--timeout", limit] if ending == "timeout" else []
    wrapper = start(script, "--kill-after", "200ms", *flags)
    if ending == "lost lock":
        lock.unlink()
    elif ending == "dead keeper":
        kill(json.loads(lock.read_text())["keeper_pid"])
    assert (wrapper.wait(20), is_running(wrapper.said)) == (124 if ending == "timeout" else 125, False)


def lose_the_keeper_and_the_main_process(wrapper, keeper, job):
    """The wrapper then kills the rest. Stopping it draws out the moment before it has done so."""
    kill(wrapper, signal.SIGSTOP)
    until(lambda: stat_of(wrapper)[0] == "T")
    end(keeper, job)


def names_the_stopped_holder(lock, pid):
    said = under(lock, "--", "true", command=later(2 * 3600)).stderr
    return f"process {pid}, which holds it, is stopped" in said and f"`kill -CONT {pid}`" in said


@pytest.mark.host
@pytest.mark.parametrize("script", [f"{WORK}; :", *ESCAPES])
def test_the_lock_stays_until_the_wrapper_has_ended_the_job_of_a_dead_keeper(lock, start, script):
    wrapper, said = start(script), json.loads(lock.read_text())
    lose_the_keeper_and_the_main_process(wrapper.pid, said["keeper_pid"], said["pid"])
    assert is_busy(lock)
    assert sweep(lock.parent)["job.lock"] == "kept owner-alive"
    assert names_the_stopped_holder(lock, wrapper.pid)
    kill(wrapper.pid, signal.SIGCONT)
    assert (wrapper.wait(20), is_running(wrapper.said)) == (125, False)
    assert not is_busy(lock)


@pytest.mark.root
@pytest.mark.host
def test_so_it_does_if_the_wrapper_is_the_first_process_of_a_container(lock, spawn):
    container = ["unshare", "--pid", "--fork", "--mount-proc", "--kill-child"]
    outside = spawn(*container, *REAPER, "run", "--lock", lock, "sh", "-c", f"{WORK}; :", ready=True)
    (wrapper,) = children_of(outside.pid)
    (keeper,) = filter(children_of, children_of(wrapper))
    lose_the_keeper_and_the_main_process(wrapper, keeper, *children_of(keeper))
    assert sweep(lock.parent) == {"job.lock": "kept owner-alive"}
    assert names_the_stopped_holder(lock, wrapper)
    # A later container may get the same namespace number, and has a first process too.
    said = json.loads(lock.read_text())
    lock.write_text(json.dumps(said | {"wrapper_start_ticks": said["wrapper_start_ticks"] - 1, "children": "ignore"}))
    assert sweep(lock.parent) == {"job.lock": "reaped owner-exited"}


@pytest.mark.host
def test_a_stopped_keeper_is_named(lock, spawn):
    keeper = spawn().pid
    kill(keeper, signal.SIGSTOP)
    until(lambda: stat_of(keeper)[0] == "T")
    put(lock, json.dumps({"pid": dead_pid(), "keeper_pid": keeper}))
    assert names_the_stopped_holder(lock, keeper)


@pytest.mark.host
@pytest.mark.parametrize("helper", ["keeper", "wrapper"])
def test_a_later_process_with_a_helpers_pid_does_not_keep_the_lock(lock, spawn, helper):
    other = spawn().pid
    for ticks, outcome in ((start_ticks(other), "kept owner-alive"), (start_ticks(other) - 1, "reaped owner-exited")):
        put(lock, json.dumps({"pid": dead_pid(), f"{helper}_pid": other, f"{helper}_start_ticks": ticks}))
        assert sweep(lock.parent) == {"job.lock": outcome}


def test_the_wrapper_kills_a_process_that_forks_and_exits_while_it_is_looked_for(lock, start, scratch):
    """Each of its generations has the flock, which is therefore free only when the last has gone."""
    hops = "$| = 1; print qq($$\\n); fork and exit for 1 .. 500; sleep 600"
    for _ in range(5):  # a single search does not always miss it
        wrapper = start(f"flock {scratch}/witness perl -e '{hops}'; sleep 600")
        kill(json.loads(lock.read_text())["keeper_pid"])
        assert wrapper.wait(60) == 125
        assert run("flock", "--nonblock", scratch / "witness", "true").returncode == 0
        lock.unlink()


def test_a_child_that_the_wrapper_inherited_is_not_the_jobs(lock, spawn):
    script = 'sleep 600 & export HELPER=$!; exec "$@"'
    wrapper = spawn(
        "sh", "-c", script, "sh", *REAPER, "run", "--lock", lock, "sh", "-c", "echo $HELPER; read x", ready=True
    )
    kill(json.loads(lock.read_text())["keeper_pid"])
    assert (wrapper.wait(20), is_running(wrapper.said)) == (125, True)


def test_a_helper_that_was_left_behind_is_reported(lock):
    helper = under(lock, "--", "sh", "-c", "setsid sleep 600 >/dev/null 2>&1 & echo $!", check=True).stdout.strip()
    done = under(lock, "--", "echo", "ran")
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (0, "", 1)
    assert f"its child {helper} (sleep) is still running; end that, or use `--children ignore`" in done.stderr
    assert f"held by {helper} (sleep), left by an earlier run" in reaper("status", "-w", lock.parent).stdout


def test_or_the_lock_ends_with_the_main_process(lock, start):
    script = "nohup sleep 600 >/dev/null 2>&1 & echo $!"
    helper = under(lock, "--children", "ignore", "--", "sh", "-c", script, check=True).stdout.strip()
    assert (lock.exists(), is_running(helper)) == (False, True)
    # Also for a reaper, after a crash.
    wrapper = start(f"{script}; wait", "--children", "ignore")
    said = json.loads(lock.read_text())
    for pid in (wrapper.pid, said["keeper_pid"], said["pid"]):
        kill(pid)
        until(lambda pid=pid: not is_running(pid))
    assert (sweep(lock.parent), is_running(wrapper.said)) == ({"job.lock": "reaped owner-exited"}, True)


def test_a_timeout_ends_the_work_that_was_left_but_no_daemon_and_the_run_is_a_success(lock, scratch):
    def job():
        return json.loads(reaper("status", "--json", "-w", lock.parent).stdout.splitlines()[-1])

    log, quietly = put(scratch / "log"), "</dev/null >/dev/null 2>&1"
    script = f"setsid sleep 600 {quietly} & echo $!; setsid sleep 600 100>&- {quietly} & echo $!"
    done = under(lock, "--timeout", "2s", "--expect-every", "1h", "--log", log, "--", "bash", "-c", script, check=True)
    success = until(job)["last_success"]
    finished = json.loads(until(lambda: log.read_text().splitlines()[1:])[0])
    assert (finished["exit_status"], finished["outcome"], "past its timeout" in finished["message"]) == (
        0,
        "exited",
        True,
    )
    assert [is_running(pid) for pid in done.stdout.split()] == [False, True]
    assert (job()["outcome"], job()["last_success"], success is None) == ("exited", success, False)


@pytest.mark.parametrize("stays_stopped", [False, True])
@pytest.mark.parametrize(("flags", "status"), [(["--ttl", "3s"], 125), (["--timeout", "2s"], 124)])
def test_the_wrapper_enforces_the_limits_if_the_keeper_is_stopped(lock, start, flags, status, stays_stopped):
    wrapper = start(f"trap '' TERM; {WORK}; :", "--kill-after", "200ms", *flags)
    keeper = json.loads(lock.read_text())["keeper_pid"]
    with lock.open() as pinned:
        if stays_stopped:  # as under a debugger, where CONT does nothing
            threads = [int(thread) for thread in os.listdir(f"/proc/{keeper}/task")]
            for request in (PTRACE_SEIZE, PTRACE_INTERRUPT):
                assert 0 in [ctypes.CDLL(None).ptrace(request, thread, 0, 0) for thread in threads]
        else:
            kill(keeper, signal.SIGSTOP)
        until(lambda: not is_running(wrapper.said))
        assert status == 124 or time.time() - os.fstat(pinned.fileno()).st_mtime < 3
    if stays_stopped:
        for thread in threads:
            ctypes.CDLL(None).ptrace(PTRACE_DETACH, thread, 0, 0)
    assert wrapper.wait(60) == status


def test_term_ends_a_run_whose_keeper_is_stopped(lock, start):
    wrapper = start(f"exec {WORK}")
    kill(json.loads(lock.read_text())["keeper_pid"], signal.SIGSTOP)
    wrapper.terminate()
    assert (wrapper.wait(60), lock.exists()) == (143, False)


@pytest.mark.host
def test_one_runs_job_is_no_orphan_that_could_keep_anothers_dead_lock(lock, spawn):
    running = f"{shlex.join(REAPER)} run --lock {lock}.other -- {WORK}"
    spawn("sh", "-c", f"sh -c 'echo $$ > {lock}'; {running}; :", ready=True)
    assert sweep(lock.parent) == {"job.lock": "reaped owner-exited"}


@pytest.mark.root
def test_in_a_pid_namespace_with_the_hosts_proc(lock, spawn):
    inside = ["unshare", "--pid", "--fork", "--kill-child", *REAPER]
    wrapper = spawn(
        *inside, "run", "--lock", lock, "--timeout", "2s", "--", "sh", "-c", f"setsid {WORK}; :", ready=True
    )
    assert sweep(lock.parent, "-n")["job.lock"].startswith("kept")
    assert wrapper.wait(20) == 124
