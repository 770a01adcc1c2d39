"""The image of docs/examples/Dockerfile under real podman, in each way that docs/hosts.md gives to run it.

No registry is asked. Debian 13, with its Python 3.13 and pip, stands in for the image that the Dockerfile names.
"""

import contextlib
import importlib.metadata
import json
import os
import shutil
import sys
import tempfile
import time
from pathlib import Path

import pytest
from support import ROOT, gone, put, run, stays, until, wait_until_older

pytestmark = [pytest.mark.root, pytest.mark.host]
BASE = ROOT / "build/sidecar-base.tar"
LIMITS = ("--ulimit=nofile=1024:1024", "--ulimit=nproc=1024:1024")
CAPABILITIES = ("--cap-add=SYS_PTRACE", "--cap-add=LEASE")
KERNEL_EVENTS = ("--network=host", "--cap-add=NET_ADMIN", "--cap-add=SYS_ADMIN")
HOSTS_PIDS = ("--pid=host", "--uts=host")
JOBS_PIDS = ("--pid=container:job", "--uts=container:job")
OWN_PIDS = ("--uts=host",)
LOCAL = ("--shared", "false")
CLOCK_SLACK = 5

# As a container's first process, which like most has a child. A restarted job finds its old lock and leaves it alone.
IDLE = "while :; do sleep 600 & wait; done"
AS_PID_1 = f"test -e /ran || echo $$ > /locks/first.pid; touch /ran; {IDLE}"
PLAIN = "echo $$ > /locks/{0}.lock; exec sleep 600"
NAMED = "echo $(uname -n):$$ > /locks/{0}.lock; exec sleep 600"
WITH_A_CHILD = "sleep 600 & echo $! > /tmp/child; echo $$ > /locks/{0}.lock; wait"
TOUCH = "touch /locks/{0}.lock; exec sleep 600"


def make_the_base():
    query = ("--format", "$(REPO_URI)", "Label: Debian")
    mirrors = [f"deb {uri} trixie main" for uri in run("apt-get", "indextargets", *query).stdout.split()[:1]]
    options = ("--quiet", "--mode=root", "--variant=essential", "--include=python3-pip", "--dpkgopt=force-unsafe-io")
    unfinished = BASE.with_suffix(".new.tar")
    BASE.parent.mkdir(exist_ok=True)
    run("unshare", "--mount", "mmdebstrap", *options, "trixie", unfinished, *mirrors, check=True, timeout=1200)
    unfinished.rename(BASE)


def download_wheels(directory):
    needed = [each for each in importlib.metadata.requires("lock-reaper") if "extra ==" not in each]
    options = ("--quiet", "--python-version=3.13", "--only-binary=:all:", f"--dest={directory}")
    run(sys.executable, "-m", "pip", "download", *options, "setuptools", *needed, check=True)


class Podman:
    """With runc. Podman shares PIDs only if it manages cgroups, and for that crun needs CAP_SYS_RESOURCE."""

    def __init__(self, home):
        self.cgroup = home.name
        places = (f"--root={home}/storage", f"--runroot={home}/run", f"--tmpdir={home}/run/tmp")
        engine = ("--storage-driver=overlay", "--cgroup-manager=cgroupfs", "--events-backend=none")
        self.command = ["podman", *places, *engine, f"--runtime={shutil.which('runc')}"]

    def __call__(self, *arguments):
        return run(*self.command, *arguments, check=True).stdout

    def build(self, wheels):
        settings = (
            "PATH=/usr/local/bin:/usr/bin",
            "PIP_BREAK_SYSTEM_PACKAGES=1",
            "PIP_NO_INDEX=1",
            "PIP_FIND_LINKS=/w",
        )
        self("import", *(f"--change=ENV {each}" for each in settings), BASE, "localhost/base")
        offline = ("--pull=never", "--from=localhost/base", "--network=none", f"--volume={wheels}:/w:ro")
        file = ROOT / "docs/examples/Dockerfile"
        self("build", *offline, *LIMITS, f"--cgroup-parent=/{self.cgroup}/build", f"--file={file}", "-t=reaper", ROOT)


