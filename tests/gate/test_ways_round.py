"""Ways in which a removal could pass a reason to keep the lock, or could not happen at all."""

import errno
import fcntl
import json
import os
import sys
from pathlib import Path

import pytest
from support import (
    HOST,
    REAPER,
    dead_pid,
    gone,
    is_running,
    later,
    logged_reaps,
    names,
    put,
    reaper,
    run,
    sweep,
    under,
    until,
)
from support.inprocess import before, sweep_here

from reaper.linux import kernel_locks, machine, snapshots
from reaper.removal import claim
from reaper.removal.slot import digest

pytestmark = pytest.mark.host
DEAD = "reaped owner-exited"
FOREIGN_TOKEN = "0123456789abcdefeffffffc-7-0123456789ab"


@pytest.mark.parametrize("pause", ["locks/sub/.reaper.pause.a.lock", "locks/sub/PAUSE", "locks/PAUSE", "PAUSE"])
def test_a_pause_that_comes_while_a_sweep_waits_for_the_claim(locks, scratch, spawn, pause):
    lock, slot = put(locks / "sub/a.lock", dead_pid()), locks / "sub/.reaper.claim" / FOREIGN_TOKEN
    slot.mkdir(parents=True)
    config = put(scratch / "r.yaml", f"watch: [{{path: {locks}, depth: 2}}]")
    created = lock.parent.stat().st_mtime_ns
    waiting = spawn(*REAPER, "--once", "--json", "-c", config)
    until(lambda: os.utime(slot) or lock.parent.stat().st_mtime_ns != created)  # it has tried for the claim
    put(scratch / pause)
    slot.rmdir()
    assert (json.loads(waiting.stdout.read())["reason"], lock.exists()) == ("paused", True)


def test_nor_is_one_missed_that_comes_in_the_middle_of_a_batch(locks, monkeypatch):
    for name in ("a.lock", "b.lock"):
        put(locks / name, dead_pid())
    before(monkeypatch, kernel_locks, "is_held", lambda: put(locks / "PAUSE"))
    assert sweep_here(locks)["b.lock"] == "kept paused"


def test_a_stale_lock_that_gets_a_live_owner_meanwhile(locks, monkeypatch):
    lock = put(locks / "a.lock", dead_pid())
    before(monkeypatch, claim, "held", lambda: put(lock, os.getpid()))
    assert sweep_here(locks) == {"a.lock": "kept owner-alive"}


@pytest.mark.parametrize(
    ("content", "record", "flags"),
    [
        ("web3:7", "", ["--ttl", "1h"]),
        ("web3:7", ".reaper.flock.a.lock", ["--ttl", "1ms"]),
        ("web3:7", "", ["--min-age", "1h"]),
        ("pid=7\nhost=web3\nheartbeat=1700000000", "", []),
        ("web3:8080", "", []),
    ],
    ids=["the rule's ttl", "a flock file", "min_age", "a heartbeat and no ttl", "perhaps a port"],
)
def test_retiring_a_host_needs_force_where_clear_would(locks, content, record, flags):
    lock = put(locks / "a.lock", content)
    if record:
        put(locks / record)
    done = reaper("clear", "--host", "web3", "-y", "-w", locks, *flags)
    assert (done.returncode, "use --force" in done.stderr, lock.exists()) == (1, True, True)
    reaper("clear", "--host", "web3", "-y", "--force", "-w", locks, *flags, check=True)
    assert names(locks) == []


def test_but_not_once_its_heartbeat_has_stopped(locks):
    put(locks / "a.lock", "web3:7")
    reaper("clear", "--host", "web3", "-y", "-w", locks, "--ttl", "1h", command=later(3700), check=True)
    assert names(locks) == []


HOLD = (
    "import reaper, sys\ntry:\n with reaper.hold(sys.argv[1]): print('ran')\nexcept reaper.LockError as e: sys.exit(e)"
)


