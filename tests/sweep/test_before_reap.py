"""`before_reap` and `max_reaps`: two ways to hold a stale lock back."""

import json
import os
import shlex
import signal

import pytest
from support import (
    REAPER,
    dead_pid,
    gone,
    is_running,
    later,
    names,
    put,
    reaper,
    stays,
    sweep,
    sweep_only_once,
    under,
    until,
)

pytestmark = pytest.mark.host
DEAD = "reaped owner-exited"


def before(script):
    return ["--before-reap", shlex.join(["sh", "-c", script])]


def waiting(scratch):
    """It notes its PID, and ends once there is a file `go`."""
    return f"echo $$ >> {put(scratch / 'began')}; until [ -e {scratch}/go ]; do sleep 0.02; done"


def begun(scratch):
    return (scratch / "began").read_text().split()


def test_it_runs_while_the_lock_stands(locks, scratch):
    pid = dead_pid()
    put(locks / "$(a).lock", pid)
    script = f'echo "$(cat "$REAPER_LOCK") $REAPER_OWNER_PID $REAPER_REASON $REAPER_EVENT" >> {scratch}/out; echo noise'
    assert sweep(locks, *before(script), "-n") == {"$(a).lock": "would-reap owner-exited"}
    assert (sweep(locks, *before(script)), names(locks)) == ({"$(a).lock": DEAD}, [])
    assert (scratch / "out").read_text() == f"{pid} {pid} owner-exited before-reap\n"


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (before("exit 3"), "status 3"),
        (before("sleep 600"), "timed out"),
        (["--before-reap", "/no/such"], "could not start"),
    ],
)
def test_if_it_fails_the_lock_stays_and_that_is_reported(locks, flags, cause):
    put(locks / "a.lock", dead_pid())
    ignoring = ["env", "--ignore-signal=CHLD", *REAPER]  # which makes every child seem to succeed
    done = reaper("--once", "-w", locks, *flags, "--on-reap-timeout", "1s", command=ignoring)
    assert (done.returncode, cause in done.stderr, names(locks)) == (1, True, ["a.lock"])
    assert reaper("status", "--health", "-w", locks, *flags).returncode == 2


def test_the_daemon_tries_again_at_the_next_sweep_and_no_sooner(locks, scratch, daemon):
    log, lock = put(scratch / "log"), put(locks / "a.lock", dead_pid())
    running = daemon("-w", locks, *before(f"echo >> {log}; test -e {scratch}/go"))
    until(lambda: "before_reap command sh exited with status 1" in running.log())
    stays(lambda: log.read_text() == "\n", running.says_again(lock, "failed error"))
    running.stop()
    daemon("-w", locks, "--interval", "200ms", *before(f"echo >> {log}; test -e {scratch}/go"))
    until(lambda: len(log.read_text()) > 2)
    put(scratch / "go")
    gone(lock)


def test_the_lock_is_judged_again_afterwards(locks):
    put(locks / "a.lock", dead_pid())
    assert sweep(locks, *before(f'echo {os.getpid()} > "$REAPER_LOCK"')) == {"a.lock": "kept owner-alive"}
    put(locks / "a.lock", dead_pid())
    assert sweep(locks, *before(f"touch {locks}/PAUSE")) == {"a.lock": "kept paused"}
    assert names(locks) == ["PAUSE", "a.lock"]


def test_one_reaper_runs_it_and_it_holds_up_no_other_lock(locks, scratch, daemon):
    flags = before(f"case $REAPER_LOCK in *slow*) {waiting(scratch)};; esac")
    daemons = [daemon("-w", locks, *flags) for _ in range(2)]
    slow = put(locks / "slow.lock", dead_pid())
    until(lambda: begun(scratch))
    gone(put(locks / "quick.lock", dead_pid()))
    assert sweep(locks, *flags) == {"slow.lock": "kept preparing"}
    assert reaper("status", "--health", "-w", locks, *flags).returncode == 0
    for running in daemons:
        running.keeps(slow, "preparing", 0)
    put(scratch / "go")
    gone(slow)
    # The other daemon was due to look again within a second.
    later_lock = put(locks / "later.lock", os.getpid())
    for running in daemons:
        stays(lambda: len(begun(scratch)) == 1, running.says_again(later_lock, "kept owner-alive"), 1)


