"""The shipped units, under a real systemd."""

import os
import re
import shutil
import signal
from pathlib import Path

import pytest
from support import ROOT, SINGLETON, as_user, dead_pid, gone, put, reaper, run, stays, until
from support.jobs import TAKE, Job, end

from vm.cluster import EXPORT, SQUASHED
from vm.units import CONFIG, show, systemctl

DROP_INS, JOBS = Path("/etc/systemd/system/reaper.service.d"), 2001
UNITS = ["reaper.service", "reaper@jobs.service", "reaper-once.service", "reaper-once.timer"]


def drop_in(text):
    put(DROP_INS / "test.conf", text)
    systemctl("daemon-reload")


@pytest.fixture(autouse=True)
def _as_installed():
    yield
    systemctl("stop", *UNITS)
    shutil.copy(ROOT / "config/reaper.yaml", CONFIG)
    if DROP_INS.exists():
        shutil.rmtree(DROP_INS)
        systemctl("daemon-reload")


def test_the_units_verify_and_score_as_documented():
    done = run("systemd-analyze", "verify", "--recursive-errors=no", "--man=no", *UNITS, check=True)
    assert done.stdout + done.stderr == ""
    scores = [
        re.findall(r"\.service: (\d\.\d)", run("systemd-analyze", "security", unit).stdout)[-1] for unit in UNITS[:2]
    ]
    assert scores == re.findall(r"\*\*(\d\.\d)\*\*", (ROOT / "docs/systemd.md").read_text())


def test_the_unit_reaps_another_users_locks_anywhere_and_reloads(journal, spawn):
    places = [Path(place, "locks") for place in ("/tmp", "/home/jobs", "/dev/shm", "/media/late")]
    systemctl("start", "reaper")
    assert show("StatusText").startswith("Watching 0 directories")
    put(CONFIG, f"watch: [{', '.join(map(str, places))}]")
    systemctl("reload", "reaper")
    until(lambda: "/media/late/locks" in show("StatusText"))
    run("mount", "--mkdir", "-t", "tmpfs", "tmpfs", "/media/late", check=True)
    job = spawn("setpriv", f"--reuid={JOBS}", "sleep", "600")
    for place in places:
        put(place / "a.lock", job.pid, uid=JOBS).chmod(0o600)
        os.chown(place, JOBS, JOBS)
        place.chmod(0o1700)
    until(lambda: show("StatusText") == "Watching 4 directories: 4 locks, 0 reaped")

    put(CONFIG, "wacth: []")
    assert run("systemctl", "reload", "reaper").returncode != 0
    job.kill()
    for place in places:
        gone(place / "a.lock")
    assert len(journal.wait_for("reaped", 4)) == 4
    assert "Removed the stale lock /tmp/locks/a.lock" in run("journalctl", "-x", "-u", "reaper").stdout
    systemctl("stop", "reaper")
    assert (show("Result"), show("ExecMainStatus")) == ("success", "0")


def test_the_unit_follows_the_process_events_and_gives_up_the_right_to(locks, scratch, spawn):
    put(CONFIG, f"watch: [{{path: {locks}, on_reap: [cp, /proc/self/status, {scratch}/hook]}}]")
    systemctl("start", "reaper")
    assert f"the daemon (process {show('MainPID')}) follows" in run("reaper", "check").stdout
    job = Job(spawn, locks / "a.lock", f"{TAKE}; setsid $W &")
    until(lambda: f"but its child {job.work}" in run("reaper", "status", "--json").stdout)
    end(job.work)
    until(lambda: (scratch / "hook").exists() and (scratch / "hook").read_text())
    for status in (scratch / "hook", Path(f"/proc/{show('MainPID')}/status")):
        assert not int(re.findall(r"CapPrm:\s(\w+)", status.read_text())[0], 16) & 1 << 12


def test_the_watchdog_restarts_a_frozen_daemon_and_only_that(locks):
    put(CONFIG, f"watch: [{locks}]")
    drop_in("[Service]\nWatchdogSec=6s\nLimitCORE=0\n")
    systemctl("start", "reaper")
    first_fed = int(show("WatchdogTimestampMonotonic"))
    stays(lambda: show("NRestarts") == "0", lambda: int(show("WatchdogTimestampMonotonic")) > first_fed + 8e6)
    systemctl("kill", "--kill-whom=main", "--signal=STOP", "reaper")
    gone(put(locks / "a.lock", dead_pid()))
    assert show("NRestarts") == "1"


def test_the_timer_sweeps_and_a_hook_runs_under_the_hardening(locks, scratch, journal):
    put(CONFIG, f"watch: [{{path: {locks}, on_reap: [touch, {scratch}/ran]}}]")
    lock = put(locks / "a.lock", dead_pid(), uid=JOBS)
    systemctl("start", "reaper-once.timer")
    assert "reaper-once.timer looks after" in run("reaper", "check").stdout
    assert show("Unit", "reaper-once.timer") == "reaper-once.service"
    systemctl("start", "reaper-once.service")
    assert (lock.exists(), (scratch / "ran").exists(), len(journal.entries("reaped"))) == (False, True, 1)


def test_a_hung_mount_shows_in_the_status_and_does_not_block_a_stop(clients, locks, journal):
    run(
        "mount", "--mkdir", "-t", "nfs", "-o", "vers=3,nolock,timeo=10", f"127.0.0.1:{EXPORT}", "/media/nfs", check=True
    )
    Path("/media/nfs/hung").mkdir()
    put(CONFIG, f"interval: 2s\nwatch: [/media/nfs/hung, {locks}]")
    drop_in("[Service]\nWatchdogSec=9s\n")
    systemctl("start", "reaper")
    run("ip", "link", "set", "lo", "down", check=True)
    try:
        until(lambda: "BLIND: /media/nfs/hung" in show("StatusText"))
        gone(put(locks / "a.lock", dead_pid()))
        assert [entry["REAPER_WATCH"] for entry in journal.entries("blind")] == ["/media/nfs/hung"]
        assert show("NRestarts") == "0"
        systemctl("stop", "reaper")
        assert show("Result") == "success"
    finally:
        run("ip", "link", "set", "lo", "up", check=True)


