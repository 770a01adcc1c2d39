import json
import os
import re
import socket

import pytest
from support import ALICE, HOST, ROOT, dead_pid, later, logged_reaps, put, reaper, run, until

from reaper.journal import Event
from reaper.journal.transports import JOURNAL as SOCKET


def test_a_reap_carries_its_evidence(journal, locks):
    pid = dead_pid()
    put(locks / "a.lock", f"{pid}\n")
    assert reaper("--once", "-w", locks, command=later(60), check=True).stderr == ""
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
    put(locks / "a.lock", os.getpid())
    reaper("--once", "-w", locks, "--ttl", "1ms", check=True)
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


def state_of(directory):
    def state(path):
        content = os.readlink(path) if path.is_symlink() else path.read_bytes() if path.is_file() else None
        return content, path.lstat().st_mode, path.lstat().st_uid, path.lstat().st_nlink

    return {path: state(path) for path in directory.rglob("*")}


@pytest.mark.parametrize("kind", ["large file", "odd name", "directory", "symlink", "flufl", "git"])
def test_what_was_removed_can_be_put_back_from_the_entry(journal, locks, kind):
    pid, flags = dead_pid(), ["--on-reap", "true"]
    if kind == "large file":
        put(locks / "a.lock", f"pid={pid}\r\nnote=\\n{chr(1) * 60_000} the end", uid=ALICE).chmod(0o640)
    elif kind == "odd name":
        put(locks / os.fsdecode(b"\xff'\"\n.lock"), pid)
    elif kind == "directory":
        put(locks / "a.lock/pid", pid)
        put(locks / "a.lock/info", bytes(range(256)) * 16)
    elif kind == "symlink":
        (locks / "a.lock").symlink_to(f"{HOST}:{pid}")
    elif kind == "flufl":
        os.link(put(locks / "claim", f"a.lock|{HOST}|{pid}|1"), (locks / "a.lock"))
    else:
        run("git", "init", "--bare", locks, check=True)
        put(locks / "packed-refs.lock")
        put(locks / "packed-refs.new", "pending")
        flags += ["--format", "git", "--ttl", "1ms"]
    before = state_of(locks)
    reaper("--once", "-w", locks, *flags, check=True)
    (entry,) = journal.wait_for("reaped")
    assert state_of(locks) != before
    assert kind != "large file" or entry["REAPER_CONTENT"].endswith("the end")
    put_back = f"journalctl --all -o json REAPER_ID={entry['REAPER_ID']} _UID=0 | {ROOT}/docs/examples/put-back.py"
    run("sh", "-c", put_back, check=True)
    assert state_of(locks) == before
    assert "File exists" in run("sh", "-c", put_back).stderr


def test_a_companion_that_is_linked_from_elsewhere_is_not_copied_into_the_journal(journal, locks, scratch):
    run("git", "init", "--bare", locks, check=True)
    put(locks / "packed-refs.lock")
    os.link(put(scratch / "secret", "secret"), (locks / "packed-refs.new"))
    reaper("--once", "-w", locks, "--format", "git", "--ttl", "1ms", "--shared", "false", check=True)
    assert [file["base64"] for file in json.loads(journal.wait_for("reaped")[0]["REAPER_REMOVED"])] == ["", None]
