"""Without the family tree, an orphan keeps a dead owner's lock until a fact clears it."""

import json
import os
import shlex
import signal
import sys
import time

import pytest
from support import ALICE, REAPER, as_user, dead_pid, is_running, later, put, reaper, run, sweep, until
from support.containers import container
from support.inprocess import sweep_here
from support.jobs import (
    AS_CRON_DOES,
    BECOME_THE_WORK,
    DAEMONISERS,
    LIKE_TINI,
    NEED_ROOT,
    NOWHERE,
    TAKE,
    WITH_AN_AUDIT_SESSION,
    Job,
    end,
    with_clone_parent,
)
from support.processes import children_and_orphans, end_descendants, kill, parent_of

from reaper.linux import boot, launchers, machine, process_table
from reaper.owners.birth_order import PidCircle

pytestmark = pytest.mark.host
KEPT, REAPED = {"a.lock": "kept children-running"}, {"a.lock": "reaped owner-exited"}
LEAVE_A_HELPER = f"setsid sleep 600 {NOWHERE} & echo $!"
IN_A_NEW_AUDIT_SESSION = "echo 0 > /proc/self/loginuid"


@pytest.fixture
def crashed(spawn, locks):
    """A job of which nothing is left, and that nobody saw alive."""
    job = Job(spawn, locks / "a.lock", f"{TAKE}; exec $W")
    end(job.owner)
    job.process.wait()
    return job


def leave_a_helper(before=":"):
    return int(run("sh", "-ec", f"{before}; {LEAVE_A_HELPER}", check=True).stdout)


@pytest.mark.parametrize(
    "way", [pytest.param(way, marks=[pytest.mark.root] * (way in NEED_ROOT)) for way in DAEMONISERS]
)
def test_work_that_became_a_daemon_keeps_the_lock(spawn, locks, scratch, way):
    earlier, began = children_and_orphans(), put(scratch / "began")
    began.chmod(0o666)
    work = put(scratch / "daemon", f"echo yes > {began}; exec sleep 600")
    script = f"{TAKE}; export TMPDIR={scratch} W='sh {work}'; {DAEMONISERS[way]}; echo $$; exec sleep 600"
    job = Job(spawn, locks / "a.lock", script)
    until(began.read_text)
    end(job.owner)
    assert sweep(locks) == KEPT
    end_descendants(earlier | {job.process.pid})
    assert sweep(locks) == REAPED


ADOPTERS = {
    "tini -s": ["tini", "-s", "--", "sh", "-c", 'sh "$0" & exec sleep 600'],
    "an unknown subreaper": [*LIKE_TINI, *AS_CRON_DOES],
    "reaper run": [*REAPER, "run", "--lock", "outer", "--", "sh"],
}


@pytest.mark.parametrize("work", ["timeout 1h $W", "setsid -w $W"])
@pytest.mark.parametrize("adopter", ADOPTERS)
def test_so_does_work_that_a_subreaper_has_adopted(spawn, locks, scratch, monkeypatch, adopter, work):
    monkeypatch.chdir(scratch)
    job = Job(spawn, locks / "a.lock", f"{TAKE}; {work}; :", ADOPTERS[adopter])
    end(job.owner)
    assert sweep(locks) == KEPT


def test_also_if_it_is_the_reapers_own_ancestor(locks, scratch):
    job = put(scratch / "job", f"echo $$ > {locks}/a.lock; sleep 600 {NOWHERE} &")
    adopts = "import ctypes, subprocess, sys; ctypes.CDLL(None).prctl(36, 1, 0, 0, 0)"
    supervisor = f"{adopts}; subprocess.run(['sh', '{job}']); sys.exit(subprocess.run(sys.argv[1:]).returncode)"
    assert sweep(locks, command=[sys.executable, "-c", supervisor, *REAPER]) == KEPT


@pytest.mark.parametrize("work", ["setsid $W", "setsid sh -c '$W; :'"])
def test_also_if_the_reaper_has_taken_the_place_of_that_subreaper(locks, scratch, work):
    job = put(scratch / "job", f"echo $$ > {locks}/a.lock; export W='sleep 600'; {work} {NOWHERE} & sleep 0.2")
    adopts = "import ctypes, os, subprocess, sys; ctypes.CDLL(None).prctl(36, 1, 0, 0, 0)"
    supervisor = f"{adopts}; subprocess.run(['sh', '{job}']); os.execv(sys.argv[1], sys.argv[1:])"
    assert sweep(locks, command=[sys.executable, "-c", supervisor, *REAPER]) == KEPT