def test_under_root_squash_the_message_names_the_user_unit_and_that_works(clients, journal):
    os.chown(SQUASHED, JOBS, JOBS)
    run("mount", "--mkdir", "-t", "nfs", f"127.0.0.1:{SQUASHED}", "/media/squashed", check=True)
    lock = put(SQUASHED / "a.lock", f"server:{dead_pid()}", uid=JOBS)
    for command in ("--once", "check"):
        done = reaper(command, "-w", "/media/squashed")
        assert done.returncode == 1
        assert "(root_squash); run reaper@USER.service" in done.stdout + done.stderr
    put(Path("/etc/reaper/jobs/reaper.yaml"), "watch: [/media/squashed]")
    systemctl("start", "reaper@jobs")
    gone(lock)
    assert [entry["_UID"] for entry in journal.wait_for("reaped")] == [str(JOBS)]


def as_a_cron_job(spawn, lock, script):
    return spawn("sh", "-c", f"L={lock} sh -c '{script}'; :")


@pytest.mark.parametrize("version", ["local", "3", "4.2"])
def test_with_only_a_path_a_crashed_touch_lock_goes_after_one_ordinary_run(clients, locks, spawn, journal, version):
    if version != "local":
        (EXPORT / f"touch-{version}").mkdir()
        run("mount", "-t", "nfs", "-o", f"vers={version}", f"127.0.0.1:{EXPORT}/touch-{version}", locks, check=True)
    put(CONFIG, "watch: []")
    systemctl("start", "reaper")
    put(CONFIG, f"watch: [{locks}]")
    systemctl("reload", "reaper")
    gone(put(locks / "canary.pid", f"server:{dead_pid()}"))
    for task in Path(f"/proc/{show('MainPID')}/task").iterdir():
        assert not int(re.search(r"CapPrm:\s(\w+)", (task / "status").read_text())[1], 16) & 1 << 21  # CAP_SYS_ADMIN

    as_a_cron_job(spawn, locks / "a.lock", "touch $L; sleep 2; rm $L; sleep 1").wait()
    jobs = [as_a_cron_job(spawn, locks / name, "touch $L; sleep 600; rm $L") for name in ("a.lock", "install.lock")]
    until(lambda: reaper("status", "--json", "-w", locks).stdout.count("owner-alive") == 2)
    assert version != "local" or sorted(os.listdir(locks)) == ["a.lock", "install.lock"]
    for job in jobs:
        os.killpg(job.pid, signal.SIGKILL)
    gone(locks / "a.lock")
    assert "no run has been seen to remove this file" in journal.wait_for("long-held")[0]["MESSAGE"]
    assert (locks / "install.lock").exists()


def test_one_run_is_enough_even_if_the_daemon_wakes_in_the_middle_of_the_removal(locks, spawn):
    """With one processor, a job of the lowest priority often loses it between inotify's event and fanotify's."""
    put(CONFIG, f"watch: [{locks}]")
    systemctl("start", "reaper")
    until(lambda: "Watching 1" in show("StatusText"))
    names = [f"{letter}.lock" for letter in "abcdefghijklmnopqrst"]
    for name in names:
        as_a_cron_job(spawn, locks / name, "touch $L; sleep .5; chrt --idle 0 rm $L; :").wait()
    for name in names:
        as_a_cron_job(spawn, locks / name, "touch $L; kill -9 $$").wait()
    until(lambda: os.listdir(locks) == [])


def test_owner_creator_needs_no_drop_in(locks, spawn):
    put(CONFIG, f"watch: [{{path: {locks}, owner: creator}}]")
    systemctl("start", "reaper")
    until(lambda: "Watching 1" in show("StatusText"))
    job = spawn("php", "-r", "fclose(fopen($argv[1], 'xb')); sleep(600);", locks / SINGLETON)
    until(lambda: "owner-alive" in reaper("status", "--json").stdout)
    job.kill()
    until(lambda: not os.listdir(locks))


def test_with_the_manuals_drop_in_a_users_unit_frees_a_killed_scripts_lock_on_nfs(clients, spawn):
    text = re.search("(?s)```ini\n(.*?)```", (ROOT / "docs/systemd.md").read_text())[1]
    drop_in = put(Path("/etc/systemd/system/reaper@.service.d/fanotify.conf"), text)
    systemctl("daemon-reload")
    (SQUASHED / "scripts").mkdir()
    os.chown(SQUASHED / "scripts", JOBS, JOBS)
    run("mount", "--mkdir", "-t", "nfs", f"127.0.0.1:{SQUASHED}", "/media/scripts", check=True)
    put(Path("/etc/reaper/jobs/reaper.yaml"), "watch: [{path: /media/scripts/scripts, owner: creator, format: marker}]")
    systemctl("start", "reaper@jobs")
    shutil.rmtree(drop_in.parent)
    until(lambda: "Watching 1" in show("StatusText", "reaper@jobs"))
    until(lambda: list((SQUASHED / "scripts").glob(".reaper.host.*")))
    script = spawn(*as_user(JOBS), "sh", "-c", "sleep 2; touch /media/scripts/scripts/a.lock; sleep 600")
    until(lambda: list((SQUASHED / "scripts").glob(".reaper.owner.*")))
    os.killpg(script.pid, signal.SIGKILL)
    gone(SQUASHED / "scripts/a.lock")
    systemctl("daemon-reload")
