"""In random layouts of nested watches, depths, pauses and other hosts, every command says the same of each lock."""

import json
import os
import random
import re

import pytest
from support import HOST, dead_pid, put, reaper, until
from support.admin import scan
from support.marks import long_after

pytestmark = pytest.mark.host
DIRECTORIES = ("", "a", "a/b", "a/b/c", "d")
SETTINGS = (
    {"depth": 2},
    {"depth": 4},
    {"depth": 3, "exclude": "b"},
    {"ttl": "1ms", "if_alive": "keep"},
    {"warn_after": "1ms"},
    {"min_age": "1h"},
    {"match": "1.lock", "format": "flock"},
    {"shared": "true"},
)


def lay_out(chance, top, live_pid):
    contents = (dead_pid(), dead_pid(), f"{HOST}:{dead_pid()}", live_pid, "web2:77", "", "prose")
    for directory in DIRECTORIES:
        for number in range(3):
            put(top / directory / f"{number}.lock", chance.choice(contents))
        if chance.random() < 0.12:
            put(top / directory / "PAUSE")
        if chance.random() < 0.2:
            put(top / directory / ".reaper.pause.0.lock")
        if chance.random() < 0.15:
            put(top / directory / ".reaper.host.web2", age=chance.choice([0, 3600]))
    rules = []
    for directory in ("", *chance.choices(DIRECTORIES, k=3)):
        first, second = chance.sample(SETTINGS, 2)
        rules.append({"path": str(top / directory), **first, **second})
    chance.shuffle(rules)
    return rules


def objects(*arguments):
    return {each["path"]: each for each in map(json.loads, reaper(*arguments, "--json").stdout.splitlines())}


def pick(found, *keys):
    return {path: [timeless(each[key]) for key in keys] for path, each in found.items()}


def timeless(text):
    return re.sub(r"\b([0-9.]+(ms|[smhd]))+\b", "T", text)


def count_in_health(line, what):
    return sum(map(int, re.findall(rf"(\d+) {what}", line)))


@pytest.mark.parametrize("seed", long_after(2, range(8)))
def test_on_the_verdict_the_problem_and_the_next_step(scratch, locks, spawn, daemon, seed):
    chance, metrics = random.Random(seed), scratch / "m.prom"
    rules = lay_out(chance, locks, spawn().pid)
    config = put(scratch / "r.yaml", json.dumps({"watch": rules, "metrics_file": str(metrics)}))
    status = objects("status", "-c", config)
    stale = {path for path, lock in status.items() if lock["action"] == "would-reap"}
    stuck = {path for path, lock in status.items() if lock["stuck"]}
    long_held = {path for path, lock in status.items() if lock["long_held"]}

    verdicts = pick(status, "action", "reason")
    assert pick(objects("--once", "-n", "-c", config), "action", "reason") == verdicts
    scanned = {each["path"]: each for each in scan(locks, "-c", config).values() if each["watched"]}
    assert pick(scanned, "action", "reason", "next_step") == pick(status, "action", "reason", "next_step")

    for path in chance.sample(sorted(status), min(len(status), 2)):
        shown = reaper("explain", path, "-c", config, check=True).stdout
        assert re.search(r"(?m)^Verdict: +\w+ \((.+?)\)", shown)[1] == status[path]["reason"]
        assert timeless(re.search(r"(?m)^Next: +(.*)", shown)[1]) == timeless(status[path]["next_step"])

    lines = (f"* * * * * root [ -e {path} ] && exit; echo $$ > {path}; work; rm {path}\n" for path in status)
    table = put(scratch / "cron.d/jobs", "".join(lines))
    jobs = map(json.loads, reaper("cron", table, "-c", config, "--json", check=True).stdout.splitlines())
    by_cron = {job["locks"][0]: re.match(r"(\w+): ([a-z-]+)", job["verdict"]).groups() for job in jobs}
    assert by_cron == {path: ("STALE" if path in stale else "keep", lock["reason"]) for path, lock in status.items()}

    health = reaper("status", "--health", "-c", config).stdout
    counts = [count_in_health(health, what) for what in ("stale lock", "stuck lock", "long-held lock")]
    assert counts == [len(stale), len(stuck), len(long_held - stuck)]
    assert sum(map(int, re.findall(r"(\d+) stale;", reaper("check", "-c", config).stdout))) == len(stale)

    if seed % 2:
        running = daemon("-c", config)
        for path in status.keys() - stale:
            until(running.says(path, " ".join(verdicts[path])))
        until(lambda: not any(map(os.path.lexists, stale)))
    else:
        reaper("--once", "-c", config, check=True)
        gauges = re.findall(r"(?m)^reaper_long_held_locks\S* (\d+)", metrics.read_text())
        assert sum(map(int, gauges)) == len(long_held - stale)
    assert {path for path in status if not os.path.lexists(path)} == stale
