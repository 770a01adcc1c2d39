"""Each format against the real tool that writes it: acquire, sweep, kill -9, sweep, acquire again."""

from __future__ import annotations

import os
import re
import signal
import sys
from pathlib import Path
from typing import NamedTuple

import pytest
from support import ROOT, backdate, is_running, names, put, reaper, run, sweep, tree, under, until, wait_until_older
from support.admin import commands_in, follow, scan
from support.processes import kill

from reaper.formats import PARSERS
from reaper.formats.fields import ParserInput
from reaper.linux import snapshots

pytestmark = pytest.mark.host
LIBRARIES = ROOT / "build/producers"
CONDA = LIBRARIES / "conda/bin"
WAIT = "echo in; exec sleep 600"
ALIVE, DEAD = "kept owner-alive", "reaped owner-exited"


class Producer(NamedTuple):
    command: list
    format: str | None  # what `auto` takes it for
    alive: str = ALIVE
    dead: str = DEAD
    flags: tuple = ()


def shell(script):
    return ["bash", "-ec", f"{script}; {WAIT}"]


def python(module, lock, library="current"):
    script = f"import time, {module}\nlock = {lock}\nprint('in', flush=True); time.sleep(600)"
    return ["env", f"PYTHONPATH={LIBRARIES / library}", sys.executable, "-c", script]


def acquired(module, constructor, library="current"):
    return python(module, f"{module}.{constructor}; lock.acquire()", library)


def php(code):
    return ["php", "-r", f"{code} echo 'in', PHP_EOL; sleep(600);"]


def kernel(command, format=None):
    return Producer(command, format, "kept held", "kept kernel-managed")


def marker(command, format="marker"):
    return Producer(command, format, "kept owner-unknown", "reaped expired", ("--format", "marker") * (format is None))


SYMFONY = """require 'Symfony/Component/Lock/autoload.php'; use Symfony\\Component\\Lock as L;
    $lock = (new L\\LockFactory(new L\\Store\\FlockStore('.')))->createLock('job'); $lock->acquire() or exit(1);"""
NODE = f"""require('{LIBRARIES}/node_modules/proper-lockfile').lockSync('a', {{realpath: false, stale: 600000}});
    console.log('in'); setTimeout(() => 0, 600000)"""
FLUFL = "flufl.lock.Lock('a.lock', lifetime={}); lock.lock()"
PRODUCERS = {
    "noclobber": Producer(shell("set -C; echo $$ > a.lock"), "pid"),
    "mkdir": Producer(shell("mkdir a.lock; echo $$ > a.lock/pid; hostname > a.lock/host"), "dir"),
    "dotlockfile -p": Producer(shell("dotlockfile -p -r 0 a.lock"), "pid"),
    "lockfile-create --use-pid": Producer(shell("lockfile-create --use-pid --retry 0 a"), "pid"),
    "dotlockfile": marker(shell("dotlockfile -r 0 a.lock")),
    "lockfile-create": marker(shell("lockfile-create --retry 0 a")),
    "procmail lockfile": marker(shell("lockfile -r 0 a.lock")),
    "proper-lockfile": marker(["node", "-e", NODE]),
    "filelock 3.12 soft": marker(acquired("filelock", "SoftFileLock('a.lock')", "old"), None),
    "flock(1)": kernel(["flock", "-n", "a.lock", "sh", "-c", WAIT]),
    "PHP flock": kernel(php("flock($file = fopen('a.lock', 'c'), LOCK_EX | LOCK_NB) or exit(1);")),
    "Symfony FlockStore": kernel(php(SYMFONY), "flock"),
    "fasteners": kernel(acquired("fasteners", "InterProcessLock('a.lock')")),
    "filelock": kernel(acquired("filelock", "FileLock('a.lock')")),
    "filelock 3.12": kernel(acquired("filelock", "FileLock('a.lock')", "old")),
    "filelock soft": Producer(acquired("filelock", "SoftFileLock('a.lock')"), "filelock"),
    "filelock marker": Producer(acquired("filelock", "MarkerSoftFileLock('a.lock')"), "filelock"),
    "filelock lease": Producer(acquired("filelock", "SoftFileLease('a.lock')"), "filelock"),
    "flufl.lock": Producer(python("flufl.lock", FLUFL.format(600)), "flufl"),
    "pid": Producer(python("pid", "pid.PidFile('a', '.'); lock.create()"), "pid", "kept held", "kept kernel-managed"),
    "QLockFile": Producer(
        python("PySide6.QtCore", "PySide6.QtCore.QLockFile('a.lock'); assert lock.tryLock(0)"), "qt", "kept held"
    ),
}


def crash(process):
    members = run("pgrep", "-g", process.pid).stdout.split()
    os.killpg(process.pid, signal.SIGKILL)
    until(lambda: not any(map(is_running, members)))
    process.wait()


