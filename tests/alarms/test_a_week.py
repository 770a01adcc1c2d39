"""A dozen jobs through a week in which an hour takes seconds, with reboots, restarts and a hook that fails."""

import contextlib
import os
import shutil
import signal
import subprocess
import threading
import time
import uuid
from pathlib import Path

import pytest
from support import REAPER, put, reaper, run, until
from support.alarms import Pager, hurried, job

pytestmark = [pytest.mark.root, pytest.mark.host, pytest.mark.machine, pytest.mark.long]

BOOT_ID = "/proc/sys/kernel/random/boot_id"
REAPER_IN_A_HURRY = hurried(hung_after=6)
USUAL_WORK = "sleep 0.3"
KINDS = {
    "backup": "pid file",
    "cleanup": "mkdir",
    "digest": "flock",
    "export": "pid file",
    "feed": "touch",
    "mirror": "flock on a descriptor",
    "poll": "pid file",
    "rates": "pid file",
    "reindex": "mkdir",
    "stats": "pid file that stays",
    "sync": "wrapped",
    "worker": "pid file",
}
KEYS = {
    "backup": "expect_every: 20s",
    "digest": "expect_every: 20s",
    "export": "expect_every: 10s",
    "stats": "expect_every: 20s, max_reaps: 2/1h",
}


class Cron(threading.Thread):
    def __init__(self, locks):
        super().__init__(daemon=True)
        self.work = dict.fromkeys(KINDS, USUAL_WORK) | {"worker": "sleep 600", "poll": "sleep 0.1; false"}
        self.next_time = {}  # other work, for one run
        self.ticks = 0
        self.held_back = threading.Lock()
        self.is_over = False
        self._locks = locks
        self._running = []

    def run(self):
        while not self.is_over:
            with self.held_back:
                self._running = [process for process in self._running if process.poll() is None]
                self._running += (self._start(name) for name, work in self.work.items() if work)
                self.ticks += 1
            time.sleep(1)

    def _start(self, name):
        lock = self._locks / f"{name}.lock"
        work = self.next_time.pop(name, self.work[name])
        if KINDS[name] == "wrapped":
            command = [*REAPER, "run", "--lock", lock, "--expect-every", "20s", "sh", "-c", work]
        else:
            command = job(KINDS[name], lock, work)
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        return subprocess.Popen(list(map(str, command)), start_new_session=True, **quiet)

    def passes(self, ticks):
        goal = self.ticks + ticks
        until(lambda: self.ticks >= goal)

    def shut_down(self):
        for process in self._running:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(2)
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
                process.wait()


class Server:
    def __init__(self, scratch, locks, daemon):
        self.pager = Pager(scratch)
        rules = [f"{{path: {locks}, match: {name}.lock, {keys}}}" for name, keys in KEYS.items()]
        watches = ", ".join([*rules, str(locks)])
        self.config = put(scratch / "r.yaml", f"defaults: {{{self.pager.key}}}\nwatch: [{watches}]")
        self.cron = Cron(locks)
        self.boots = 0
        self._scratch = scratch
        self._start = lambda: daemon("-c", self.config, "--interval", "1s", command=REAPER_IN_A_HURRY)
        self.daemon = self._start()

    def restart(self):
        with self.cron.held_back:  # or a run might end unseen, which is a problem of its own
            time.sleep(1)
            assert self.daemon.stop() == 0
            self.daemon = self._start()

    def reboot(self):
        with self.cron.held_back:
            time.sleep(1.5)
            self.daemon.process.kill()
            self.daemon.process.wait()
            self.cron.shut_down()
            shutil.rmtree("/run/reaper", ignore_errors=True)
            self.boots += 1
            run("mount", "--bind", put(self._scratch / f"boot{self.boots}", f"{uuid.uuid4()}\n"), BOOT_ID, check=True)
            self.daemon = self._start()

    def ask(self, *arguments, **options):
        return reaper(*arguments, "-c", self.config, command=REAPER_IN_A_HURRY, **options)

    def reports(self, name, cause):
        until(lambda: f"{name}.lock, {cause}: " in self.ask("status", "--health").stdout)

    def has_paged(self, name, count):
        until(lambda: len(self.pager.story_of(f"{name}.lock")) >= count)

    def follow_the_step(self):
        (command,) = (line.split() for line in self.ask("status").stdout.splitlines() if line.startswith("    "))
        run(*([*REAPER, *command[1:], "--yes"] if command[0] == "reaper" else ["sh", "-c", " ".join(command)]))

    def is_well(self):
        until(lambda: self.ask("status", "--health").returncode == 0)
        self.cron.passes(2)


