"""A file is a lock only if it reads as one without a guess, and it is as old as its place here."""

import os
import re
import shlex
import signal
import time

import pytest
from support import HOST, REAPER, dead_pid, later, names, put, reaper, run, sweep, until
from support.inprocess import sweep_here
from support.processes import kill

from reaper.linux import machine, mounts, processes

pytestmark = pytest.mark.host
KEEP = ["--ttl", "1ms", "--if-alive", "keep"]


def verdict(locks, content, *flags, name="a.lock"):
    put(locks / name, content)
    return sweep(locks, *flags)[name]


@pytest.mark.parametrize("job", ["backup", "a.lock", "/usr/bin/backup"])
def test_a_scripts_fields_are_not_flufls(locks, job):
    assert verdict(locks, f"{job}|{HOST}|{os.getpid()}|{int(time.time())}") == "kept unrecognised"


def test_flufls_own_grace(locks):
    os.link(put(locks / "claim", f"{locks}/a.lock|elsewhere|7|123456789012345678", age=-1), (locks / "a.lock"))
    assert sweep(locks, command=later(2)) == {"a.lock": "kept foreign-host"}
    assert (sweep(locks, command=later(12)), names(locks)) == ({"a.lock": "reaped expired"}, [])


@pytest.mark.parametrize("layout", ["{} backup", "{}\nbackup", "backup:{}", "{}@backup", "pid={}\nhost=backup"])
def test_a_word_beside_a_pid_may_be_no_host(locks, layout):
    assert verdict(locks, layout.format(os.getpid()), *KEEP) == "kept overdue"
    assert verdict(locks, layout.format(dead_pid())) == "kept foreign-host"
    assert verdict(locks, layout.format(dead_pid()), *KEEP) == "reaped expired"


@pytest.mark.root
@pytest.mark.parametrize("lock", ['echo "box:$$" > $0', 'exec "$@" run --ttl 500ms --lock $0 -- sleep 600'])
def test_a_paused_container_with_its_own_host_name(locks, spawn, lock, scratch):
    job = f'sh -c {shlex.quote(lock + "; sleep 600")} {locks}/a.lock "$@"'
    script = f"hostname box; echo 29999 > /proc/sys/kernel/ns_last_pid; {job}; :"
    inside = ["unshare", "--uts", "--pid", "--fork", "--mount-proc", "--kill-child", "sh", "-c", script, "sh", *REAPER]
    container = spawn(*inside, env=os.environ | {"TMPDIR": str(scratch)})
    until(lambda: (locks / "a.lock").exists() and (locks / "a.lock").read_text())
    for pid in processes.descendants({container.pid}):
        kill(pid, signal.SIGSTOP)
    assert sweep(locks, *KEEP, command=later(60)) == {"a.lock": "kept overdue"}
    container.kill()
    until(lambda: sweep(locks, *KEEP, command=later(60)).get("a.lock", "").startswith("reaped"))


@pytest.mark.parametrize("address", ["localhost:8080", "LOCALHOST:4711", f"{HOST}:8080", "db.example:5432"])
def test_an_address_is_not_a_host_and_a_pid(locks, address):
    assert verdict(locks, address, "--ttl", "1ms") == "kept ambiguous"
    assert verdict(locks, address, "--ttl", "1ms", "--format", "host-pid").startswith("reaped")


def test_a_number_above_the_highest_pid(locks, monkeypatch):
    monkeypatch.setattr(machine, "pid_max", lambda: 32768)
    number = next(number for number in range(261226, 262000) if not os.path.exists(f"/proc/{number}"))
    put(locks / "a.lock", number)
    assert sweep_here(locks) == sweep_here(locks, ttl=1e-9) == {"a.lock": "kept unrecognised"}
    assert sweep_here(locks, format="pid") == {"a.lock": "reaped owner-exited"}


def test_an_installed_flag_stays_whatever_its_age(locks, monkeypatch):
    assert verdict(locks, "1", "--ttl", "1ms", name="install.lock") == "kept ambiguous"
    assert "may be a flag" in reaper("status", "--json", "-w", locks).stdout
    monkeypatch.setattr("reaper.hosts.Sharing.before_boot", lambda *arguments: True)
    monkeypatch.setattr("reaper.linux.boot.Boot.started_after", lambda *arguments: True)
    assert sweep_here(locks) == {"install.lock": "kept ambiguous"}
    assert sweep_here(locks, format="pid") == {"install.lock": "reaped rebooted"}


