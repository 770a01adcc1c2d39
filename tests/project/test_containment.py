"""The tests' own safeguards."""

import os
import sys

import pytest
from support import ROOT, is_running, run
from support.inprocess import before, check_that_all_faults_fired
from support.processes import children_and_orphans, end_descendants, kill


def test_a_fault_that_never_fires_fails_its_test(monkeypatch):
    before(monkeypatch, os, "chroot", lambda: None)
    with pytest.raises(AssertionError, match="chroot"):
        check_that_all_faults_fired()


def test_only_descendants_are_signalled():
    assert not kill(os.getppid() or os.getpid(), 0)


def test_a_process_that_left_its_session_is_ended_too():
    earlier = children_and_orphans()
    helper = run("sh", "-c", "setsid sleep 600 >/dev/null 2>&1 & echo $!").stdout.strip()
    assert is_running(helper)
    end_descendants(earlier)
    assert not is_running(helper)


@pytest.mark.long
@pytest.mark.parametrize("flags", [[], ["--noconftest"]])
def test_the_guests_tests_refuse_to_load_outside_it(flags, monkeypatch):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")  # they take most of the time
    for file in (ROOT / "tests/vm").glob("test_*.py"):
        done = run(
            sys.executable, "-m", "pytest", "--collect-only", "--tb=line", "-p", "no:cacheprovider", *flags, file
        )
        assert (done.returncode != 0, "use `make test-vm`" in done.stdout + done.stderr) == (True, True)


def test_so_does_the_script_that_starts_them(scratch):
    done = run("bash", ROOT / "tests/vm/inside", cwd=scratch)
    assert (done.returncode, "use `make test-vm`" in done.stderr) == (2, True)
