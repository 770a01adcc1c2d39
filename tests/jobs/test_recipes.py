import json
import os
import re

import pytest
from support import REAPER, ROOT, is_running, names, put, reaper, run, sweep, until, wait_for_heartbeats
from support.processes import children_of

EXAMPLES = ROOT / "docs/examples"
JOBS = [["bash", EXAMPLES / "locked-job.sh"], ["php", EXAMPLES / "locked-job.php"]]


@pytest.mark.parametrize("job", JOBS, ids=["shell", "php"])
@pytest.mark.host
def test_a_job_that_writes_its_own_lock(job, locks, spawn):
    lock = locks / "a.lock"
    holder = spawn(*job, lock, 6000, ready=True)
    wait_for_heartbeats(lock, 1)
    assert run(*job, lock, 1, check=True).stdout == reaper("run", "--lock", lock, "echo", "ran").stdout == ""
    assert sweep(locks) == {"a.lock": "kept owner-alive"}
    holder.kill()
    holder.wait()
    until(lambda: not any(map(is_running, children_of(os.getpid()))))  # the step that was under way
    assert sweep(locks) == {"a.lock": "reaped owner-exited"}
    assert (run(*job, lock, 1, check=True).stdout, names(locks)) == ("step 1\n", [])

    holder = spawn(*job, lock, 6000, ready=True)
    put(locks / "next", "successor:7").rename(lock)
    assert (holder.wait(20), lock.read_text()) == (1, "successor:7")


def test_the_symfony_command(locks):
    command = ["php", EXAMPLES / "symfony-command.php", "app:import"]
    run(*REAPER, "run", "--lock", locks / "a.lock", "--log", locks / "log", "--", *command, check=True)
    finished = json.loads((locks / "log").read_text().splitlines()[-1])
    assert (finished["processed"], finished["errors"]) == (120, 2)


@pytest.mark.parametrize("page", ["README.md", "docs/jobs.md"])
def test_the_crontab_recipes_work_under_crons_own_path(page, installed, locks, scratch):
    put(scratch / "bin/php", "#!/bin/sh\necho ran").chmod(0o755)
    recipes = re.findall(r"(?m)^(?: {4}PATH=(.*)\n)? {4}\*\S* \* \* \* \* (.*)", (ROOT / page).read_text())
    assert recipes
    for number, (path, line) in enumerate(recipes):
        path = (path or "/usr/bin:/bin").replace("/usr/local/bin", f"{os.path.dirname(installed[0])}:{scratch}/bin")
        (locks / str(number)).mkdir()
        done = run("/bin/sh", "-c", line.replace("/mnt/locks", f"{locks}/{number}"), env={"PATH": path}, check=True)
        assert (done.stdout, done.stderr) == ("ran\n", "")