@pytest.mark.root
@pytest.mark.parametrize("way", ["run", "hold"])
def test_a_typo_in_another_drop_in_does_not_lose_a_rule(locks, scratch, way):
    etc, lock = scratch / "etc", put(locks / "a.lock", f"{HOST}:{dead_pid()}")
    put(etc / "reaper/reaper.yaml", f"watch: [{{path: {locks}, before_reap: ['false']}}]")
    put(etc / "reaper/reaper.d/other.yaml", "watch: [{path: /x, tll: 1h}]")
    job = [*REAPER, "run", "--lock", lock, "echo", "ran"] if way == "run" else [sys.executable, "-c", HOLD, lock]
    command = ["unshare", "-m", "sh", "-c", f'mount -t overlay -o lowerdir={etc}:/etc overlay /etc && exec "$@"', "sh"]
    done = run(*command, *job)
    assert (done.returncode != 0, done.stdout, lock.exists()) == (True, "", True)
    assert "other.yaml:1: tll: unknown key" in done.stderr
    lock.unlink()
    assert run(*command, *job, check=True).stdout == "ran\n"


@pytest.mark.parametrize("name", ["a.lock", "a.lock/note"])
def test_a_marker_from_before_the_boot_that_is_open(locks, spawn, monkeypatch, name):
    writer = spawn("sh", "-c", 'exec 9>>"$0"; echo in; read line', put(locks / name), ready=True)
    monkeypatch.setattr("reaper.hosts.Sharing.before_boot", lambda *arguments: True)
    assert sweep_here(locks, format="marker") == {"a.lock": "kept in-use"}
    writer.communicate("\n")
    assert sweep_here(locks, format="marker") == {"a.lock": "reaped rebooted"}


def strict_claim(pid):
    return f"filelock-strict-v1\n{'a' * 32}\n{pid}\n{HOST.encode().hex()}\n"


@pytest.mark.parametrize("why", ["live", "paused", "open", "flocked", "prose", "a directory", "another rule"])
@pytest.mark.parametrize("command", [["--once"], ["clear", "--force", "--yes", "held-a.claim"]], ids=["sweep", "clear"])
def test_a_companion_passes_the_gate_like_any_lock(locks, scratch, spawn, why, command):
    put(locks / "held-a.claim", strict_claim(dead_pid()))
    intent = locks / "intent-a.claim"
    contents = {"live": strict_claim(os.getpid()), "prose": "some prose"}
    put(intent / "data" if why == "a directory" else intent, contents.get(why, strict_claim(dead_pid())))
    if why == "paused":
        reaper("pause", intent, check=True)
    elif why in ("open", "flocked"):
        script = 'exec 9>>"$0"' if why == "open" else 'exec 9<"$0"; flock 9'
        spawn("sh", "-c", f"{script}; echo in; read line", intent, ready=True)
    rules = [f"{{path: {locks}, match: 'held-*'}}"]
    if why == "another rule":
        rules.append(f"{{path: {locks}, match: 'intent-*', dry_run: true}}")
    reaper(*command, "-c", put(scratch / "r.yaml", f"watch: [{', '.join(rules)}]"), cwd=locks, check=True)
    assert [name for name in names(locks) if not name.startswith(".reaper.pause.")] == ["intent-a.claim"]


@pytest.mark.parametrize("make", [os.link, lambda held, intent: intent.write_text(held.read_text())])
def test_and_a_dead_one_goes_with_its_lock(locks, make):
    make(put(locks / "held-a.claim", strict_claim(dead_pid())), locks / "intent-a.claim")
    assert (sweep(locks, "--match", "held-*"), names(locks)) == ({"held-a.claim": DEAD}, [])


def test_a_directory_that_an_earlier_release_moved_as_a_companion_comes_back(locks):
    lock = put(locks / "held-a.claim", strict_claim(dead_pid()))
    judged = digest(lock.name, snapshots.take(None, str(lock), snapshots.single_link))
    slot = locks / ".reaper.claim" / FOREIGN_TOKEN
    put(slot / f"with.{judged}.intent-a.claim/data", "kept")
    lock.rename(slot / f"owner-exited.{judged}.{lock.name}")
    os.utime(slot, (1, 1))
    put(locks / "b.lock", dead_pid())
    assert sweep(locks) == {"held-a.claim": DEAD, "b.lock": DEAD}
    assert (names(locks), (locks / "intent-a.claim/data").read_text()) == (["intent-a.claim"], "kept")


