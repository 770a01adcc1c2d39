"""Scripts that take the lock $L and start the work $W, which prints its PID."""

import os
import shlex
import signal
import sys

from support import is_running, put, until
from support.processes import kill

AS_CRON_DOES = ["sh", "-c", 'sh "$0"; :']
TAKE = "echo $$ > $L"
_ADOPTS = """import ctypes, os, subprocess, sys
ctypes.CDLL(None).prctl(36, 1, 0, 0, 0)
subprocess.Popen(sys.argv[1:], preexec_fn=os.setpgrp)
while True: os.wait()"""
LIKE_TINI = [sys.executable, "-c", _ADOPTS]  # it adopts orphans within its session, as `tini -s` does
WITH_AN_AUDIT_SESSION = ["sh", "-c", 'echo 0 > /proc/self/loginuid && sh "$0"; :']  # as pam_loginuid gives cron's jobs
_AGENT = """import os, time
if not os.fork():
    os.setsid()
    if not os.fork():
        for fd in range(3): os.dup2(os.open("/dev/null", os.O_RDWR), fd)
        time.sleep(600)
    os._exit(0)
os.wait()"""
START_AN_AGENT = shlex.join([sys.executable, "-c", _AGENT])  # as gpg and ssh do


class Job:
    def __init__(self, spawn, lock, script, launcher=AS_CRON_DOES):
        self.lock, scratch = lock, lock.parent.parent
        work = put(scratch / f"work-{lock.name}", "echo $$; exec sleep 600")
        file = put(scratch / f"job-{lock.name}", script)
        self.process = spawn(*launcher, file, env=os.environ | {"L": str(lock), "W": f"sh {work}"}, ready=True)
        self.work = int(self.process.said)

    @property
    def owner(self):
        return int(until(lambda: self.lock.exists() and self.lock.read_text()))


def end(*pids, number=signal.SIGKILL):
    for pid in pids:
        assert kill(pid, number)
        until(lambda pid=pid: not is_running(pid))