def test_but_not_the_process_in_which_that_reaper_matches_a_regex(locks, scratch):
    job = put(scratch / "job", f"echo job $$ > {locks}/a.lock")
    adopts = "import ctypes, os, subprocess, sys; ctypes.CDLL(None).prctl(36, 1, 0, 0, 0)"
    supervisor = f"{adopts}; subprocess.run(['sh', '{job}']); os.execv(sys.argv[1], sys.argv[1:])"
    flags = ["--format", r"regex:job (?P<pid>\d+)"]
    assert sweep(locks, *flags, command=[sys.executable, "-c", supervisor, *REAPER]) == REAPED


def test_and_in_its_subreapers_process_group_if_the_owner_was_seen(spawn, locks):
    adopts = LIKE_TINI[-1].replace(", preexec_fn=os.setpgrp", "")
    job = Job(spawn, locks / "a.lock", f"{TAKE}; echo $$; read go; $W", [sys.executable, "-c", adopts, "sh"])
    assert sweep(locks) == {"a.lock": "kept owner-alive"}
    print(file=job.process.stdin, flush=True)
    job.process.stdout.readline()
    end(job.owner)
    assert sweep(locks) == KEPT


def test_the_child_of_a_killed_timeout_below_a_shell_that_stays(spawn, locks):
    job = Job(spawn, locks / "a.lock", f"{TAKE}; timeout 1h $W; :", ["sh", "-c", 'sh "$0"; exec sleep 600'])
    end(job.owner, parent_of(job.work))
    assert sweep(locks) == KEPT


@pytest.mark.parametrize(
    ("code", "launcher"),
    [(BECOME_THE_WORK, 'sh "$0"; :'), ("print(os.getpid(), flush=True)", 'sh "$0"; read go')],
    ids=["whose parent has ended", "that runs no other program"],
)
def test_a_child_that_was_made_with_clone_parent(spawn, locks, code, launcher):
    job = Job(spawn, locks / "a.lock", with_clone_parent(code), ["sh", "-c", launcher])
    end(job.owner)
    if code == BECOME_THE_WORK:
        job.process.wait()
    assert sweep(locks) == KEPT


STARTED_BY_THEIR_PARENT = {
    "by a shell": ["bash", "-mc", "read go; setsid sleep 600 & sleep 600 | sleep 600 & echo in; wait"],
    "as a copy of a server": [
        *(sys.executable, "-c"),
        "import os, time; input()\nif not os.fork(): os.setsid(); print('in', flush=True)\ntime.sleep(600)",
    ],
    "at a terminal": [
        *(sys.executable, "-c"),
        "import os, pty; input(); pid, fd = pty.fork()\nif not pid: os.execlp('sh', 'sh', '-c', 'echo; read go')\n"
        "os.read(fd, 1); print('in', flush=True); os.wait()",
    ],
}


@pytest.mark.parametrize("started", STARTED_BY_THEIR_PARENT)
def test_a_later_process_that_is_no_orphan_keeps_no_lock(spawn, locks, started):
    parent = spawn(*STARTED_BY_THEIR_PARENT[started])
    put(locks / "a.lock", dead_pid())
    print(file=parent.stdin, flush=True)
    assert parent.stdout.readline() == "in\n"
    assert sweep(locks) == REAPED


def test_nor_does_one_that_the_reapers_own_supervisor_has_started(crashed, spawn, locks):
    spawn("sleep", "600")
    assert sweep(locks) == REAPED


def test_nor_what_a_younger_subreaper_has_adopted(crashed, spawn, locks):
    spawn(*LIKE_TINI, "sh", "-c", LEAVE_A_HELPER.replace(NOWHERE, ""), ready=True)
    assert sweep(locks) == REAPED


def test_nor_a_reaper_that_is_an_orphan_or_the_shell_that_runs_it(crashed, locks, scratch):
    put(scratch / "other/PAUSE")
    run("sh", "-c", f"setsid -f {shlex.join(REAPER)} -w {scratch}/other {NOWHERE}", check=True)
    wrapped = f"{shlex.join(REAPER)} run --lock {locks}/a.lock -- echo ran; :"
    assert run("setsid", "-f", "sh", "-c", wrapped).stdout == "ran\n"


