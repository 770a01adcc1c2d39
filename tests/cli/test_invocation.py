"""Options before the command, closed standard streams, and JSON that is not as we wrote it."""

import os
from pathlib import Path

import pytest
from support import REAPER, dead_pid, put, reaper, run, sweep
from support.crontabs import table

from reaper.journal import reader
from reaper.state import store

CLOSINGS = ["<&-", ">&-", "2>&-", "<&- >&- 2>&-"]


def with_closed(closing, *arguments):
    return run("sh", "-c", f'exec "$@" {closing}', "sh", *REAPER, *arguments)


@pytest.mark.parametrize("options", ["--config={file}", "-c{file}", "--watch={dir}", "-w{dir} --watch {dir}"])
def test_any_spelling_may_come_before_the_command(locks, scratch, options):
    put(locks / "a.lock", dead_pid())
    file = put(scratch / "reaper.yaml", f"watch: [{locks}]")
    assert "a.lock" in reaper(*options.format(file=file, dir=locks).split(), "status", check=True).stdout


@pytest.mark.parametrize("closing", CLOSINGS)
def test_a_closed_stream_changes_no_exit_status(locks, scratch, closing):
    lock = put(locks / "a.lock", dead_pid())
    for status, arguments in [
        (0, ["cron", table(scratch, "true")]),
        (0, ["scan", locks]),
        (0, ["status", "-w", locks]),
        (0, ["check", "-w", locks]),
        (0, ["pause", locks]),
        (0, ["resume", locks]),
        (0, ["--help"]),
        (2, ["--no-such-flag"]),
        (1, ["clear", "--force", put(locks / "b.lock", os.getpid())]),
    ]:
        assert with_closed(closing, *arguments).returncode == status, arguments
    assert lock.exists()


@pytest.mark.parametrize(("closing", "still_open"), list(zip(CLOSINGS, ["12", "02", "01", ""])))
def test_a_job_gets_closed_streams_as_closed(locks, scratch, closing, still_open):
    job = f"for fd in 0 1 2; do [ -e /proc/$$/fd/$fd ] && open=$open$fd; done; echo $open > {scratch}/open"
    assert with_closed(closing, "run", "--lock", locks / "a.lock", "--", "sh", "-c", job).returncode == 0
    assert (scratch / "open").read_text().strip() == still_open


@pytest.mark.parametrize("flags", [[], ["--log-format", "json"]])
def test_a_reap_that_nobody_hears_of_is_not_finished(locks, flags):
    put(locks / "a.lock", dead_pid())
    assert with_closed(">&- 2>&-", "--once", "-w", locks, *flags).returncode == 1
    assert list(locks.iterdir())


@pytest.mark.parametrize(
    "content",
    ["[" * 50_000, '{"version": 1, "KIND": [[1, 2]]}', '{"version": 1, "KIND": ' + '{"a":' * 50_000],
    ids=["brackets", "pairs", "objects"],
)
def test_damaged_state_counts_as_none(locks, content):
    put(locks / "empty.lock")
    put(locks / "prose.lock", "some prose")
    expected = sweep(locks, "--warn-after", "1ms")
    stored = list(Path(store.home_of(os.geteuid())).iterdir())
    assert len(stored) == 3
    for file in stored:
        file.write_text(content.replace("KIND", file.stem))
    assert sweep(locks, "--warn-after", "1ms") == expected


@pytest.mark.parametrize("line", ["[" * 50_000, '{"MESSAGE": "cut o', "[]"], ids=["brackets", "cut off", "a list"])
def test_a_damaged_line_from_journalctl_is_a_failure_to_read(scratch, monkeypatch, line):
    put(scratch / "journalctl", f"#!/bin/sh\necho '{line}'").chmod(0o755)
    monkeypatch.setattr(reader, "_PATH", str(scratch))
    with pytest.raises(OSError, match="no entry"):
        list(reader.entries())
