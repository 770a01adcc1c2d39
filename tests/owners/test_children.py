"""A dead owner's lock stays while a process of its job runs, and goes when the last one ends."""

import json
import os
import re
import signal
from pathlib import Path

import pytest
from support import (
    ALICE,
    REAPER,
    as_user,
    dead_pid,
    gone,
    is_running,
    later,
    logged_reaps,
    names,
    put,
    reaper,
    run,
    sweep,
    until,
)
from support.inprocess import sweep_here
from support.jobs import end
from support.processes import children_of

from reaper.linux import process_table, processes
from reaper.model import Config, Rule, Watch
from reaper.sweep.walk import Access, Sweep
from reaper.watches.tracked_locks import TrackedWatch

pytestmark = pytest.mark.host
WORK = "sh -c 'echo $$; exec sleep 600'"
KEPT, REAPED = {"a.lock": "kept children-running"}, {"a.lock": "reaped owner-exited"}
JOBS = {
    "plain": f"echo $$ > $L; {WORK}; rm $L",
    "piped": f"echo $$ > $L; {WORK} | cat; rm $L",
    "under timeout": f"echo $$ > $L; timeout 600 {WORK}; rm $L",
    "in the background": f"echo $$ > $L; nohup {WORK} & wait; rm $L",
    "started before the lock": f"{WORK} & echo $$ > $L; wait; rm $L",
    "in a subshell": f"( echo $$ > $L; {WORK}; rm $L ) & wait",
    "a directory": f"mkdir $L; echo $$ > $L/pid; {WORK}; rm -r $L",
    "PHP system()": """exec php -r 'file_put_contents($argv[1], getmypid()); system("echo $$; exec sleep 600");' $L""",
}
LAUNCHERS = {
    "as a session": ["sh", "-c", 'exec sh "$0"'],
    "as cron does": ["sh", "-c", 'sh "$0"; :'],
    "by a shell that stays": ["sh", "-c", 'sh "$0"; exec sleep 600'],
    "with job control": ["bash", "-c", 'set -m; sh "$0" & wait; exec sleep 600'],
}


@pytest.fixture
def start(spawn, locks, scratch):
    def start(script=JOBS["plain"], launcher="as cron does"):
        """Returns the PIDs of the owner and of its work."""
        lock = locks / "a.lock"
        job = spawn(*LAUNCHERS[launcher], put(scratch / "job", script), env=os.environ | {"L": str(lock)}, ready=True)
        owner = until(lambda: lock.exists() and (lock / "pid" if lock.is_dir() else lock).read_text())
        return int(owner), int(job.said)

    return start


@pytest.mark.parametrize("launcher", LAUNCHERS)
@pytest.mark.parametrize("job", JOBS)
def test_once(start, locks, job, launcher):
    owner, work = start(JOBS[job], launcher)
    end(owner, number=signal.SIGTERM)
    assert sweep_here(locks) == KEPT
    end(work)
    until(lambda: sweep_here(locks) in (REAPED, {}))  # a subshell removes the lock itself


@pytest.mark.parametrize("launcher", LAUNCHERS)
@pytest.mark.parametrize("job", ["plain", "under timeout"])
def test_the_daemon(start, locks, daemon, job, launcher):
    owner, work = start(JOBS[job], launcher)
    running = daemon("-w", locks)
    end(owner)
    running.keeps(locks / "a.lock", "children-running", 0.3)
    end(work)
    until(lambda: [reap["REASON"] for reap in logged_reaps(running.log())] == ["owner-exited"])


def test_the_daemon_also_follows_a_child_whose_wrapper_was_killed(start, locks, daemon):
    owner, work = start(JOBS["under timeout"], "by a shell that stays")
    running = daemon("-w", locks)
    running.keeps(locks / "a.lock", "owner-alive", 0)
    end(owner, *children_of(owner))
    running.keeps(locks / "a.lock", "children-running")
    end(work)
    gone(locks / "a.lock")


def test_the_rest_of_a_pipeline_that_the_owner_led(spawn, locks):
    job = spawn("bash", "-c", f"set -m; sh -c 'echo $$ > {locks}/a.lock; echo' | (read; {WORK}); :", ready=True)
    until(lambda: not is_running(int((locks / "a.lock").read_text())))
    assert sweep(locks) == KEPT
    end(job.said)
    until(lambda: sweep(locks) == REAPED)


