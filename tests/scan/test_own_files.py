"""The reaper's own notes and state are no locks."""

import os
from pathlib import Path

import pytest
from support import dead_pid, put, reaper, sweep
from support.admin import scan

from reaper.linux.directory import Directory
from reaper.state import job_notes, store

MARKERS = ("--match", "*.pid", "--match", "*.????????????????????????????????", "--format", "marker", "--ttl", "1ms")


@pytest.mark.root  # which has a /run of its own
@pytest.mark.parametrize("home", ["run/reaper", "dev/shm/reaper-1000"])
def test_a_note_is_no_lock_but_a_lock_beside_the_notes_is(locks, scratch, spawn, home):
    reaper("explain", put(locks / "job.pid", spawn().pid))
    with Directory.open(str(locks)) as directory:
        real_note = Path(job_notes.home_of(0), job_notes.folder_name(directory), "job.pid")
    assert not [path for path in scan("/run") if "reaper/v1-" in path]

    top = scratch / "top"
    note = top / home / real_note.parent.name / "job.pid"
    note.parent.mkdir(parents=True)
    note.symlink_to(os.readlink(real_note))
    theirs = {f"{home}/job.pid", f"{home}/v1-import.lock", f"{home}/v1-api/job.pid"}
    for path in theirs:
        put(top / path, dead_pid())
    assert set(scan(top)) == theirs
    assert scan(note.parent) == {}
    assert set(sweep(top, "--depth", "6")) == theirs
    assert sweep(note.parent, *MARKERS) == {"job.pid": "kept protected"}
    assert reaper("clear", "--force", "--yes", note).returncode == 1
    assert note.is_symlink()


@pytest.mark.parametrize("kind", ["problems", "empty-files", "job", "runs", "expected", "known-locks", "owed-alarms"])
def test_nor_is_its_state(scratch, kind):
    store.write(kind, "subject", {"pid": 1})
    home = store.home_of(os.geteuid())
    assert set(sweep(home, *MARKERS).values()) == {"kept protected"}
    assert reaper("status", "--health", "-w", home, *MARKERS).returncode == 0


def test_a_lock_that_is_only_named_like_its_state_is_reaped(locks):
    lock = put(locks / f"job.{'ab' * 16}", dead_pid())
    assert sweep(locks, "--match", "job.*") == {lock.name: "reaped owner-exited"}
