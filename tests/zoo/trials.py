"""Run one way of locking, hit it with a signal, and see whether a second job gets in beside the first.

The witness is independent of the reaper and of the lock: the work takes a flock on another file.
"""

import contextlib
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

from support import IN_GUEST, REAPER, ROOT, is_running, put, until
from support.processes import children_and_orphans, children_of, end_descendants, kill, start_to_die_with_us

SIGNALS = [f"{name} {target}" for target in ("owner", "child", "group") for name in ("TERM", "KILL")]
WATCHERS = ("unwatched", "daemon", "--once")
SETTLE = 1.0 if IN_GUEST else 0.06  # for the signal and the daemon to do their worst
PATIENCE = 10
WORK = """use Fcntl ":flock"; my ($dir, $seconds) = @ARGV;
open WITNESS, "<$dir/witness"; open LOG, ">>$dir/log";
my $first = !-s "$dir/log";
syswrite LOG, (flock(WITNESS, LOCK_EX | LOCK_NB) ? "alone" : "double") . " $$\\n";
select undef, undef, undef, $seconds // 0;
select undef, undef, undef, 0.01 while $first && !defined $seconds && !-e "$dir/finish";
"""
HEADS = {
    "sh": "#!/bin/sh\nexport L='{L}' W='{W}' D='{D}'",
    "bash": "#!/bin/bash\nexport L='{L}' W='{W}' D='{D}'",
    "php": "#!/usr/bin/env php\n<?php $L = '{L}'; $W = '{W}';",
    "python": f"#!{sys.executable}\nimport fcntl, os, subprocess; L = '{{L}}'; W = '{{W}}'; D = '{{D}}'",
    "perl": "#!/usr/bin/perl\nuse Fcntl qw(:DEFAULT :flock); $L = '{L}'; $W = '{W}';",
}
QUIET = {"stdin": subprocess.DEVNULL, "stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
WITHOUT_JOURNAL = os.environ | {"PYTHONPATH": str(ROOT / "tests/support/without_journal")}


HAS_EVENTS = os.geteuid() == 0
RULES = "watch: [{}]\ninterval: 1h"
NEW_AUDIT_SESSION = "echo 0 > /proc/self/loginuid;"  # as pam_loginuid does for each of cron's jobs
# 19 other jobs begin with each trial's, in sessions of their own. Once that one is at work, $0 of them leave a helper.
CROWD = """for n in $(seq 19); do
    setsid sh -c "$1 read go <&3; [ $n -gt $0 ] && exec sleep 600; nohup sleep 600 &" &
done 3<&0; echo"""


def kill_at_once(doomed):
    """With their descendants, so that none cleans up after another."""
    for pid in doomed:
        kill(pid, signal.SIGSTOP)
        doomed += children_of(pid)
    for pid in reversed(doomed):
        kill(pid)
    until(lambda: not any(map(is_running, doomed)))


def command_lines():
    """Of each process that runs, with its PID."""
    for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
        with contextlib.suppress(OSError):
            line = Path(f"/proc/{pid}/cmdline").read_bytes()
            if is_running(pid):
                yield pid, line


class Cage:
    """One directory for a job's files, with a daemon that watches one of its two lock directories."""

    def __init__(self, scratch, has_a_daemon=True):
        self.directory, self._earlier = scratch / "job", children_and_orphans()
        self._watched, self._unwatched = scratch / "watched", scratch / "unwatched"
        for directory in (self._watched, self._unwatched):
            directory.mkdir()
            directory.chmod(0o777)
            put(directory.with_suffix(".yaml"), RULES.format(directory))
        self.before_each_job = ""
        self.daemon = None
        if not has_a_daemon:
            return
        if IN_GUEST:  # the real unit
            subprocess.run(["cp", self._watched.with_suffix(".yaml"), "/etc/reaper/reaper.yaml"], check=True)
            subprocess.run(["systemctl", "restart", "reaper"], check=True)
        else:
            with put(scratch / "daemon.log").open("a") as log:
                command = [*REAPER, "-c", self._watched.with_suffix(".yaml")]
                self.daemon = start_to_die_with_us(command, **QUIET | {"stderr": log}, env=WITHOUT_JOURNAL)
            self._earlier.add(self.daemon.pid)
        self.wait_for_the_daemon()

    def wait_for_the_daemon(self):
        canary = put(self._watched / "canary.lock", f"pid=4194000\nboot_id={'1' * 32}")
        until(lambda: not canary.exists())

    @contextlib.contextmanager
    def holding(self, code, language, watcher, seconds=""):
        self.lock = (self._watched if watcher == "daemon" else self._unwatched) / f"{time.monotonic_ns()}.lock"
        self.job, self._log = self.directory / "job", put(self.directory / "log")
        self._log.chmod(0o666)
        put(self.directory / "witness")
        self._work = f"perl {put(self.directory / 'work', WORK)} {self.directory} {seconds}".strip()
        self.write_the_job(code, language)
        self._started = []
        try:
            yield
            assert self.daemon is None or self.daemon.poll() is None
        finally:
            put(self.directory / "finish")
            for process in self._started:
                process.kill()
                process.wait()
            end_descendants(self._earlier)
            shutil.rmtree(self.directory)
            subprocess.run(["rm", "-rf", *self.lock.parent.glob(f"*{self.lock.name}*")], check=True)

    def write_the_job(self, code, language):
        put(self.job, f"{HEADS[language].format(L=self.lock, W=self._work, D=self.directory)}\n{code}\n").chmod(0o755)

    def run_as_usual(self):
        """From its start to its end, with no signal."""
        finish = put(self.directory / "finish")
        self.launch("$JOB; :").wait()
        finish.unlink()
        put(self._log)
        time.sleep(SETTLE)

    def launch(self, launcher):
        environment = WITHOUT_JOURNAL | {
            "JOB": str(self.job),
            "REAPER": " ".join(REAPER),
            "TMPDIR": str(self.directory),
        }
        command = ["sh", "-c", self.before_each_job + launcher]
        self._started.append(subprocess.Popen(command, env=environment, start_new_session=True, **QUIET))
        return self._started[-1]

    def start_anew(self, way):
        """Returns once the work runs, and will go on."""
        put(self._log)
        self.launch(way.launcher)
        until(self.runs)
        if way.locks_late:
            until(lambda: self.lock.exists() and self.lock.read_text())

    def crash(self, spared=()):
        """One that is forked meanwhile comes to us as an orphan, and goes in a further round."""
        while running := list(filter(is_running, children_and_orphans() - self._earlier - set(spared))):
            kill_at_once(running)

    def runs(self):
        return [line.split() for line in self._log.read_text().splitlines()]

    def processes(self):
        """Those of the jobs, which have this directory in their command lines."""
        return {pid for pid, line in command_lines() if bytes(self.directory) in line}

    def has_ended(self):
        """A subshell becomes its last command, the `rm` of the lock, and has no command line while it does so."""
        ours = children_and_orphans()
        for pid, line in command_lines():
            if b"import stand_in" in line:  # the guard of `hold`, which sleeps until its next heartbeat
                continue
            if bytes(self.directory) in line or bytes(self.lock) in line:
                return False
            if not line and pid in ours:
                return False
        return True

    def try_again(self):
        """Returns whether the job got in."""
        before, known = len(self.runs()), self.processes()
        self.launch("$JOB").wait()
        until(lambda: len(self.runs()) > before or not self.processes() - known)
        return len(self.runs()) > before

    def reaper(self, *arguments):
        command = [*REAPER, *arguments, "-c", self.lock.parent.with_suffix(".yaml")]
        return subprocess.run(command, capture_output=True, text=True, env=WITHOUT_JOURNAL).stdout

    def worker(self):
        """It has logged its PID, which in a PID namespace of its own is 1."""
        pid = int(self.runs()[0][1])
        work = b"perl\0%s/work" % bytes(self.directory)
        return pid if pid != 1 else next(pid for pid, line in command_lines() if line.startswith(work))

    def owner(self):
        """The PID in the lock, if that runs, or else the job's first process."""
        lock, text = self.lock, ""
        with contextlib.suppress(OSError):
            text = os.readlink(lock) if lock.is_symlink() else (lock / "pid" if lock.is_dir() else lock).read_text()
        named, running = (
            map(int, re.findall('"pid": ([0-9]+)', text) or re.findall("[0-9]+", text)[-1:]),
            self.processes(),
        )
        return next(iter(set(named) & running), min(running))


def send(cage, what):
    name, target = what.split()
    number, owner = getattr(signal, f"SIG{name}"), cage.owner()
    if target == "group":
        assert IN_GUEST or kill(owner, 0)  # so that group is ours, and has a member
        os.killpg(os.getpgid(owner), number)
    else:
        pid = owner if target == "owner" else cage.worker()
        os.kill(pid, number) if IN_GUEST else kill(pid, number)  # a unit's processes are not our descendants


def trial(cage, way, what, watcher, pause, helpers, delay=0):
    """Returns whether the job ran twice at once, and what became of the lock after it had wholly ended."""
    with cage.holding(way.code, way.language, watcher):
        if way.names_nobody and watcher == "daemon":
            cage.run_as_usual()
        crowd = subprocess.Popen(
            ["sh", "-c", CROWD, str(helpers), cage.before_each_job],
            **QUIET | {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE},
        )
        crowd.stdout.readline()
        cage.start_anew(way)
        crowd.stdin.close()
        crowd.stdout.close()
        crowd.wait()
        time.sleep(pause + delay)
        if watcher == "--once" and pause > SETTLE / 2:
            cage.reaper("--once")  # sometimes it has seen the job alive
        send(cage, what)
        time.sleep(SETTLE)
        if watcher == "--once":
            cage.reaper("--once")
        cage.try_again()
        double = any(word == "double" for word, _ in cage.runs())
        put(cage.directory / "finish")
        until(cage.has_ended)
        if watcher == "unwatched":
            return double, ""
        return double, fate(cage, watcher)


def fate(cage, watcher):
    deadline = time.monotonic() + (PATIENCE if watcher == "daemon" and HAS_EVENTS else 3 * SETTLE)
    while time.monotonic() < deadline:
        if watcher == "--once":
            cage.reaper("--once")
        if not os.path.lexists(cage.lock) or cage.try_again():
            return "freed"
        time.sleep(SETTLE / 3)
    statuses = map(json.loads, cage.reaper("status", "--json").splitlines())
    status = next((each for each in statuses if each["path"] == str(cage.lock)), None)
    if status is None or status["next_step"].startswith("none"):
        return "STUCK"
    return "kept" if status["reason"] == "children-running" else "reported"


def contend(cage, code, watcher, seconds, work):
    """Returns the numbers of runs and of double runs."""
    with cage.holding(code, "sh", watcher, work):
        loops = [cage.launch(f"until [ -e {cage.directory}/finish ]; do $JOB; done") for _ in range(3)]
        time.sleep(seconds)
        put(cage.directory / "finish")
        for loop in loops:
            loop.wait()
        return len(cage.runs()), sum(word == "double" for word, _ in cage.runs())
