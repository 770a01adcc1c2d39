"""Runs last, since it takes the place of what `make install` put there."""

import json
import re
import shutil
from pathlib import Path

import pytest
from support import RELEASE_DIRECTORY, ROOT, dead_pid, gone, put, run, until

from vm.units import CONFIG, show, systemctl

CAP_SYS_ADMIN = 21


def test_install_upgrade_and_removal(locks, scratch):
    run("make", "-C", ROOT, "uninstall", check=True)
    assert list(Path("/usr/local").rglob("*reaper*")) == []
    shutil.rmtree("/etc/reaper")
    (package,) = (ROOT / "dist").glob("*.deb")
    run("dpkg", "--install", package, check=True)
    for file in ("man/man1/reaper.1.gz", "man/man5/reaper.yaml.5.gz", "bash-completion/completions/reaper"):
        assert Path("/usr/share", file).stat().st_size > 500
    edited = put(CONFIG, f"{CONFIG.read_text()}  - {locks}\n").read_text()
    run("/usr/bin/reaper", "check", check=True)
    systemctl("enable", "--now", "reaper")
    gone(put(locks / "a.lock", dead_pid()))
    before = show("MainPID")

    run("dpkg-deb", "--raw-extract", package, scratch / "next", check=True)
    run("sed", "-i", "s/^Version: .*/&+1/", scratch / "next/DEBIAN/control", check=True)
    run("dpkg-deb", "-Znone", "--build", scratch / "next", scratch / "next.deb", check=True)
    run("dpkg", "--install", scratch / "next.deb", check=True)
    assert CONFIG.read_text() == edited
    assert show("MainPID") not in (before, "0")
    gone(put(locks / "b.lock", dead_pid()))

    run("dpkg", "--remove", "lock-reaper", check=True)
    assert (show("MainPID"), CONFIG.read_text(), Path("/usr/lib/reaper").exists()) == ("0", edited, False)
    assert list(Path("/etc/systemd/system").rglob("reaper*")) == []
    run("dpkg", "--purge", "lock-reaper", check=True)
    assert not Path("/etc/reaper").exists()


def test_getting_started_as_it_is_written(journal):
    assert run("apt", "install", *(ROOT / "dist").glob("*.deb")).returncode == 0
    systemctl("start", "cron")
    *steps, clean_up = re.findall("(?s)```sh\n(.*?)```", (ROOT / "docs/getting-started.md").read_text())

    def follow(lines):
        return run("bash", "-e", "-o", "pipefail", "-c", f'sudo() {{ "$@"; }}\n{lines}', check=True, timeout=600).stdout

    run("/usr/bin/reaper", "setup", input="y\n", check=True)
    assert "+ /run/lock/try.lock" in follow("".join(steps))
    # It may also reap what earlier tests have left.
    until(lambda: "/run/lock/try.lock" in [entry["REAPER_LOCK"] for entry in journal.entries("reaped")])
    lock = Path("/run/lock/try.lock")
    until(lambda: lock.exists() and lock.read_text())
    follow(clean_up)
    run("pkill", "--session", lock.read_text().strip())
    systemctl("stop", "cron")
    run("dpkg", "--purge", "lock-reaper", check=True)
    shutil.rmtree("/etc/reaper")
    assert not Path("/var/lib/reaper").exists()


CREATE = "fclose(fopen($argv[1], 'xb')); echo 'in', PHP_EOL; sleep(3600);"
DROP_IN = Path("/etc/systemd/system/reaper.service.d/creator.conf")
UPGRADED_RULES = """
defaults: {{on_problem: [sh, -c, 'echo "$REAPER_EVENT $REAPER_LOCK" >> {told}']}}
watch:
  - {{path: {locks}, match: stuck.lock, warn_after: 1s}}
  - {{path: {locks}, match: nightly.lock, expect_every: 30h}}
  - {{path: {locks}, match: made.lock, format: marker, owner: creator}}
  - {locks}
"""


def jobs_last_success(lock):
    rows = map(json.loads, run("/usr/bin/reaper", "status", "--json").stdout.splitlines())
    return next((row["last_success"] for row in rows if (row["action"], row["path"]) == ("job", str(lock))), None)


@pytest.fixture
def the_last_release(locks, scratch):
    run("dpkg", "--purge", "lock-reaper")
    shutil.rmtree("/etc/reaper", ignore_errors=True)
    run("dpkg", "--install", RELEASE_DIRECTORY.with_suffix(".deb"), check=True)
    put(CONFIG, UPGRADED_RULES.format(locks=locks, told=put(scratch / "told")))
    put(DROP_IN, Path("/usr/share/reaper/creator.conf").read_text())
    systemctl("daemon-reload")
    systemctl("enable", "--now", "reaper")
    yield
    run("dpkg", "--purge", "lock-reaper", check=True)
    shutil.rmtree(DROP_IN.parent)


def test_an_upgrade_from_the_last_release_loses_nothing(the_last_release, locks, scratch, spawn, journal):
    def told():
        return (scratch / "told").read_text().splitlines()

    owner = spawn()
    put(locks / "pid.lock", owner.pid)
    creator = spawn("php", "-r", CREATE, locks / "made.lock", ready=True)
    wrapping = ["/usr/bin/reaper", "run", "--lock", locks / "run.lock", "--expect-every", "1h"]
    wrapped = spawn(*wrapping, "sh", "-c", "echo in; read x", ready=True)
    run("/usr/bin/reaper", "pause", locks / "paused.lock", check=True)
    put(locks / "paused.lock", dead_pid())
    run("sh", "-c", f"echo $$ > {locks}/nightly.lock; sleep 5; rm {locks}/nightly.lock", check=True)
    put(locks / "stuck.lock", "prose")
    (alarm,) = until(told)
    last_success = until(lambda: jobs_last_success(locks / "nightly.lock"))
    config, old_daemon = CONFIG.read_text(), show("MainPID")

    run("dpkg", "--force-confold", "--install", *(ROOT / "dist").glob("*.deb"), check=True)
    assert (CONFIG.read_text(), show("MainPID") in (old_daemon, "0")) == (config, False)
    assert "follows the kernel's process events, so it knows" in run("/usr/bin/reaper", "check", check=True).stdout
    capabilities = re.findall(r"CapPrm:\s(\w+)", Path(f"/proc/{show('MainPID')}/status").read_text())
    assert not int(capabilities[0], 16) & 1 << CAP_SYS_ADMIN
    assert jobs_last_success(locks / "nightly.lock") == pytest.approx(last_success, abs=1)
    assert journal.entries("reaped") == []

    wrapped.communicate("\n")
    assert (wrapped.returncode, (locks / "run.lock").exists()) == (0, False)
    assert jobs_last_success(locks / "run.lock")
    owner.kill()
    creator.kill()
    gone(locks / "pid.lock")
    gone(locks / "made.lock")
    assert (len(journal.wait_for("reaped", 2)), (locks / "paused.lock").exists()) == (2, True)
    assert told() == [alarm]
    (locks / "stuck.lock").unlink()
    assert until(lambda: told()[1:]) == [f"resolved {locks}/stuck.lock"]
