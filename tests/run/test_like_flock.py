"""The same lines under flock(1) and under `reaper run`. $LOCKED is the one or the other, with its lock."""

import contextlib
import os
import pty
import re
import shlex
import shutil
import signal
import subprocess
import sys
import time

import pytest
from support import ALICE, REAPER, ROOT, is_running, put, run, until
from support.processes import kill

from reaper.linux.machine import readable

WORK = "sh -c 'echo $$; exec sleep 600'"


class Tool:
    def __init__(self, name, scratch, spawn):
        self.directory, self._spawn = scratch / name, spawn
        self.directory.mkdir()
        self.directory.chmod(0o777)
        lock = self.directory / "job.lock"
        is_flock = name == "flock"
        self.words = ["flock", lock] if is_flock else [*REAPER, "run", "--lock", lock, "--wait", "1m", "--"]
        self._try = ["flock", "-n", lock] if is_flock else [*REAPER, "run", "--lock", lock, "--busy-exit", "1"]
        self.env = os.environ | {"LOCKED": " ".join(map(str, self.words)), "D": str(self.directory), "PS1": "$ "}

    def is_free(self):
        return run(*self._try, "true").returncode == 0

    def sh(self, line, shell="sh"):
        done = run(shell, "-c", line, env=self.env, start_new_session=True, timeout=100)
        return done.returncode, done.stdout

    def start(self, line, **options):
        return self._spawn("sh", "-c", line, env=self.env, **{"ready": True} | options)

    @contextlib.contextmanager
    def terminal(self):
        shell, terminal = pty.fork()
        if not shell:
            os.execvpe("bash", ["bash", "--norc", "-i"], self.env | {"HISTFILE": ""})

        def type_and_see(keys, expected):
            os.write(terminal, keys.encode())
            seen = ""
            while not (found := re.search(expected, seen)):
                assert readable([terminal], 60), seen
                seen += os.read(terminal, 4096).decode()
            return found[0]

        try:
            yield type_and_see
        finally:
            os.close(terminal)


@pytest.fixture(params=["flock", "reaper"])
def tool(request, scratch, spawn, lock):
    """Each test states what flock does, and must pass for both."""
    return Tool(request.param, scratch, spawn)


def python(code):
    return shlex.join([sys.executable, "-c", f"import os, signal, subprocess, sys, time\n{code}"])


@pytest.mark.parametrize(
    "line",
    [
        "$LOCKED sh -c 'echo out; exit 3'; echo $?",
        "echo in | $LOCKED cat | tr a-z A-Z",
        "$LOCKED yes | head -1",
        "$LOCKED sh -c 'kill $$'; echo $?",
        "$LOCKED sh -c 'ps -o pgid=,sid= -p $$,$0 | uniq | wc -l' $$",
        "nohup $LOCKED grep '^Sig[BI]' /proc/self/status",
        "trap '' PIPE XFSZ USR1 INT; $LOCKED grep '^Sig[BI]' /proc/self/status; :",
        "$LOCKED grep '^Sig[BI]' /proc/self/status & wait",
        "umask 27; cd /; ulimit -n 64; $LOCKED sh -c 'umask; pwd; ulimit -n'",
        "echo seven | $LOCKED sh -c 'cat <&7; echo nine >&9' 7<&0 9>&1 </dev/null",
        "timeout 600 $LOCKED sh -c 'exit 5'; echo $?",
        python(
            "print(subprocess.run([*os.environ['LOCKED'].split(), 'grep', '^Sig[BI]', '/proc/self/status']).returncode)"
        ),
        pytest.param("sudo -E $LOCKED sh -c 'id -u; exit 4'; echo $?", marks=pytest.mark.root),
    ],
)
def test_a_line_from_cron(scratch, spawn, line):
    flock, reaper = (Tool(name, scratch, spawn) for name in ("flock", "reaper"))
    expected = flock.sh(line)
    assert expected[1]
    assert (reaper.sh(line), reaper.is_free()) == (expected, True)


@pytest.mark.parametrize("rest", ["sleep 600 &", "nohup sleep 600 &", "setsid sleep 600 &", "(setsid sleep 600 &)"])
def test_work_in_the_background_holds_the_lock_but_not_the_caller(tool, rest):
    assert tool.sh(f"$LOCKED sh -c '{rest}' >/dev/null 2>&1; echo $?") == (0, "0\n")
    assert not tool.is_free()


