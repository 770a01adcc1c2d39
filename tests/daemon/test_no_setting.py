"""With only a path in the rule, the daemon frees a lock that names nobody, and nothing that only looks like one."""

import json
import os
import re
import signal
import sys
import time
from functools import partial
from pathlib import Path

import pytest
from support import (
    ALICE,
    BOB,
    REAPER,
    as_user,
    claim_of_a_crashed_reaper,
    gone,
    logged_reaps,
    names,
    put,
    reaper,
    run,
    stays,
    sweep,
    until,
    wait_until_older,
)
from support.admin import follow
from support.boots import PAST_THE_SLACK, booted
from support.creators import records
from support.held_up import waiting_in
from support.jobs import Job, end
from support.processes import kill

from reaper.state import known_locks

pytestmark = [pytest.mark.root, pytest.mark.host, pytest.mark.machine]
WAYS = {
    "touch": "touch $L",
    "mkdir": "mkdir $L",
    "date": "date > $L",
    "redirection": ": > $L",
    "noclobber": "(set -C; : > $L)",
    "notes": "mkdir $L; date > $L/started",
    "helper-script": "sh -c 'touch $L; :'",
}
A_LAUNCHER_THAT_STAYS = ["sh", "-c", 'sh "$0"; exec sleep 600']


def script(lock, code, launcher=()):
    return run(*launcher, "sh", "-c", code, env=os.environ | {"L": str(lock)}, start_new_session=True)


def is_known(lock, uid=None):
    return known_locks.look_up(str(lock), uid) is not None


def teach(lock, take="touch $L"):
    """One ordinary run."""
    script(lock, f"{take}; sleep .05; rm -r $L; :")
    until(lambda: is_known(lock))


def start(spawn, running, lock, code, **options):
    job = Job(spawn, lock, code, **options)
    until(lock.exists)  # a `$!` lock is written after its work has started
    running.keeps(lock, "owner-alive", 0)
    return job


def crash(job):
    os.killpg(job.process.pid, signal.SIGKILL)


def status(locks, *flags):
    shown = reaper("status", "--json", "-w", locks, *flags).stdout
    return {os.path.basename(each["path"]): each for each in map(json.loads, shown.splitlines())}


def test_after_one_ordinary_run_a_crash_frees_it_but_only_once_the_whole_job_has_ended(daemon, spawn, locks):
    running = daemon("-w", locks)
    jobs = []
    for name, take in WAYS.items():
        teach(locks / f"{name}.lock", take)
        code = f"{take}; $W; rm -r $L"
        jobs.append(start(spawn, running, locks / f"{name}.lock", code, launcher=A_LAUNCHER_THAT_STAYS))
    assert names(locks) == sorted(job.lock.name for job in jobs)  # nothing of ours
    shown = status(locks)["touch.lock"]
    assert re.fullmatch(r"none: the job that made it \(sh\) is running, as process \d+", shown["next_step"])
    for job in jobs:
        end(status_pid(job.lock))
    for job in jobs:
        running.keeps(job.lock, "children-running", 0)
    assert set(sweep(locks).values()) == {"kept children-running"}
    end(*(job.work for job in jobs))
    until(lambda: names(locks) == [] and not records(locks))
    assert "problem" not in running.log() and "stuck" not in running.log()


def status_pid(lock):
    return records(lock.parent)[lock.name]["job_pid"]


@pytest.mark.parametrize("take", ["touch $L", "date > $L"])
def test_a_failure_frees_it_like_a_kill(daemon, locks, take):
    daemon("-w", locks)
    teach(locks / "a.lock", take)
    script(locks / "a.lock", f"set -e; {take}; sleep .05; false; rm $L")
    gone(locks / "a.lock")


def test_an_empty_directory_with_a_locks_name_and_a_declared_marker_need_no_ordinary_run(daemon, locks, scratch):
    rules = f"{{path: {locks}, match: '*.flag', format: marker}}, {{path: {locks}}}"
    daemon("-c", put(scratch / "r.yaml", f"watch: [{rules}]"))
    script(locks / "a.lock", "mkdir $L; kill -9 $$")
    script(locks / "a.flag", "touch $L; exit 3")
    until(lambda: names(locks) == [])


