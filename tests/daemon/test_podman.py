"""Under real podman, a container's lock is judged by the process that wrote it, with only a path in the rule."""

import json
import shutil
import signal
import time

import pytest
from support import gone, reaper, run, sweep, until, wait_until_older
from support.creators import records

pytestmark = [pytest.mark.root, pytest.mark.host, pytest.mark.machine, pytest.mark.alone, pytest.mark.long]
AS_PID_1 = "echo $$ > /locks/{}; echo in; exec sleep 600"
AS_PID_2 = "sh -c 'echo $$ > /locks/{}; echo in; exec sleep 600'; sleep 600"


@pytest.fixture
def podman(scratch, spawn, locks):
    root = scratch / "root"
    (root / "bin").mkdir(parents=True)
    shutil.copy("/bin/busybox", root / "bin")
    for name in ("sh", "sleep", "kill", "chmod", "touch"):
        (root / "bin" / name).symlink_to("busybox")
    run("mount", "-t", "cgroup2", "none", "/sys/fs/cgroup", check=True)  # crun refuses hybrid cgroups
    places = (f"--root={scratch}/storage", "--runroot=/run/podman-test", "--tmpdir=/run/podman-test/tmp")
    command = ["podman", *places, "--storage-driver=vfs", "--cgroup-manager=cgroupfs", "--events-backend=none"]
    limits = ("--ulimit=nofile=1024:1024", "--ulimit=nproc=1024:1024", "--network=none", "--cgroups=disabled")

    class Podman:
        def start(self, name, script):
            options = (*limits, f"--name={name}", f"--hostname={name}", f"--volume={locks}:/locks", "--rootfs", root)
            return spawn(*command, "run", "--rm", *options, "/bin/sh", "-c", script, ready=True)

        def __call__(self, *arguments):
            return run(*command, *arguments, check=True)

    yield Podman()
    run(*command, "rm", "--all", "--force", "--time=0")
    run("umount", "--lazy", "/sys/fs/cgroup", check=True)
    shutil.rmtree("/run/podman-test", ignore_errors=True)


def until_its_container_is_known(lock):
    """While it is still empty, it may have a record of its creator instead."""
    until(lambda: "container" in records(lock.parent).get(lock.name, {}))


def test_pid_1_and_a_neighbour_with_the_same_pid(daemon, podman, locks):
    running = daemon("-w", locks)
    podman.start("neighbour", AS_PID_2.format("neighbour.lock"))
    podman.start("first", AS_PID_1.format("first.lock"))
    podman.start("second", AS_PID_2.format("second.lock"))
    podman.start("named", AS_PID_1.format("named.lock").replace("$$", "named:$$"))
    assert (locks / "second.lock").read_text() == (locks / "neighbour.lock").read_text()
    for name in ("neighbour", "first", "second", "named"):
        running.keeps(locks / f"{name}.lock", "owner-alive", 0)
    assert set(sweep(locks).values()) == {"kept owner-alive"}

    podman("kill", "first", "named")
    podman("exec", "second", "/bin/kill", "-9", (locks / "second.lock").read_text().strip())
    for name in ("first", "second", "named"):
        gone(locks / f"{name}.lock")
    running.keeps(locks / "neighbour.lock", "owner-alive", 0)


@pytest.mark.parametrize("change", ["chmod 666 /locks/a.pid", "touch /locks/a.pid", ": >> /locks/a.pid"])
def test_another_container_that_only_touches_the_lock_is_not_taken_for_its_writer(daemon, podman, locks, change):
    running = daemon("-w", locks)
    podman.start("job", AS_PID_2.format("a.pid"))
    running.keeps(locks / "a.pid", "owner-alive", 0)
    podman.start("other", f"{change}; echo in; exec sleep 600")
    until(running.says_again(locks / "a.pid", "kept owner-alive" if ">>" in change else "kept owner-unknown"))
    podman("kill", "other")
    assert sweep(locks)["a.pid"].startswith("kept")
    podman("kill", "job")
    gone(locks / "a.pid")


