"""A `mkdir` lock and its pid file go together, or both stay."""

import os

import pytest
from support import dead_pid, later, names, put, reaper, sweep, under
from support.admin import commands_in, follow, paste, scan, suggested

pytestmark = pytest.mark.host
LAYOUTS = [["watchdog/pid"], ["watchdog/pid", "watchdog/started"], ["job.lockdir/job.pid"]]


def crash(locks, files):
    for name in files:
        put(locks / name, dead_pid())
    return (locks / files[0]).parent


@pytest.mark.parametrize("files", LAYOUTS)
@pytest.mark.parametrize("start", ["parent", "itself"])
@pytest.mark.parametrize("way", ["next step", "suggestion"])
def test_scan_leads_to_the_removal_of_both(locks, scratch, files, start, way):
    directory = crash(locks, files)
    scanned = locks if start == "parent" else directory
    (found,) = scan(scanned).values()
    assert found["path"] == str(directory)
    if way == "next step":
        follow(found["next_step"], "no such job")
    else:
        reaper("--once", "-c", suggested(scanned, scratch / "r.yaml"), check=True)
    assert names(locks) == []


@pytest.mark.parametrize("files", [*LAYOUTS, ["job.lock/pid", "job.lock/notes.txt"]])
@pytest.mark.parametrize("flags", [[], ["--ttl", "1ms"]])
def test_no_watch_takes_the_file_alone(locks, files, flags):
    directory = crash(locks, files)
    assert list(sweep(directory, "--match", "*pid", *flags).values()) == ["kept protected"]
    assert reaper("clear", "--yes", locks / files[0]).returncode == 1
    assert "--force" not in reaper("explain", locks / files[0]).stdout


def test_it_is_reported_once_its_owner_is_dead(locks):
    def health():
        return reaper("status", "--health", "-w", locks / "job", "--match", "pid", command=later(2 * 86400)).stdout

    put(locks / "job/pid", os.getpid())
    assert sweep(locks / "job", "--match", "pid") == {"pid": "kept owner-alive"}
    put(locks / "job/pid", dead_pid())
    assert "1 stuck lock" in health()


@pytest.mark.parametrize(
    ("files", "flags"),
    [
        (["backup/backup.pid"], []),
        (["app-locks/a.pid"], []),
        (["clock/a.pid"], []),
        (["run/pid"], []),
        (["dbus/pid", "dbus/socket"], []),
        (["daemon/pid"], ["--format", "pid"]),
    ],
)
def test_an_ordinary_pid_file_still_goes(locks, files, flags):
    assert list(sweep(crash(locks, files), "--match", "*pid", *flags).values()) == ["reaped owner-exited"]


def test_so_does_the_lock_of_reaper_run(locks):
    lock = locks / "job/pid"
    lock.parent.mkdir()
    put(lock, under(lock, "--", "cat", lock, check=True).stdout)
    assert under(lock, "--", "echo", "ran").stdout == "ran\n"


@pytest.mark.parametrize(
    "files", [["backup/backup.pid"], ["backup/run.pid"], ["backup/pid", "backup/log"], ["a.lock/pid", "a.lock/b/c"]]
)
def test_where_the_file_may_be_either_no_watch_is_suggested(locks, scratch, files):
    crash(locks, files)
    config = suggested(locks, scratch / "r.yaml").read_text()
    assert "watch: []" in config and f"# {locks / files[0]}: " in config
    assert not scan(locks)[files[0]]["next_step"].startswith("`")


@pytest.mark.parametrize(("choice", "left"), [(0, []), (1, ["backup"])])
def test_and_the_next_step_has_a_command_for_each_case(locks, choice, left):
    pid_file = put(locks / "backup/backup.pid", dead_pid())
    paste(commands_in(scan(locks)["backup/backup.pid"]["next_step"])[choice])
    assert (names(locks), pid_file.exists()) == (left, False)


@pytest.mark.parametrize("files", [["nginx/nginx.pid"], ["app/app.pid", "app/app.sock"], ["pids/app.pid"]])
def test_a_known_program_or_its_neighbours_tell_them_apart(locks, scratch, files):
    directory = crash(locks, files)
    reaper("--once", "-c", suggested(locks, scratch / "r.yaml"), check=True)
    assert (directory.exists(), (locks / files[0]).exists()) == (True, False)