@pytest.fixture(scope="module")
def podman():
    assert shutil.which("runc"), "needs runc"
    if not BASE.exists():
        make_the_base()
    with tempfile.TemporaryDirectory(prefix="reaper-test-") as home, contextlib.ExitStack() as undo:
        podman = Podman(Path(home))
        run("mount", "-t", "cgroup2", "none", "/sys/fs/cgroup", check=True)
        undo.callback(run, "umount", "--lazy", "/sys/fs/cgroup")
        undo.callback(run, "find", f"/sys/fs/cgroup/{podman.cgroup}", "-type", "d", "-delete")
        undo.callback(run, "umount", "--lazy", f"{home}/storage/overlay")
        download_wheels(f"{home}/wheels")
        podman.build(f"{home}/wheels")
        yield podman


class Pod:
    """A container `job`, a container `sidecar`, and their volume."""

    def __init__(self, podman, locks):
        self.podman, self.locks = podman, locks
        self._watch = ["--watch", "/locks"]
        self._options = [*LIMITS, "--pull=never", f"--volume={locks}:/locks"]
        self._options += [f"--cgroup-parent=/{podman.cgroup}", "--pids-limit=0"]

    def start(self, script=IDLE, *options, name="job"):
        options += (f"--name={name}", f"--hostname={name}", "--network=none", "--entrypoint=sh")
        self.podman("run", "--detach", *self._options, *options, "reaper", "-c", script)

    def start_the_sidecar(self, *options, rule=()):
        """Without a rule, it runs the image's own command."""
        self._watch += rule
        network = [] if "--network=host" in options else ["--network=none"]
        arguments = [*self._watch, "--interval", "1s"] if rule else []
        self.podman("run", "--detach", "--name=sidecar", *self._options, *network, *options, "reaper", *arguments)
        until(self.events)

    def job(self, name, script, user=0):
        """Returns its lock, once that is taken."""
        lock = self.locks / f"{name}.lock"
        self.podman(
            "exec", "--detach", f"--user={user}", "job", "sh", "-c", f"echo $$ > /tmp/{name}; {script.format(name)}"
        )
        until(lock.exists)
        return lock

    def crash(self, *names):
        self.podman("exec", "job", "sh", "-c", f"cd /tmp; kill -9 $(cat {' '.join(names)})")

    def ask(self, *arguments):
        return run(*self.podman.command, "exec", "sidecar", "reaper", *arguments, *self._watch)

    def reasons(self):
        lines = map(json.loads, self.ask("status", "--json").stdout.splitlines())
        return {os.path.basename(each["path"]): each["reason"] for each in lines}

    def keeps(self, lock, reason):
        stays(lock.exists, lambda: self.reasons().get(lock.name) == reason, seconds=1.5)

    def events(self):
        """All that it prints is JSON, on standard output."""
        logs = run(*self.podman.command, "logs", "sidecar", check=True)
        assert logs.stderr == ""
        return list(map(json.loads, logs.stdout.splitlines()))

    def ends_quietly(self, **reaps):
        """It is healthy, has warned of nothing, has reaped these locks for these reasons, and stops when asked."""
        health = self.ask("status", "--health")
        assert health.returncode == 0, health.stdout
        began = time.monotonic()
        self.podman("stop", "--time=30", "sidecar")
        assert time.monotonic() - began < 10  # when podman would kill it by default
        assert self.podman("inspect", "--format={{.State.ExitCode}}", "sidecar") == "0\n"
        events = self.events()
        assert [each for each in events if int(each["priority"]) <= 4] == []
        assert {Path(each["lock"]).stem: each["reason"] for each in events if each["event"] == "reaped"} == reaps


@pytest.fixture
def pod(podman, locks):
    run("mount", "-t", "tmpfs", "-o", "mode=777", "tmpfs", locks, check=True)  # which no other container can reach
    yield Pod(podman, locks)
    for name in ("sidecar", "neighbour", "job", "holder"):
        podman("rm", "--force", "--ignore", "--time=0", name)


