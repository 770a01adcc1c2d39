import contextlib
import ctypes
import json
import os
import pty
import random
import signal
import subprocess
import sys
import time

import pytest
from support import (
    ALICE,
    BOB,
    HOST,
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
    stays,
    sweep,
    under,
    until,
    wait_for_heartbeats,
    wait_until_older,
)
from support.processes import kill, stat_of
from support.tries import refused

from reaper.linux.machine import readable


def test_the_lock_names_the_job_and_goes_with_it(lock):
    done = under(lock, "--ttl", "90s", "--", "sh", "-c", f"echo $$; cat {lock}", check=True)
    pid, said = done.stdout.split("\n", 1)
    said = json.loads(said)
    assert (said["version"], said["pid"], said["host"], said["ttl"]) == (1, int(pid), HOST, 90)
    assert all(said[key] for key in ("boot_id", "start_ticks", "pid_namespace", "command"))
    assert (done.stderr, names(lock.parent)) == ("", [])


def test_streams_descriptors_environment_and_status_pass_through(lock):
    done = under(lock, "--", "sh", "-c", "cat; echo e >&2; exit 7", input="i")
    assert (done.stdout, done.stderr, done.returncode) == ("i", "e\n", 7)
    assert under(lock, "sh", "-c", "kill -KILL $$").returncode == 137
    for probe in (
        ["ls", "--ignore=100", "/proc/self/fd"],
        ["grep", "^Sig[BI]", "/proc/self/status"],
        ["printenv", "LC_CTYPE"],
    ):
        caller = ["env", "-i", "nohup", "sh", "-c", 'exec "$@" 7</dev/null', "sh"]
        assert run(*caller, *REAPER, "run", "--lock", lock, "--", *probe).stdout == run(*caller, *probe).stdout


def test_closed_standard_streams(lock, scratch):
    run("sh", "-c", '"$@" <&- >&-', "sh", *REAPER, "run", "--lock", lock, "--", "touch", scratch / "ran", check=True)
    assert (scratch / "ran").exists()


def test_commands_that_cannot_run_as_in_a_shell(lock, scratch):
    script = put(scratch / "script", "echo ran $1")
    assert [under(lock, "--", command).returncode for command in ("no-such-command", script)] == [127, 126]
    script.chmod(0o755)
    assert under(lock, "--", script, "a b").stdout == "ran a b\n"
    assert not lock.exists()


def test_busy_is_silent_and_journalled(journal, lock, start):
    holder = start("echo $$; sleep 600")
    done = under(lock, "--", "echo", "ran")
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")
    assert under(lock, "--busy-exit", "75", "--wait", "200ms", "--", "true").returncode == 75
    assert [(e["REAPER_OWNER_PID"], e["REAPER_OWNER_HOST"]) for e in journal.entries("skipped")] == [
        (holder.said, HOST)
    ] * 2


def test_waiting_ends_with_the_lock_or_with_a_signal(lock, start, spawn):
    holder = start("echo in; read go")
    waiters = [spawn(*REAPER, "run", "--lock", lock, "--wait", "1m", "--", "echo", "ran") for _ in range(3)]
    stays(lambda: all(waiter.poll() is None for waiter in waiters), refused(lock.parent, waiters=3))
    waiters[0].terminate()
    waiters[1].kill()
    assert [waiter.stdout.read() for waiter in waiters[:2]] == ["", ""]
    holder.stdin.close()
    assert (waiters[2].stdout.read(), waiters[2].wait()) == ("ran\n", 0)


def test_a_stale_lock_in_the_way_is_reaped_but_a_doubtful_one_is_not(lock):
    for content, age in ((dead_pid(), 0), ("pid=7\nhost=elsewhere\nttl=60", 61)):
        put(lock, content)
        done = under(lock, "--", "echo", "ran", command=later(age))
        assert (done.stdout, len(logged_reaps(done.stderr))) == ("ran\n", 1)
    put(lock, "elsewhere:7")
    assert under(lock, "--ttl", "1s", "--", "echo", "ran", command=later(86400)).stdout == ""
    put(lock, "")
    done = under(lock, "--", "echo", "ran")
    assert (done.stdout, "will not go by itself" in done.stderr) == ("", True)


