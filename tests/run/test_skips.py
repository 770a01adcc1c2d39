"""A skip behind a live owner is quiet. One behind a lock that nothing will free is not."""

import subprocess

import pytest
from support import HOST, REAPER, dead_pid, later, put, under


def skip(lock, *flags, **options):
    done = under(lock, *flags, "--", "echo", "ran", check=True, **options)
    assert done.stdout == ""
    return done.stderr


@pytest.mark.host
@pytest.mark.parametrize("content", ["0", None, "", "prose", "elsewhere:7", "1"])
def test_one_line_with_the_next_step(lock, content):
    lock.mkdir() if content is None else put(lock, content)
    said = skip(lock)
    assert (said.count("\n"), "will not go by itself" in said) == (1, True)
    assert f"if that job is not running, `reaper clear {lock} --force`" in said


def test_quiet_behind_a_live_owner_or_a_time_limit(lock, spawn):
    for content in (spawn().pid, "pid=7\nhost=elsewhere\nttl=1h"):
        assert skip(put(lock, content)) == ""


def test_quiet_behind_a_host_whose_reaper_is_up(lock):
    put(lock.with_name(".reaper.host.web2"))
    assert skip(put(lock, "web2:7")) == ""


def test_quiet_behind_a_flock(lock, spawn):
    spawn("flock", lock, "sh", "-c", "echo in; sleep 600", ready=True)
    assert skip(lock) == ""


def test_waiting_for_ever_speaks_up_once(lock, spawn):
    put(lock, "0")
    waiter = spawn(*REAPER, "run", "--lock", lock, "--wait", "forever", "--", "echo", "ran", stderr=subprocess.PIPE)
    assert "still waiting" in waiter.stderr.readline()
    lock.unlink()
    assert waiter.communicate() == ("ran\n", "")


@pytest.fixture
def config(scratch, locks):
    return lambda keys, top="": ["-c", put(scratch / "etc/r.yaml", f"{top}\nwatch: [{{path: {locks}, {keys}}}]")]


def test_the_configs_ttl_counts(lock, config):
    assert skip(put(lock, "0"), *config("ttl: 1h")) == ""
    assert under(lock, *config("ttl: 1h"), "--", "echo", "ran", command=later(3700)).stdout == "ran\n"


def test_so_do_shared_host_aliases_and_pause(lock, config, scratch):
    assert "owner-unknown" in skip(put(lock, dead_pid()), *config("shared: true"))
    put(lock, f"old-name:{dead_pid()}")
    pause = put(scratch / "etc/PAUSE")
    assert "(paused)" in skip(lock, *config("", "host_aliases: old-name"))
    pause.unlink()
    assert under(lock, *config("dry_run: true", "host_aliases: old-name"), "--", "echo", "ran").stdout == "ran\n"


@pytest.mark.root
@pytest.mark.parametrize("file", ["reaper.yaml", "root/reaper.yaml"])
def test_the_default_config_is_found_and_a_bad_one_is_doubt(lock, scratch, file):
    etc = scratch / "etc"
    script = f'mount -t overlay -o lowerdir={etc}:/etc overlay /etc && exec "$@"'
    command = ["unshare", "-m", "sh", "-c", script, "sh", *REAPER]
    put(etc / "reaper" / file, f"watch: [{{path: {lock.parent}, shared: true}}]")
    assert "owner-unknown" in skip(put(lock, dead_pid()), command=command)
    put(etc / "reaper" / file, "wacth: []")
    assert "the config could not be used" in skip(lock, command=command)
    put(lock, f"{HOST}:{dead_pid()}")
    done = under(lock, "--", "echo", "ran", command=command)
    assert (done.returncode, done.stdout, "wacth: unknown key" in done.stderr, lock.exists()) == (125, "", True, True)
    assert under(lock, "-c", etc / "reaper" / file, "--", "true").returncode == 2