def test_a_marker_that_was_made_once_stays_and_its_crash_is_reported_with_a_step_that_works(daemon, spawn, locks):
    running = daemon("-w", locks)
    crash(start(spawn, running, locks / "install.lock", "touch $L; $W"))
    running.keeps(locks / "install.lock", "ambiguous", 0)
    until(lambda: "install.lock is stuck" in running.log())
    assert "no run has been seen to remove this file" in running.log()
    assert sweep(locks, "--ttl", "1ms") == {"install.lock": "kept ambiguous"}
    assert reaper("status", "--health", "-w", locks).returncode == 1
    follow(status(locks)["install.lock"]["next_step"], "no such job")
    assert names(locks) == []


def test_what_a_successful_job_leaves_stays_and_is_an_alarm_only_if_it_is_a_lock(daemon, locks):
    running = daemon("-w", locks)
    script(locks / "install.lock", "touch $L; sleep .05; :")
    until(lambda: "install.lock: its job finished, and left it behind; it may be no lock" in running.log())
    assert reaper("status", "--health", "-w", locks).returncode == 0
    teach(locks / "a.lock")
    script(locks / "a.lock", "touch $L; sleep .05; :")
    until(lambda: "a.lock is stuck" in running.log())
    assert sweep(locks) == {"a.lock": "kept owner-unknown", "install.lock": "kept owner-unknown"}


@pytest.mark.parametrize("is_learned", [True, False])
def test_a_lock_that_was_handed_to_a_service_stays_whatever_becomes_of_the_launcher(daemon, spawn, locks, is_learned):
    running = daemon("-w", locks)
    if is_learned:
        teach(locks / "a.lock", "mkdir $L")
    job = Job(spawn, locks / "a.lock", "mkdir $L; sleep .05; echo $$", A_LAUNCHER_THAT_STAYS)
    until(lambda: records(locks).get("a.lock", {}).get("job_holder_runs") is False)
    crash(job)
    running.keeps(job.lock, "owner-unknown")


def test_a_name_that_one_job_makes_and_another_removes_is_not_learned(daemon, spawn, locks):
    running = daemon("-w", locks)
    first = start(spawn, running, locks / "maintenance.lock", "touch $L; $W")
    script(first.lock, "rm $L")
    script(first.lock, "rm -f $L; touch $L; sleep .05; :")
    script(first.lock, f"{sys.executable} -c \"import os; os.unlink('$L'); open('$L', 'w')\"")
    teach(locks / "later.lock")
    assert not is_known(first.lock)


def test_in_a_sticky_directory_one_user_teaches_nothing_about_anothers_file(daemon, spawn, locks):
    locks.chmod(0o1777)
    running = daemon("-w", locks)
    script(locks / "install.lock", "touch $L; sleep .2; rm $L; :", as_user(BOB))
    until(lambda: is_known(locks / "install.lock", BOB))
    script(locks / "install.lock", "touch $L; sleep .1; kill -9 $$", as_user(ALICE))
    running.keeps(locks / "install.lock", "ambiguous")


def test_a_lock_that_another_job_has_taken_over_does_not_go_with_its_creator(daemon, spawn, locks):
    running = daemon("-w", locks)
    teach(locks / "a.lock")
    first = start(spawn, running, locks / "a.lock", "touch $L; $W")
    Job(spawn, first.lock, "touch $L; $W")
    crash(first)
    running.keeps(first.lock, "owner-unknown")


@pytest.mark.parametrize("restarts", [False, True])
def test_nor_does_one_that_another_job_of_the_same_script_has_taken_over(daemon, spawn, locks, restarts):
    running = daemon("-w", locks)
    teach(locks / "a.lock")
    job = "sh -c 'touch $L; echo $$; exec sleep 600'"
    runner = start(spawn, running, locks / "a.lock", f"{job} & read go; {job}; :")
    print(file=runner.process.stdin, flush=True)
    assert int(runner.process.stdout.readline()) != runner.work
    until(lambda: records(locks).get("a.lock", {}).get("changed") == runner.lock.stat().st_ctime_ns / 1e9)
    if restarts:
        running.stop()
        running = daemon("-w", locks)
    end(runner.work)
    running.keeps(runner.lock, "owner-alive")
    crash(runner)
    gone(runner.lock)


