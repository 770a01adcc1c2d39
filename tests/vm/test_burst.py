"""A burst of reaps under the shipped unit."""

import os
import shutil
import time
from pathlib import Path

import pytest
from support import REAPER, ROOT, dead_pid, logged_reaps, put, run, until

from vm.units import CONFIG, show, systemctl

LOCKS = 10_000


@pytest.fixture
def strict_journald():
    """An emulated reaper is too slow to reach the default limit, so it would pass without the unit's own."""
    settings = put(Path("/run/systemd/journald.conf.d/strict.conf"), "[Journal]\nRateLimitBurst=10\n")
    systemctl("restart", "systemd-journald")
    yield
    systemctl("stop", "reaper")
    shutil.copy(ROOT / "config/reaper.yaml", CONFIG)
    settings.unlink()
    systemctl("restart", "systemd-journald")
    run("journalctl", "--rotate", "--vacuum-time=1s", check=True)


def test_a_burst_of_10000_reaps_loses_no_entry(strict_journald):
    # A journald that falls behind fills its socket, as in a real burst.
    os.sched_setscheduler(int(show("MainPID", "systemd-journald")), os.SCHED_IDLE, os.sched_param(0))
    directory, pid = Path("/dev/shm/burst"), b"%d" % dead_pid()
    directory.mkdir()
    empty = directory.stat().st_size  # on tmpfs this counts entries, at far less cost than a listing
    for number in range(LOCKS):
        fd = os.open(f"{directory}/{number}.lock", os.O_WRONLY | os.O_CREAT)
        os.write(fd, pid)
        os.close(fd)
    put(CONFIG, f"watch: [{directory}]")
    systemctl("start", "reaper")
    while (size := directory.stat().st_size) > empty:  # as long as it takes, provided that locks keep going
        until(lambda: time.sleep(2) or directory.stat().st_size != size)
    until(lambda: f"{LOCKS} reaped" in show("StatusText"))

    run("journalctl", "--sync", check=True)
    match = [f"_SYSTEMD_INVOCATION_ID={show('InvocationID')}", "REAPER_EVENT=reaped"]
    logged = run("journalctl", "-o", "cat", "--output-fields=REAPER_LOCK", *match, check=True).stdout.split()
    assert (len(logged), len(set(logged))) == (LOCKS, LOCKS)
    assert "rate limit" not in run("journalctl", match[0], "REAPER_EVENT=problem").stdout


def test_under_another_units_limit_every_reap_is_somewhere(strict_journald, locks, scratch):
    """As under cron, whose unit has journald's own limit."""
    pid = dead_pid()
    paths = {str(put(locks / f"{number}.lock", pid)) for number in range(200)}
    run("systemd-run", "--wait", "sh", "-c", f"{REAPER[0]} --once --quiet -w {locks} 2> {scratch}/mail", check=True)
    run("journalctl", "--sync", check=True)
    entries = run("journalctl", "-o", "cat", "--output-fields=REAPER_LOCK", "REAPER_EVENT=reaped").stdout.split()
    journalled, mailed = paths & set(entries), {reap["LOCK"] for reap in logged_reaps((scratch / "mail").read_text())}
    assert (journalled | mailed, journalled < paths) == (paths, True)
    assert "rate limit may drop" in run("journalctl", "REAPER_EVENT=problem").stdout
