"""Hosts, pauses, and what must not mislead the administrator."""

import json
import os
import sys

import pytest
from support import (
    HOST,
    REAPER,
    RELEASE_VERSION,
    RELEASED_REAPER,
    dead_pid,
    gone,
    later,
    names,
    put,
    reaper,
    run,
    sweep,
    until,
)

from reaper import __version__

pytestmark = pytest.mark.host
DEAD, PAUSED = "reaped owner-exited", "kept paused"


def on_host(name, command=REAPER):
    return ["unshare", "--uts", "sh", "-c", f'hostname {name}; exec "$@"', "sh", *command]


def health(locks, *flags, **options):
    done = reaper("status", "--health", "-w", locks, *flags, **options)
    return done.returncode, done.stdout.partition(" (")[0].strip()


@pytest.mark.root
def test_hosts_and_retiring_one(locks, scratch):
    sweep(locks, "--shared", "true", command=on_host("web1"))
    sweep(locks, command=on_host("web2", RELEASED_REAPER))
    for name, content in (("a", "WEB2:7"), ("b", "web2:8"), ("c", "web1:7"), ("d", "web2.other:7")):
        put(locks / f"{name}.lock", content)
    assert health(locks)[0] == 0
    refused = reaper("clear", "--host", "web2", "-w", locks, "--yes")
    assert (refused.returncode, "may be up" in refused.stderr) == (1, True)

    os.utime(locks / ".reaper.host.web2", (1700000000,) * 2)
    found = map(json.loads, reaper("status", "--hosts", "--json", "-w", locks).stdout.splitlines())
    assert [(each["host"], each["version"], each["state"], each["locks"]) for each in found] == [
        ("web1", __version__, "up", 1),
        ("web2", RELEASE_VERSION, "silent", 2),
        ("web2.other", None, "no reaper", 1),
    ]
    assert "silent" in reaper("status", "--hosts", "-w", locks).stdout
    assert health(locks) == (1, "REAPER WARNING: 1 silent host with locks")
    sweep(locks, "--metrics-file", scratch / "m.prom")
    assert f'reaper_silent_host_locks{{watch="{locks}",host="web2"}} 2' in (scratch / "m.prom").read_text()

    assert reaper("clear", "--host", "web2", "-w", locks, input="n\n").returncode == 1
    reaper("clear", "--host", "Web2", "-w", locks, input="y\n", check=True)
    assert [name for name in names(locks) if HOST.lower() not in name] == [".reaper.host.web1", "c.lock", "d.lock"]
    assert health(locks)[0] == 0
    assert "is this host" in reaper("clear", "--host", HOST, "-w", locks, "-yf").stderr


def test_a_heartbeat_or_a_new_lock_is_not_retired(locks, spawn):
    lock = put(locks / "a.lock", "pid=7\nhost=web2\nttl=5m")
    assert "shows life" in reaper("clear", "--host", "web2", "-w", locks, "-y").stderr
    asking = spawn(*REAPER, "clear", "--host", "web2", "-w", locks, "--force", ready=True)
    put(lock, "web3:7")
    asking.communicate("y\n")
    assert (asking.returncode, lock.exists()) == (1, True)


@pytest.mark.root
@pytest.mark.parametrize("web2", [REAPER, RELEASED_REAPER], ids=["new", "release"])
def test_a_host_that_only_observes_keeps_its_locks(locks, scratch, web2):
    rule = f"watch: [{{path: {locks}, shared: true, ttl: 1ms, if_alive: keep, dry_run: DRY}}]"
    dry, live = (put(scratch / f"{word}.yaml", rule.replace("DRY", word)) for word in ("true", "false"))
    lock = put(locks / "a.lock", f"web1:{os.getpid()}")
    reaper("--once", "-n", "-c", dry, command=on_host("web1"), check=True)
    assert names(locks) == ["a.lock"]
    reaper("--once", "-c", dry, command=on_host("web1"), check=True)
    reaper("--once", "-c", live, command=on_host("web2", web2), check=True)
    assert lock.exists()
    assert "observing" in reaper("status", "--hosts", "-c", live).stdout


def test_check_says_whether_anything_looks_after_this_host(locks, daemon):
    assert "no daemon, timer or cron job looks after" in reaper("check", "-w", locks, check=True).stdout
    assert f"(process {daemon('-w', locks).process.pid}) looks after" in reaper("check", "-w", locks).stdout


def test_pausing_one_lock(locks):
    for name in ("a.lock", "b.lock", "dir.lock/pid"):
        put(locks / name, dead_pid())
    reaper("pause", locks / "a.lock", "--for", "2h", check=True)
    reaper("pause", locks / "dir.lock", check=True)
    assert sweep(locks) == {"a.lock": PAUSED, "b.lock": DEAD, "dir.lock": PAUSED}
    assert health(locks) == (1, "REAPER WARNING: 2 paused locks")
    assert sweep(locks, command=later(7300)) == {"a.lock": DEAD, "dir.lock": PAUSED}
    reaper("resume", locks / "dir.lock", check=True)
    assert (sweep(locks), names(locks)) == ({"dir.lock": DEAD}, [])