def crash_beside_a_live_job(pod, alive):
    """Returns the reaps to expect."""
    live = pod.job("live", PLAIN, user=1234)
    crashed = pod.job("crashed", PLAIN, user=1234)
    pod.keeps(crashed, alive)
    pod.crash("crashed")
    gone(crashed)

    parent = pod.job("parent", WITH_A_CHILD)
    pod.keeps(parent, alive)
    pod.crash("parent")
    pod.keeps(parent, "children-running")
    pod.crash("child")
    gone(parent)
    pod.keeps(live, alive)
    return {"crashed": "owner-exited", "parent": "owner-exited"}


def restart(pod, lock):
    """Within the slack of the clocks, the new first process could have written the lock."""
    wait_until_older(lock, CLOCK_SLACK + 1)
    pod.podman("kill", "job")
    pod.podman("wait", "job")
    pod.podman("start", "job")


def test_the_image_has_no_more_of_the_checkout_than_it_needs(podman, pod):
    assert "FROM python:3.13-slim\n" in (ROOT / "docs/examples/Dockerfile").read_text()
    pod.start()
    assert podman("exec", "job", "python3", "--version").startswith("Python 3.13.")
    assert not {".git", ".venv", "tests"} & set(podman("exec", "job", "ls", "-A", "/src").split())


def test_with_the_hosts_pids_and_the_kernels_events(pod, locks):
    pod.start_the_sidecar(*HOSTS_PIDS, *CAPABILITIES, *KERNEL_EVENTS)
    pod.start(AS_PID_1)
    pod.start(AS_PID_1.replace("first", "neighbour"), name="neighbour")
    reaps = crash_beside_a_live_job(pod, "owner-alive")

    pod.podman("exec", "job", "sh", "-c", "touch /locks/touch.lock; sleep 1; rm /locks/touch.lock")
    touch = pod.job("touch", TOUCH)
    pod.keeps(touch, "owner-alive")
    pod.crash("touch")
    gone(touch)

    pod.keeps(locks / "first.pid", "owner-alive")
    restart(pod, locks / "first.pid")
    gone(locks / "first.pid")
    gone(locks / "live.lock")
    pod.keeps(locks / "neighbour.pid", "owner-alive")
    pod.ends_quietly(**reaps, **dict.fromkeys(["touch", "first", "live"], "owner-exited"))


@pytest.mark.parametrize("capabilities", [CAPABILITIES, ()], ids=["capabilities", "none"])
def test_with_the_hosts_pids_alone(pod, locks, spawn, capabilities):
    """It must guess at a dead owner's children, and would take any new orphan on this machine for one."""
    pod.start_the_sidecar(*HOSTS_PIDS, *capabilities, rule=[*LOCAL, "--children", "ignore"])
    pod.start(AS_PID_1)
    on_the_host = put(locks / "host.lock", spawn().pid)
    live = pod.job("live", PLAIN, user=1234)
    crashed = pod.job("crashed", PLAIN, user=1234)
    touch = pod.job("touch", TOUCH)
    pod.keeps(crashed, "owner-unknown")
    pod.crash("crashed", "touch")
    gone(crashed)
    pod.keeps(touch, "ambiguous")
    pod.keeps(live, "owner-unknown")
    pod.keeps(locks / "first.pid", "owner-unknown")

    restart(pod, locks / "first.pid")
    gone(live)
    pod.podman("kill", "job")  # to tell the new PID 1 from the old, it must be allowed into /proc/1/root
    gone(locks / "first.pid")
    pod.keeps(on_the_host, "owner-alive")
    pod.ends_quietly(**dict.fromkeys(["crashed", "live", "first"], "owner-exited"))


def test_with_the_hosts_pids_and_no_setting_a_child_keeps_the_lock_and_so_does_pid_1(pod, locks):
    pod.start_the_sidecar(*HOSTS_PIDS, *CAPABILITIES)
    pod.start(AS_PID_1)
    live = pod.job("live", PLAIN)
    parent = pod.job("parent", WITH_A_CHILD)
    pod.crash("parent")
    # Any other container's process with the dead owner's PID would keep it too.
    stays(parent.exists, lambda: pod.reasons()[parent.name] in ("children-running", "owner-unknown"))
    pod.keeps(live, "owner-unknown")
    pod.keeps(locks / "first.pid", "owner-unknown")
    pod.ends_quietly()


