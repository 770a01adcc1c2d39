"""An argument may be a password, so `--log` shows the arguments to no other user."""

import json

import pytest
from support import ALICE, put, under


def commands_logged(lock, log):
    under(lock, "--log", log, "--", "true", "--password=x", check=True)
    return {json.loads(line)["command"] for line in log.read_text().splitlines()}


def test_a_new_log_is_private(lock, scratch):
    assert commands_logged(lock, scratch / "log") == {"true --password=x"}
    assert (scratch / "log").stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("mode", [0o644, 0o640, 0o604], ids=oct)
def test_a_log_that_others_can_read_gets_no_arguments(lock, scratch, mode):
    log = put(scratch / "log")
    log.chmod(mode)
    assert commands_logged(lock, log) == {"true"}
    assert "password" not in log.read_text()
    assert log.stat().st_mode & 0o777 == mode


@pytest.mark.root
def test_nor_does_another_users_log(lock, scratch):
    log = put(scratch / "log", uid=ALICE)
    log.chmod(0o600)
    assert commands_logged(lock, log) == {"true"}


def test_nor_does_the_entry_of_a_skipped_run(lock, scratch, start):
    start("echo in; sleep 600 # --password=x")
    log = put(scratch / "log")
    assert commands_logged(lock, log) == {"true"}
    assert "password" not in log.read_text()
