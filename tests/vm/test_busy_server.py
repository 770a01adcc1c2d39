"""`--once` and `scan` on a server where much has happened since a job crashed, with the real cron, sshd and logind."""

import json
import shlex
import shutil
import subprocess
import time
from pathlib import Path

import pytest
from support import is_running, later, put, reaper, run, sweep, until
from support.admin import scan

from vm.units import show, systemctl

TABLE = Path("/etc/cron.d/busy-server")
QUIETLY = "</dev/null >/dev/null 2>&1"


@pytest.fixture
def cron(scratch):
    def run_a_job(script):
        """cron takes its own start for a boot if this file is missing. Its restart ends no job."""
        done = scratch / f"done-{time.monotonic_ns()}"
        job = put(scratch / f"job-{done.name}", script)
        put(TABLE, f"@reboot root sh {job}; touch {done}\n")
        Path("/run/crond.reboot").unlink(missing_ok=True)
        systemctl("restart", "cron")
        until(done.exists)

    yield run_a_job
    systemctl("kill", "--signal=KILL", "cron")
    systemctl("stop", "cron")
    TABLE.unlink()


@pytest.fixture
def ssh(scratch):
    run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", scratch / "key", check=True)
    put(Path("/root/.ssh/authorized_keys"), (scratch / "key.pub").read_text())
    systemctl("start", "ssh")
    yield [
        "ssh",
        "-i",
        scratch / "key",
        "-o",
        "StrictHostKeyChecking=no",
        "-o",
        "UserKnownHostsFile=/dev/null",
        "server",
    ]
    run("loginctl", "terminate-user", "root")
    systemctl("stop", "ssh")
    shutil.rmtree("/root/.ssh")


@pytest.fixture
def service():
    started = []

    def start(*arguments):
        started.append(f"busy-{len(started)}.service")
        options = ["--quiet", "--collect", f"--unit={started[-1]}", "--property=KillSignal=KILL"]
        run("systemd-run", *options, *arguments, check=True)
        return started[-1]

    yield start
    run("systemctl", "stop", *started)


def test_a_lock_that_has_been_dead_for_long_is_still_stale(cron, ssh, service, locks, scratch, spawn):
    # Like nginx, it forks twice and overwrites its environment with a title.
    daemon = "use POSIX; fork and exit; setsid; fork and exit; $0 = q(server) x 500; sleep"
    forking = service("-p", "Type=forking", "-p", "GuessMainPID=no", "perl", "-e", daemon)
    cron(f"echo $$ > {locks}/a.lock; kill -9 $$")

    systemctl("restart", forking, "systemd-logind")
    run(*ssh, f"setsid -f sleep 600 {QUIETLY}", check=True)
    spawn(*ssh, "echo in; exec sleep 600", ready=True)
    service("unshare", "--pid", "--fork", "--mount-proc", "sh", "-c", "setsid -f sleep 600; exec sleep 600")
    runtime = shutil.copy("/usr/bin/unshare", "/usr/local/bin/conmon")
    subprocess.run(["setsid", "-f", runtime, "--pid", "--fork", "--kill-child", "sleep", "600"], check=True)
    (scratch / "gnupg").mkdir(0o700)
    cron(f"gpg-connect-agent --homedir {scratch}/gnupg /bye")

    assert "gpg-agent" in run("ps", "-e").stdout
    found = scan(locks)["a.lock"]
    assert found["action"] == "would-reap", found["message"]
    assert sweep(locks) == {"a.lock": "reaped owner-exited"}
    Path(runtime).unlink()


@pytest.mark.parametrize("start", ["setsid -f sh -c {}", "su jobs -c {}"])
def test_but_its_work_keeps_it_through_a_restart_of_cron_and_is_reported(cron, locks, scratch, start):
    """`su` moves the work into a session's scope, as a login does."""
    pid_file = put(scratch / "pid")
    pid_file.chmod(0o666)
    work = shlex.quote(f"sleep 3; sleep 600 {QUIETLY} & echo $! > {pid_file}")
    cron(f"echo $$ > {locks}/a.lock; {start.format(work)}; kill -9 $$")
    pid = int(until(pid_file.read_text))
    cron(":")
    assert sweep(locks) == {"a.lock": "kept children-running"}
    said = json.loads(reaper("status", "--json", "-w", locks, command=later(600)).stdout)
    assert (said["long_held"], f"{pid} (sleep)" in said["message"]) == (True, True)

    cron(f"setsid -f sleep 600 {QUIETLY}")  # tomorrow's helper
    run("sh", "-c", f"kill {pid}", check=True)
    until(lambda: not is_running(pid))
    assert sweep(locks) == {"a.lock": "reaped owner-exited"}


def test_so_does_the_work_of_a_service_that_has_been_started_again(service, locks, scratch):
    pid_file = put(scratch / "pid")
    work = f"until [ -e {scratch}/go ]; do sleep 0.2; done; sleep 600 & echo $! > {pid_file}"
    job = put(scratch / "job", f"[ -e {locks}/a.lock ] || {{ echo $$ > {locks}/a.lock; ({work}) & }}; exec sleep 600")
    unit = service("-p", "KillMode=process", "sh", job)
    until((locks / "a.lock").exists)
    systemctl("restart", unit)
    put(scratch / "go")
    pid = until(pid_file.read_text).strip()
    until(lambda: f"but {pid} (sleep) is still" in scan(locks)["a.lock"]["message"])
    run("sh", "-c", f"kill {pid}", check=True)
    until(lambda: sweep(locks) == {"a.lock": "reaped owner-exited"})
    assert is_running(show("MainPID", unit))
