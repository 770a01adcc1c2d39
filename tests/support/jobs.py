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
START_AN_AGENT = "TMPDIR=${0%/*} ssh-agent >/dev/null"  # only root may see which program that is
_CLONE = """import ctypes, os, platform, signal, sys, time
print(os.getpid(), file=open(os.environ["L"], "w"), flush=True)
time.sleep(0.1)
if not ctypes.PyDLL(None).syscall({"x86_64": 56}.get(platform.machine(), 220), 0x8000 | signal.SIGCHLD, 0, 0, 0, 0):
    exec(sys.argv[1])
time.sleep(600)"""
BECOME_THE_WORK = "os.execvp('sh', os.environ['W'].split())"


def with_clone_parent(childs_code):
    """The kernel takes that child for one of the owner's parent."""
    return "exec " + shlex.join([sys.executable, "-c", _CLONE, childs_code])


# Each starts $W so that it outlives its parent.
_LEAVE = "os.fork() and os._exit(0)"
_PYTHON_DAEMON = f"import os, sys; {_LEAVE}; os.setsid(); {_LEAVE}; os.execvp(sys.argv[1], sys.argv[1:])"
_PERL_DAEMON = "use POSIX; fork and exit; setsid; open STDIN, q(/dev/null); exec @ARGV"
NOWHERE = "</dev/null >/dev/null 2>&1"
DAEMONISERS = {
    "a subshell": "($W &)",
    "nohup": f"(nohup $W {NOWHERE} &)",
    "disown": f"bash -mc '$W {NOWHERE} & disown'",
    "setsid -f": "setsid -f $W",
    "setsid -f, to /dev/null": f"setsid -f $W {NOWHERE}",
    "su": 'su -s /bin/sh nobody -c "$W &"',
    "Python's double fork": f'{sys.executable} -c "{_PYTHON_DAEMON}" $W {NOWHERE}',
    "Perl's fork and setsid": f"perl -e '{_PERL_DAEMON}' $W",
    "PHP's exec": f"""php -r 'exec("nohup $argv[1] {NOWHERE} &");' -- "$W" """.strip(),
    "start-stop-daemon": "/sbin/start-stop-daemon --start --background --pidfile /nonexistent -a /usr/bin/env -- $W",
    "daemonize": "daemonize /usr/bin/env $W",
    "screen": "SCREENDIR=$(mktemp -d) screen -dm $W",
    "a PID namespace": "unshare --pid setsid -f $W",
}
NEED_ROOT = ("su", "a PID namespace")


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
