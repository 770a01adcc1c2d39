"""Each problem says why, in the same words everywhere, and its next step lets the job run again."""

import os
import shlex
import signal
import time

import pytest
from support import REAPER, later, put, reaper, run, stays, under, until
from support.alarms import Pager, hurried, job, runs, statuses

pytestmark = [pytest.mark.root, pytest.mark.host, pytest.mark.machine, pytest.mark.long]


class Server:
    def __init__(self, scratch, locks, daemon, keys=""):
        self.lock = locks / "feed.lock"
        self.pager = Pager(scratch)
        self.config = put(scratch / "r.yaml", f"watch: [{{path: {locks}, match: feed.lock, {keys} {self.pager.key}}}]")
        self.daemon = daemon("-c", self.config, "--interval", "0.3s", command=hurried())

    def ask(self, *arguments):
        return reaper(*arguments, "-c", self.config, command=hurried(), env=os.environ | {"COLUMNS": "200"}).stdout

    def has_usual_runs(self, kind):
        for _ in range(6):
            assert runs(kind, self.lock, "sleep 0.25")
            time.sleep(0.15)

    def tells_alike(self, cause, journal):
        alarm = until(lambda: self.pager.first_of("feed.lock"))
        assert alarm.cause == cause
        words = f"{cause.replace('-', ' ')}: {alarm.why}"
        assert words in alarm.message
        assert words in self.ask("status", "--health")
        assert words in " ".join(self.ask("explain", "feed").split())
        assert any(words in entry["MESSAGE"] for entry in journal.entries(alarm.event))
        row = self.ask("status").splitlines()[1]
        assert row.split()[0] == "feed" and cause.replace("-", " ").upper() in row and row.endswith(alarm.why)
        return alarm

    def follow_the_step(self):
        (command,) = (line for line in self.ask("status").splitlines() if line.startswith("    "))
        as_a_function = f'reaper() {{ {shlex.join(REAPER)} "$@"; }}'
        done = run("sh", "-c", f"{as_a_function}; {command}", input="y\n")
        a_child_had_ended = "kill: No such process" in done.stderr  # the others still get the signal
        assert done.returncode == 0 or a_child_had_ended, done.stdout + done.stderr
        return done

    def is_well_again(self, kind):
        until(lambda: runs(kind, self.lock))
        until(lambda: self.pager.story_of("feed.lock")[-1] == "resolved")


@pytest.fixture
def server(scratch, locks, daemon, journal):
    return lambda keys="": Server(scratch, locks, daemon, keys)


@pytest.mark.parametrize(
    "kind, work",
    [
        ("pid file", "sleep 600"),
        ("pid file", 'while touch "$1"; do sleep 0.2; done'),
        ("mkdir", "sleep 600"),
        ("touch", "sleep 600"),
        ("flock", "sleep 600"),
        ("flock on a descriptor", "sleep 600"),
    ],
)
def test_hung_with_no_setting(server, spawn, journal, kind, work):
    here = server()
    here.has_usual_runs(kind)
    hung = spawn(*job(kind, here.lock, work))
    alarm = here.tells_alike("hung", journal)
    assert f"process {hung.pid} holds it; its longest run took" in alarm.why
    assert "`timeout 1h`" in alarm.step
    assert hung.poll() is None
    here.follow_the_step()
    hung.wait()
    here.is_well_again(kind)
    assert here.pager.story_of("feed.lock") == ["long-held", "resolved"]


@pytest.mark.parametrize("kind", ["pid file", "flock"])
def test_a_worker_that_always_holds_its_lock_is_quiet(server, spawn, kind):
    here = server()
    for _ in range(2):
        assert runs(kind, here.lock)
    spawn(*job(kind, here.lock, "echo in; sleep 600"), ready=True)
    stays(lambda: not here.pager.alarms, lambda: True, seconds=3)
    assert reaper("status", "--health", "-c", here.config, command=later(20 * 3600)).returncode == 0


def test_jobs_that_waited_behind_a_hung_one_are_not_hung(server, spawn):
    here = server()
    here.has_usual_runs("flock")
    hung = spawn(*job("flock", here.lock, "echo in; sleep 600"), ready=True)
    waiting = [spawn("flock", here.lock, "sleep", "0.7") for _ in range(3)]
    until(lambda: here.pager.alarms)
    os.killpg(hung.pid, signal.SIGKILL)
    for process in waiting:
        process.wait()
    here.is_well_again("flock")
    assert here.pager.story_of("feed.lock") == ["long-held", "resolved"]