@pytest.mark.parametrize("capabilities", [CAPABILITIES, ()], ids=["capabilities", "none"])
def test_with_the_jobs_pids(pod, locks, capabilities):
    pod.start(AS_PID_1)
    pod.start_the_sidecar(*JOBS_PIDS, *capabilities, rule=LOCAL)
    reaps = crash_beside_a_live_job(pod, "owner-alive")
    named = pod.job("named", NAMED)
    touch = pod.job("touch", TOUCH)
    pod.keeps(named, "owner-alive")
    pod.crash("named", "touch")
    gone(named)
    pod.keeps(touch, "ambiguous")

    pod.keeps(locks / "first.pid", "owner-alive")
    restart(pod, locks / "live.lock")
    assert pod.podman("wait", "sidecar") == "137\n"
    pod.podman("start", "sidecar")
    gone(locks / "first.pid")
    gone(locks / "live.lock")
    pod.keeps(pod.job("later", PLAIN), "owner-alive")
    pod.ends_quietly(**reaps, named="owner-exited", live="owner-exited", first="pid-reused")


def test_where_a_third_container_holds_the_pids_as_in_a_pod_it_outlives_the_job(pod, locks):
    pod.start(name="holder")
    pod.start_the_sidecar("--pid=container:holder", *CAPABILITIES, rule=LOCAL)
    pod.start(f"test -e /locks/first.pid && exit 1; echo $$ > /locks/first.pid; {IDLE}", "--pid=container:holder")
    pod.keeps(locks / "first.pid", "owner-alive")
    pod.podman("kill", "job")
    pod.podman("wait", "job")
    gone(locks / "first.pid")
    pod.podman("start", "job")
    until((locks / "first.pid").exists)
    pod.keeps(locks / "first.pid", "owner-alive")
    pod.ends_quietly(first="owner-exited")


def test_with_the_jobs_pids_another_users_process_that_has_the_lock_open_keeps_it(pod):
    pod.start()
    lock = pod.job("crashed", PLAIN, user=1234)
    pod.job("other", f"exec 9>> /locks/crashed.lock; {PLAIN}", user=1234)
    pod.start_the_sidecar(*JOBS_PIDS, *CAPABILITIES, rule=LOCAL)
    pod.keeps(lock, "owner-alive")
    pod.crash("crashed")
    pod.keeps(lock, "in-use")
    pod.crash("other")
    gone(lock)


@pytest.mark.parametrize("capabilities", [CAPABILITIES, ()], ids=["capabilities", "none"])
def test_with_pids_of_its_own_no_lock_goes_without_a_ttl(pod, locks, capabilities):
    pod.start_the_sidecar(*OWN_PIDS, *capabilities)
    pod.start(AS_PID_1)
    pod.job("live", PLAIN)
    pod.job("crashed", PLAIN)
    pod.job("parent", WITH_A_CHILD)
    pod.job("touch", TOUCH)
    pod.crash("crashed", "parent", "touch")
    # A job's PID is often that of one of the sidecar's own threads.
    put(locks / "thread.lock", max(map(int, pod.podman("exec", "sidecar", "ls", "/proc/1/task").split())))
    pod.keeps(locks / "live.lock", "owner-unknown")
    restart(pod, locks / "thread.lock")
    unknown = dict.fromkeys(["first.pid", "live.lock", "crashed.lock", "parent.lock", "thread.lock"], "owner-unknown")
    assert pod.reasons() == unknown | {"touch.lock": "ambiguous"}
    pod.ends_quietly()


def test_with_pids_of_its_own_a_ttl_frees_the_locks_that_nobody_touches(pod, locks):
    ttl = 10
    pod.start_the_sidecar(*OWN_PIDS, *CAPABILITIES, rule=["--ttl", f"{ttl}s"])
    pod.start(AS_PID_1)
    live = pod.job("live", "echo $$ > /locks/{0}.lock; while sleep .2; do touch -c /locks/{0}.lock; done")
    crashed = pod.job("crashed", PLAIN)
    written = crashed.stat().st_mtime
    pod.crash("crashed")
    gone(crashed)
    assert time.time() - written > ttl
    gone(locks / "first.pid")  # although it lives
    pod.keeps(live, "owner-unknown")
    pod.ends_quietly(crashed="expired", first="expired")
