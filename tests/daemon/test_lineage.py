"""A fact about a creator's job that cannot be read never makes that job seem smaller."""

import os
import shutil

import pytest
from support.jobs import Job
from support.processes import parent_of

from reaper.daemon.creators import lineage
from reaper.linux import processes
from reaper.linux.processes import Presence, Process

pytestmark = pytest.mark.host


def test_a_hidden_ancestor_leaves_the_lock_without_an_owner(spawn, locks, monkeypatch):
    job, look = Job(spawn, locks / "a.lock", "$W; :"), processes.look
    script = parent_of(job.work)
    assert [link.pid for link in lineage.of(job.work, 0, None)] == [job.work, script, job.process.pid]
    monkeypatch.setattr(processes, "look", lambda pid: Process(Presence.RUNNING) if pid == script else look(pid))
    assert lineage.of(job.work, 0, None) == []


def test_a_shell_is_still_one_after_an_upgrade(spawn, scratch, monkeypatch):
    copy = shutil.copy("/bin/sh", scratch / "shell")
    shell, real = spawn(copy, "-c", "echo in; read x", ready=True), os.path.realpath
    monkeypatch.setattr(os.path, "realpath", lambda path: str(copy) if path == "/bin/sh" else real(path))
    monkeypatch.setattr(processes, "_shells", processes._shells.__wrapped__)
    os.unlink(copy)
    assert processes.is_a_shell(shell.pid)