@pytest.mark.parametrize("kind", ["pid file", "flock on a descriptor"])
def test_a_throttled_job_is_quiet_and_a_stopped_one_is_not(scratch, locks, daemon, spawn, kind):
    pager = Pager(scratch)
    config = put(scratch / "r.yaml", f"watch: [{{path: {locks}, {pager.key}}}]")
    soon = hurried(before="from reaper.status import time_limits; time_limits.STOPPED_WARNING = 0.2")
    holder = spawn(*job(kind, locks / "a.lock", "echo in; read line"), ready=True)
    throttle = spawn("sh", "-c", f"while kill -STOP {holder.pid}; do sleep 0.09; kill -CONT {holder.pid}; done")
    daemon("-c", config, "--interval", "0.2s", command=soon)
    for _ in range(5):
        assert reaper("status", "--health", "-c", config, command=soon).returncode == 0
    stays(lambda: not pager.alarms, lambda: True, seconds=2)
    os.killpg(throttle.pid, signal.SIGKILL)
    throttle.wait()
    holder.send_signal(signal.SIGSTOP)
    assert until(lambda: pager.first_of("a.lock")).why == f"process {holder.pid} holds it, and is stopped"


@pytest.mark.parametrize("keys", ["", "expect_every: 3s,"])
def test_blocked(server, journal, keys):
    here = server(keys)
    assert runs("touch", here.lock)
    assert runs("touch", here.lock, "sleep 0.3; exit 0")
    assert here.tells_alike("blocked", journal).why == "its script finished and left the file"
    if keys:
        overdue = until(lambda: [alarm for alarm in here.pager.alarms if alarm.problem == "job-overdue"])
        assert (overdue[0].cause, overdue[0].step) == ("blocked", here.pager.alarms[0].step)
    here.follow_the_step()
    here.is_well_again("touch")


@pytest.mark.parametrize("kind", ["pid file", "mkdir", "flock"])
def test_crashing_with_no_setting(server, journal, kind):
    here = server()
    assert runs(kind, here.lock)
    for _ in range(3):
        until(lambda: runs(kind, here.lock, "sleep 0.3; kill -SEGV $$"))
    assert here.tells_alike("crashing", journal).why == "killed (SIGSEGV) on 3 runs in a row"
    assert "killed (SIGSEGV)" in here.follow_the_step().stdout
    here.is_well_again(kind)
    assert here.pager.story_of("feed.lock") == ["crashing", "resolved"]


def test_a_crash_counts_also_if_it_comes_between_the_record_and_the_verdict(locks, daemon, journal):
    slow_verdicts = """import time, reaper.gate.verdict as verdict
def slow(*arguments, real=verdict.judge):
    time.sleep(0.5)
    return real(*arguments)
verdict.judge = slow"""
    daemon("-w", locks, command=hurried(before=slow_verdicts))
    assert runs("mkdir", locks / "feed.lock", "sleep 0.3; kill -SEGV $$")
    until(lambda: any("a run ended: killed (SIGSEGV)" in entry["MESSAGE"] for entry in journal.entries()))


def test_a_crashing_job_that_becomes_overdue_is_not_called_resolved(server):
    here = server("expect_every: 6s,")
    until(lambda: runs("pid file", here.lock, "sleep 0.2; kill -9 $$") and len(here.pager.alarms) > 1)
    assert sorted(here.pager.story_of("feed.lock")) == ["crashing", "job-overdue"]
    here.is_well_again("pid file")
    until(lambda: here.pager.story_of("feed.lock").count("resolved") == 2)


def test_a_job_that_exits_1_for_nothing_to_do_is_not_crashing(server):
    here = server()
    for _ in range(5):
        assert runs("pid file", here.lock, "sleep 0.1; false")
    until(lambda: "failed (exit status 1)" in here.ask("status"))
    assert not here.pager.alarms
    assert here.ask("status", "--health").startswith("REAPER OK")


def test_a_flock_that_an_earlier_runs_child_has_inherited(server, journal):
    here = server()
    here.has_usual_runs("flock")
    assert runs("flock", here.lock, "sleep 600 >&- 2>&- & sleep 0.3")
    assert "(sleep), left by an earlier run" in here.ask("status")
    here.tells_alike("leftover", journal)
    here.follow_the_step()
    here.is_well_again("flock")


def test_not_started(server, journal):
    here = server("expect_every: 2s,")
    alarm = here.tells_alike("not-started", journal)
    assert "cron's log" in alarm.step
    here.follow_the_step()
    here.is_well_again("pid file")


def test_an_overdue_job_that_is_hung_names_its_holder(server, spawn, journal):
    here = server("expect_every: 3s,")
    hung = spawn(*job("pid file", here.lock, "sleep 600"))
    assert f"process {hung.pid}" in until(lambda: here.pager.first_of("feed.lock")).why
    assert statuses(here.config)["feed.lock"]["cause"] == "hung"
    here.follow_the_step()
    hung.wait()
    here.is_well_again("pid file")


def test_run_gives_a_step_that_works_where_flock_left_its_file(locks, spawn):
    lock = locks / "a.lock"
    holder = spawn("flock", "-F", lock, "sh", "-c", "echo in; exec sleep 600", ready=True)
    reaper("--once", "-w", locks, check=True)
    holder.kill()
    holder.wait()
    step = under(lock, "echo", "ran").stderr.partition("Next step: ")[2]
    assert step.startswith("`flock` has left this file")
    reaper(*shlex.split(step.split("`")[3])[1:], "--yes", check=True)
    assert under(lock, "echo", "ran").stdout == "ran\n"