@pytest.mark.parametrize("watch", ["other", "run"])
def test_it_is_not_taken_for_an_orphan_by_another_reaper(locks, scratch, daemon, monkeypatch, watch):
    monkeypatch.chdir(scratch)
    (scratch / watch).mkdir()
    daemon("-w", watch, *before(waiting(scratch)))
    pid = dead_pid()
    put(scratch / watch / "a.lock", pid)
    until(lambda: begun(scratch))
    put(locks / "a.lock", pid)
    assert sweep(locks) == {"a.lock": DEAD}


@pytest.mark.root
def test_nor_if_its_reaper_is_the_first_process_of_a_container(locks, scratch, spawn):
    (scratch / "other").mkdir()
    in_a_container = ["unshare", "--pid", "--fork", "--mount-proc", "--kill-child"]
    flags = ["-w", scratch / "other", "--shared", "false", *before(waiting(scratch))]
    spawn(*in_a_container, "sh", "-c", 'echo 29999 > /proc/sys/kernel/ns_last_pid; exec "$@"', "sh", *REAPER, *flags)
    put(locks / "a.lock", dead_pid())
    put(scratch / "other/a.lock", 29000)
    until(lambda: begun(scratch))
    assert sweep(locks) == {"a.lock": DEAD}


@pytest.mark.root
def test_nor_if_its_reaper_is_in_the_process_group_of_the_jobs(locks, scratch, daemon):
    """As under a container's entrypoint script."""
    for pipe in ("start", "slow", "quick"):
        os.mkfifo(scratch / pipe)
    jobs = "".join(f"cat {scratch}/{name} & echo $! > {locks}/{name}.lock; " for name in ("slow", "quick"))
    entrypoint = put(scratch / "entrypoint", f'"$@" & cat {scratch}/start; {jobs} wait')
    container = ["unshare", "--pid", "--fork", "--mount-proc", "--kill-child", "setsid", "sh", "-c", '"$@"; :', "sh"]
    flags = ["--shared", "false", *before(f"case $REAPER_LOCK in *slow*) {waiting(scratch)};; esac")]
    running = daemon("-w", locks, *flags, command=[*container, "sh", entrypoint, *REAPER])
    (scratch / "start").write_text("")
    until(lambda: (locks / "quick.lock").exists())
    for name in ("slow", "quick"):
        running.keeps(locks / f"{name}.lock", "owner-alive", 0)
    (scratch / "slow").write_text("")
    until(lambda: begun(scratch))
    (scratch / "quick").write_text("")
    gone(locks / "quick.lock")


def test_it_stays_alone_if_its_reaper_dies(locks, scratch, spawn):
    put(locks / "a.lock", dead_pid())
    flags = before(waiting(scratch))
    first = spawn(*REAPER, "--once", "-w", locks, *flags)
    until(lambda: begun(scratch))
    # This sweep also notes that the job is over. Or the orphaned command might be taken for a part of it.
    assert sweep(locks, *flags) == {"a.lock": "kept preparing"}
    first.kill()
    assert sweep(locks, *flags) == {"a.lock": "kept preparing"}
    put(scratch / "go")
    until(lambda: sweep(locks, *flags) == {"a.lock": DEAD})
    assert (len(begun(scratch)), names(locks)) == (2, [])


def test_it_never_runs_beside_the_next_job(locks, scratch, spawn):
    """Another reaper has had its turn between our judgement and ours."""
    lock = put(locks / "a.lock", dead_pid())
    script = f"""import os, reaper.cli, reaper.sweep.before_reap as p
def late(*arguments, real=p.HookLock):
    os.unlink("{lock}"); open("{lock}", "w").write("{os.getpid()}")
    return real(*arguments)
p.HookLock = late; reaper.cli.main()"""
    assert sweep_only_once(locks, *before(f"touch {scratch}/ran"), command=[REAPER[0], "-c", script]) == {
        "a.lock": "kept changed"
    }
    assert (names(locks), (scratch / "ran").exists()) == (["a.lock"], False)