@pytest.mark.parametrize("name", ["lcoks", "lock", "locks.d", "my-locks"])
def test_pausing_a_misspelt_directory_is_an_error(locks, scratch, name):
    for flags in ([], ["-w", locks], ["-w", scratch / name]):
        done = reaper("pause", scratch / name, *flags)
        assert (done.returncode, done.stdout, "cannot pause" in done.stderr) == (1, "", True)
    assert names(scratch) == ["locks"]


def test_but_a_lock_that_is_free_just_now_can_be_paused(locks):
    reaper("pause", locks / "a.lock", check=True)
    reaper("pause", locks / "busy", "-w", locks, "--match", "busy", check=True)
    assert names(locks) == [".reaper.pause.a.lock", ".reaper.pause.busy"]


@pytest.mark.parametrize("way", ["reload", "wildcard"])
def test_before_reap_ends_with_its_watch(scratch, daemon, way):
    began, rule = put(scratch / "began"), "watch: [{{path: '{}', on_reap_timeout: 1h, before_reap: {}}}]"
    hook = json.dumps(["sh", "-c", f"echo $$ >> {began}; exec sleep 600"])
    (scratch / "sites/other").mkdir(parents=True)
    config = put(scratch / "r.yaml", rule.format(scratch / "sites/*", hook))
    running = daemon("-c", config)
    idle, place = running.descriptors(), scratch / "sites/a"
    put(place / "a.lock", dead_pid())
    command = int(until(began.read_text))
    if way == "reload":
        put(config, rule.format(scratch / "sites/other", hook))
        running.reload()
    else:
        place = place.rename(scratch / "moved")
    until(lambda: not is_running(command) and names(place) == ["a.lock"] and running.descriptors() <= idle)
    assert sweep(place, "--before-reap", "true") == {"a.lock": DEAD}


@pytest.mark.parametrize("way", ["--once", "daemon"])
def test_more_locks_with_before_reap_than_descriptors(locks, daemon, way):
    pid, limited = dead_pid(), ["prlimit", "--nofile=128", *REAPER]
    for number in range(200):
        put(locks / f"{number}.lock", pid)
    if way == "--once":
        reaper("--once", "-q", "-w", locks, "--before-reap", "true", command=limited, check=True)
    else:
        daemon("-w", locks, "--before-reap", "true", command=limited)
    until(lambda: names(locks) == [])


def test_the_file_of_a_before_reap_does_not_outlive_its_lock_and_its_command(locks, spawn):
    hook = spawn("flock", "-F", put(locks / ".reaper.hook.a.lock"), "sh", "-c", "echo in; read line", ready=True)
    assert (sweep(locks), names(locks)) == ({}, [".reaper.hook.a.lock"])
    hook.communicate("\n")
    assert (sweep(locks), names(locks)) == ({}, [])


@pytest.mark.root
@pytest.mark.parametrize("witness", ["--once", "daemon"])
def test_on_btrfs_another_subvolumes_file_has_the_same_inode_number(scratch, locks, spawn, daemon, witness):
    os.truncate(put(scratch / "image"), 2**27)
    run("mkfs.btrfs", "--quiet", scratch / "image", check=True)
    run("mount", "-o", "loop", scratch / "image", locks, check=True)
    for name in ("one", "other"):
        run("btrfs", "subvolume", "create", locks / name, check=True)
    lock, twin = put(locks / "one/a.lock", dead_pid()), put(locks / "other/a.lock", dead_pid())
    assert lock.stat().st_ino == twin.stat().st_ino
    spawn("flock", "-F", twin, "sh", "-c", "echo in; read line", ready=True)
    assert sweep(twin.parent, "-n") == {"a.lock": "kept held"}
    sweep(lock.parent) if witness == "--once" else daemon("-w", lock.parent)
    until(lambda: names(lock.parent) == [])


