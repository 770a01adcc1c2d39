"""Without the process events: what one command has seen of an owner, every later one on that host knows."""

import os
import shutil
from pathlib import Path

import pytest
from support import ALICE, BOB, REAPER, as_user, later, reaper, run, sweep, tree, until
from support.inprocess import sweep_here
from support.jobs import AS_CRON_DOES, LIKE_TINI, START_AN_AGENT, TAKE, WITH_AN_AUDIT_SESSION, Job, end

from reaper.linux import processes
from reaper.linux.directory import Directory
from reaper.linux.processes import Presence, Process
from reaper.state import job_notes

pytestmark = pytest.mark.host
KEPT, REAPED = {"a.lock": "kept children-running"}, {"a.lock": "reaped owner-exited"}
APART = f"{TAKE}; setsid $W & wait"


def folder_of(locks, uid=None):
    with Directory.open(str(locks)) as directory:
        return Path(job_notes.home_of(os.geteuid() if uid is None else uid), job_notes.folder_name(directory))


@pytest.fixture(autouse=True)
def _an_empty_shelf(locks):
    """An earlier test's directory may have had the same inode number."""
    shutil.rmtree(folder_of(locks), ignore_errors=True)


def go_on(job):
    print(file=job.process.stdin, flush=True)
    return job.process.stdout.readline()


@pytest.mark.parametrize(
    "seen_by",
    ["--once -q -w {0}", "--once --json -w {0}", "status {0}", "explain {0}/a.lock", "run --lock {0}/a.lock true"],
)
def test_whoever_saw_the_owner_tells_the_others(spawn, locks, seen_by):
    job = Job(spawn, locks / "a.lock", APART)
    reaper(*seen_by.format(locks).split())
    end(job.owner)
    assert sweep(locks) == KEPT
    assert f"{job.work} (sleep) is still running, and is probably its child" in reaper("status", "--json", locks).stdout
    end(job.work)
    assert sweep(locks) == REAPED
    until(lambda: sweep(locks) == {} and not folder_of(locks).exists())


@pytest.mark.parametrize("command", ["--once -n -w", "check -w", "scan"])
def test_those_that_promise_to_write_nothing_tell_nothing(spawn, locks, command):
    Job(spawn, locks / "a.lock", APART)
    before = tree(locks)
    reaper(*command.split(), locks)
    assert (tree(locks), [*folder_of(locks).glob("*")]) == (before, [])


@pytest.mark.parametrize("is_seen", [True, False])
def test_work_that_was_adopted_within_its_session(spawn, locks, is_seen):
    job = Job(spawn, locks / "a.lock", f"{TAKE}; echo $$; read go; $W", [*LIKE_TINI, *AS_CRON_DOES])
    assert not is_seen or sweep(locks) == {"a.lock": "kept owner-alive"}
    work = go_on(job)
    end(job.owner)
    assert sweep(locks) == KEPT
    end(int(work))
    until(lambda: sweep(locks) == REAPED)


@pytest.mark.root
@pytest.mark.parametrize(
    ("starts", "expected"), [("setsid $W &", KEPT), (f"{START_AN_AGENT}; echo", REAPED)], ids=["work", "agent"]
)
def test_the_audit_session_tells_of_what_began_after_the_sighting(spawn, locks, starts, expected):
    job = Job(spawn, locks / "a.lock", f"{TAKE}; echo $$; read go; {starts}\nread go", WITH_AN_AUDIT_SESSION)
    sweep(locks)
    go_on(job)
    end(job.owner)
    job.process.wait()
    assert sweep(locks) == expected


def crowd(spawn, locks, launcher=AS_CRON_DOES):
    """An older shell, which will leave a helper and log out, and five jobs in sessions of their own."""
    shell = spawn("sh", "-c", "echo in; read go; nohup sleep 9999 >/dev/null 2>&1 &", ready=True)
    return shell, [Job(spawn, locks / f"{number}.lock", f"{TAKE}; exec $W", launcher) for number in range(5)]


def log_out(shell):
    print(file=shell.stdin, flush=True)
    shell.wait()


@pytest.mark.root
@pytest.mark.parametrize("seen", ["alive", "dead"])
def test_anothers_helper_keeps_no_lock_whose_job_was_seen(spawn, locks, seen):
    shell, jobs = crowd(spawn, locks, WITH_AN_AUDIT_SESSION if seen == "alive" else AS_CRON_DOES)
    if seen == "alive":
        reaper("--once", "-w", locks)
    end(*(job.owner for job in jobs))
    if seen == "dead":
        reaper("status", locks)
    log_out(shell)
    assert set(sweep(locks).values()) == {"reaped owner-exited"}


def test_a_doubtful_child_is_called_so_and_is_reported_within_minutes(spawn, locks):
    shell, jobs = crowd(spawn, locks)
    end(*(job.owner for job in jobs))
    log_out(shell)
    assert set(sweep(locks).values()) == {"kept children-running"}
    shown = reaper("explain", locks / "0.lock").stdout
    assert ("possibly its child" in shown, "kill" in shown, "--force" in shown) == (True, False, True)
    health = [reaper("status", "--health", "-w", locks, command=later(seconds)).returncode for seconds in (500, 540)]
    assert health == [0, 1]