def test_a_doubt_is_reported_with_the_processes(crashed, locks):
    helper = leave_a_helper()
    assert reaper("--once", "-w", locks, command=later(500)).stderr == ""
    said = reaper("--once", "-w", locks, command=later(540)).stderr
    assert f"{helper} (sleep) is still running, and is possibly its child" in said
    assert "--children ignore" in said


@pytest.mark.root
@pytest.mark.parametrize(("where", "expected"), [(IN_A_NEW_AUDIT_SESSION, REAPED), (":", KEPT)])
def test_an_orphan_in_another_audit_session_than_all_that_was_left(crashed, locks, where, expected):
    first = leave_a_helper()
    assert sweep(locks) == KEPT
    leave_a_helper(where)
    end(first)
    assert sweep(locks) == expected


@pytest.mark.root
def test_the_lock_of_reaper_run_records_the_audit_session(spawn, locks, scratch):
    earlier = children_and_orphans()
    script = f"exec {shlex.join(REAPER)} run --lock $L -- $W"
    Job(spawn, locks / "a.lock", f"export TMPDIR={scratch}; {script}", WITH_AN_AUDIT_SESSION)
    said = json.loads((locks / "a.lock").read_text())
    for number in (signal.SIGSTOP, signal.SIGKILL):  # stop them first, so that neither cleans up after the other
        for key in ("wrapper_pid", "keeper_pid"):
            kill(said[key], number)
    end(said["pid"])
    until(lambda: not any(map(is_running, children_and_orphans() - earlier)))
    leave_a_helper()
    assert sweep(locks) == REAPED


def test_an_orphan_in_an_older_session_of_another_job(spawn, locks):
    shell = spawn("sh", "-c", "echo in; read go; (sleep 600 &); echo left; read go", ready=True)
    job = Job(spawn, locks / "a.lock", f"{TAKE}; exec $W")
    print(file=shell.stdin, flush=True)
    assert shell.stdout.readline() == "left\n"
    sweep(locks)
    end(job.owner)
    assert sweep(locks) == REAPED


@pytest.mark.root
@pytest.mark.parametrize(("sees_the_lock", "expected"), [(True, KEPT), (False, REAPED)])
def test_an_orphan_in_an_older_container(spawn, locks, scratch, sees_the_lock, expected):
    run("mount", "-t", "tmpfs", "tmpfs", locks, check=True)
    hide = ":" if sees_the_lock else f"umount {locks}"
    box = container(spawn, "echo in; read go; echo 29999 > /proc/sys/kernel/ns_last_pid; (sleep 600 &)", before=hide)
    put(locks / "a.lock", dead_pid())
    print(file=box.stdin, flush=True)
    assert box.stdout.readline() == "in\n"
    assert sweep(locks) == expected


@pytest.mark.root
def test_no_orphan_of_the_host_is_of_a_containers_job(locks):
    leave_a_helper()
    put(locks / "a.lock", 299)
    assert list(sweep(locks, "--shared", "false").values()) == ["reaped owner-exited"]


@pytest.fixture
def after_many_rounds(monkeypatch):
    """The kernel takes ten minutes for half of its PIDs."""
    monkeypatch.setattr(PidCircle, "now", lambda: PidCircle(2**22, True, 600.0))


@pytest.mark.parametrize(("head_start", "expected"), [(6, KEPT), (500, KEPT), (700, REAPED)])
def test_a_child_that_began_before_the_lock_was_made(
    spawn, locks, after_many_rounds, monkeypatch, head_start, expected
):
    job = Job(spawn, locks / "a.lock", f"setsid $W & {TAKE}; wait")
    end(job.owner)
    monkeypatch.setattr("reaper.owners.birth_order.time_of_making", lambda pin: time.time() + head_start)
    assert sweep_here(locks) == expected


@pytest.mark.parametrize(("began", "expected"), [("before", REAPED), ("after", KEPT)])
def test_a_lower_pid_clears_only_what_began_before_the_lock(locks, after_many_rounds, began, expected):
    """The kernel may have gone round since."""
    if began == "before":
        leave_a_helper()
    put(locks / "a.lock")
    time.sleep(0.1)
    if began == "after":
        leave_a_helper()
    put(locks / "a.lock", dead_pid())
    assert sweep_here(locks) == expected


