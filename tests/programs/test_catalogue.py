"""Each row of the catalogue against the real program: it loses nothing while it lives, and starts after a kill -9."""

import glob
import json
import os
import signal
import subprocess
from pathlib import Path

import pytest
from support import put, reaper, run, until, wait_until_older
from support.admin import commands_in, follow, scan, suggested
from support.processes import children_and_orphans, children_of, end_descendants, kill

from programs.recipes import RECIPES
from reaper.formats import TABLE
from reaper.formats.fields import Leftover

pytestmark = [pytest.mark.root, pytest.mark.host]
IMAGE = Path(os.environ.get("PROGRAMS_ROOT", "/nonexistent"))
ENVIRONMENT = ["HOME=/root", "TERM=xterm", "RESTIC_PASSWORD=x", "PATH=/usr/sbin:/usr/bin"]


class Machine:
    """A throw-away copy of the image, with no network."""

    def __init__(self, scratch):
        self.root, self._scratch, self._earlier = scratch / "root", scratch, children_and_orphans()
        for name in ("root", "upper", "work"):
            (scratch / name).mkdir()
        layers = f"lowerdir={IMAGE},upperdir={scratch}/upper,workdir={scratch}/work,volatile"
        run("mount", "-t", "overlay", "-o", layers, "overlay", self.root, check=True)
        (self.root / "w").mkdir()

    def _command(self, script):
        mounts = "mount -t proc proc proc; mount -t sysfs sysfs sys; mount --rbind /dev dev"
        enter = ["sh", "-ec", f'cd {self.root}; {mounts}; ip link set lo up; exec chroot . "$@"', "sh"]
        return ["unshare", "--net", "--ipc", "--mount", *enter, "env", "-iC/w", *ENVIRONMENT, "bash", "-ec", script]

    def start(self, script):
        with (self._scratch / "output").open("a") as log:
            return subprocess.Popen(
                self._command(script), stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True
            )

    def works(self, script):
        return self.start(script).wait(120) == 0

    def crash(self):
        """All at once, so that none cleans up after another."""
        doomed = list(children_and_orphans() - self._earlier)
        for pid in doomed:
            kill(pid, signal.SIGSTOP)
            doomed += children_of(pid)
        for pid in reversed(doomed):
            kill(pid)
        end_descendants(self._earlier)

    def said(self):
        return (self._scratch / "output").read_text(errors="replace")[-2000:]


def hold(machine, recipe):
    """Returns the lock, once the program has taken it."""
    holder = machine.start(recipe.hold)
    until(lambda: holder.poll() is not None or (locks_of(machine, recipe) and machine.works(recipe.ready)), 120)
    assert holder.poll() is None, machine.said()
    return Path(locks_of(machine, recipe)[-1])


def locks_of(machine, recipe):
    return sorted(glob.glob(f"{machine.root}/{recipe.lock}"))


def scanned(lock):
    return scan(lock.parent).get(lock.name, {})


def is_in_use(lock, row):
    found = scanned(lock)
    unowned = row.runs_as or found.get("reason") == "protected"
    return found.get("action") == "kept" and (unowned or found["reason"] in ("held", "owner-alive"))


def sweep_as_suggested(lock, scratch):
    reaper("--once", "-c", suggested(lock.parent, scratch / "suggested.yaml", with_the_offers=True), check=True)


def starts_again(machine, recipe, lock, row):
    if recipe.again:
        return machine.works(recipe.again)
    is_kept = os.path.lexists(lock) and row.leftover is not Leftover.KERNEL_LOCK
    before = lock.lstat().st_ctime_ns if is_kept else None
    (machine.root / "w/in").unlink(missing_ok=True)
    hold(machine, recipe)
    return until(lambda: is_in_use(lock, row) and lock.lstat().st_ctime_ns != before, 60)