def test_the_heartbeat_goes_on_after_the_wrapper_is_killed(lock, start, scratch):
    wrapper = start("sleep 600 & echo $$ $!; wait", "--ttl", "5s", "--log", scratch / "log")
    job, child = map(int, wrapper.said.split())
    wrapper.kill()
    kill(job)
    wait_for_heartbeats(lock, 3)
    assert sweep(lock.parent) == {"job.lock": "kept owner-alive"}
    kill(child)
    gone(lock)
    until(lambda: '"finished"' in (scratch / "log").read_text())


def test_with_the_keeper_dead_too_the_jobs_children_still_own_the_lock(lock, start):
    wrapper = start("sleep 600 & echo $$ $!; wait", "--ttl", "3s")
    job, child = map(int, wrapper.said.split())
    wrapper.kill()
    wrapper.wait()
    for pid in (json.loads(lock.read_text())["keeper_pid"], job):
        kill(pid)
    wait_until_older(lock, 3)
    assert sweep(lock.parent) == {"job.lock": "kept overdue"}
    kill(child)
    until(lambda: not is_running(child))
    assert sweep(lock.parent) == {"job.lock": "reaped owner-exited"}


def test_a_job_is_stopped_if_its_keeper_dies(lock, start, scratch):
    wrapper = start("echo $$; sleep 600")
    kill(json.loads(lock.read_text())["keeper_pid"])
    assert (wrapper.wait(10), is_running(int(wrapper.said))) == (125, False)
    assert names(scratch) == ["locks"]  # no file of counts


def test_the_caller_does_not_wait_for_background_children_but_the_lock_does(lock):
    child = int(under(lock, "--", "sh", "-c", "sleep 60 >/dev/null 2>&1 & echo $!", check=True, timeout=20).stdout)
    assert under(lock, "--busy-exit", "9", "--", "true").returncode == 9
    kill(child)
    gone(lock)


def test_a_daemon_never_reaps_a_lock_that_is_about_to_be_released(lock, daemon):
    running = daemon("-w", lock.parent)
    for _ in range(5):
        under(lock, "--", "sleep", "0.05", check=True)
    assert logged_reaps(running.log()) == []


def test_a_job_whose_lock_is_taken_is_stopped_and_leaves_the_successor_alone(lock, start):
    wrapper = start("trap '' TERM; echo $$; sleep 600", stderr=subprocess.PIPE)
    lock.unlink()
    put(lock, "successor:7")
    assert (wrapper.wait(10), is_running(int(wrapper.said)), lock.read_text()) == (125, False, "successor:7")
    assert "removed or replaced" in wrapper.stderr.read()


@pytest.mark.root
def test_a_job_is_dead_before_the_ttl_if_its_mount_hangs(lock, start, hung_mount):
    wrapper = start("trap '' TERM; echo $$; sleep 600", "--ttl", "4s")
    with lock.open() as pinned:
        assert ctypes.CDLL(None).mount(bytes(hung_mount), bytes(lock.parent), None, 0x1000, None) == 0
        until(lambda: not is_running(int(wrapper.said)))
        assert time.time() - os.fstat(pinned.fileno()).st_mtime < 4
    assert wrapper.wait(20) == 125


def test_a_timeout_ends_the_job_with_all_its_children(lock, start):
    wrapper = start(
        "trap '' TERM; sleep 600 & a=$!; setsid sleep 600 & echo $a $!; wait",
        "--timeout",
        "500ms",
        "--kill-after",
        "500ms",
    )
    assert wrapper.wait(20) == 124
    assert not any(is_running(int(pid)) for pid in wrapper.said.split())
    assert not lock.exists()


@pytest.mark.parametrize("name", ["TERM", "INT", "HUP", "USR1"])
def test_signals_reach_the_job(start, lock, name):
    wrapper = start(f"trap 'exit 42' {name}; echo in; while :; do sleep 0.05; done")
    wrapper.send_signal(getattr(signal, f"SIG{name}"))
    assert (wrapper.wait(10), lock.exists()) == (42, False)


def test_a_job_under_nohup_ignores_what_it_would_without_the_wrapper(lock):
    ignored = ["grep", "SigIgn", "/proc/self/status"]
    wrapped = run("nohup", *REAPER, "run", "--lock", lock, "--", *ignored).stdout
    assert wrapped == run("nohup", *ignored).stdout != run(*ignored).stdout


