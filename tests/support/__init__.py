"""Helpers that all kinds of test share."""

import ctypes
import json
import os
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

from support.processes import stat_of

ROOT = Path(__file__).parents[2]
IN_GUEST = "reaper.test-guest" in Path("/proc/cmdline").read_text().split()
IN_CONTAINER = os.stat("/proc/self/ns/pid").st_ino != 0xEFFFFFFC
REAPER = [shutil.which("reaper")] if IN_GUEST else [sys.executable, "-m", "reaper"]
RELEASE_VERSION = "0.3.0"
RELEASE_DIRECTORY = ROOT / "build/releases/f261b2d"
# The guest's Python has no watchdog or cronsim of its own.
_RELEASE_PATH = f"{RELEASE_DIRECTORY}:{ROOT}/build/vendor" if IN_GUEST else RELEASE_DIRECTORY
RELEASE_PYTHON = ["env", "--chdir=/", f"PYTHONPATH={_RELEASE_PATH}", sys.executable]
RELEASED_REAPER = [*RELEASE_PYTHON, "-m", "reaper"]
HOST = os.uname().nodename
BOOT_ID = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
PATIENCE = int(os.environ.get("TEST_PATIENCE", 120 if IN_GUEST else 60))  # seconds, for any condition
HAS_PIDFD = hasattr(os, "pidfd_open")
CLONE_NEWNS = 0x20000
ALICE, BOB = 61001, 61002
_PORTS = (3000, 3306, 5000, 5432, 6379, 8000, 8080, 8443, 8888, 9000, 9090, 9200, 11211, 27017, 443)  # doubtful as PIDs
SINGLETON = f"import.{'ab' * 32}.lock"


def run(*command, check=False, timeout=300, **options):
    options.setdefault("stdin", None if "input" in options else subprocess.DEVNULL)
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=timeout, **options)
    assert "Traceback" not in done.stderr, done.stderr
    assert not check or done.returncode == 0, done.stdout + done.stderr
    return done


def hide_the_machines_run():
    """As root, keep what the reaper shares below /run to ourselves, and its state."""
    if os.geteuid() == 0 and ctypes.CDLL(None).unshare(CLONE_NEWNS) == 0:
        run("mount", "--make-rprivate", "/", check=True)
        run("mount", "-n", "-t", "tmpfs", "-o", "mode=755", "tmpfs", "/run", check=True)
        os.environ["REAPER_STATE_DIRECTORY"] = "/run/reaper-state"


def later(seconds):
    """The reaper, as if that much time had passed. No test can make a lock old, since nobody can set a ctime back."""
    clock = f"import time; real = time.time; time.time = lambda: real() + {seconds}"
    uptime = f"read = time.clock_gettime; time.clock_gettime = lambda clock: read(clock) + {seconds}"
    library = "import sys; sys.path.append('/usr/local/lib/reaper'); " if IN_GUEST else ""
    return [sys.executable, "-c", f"{library}{clock}; {uptime}; import reaper.__main__"]


def reaper(*arguments, command=REAPER, **options):
    return run(*command, *arguments, **options)


def claim_of_a_crashed_reaper(lock):
    """Make this lock, and let a reaper die in the middle of its removal. Return the claim, which has the lock in it."""
    dies = "import os, reaper.cli, reaper.removal.slot as s; s.Slot.settle = lambda *_: os._exit(9); reaper.cli.main()"
    put(lock, dead_pid())
    assert run(sys.executable, "-c", dies, "--once", "--children", "ignore", "-w", lock.parent).returncode == 9
    return lock.with_name(".reaper.claim")


def sweep(directory, *flags, **options):
    """A heartbeat can fall into a sweep. Such a lock is left to the next one, as under cron."""
    outcomes = sweep_only_once(directory, *flags, **options)
    for _ in range(5):
        if changed := [name for name, outcome in outcomes.items() if outcome == "kept changed"]:
            again = sweep_only_once(directory, *flags, **options)
            outcomes |= {name: again[name] for name in changed if name in again}
    return outcomes


def sweep_only_once(directory, *flags, status=0, **options):
    """`reaper --once`, as "action reason" by path below the directory."""
    done = reaper("--once", "--json", "-w", directory, *flags, **options)
    assert done.returncode == status, done.stdout + done.stderr
    objects = map(json.loads, done.stdout.splitlines())
    return {os.path.relpath(each["path"], directory): f"{each['action']} {each['reason']}" for each in objects}


def as_user(uid, *groups):
    return ["setpriv", f"--reuid={uid}", f"--regid={uid}", f"--groups={','.join(map(str, (uid, *groups)))}"]


def until(condition, timeout=PATIENCE):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still not true: line {condition.__code__.co_firstlineno}"
        time.sleep(0.2 if IN_GUEST else 0.01)
    return result


def stays(condition, looked, seconds=0.5):
    """Until `looked` shows that whoever could end the condition has had its chance, and then for a while longer."""

    def has_looked():
        evidence = looked()
        assert condition()
        return evidence

    until(has_looked)
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        assert condition()
        time.sleep(0.02)


def wait_until_older(path, seconds):
    until(lambda: time.time() - max(path.lstat().st_mtime, path.lstat().st_ctime) > seconds)


def wait_for_heartbeats(path, count):
    for _ in range(count):
        last = path.stat().st_mtime_ns
        until(lambda last=last: path.stat().st_mtime_ns > last)


def gone(path):
    until(lambda: not os.path.lexists(path))


def skip_in_a_container():
    if IN_CONTAINER:
        pytest.skip("needs the host's PID namespace: in a container, a missing PID proves nothing")


def dead_pid(program="true"):
    skip_in_a_container()
    process = subprocess.Popen([program])
    process.wait()
    return dead_pid(program) if process.pid in _PORTS else process.pid


def is_running(pid):
    fields = stat_of(pid)
    return fields is not None and fields[0] != "Z"


def start_ticks(pid):
    return int(stat_of(pid)[19])


def put(path, content="", age=0, uid=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else str(content).encode())
    if uid is not None:
        os.chown(path, uid, uid)
    return backdate(path, age) if age else path


def backdate(path, age):
    os.utime(path, (time.time() - age,) * 2, follow_symlinks=False)
    return path


def names(directory):
    return sorted(os.listdir(directory))


def tree(directory):
    """All that a change below the directory would show in."""
    found = {path: path.lstat() for path in [directory, *directory.rglob("*")]}
    return {path: (info.st_ino, info.st_mtime_ns, info.st_ctime_ns) for path, info in found.items()}


def logged_reaps(text):
    """The fields of the reaps that went to standard error."""
    lines = (line for line in text.splitlines() if "REAPER_EVENT='reaped'" in line)
    return [dict(re.findall(r"REAPER_(\w+)='([^']*)'", line)) for line in lines]


class Journal:
    def __init__(self, since=()):
        self._since = since

    def entries(self, event=None):
        run("journalctl", "--sync", check=True)
        match = [f"REAPER_EVENT={event}"] if event else []
        done = run("journalctl", "--all", "-q", "-o", "json", *self._since, "SYSLOG_IDENTIFIER=reaper", *match)
        return [json.loads(line) for line in done.stdout.splitlines()]

    def wait_for(self, event, count=1):
        until(lambda: len(self.entries(event)) >= count)
        return self.entries(event)


def under(lock, *arguments, **options):
    return reaper("run", "--lock", lock, *arguments, **options)
