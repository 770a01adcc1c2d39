"""status, explain, clear and check."""

import json
import os
import shlex

import pytest
from support import ALICE, REAPER, as_user, dead_pid, later, names, put, reaper, run, tree


@pytest.fixture
def config(scratch, locks):
    return put(
        scratch / "r.yaml", f"watch:\n  - path: {locks}\n    ttl: 1h\n    warn_after: 10m\n    exclude: keep-*\n"
    )


@pytest.fixture
def holder(spawn, locks):
    """The table of kernel locks names flock(1), which has exited. A PID namespace's own table leaves that lock out."""
    return spawn("sh", "-c", f"exec 9>{locks}/held.lock; flock 9; echo in; exec sleep 600", ready=True)


@pytest.mark.machine
def test_status_is_an_aligned_table_with_problems_first(config, locks, holder, scratch):
    put(locks / "a-live.lock", os.getpid())
    put(locks / "m\x1b[2J.lock")
    put(locks / "z-dead.lock", f"pid={dead_pid()}\nchildren=ignore")
    before = tree(scratch)
    head, *rows = reaper("status", "-c", config, command=later(120), check=True).stdout.split("\n\n")[0].splitlines()
    assert head.split() == ["JOB", "STATE", "FOR", "WHY"]
    assert [row[head.index("STATE") : head.index("FOR")].strip() for row in rows] == ["STALE", "KEPT", *["running"] * 2]
    assert rows[3][head.index("WHY") :].startswith(f"process {holder.pid} ")
    assert all(row.isprintable() for row in rows)
    objects = map(json.loads, reaper("-c", config, "status", "--json").stdout.splitlines())
    assert [(each["action"], each["expires_in"] is None) for each in objects][::2] == [
        ("would-reap", True),
        ("kept", False),
    ]
    assert tree(scratch) == before


def test_colour_only_on_a_terminal_and_never_with_no_color(locks):
    put(locks / "a.lock", dead_pid())
    on_terminal = ["script", "-qec", shlex.join([*REAPER, "status", "-w", str(locks)]), "/dev/null"]
    environment = os.environ | {"TERM": "xterm", "NO_COLOR": ""}
    assert "\x1b[31m" in run(*on_terminal, env=environment).stdout
    assert "\x1b" not in run(*on_terminal, env=environment | {"NO_COLOR": "1"}).stdout
    assert "\x1b" not in reaper("status", "-w", locks, env=environment).stdout


def test_health(config, locks):
    def health(**options):
        done = reaper("status", "--health", "-c", config, **options)
        assert (done.stdout.count("\n"), done.stderr) == (1, "")
        return done.returncode, done.stdout.partition(" (")[0].strip()

    put(locks / "a.lock", os.getpid())
    assert health() == (0, "REAPER OK: 1 lock in 1 watch")
    put(locks / "a.lock", f"pid={os.getpid()}\nttl=2d")
    assert health(command=later(86400)) == (1, "REAPER WARNING: 1 long-held lock")
    put(locks / "a.lock", dead_pid())
    assert health() == (2, "REAPER CRITICAL: 1 stale lock")
    put(locks / "PAUSE")
    assert health() == (1, "REAPER WARNING: 1 paused watch")
    locks.rename(locks.with_name("moved"))
    assert health() == (2, "REAPER CRITICAL: 1 blind watch")


@pytest.mark.host
@pytest.mark.machine
def test_explain_shows_the_rule_the_holder_and_the_next_step(config, locks, holder):
    shown = reaper("explain", put(locks / "a.lock", f"{holder.pid}\n"), "-c", config, check=True).stdout
    for part in (
        f"{config}:2 (",
        f"{holder.pid}\\n",
        "`sleep 600`, user ",
        "since 20",
        "ttl 1h",
        f"`kill {holder.pid}`",
    ):
        assert part in shown
    assert f"`kill {holder.pid}`" in reaper("explain", locks / "held.lock").stdout


def test_the_command_that_explain_suggests_works(config, locks):
    lock = put(locks / "it's.lock", "elsewhere:7")
    suggested = reaper("explain", lock, "-c", config).stdout.splitlines()[-1].split("`")[-2]
    reaper(*shlex.split(suggested)[1:], input="y\n", check=True)
    assert not lock.exists()


@pytest.mark.parametrize(
    ("name", "why"),
    [
        ("a.txt", "fits no pattern"),
        ("keep-a.lock", "excludes it"),
        ("sub/a.lock", "depth: 2"),
        ("../a.lock", "no watch covers"),
    ],
)
def test_explain_says_why_no_rule_matched(config, locks, name, why):
    assert why in reaper("explain", put(locks / name, 7), "-c", config, check=True).stdout