def test_the_run_before_it_in_the_same_script_is_not_taken_for_another_job(daemon, spawn, locks):
    running = daemon("-w", locks)
    teach(locks / "a.lock")
    runs = "sh -c 'touch $L; echo $$; read go; touch $L; rm $L'; sh -c 'touch $L; echo $$; exec sleep 600'"
    runner = start(spawn, running, locks / "a.lock", f"{runs}; read never")
    until(lambda: records(locks).get("a.lock", {}).get("job_pid") == runner.work)
    running.process.send_signal(signal.SIGSTOP)
    print(file=runner.process.stdin, flush=True)
    second = int(runner.process.stdout.readline())
    running.process.send_signal(signal.SIGCONT)
    until(lambda: records(locks).get("a.lock", {}).get("job_pid") == second)
    end(second)
    gone(runner.lock)


@pytest.mark.parametrize("helper", ["false", "sh -c 'sleep 1.2; exit 1'", "sh -c 'kill -9 $$'"])
def test_what_another_job_has_taught_does_not_make_a_failed_helper_the_owner(daemon, spawn, locks, helper):
    lock = locks / "a.lock"
    running = daemon("-w", locks)
    teach(lock, take=": > $L")
    job = spawn("sh", "-c", f"(exec {helper} > {lock}); echo in; read line", ready=True)
    running.keeps(lock, "owner-alive")
    job.kill()
    gone(lock)


def test_its_own_jobs_heartbeat_does_not_take_it_over(daemon, spawn, locks):
    running = daemon("-w", locks)
    teach(locks / "a.lock")
    crash(start(spawn, running, locks / "a.lock", "touch $L; sleep .05; touch $L; date >> $L; $W"))
    gone(locks / "a.lock")


def test_flock_files_stay_and_are_quiet_however_their_jobs_end(daemon, spawn, locks):
    running = daemon("-w", locks)
    script(locks / "short.lock", "flock -n $L true; :")
    script(locks / "failing.lock", "flock -n $L false")
    script(locks / "in-a-script.lock", "exec 9>$L; flock -n 9; exit 1")
    script(locks / "deleted.lock", "exec 9>$L; flock -n 9; sleep .5; rm $L")
    for name in ("killed.lock", "deleted.lock"):
        job = Job(spawn, locks / name, "exec 9>$L; flock -n 9; $W")
        until(lambda job=job: is_known(job.lock))
        crash(job)
    for name in names(locks):
        running.keeps(locks / name, "ambiguous", 0)
    assert (len(names(locks)), reaper("status", "--health", "-w", locks).returncode) == (5, 0)
    assert "stuck" not in running.log()


def test_a_worker_of_a_service_is_no_owner(daemon, spawn, locks):
    running = daemon("-w", locks)
    work = f"os.mkdir('{locks}/own.lock'); os.system('mkdir {locks}/helper.lock; echo in; sleep 600')"
    service = spawn(sys.executable, "-c", f"import os\nif os.fork(): os.wait()\nelse: {work}", ready=True)
    for name in ("own.lock", "helper.lock"):
        running.keeps(locks / name, "owner-unknown", 0)
    os.killpg(service.pid, signal.SIGKILL)
    for name in ("own.lock", "helper.lock"):
        running.keeps(locks / name, "owner-unknown", 0.2)


def test_after_lost_events_it_stays_and_is_reported(daemon, spawn, locks):
    running = daemon("-w", locks)
    job = start(spawn, running, locks / "a.lock", "mkdir $L; $W")
    running.process.send_signal(signal.SIGSTOP)
    for number in range(17_000):
        os.mknod(locks / f"{number}.txt")
    running.process.send_signal(signal.SIGCONT)
    crash(job)
    until(lambda: "a.lock is stuck" in running.log())
    running.keeps(job.lock, "owner-unknown", 0)


@pytest.mark.long
def test_what_was_learned_outlasts_a_restart_and_a_reboot(daemon, spawn, locks):
    running = daemon("-w", locks)
    teach(locks / "a.lock")
    job = start(spawn, running, locks / "a.lock", "touch $L; $W")
    running.stop()
    running = daemon("-w", locks)
    crash(job)
    gone(job.lock)
    running.stop()
    put(locks / "a.lock")
    wait_until_older(put(locks / "install.lock"), PAST_THE_SLACK)
    after_a_reboot = partial(sweep, locks, "--shared", "false", command=booted(":"))  # that boot is a container's
    assert after_a_reboot("--owner", "content")["a.lock"] == "kept ambiguous"
    assert after_a_reboot() == {"a.lock": "reaped rebooted", "install.lock": "kept ambiguous"}