@pytest.mark.parametrize(
    ("name", "advice"),
    [("mongod.lock", "start mongod"), ("0.output.lock", "snakemake --unlock"), ("12.input.lock", "snakemake --unlock")],
)
def test_a_known_programs_name_outranks_a_layout(locks, name, advice):
    assert verdict(locks, dead_pid(), "--ttl", "1ms", name=name) == "kept protected"
    assert advice in reaper("explain", locks / name).stdout


def test_an_empty_directory_needs_a_name_or_a_rule_that_makes_it_a_lock(locks):
    for name in ("lock", "Locks", "cache", "job.lock"):
        (locks / name).mkdir()
    expected = dict.fromkeys(["lock", "Locks", "cache"], "kept ambiguous") | {"job.lock": "reaped expired"}
    assert sweep(locks, "--ttl", "1ms", "--match", "*") == expected
    assert sweep(locks, "--ttl", "1ms", "--format", "marker") == {"lock": "reaped expired"}


@pytest.mark.parametrize(
    "command", ["ln $0 $1; rm $0", "cp -p $0 $1", "mv $0 $1", "mkdir d; cp -p $0 d/pid; touch -r $0 d; mv d $1"]
)
def test_age_counts_from_when_it_was_put_in_place(locks, scratch, command):
    run(
        "sh", "-c", command, put(scratch / "draft", "elsewhere:7", age=86400), locks / "a.lock", cwd=scratch, check=True
    )
    assert sweep(locks, "--ttl", "1h") == {"a.lock": "kept foreign-host"}
    assert re.search("its mtime is (1d|23h59m) older, but age counts from", reaper("explain", locks / "a.lock").stdout)
    assert sweep(locks, "--ttl", "1h", command=later(3700)) == {"a.lock": "reaped expired"}


def test_no_hint_leads_to_removing_a_live_lock(locks, spawn):
    put(locks / "it's [1].lock")
    put(locks / "live.lock", os.getpid())
    put(locks / "dir.lock/pid", os.getpid())
    hint = reaper("explain", locks / "it's [1].lock").stdout.partition("A rule that frees it")[2].splitlines()[0]
    flags = [word for quoted in hint.split("`")[1::2] for word in shlex.split(quoted)]
    assert sweep(locks, *flags, "--format", "marker", "--ttl", "1ms") == {"it's [1].lock": "reaped expired"}
    # Even if only half of it is followed.
    assert sweep(locks, "--format", "marker", "--ttl", "1ms") == dict.fromkeys(
        ["live.lock", "dir.lock"], "kept overdue"
    )
    put(locks / "live.lock", dead_pid())
    assert sweep(locks, "--format", "marker", "--ttl", "1h")["live.lock"] == "kept owner-unknown"
    assert sweep(locks, "--format", "marker", "--ownerless-ttl", "1ms")["live.lock"] == "reaped expired"


@pytest.mark.parametrize("kind", ["wekafs", "panfs", "vxfs", "acfs", "fuse.sshfs"])
def test_a_file_system_that_is_not_known_to_be_local_is_shared(locks, monkeypatch, kind):
    table = {number: mount._replace(type=kind) for number, mount in mounts.table().items()}
    monkeypatch.setattr(mounts, "table", lambda pid="self": table)
    put(locks / "a.lock", dead_pid())
    assert sweep_here(locks) == {"a.lock": "kept owner-unknown"}


@pytest.mark.root
@pytest.mark.parametrize(
    ("source", "point", "export"),
    [("export/x", "locks", "export"), ("locks", "export", "export"), ("locks", "export/x", "export")],
)
def test_so_is_an_export_under_another_name(locks, scratch, source, point, export):
    (scratch / "export/x").mkdir(parents=True)
    run("mount", "--bind", scratch / source, scratch / point, check=True)
    put(locks / "a.lock", dead_pid())
    script = f"mount -t tmpfs tmpfs /var/lib; mkdir /var/lib/nfs; echo '{scratch / export} *(rw)' > /var/lib/nfs/etab"
    command = ["unshare", "-m", "sh", "-c", f'{script}; "$@"', "sh", *REAPER]
    assert sweep(locks, command=command) == {"a.lock": "kept owner-unknown"}
    assert sweep(put(scratch / "other/a.lock", dead_pid()).parent, command=command) == {"a.lock": "reaped owner-exited"}
