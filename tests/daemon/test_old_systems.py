"""With no pidfd, and with few inotify instances."""

import errno
import os
import sys
from pathlib import Path

import pytest
from support import REAPER, dead_pid, gone, is_running, names, put, reaper, run, start_ticks, sweep, under, until
from support.processes import children_of

pytestmark = pytest.mark.host
# A real seccomp filter that fails pidfd_send_signal (424) and pidfd_open (434), as an old kernel or a sandbox would.
FILTER = """import ctypes, os, struct, sys
steps = [(0x20, 0, 0, 0), (0x15, 2, 0, 424), (0x15, 1, 0, 434), (6, 0, 0, 0x7FFF0000), (6, 0, 0, 0x50000 | {})]
code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
libc, program = ctypes.CDLL(None), struct.pack("HP", len(steps), ctypes.addressof(code))
assert libc.prctl(38, 1, 0, 0, 0) == libc.prctl(22, 2, program, 0, 0) == 0
os.execv(sys.argv[1], sys.argv[1:])"""


@pytest.fixture(params=[errno.ENOSYS, errno.EPERM], ids=errno.errorcode.get)
def no_pidfd(request):
    return [sys.executable, "-c", FILTER.format(request.param), *REAPER]


def test_the_verdicts_are_the_same_and_check_says_so(no_pidfd, locks, spawn):
    threaded = """import ctypes, threading, time
thread = threading.Thread(target=time.sleep, args=(600,)); thread.start()
print(thread.native_id, flush=True); ctypes.CDLL(None).pthread_exit(0)"""
    zombie, leader = spawn("true"), spawn(sys.executable, "-c", threaded, ready=True)
    until(lambda: not (is_running(zombie.pid) or is_running(leader.pid)))
    live = {"live": os.getpid(), "leader": leader.pid, "thread": leader.said}
    successor = spawn().pid
    reused = f"pid={successor}\nstart_ticks={start_ticks(successor) - 1}"
    dead = {"dead": dead_pid(), "zombie": zombie.pid, "reused": reused}
    for name, content in (live | dead).items():
        put(locks / f"{name}.lock", content)
    assert "there is no pidfd" in reaper("check", "-w", locks, command=no_pidfd, check=True).stdout
    sweep(locks, command=no_pidfd)
    assert names(locks) == sorted(f"{name}.lock" for name in live)


def test_the_daemon_polls_for_exits(no_pidfd, locks, spawn, daemon):
    job = spawn("sh", "-c", f"echo $$ > {locks}/a.lock; echo in; cat; :", ready=True)
    until(lambda: children_of(job.pid))
    running = daemon("-w", locks, command=no_pidfd)
    job.kill()
    running.keeps(locks / "a.lock", "children-running")
    job.stdin.close()
    gone(locks / "a.lock")


def test_a_timeout_still_ends_the_whole_job(no_pidfd, locks):
    done = under(
        locks / "a.lock", "--timeout", "1s", "--", "sh", "-c", "setsid sleep 600 & echo $!; wait", command=no_pidfd
    )
    assert (done.returncode, is_running(int(done.stdout)), names(locks)) == (124, False, [])


@pytest.mark.long
def test_a_thousand_watches_share_one_inotify_instance(scratch, daemon):
    directories = [put(scratch / f"many/{number}/x").parent for number in range(1000)]
    running = daemon("-w", scratch / "many/*")
    until(lambda: "Watching 1000 directories" in running.status() and "BLIND" not in running.status(), 120)
    for lock in [put(directory / "a.lock", dead_pid()) for directory in directories[::50]]:
        until(lambda lock=lock: not lock.exists(), 120)
    assert run("ls", "-l", Path(f"/proc/{running.process.pid}/fd")).stdout.count("inotify") == 1
    assert "file events do not work" not in running.log()