def test_run_waits_for_them_too(start, locks):
    owner, work = start()
    end(owner)
    command = ["run", "--lock", locks / "a.lock", "--", "echo", "ran"]
    done = reaper(*command)
    assert (done.stdout, done.stderr) == ("", "")
    end(work)
    assert reaper(*command).stdout == "ran\n"


def test_status_and_explain_name_them(start, locks):
    owner, work = start()
    end(owner)
    until(
        lambda: (
            f"process {owner} has exited, but {work} (sleep) is still running"
            in reaper("status", "--json", "-w", locks).stdout
        )
    )
    shown = reaper("explain", locks / "a.lock").stdout
    assert f"PID {work}, `sleep 600`" in shown
    assert ("possibly its child" in shown, f"`ps -f {work}`" in shown) == (True, True)
    assert "could run twice" in reaper("clear", "-y", locks / "a.lock").stderr


def test_they_count_as_a_live_owner(start, locks):
    end(start()[0])

    def health(*flags, **options):
        return reaper("status", "--health", "-w", locks, *flags, **options).returncode

    assert (health(), health("--warn-after", "1ms"), health(command=later(3700))) == (0, 1, 1)
    assert sweep(locks, "--ttl", "1ms", "--if-alive", "keep") == {"a.lock": "kept overdue"}
    assert sweep(locks, "-n", "--children", "ignore") == {"a.lock": "would-reap owner-exited"}
    (reap,) = logged_reaps(reaper("--once", "-w", locks, "--ttl", "1ms").stderr)
    assert (reap["REASON"], reap["OWNER_STATE"]) == ("expired", "alive")


@pytest.mark.parametrize("watcher", ["--once", "daemon"])
@pytest.mark.parametrize("other", ["an earlier orphan", "a sibling"])
def test_who_is_not_part_of_the_job(spawn, locks, daemon, watcher, other):
    job = f"sh -c 'echo $$ > {locks}/a.lock; exec sleep 600'"
    script = f"{'(sleep 600 &);' * ('orphan' in other)} {job} & {'sleep 600 &' * ('sibling' in other)} echo $!; wait"
    spawn("sh", "-c", f"{script}; exec sleep 600", ready=True)
    owner = int(until(lambda: (locks / "a.lock").exists() and (locks / "a.lock").read_text()))
    until(lambda: not children_of(owner) and Path(f"/proc/{owner}/comm").read_text() == "sleep\n")
    if watcher == "daemon":
        daemon("-w", locks)
    end(owner)
    until(lambda: (watcher == "--once" and sweep(locks) == REAPED) or not (locks / "a.lock").exists())


@pytest.mark.root
def test_a_child_of_another_user(start, locks):
    owner, _ = start(f"echo $$ > $L; {' '.join(as_user(ALICE))} {WORK}; rm $L")
    end(owner)
    assert sweep(locks) == KEPT


def reaper_in_a_container(script):
    """It starts in there after the script."""
    return ["unshare", "--pid", "--fork", "--mount-proc", "--kill-child", "sh", "-c", f'{script}\n"$@"', "sh", *REAPER]


def in_a_container(locks, script):
    return sweep(locks, "--shared", "false", command=reaper_in_a_container(script))


@pytest.mark.root
@pytest.mark.parametrize(("group", "owner", "child"), [(30000, 30001, 400), (30000, 400, 401), (400, 30000, 399)])
def test_pids_that_wrap_around(locks, group, owner, child):
    def next_pid(pid):
        return f"echo {pid - 1} > /proc/sys/kernel/ns_last_pid"

    job = put(locks.parent / "job", f"echo $$ > {locks}/a.lock; {next_pid(child)}; sleep 600 >/dev/null 2>&1 &")
    assert in_a_container(locks, f"{next_pid(group)}; setsid sh -c '{next_pid(owner)}; sh {job}; :'") == KEPT


@pytest.mark.root
def test_the_status_names_the_eldest_process_even_if_a_later_one_has_a_lower_pid(locks):
    work = put(locks.parent / "work", "sleep 0.1; echo 399 > /proc/sys/kernel/ns_last_pid; sleep 600 & echo; wait")
    job = put(locks.parent / "job", f"echo $$ > {locks}/a.lock; sh {work} &")
    script = f"echo 29999 > /proc/sys/kernel/ns_last_pid; {{ setsid sh {job} & }} | head -1"
    status = reaper("status", "-w", locks, "--shared", "false", command=reaper_in_a_container(script))
    assert re.search(r"held by 300\d\d \(sh\)", status.stdout)


