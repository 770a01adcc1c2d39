import os
import re
import shutil
import sys

import pytest
from support import ROOT, dead_pid, gone, put, reaper, run


@pytest.fixture
def clone(scratch):
    """The files of the checkout as they are now, in a repository of their own."""
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        put(scratch / "clone" / name, (ROOT / name).read_bytes())
    for name in ("reaper", "systemd", "config"):
        shutil.copytree(ROOT / name, scratch / "clone" / name, ignore=shutil.ignore_patterns("__pycache__"))
    for command in (
        ["init"],
        ["add", "."],
        ["-c", "user.name=test", "-c", "user.email=test@example.com", "commit", "-m", "all"],
    ):
        run("git", *command, cwd=scratch / "clone", check=True)
    return scratch / "clone"


@pytest.mark.long
@pytest.mark.parametrize("way", ["wheel", "git"])
def test_pip_needs_no_compiler_and_the_result_reaps(clone, scratch, locks, daemon, spawn, way):
    run(sys.executable, "-m", "venv", scratch / "venv", check=True)
    pip, source = scratch / "venv/bin/pip", f"git+file://{clone}"
    if way == "wheel":
        run(pip, "wheel", "--no-deps", "--wheel-dir", scratch, clone, check=True)
        (source,) = scratch.glob("lock_reaper-*.whl")
    run(pip, "install", source, env=os.environ | {"CC": "false"}, check=True)
    shutil.rmtree(clone)
    command = ["env", "--chdir=/", scratch / "venv/bin/reaper"]
    put(locks / "a.lock", dead_pid())
    assert reaper("--once", "-w", locks, command=command, check=True).stdout.startswith("reaped")
    job = spawn()
    lock = put(locks / "a.lock", job.pid)
    daemon("-w", locks, command=command)
    job.kill()
    gone(lock)


def test_make_install_keeps_the_admins_config_and_uninstall_leaves_only_that(scratch, locks, daemon):
    root = scratch / "staging area"
    make = ["make", "-C", ROOT, f"DESTDIR={root}", "PREFIX=/opt/x"]
    run(*make, "install", check=True)
    config = put(root / "etc/reaper/reaper.yaml", f"watch: [{locks}]")
    run(*make, "install", check=True)
    assert "ExecStart=/opt/x/bin/reaper " in (root / "opt/x/lib/systemd/system/reaper.service").read_text()
    daemon("-c", config, command=[root / "opt/x/bin/reaper"])
    gone(put(locks / "a.lock", dead_pid()))
    run(*make, "uninstall", check=True)
    assert [path for path in root.rglob("*") if path.is_file()] == [config]


@pytest.mark.root
@pytest.mark.host
@pytest.mark.machine
@pytest.mark.long
def test_the_demo_shows_two_reaps_a_kept_lock_and_a_hung_job_and_cleans_up(scratch):
    shown = run("make", "-sC", ROOT, "demo", env=os.environ | {"TMPDIR": str(scratch)}, check=True).stdout
    assert re.findall(r"reaped\s+\S+/(\w+)\.lock", shown) == ["import", "feed"]
    assert re.search(r"(?m)^rates +HUNG .*\nbackup +leftover ", shown)
    assert max(map(len, shown.splitlines())) <= 80
    assert (os.listdir(scratch), run("pgrep", "-f", scratch).stdout) == ([], "")


@pytest.mark.parametrize(
    ("line", "expected"),
    [("st", "status"), ("clear --fo", "--force --format"), ("run --bu", "--busy-exit"), ("--format fil", "filelock")],
)
def test_bash_completion(installed, line, expected):
    script = f"""source {ROOT}/packaging/completion.bash; COMP_WORDS=({installed[0]} {line})
        COMP_CWORD=$((${{#COMP_WORDS[@]}} - 1)); _reaper; echo "${{COMPREPLY[@]}}" """
    assert run("bash", "-c", script, check=True).stdout.strip() == expected
