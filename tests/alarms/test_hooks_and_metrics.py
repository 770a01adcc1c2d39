import json
import os
import shlex

from support import ROOT, dead_pid, gone, is_running, later, put, reaper, run, until

from reaper import hooks
from reaper.model import Rule

PROMTOOL = ROOT / "build/promtool/usr/bin/promtool"


def hook(script):
    return ["--on-reap", shlex.join(["sh", "-c", script])]


def samples(path):
    run(PROMTOOL, "check", "metrics", input=path.read_text(), check=True)
    lines = (line.rpartition(" ") for line in path.read_text().splitlines() if not line.startswith("#"))
    return {series: float(value) for series, _, value in lines}


def test_once_waits_for_a_hook_which_gets_the_fields_as_text(locks, scratch):
    put(locks / "$(touch x)\n.lock", dead_pid())
    script = f'sleep 0.3; echo noise; printf "%s|%s" "$REAPER_LOCK" "$REAPER_REASON" > {scratch}/out'
    assert json.loads(reaper("--once", "--json", "-w", locks, *hook(script), check=True).stdout)["action"] == "reaped"
    assert (scratch / "out").read_text() == rf"{locks}/$(touch x)\n.lock|owner-exited"


def test_a_hook_that_fails_or_hangs_is_logged(locks, scratch):
    hang = hook(f"sleep 600 & echo $! > {scratch}/child; wait")
    for flags, message in (
        (hook("exit 3"), "status 3"),
        (["--on-reap", "/no/such"], "could not start"),
        (hang, "timed out"),
    ):
        put(locks / "a.lock", dead_pid())
        done = reaper("--once", "-w", locks, *flags, "--on-reap-timeout", "1s")
        assert (done.returncode, message in done.stderr) == (1, True)
    assert not is_running(int((scratch / "child").read_text()))


def test_slow_hooks_are_few_and_never_delay_the_daemon(locks, scratch, daemon):
    log = put(scratch / "log")
    daemon("-w", locks, *hook(f"echo >> {log}; until [ -e {scratch}/go ]; do sleep 0.05; done"))
    for number in range(10):
        gone(put(locks / f"{number}.lock", dead_pid()))
    until(lambda: len(log.read_text()) == hooks.MAX_RUNNING)
    put(scratch / "go")
    until(lambda: len(log.read_text()) == 10)


def test_the_queue_of_hooks_is_bounded(monkeypatch):
    monkeypatch.setattr(hooks, "MAX_RUNNING", 0)
    monkeypatch.setattr(hooks, "MAX_WAITING", 2)
    queue = hooks.Hooks()
    for _ in range(5):
        queue.submit(Rule(on_reap=("true",)), {"REAPER_LOCK": "a", "REAPER_ID": "1"})
    assert queue.failures == 3


def test_metrics_from_once_count_on_between_runs(scratch):
    locks, metrics = scratch / 'we"ird\\\n', scratch / "reaper.prom"
    put(locks / "live.lock", os.getpid())
    for _ in range(2):
        put(locks / "dead.lock", dead_pid())
        reaper(
            "--once",
            "-w",
            locks,
            "-w",
            scratch / "missing",
            "--warn-after",
            "1m",
            "--metrics-file",
            metrics,
            command=later(500),
        )
    found, watch = samples(metrics), rf'watch="{scratch}/we\"ird\\\\n"'
    assert found[f'reaper_reaps_total{{{watch},reason="owner-exited"}}'] == 2
    assert found[f'reaper_locks{{{watch},state="owner-alive"}}'] == found[f"reaper_long_held_locks{{{watch}}}"] == 1
    assert 500 <= found[f"reaper_oldest_lock_age_seconds{{{watch}}}"] < 600
    assert (found["reaper_blind_watches"], found[f"reaper_paused{{{watch}}}"]) == (1, 0)
    assert "live.lock" not in metrics.read_text()


def test_metrics_from_the_daemon(locks, scratch, daemon):
    metrics = scratch / "reaper.prom"
    daemon("-w", locks, "--metrics-file", metrics)
    until(metrics.exists)
    put(locks / "a.lock", dead_pid())
    until(lambda: samples(metrics)[f'reaper_reaps_total{{watch="{locks}",reason="owner-exited"}}'] == 1)
    put(locks / "PAUSE")
    until(lambda: samples(metrics)[f'reaper_paused{{watch="{locks}"}}'] == 1)


def test_the_alert_rules():
    assert "SUCCESS" in run(PROMTOOL, "check", "rules", ROOT / "config/alerts.yml", check=True).stdout