def test_a_terminal_with_job_control(lock):
    shell, terminal = pty.fork()
    if not shell:
        os.execvpe("bash", ["bash", "--norc", "-i"], os.environ | {"PS1": "$ ", "HISTFILE": ""})

    def type_and_see(keys, expected):
        os.write(terminal, keys.encode())
        seen = b""
        while expected.encode() not in seen:
            assert readable([terminal], 20), seen
            seen += os.read(terminal, 4096)

    wrapper = f"{' '.join(REAPER)} run --lock {lock} --"
    try:
        type_and_see(f"{wrapper} sh -c 'echo $((6*7)); while read x; do echo got-$x; done'\n", "42\r")
        type_and_see("one\n", "got-one")
        job = json.loads(lock.read_text())["pid"]
        type_and_see("\x1a", "Stopped")
        until(lambda: stat_of(job)[0] == "T")  # or its `read` might still take a letter of what we type
        type_and_see("fg\ntwo\n", "got-two")
        type_and_see("\x03", "$ ")
        gone(lock)
        type_and_see("echo status-$?\n", "status-130")
        type_and_see(f"{wrapper} sh -c 'echo $((6*8)); read x </dev/tty; echo got-$x' </dev/null | cat\n", "48\r")
        type_and_see("three\n", "got-three")
        gone(lock)
    finally:
        os.close(terminal)


def test_the_kill_switch(journal, lock, scratch):
    put(lock.with_name("STOP"))
    assert under(lock, "--", "echo", "ran", check=True).stdout == ""
    assert under(lock, "--stop-file", scratch / "halt", "--", "echo", "ran").stdout == "ran\n"
    assert under(lock, "--stop-file", put(scratch / "halt"), "--", "echo", "ran").stdout == ""
    assert len(journal.entries("stopped")) == 2


def test_records_with_the_jobs_own_counts(journal, lock, scratch):
    script = 'echo $$; printf "processed=12\\r\\nErrors: 1\\nlock=9\\n" >> "$REAPER_COUNTS"; sleep 0.2; exit 3'
    done = under(
        lock, "--log", scratch / "log", "--", "sh", "-c", script, env=os.environ | {"TMPDIR": str(lock.parent)}
    )
    started, finished = map(json.loads, (scratch / "log").read_text().splitlines())
    assert (started["event"], started["job_pid"]) == ("started", int(done.stdout))
    expected = {"event": "finished", "exit_status": 3, "processed": 12, "errors": 1, "lock": str(lock)}
    assert expected.items() <= finished.items()
    assert finished["duration"] >= 0.2
    assert [(e["REAPER_EVENT"], e.get("REAPER_PROCESSED")) for e in journal.entries()] == [
        ("started", None),
        ("finished", "12"),
    ]
    assert names(lock.parent) == []


@pytest.mark.parametrize(
    ("flags", "status", "message"),
    [
        (["--lock", "missing/a.lock"], 125, "does not exist"),
        (["--lock", "Cargo.lock"], 125, "dependency list"),
        (["--lock", "a.lock", "--log", "missing/log"], 125, "cannot open the log"),
        (["--lock", "a.lock", "--ttl", "soon"], 2, "not a duration"),
        (["--lock", "a.lock", "--ttl", "0"], 2, "at least"),
        (["--lock", "a.lock", "--busy-exit", "256"], 2, "0 to 255"),
        (["--lock", "a.lock", "--tll", "1m"], 2, "did you mean --ttl?"),
        ([], 2, "--lock"),
    ],
)
def test_an_error_keeps_the_command_from_starting(locks, flags, status, message):
    done = reaper("run", *flags, "--", "echo", "ran", cwd=locks)
    assert (done.returncode, done.stdout, message in done.stderr) == (status, "", True)


@pytest.mark.root
def test_a_read_only_directory(lock):
    run("mount", "-t", "tmpfs", "-o", "ro", "tmpfs", lock.parent, check=True)
    done = under(lock, "--", "echo", "ran")
    assert (done.returncode, done.stdout, "Read-only file system" in done.stderr) == (125, "", True)


@pytest.mark.root
def test_another_users_claim_does_not_keep_a_job_from_releasing(lock, installed):
    lock.parent.chmod(0o1777)
    put(lock.with_name(".reaper.claim"), uid=BOB)
    under(lock, "--", "true", command=as_user(ALICE) + installed, check=True)
    assert not lock.exists()