@pytest.mark.root
def test_before_linux_5_3_a_write_lease_on_tmpfs_tells_nothing(locks, spawn, monkeypatch):
    def as_then(fd, command, argument, real=fcntl.fcntl):
        if (command, argument) == (fcntl.F_SETLEASE, fcntl.F_WRLCK):
            raise OSError(errno.EAGAIN, "refused")
        return real(fd, command, argument)

    run("mount", "-t", "tmpfs", "tmpfs", locks, check=True)
    monkeypatch.setattr(fcntl, "fcntl", as_then)
    put(locks / "dead.lock", dead_pid())
    assert sweep_here(locks) == {"dead.lock": "kept in-use"}  # a later kernel means it
    monkeypatch.setattr(machine, "kernel_version", lambda: (4, 18))
    for name, redirection in (("read.lock", "<"), ("written.lock", ">>")):
        spawn("sh", "-c", f'exec 9{redirection}"$0"; echo in; read line', put(locks / name, dead_pid()), ready=True)
    assert sweep_here(locks) == {"dead.lock": DEAD, "read.lock": "kept in-use", "written.lock": "kept in-use"}
    monkeypatch.setattr("reaper.linux.processes.all_pids", list)  # a writer that /proc hides
    assert sweep_here(locks)["written.lock"] == "kept in-use"


UNDER_FIPS = """import _blake2, hashlib, reaper.cli
def own(*arguments, real=_blake2.blake2b, usedforsecurity=True, **options):
    if usedforsecurity: raise ValueError("_blake2 is not available in FIPS mode")
    return real(*arguments, **options)
_blake2.blake2b, hashlib.blake2b = own, lambda data=b"", *, usedforsecurity=True: 1 / 0
reaper.cli.main()"""


def test_under_fips(locks):
    put(locks / "a.lock", dead_pid())
    put(locks / "b.lock")
    flags, command = ["--owner", "creator", "--format", "pid"], [sys.executable, "-c", UNDER_FIPS]
    assert sweep(locks, *flags, command=command) == {"a.lock": DEAD, "b.lock": "kept owner-unknown"}
    under(locks / "c.lock", "--", "true", command=command, check=True)


@pytest.mark.parametrize(
    ("setting", "is_stored"),
    [
        ("MaxLevelStore=warning", False),
        ("MaxLevelStore = 3", False),
        ("Storage=none", False),
        ("MaxLevelStore=5", True),
    ],
)
def test_a_journal_that_stores_no_reap(journal, locks, daemon, setting, is_stored):
    settings = put(Path("/run/systemd/journald.conf.d/zz-sparing.conf"), f"[Journal]\r\n{setting}\r\n")
    try:
        said = reaper("check", "-w", locks, check=True).stdout
        assert (f"{setting.replace(' ', '')} it stores no reap" in said) != is_stored
        put(locks / "a.lock", dead_pid())
        assert bool(logged_reaps(reaper("--once", "-q", "-w", locks, check=True).stderr)) != is_stored
        running = daemon("-w", locks)
        gone(put(locks / "a.lock", dead_pid()))
        running.stop()
        assert bool(logged_reaps(running.log())) != is_stored
    finally:
        settings.unlink()


@pytest.mark.parametrize("flags", [[], ["--ttl", "1h"], ["--min-age", "1h"], ["--warn-after", "1ms"]])
def test_a_quick_sweep_counts_as_a_thorough_one_does(locks, scratch, spawn, flags):
    """Without --json, live pid files only get a quick look."""
    for name, content in (("a", os.getpid()), ("b", f" {spawn().pid}\r\n"), ("c", 1), ("mongod", os.getpid())):
        put(locks / f"{name}.lock", content)
    spawn("flock", "-F", put(locks / "d.lock", os.getpid()), "sh", "-c", "echo in; read line", ready=True)

    def counts(*more):
        file = scratch / f"{len(more)}/m.prom"
        file.parent.mkdir()
        reaper("--once", "-w", locks, "--metrics-file", file, *flags, *more, check=True)
        return sorted(line for line in file.read_text().splitlines() if "_locks{" in line)

    assert counts() == counts("--json")
    assert ".reaper.flock.d.lock" in names(locks)