def size_of_the_state():
    files = list(Path(os.environ["REAPER_STATE_DIRECTORY"]).iterdir())
    return len(files), sum(file.stat().st_size for file in files)


def test_no_alarm_is_false_or_lost_or_repeated(scratch, locks, daemon, journal):
    server = Server(scratch, locks, daemon)
    server.cron.start()
    try:
        live_through_a_week(server, server.cron, server.pager)
    finally:
        server.cron.is_over = True
        server.cron.join()
        for _ in range(server.boots):
            run("umount", "--lazy", BOOT_ID, check=True)
    assert [(alarm.name, alarm.event, alarm.problem, alarm.cause) for alarm in server.pager.alarms] == [
        each
        for name, event, problem, cause in [
            ("rates.lock", "long-held", "long-held", "hung"),
            ("feed.lock", "long-held", "stuck", "blocked"),
            ("reindex.lock", "crash-loop", "crashing", "crashing"),
            ("export.lock", "job-overdue", "job-overdue", "not-started"),
            ("rates.lock", "long-held", "long-held", "hung"),
            ("mirror.lock", "long-held", "long-held", "leftover"),
        ]
        for each in ((name, event, problem, cause), (name, "resolved", problem, ""))
    ]


def live_through_a_week(server, cron, pager):
    # Monday: all is well, apart from single crashes.
    cron.passes(8)
    cron.next_time |= dict.fromkeys(("backup", "cleanup", "digest", "feed", "sync"), "sleep 0.3; kill -9 $$")
    cron.passes(3)
    server.is_well()
    files, size = size_of_the_state()

    # Tuesday: a job hangs while the pager is down, and the daemon restarts.
    put(pager.down)
    cron.next_time["rates"] = "sleep 600"
    server.reports("rates", "hung")
    until(pager.tries.read_text)
    server.restart()
    pager.down.unlink()
    server.has_paged("rates", 1)
    server.follow_the_step()
    server.has_paged("rates", 2)
    server.is_well()

    # Wednesday: a script leaves its lock.
    cron.next_time["feed"] = "sleep 0.3; exit 0"
    server.has_paged("feed", 1)
    server.restart()
    cron.passes(2)
    server.follow_the_step()
    server.has_paged("feed", 2)
    server.is_well()

    # Thursday: a job crashes on every run, before and after a reboot.
    cron.work["reindex"] = "sleep 0.3; kill -9 $$"
    server.has_paged("reindex", 1)
    server.reboot()
    cron.passes(3)
    cron.work["reindex"] = USUAL_WORK
    server.has_paged("reindex", 2)
    server.is_well()

    # Friday: a line drops out of the crontab. It is back before the pager is.
    put(pager.down)
    tries = pager.tries.read_text()
    cron.work["export"] = ""
    server.reports("export", "not started")
    until(lambda: pager.tries.read_text() != tries)
    cron.work["export"] = USUAL_WORK
    server.is_well()
    server.restart()
    pager.down.unlink()
    server.has_paged("export", 2)

    # Saturday: a job hangs until the reboot.
    cron.next_time["rates"] = "sleep 600"
    server.has_paged("rates", 3)
    server.reboot()
    server.has_paged("rates", 4)
    server.is_well()

    # Sunday: a child of a finished run keeps its flock.
    cron.next_time["mirror"] = "sleep 0.3; sleep 600 &"
    server.has_paged("mirror", 1)
    server.follow_the_step()
    server.has_paged("mirror", 2)
    server.is_well()
    until(lambda: size_of_the_state()[0] <= files)
    assert size_of_the_state()[1] < 1.2 * size