@pytest.mark.long
def test_50_contenders_and_random_kills_never_put_two_inside(lock, spawn, scratch):
    job = f"exec 9>{scratch}/witness; flock -n 9 || echo double >> {scratch}/log; echo in >> {scratch}/log; sleep 0.1"
    log, chance, kills = put(scratch / "log"), random.Random(1), 0

    def contend():
        return spawn(*REAPER, "run", "--lock", lock, "--wait", "5m", "--", "sh", "-c", job, stdin=None, stdout=None)

    contenders, deadline, spared = [contend() for _ in range(50)], time.monotonic() + 400, {}
    while log.read_text().count("in") < 60:
        assert time.monotonic() < deadline
        time.sleep(chance.uniform(0, 0.15))
        contenders = [each if each.poll() is None else contend() for each in contenders]
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            said = json.loads(lock.read_text())
            # By the lock and not by the clock, or on a slow machine no job would ever get inside.
            if spared.setdefault(said["pid"], chance.random() < 0.3):
                continue
            wrapper, spared[said["pid"]] = os.getsid(said["pid"]), True
            for pid in chance.sample([wrapper, said["pid"], said["keeper_pid"], chance.choice(contenders).pid], 2):
                kill(pid)
            kills += 1
    assert "double" not in log.read_text()
    assert kills > 0


def test_no_argument_ends_up_in_the_lock(lock):
    assert json.loads(under(lock, "--", "sh", "-c", f"cat {lock}", "--password=secret").stdout)["command"] == "sh"


def test_a_second_lock_is_an_error(lock):
    done = under(lock, "--lock", lock.with_name("other.lock"), "--", "echo", "ran")
    assert (done.returncode, done.stdout, "given twice" in done.stderr) == (2, "", True)


def test_mkdir(lock):
    assert under(lock.parent / "a/b/c.lock", "--mkdir", "--", "echo", "ran").stdout == "ran\n"
    done = under(put(lock) / "a/c.lock", "--mkdir", "--", "echo", "ran")
    assert (done.returncode, done.stdout, "cannot create" in done.stderr) == (125, "", True)


def test_slots(lock, start, spawn):
    holders = [start("echo $REAPER_LOCK; read go", "--slots", "3") for _ in range(3)]
    assert [os.path.basename(each.said) for each in holders] == ["job.lock", "job.slot2.lock", "job.slot3.lock"]
    assert set(sweep(lock.parent).values()) == {"kept owner-alive"}
    assert under(lock, "--slots", "3", "--busy-exit", "9", "--", "true").returncode == 9
    waiter = spawn(*REAPER, "run", "--lock", lock, "--slots", "3", "--wait", "Forever", "--", "printenv", "REAPER_LOCK")
    stays(lambda: waiter.poll() is None, refused(lock.parent))
    holders[1].stdin.close()
    assert waiter.stdout.read() == holders[1].said + "\n"


@pytest.mark.root
@pytest.mark.parametrize(("uid", "ran"), [(BOB, "ran\n"), (0, "")])
def test_another_users_stop_file_in_a_sticky_directory_stops_only_theirs(lock, installed, uid, ran):
    lock.parent.chmod(0o1777)
    put(lock.with_name("STOP"), uid=uid)
    assert under(lock, "--", "echo", "ran").stdout == ran
    assert under(lock, "--", "echo", "ran", command=as_user(BOB) + installed).stdout == ""


@pytest.mark.root
def test_a_failed_release_is_an_error(lock, scratch):
    run("mount", "-t", "tmpfs", "tmpfs", lock.parent, check=True)
    done = under(lock, "--log", scratch / "log", "--", "mount", "-o", "remount,ro", lock.parent)
    assert (done.returncode, "cannot release" in done.stderr) == (125, True)
    assert json.loads((scratch / "log").read_text().splitlines()[-1])["exit_status"] == 125


def test_a_flock_on_its_lock_does_not_keep_it_after_a_crash(lock, start):
    wrapper = start("exec flock -F $REAPER_LOCK sh -c 'echo $$; exec sleep 600'")
    assert (sweep(lock.parent), names(lock.parent)) == ({"job.lock": "kept held"}, ["job.lock"])
    for pid in (wrapper.pid, json.loads(lock.read_text())["keeper_pid"], wrapper.said):
        kill(pid)
        until(lambda pid=pid: not is_running(pid))
    assert under(lock, "--", "echo", "ran").stdout == "ran\n"


def test_a_job_that_never_began_because_its_lock_was_lost_is_no_success(lock):
    lost = "from reaper.run.lease import Lease; Lease.why_lost = lambda _: 'lost'; import reaper.__main__"
    done = under(lock, "--", "echo", "ran", command=[sys.executable, "-c", lost])
    assert (done.returncode, done.stdout) == (125, "")
