import pytest
from support import REAPER


@pytest.fixture
def lock(locks, scratch, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(scratch))  # for the counts of jobs whose wrapper and keeper we kill
    return locks / "job.lock"


@pytest.fixture
def start(spawn, lock):
    def start(script, *flags, **options):
        return spawn(*REAPER, "run", "--lock", lock, *flags, "--", "sh", "-c", script, ready=True, **options)

    return start
