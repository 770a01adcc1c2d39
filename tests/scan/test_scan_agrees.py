"""`scan` judges a watched lock as its watch does."""

import json

import pytest
from support import dead_pid, put, reaper
from support.admin import scan

pytestmark = pytest.mark.host


def reasons(directory, config):
    (scanned,) = scan(directory, "-c", config).values()
    return scanned["reason"], json.loads(reaper("status", "--json", "-c", config).stdout)["reason"]


@pytest.mark.parametrize(("file", "reason"), [("PAUSE", "paused"), (".reaper.host.web2", "owner-unknown")])
@pytest.mark.parametrize("start", ["", "sub"])
def test_by_what_lies_at_the_top_of_the_watch(scratch, locks, file, reason, start):
    put(locks / "sub/a.lock", dead_pid())
    put(locks / file)
    config = put(scratch / "r.yaml", f"watch: [{{path: {locks}, depth: 2}}]")
    assert reasons(locks / start, config) == (reason, reason)


def test_by_a_pause_above_the_path_in_the_config(scratch, locks):
    put(locks / "a.lock", dead_pid())
    put(scratch / "links/PAUSE").with_name("locks").symlink_to(locks)
    config = put(scratch / "r.yaml", f"watch: [{scratch}/links/locks]")
    assert reasons(locks, config) == ("paused", "paused")
    assert list(scan(locks, "-c", config)) == ["a.lock"]


def test_by_the_rule_that_does_not_exclude_its_directory(scratch, locks):
    put(locks / "sub/a.lock", dead_pid())
    rules = f"{{path: {locks}, depth: 2, exclude: sub}}, {{path: {locks}, depth: 2, format: flock}}"
    assert reasons(locks, put(scratch / "r.yaml", f"watch: [{rules}]")) == ("kernel-managed", "kernel-managed")