def test_more_locks_than_commands_may_run_at_once(locks):
    for number in range(30):
        put(locks / f"{number}.lock", dead_pid())
    assert (set(sweep(locks, *before("true")).values()), names(locks)) == ({DEAD}, [])


def test_a_daemon_that_stops_ends_its_commands(locks, scratch, daemon):
    put(locks / "a.lock", dead_pid())
    put(scratch / "other/a.lock", dead_pid())
    command = json.dumps(["sh", "-c", waiting(scratch)])
    rules = f"watch: [{{path: {locks}, before_reap: {command}}}, {{path: {scratch}/other, on_reap: {command}}}]"
    running = daemon("-c", put(scratch / "r.yaml", rules))
    until(lambda: len(begun(scratch)) == 2)
    running.process.send_signal(signal.SIGTERM)
    until(lambda: not any(map(is_running, begun(scratch))))
    assert (locks / "a.lock").exists()


@pytest.mark.parametrize(("hook", "status", "said"), [("echo cleaned >> $0", 0, "cleaned\nran\n"), ("exit 1", 125, "")])
def test_reaper_run_honours_it(locks, scratch, hook, status, said):
    lock, out = put(locks / "a.lock", dead_pid()), put(scratch / "out")
    config = put(
        scratch / "r.yaml", f"watch: [{{path: {locks}, before_reap: {json.dumps(['sh', '-c', hook, str(out)])}}}]"
    )
    done = under(lock, "-c", config, "--", "sh", "-c", f"echo ran >> {out}")
    assert (done.returncode, out.read_text(), lock.exists()) == (status, said, bool(status))


def crash_and_sweep(locks, *flags, **options):
    put(locks / "a.lock", dead_pid())
    return sweep(locks, "--max-reaps", "3/1h", *flags, **options)["a.lock"]


def test_a_crash_loop_stays_until_the_window_moves_on(locks):
    assert [crash_and_sweep(locks) for _ in range(5)] == [DEAD] * 3 + ["kept crash-loop"] * 2
    done = reaper("status", "--health", "-w", locks, "--max-reaps", "3 / H")
    assert (done.returncode, "1 crash loop" in done.stdout) == (2, True)
    put(locks / "b.lock", dead_pid())
    assert sweep(locks, "--max-reaps", "3/1h")["b.lock"] == DEAD
    assert crash_and_sweep(locks, command=later(3700)) == DEAD
    sweep(locks, command=later(8000))
    assert names(locks) == []


def test_clear_ends_a_crash_loop(locks, scratch):
    config = put(scratch / "r.yaml", f"watch: [{{path: {locks}, max_reaps: 3/1h}}]")
    assert [crash_and_sweep(locks) for _ in range(4)][-1] == "kept crash-loop"
    assert "crash loop" in under(locks / "a.lock", "-c", config, "--", "echo", "ran").stderr
    reaper("clear", locks / "a.lock", "-c", config, "--yes", check=True)
    assert (names(locks), crash_and_sweep(locks)) == ([], DEAD)


def test_the_daemon_journals_a_crash_loop_and_frees_it_in_time(locks, daemon):
    running = daemon("-w", locks, "--max-reaps", "1/3s")
    gone(put(locks / "a.lock", dead_pid("false")))  # the daemon may see the status, and 0 is no crash
    gone(put(locks / "a.lock", dead_pid("false")))
    assert running.log().count("crash loop") == 1


@pytest.mark.parametrize("content", ["", "[]", '{"version": 1, "times": ["x"]}', '{"version": 1, "times": [1e99]}'])
def test_a_damaged_count_starts_anew(locks, content):
    put(locks / ".reaper.reaps.a.lock", content)
    assert crash_and_sweep(locks, "--max-reaps", "1/1h") == DEAD
    assert crash_and_sweep(locks, "--max-reaps", "1/1h") == "kept crash-loop"
