"""Runs last, since it takes the place of what `make install` put there."""

import shutil
from pathlib import Path

from support import ROOT, dead_pid, gone, put, run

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
