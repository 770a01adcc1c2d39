import os
import re
import socket

from support import HOST, ROOT, dead_pid, logged_reaps, put, reaper, run, until

from reaper.report.journal import SOCKET, Event


def test_a_reap_carries_its_evidence(journal, locks):
    pid = dead_pid()
    put(locks / "a.lock", f"{pid}\n", age=60)
    assert reaper("--once", "-w", locks, check=True).stderr == ""
    (entry,) = journal.entries()
    assert re.fullmatch("[0-9a-f]{32}", entry["REAPER_ID"])
    assert 60 <= float(entry["REAPER_AGE"]) < 90
    expected = {
        "MESSAGE_ID": Event.REAPED.message_id,
        "PRIORITY": "5",
        "REAPER_LOCK": f"{locks}/a.lock",
        "REAPER_REASON": "owner-exited",
        "REAPER_FORMAT": "pid",
        "REAPER_OWNER_PID": str(pid),
        "REAPER_OWNER_HOST": HOST,
        "REAPER_CONTENT": f"{pid}\\n",
    }
    assert expected.items() <= entry.items()


def test_expiring_a_live_owner_is_a_warning(journal, locks):
    put(locks / "a.lock", os.getpid(), age=60)
    reaper("--once", "-w", locks, "--ttl", "30s", check=True)
    assert [(e["REAPER_REASON"], e["PRIORITY"]) for e in journal.entries()] == [("expired", "4")]


def test_hostile_names_and_contents_stay_text(journal, locks):
    put(locks / os.fsdecode(b"\xff\x1b[2J\nPRIORITY=0.lock"), f"pid={dead_pid()}\nnote=\x1b[2J\x00")
    reaper("--once", "-w", locks, check=True)
    (entry,) = journal.entries()
    assert entry["REAPER_LOCK"] == rf"{locks}/\xff\x1b[2J\nPRIORITY=0.lock"
    assert all(isinstance(value, str) and value.isprintable() for key, value in entry.items() if key[0] != "_")


def test_a_dry_run_logs_nothing(journal, locks):
    put(locks / "a.lock", dead_pid())
    assert reaper("--once", "-n", "-w", locks, "-w", locks / "missing").stdout.startswith("would-reap")
    assert journal.entries() == []


def test_the_catalog_explains_a_reap(journal, scratch, locks):
    put(scratch / "catalog/reaper.catalog", (ROOT / "systemd/reaper.catalog").read_text())
    put(locks / "a.lock", dead_pid())
    reaper("--once", "-w", locks, check=True)
    journal.wait_for("reaped")
    script = f"""mount --bind {scratch}/catalog /usr/lib/systemd/catalog && mount -t tmpfs tmpfs /var/lib/systemd &&
        journalctl --update-catalog && journalctl -x -t reaper"""
    assert f"Removed the stale lock {locks}/a.lock" in run("unshare", "-m", "sh", "-c", script, check=True).stdout


def test_a_dead_journald_falls_back_to_standard_error(journal, locks):
    os.unlink(SOCKET)
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as dead:
        dead.bind(SOCKET)
    put(locks / "a.lock", dead_pid())
    assert len(logged_reaps(reaper("--once", "-w", locks, check=True).stderr)) == 1


def test_a_standing_problem_is_logged_when_it_starts_and_ends(journal, daemon, scratch):
    running = daemon("-w", scratch / "late", "--interval", "20ms")
    journal.wait_for("blind")
    until(lambda: running.heard().count("WATCHDOG=1") > 1)
    (scratch / "late").mkdir()
    journal.wait_for("resolved")
    assert sorted(entry["REAPER_EVENT"] for entry in journal.entries()) == ["blind", "configured", "resolved"]