def test_a_sighting_is_not_taken_for_the_next_lock_of_that_name(spawn, locks):
    first = Job(spawn, locks / "a.lock", f"{TAKE}; exec $W")
    end(first.owner)
    assert "STALE" in reaper("status", locks).stdout
    second = Job(spawn, locks / "a.lock", f"{TAKE}; $W")  # in the same inode
    end(second.owner)
    assert sweep(locks, "-n") == KEPT
    over = folder_of(locks) / "a.lock"
    text = os.readlink(over).replace(f";{first.work};", f";{second.owner};")  # as if the PID had come round
    over.unlink()
    over.symlink_to(text)
    assert sweep(locks) == KEPT


@pytest.mark.parametrize(
    "text",
    ["x", "1;2;3", "{0}over;x;;0", "{0}seen;1;;0", "{0}seen;;-1 0;0", "{0}seen;;99999999999 0;0", "{0}later;;;0"],
)
def test_a_damaged_sighting_counts_for_nothing(spawn, locks, text):
    job = Job(spawn, locks / "a.lock", f"{TAKE}; $W")
    sweep(locks)
    end(job.owner)
    forge(folder_of(locks), job, text)
    assert sweep(locks) == KEPT


@pytest.mark.parametrize(("since", "until", "expected"), [(-9, 9, REAPED), (9, 19, KEPT), (-19, -9, KEPT)])
def test_an_owners_sighting_counts_only_for_a_lock_of_its_own_time(spawn, locks, since, until, expected):
    """It tells of another process with that PID, in another audit session, and long ago by the count of forks."""
    job = Job(spawn, locks / "a.lock", f"{TAKE}; $W")
    owner, changed = job.owner, job.lock.stat().st_ctime
    end(owner)
    subject = job_notes.owners_subject(changed + since, changed + until, owner)
    folder_of(locks).mkdir(parents=True)
    (folder_of(locks) / f"{job_notes.OWNER}{owner}").symlink_to(f"{subject}seen;{owner} 1 2 2 7;;-9999999")
    assert sweep(locks) == expected


def forge(folder, job, text):
    info = job.lock.stat()
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "a.lock").unlink(missing_ok=True)
    (folder / "a.lock").symlink_to(text.format(job_notes.subject(info.st_ino, info.st_ctime_ns / 1e9, job.owner)))


@pytest.fixture
def alices_job(spawn, locks):
    job = Job(spawn, locks / "a.lock", f"{TAKE}; $W")
    for path in (locks, job.lock):
        os.chown(path, ALICE, ALICE)
    home = folder_of(locks, ALICE).parent
    yield job
    shutil.rmtree(home, ignore_errors=True)


@pytest.mark.root
@pytest.mark.parametrize(
    ("home_owner", "reader", "expected"), [(ALICE, 0, KEPT), (BOB, ALICE, KEPT), (ALICE, ALICE, REAPED)]
)
def test_only_its_own_user_and_root_can_make_a_reaper_less_careful(
    alices_job, locks, installed, home_owner, reader, expected
):
    end(alices_job.owner)
    forge(folder_of(locks, ALICE), alices_job, "{0}over;;;0")
    os.chown(folder_of(locks, ALICE).parent, home_owner, home_owner)
    assert sweep(locks, command=[*as_user(reader), *installed] if reader else REAPER) == expected


@pytest.mark.root
@pytest.mark.parametrize("first", [0, ALICE])
def test_root_and_the_locks_user_learn_from_each_other(spawn, locks, installed, first):
    job = Job(spawn, locks / "a.lock", APART)
    for path in (locks, job.lock):
        os.chown(path, ALICE, ALICE)
    sweep(locks, command=[*as_user(first), *installed])
    end(job.owner)
    assert sweep(locks, command=[*as_user(ALICE - first), *installed]) == KEPT


@pytest.mark.root
def test_where_nothing_can_be_shared_a_sweep_works_and_check_says_so(spawn, locks):
    Job(spawn, locks / "a.lock", APART)
    command = ["unshare", "-m", "sh", "-c", 'mount -t tmpfs -o ro x /run && exec "$@"', "sh", *REAPER]
    assert sweep(locks, command=command) == {"a.lock": "kept owner-alive"}
    assert "cannot write to /run/reaper" in run(*command, "check", "-w", locks).stdout


@pytest.mark.parametrize("presence", [Presence.RUNNING, Presence.UNKNOWN])
def test_a_remembered_child_whose_start_cannot_be_read_keeps_the_lock(spawn, locks, monkeypatch, presence):
    job, look = Job(spawn, locks / "a.lock", APART), processes.look
    sweep(locks)
    end(job.owner)
    monkeypatch.setattr(processes, "look", lambda pid: Process(presence) if pid == job.work else look(pid))
    assert sweep_here(locks) == KEPT


def test_a_child_whose_start_could_not_be_read_is_still_remembered(spawn, locks, monkeypatch):
    job, ticks = Job(spawn, locks / "a.lock", APART), processes.start_ticks
    with monkeypatch.context() as fault:
        fault.setattr(processes, "start_ticks", lambda pid: None if pid == job.work else ticks(pid))
        sweep_here(locks)
    end(job.owner)
    assert sweep(locks) == KEPT
