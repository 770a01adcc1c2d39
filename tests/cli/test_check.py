"""`reaper check` credits only what runs this config, and calls a rule hidden only if it is."""

import os
import sys

import pytest
from support import REAPER, put, reaper
from support.crontabs import table

NOBODY = "no daemon, timer or cron job looks after"


def check(*arguments, **options):
    return reaper("check", *arguments, **options).stdout


@pytest.fixture
def config(scratch, locks):
    return put(scratch / "ours/reaper.yaml", f"watch: [{locks}]")


@pytest.fixture
def other(scratch):
    (scratch / "elsewhere").mkdir()
    return put(scratch / "other/reaper.yaml", f"watch: [{scratch}/elsewhere]")


def test_a_daemon_counts_only_for_its_own_config(daemon, scratch, locks, config, other):
    daemon("-c", other)
    daemon("-w", scratch / "elsewhere")
    daemon("-qn", "-c", config)
    assert NOBODY in check("-c", config)
    assert NOBODY in check("-w", locks)

    (scratch / "link").symlink_to(config.parent)
    drop_in = put(config.parent / "reaper.d/app.yaml", f"watch: [{locks}]")
    ours = daemon("--config=link/reaper.yaml", command=["env", f"--chdir={scratch}", *REAPER])
    for options in (["-c", config], ["-c", drop_in], ["-w", locks]):
        assert f"(process {ours.process.pid}) looks after" in check(*options)


def test_each_directory_needs_a_daemon_that_reaches_it(daemon, scratch, locks):
    (scratch / "run/below").mkdir(parents=True)
    daemon("-w", locks)
    assert NOBODY in check("-w", locks, "-w", scratch / "run")
    daemon("-w", "run", command=["env", f"--chdir={scratch}", *REAPER])
    assert ") look after" in check("-w", locks, "-w", scratch / "run")
    assert NOBODY in check("-w", scratch / "run/below")
    daemon("-w", scratch / "run", "--depth", "2")
    assert NOBODY not in check("-w", scratch / "run/below")


@pytest.mark.root
@pytest.mark.host
@pytest.mark.machine
def test_so_do_the_process_events(daemon, config, other):
    pid = daemon("-c", other).process.pid
    assert f"(process {pid}) follows" in check("-c", other)
    assert ") follows" not in check("-c", config)


def test_a_program_with_an_argument_named_reaper_is_no_daemon(spawn, locks):
    code = "import time; print('in', flush=True); time.sleep(600)"
    spawn(sys.executable, "-c", code, "/srv/reaper", "-w", locks, ready=True)
    assert NOBODY in check("-w", locks)


@pytest.mark.parametrize(
    ("line", "counts"),
    [
        ("reaper --once -c {config} >/dev/null 2>&1", True),
        ("cd {config.parent} && nice /usr/bin/reaper --once --config=reaper.yaml", True),
        ("flock -n /run/a.lock sh -c 'python3 -m reaper --once -c {config}'", True),
        ("reaper --once -c {other}", False),
        ("reaper --once", False),
        ("reaper --once --dry-run -c {config}", False),
        ("reaper --once -c {other}; reaper status -c {config}", False),
    ],
)
def test_a_cron_job(scratch, config, other, line, counts):
    crontab = table(scratch, line.format(config=config, other=other))
    only_ours = f"from reaper.cron import tables; tables.PLACES = ['{crontab}']; import reaper.__main__"
    said = check("-c", config, command=[sys.executable, "-c", only_ours])
    assert (f"a cron job in {crontab} looks after" if counts else NOBODY) in said


def test_the_timer(scratch, config, other):
    shown = f"ExecStart={{ path=/usr/bin/reaper ; argv[]=/usr/bin/reaper --once --quiet -c {config} ; pid=0 }}"
    put(scratch / "bin/systemctl", f"#!/bin/sh\necho '{shown}'").chmod(0o755)
    env = os.environ | {"PATH": f"{scratch}/bin:{os.environ['PATH']}"}
    assert "reaper-once.timer looks after" in check("-c", config, env=env)
    assert NOBODY in check("-c", other, env=env)


@pytest.mark.parametrize(
    ("first", "second", "is_hidden"),
    [
        ("depth: 1", "depth: 2", False),
        ("depth: 2", "depth: 3, match: a.lock", False),
        ("depth: 2, exclude: sub", "depth: 2", False),
        ("depth: 2", "depth: 2", True),
        ("depth: 3", "depth: 1", True),
    ],
)
def test_a_rule_that_reaches_further_is_not_hidden(scratch, locks, first, second, is_hidden):
    config = put(scratch / "reaper.yaml", f"watch:\n- {{path: {locks}, {first}}}\n- {{path: {locks}, {second}}}")
    assert ("is decided by the earlier rule" in check("-c", config, check=True)) == is_hidden
