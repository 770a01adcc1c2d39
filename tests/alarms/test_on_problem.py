"""Somebody hears of a problem once when it begins, and once when it ends."""

import shutil

import pytest
from support import ALICE, as_user, dead_pid, later, put, reaper, sweep, under, until


@pytest.fixture
def heard(scratch):
    return put(scratch / "heard")


@pytest.fixture
def config(scratch, locks, heard):
    hook = put(
        scratch / "hook",
        f'echo "$REAPER_EVENT $REAPER_PROBLEM $(basename "${{REAPER_LOCK:-$REAPER_WATCH}}")" >> {heard}',
    )
    # A sweep may meet job.lock while it is held, and must not warn of that.
    rule = f"path: {locks}, max_reaps: 1/1h, on_problem: [sh, {hook}]"
    return put(scratch / "r.yaml", f"watch: [{{{rule}, match: job.lock}}, {{{rule}, warn_after: 1ms}}]")


def stuck(locks, spawn):
    return put(locks / "a.lock", "prose").unlink


def long_held(locks, spawn):
    return put(locks / "a.lock", spawn().pid).unlink


def job_overdue(locks, spawn):
    under(locks / "job.lock", "--expect-every", "1ms", "false")
    return lambda: under(locks / "job.lock", "--expect-every", "1h", "true")


def crash_loop(locks, spawn):
    put(locks / "a.lock", dead_pid())
    sweep(locks, "--max-reaps", "1/1h")
    put(locks / "a.lock", dead_pid())
    return lambda: reaper("clear", "--yes", locks / "a.lock", check=True)


def blind(locks, spawn):
    locks.rmdir()
    return locks.mkdir


KINDS = pytest.mark.parametrize("cause", [stuck, long_held, job_overdue, crash_loop, blind])


def both_ends(cause):
    kind, name = cause.__name__.replace("_", "-"), {blind: "locks", job_overdue: "job.lock"}.get(cause, "a.lock")
    return [f"{kind.replace('stuck', 'long-held')} {kind} {name}", f"resolved {kind} {name}"]


@pytest.mark.host
@KINDS
def test_from_cron(locks, spawn, config, heard, cause):
    mend = cause(locks, spawn)
    reaper("--once", "--dry-run", "-c", config)
    assert heard.read_text() == ""
    mails = [reaper("--once", "-c", config) for _ in range(3)]
    lines = [(mail.stdout + mail.stderr).count("\n") for mail in mails]
    assert lines == ([1, 1, 1] if cause is blind else [1, 0, 0])  # a sweep that fails says so each time
    mend()
    assert [reaper("--once", "-c", config, check=True).stderr for _ in range(2)] == ["", ""]
    assert heard.read_text().splitlines() == both_ends(cause)


@pytest.mark.host
@KINDS
def test_from_a_daemon_that_is_restarted(locks, spawn, config, heard, daemon, cause):
    mend = cause(locks, spawn)
    running = daemon("-c", config, "--interval", "100ms")
    until(heard.read_text)
    running.reload()
    running.stop()
    daemon("-c", config, "--interval", "100ms")
    mend()
    until(lambda: "resolved" in heard.read_text())
    assert heard.read_text().splitlines() == both_ends(cause)


def test_a_blind_watch_ends_no_other_problem(locks, scratch, config, heard):
    put(locks / "a.lock", "prose")
    reaper("--once", "-c", config)
    locks.rename(scratch / "away")
    reaper("--once", "-c", config)
    (scratch / "away").rename(locks)
    reaper("--once", "-c", config)
    assert heard.read_text().splitlines() == [both_ends(stuck)[0], *both_ends(blind)]


@pytest.mark.root
def test_a_hung_mount(hung_mount, scratch, heard):
    hook = f"sh -c 'echo $REAPER_PROBLEM >> {heard}'"
    reaper("--once", "-w", hung_mount, "--timeout", "300ms", "--on-problem", hook)
    assert heard.read_text() == "blind\n"


def test_the_hook_gets_the_next_step_as_text_and_its_failure_is_told(locks, heard):
    put(locks / "$(touch x)\n.lock", "prose")
    hook = f"""sh -c 'printf %s "$REAPER_NEXT_STEP" > {heard}; exit 3'"""
    done = reaper("--once", "-w", locks, "--on-problem", hook, command=later(90_000))
    assert (done.returncode, "on_problem command sh" in done.stderr) == (1, True)
    assert heard.read_text().isprintable()
    assert heard.read_text() in done.stderr


def test_two_lines_on_one_directory_do_not_end_each_others_problems(locks):
    put(locks / "a.lock", "prose")
    lines = [["--once", "-w", locks, "--warn-after", "1ms", "--match", each] for each in ("*.lock", "*.pid") * 2]
    assert [reaper(*line).stderr.count("is stuck") for line in lines] == [1, 0, 0, 0]


@pytest.mark.root
def test_state_that_is_damaged_or_another_users_only_makes_it_tell_again(locks, installed, scratch, monkeypatch):
    put(locks / "a.lock", "prose")
    monkeypatch.setenv("REAPER_STATE_DIRECTORY", str(scratch / "state"))
    once = ["--once", "-w", locks, "--warn-after", "1ms"]
    reaper(*once)
    (stored,) = (scratch / "state").glob("problems.*")
    assert stored.stat().st_mode & 0o077 == 0
    put(stored, "[1")
    assert [reaper(*once).stderr.count("is stuck") for _ in range(2)] == [1, 0]
    shutil.copytree(scratch / "state", scratch / f"state-{ALICE}")
    assert [reaper(*once, command=as_user(ALICE) + installed).stderr.count("is stuck") for _ in range(2)] == [1, 0]
    assert "cannot write to" in reaper("check", "-w", locks, command=as_user(ALICE) + installed).stdout
