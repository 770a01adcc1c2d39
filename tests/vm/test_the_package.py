"""Runs last, since it takes the place of what `make install` put there."""

import re
import shutil
from pathlib import Path

from support import RELEASE_DIRECTORY, ROOT, dead_pid, gone, put, run, until

from vm.units import CONFIG, show, systemctl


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


def test_an_upgrade_from_the_last_release_while_it_runs(locks, spawn, journal):
    run("dpkg", "--purge", "lock-reaper")
    shutil.rmtree("/etc/reaper", ignore_errors=True)
    run("dpkg", "--install", RELEASE_DIRECTORY.with_suffix(".deb"), check=True)
    edited = put(CONFIG, f"{CONFIG.read_text()}  - {locks}\n").read_text()
    systemctl("enable", "--now", "reaper")
    owner = spawn()
    put(locks / "a.lock", owner.pid)
    job = spawn(
        "/usr/bin/reaper",
        "run",
        "--lock",
        locks / "b.lock",
        "--expect-every",
        "1h",
        "sh",
        "-c",
        "echo in; read x",
        ready=True,
    )
    before = show("MainPID")

    run("dpkg", "--force-confold", "--install", *(ROOT / "dist").glob("*.deb"), check=True)
    assert (CONFIG.read_text(), show("MainPID") in (before, "0")) == (edited, False)
    assert "follows the kernel's process events, so it knows" in run("/usr/bin/reaper", "check", check=True).stdout
    assert (locks / "a.lock").exists()
    job.communicate("\n")
    assert (job.returncode, (locks / "b.lock").exists()) == (0, False)
    assert "success" in run("/usr/bin/reaper", "status", check=True).stdout
    owner.kill()
    gone(locks / "a.lock")
    assert len(journal.wait_for("reaped")) == 1

    heard = locks / "heard"
    put(CONFIG, f"watch: [{{path: {locks}, warn_after: 1s, on_problem: [touch, {heard}]}}]")
    systemctl("reload", "reaper")
    put(locks / "c.lock", "prose")
    until(lambda: heard.exists() and list(Path("/var/lib/reaper").glob("problems.*")))
    run("dpkg", "--purge", "lock-reaper", check=True)