@pytest.mark.root
def test_a_job_in_a_container_is_followed_from_the_host(locks, spawn):
    pid = next(pid for pid in range(30_000, 20_000, -1) if not os.path.exists(f"/proc/{pid + 1}"))
    job = put(locks.parent / "job", f"echo $$ > {locks}/a.lock; sleep 600 &")
    script = f"echo {pid - 1} > /proc/sys/kernel/ns_last_pid; setsid sh -c 'sh {job}; :'; echo in; exec sleep 600"
    container = spawn("unshare", "--pid", "--fork", "--mount-proc", "--kill-child", "sh", "-c", script, ready=True)
    assert sweep(locks) == KEPT
    container.kill()
    until(lambda: sweep(locks) == REAPED)


def test_an_owner_that_dies_during_a_batch_keeps_its_children(start, locks, monkeypatch):
    owner, _ = start()
    put(locks / "0.lock", dead_pid())
    orphans = process_table.TABLE.orphans
    monkeypatch.setattr(process_table.TABLE, "orphans", lambda: [orphans(), end(owner)][0])
    assert sweep_here(locks) == {"0.lock": "reaped owner-exited", "a.lock": "kept owner-alive"}


def test_owners_that_die_together_cost_the_daemon_one_search(spawn, locks, monkeypatch):
    def visit():
        with Sweep(Watch(str(locks), (Rule(),)), Config(), Access.WATCH, tracked=history) as sweep:
            return [f"{outcome.action} {outcome.reason}" for batch in sweep.run() for outcome in batch]

    history, searches, orphans = TrackedWatch(), [], process_table.TABLE.orphans
    # Job control puts the work in a group of its own, so only the table can find it.
    scripts = ["echo in; exec sleep 600", f"set -m; {WORK} & wait"] * 4
    jobs = [spawn("bash", "-c", script, ready=True) for script in sorted(scripts, reverse=True)]
    for number, job in enumerate(jobs):
        put(locks / f"{number}.lock", job.pid)
    assert visit() == ["kept owner-alive"] * 8
    end(*(job.pid for job in jobs))
    monkeypatch.setattr(process_table.TABLE, "orphans", lambda: searches.append(1) or orphans())
    assert (sorted(visit()), len(searches)) == ([KEPT["a.lock"]] * 4 + [REAPED["a.lock"]] * 4, 1)
    assert names(locks) == ["0.lock", "1.lock", "2.lock", "3.lock"]
    end(*(int(job.said) for job in jobs[:4]))


def test_a_failed_search_keeps_the_lock(locks, monkeypatch):
    put(locks / "a.lock", dead_pid())
    monkeypatch.setattr(process_table.TABLE, "orphans", lambda: os.open("/", os.O_WRONLY))
    assert sweep_here(locks) == {"a.lock": "failed error"}


def test_the_table_reads_only_new_processes(spawn, monkeypatch):
    crowd = [spawn("sleep", "600") for _ in range(20)]
    process_table.TABLE.reset()
    process_table.TABLE.orphans()
    shell, read, status = spawn("sh", "-c", "sleep 600 & echo $!", ready=True), set(), processes.status
    shell.wait()
    monkeypatch.setattr(processes, "status", lambda pid, *fields: read.add(pid) or status(pid, *fields))
    assert int(shell.said) in [each.pid for each in process_table.TABLE.orphans()]
    assert len(read & {each.pid for each in crowd}) <= 1  # which tells that all still have their parent


@pytest.mark.root
def test_a_group_that_hidepid_hides_keeps_the_lock(start, locks, installed):
    owner, _ = start(launcher="with job control")
    end(owner)
    until(lambda: not os.path.exists(f"/proc/{owner}"))
    for path in (locks, locks / "a.lock"):
        os.chown(path, ALICE, ALICE)
    hidden = ["unshare", "-m", "sh", "-c", 'mount -t proc -o hidepid=2 proc /proc && exec "$@"', "sh", *as_user(ALICE)]
    said = json.loads(run(*hidden, *installed, "--once", "--json", "-w", locks).stdout)
    assert (said["reason"], "cannot see" in said["message"]) == ("owner-unknown", True)