def test_clear_asks_and_journals_who_did_it(journal, locks):
    lock = put(locks / "a.lock", dead_pid())
    for answer in ("", "\n", "no\n"):
        assert reaper("clear", lock, input=answer).returncode == 1
    assert "Verdict:" in reaper("clear", lock, input="Y\n", env=os.environ | {"SUDO_USER": "ops"}, check=True).stdout
    assert [(e["REAPER_REASON"], e["REAPER_USER"]) for e in journal.entries()] == [("cleared", "ops as root")]
    assert "no such lock" in reaper("clear", lock).stderr


@pytest.mark.parametrize("content", [None, "elsewhere:7", "", "prose"], ids=["alive", "foreign", "empty", "prose"])
def test_a_live_or_unknown_owner_needs_force(locks, spawn, content):
    lock = put(locks / "a.lock", spawn().pid if content is None else content)
    done = reaper("clear", lock, "--yes")
    assert (done.returncode, "--force" in done.stderr, lock.exists()) == (1, content is not None, True)
    reaper("clear", lock, "--yes", "--force", check=True)
    assert names(locks) == []


@pytest.mark.host
@pytest.mark.machine
def test_what_even_force_refuses(locks, holder):
    put(locks / "lock.roster")
    put(locks / "dir.lock/data")
    for name, hint in (("held.lock", str(holder.pid)), ("lock.roster", "borg break-lock"), ("dir.lock", "'data'")):
        done = reaper("clear", locks / name, "--force", "--yes")
        assert (done.returncode, hint in done.stderr, (locks / name).exists()) == (1, True, True)


def test_a_lock_replaced_while_clear_asks_stays(locks, spawn):
    lock = put(locks / "a.lock", dead_pid())
    asking = spawn(*REAPER, "clear", lock, ready=True)
    lock.unlink()
    put(lock, os.getpid())
    asking.communicate("y\n")
    assert (asking.returncode, lock.exists()) == (1, True)


@pytest.mark.host
def test_check_warns_of_rules_that_do_too_little_or_too_much(config, locks, scratch):
    put(locks / "empty.lock")
    put(locks / "live.lock", os.getpid())
    before = tree(scratch)
    shown = reaper("check", "-c", config, check=True).stdout
    for part in (
        "not shared",
        "may remove",
        "processes are visible",
        "journal is not reached",
        "can never reap 1 lock",
    ):
        assert part in shown
    assert f"the ttl would remove {locks}/live.lock" in shown
    assert tree(scratch) == before


def test_check_fails_for_what_will_not_work(scratch, locks):
    assert reaper("check", "-w", scratch / "missing").returncode == 1
    assert reaper("check", "-w", locks, "--on-reap", "/no/such").returncode == 1


@pytest.mark.root
def test_check_as_a_user(journal, locks, installed):
    done = reaper("check", "-w", locks, "--owner", "creator", command=as_user(ALICE) + installed)
    assert done.returncode == 1
    assert all(part in done.stdout for part in ("cannot remove locks here", "journal is reached", "CAP_SYS_ADMIN"))


def test_syntax_only_takes_a_drop_in_alone(scratch):
    drop_in = put(scratch / "reaper.d/app.yaml", "watch: [/not/here/yet]")
    done = reaper("check", "--syntax-only", "-c", drop_in)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")
    assert reaper("check", "--syntax-only", "-c", put(drop_in, "interval: 5s")).returncode == 2


@pytest.mark.parametrize("name", ["keep-a.lock", "keep-sub/a.lock"])
def test_clear_needs_force_for_an_excluded_name(locks, scratch, name):
    lock = put(locks / name, dead_pid())
    config = put(scratch / "r.yaml", f"watch: [{{path: {locks}, depth: 2, exclude: keep-*}}]")
    done = reaper("clear", lock, "-y", "-c", config)
    assert (done.returncode, "excludes it" in done.stderr, lock.exists()) == (1, True, True)
    assert "reaper clear" not in reaper("explain", lock, "-c", config).stdout
    reaper("clear", lock, "-y", "--force", "-c", config, check=True)


def next_step(lock):
    return reaper("explain", lock, check=True).stdout.splitlines()[-1]


@pytest.mark.host
def test_the_kill_that_explain_suggests_ends_the_work_and_not_only_its_wrapper(locks, spawn):
    wrapper = spawn("flock", locks / "a.lock", "timeout", "600", "sh", "-c", "echo $$; exec sleep 600", ready=True)
    pids = next_step(locks / "a.lock").partition("`kill ")[2].partition("`")[0].split()
    assert (len(pids), pids[0], pids[-1]) == (3, str(wrapper.pid), wrapper.said)


@pytest.mark.host
def test_it_suggests_no_kill_for_what_is_no_job(locks, daemon, scratch):
    our_caller, watcher = os.getpid(), daemon("-w", put(scratch / "other/x").parent).process.pid
    for pid in (our_caller, watcher):
        assert "do not kill it" in next_step(put(locks / "a.lock", pid))
