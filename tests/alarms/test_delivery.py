"""An alarm is told only once its hook has succeeded, and health never says OK because it cannot see."""

import http.server
import os
import shutil
import threading
from pathlib import Path

import pytest
from support import REAPER, ROOT, dead_pid, names, put, reaper, run, stays, under, until
from support.alarms import Pager, hurried, runs


@pytest.fixture
def pager(scratch):
    return Pager(scratch)


def config_for(path, pager, keys="warn_after: 1ms"):
    return put(pager.down.parent / "r.yaml", f"watch: [{{path: '{path}', {keys}, {pager.key}}}]")


def state():
    return Path(os.environ["REAPER_STATE_DIRECTORY"] + (f"-{os.geteuid()}" if os.geteuid() else ""))


def test_the_daemon_tries_again_and_keeps_the_order(locks, daemon, pager):
    put(pager.down)
    lock = put(locks / "a.lock", "prose")
    daemon("-c", config_for(locks, pager), command=hurried())
    until(lambda: len(pager.tries.read_text()) >= 2)
    lock.unlink()
    until(lambda: len(pager.tries.read_text()) >= 4)
    pager.down.unlink()
    until(lambda: pager.story_of("a.lock") == ["stuck", "resolved"])


def test_once_tries_again(locks, pager):
    put(pager.down)
    put(locks / "a.lock", "prose")
    config = config_for(locks, pager)
    assert reaper("--once", "-c", config).returncode == 1
    pager.down.unlink()
    for _ in range(2):
        reaper("--once", "-c", config, check=True)
    assert pager.story_of("a.lock") == ["stuck"]


def test_a_hook_that_keeps_failing_is_tried_less_and_less(locks, pager):
    put(pager.down)
    put(locks / "a.lock", "prose")
    for _ in range(4):
        reaper("--once", "-c", config_for(locks, pager), command=hurried(before="outbox.RETRY_DELAYS = (0.0, 500.0)"))
    assert len(pager.tries.read_text()) == 2


@pytest.mark.parametrize("ending", ["terminate", "kill"])
def test_forty_waiting_alarms_outlast_a_restart_and_hold_up_no_on_reap(locks, scratch, daemon, pager, ending):
    reaped = scratch / "reaped"
    hang = f"echo >> {pager.tries}; exec sleep 3"
    hangs = put(scratch / "hangs", f"[ -e {scratch}/go ] || {{ {hang}; }}; . {scratch}/page")
    keys = f"warn_after: 1ms, on_reap: [touch, {reaped}], on_problem: [sh, {hangs}], on_reap_timeout: 2s"
    config = put(scratch / "r.yaml", f"watch: [{{path: {locks}, {keys}}}]")
    stuck = [put(locks / f"{number}.lock", "prose").name for number in range(40)]
    first = daemon("-c", config, command=hurried())
    until(pager.tries.read_text)
    put(locks / "dead.lock", dead_pid())
    until(reaped.exists)
    assert len(pager.tries.read_text()) < 30
    getattr(first.process, ending)()
    first.process.wait()
    put(scratch / "go")
    daemon("-c", config, command=hurried())
    until(lambda: len(pager.alarms) >= 40)
    assert sorted(alarm.name for alarm in pager.alarms) == sorted(stuck)


def test_a_dead_daemon_fails_health_and_resolves_nothing(locks, daemon, pager):
    config = config_for(locks, pager, "match: a.lock, expect_every: 1s")
    first = daemon("-c", config)
    until(lambda: pager.alarms)
    until(lambda: not list(state().glob("owed-alarms.*")))
    first.process.kill()
    first.process.wait()
    health = reaper("status", "--health", "-c", config)
    assert health.returncode == 2 and "no daemon" in health.stdout
    reaper("--once", "-c", config, check=True)
    daemon("-c", config)
    stays(lambda: pager.story_of("a.lock") == ["job-overdue"], lambda: True, seconds=1)
    until(lambda: runs("pid file", locks / "a.lock") and "resolved" in pager.story_of("a.lock"))


@pytest.mark.root
@pytest.mark.host
def test_so_does_a_rule_whose_locks_only_a_daemon_frees(locks, daemon, pager):
    config = config_for(locks, pager, "owner: creator")
    assert "lacks its daemon" in reaper("status", "--health", "-c", config).stdout
    daemon("-c", config, command=["env", *REAPER[:1], "-m", "reaper", "--quiet"])
    reaper("status", "--health", "-c", config, check=True)


