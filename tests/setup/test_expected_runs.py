"""The suggested `expect_every` raises no alarm for a healthy job."""

import time
from datetime import datetime, timedelta, timezone
from zoneinfo import ZoneInfo

import pytest
from cronsim import CronSim
from support import put, reaper
from support.crontabs import script, table

from reaper.config.files import load
from reaper.cron import schedules
from reaper.linux.directory import Directory
from reaper.runs import past_runs

HOUR = 3600


@pytest.mark.parametrize("schedule", ["* * * * *", "*/5 * * * *", "*/20 * * * *", "@hourly", "0 */6 * * *"])
def test_a_frequent_job_may_miss_three_runs_or_an_hour(schedule):
    assert schedules.expect_every(schedule) >= max(4 * schedules.longest_gap(schedule) + 60, HOUR)


@pytest.mark.parametrize("schedule", ["30 2 * * *", "*/30 2 * * *", "0 0 * * *", "0 */2 * * *", "30 2 * * 1-5"])
def test_summer_time_makes_no_job_overdue_even_if_cron_skips_the_lost_hour(schedule):
    zone = ZoneInfo("Europe/Berlin")
    runs = []
    for local in CronSim(schedule, datetime(2026, 3, 1)):
        moment = local.replace(tzinfo=zone).astimezone(timezone.utc)
        if moment.astimezone(zone).replace(tzinfo=None) == local:
            runs.append(moment)
        if local.month == 11:
            break
    longest = max(late - early for early, late in zip(runs, runs[1:]))
    assert longest + timedelta(hours=1) < timedelta(seconds=schedules.expect_every(schedule))


def test_a_worker_is_not_expected_to_end(scratch, locks, spawn):
    loop = script(scratch, "while true; do work; done")
    commands = {"idle": "work", "loop": loop, "named": "php artisan queue:work", "held": "work", "boot": "work"}
    lines = [f"flock -n {put(locks / name)} {command}" for name, command in commands.items()]
    file = table(scratch, *lines, f"flock -n {locks}/never-run work")
    first_line = file.read_text().split("\n")[0]
    put(file, file.read_text() + first_line.replace("* * * * *", "@reboot").replace("/idle", "/boot") + "\n")
    spawn("flock", locks / "held", "sh", "-c", "echo in; read x", ready=True)
    (watch,) = load(str(put(scratch / "r.yaml", reaper("cron", "--suggest", file, check=True).stdout))).watches
    assert len(watch.rules) == 6
    assert {rule.match: rule.expect_every for rule in watch.rules if rule.expect_every} == {("idle",): HOUR}


def test_a_job_that_hangs_after_runs_that_finished_is_no_worker(scratch, locks, spawn):
    file = table(scratch, f"flock -n {put(locks / 'a.lock')} work")
    with Directory.open(str(locks)) as root:
        finished = past_runs.PastRuns(finished=5, longest=1.0, last_end=time.time())
        past_runs.change(root, {f"{locks}/a.lock": lambda _: finished}, time.time())
    spawn("flock", locks / "a.lock", "sh", "-c", "echo in; read x", ready=True)
    assert "\n    expect_every: 1h" in reaper("cron", "--suggest", file, check=True).stdout