@pytest.mark.root
def test_work_that_hidepid_hides_keeps_the_lock_and_is_reported(spawn, locks, installed):
    job = Job(spawn, locks / "a.lock", f"{TAKE}; setsid $W & wait")
    end(job.owner)
    for path in (locks, job.lock):
        os.chown(path, ALICE, ALICE)
    script = 'mount -t proc -o hidepid=2 proc /proc && exec "$@"'
    hidden = ["unshare", "-m", "sh", "-c", script, "sh", *as_user(ALICE), *installed]
    assert sweep(locks, command=hidden) == {"a.lock": "kept owner-unknown"}
    shown = reaper("explain", job.lock, command=hidden).stdout
    assert f"cannot see whether {job.work} is of its job" in shown
    assert "sudo reaper explain" in shown
    end(job.work)
    assert sweep(locks, command=hidden) == REAPED


@pytest.mark.long
@pytest.mark.root
def test_also_if_the_kernel_has_gone_round_since(spawn, locks, installed):
    spawn("sleep", "600")  # by its PID, it is older than the owner
    put(locks / "a.lock", dead_pid(), uid=ALICE)
    os.chown(locks, ALICE, ALICE)
    script = 'mount -t proc -o hidepid=2 proc /proc && exec "$@"'
    library = os.path.join(os.path.dirname(installed[0]), "../lib/reaper")
    rounds = "from reaper.owners.birth_order import PidCircle as C; C.now = lambda: C(2**22, True, 0.0)"
    python = [
        "/usr/bin/python3",
        "-c",
        f"import sys; sys.path.insert(0, '{library}'); {rounds}; import reaper.__main__",
    ]
    command = ["unshare", "-m", "sh", "-c", script, "sh", *as_user(ALICE), *python]
    assert sweep(locks, "--timeout", "4m", command=command) == {"a.lock": "kept owner-unknown"}


@pytest.mark.parametrize("inner", ["other/a.lock -- $W", "other/b.lock -- $W a.lock"])
def test_a_reaper_run_that_the_job_has_started_is_work_whatever_its_arguments(spawn, locks, scratch, inner):
    (scratch / "other").mkdir()
    start = f"cd {scratch}; TMPDIR=. {shlex.join(REAPER)} run --lock {inner}"
    job = Job(spawn, locks / "a.lock", f"{TAKE}; {start} & wait")
    end(job.owner)
    assert sweep(locks) == KEPT


def test_but_not_one_that_waits_for_this_lock(crashed, locks, scratch):
    put(locks / "PAUSE")
    waits = (
        f"cd {locks}; TMPDIR={scratch} setsid -f {shlex.join(REAPER)} run --lock=a.lock --wait forever true {NOWHERE}"
    )
    run("sh", "-c", waits, check=True)
    until(lambda: sweep(locks) == {"a.lock": "kept paused"})


@pytest.mark.parametrize(("pause", "retried_pids"), [(0, 128), (0.001, 128), (0.001, 20_000)])
def test_work_that_keeps_forking_and_exiting(spawn, locks, scratch, monkeypatch, pause, retried_pids):
    monkeypatch.setattr(process_table, "_IN_FLIGHT", retried_pids)  # with many, each round of the search is slow
    hop = f"until (-e q({scratch}/stop)) {{ fork and exit; select undef, undef, undef, {pause} }}"
    job = Job(spawn, locks / "a.lock", f"{TAKE}; setsid -f perl -e '{hop}' {NOWHERE}; exec $W")
    end(job.owner)
    try:
        assert [sweep_here(locks) for _ in range(10)] == [KEPT] * 10
    finally:
        put(scratch / "stop")


@pytest.mark.parametrize(("ahead", "set_back", "expected"), [(0, 0, REAPED), (3600, 0, KEPT), (0, 3600, KEPT)])
def test_a_services_start_before_the_clock_was_set_back(crashed, locks, monkeypatch, ahead, set_back, expected):
    leave_a_helper()
    monkeypatch.setattr(launchers, "_service_start", lambda *arguments: time.time() + ahead)
    monkeypatch.setattr(boot, "set_back_by", lambda: set_back)
    assert sweep_here(locks) == expected


@pytest.mark.root
def test_an_audit_session_that_cannot_be_read_rules_nothing_out(spawn, locks, monkeypatch):
    job = Job(spawn, locks / "a.lock", f"{TAKE}; echo $$; read go; setsid $W & wait", WITH_AN_AUDIT_SESSION)
    sweep(locks)
    print(file=job.process.stdin, flush=True)
    job.process.stdout.readline()
    end(job.owner)
    read = machine.read

    def refuse(path):
        if path.endswith("/sessionid"):
            raise PermissionError
        return read(path)

    monkeypatch.setattr(machine, "read", refuse)
    assert sweep_here(locks) == KEPT