@pytest.mark.parametrize("remedy", ["the step", "the config"])
@pytest.mark.parametrize("name", RECIPES)
def test_a_program(name, remedy, scratch):
    recipe, machine = RECIPES[name], Machine(scratch)
    row = TABLE[recipe.names or name]
    if not (IMAGE / recipe.needs.lstrip("/")).exists():
        pytest.skip("needs micromamba when the image is built, since Debian does not have this program")
    assert machine.works(recipe.setup), machine.said()
    lock = hold(machine, recipe)
    until(lambda: is_in_use(lock, row), 60)
    first = scanned(lock)
    assert first["program"] == row.name

    inode = lock.lstat().st_ino
    assert (
        first["next_step"].startswith("none")
        or f"if {row.name} is not running" in first["next_step"]
        or not commands_in(first["next_step"])
    )
    sweep_as_suggested(lock, scratch)
    reaper("--once", "-w", lock.parent, "--match", lock.name, "--ttl", "1ms", "--if-alive", "keep", check=True)
    assert lock.lstat().st_ino == inode

    machine.crash()
    if row.leftover is Leftover.BLOCKS and recipe.is_blocked:
        assert not machine.works(recipe.again)
    if row.runs_as:
        wait_until_older(lock, 1)
    step = scanned(lock)["next_step"]
    if remedy == "the config":
        sweep_as_suggested(lock, scratch)
    elif first["reason"] != "protected":
        for each in scan(lock.parent).values():
            follow(each["next_step"], "no such job", flocks=True)
    stays = first["reason"] == "protected" or row.leftover is Leftover.KERNEL_LOCK
    assert os.path.lexists(lock) == stays
    if row.unlock and row.name not in ("editor", "postgresql"):
        assert f"`{row.unlock.format(path=lock)}`" in step
        unlock = row.unlock.format(path=f"/{lock.relative_to(machine.root)}")
        assert machine.works(recipe.unlock.format(unlock)), machine.said()
    assert starts_again(machine, recipe, lock, row), machine.said()


def test_postgresql_does_not_start_beside_an_empty_lock(scratch):
    recipe, machine = RECIPES["postgresql"], Machine(scratch)
    assert machine.works(recipe.setup)
    lock = put(machine.root / recipe.lock)
    assert not machine.works(recipe.hold)
    assert "refuses to start" in scanned(lock)["next_step"]
    assert reaper("status", "--health", "-w", lock.parent, "--ttl", "1ms").returncode == 1
    follow(scanned(lock)["next_step"], "no such job")
    hold(machine, recipe)


def test_nor_does_mysql(scratch):
    recipe, machine = RECIPES["mysql"], Machine(scratch)
    assert machine.works(recipe.setup)
    lock = put(machine.root / recipe.lock)
    assert not machine.works(recipe.hold)
    follow(scanned(lock)["next_step"], "no such job")
    hold(machine, recipe)


def test_the_usual_places(scratch, installed):
    """With this machine's own hidden behind those of the image."""
    machine = Machine(scratch)
    lock = hold(machine, RECIPES["nginx"])
    put(machine.root / "home/a/app/RUNNING_PID", lock.read_text())
    (machine.root / "reaper").mkdir()
    run("mount", "--bind", Path(installed[0]).parents[1], machine.root / "reaper", check=True)
    inside = (
        f'mount --rbind {machine.root} {machine.root}; cd {machine.root}; mount -t proc proc proc; exec chroot . "$@"'
    )
    command = ["unshare", "--mount", "--pid", "--fork", "sh", "-ec", inside, "sh", "/reaper/bin/reaper"]
    found = map(json.loads, reaper("scan", "--json", command=command, check=True).stdout.splitlines())
    programs = {each["path"]: each["program"] for each in found}
    assert programs.items() >= {"/run/nginx.pid": "nginx", "/home/a/app/RUNNING_PID": "play"}.items()
    assert programs["/var/lib/dpkg/lock"] == "dpkg"