def test_a_watch_that_a_reload_adds_works_and_owner_content_opts_out(daemon, locks, scratch):
    config = put(scratch / "r.yaml", "watch: []")
    running = daemon("-c", config)
    config.write_text(f"watch: [{{path: {locks}, match: out.lock, owner: content}}, {locks}]")
    running.reload()
    gone(put(locks / "canary.pid", run("sh", "-c", "echo $$").stdout))
    script(locks / "out.lock", "mkdir $L; kill -9 $$")
    script(locks / "in.lock", "mkdir $L; kill -9 $$")
    gone(locks / "in.lock")
    running.keeps(locks / "out.lock", "owner-unknown", 0)


def test_no_thread_and_no_hook_has_the_right_that_fanotify_needs(daemon, locks, scratch):
    running = daemon("-w", locks, "--on-reap", f"cp /proc/self/status {scratch}/hook")
    script(locks / "a.lock", "mkdir $L; kill -9 $$")
    until(lambda: (scratch / "hook").exists() and "CapAmb" in (scratch / "hook").read_text())
    files = [scratch / "hook", *Path(f"/proc/{running.process.pid}/task").glob("*/status")]
    said = run("grep", "-hs", "^Cap", *files).stdout  # which passes over a thread that ends meanwhile
    sets = [int(each, 16) for each in re.findall(r"Cap\w+:\s(\w+)", said)]
    assert (len(sets) > 20, any(each & 1 << 21 for each in sets)) == (True, False)
    assert "learns from fanotify who makes each lock" in reaper("check", "-w", locks).stdout


def test_without_fanotify_nothing_changes_and_check_says_what_is_missed(daemon, locks):
    running = daemon("-w", locks, command=["setpriv", "--bounding-set=-sys_admin", *REAPER])
    script(locks / "a.lock", "mkdir $L; kill -9 $$")
    running.keeps(locks / "a.lock", "owner-unknown")
    said = reaper("check", "-w", locks).stdout
    assert (said.count("a crashed `touch` or `mkdir` lock stays"), "creator" in running.log()) == (1, False)


NAMES_ITS_CHILD = "$W & echo $! > $L; wait; echo more; sleep 600; rm $L"


def test_a_lock_that_names_a_child_lasts_as_long_as_its_script_if_the_child_has_exited(daemon, spawn, locks, scratch):
    running = daemon("-w", locks)
    work = f"sh -c 'echo $$; until [ -e {scratch}/go ]; do sleep .01; done'"
    jobs = [
        Job(spawn, locks / "echo.lock", NAMES_ITS_CHILD.replace("$W", work)),
        Job(spawn, locks / "tee.lock", NAMES_ITS_CHILD.replace("$W", work).replace("> $L", "| tee $L >/dev/null")),
        Job(spawn, locks / "brief.lock", "echo $$; sleep .003 & echo $! > $L; wait; echo more; sleep 600; rm $L"),
    ]
    until(lambda: len(records(locks)) == 3)
    put(scratch / "go")
    for job in jobs:
        assert job.process.stdout.readline() == "more\n"
        until(lambda job=job: records(locks)[job.lock.name]["child_has_exited"])
        running.keeps(job.lock, "owner-alive", 0.1)
    assert set(sweep(locks).values()) == {"kept owner-alive"}
    for job in jobs:
        end(records(locks)[job.lock.name]["script"][0])
        running.keeps(job.lock, "children-running", 0)
        crash(job)
        gone(job.lock)


FLOODS = {  # before the lock is written, and after it
    "short locks": [
        f"seq -f %g.lock {span} | xargs -n 500 sh -c 'touch $@; rm $@' sh" for span in ("9900", "10000 10200")
    ],
    "a busy lock": ["for n in $(seq 150); do touch busy.lock; done"] * 2,
}


@pytest.mark.parametrize("flood", FLOODS)
def test_it_lasts_as_long_as_its_script_although_other_locks_have_flooded_the_daemon(
    daemon, spawn, locks, scratch, flood
):
    hold_up = scratch / "hold-up"
    daemon("-w", locks, command=waiting_in("history_recorder.HistoryRecorder.do_what_is_due", hold_up))
    put(hold_up)
    put(locks / "wake.lock", os.getpid())
    until(lambda: hold_up.stat().st_size)
    before, after = FLOODS[flood]
    run("sh", "-ec", before, cwd=locks, check=True)
    work = f"sh -c 'echo $$; until [ -e {scratch}/go ]; do sleep .01; done'"
    job = Job(spawn, locks / "a.lock", NAMES_ITS_CHILD.replace("$W", work))
    assert job.owner == job.work
    run("sh", "-ec", after, cwd=locks, check=True)
    time.sleep(0.3)  # for the events to be read, of which nothing shows while the worker waits
    hold_up.unlink()
    until(lambda: "a.lock" in records(locks))
    put(scratch / "go")
    until(lambda: records(locks).get("a.lock", {}).get("child_has_exited"))
    assert sweep(locks)["a.lock"] == "kept owner-alive"


