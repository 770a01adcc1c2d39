"""Locks, owners and clocks for the benchmark."""

import contextlib
import ctypes
import itertools
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

_REAPER = str(Path(sys.executable).with_name("reaper"))
_RELEASE = str(Path(__file__).parents[2] / "build/releases/f261b2d/launcher")  # `make bench` puts it there
BOTH = {"reaper": _REAPER, "release 0.3.0": _RELEASE}
IS_ROOT = os.geteuid() == 0
_LIFELINE = os.pipe()


def isolate():
    """Keep a hundred thousand entries out of the machine's own journal."""
    if not IS_ROOT:
        os.environ["PYTHONPATH"] = str(Path(__file__).parents[1] / "support/without_journal")
        return
    if ctypes.CDLL(None).unshare(0x20000):
        sys.exit("cannot make a mount namespace; run this as an ordinary user")
    subprocess.run(["mount", "--make-rprivate", "/"], check=True)
    for directory in filter(os.path.isdir, ["/run", "/var/log/journal"]):
        subprocess.run(["mount", "-n", "-t", "tmpfs", "tmpfs", directory], check=True)
    os.environ["REAPER_STATE_DIRECTORY"] = "/run/reaper-state"


@contextlib.contextmanager
def journald():
    if not IS_ROOT:
        yield
        return
    os.makedirs("/run/systemd/journald.conf.d")
    Path("/run/systemd/journald.conf.d/bench.conf").write_text("[Journal]\nReadKMsg=no\nAudit=\nRateLimitBurst=0\n")
    process = subprocess.Popen(["unshare", "--net", "/lib/systemd/systemd-journald"], stderr=subprocess.DEVNULL)
    time.sleep(1)
    try:
        yield
    finally:
        process.terminate()
        process.wait()
        for directory in ("/run/systemd", "/run/log"):
            shutil.rmtree(directory)


def start_owner(*command):
    """It reads a pipe that only we can write to, and so ends when we do."""
    command = command or ("/bin/cat",)
    return os.posix_spawn(command[0], command, {}, file_actions=[(os.POSIX_SPAWN_DUP2, _LIFELINE[0], 0)])


def end_owner(pid):
    os.kill(pid, signal.SIGKILL)
    os.waitpid(pid, 0)


@contextlib.contextmanager
def owners(count):
    pids = []
    try:
        pids.extend(start_owner() for _ in range(count))
        yield pids
    finally:
        for pid in pids:
            end_owner(pid)


def dead_pids(count):
    """Those that the kernel will hand out last, so that nothing takes one during a run."""
    limit, latest = (int(Path("/proc/sys/kernel", name).read_text()) for name in ("pid_max", "ns_last_pid"))
    pids = itertools.chain(range(latest, 300, -1), range(limit - 1, latest, -1))
    return list(itertools.islice((pid for pid in pids if not os.path.exists(f"/proc/{pid}")), count))


def fill(directory, count, pids, flushed=False):
    """Pid files that were last touched two hours ago. Until they are flushed they own no blocks, and go faster."""
    shutil.rmtree(directory, ignore_errors=True)
    directory.mkdir()
    old = (time.time() - 7200,) * 2
    for number in range(count):
        fd = os.open(f"{directory}/{number:06}.lock", os.O_WRONLY | os.O_CREAT, 0o644)
        os.write(fd, b"%d\n" % pids[number % len(pids)])
        os.utime(fd, old)
        os.close(fd)
    if flushed:
        subprocess.run(["sync", "--file-system", directory], check=True)


def in_turn(contestants, rounds):
    """Forwards and backwards by turns, so that a slow minute of the machine hits all alike."""
    for number in range(rounds):
        yield from reversed(contestants.items()) if number % 2 else contestants.items()


def timed(command):
    began = time.perf_counter()
    subprocess.run(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, check=True)
    return time.perf_counter() - began


def status_of(pid, field):
    return int(Path(f"/proc/{pid}/status").read_text().partition(f"\n{field}:")[2].split()[0])


def row(label, text):
    print(f"  {label:<48}{text}", flush=True)