def test_pausing_a_directory_holds_for_the_last_release_too(locks):
    put(locks / "a.lock", dead_pid())
    reaper("pause", locks, "--for", "2h", check=True)
    assert sweep(locks) == sweep(locks, command=RELEASED_REAPER) == {"a.lock": PAUSED}
    assert (sweep(locks, command=later(7300)), names(locks)) == ({"a.lock": DEAD}, [])
    for content in ("", "until Monday", '{"version": 1, "for": "soon"}'):
        put(locks / "a.lock", dead_pid())
        put(locks / "PAUSE", content)
        assert sweep(locks, command=later(1e6)) == {"a.lock": PAUSED}
        assert "PAUSE is still there" in reaper("resume", locks / "a.lock", check=True).stderr
        reaper("resume", locks, check=True)
        assert sweep(locks) == {"a.lock": DEAD}


@pytest.mark.parametrize("target", ["", "a.lock"])
def test_the_daemon_resumes_by_itself(locks, daemon, target):
    running = daemon("-w", locks)
    reaper("pause", locks / target, check=True)
    lock = put(locks / "a.lock", dead_pid())
    running.keeps(lock, "paused")
    reaper("pause", locks / target, "--for", "1s", check=True)
    until(lambda: names(locks) == [])


def test_a_pause_that_would_do_nothing_is_refused(scratch):
    assert "cannot pause" in reaper("pause", scratch / "missing/a.lock").stderr


def test_check_names_the_rule_that_hides_another(locks, scratch):
    config = put(scratch / "r.yaml", f"watch:\n- {locks}\n- {{path: {locks}, match: [a.lock], dry_run: true}}")
    shown = reaper("check", "-c", config).stdout
    assert (f"a.lock is decided by the earlier rule {config}:2" in shown, "removes nothing" in shown) == (True, False)
    put(config, f"watch:\n- {{path: {locks}, match: [a.lock], dry_run: true}}\n- {locks}")
    assert "earlier rule" not in reaper("check", "-c", config).stdout


@pytest.mark.long
def test_a_thousand_health_checks_beside_healthy_short_jobs(locks, spawn):
    ways = ["echo $$ > $0; sleep 0.1; rm $0", "mkdir $0; echo $$ > $0/pid; sleep 0.1; rm -r $0", "echo $$ > $0; rm $0"]
    for number in range(12):
        spawn("sh", "-c", 'while sh -c "$0" $1; do sleep 0.02; done', ways[number % 3], locks / f"{number}.lock")
    script = f"from reaper.cli import status\nfor _ in range(1000): status.main(['--health', '-w', '{locks}'])"
    lines = run(sys.executable, "-c", script, check=True).stdout.splitlines()
    assert (len(lines), [line for line in lines if not line.startswith("REAPER OK")]) == (1000, [])
    assert sum("OK: 0 locks" not in line for line in lines) > 100


def test_a_live_owner_past_its_ttl_is_a_warning(locks):
    put(locks / "a.lock", os.getpid())
    assert health(locks, "--ttl", "1ms", "--if-alive", "keep") == (1, "REAPER WARNING: 1 long-held lock")


def test_health_prints_its_line_for_a_bad_config(scratch):
    done = reaper("status", "--health", "-c", put(scratch / "r.yaml", "wacth: []"))
    assert (done.returncode, done.stdout.count("\n"), done.stdout.startswith("REAPER CRITICAL: ")) == (2, 1, True)


def test_the_count_of_reaps_takes_in_clear_and_lasts_through_reloads(locks, scratch, daemon):
    metrics = scratch / "m.prom"
    config = put(scratch / "r.yaml", f"metrics_file: {metrics}\nwatch: [{locks}]")
    running = daemon("-c", config)

    def counted(reason, count):
        until(lambda: f'reaper_reaps_total{{watch="{locks}",reason="{reason}"}} {count}\n' in metrics.read_text())

    for round_number in (1, 2):
        gone(put(locks / "a.lock", dead_pid()))
        counted("owner-exited", round_number)
        reaper("clear", put(locks / "b.lock", "web2:7"), "-c", config, "-fy", check=True)
        for watch in ("", locks):
            put(config, f"metrics_file: {metrics}\nwatch: [{watch}]")
            running.reload()
            until(lambda watch=watch: ("reaper_paused{" in metrics.read_text()) == bool(watch))
        counted("cleared", round_number)
        counted("owner-exited", round_number)


def test_a_foreign_lock_that_expires_is_named(locks):
    put(locks / "a.lock", "web2:4182")
    assert "held by owner 4182 on web2" in reaper("--once", "-w", locks, "--ttl", "1ms").stdout