def test_that_script_does_not_own_a_lock_that_another_job_has_written_over_unheard(daemon, spawn, locks):
    """The daemon does not ask who wrote a lock if it comes to that more than 5 s late."""
    running = daemon("-w", locks)
    first = start(spawn, running, locks / "a.lock", NAMES_ITS_CHILD.replace("$W", "sh -c 'echo $$; sleep .3'"))
    until(lambda: records(locks).get("a.lock", {}).get("child_has_exited"))
    running.process.send_signal(signal.SIGSTOP)
    Job(spawn, first.lock, "echo $$ > $L; $W")
    wait_until_older(first.lock, 5.1)
    crash(first)
    resumed = time.monotonic()
    running.process.send_signal(signal.SIGCONT)
    until(lambda: running.outcomes(first.lock, since=resumed))
    running.keeps(first.lock, "owner-alive")


def test_a_late_reap_of_its_predecessor_does_not_cost_it_that_script(daemon, spawn, locks, scratch):
    claim = claim_of_a_crashed_reaper(scratch / "other/a.lock")
    running = daemon("-w", locks)
    work = f"sh -c 'echo $$; until [ -e {scratch}/go ]; do sleep .01; done'"
    job = start(spawn, running, locks / "a.lock", NAMES_ITS_CHILD.replace("$W", work))
    claim.rename(locks / ".reaper.claim")
    running.reload()
    until(lambda: logged_reaps(running.log()))
    put(scratch / "go")
    assert job.process.stdout.readline() == "more\n"
    stays(job.lock.exists, running.says_again(job.lock, "kept owner-alive"))


def test_it_goes_at_once_if_the_child_was_killed_or_was_dead_already(daemon, spawn, locks):
    running = daemon("-w", locks)
    job = start(spawn, running, locks / "killed.lock", NAMES_ITS_CHILD)
    until(lambda: records(locks))
    kill(job.work)
    gone(job.lock)
    Job(spawn, locks / "dead.lock", "sleep .05 & wait; echo $! > $L; $W")
    gone(locks / "dead.lock")


@pytest.mark.parametrize("earlier", ["sh -c 'echo $$ > $L; rm $L'", "echo 0 > $L; rm $L", "touch $L; mv $L $L.old"])
def test_a_job_that_wrote_its_own_pid_is_not_taken_for_a_child_that_was_named(daemon, spawn, locks, earlier):
    """The daemon hears of an earlier lock of that name and of this one in the same batch."""
    running = daemon("-w", locks)
    running.process.send_signal(signal.SIGSTOP)
    job = Job(spawn, locks / "a.lock", f"{earlier}; sh -c 'echo $$ > $L; sleep .1'; $W")
    running.process.send_signal(signal.SIGCONT)
    gone(job.lock)


def test_a_script_that_ends_before_its_child_does_not_take_the_lock_over(daemon, spawn, locks, scratch):
    running = daemon("-w", locks)
    child = f"until [ -e {scratch}/go ]; do sleep .01; done"
    job = start(spawn, running, locks / "a.lock", f"({child}) & echo $! > $L; $W & sleep .1")
    job.process.wait()
    put(scratch / "go")
    gone(job.lock)


def test_one_that_was_written_at_a_terminal_goes_with_the_child(daemon, spawn, locks):
    daemon("-w", locks)
    terminal, shells_end = os.openpty()
    take_it = "import fcntl, os, termios; fcntl.ioctl(0, termios.TIOCSCTTY); os.execvp('sh', ['sh', '-i'])"
    shell = spawn(sys.executable, "-c", take_it, stdin=shells_end, stderr=shells_end)
    os.write(terminal, f"sleep .3 & echo $! > {locks}/a.lock; echo in\n".encode())
    assert shell.stdout.readline() == "in\n"
    gone(locks / "a.lock")
    os.close(terminal)
    os.close(shells_end)