def test_the_real_gpg_agent_does_not(tool):
    assert tool.sh("$LOCKED gpg-connect-agent --homedir $D /bye 2>/dev/null") == (0, "")
    assert tool.is_free()
    assert tool.sh("gpg-connect-agent --homedir $D --no-autostart 'getinfo pid' /bye")[1].startswith("D ")


@pytest.mark.root
def test_nor_does_the_real_ssh_master(tool):
    here = tool.directory
    os.makedirs("/run/sshd", exist_ok=True)
    run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", here / "key", check=True)
    put(
        here / "sshd",
        f"HostKey {here}/key\nAuthorizedKeysFile {here}/key.pub\nStrictModes no\nUsePAM no\nPermitRootLogin yes",
    )
    users = put(here / "passwd", f"root:x:0:0::{here}:/bin/sh\nsshd:x:{ALICE}:{ALICE}::/run/sshd:/bin/false\n")
    shadow = put(here / "shadow", "root:*:19000:0:99999:7:::\n")
    privately = f"mount --bind {users} /etc/passwd; mount --bind {shadow} /etc/shadow"
    server = f"unshare -m sh -ec '{privately}; exec {ROOT}/build/sshd/usr/sbin/sshd -e -i -f {here}/sshd'"
    # The server is not started by the job, and has no port: it talks through two FIFOs.
    os.mkfifo(here / "to")
    os.mkfifo(here / "from")
    tool.start(f"exec {server} <$D/to >$D/from", ready=False)
    proxy = put(here / "proxy", f"exec 3<&0; cat <&3 >{here}/to & exec cat {here}/from")
    options = f"IdentityFile {here}/key\nProxyCommand setsid sh {proxy}\n"
    options += "StrictHostKeyChecking no\nUserKnownHostsFile /dev/null"
    put(
        here / "ssh",
        f"{options}\nUser root\nControlMaster auto\nControlPath {here}/master\nControlPersist 10m\nBatchMode yes",
    )
    assert tool.sh("$LOCKED ssh -F $D/ssh server echo there") == (0, "there\n")
    assert tool.is_free()
    assert tool.sh("ssh -F $D/ssh -O check server")[0] == 0


def test_the_caller_sees_a_descriptor_close_while_a_helper_lives_on(tool):
    helper = "sleep 600 >/dev/null 2>&1 3>&- &"
    assert tool.sh(f"$LOCKED sh -c 'echo three >&3; {helper}' 3>&1 >/dev/null 2>&1 | cat") == (0, "three\n")
    assert not tool.is_free()


@pytest.mark.parametrize("name", ["KILL", "TERM"])
def test_timeout_ends_the_job(tool, name):
    timeout = tool.start(f'exec timeout -s {name} 600 $LOCKED sh -c "{WORK.replace("$", chr(92) + "$")}; :"')
    timeout.send_signal(signal.SIGALRM)  # as its time runs out
    until(lambda: not is_running(timeout.said))
    until(tool.is_free)


@pytest.mark.parametrize("name", ["TERM", "HUP", "INT"])
def test_a_signal_to_the_group_ends_it_with_that_signal(tool, name):
    wrapper = tool.start(f"exec $LOCKED {WORK}")
    os.killpg(wrapper.pid, getattr(signal, f"SIG{name}"))
    assert wrapper.wait(60) == -getattr(signal, f"SIG{name}")


def test_a_signal_to_the_group_reaches_the_job_once(tool):
    count = "signal.pthread_sigmask(0, {10}); print('in', flush=True)\n"
    count += "while signal.sigtimedwait({10}, 60): print('got', flush=True)"
    wrapper = tool.start(f"exec $LOCKED {python(count)}", bufsize=0, text=False)
    os.killpg(wrapper.pid, signal.SIGUSR1)
    assert wrapper.stdout.readline() == b"got\n"
    assert not readable([wrapper.stdout.fileno()], 0.5)


def test_a_run_that_is_suspended_while_it_waits_blocks_nobody(tool):
    holder = tool.start("exec $LOCKED sh -c 'echo in; read go'")
    waiter = tool.start("exec $LOCKED echo ran", ready=False)
    time.sleep(0.5)  # any moment will do
    os.killpg(waiter.pid, signal.SIGSTOP)
    time.sleep(0.3)  # for a try that was under way
    holder.stdin.close()
    holder.wait()
    deadline = time.monotonic() + 0.6
    while time.monotonic() < deadline:
        assert tool.is_free()
    os.killpg(waiter.pid, signal.SIGCONT)
    assert waiter.stdout.read() == "ran\n"


