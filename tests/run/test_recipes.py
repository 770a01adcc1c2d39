import json
import os
import re
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.parse import parse_qsl

import pytest
from support import (
    REAPER,
    ROOT,
    dead_pid,
    is_running,
    later,
    names,
    put,
    reaper,
    run,
    sweep,
    until,
    wait_for_heartbeats,
)
from support.processes import children_and_orphans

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
    until(lambda: not any(map(is_running, children_and_orphans())))  # the step that was under way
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


def test_the_crontab_recipes_work_under_crons_own_path(installed, locks, scratch):
    put(scratch / "bin/php", "#!/bin/sh\necho ran").chmod(0o755)
    page = (ROOT / "docs/jobs.md").read_text()
    recipes = re.findall(r"(?m)^(?: {4}PATH=(.*)\n)? {4}\*\S* \* \* \* \* (.*)", page)
    assert recipes
    for number, (path, line) in enumerate(recipes):
        path = (path or "/usr/bin:/bin").replace("/usr/local/bin", f"{os.path.dirname(installed[0])}:{scratch}/bin")
        (locks / str(number)).mkdir()
        done = run("/bin/sh", "-c", line.replace("/mnt/locks", f"{locks}/{number}"), env={"PATH": path}, check=True)
        assert (done.stdout, done.stderr) == ("ran\n", "")


@pytest.fixture
def server():
    """Its address, and each request's path or form."""
    heard = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()
            heard.append(dict(parse_qsl(body)) or self.path)
            self.send_response(204)
            self.end_headers()

        do_POST = do_GET

    with HTTPServer(("127.0.0.1", 0), Handler) as http:
        threading.Thread(target=http.serve_forever, args=(0.01,)).start()
        yield f"http://127.0.0.1:{http.server_port}", heard
        http.shutdown()


def recipe(page, word):
    return next(
        line.strip()
        for line in (ROOT / "docs" / page).read_text().splitlines()
        if line.startswith("  ") and word in line
    )


def test_the_webhook(locks, scratch, server):
    url, heard = server
    hook = (
        recipe("monitoring.md", "on_problem:")
        .replace("/usr/local/bin", str(EXAMPLES))
        .replace("https://example.org", url)
    )
    config = put(scratch / "r.yaml", f"defaults:\n  {hook}\nwatch: [{locks}]")
    lock = put(locks / "a&b=@c.lock", "prose")
    reaper("--once", "-c", config, command=later(90_000), env=os.environ | {"no_proxy": "*"}, check=True)
    lock.unlink()
    reaper("--once", "-c", config, env=os.environ | {"no_proxy": "*"}, check=True)
    assert [(each["event"], each["problem"]) for each in heard] == [("long-held", "stuck"), ("resolved", "stuck")]
    assert heard[0]["text"].startswith(f"{lock} is stuck")


def as_cron_would(line, installed, locks, job):
    put(locks / "bin/backup", f"#!/bin/sh\n{job}").chmod(0o755)
    command = line.split(maxsplit=5)[5].replace("/run/lock", str(locks))
    return run("sh", "-c", command, env={"PATH": f"{os.path.dirname(installed[0])}:{locks}/bin:/usr/bin:/bin"})


def test_chronic_mails_only_a_failure(locks, installed):
    line = recipe("jobs.md", "chronic")
    runs = [as_cron_would(line, installed, locks, f"echo said; exit {status}") for status in (0, 3)]
    assert [(done.returncode, done.stdout) for done in runs] == [(0, ""), (3, "said\n")]


def test_a_ping_service_hears_only_of_a_run_that_succeeded(locks, installed, server, spawn):
    url, heard = server
    line = recipe("jobs.md", "curl").replace("https://example.org", url)
    assert [as_cron_would(line, installed, locks, job).returncode for job in ("true", "false")] == [0, 1]
    spawn(*REAPER, "run", "--lock", locks / "backup.lock", "sh", "-c", "echo in; read x", ready=True)
    assert (as_cron_would(line, installed, locks, "true").returncode, heard) == (0, ["/ping/backup"])


@pytest.mark.host
def test_the_nagios_check(locks, installed):
    command = recipe("monitoring.md", "command[").partition("=")[2].replace("/usr/bin/reaper", installed[0]).split()

    def check():
        done = run(*command, "-w", locks)
        return done.returncode, done.stdout.partition(":")[0], done.stdout.count("\n")

    assert check() == (0, "REAPER OK", 1)
    put(locks / "STOP")
    assert check() == (1, "REAPER WARNING", 1)
    put(locks / "a.lock", dead_pid())
    assert check() == (2, "REAPER CRITICAL", 1)
