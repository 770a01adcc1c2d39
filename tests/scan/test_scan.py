import os
import shlex

import pytest
from support import ALICE, HOST, REAPER, ROOT, as_user, dead_pid, put, reaper, run, tree
from support.admin import scan

from reaper.config.files import load
from reaper.formats import TABLE
from reaper.formats.fields import Leftover
from reaper.scan.search import HINTS, PLACE_HINTS

pytestmark = pytest.mark.host


@pytest.mark.parametrize(
    ("name", "program"),
    [("RUNNING_PID", "play"), (".X99-lock", "x11"), ("tmp/pids/server.pid", "rails"), ("LOCK", None),
     ("a.lockfile", None), ("a.running", None), ("LCK..ttyS0", None), ("a.lock.d/pid", None), ("a_lock", None),
     (".git/update.lk", None), (".billing_in_progress", None), ("sync.busy", None)],
)  # fmt: skip
def test_by_name(locks, name, program):
    pid = dead_pid()
    put(locks / "deep/er" / name, pid)
    ((path, found),) = scan(locks).items()
    assert path == f"deep/er/{name.removesuffix('/pid')}"
    assert (found["program"], found["pid"], found["action"], found["found_by"]) == (program, pid, "would-reap", "name")


@pytest.mark.parametrize("name", ["backup.{}.lock", "backup-{}.pid", "lock.{}"])
def test_a_pid_in_the_name_is_shown_and_decides_nothing(locks, name):
    pid = dead_pid()
    put(locks / name.format(pid))
    (found,) = scan(locks).values()
    assert (found["pid"], found["action"], "is not running" in found["next_step"]) == (pid, "kept", True)


def test_by_content_and_from_the_kernels_table(locks, spawn):
    put(locks / "app/busy", f"pid={dead_pid()}\nhost={HOST}")
    put(locks / "app/run/importer", dead_pid())
    script = put(locks / "app/job.sh", "#!/bin/sh\n")
    holder = spawn("flock", "-F", script, "sh", "-c", "echo in; exec sleep 600", ready=True)
    found = scan(locks)
    assert {path: each["found_by"] for path, each in found.items()} == {
        "app/busy": "content",
        "app/run/importer": "content",
        "app/job.sh": "kernel",
    }
    assert (found["app/job.sh"]["pid"], found["app/job.sh"]["program"]) == (holder.pid, "sleep")
    put(locks / "app/busy", f"{HOST}:{holder.pid}")
    rules = load(str(put(locks / "r.yaml", reaper("scan", locks, "--suggest").stdout))).watches
    assert [(rule.match, rule.dry_run) for watch in rules for rule in watch.rules] == [(("busy",), True)]
    assert "app/run/importer: only its content looks like a lock" in (locks / "r.yaml").read_text()


def test_what_is_plainly_no_lock(locks):
    for sample in (ROOT / "tests/producers/samples").iterdir():
        put(locks / sample.name, sample.read_bytes())
    others = {"lock.py": "", "clock": "12", "rapid": "3", "a/counter": dead_pid(), "VERSION": 2, "a/words": "7 dwarfs"}
    others |= {"big.lock": "x" * 5000, "deps.lock": "a = 1\n" * 9, "once_lock/index.html": "<p>", "lock/README": "a"}
    for name, content in others.items():
        put(locks / name, content)
    (locks / "link.lock").symlink_to("/etc")
    os.mkfifo(locks / "fifo.lock")
    assert scan(locks) == {}


def test_every_usual_name_passes_the_quick_filter():
    for row in TABLE.values():
        for pattern in row.names if row.leftover is not Leftover.NO_LOCK else ():
            directory, _, name = f"/{pattern.lower()}".rpartition("/")
            assert directory.rstrip("*").endswith(PLACE_HINTS) or any(hint in f"/{name}" for hint in HINTS), pattern


def test_it_changes_nothing_and_its_suggestion_is_safe_as_it_is(locks, scratch, spawn):
    live = spawn()
    odd = "it's [1] \"é😀\udcff\n#"
    goes = [put(locks / name, dead_pid()) for name in ("a/dead.lock", "b/RUNNING_PID", f"{odd}/{odd}.lock")]
    kept = {"a/live.lock": live.pid, "a/empty.lock": "", "a/zero.lock": 0, "a/far.lock": "elsewhere:7"}
    kept |= {
        "a/mongod.lock": dead_pid(),
        "a/sm-notify.pid": dead_pid(),
        "a/install.lock": 1,
        "a/lease.lock": f"pid={live.pid}\nttl=1ms",
    }
    kept = [put(locks / name, content) for name, content in kept.items()]
    before = tree(locks)
    shown = reaper("scan", locks, check=True).stdout
    config = put(scratch / "r.yaml", reaper("scan", locks, "--suggest", check=True).stdout)
    assert tree(locks) == before
    assert all(line.isprintable() for line in (shown + config.read_text()).split("\n"))
    assert not any(rule.ttl or rule.ownerless_ttl for watch in load(str(config)).watches for rule in watch.rules)
    assert f"# {locks}/a/mongod.lock: never removed" in config.read_text()
    reaper("--once", "-c", config, check=True)
    assert [path.exists() for path in goes + kept] == [False] * len(goes) + [True] * len(kept)
    assert scan(locks, "-c", config)["a/live.lock"]["watched"]


def test_the_next_step_works_as_it_is_shown(locks):
    lock = put(locks / "it's.lock", dead_pid())
    reaper(*shlex.split(scan(locks)[lock.name]["next_step"].strip("`"))[1:], input="y\n", check=True)
    assert not lock.exists()


def test_the_config_decides_for_what_it_covers(locks, scratch):
    put(locks / "a.lock", dead_pid())
    config = put(scratch / "r.yaml", f"watch: [{{path: {locks}, format: flock}}]")
    assert scan(locks, "-c", config)["a.lock"]["reason"] == "kernel-managed"


def test_new_names_do_not_widen_a_watch(locks):
    for name in ("RUNNING_PID", ".X99-lock", "a.lockfile"):
        put(locks / name, dead_pid())
    assert reaper("--once", "--json", "-w", locks).stdout == ""
    assert "play; after a crash, it blocks" in reaper("explain", locks / "RUNNING_PID").stdout


@pytest.mark.root
def test_it_stays_on_one_file_system_and_survives_a_hung_mount(scratch, locks, hung_mount):
    run("mount", "-t", "tmpfs", "tmpfs", locks, check=True)
    put(locks / "other.lock", 7)
    put(scratch / "a.lock", 7)
    assert list(scan(scratch)) == ["a.lock"]
    assert f"if you name them: {hung_mount} {locks}" in reaper("scan", scratch).stderr
    done = reaper("scan", hung_mount, locks, "--timeout", "1s")
    assert (done.returncode, "other.lock" in done.stdout, "is its mount hung?" in done.stderr) == (1, True, True)


@pytest.mark.root
def test_what_it_may_not_read_is_said(locks, installed):
    put(locks / "private/a.lock", 7).parent.chmod(0o700)
    assert (
        "1 directory could not be read" in reaper("scan", locks, command=as_user(ALICE) + installed, check=True).stderr
    )
    assert reaper("scan", locks / "missing").returncode == 1


@pytest.mark.root
def test_progress_shows_only_on_a_terminal(hung_mount):
    command = [*REAPER, "scan", str(hung_mount), "--timeout", "500ms"]
    assert (
        "0 files, 0 locks"
        in run("script", "-qec", shlex.join(command), "/dev/null", env=os.environ | {"TERM": "xterm"}).stdout
    )
    assert "0 files, 0 locks" not in run(*command).stderr