@pytest.mark.parametrize("shell", ["bash", "sh"])
@pytest.mark.parametrize("job", ["echo $((6*7)); read x", 'trap "exit 1" INT; echo $((6*7)); read x'])
def test_ctrl_c_stops_the_calling_script(tool, shell, job):
    script = put(tool.directory / "script", f"$LOCKED sh -c '{job}'\ntouch $D/went-on")
    with tool.terminal() as type_and_see:
        type_and_see(f"{shell} {script}\n", "42\r")
        type_and_see("\x03", r"\$ ")
        until(tool.is_free)  # or the job might still read what we type
        assert type_and_see("echo status-$?\n", r"status-\d+") == "status-130"
    assert not (tool.directory / "went-on").exists()


def test_the_caller_and_the_job_can_both_read_the_terminal(tool):
    job = "echo $((6*7)); until [ -e $D/go ]; do sleep .05; done; read x; echo job-$x"
    lines = f"$LOCKED sh -c '{job}' </dev/tty &\nread x; echo caller-$x; touch $D/go; wait"
    with tool.terminal() as type_and_see:
        type_and_see(f"sh {put(tool.directory / 'script', lines)}\n", "42\r")
        assert type_and_see("one\n", "caller-one|Stopped") == "caller-one"
        assert type_and_see("two\n", "job-two|Stopped") == "job-two"


def test_a_suspended_job_ends_with_its_terminal(tool):
    with tool.terminal() as type_and_see:
        work = type_and_see(f"$LOCKED {WORK.replace('$$', 'pid-$$')}\n", r"pid-\d+")[4:]
        type_and_see("\x1a", "Stopped")
    until(lambda: not is_running(work))
    until(tool.is_free)


# The differences that are meant. docs/run.md lists them.


def test_a_signal_to_the_wrapper_alone_reaches_the_main_process_alone(start):
    wrapper = start("trap 'echo trapped' USR1; sleep 600 & echo $!; wait; read x")
    wrapper.send_signal(signal.SIGUSR1)
    assert (wrapper.stdout.readline(), is_running(wrapper.said)) == ("trapped\n", True)


def test_but_if_that_dies_of_it_the_rest_of_its_group_gets_it_too(start, lock):
    wrapper = start(f"{WORK}; :")
    wrapper.terminate()
    assert wrapper.wait(60) == 143
    until(lambda: not lock.exists())


@pytest.mark.parametrize(("ending", "is_free"), [("sys.exit(1)", True), ("os.kill(os.getpid(), 9)", False)])
def test_after_a_kill_a_daemon_holds_the_lock_too(scratch, spawn, ending, is_free):
    tool, daemon = Tool("reaper", scratch, spawn), "subprocess.Popen(['sleep', '600'], start_new_session=True)"
    tool.sh(f"$LOCKED {python(f'{daemon}; {ending}')} >/dev/null 2>&1")
    assert tool.is_free() == is_free


def test_work_that_closes_its_descriptors_but_stays_in_the_session_holds_it_too(scratch, spawn):
    tool = Tool("reaper", scratch, spawn)
    _, work = tool.sh("$LOCKED " + python("print(subprocess.Popen(['sleep', '600'], stdout=-3, stderr=-3).pid)"))
    assert not tool.is_free()
    kill(work)
    until(tool.is_free)


@pytest.mark.parametrize("shadow", ["json", "signal", "argparse", "struct"])
def test_a_pythonpath_for_the_job_does_not_break_the_command_that_pip_installed(lock, scratch, shadow):
    put(scratch / "lib" / f"{shadow}.py", "raise SystemExit('the job\\'s own')")
    command = shutil.which("reaper", path=os.path.dirname(sys.executable)) or ROOT / ".venv/bin/reaper"
    env = os.environ | {"PYTHONPATH": str(scratch / "lib")}
    assert run(command, "run", "--lock", lock, "printenv", "PYTHONPATH", env=env).stdout == f"{scratch}/lib\n"


def test_nor_does_pythonhome_break_that_of_the_package(lock, installed):
    env = os.environ | {"PYTHONHOME": "/nowhere"}
    assert (
        run(*installed, "run", "--lock", lock, "printenv", "PYTHONHOME", env=env, stdin=subprocess.DEVNULL).stdout
        == "/nowhere\n"
    )