def formats_that_take(path):
    snapshot = snapshots.take(None, str(path), snapshots.any_links)
    return [name for name, parse in PARSERS.items() if parse(ParserInput.of(path.name, snapshot, False))]


@pytest.mark.parametrize("name", PRODUCERS)
def test_the_life_of_a_lock(name, locks, spawn):
    producer = PRODUCERS[name]
    holder = spawn(*producer.command, cwd=locks, ready=True)
    ((lock, verdict),) = sweep(locks, "--ttl", "1h", *producer.flags).items()
    assert verdict == producer.alive
    assert formats_that_take(locks / lock) == [producer.format] * bool(producer.format)
    crash(holder)
    if name == "proper-lockfile":  # it rounds the mtime up to the next second
        wait_until_older(locks / lock, 0.01)
    assert sweep(locks, "--ttl", "1ms", *producer.flags) == {lock: producer.dead}
    assert [name for name in names(locks) if name != f".reaper.flock.{lock}"] == [lock] * producer.dead.startswith(
        "kept"
    )
    spawn(*producer.command, cwd=locks, ready=True)


def test_flufls_own_expiry_wins_over_the_rule(locks, spawn):
    for name, lifetime in (("long", 600), ("short", 1)):
        (locks / name).mkdir()
        spawn(*python("flufl.lock", FLUFL.format(lifetime)), cwd=locks / name, ready=True)
    assert sweep(locks / "long", "--ttl", "1ms") == {"a.lock": ALIVE}
    until(lambda: sweep(locks / "short") == {"a.lock": "reaped expired"})
    assert names(locks / "short") == []


def test_filelocks_strict_sentinel_is_permanent_and_its_claim_is_the_lock(locks, spawn):
    command, claims = acquired("filelock", "StrictSoftFileLock('a.lock')"), locks / "a.lock.filelock/claims"
    holder = spawn(*command, cwd=locks, ready=True)
    assert set(sweep(claims, "--match", "*.claim").values()) == {ALIVE}
    crash(holder)
    assert sweep(locks, "--ttl", "1ms") == {"a.lock": "kept protected"}
    assert "claims/*.claim that blocks" in reaper("explain", locks / "a.lock").stdout
    assert (DEAD in sweep(claims, "--match", "*.claim").values(), names(claims)) == (True, [])
    spawn(*command, cwd=locks, ready=True)


def test_the_daemon_frees_a_qt_lock_that_it_saw_flocked(locks, spawn, daemon):
    holder = spawn(*PRODUCERS["QLockFile"].command, cwd=locks, ready=True)
    daemon("-w", locks)
    crash(holder)
    until(lambda: names(locks) == [])


def test_mercurial(locks, spawn):
    run("hg", "init", locks, check=True)
    command, flags = ["hg", "debuglocks", "--set-wlock", "--config", "ui.interactive=1"], ["--match", "wlock"]
    holder = spawn(*command, cwd=locks)
    until(lambda: (locks / ".hg/wlock").is_symlink())
    assert (sweep(locks / ".hg", *flags), formats_that_take(locks / ".hg/wlock")) == ({"wlock": ALIVE}, ["symlink"])
    crash(holder)
    assert sweep(locks / ".hg", *flags) == {"wlock": DEAD}
    run(*command, cwd=locks, input="y\n", check=True)


def test_borgs_locks_are_its_own(locks, spawn, scratch):
    options = {"env": os.environ | {"BORG_BASE_DIR": str(scratch)}}
    run("borg", "init", "--encryption=none", locks, check=True, **options)
    crash(spawn("borg", "with-lock", locks, "sh", "-c", WAIT, ready=True, **options))
    before = tree(locks)
    expected = dict.fromkeys(["lock.exclusive", "lock.roster"], "kept protected")
    assert sweep(locks, "--match", "lock*", "--ttl", "1ms", "--format", "marker", "--depth", "3") == expected
    assert tree(locks) == before
    run("borg", "with-lock", locks, "true", check=True, **options)  # it breaks its own host's
    elsewhere = {"env": options["env"] | {"BORG_HOST_ID": "web2@1"}}
    crash(spawn("borg", "with-lock", locks, "sh", "-c", WAIT, ready=True, **elsewhere))
    assert run("borg", "with-lock", locks, "true", **options).returncode == 2
    (command,) = commands_in(scan(locks)["lock.exclusive"]["next_step"])
    run(*command.split(), locks, check=True, **options)
    run("borg", "with-lock", locks, "true", check=True, **options)


def test_terraforms_note_blocks_nobody(locks, spawn):
    options = {"cwd": locks, "env": os.environ | {"CHECKPOINT_DISABLE": "1"}}
    put(locks / "main.tf", 'resource "terraform_data" "a" {}')
    waiting = spawn(CONDA / "terraform", "apply", **options)
    note = locks / ".terraform.tfstate.lock.info"
    until(note.exists)
    crash(waiting)
    assert scan(locks)[note.name]["next_step"].startswith("none")
    assert reaper("status", "--health", "-w", locks, "--match", "*.info", "--ttl", "1ms").returncode == 0
    run(CONDA / "terraform", "apply", "-auto-approve", check=True, **options)