@pytest.mark.parametrize("after", ["nothing", "a restart", "a touch from outside"])
def test_its_own_heartbeat_leaves_its_container_known(daemon, podman, locks, after):
    running = daemon("-w", locks)
    podman.start("neighbour", AS_PID_2.format("neighbour.pid"))
    podman.start("job", AS_PID_2.format("a.pid"))
    until_its_container_is_known(locks / "a.pid")
    if after == "a restart":
        running.stop()
        podman("exec", "job", "/bin/touch", "/locks/a.pid")
        daemon("-w", locks)
    if after == "a touch from outside":
        run("touch", locks / "a.pid", check=True)
    heartbeats = "touch /locks/a.pid; sleep .2; touch /locks/a.pid; touch /locks/done; sleep 600"
    podman("exec", "--detach", "job", "/bin/sh", "-c", heartbeats)
    until((locks / "done").exists)
    until(lambda: records(locks).get("a.pid", {}).get("changed") == (locks / "a.pid").stat().st_ctime_ns / 1e9)
    podman("kill", "job")
    gone(locks / "a.pid")


def test_a_container_that_was_restarted_while_no_daemon_ran_keeps_its_lock_after_a_heartbeat(daemon, podman, locks):
    running = daemon("-w", locks)
    first = podman.start("job", AS_PID_2.format("a.pid"))
    until_its_container_is_known(locks / "a.pid")
    running.stop()
    podman("kill", "job")
    first.wait()
    podman.start("job", AS_PID_2.format("a.pid"))
    running = daemon("-w", locks)
    podman("exec", "job", "/bin/touch", "/locks/a.pid")
    until(running.says_again(locks / "a.pid", "kept owner-unknown"))


def test_a_lock_that_is_touched_after_its_container_has_ended_may_be_another_jobs(daemon, podman, locks):
    running = daemon("-w", locks)
    podman.start("job", AS_PID_1.format("a.pid"))
    until_its_container_is_known(locks / "a.pid")
    running.process.send_signal(signal.SIGSTOP)
    podman("kill", "job")
    podman.start("next", "touch /locks/a.pid; echo in; exec sleep 600")
    running.process.send_signal(signal.SIGCONT)
    running.keeps(locks / "a.pid", "owner-unknown")


def test_one_that_has_its_lock_open_until_it_is_killed(daemon, podman, locks):
    daemon("-w", locks)
    podman.start("job", "exec 9> /locks/a.pid; echo $$ >&9; echo in; exec sleep 600")
    until_its_container_is_known(locks / "a.pid")
    podman("kill", "job")
    gone(locks / "a.pid")


def test_a_script_does_not_own_a_lock_that_another_container_has_rewritten_with_the_same_pid(daemon, podman, locks):
    """The daemon does not ask who wrote a lock if it comes to that more than 5 s late."""
    running = daemon("-w", locks)
    podman.start("first", "sleep .3 & echo $! > /locks/a.pid; wait; echo in; sleep 600; :")
    until(lambda: records(locks).get("a.pid", {}).get("child_has_exited"))
    named = (locks / "a.pid").read_text()
    running.process.send_signal(signal.SIGSTOP)
    podman.start("second", AS_PID_2.format("a.pid"))
    assert (locks / "a.pid").read_text() == named
    wait_until_older(locks / "a.pid", 5.1)
    podman("kill", "first")
    resumed = time.monotonic()
    running.process.send_signal(signal.SIGCONT)
    until(lambda: running.outcomes(locks / "a.pid", since=resumed))
    running.keeps(locks / "a.pid", "owner-unknown")


def test_a_restarted_container_does_not_pass_for_the_one_that_wrote_it(daemon, podman, locks):
    running = daemon("-w", locks)
    first = podman.start("job", AS_PID_1.format("a.pid"))
    running.keeps(locks / "a.pid", "owner-alive", 0)
    running.stop()
    podman("kill", "job")
    first.wait()
    podman.start("job", "echo in; exec sleep 600")
    assert sweep(locks) == {"a.pid": "reaped owner-exited"}


def test_a_child_in_the_container_keeps_it_and_so_does_a_flag_that_a_finished_container_has_set(daemon, podman, locks):
    running = daemon("-w", locks)
    podman.start("flag", "echo 1 > /locks/done.lock; echo in; sleep .3").wait()
    podman.start("job", "sh -c 'sleep 600 & echo $$ > /locks/a.lock; echo in; sleep .3'; sleep 600")
    running.keeps(locks / "a.lock", "children-running")
    podman("kill", "job")
    gone(locks / "a.lock")
    until(lambda: json.loads(reaper("status", "--json", "-w", locks).stdout)["reason"] == "ambiguous")


def test_one_that_fails_at_once(daemon, podman, locks):
    daemon("-w", locks)
    podman.start("job", "echo $$ > /locks/a.pid; echo in; exit 1")
    gone(locks / "a.pid")