@pytest.mark.root
@pytest.mark.parametrize("watch", ["/var/tmp", "/var/tmp/*/locks"])
def test_health_cannot_see_through_a_private_tmp(scratch, watch):
    private = scratch / "systemd-private-0123-nrpe.service-AbCdEf/tmp"
    private.mkdir(parents=True)
    inside = ["unshare", "--mount", "sh", "-c", f'mount --bind {private} /var/tmp && exec "$@"', "sh", *REAPER]
    health = reaper("status", "--health", "-w", watch, command=inside)
    assert health.returncode == 2 and "private /tmp" in health.stdout


@pytest.mark.parametrize("by", ["daemon", "once"])
@pytest.mark.parametrize("what", ["a wildcard's directory", "a watch"])
def test_a_problem_ends_with_its_watch(locks, scratch, daemon, pager, by, what):
    put(locks / "one/a.lock", "prose")
    config = config_for(f"{locks}/*", pager)
    look = daemon("-c", config).reload if by == "daemon" else lambda: reaper("--once", "-c", config)
    look()
    until(lambda: pager.alarms)
    if what == "a watch":
        config_for(scratch, pager)
    else:
        shutil.rmtree(locks / "one")
    look()
    until(lambda: pager.story_of("a.lock") == ["stuck", "resolved"])


def test_and_that_is_told_to_the_hook_that_heard_of_its_beginning(locks, scratch, pager):
    put(locks / "b.lock", "prose")
    rules = f"{{path: {locks}, match: a.lock, on_problem: ['true']}}, {{path: {locks}, warn_after: 1ms, {pager.key}}}"
    reaper("--once", "-c", put(scratch / "r.yaml", f"watch: [{rules}]"), check=True)
    reaper("--once", "-c", put(scratch / "r.yaml", "watch: []"), check=True)
    assert pager.story_of("b.lock") == ["stuck", "resolved"]


def test_passing_directories_leave_no_state(locks, pager):
    config = config_for(f"{locks}/*", pager)
    for batch in range(3):
        for number in range(20):
            put(locks / f"{batch}-{number}/a.lock")
        reaper("--once", "-c", config, check=True)
        assert len(names(state())) >= 20
        for name in names(locks):
            shutil.rmtree(locks / name)
        reaper("--once", "-c", config, check=True)
        assert names(state()) == []
    assert len(pager.alarms) == 120


@pytest.mark.root
def test_a_full_state_directory_is_said_and_raises_no_false_alarm(locks, daemon, pager):
    state().mkdir(0o711)
    run("mount", "-t", "tmpfs", "-o", "size=4k,mode=711", "tmpfs", state(), check=True)
    try:
        filler = put(state() / "filler", "x" * 4096)
        rules = f"{{path: {locks}, match: a.lock, expect_every: 3s}}, {{path: {locks}, warn_after: 1ms}}"
        config = put(locks.parent / "r.yaml", f"defaults: {{{pager.key}}}\nwatch: [{rules}]")
        put(locks / "b.lock", "prose")
        running = daemon("-c", config, "--interval", "0.3s")
        for _ in range(12):
            assert runs("pid file", locks / "a.lock")
        assert "state directory that cannot be written" in reaper("status", "--health", "-c", config).stdout
        assert "cannot be written" in running.log()
        assert [alarm.name for alarm in pager.alarms] == ["b.lock"]
        assert names(state()) == ["filler"]
        filler.unlink()
        run("mount", "-o", "remount,size=1m", state(), check=True)
        until(lambda: "cannot be written" not in reaper("status", "--health", "-c", config).stdout)
        running.stop()
    finally:
        run("umount", "--lazy", state(), check=True)


@pytest.mark.root
def test_an_expected_job_outlasts_the_reboot_that_empties_its_directory(locks, scratch):
    boot_id = put(scratch / "boot_id", "11111111-2222-3333-4444-555555555555\n")
    rebooted = ["unshare", "--mount", "sh", "-c", f'mount --bind {boot_id} /proc/sys/kernel/random/boot_id; exec "$@"']
    rebooted += ["sh", *REAPER]
    run("mount", "-t", "tmpfs", "tmpfs", locks, check=True)
    under(locks / "a.lock", "--expect-every", "1ms", "true", check=True)
    run("mount", "-t", "tmpfs", "tmpfs", locks, check=True)
    assert "1 overdue job" in reaper("status", "--health", "-w", locks, command=rebooted).stdout
    reaper("clear", "--yes", "a", "-w", locks, command=rebooted, check=True)
    reaper("status", "--health", "-w", locks, command=rebooted, check=True)


@pytest.mark.parametrize("answer, is_told", [(200, True), (204, True), (301, False), (302, False), (500, False)])
def test_the_webhook_takes_only_a_2xx_for_delivered(answer, is_told):
    class Answer(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            self.send_response(answer)
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), Answer) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/"
        done = run("sh", ROOT / "docs/examples/webhook.sh", url, env={"PATH": os.environ["PATH"]})
    assert (done.returncode == 0) == is_told