@pytest.mark.parametrize("expires", [True, False])
def test_rclones_json(locks, scratch, spawn, expires):
    put(scratch / "a/f", "1")
    (scratch / "b").mkdir()
    bisync = [CONDA / "rclone", "bisync", scratch / "a", scratch / "b", "--workdir", locks, "--config", os.devnull]
    bisync += ["--max-lock", "2m"] if expires else []
    run(*bisync, "--resync", check=True)
    put(scratch / "a/big", os.urandom(2_000_000))
    syncing = spawn(*bisync, "--bwlimit", "10k")
    (lock,) = until(lambda: [path for path in locks.glob("*.lck") if path.stat().st_size])
    until(lambda: list((scratch / "b").glob("*.partial")))
    assert sweep(locks) == {lock.name: "kept protected"}
    crash(syncing)
    assert "prior lock file found" in run(*bisync).stderr
    assert sweep(locks, "--ttl", "1ms") == {lock.name: "kept protected"}
    step = scan(locks)[lock.name]["next_step"]
    if expires:
        assert step.startswith("none")
        put(lock, re.sub(r'("TimeExpires":")\d{4}', r"\g<1>2001", lock.read_text()))
        assert "--resync" in run(*bisync).stderr
        run(*bisync, "--resync", check=True)
    else:
        assert "*.partial" in step
        for half_copied in (scratch / "b").glob("*.partial"):
            half_copied.unlink()
        follow(step, "no such job")
    run(*bisync, check=True)
    assert expires or names(scratch / "a") == names(scratch / "b") == ["big", "f"]


@pytest.mark.parametrize("declared", ["auto", *PARSERS])
def test_a_project_tree_loses_nothing(locks, declared):
    """The samples are what cargo, yarn, composer and poetry wrote for a small project."""
    for sample in Path(__file__).with_name("samples").iterdir():
        put(locks / "app/vendor/x" / sample.name, sample.read_bytes())
        put(locks / "app" / f"renamed-{sample.name}", sample.read_bytes())
    before = tree(locks)
    assert len(sweep(locks, "--ttl", "1ms", "--depth", "9", "--format", declared)) == 8
    assert tree(locks) == before


def test_dotlockfile_after_waiting_is_as_young_as_its_link(locks, spawn):
    lock = put(locks / "a.lock", os.getpid())
    waiter = spawn("sh", "-c", f"dotlockfile -p -i 1 -r 60 a.lock; {WAIT}", cwd=locks)
    (draft,) = until(lambda: [path for path in locks.glob(".lk*") if path.stat().st_size])
    backdate(draft, 86400)
    lock.unlink()
    assert waiter.stdout.readline() == "in\n"
    assert sweep(locks, "--ttl", "1h") == {"a.lock": ALIVE}


def test_rsnapshots_lock_stays_until_its_rsync_ends(locks, spawn, scratch):
    put(scratch / "data/big", os.urandom(2**22))
    settings = {
        "config_version": "1.2",
        "snapshot_root": f"{scratch}/snapshots/",
        "cmd_rsync": "/usr/bin/rsync",
        "retain": "daily\t2",
        "lockfile": f"{locks}/rsnapshot.pid",
        "stop_on_stale_lockfile": "1",
        "rsync_long_args": "--relative --bwlimit=10",
        "backup": f"{scratch}/data/\tdata/",
    }
    command = ["rsnapshot", "-c", put(scratch / "conf", "".join(f"{k}\t{v}\n" for k, v in settings.items())), "daily"]
    shell = spawn("sh", "-c", '"$@"; :', "sh", *command)
    until(lambda: list((scratch / "snapshots").rglob(".big.*")))
    kill((locks / "rsnapshot.pid").read_text())
    until(lambda: not is_running(shell.pid))
    assert sweep(locks) == {"rsnapshot.pid": "kept children-running"}
    crash(shell)
    assert sweep(locks) == {"rsnapshot.pid": DEAD}
    put(scratch / "data/big")
    run(*command, check=True)


@pytest.mark.root
def test_reaper_run_on_sshfs(locks, scratch, spawn):
    """Over a pipe to a local SFTP server, with no network."""
    server = put(scratch / "ssh", "#!/bin/sh\nexec /usr/lib/openssh/sftp-server")
    server.chmod(0o755)
    point = scratch / "mount"
    point.mkdir()
    spawn("sshfs", "-f", "-o", f"ssh_command={server}", f"local:{locks}", point)
    until(point.is_mount)
    for _ in range(2):
        done = under(point / "a.lock", "--", "echo", "ran")
        assert (done.returncode, done.stdout, done.stderr, names(locks)) == (0, "ran\n", "", [])
