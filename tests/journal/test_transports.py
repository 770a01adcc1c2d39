"""No reap goes unlogged."""

import json
import os
import socket
import sys
from pathlib import Path

import pytest
from support import REAPER, dead_pid, logged_reaps, put, reaper, until

NO_LIBRARY = [sys.executable, "-c", "import sys; sys.modules['systemd'] = None; import reaper.__main__"]


def test_without_systemd_python_the_journal_gets_everything(journal, locks):
    put(locks / "a.lock", dead_pid())
    put(locks / "large.lock", f"pid={dead_pid()}\nnote={chr(1) * 64_000} the end")
    assert "nothing is lost" in reaper("check", "-w", locks, command=NO_LIBRARY, check=True).stdout
    assert reaper("--once", "-w", locks, command=NO_LIBRARY, check=True).stderr == ""
    small, large = journal.wait_for("reaped", 2)
    assert (small["REAPER_REASON"], large["REAPER_CONTENT"][-7:]) == ("owner-exited", "the end")


@pytest.mark.root
def test_without_a_journal_it_is_syslog_and_standard_error(locks, scratch):
    (scratch / "dev").mkdir()
    script = f'cd {scratch}; touch dev/null; mount --bind /dev/null dev/null; mount --rbind dev /dev; exec "$@"'
    command = ["unshare", "--mount", "sh", "-ec", script, "sh", *REAPER]
    put(locks / "a.lock", dead_pid())
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as syslog:
        syslog.bind(str(scratch / "dev/log"))
        syslog.settimeout(20)
        assert "entries go to syslog" in reaper("check", "-w", locks, command=command, check=True).stdout
        done = reaper("--once", "-w", locks, command=command, check=True)
        line = syslog.recv(9000).decode()
    assert line.startswith("<29>reaper[")
    assert logged_reaps(line) == logged_reaps(done.stderr) != []


def test_json_on_standard_output(locks, daemon):
    put(locks / os.fsdecode(b"\xff\n.lock"), dead_pid())
    done = reaper("--once", "-w", locks, "--log-format", "json", check=True)
    (event,) = map(json.loads, done.stdout.splitlines())
    assert (event["event"], event["lock"], event["reason"], done.stderr) == (
        "reaped",
        rf"{locks}/\xff\n.lock",
        "owner-exited",
        "",
    )
    put(locks / "a.lock", dead_pid())
    running = daemon("-w", locks, "--log-format", "json")
    assert {json.loads(running.process.stdout.readline())["event"] for _ in range(2)} == {"configured", "reaped"}


def test_what_the_rate_limit_may_drop_is_on_standard_error_too(journal, locks):
    settings = put(Path("/run/systemd/journald.conf.d/zz-strict.conf"), "[Journal]\nRateLimitBurst=10\n")
    for number in range(12):
        put(locks / f"{number:02}.lock", dead_pid())
    try:
        done = reaper("--once", "--quiet", "-w", locks, check=True)
    finally:
        settings.unlink()
    assert [reap["LOCK"] for reap in logged_reaps(done.stderr)] == [
        f"{locks}/{number:02}.lock" for number in range(5, 12)
    ]
    assert "rate limit may drop" in until(lambda: journal.entries("problem"))[0]["MESSAGE"]


def series_in(file):
    return dict(line.rsplit(" ", 1) for line in file.read_text().splitlines() if line[0] != "#")


def test_the_metrics_of_two_reapers_never_collide(locks, scratch):
    one, other = scratch / "one.prom", scratch / "other.prom"
    for file in (one, other, one):
        put(locks / "a.lock", dead_pid())
        reaper("--once", "-w", locks, "--metrics-file", file, check=True)
        assert not (other.exists() and series_in(one).keys() & series_in(other).keys())
    reaper("--once", "-w", locks, "--metrics-file", one, check=True)
    assert series_in(one)[f'reaper_reaps_total{{reaper="one",watch="{locks}",reason="owner-exited"}}'] == "2"
    done = reaper("--once", "-c", put(scratch / "r.yaml", f"watch: [{locks}]"), "--metrics-file", one)
    assert (done.returncode, "give each its own metrics_file" in done.stderr) == (1, True)
