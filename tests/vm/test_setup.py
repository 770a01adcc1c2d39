"""`reaper setup` with the package, the real cron and real mailers."""

import json
import mailbox
import os
import shutil
import time
from pathlib import Path

import pytest
from support import ROOT, put, run, until

from vm.cluster import EXPORT, SQUASHED
from vm.units import CONFIG, show, systemctl

REAPER = "/usr/bin/reaper"
APP = Path("/srv/app")
# Each job notes its session. Its first run hangs until it is killed, and later ones end at once.
WORK = f"""#!/bin/sh
cut -d ' ' -f 6 /proc/$$/stat >> {APP}/runs/$1
[ -e {APP}/crashed ] || exec sleep 3600
"""
PHP = f"""<?php
$lock = '/tmp/php.lock';
if (file_exists($lock)) exit;
file_put_contents($lock, getmypid());
system('{APP}/work php');
unlink($lock);
"""
CRASHING = {
    "pid": ("root", "L=/var/run/import.pid; [ -e $L ] && exit; echo $$ > $L; WORK; rm $L"),
    "touch": ("jobs", "L=/tmp/touch.lock; [ -e $L ] && exit; touch $L; WORK; rm -f $L"),
    "trap": ("root", "L=/var/lock/trap.lock; [ -f $L ] && exit; trap 'rm -f $L' EXIT; date > $L; WORK"),
    "mkdir": ("jobs", "L=/run/lock/mkdir.lock; mkdir $L || exit; WORK; rmdir $L"),
    "mkdir-pid": ("root", f"L={APP}/sync.lock; mkdir $L || exit; echo $$ > $L/pid; WORK; rm -r $L"),
    "noclobber": ("jobs", "L=/var/tmp/report.lock; (set -C; echo $$ > $L) || exit; WORK; rm $L"),
    "flock": ("root", "exec 9> /run/lock/flock.lock; flock -n 9 || exit; WORK"),
}
LOCK_FILES = {"import.pid", "touch.lock", "trap.lock", "mkdir.lock", "sync.lock", "report.lock", "php.lock"}
HEALTHY = f"""\
* * * * * root flock -n /run/lock/queue.lock sleep 3600
* * * * * root L=/run/lock/quick.lock; [ -e $L ] && exit; touch $L; echo >> {APP}/quick; rm $L
30 2 29 2 * root mkdir -p /run/backup; mkdir /run/backup/lock || exit; sync; rmdir /run/backup/lock
* * * * * root true
"""


@pytest.fixture(scope="module", autouse=True)
def package():
    """In place of what `make install` put there, and without the state and the locks that earlier tests have left."""
    run("make", "-C", ROOT, "uninstall", check=True)
    for directory in ("/etc/reaper", "/var/lib/reaper", *EXPORT.glob("*"), *SQUASHED.glob("*")):
        shutil.rmtree(directory, ignore_errors=True)
    systemctl("stop", "cron")
    Path("/run/crond.pid").unlink(missing_ok=True)  # or the NFS tests' orphans would count as its possible children
    run("dpkg", "--install", *(ROOT / "dist").glob("*.deb"), check=True)
    yield
    run("dpkg", "--purge", "lock-reaper", check=True)
    shutil.rmtree("/etc/reaper", ignore_errors=True)
    run("make", "-C", ROOT, "install", check=True)


def sessions_of(job):
    file = APP / "runs" / job
    return file.read_text().split() if file.exists() else []


def reaped(journal):
    """Of the jobs' locks. An earlier test may have left a service's pid file."""
    names = {Path(entry["REAPER_LOCK"]).name for entry in journal.entries("reaped")}
    return names & {*LOCK_FILES, "flock.lock", "queue.lock", "quick.lock"}


@pytest.fixture
def a_dozen_jobs():
    put(APP / "work", WORK).chmod(0o755)
    (APP / "runs").mkdir()
    (APP / "runs").chmod(0o777)
    lines = {"root": [], "jobs": [f"* * * * * php {put(APP / 'job.php', PHP)}"]}
    for name, (user, code) in CRASHING.items():
        script = put(APP / f"{name}.sh", f"#!/bin/sh\n{code.replace('WORK', f'{APP}/work {name}')}\n")
        script.chmod(0o755)
        lines[user].append(f"* * * * * {script}")
    for user, table in lines.items():
        run("crontab", "-u", user, "-", input="\n".join([*table, ""]), check=True)
    put(Path("/etc/cron.d/healthy"), HEALTHY)
    yield [*CRASHING, "php"]
    print(run(REAPER, "status").stdout)  # shown if the test fails
    systemctl("kill", "--signal=KILL", "cron")
    systemctl("stop", "cron")
    for user in lines:
        run("crontab", "-u", user, "-r", check=True)
    os.unlink("/etc/cron.d/healthy")
    shutil.rmtree(APP)


def test_one_command_guards_a_dozen_jobs(a_dozen_jobs, journal):
    bystanders = [put(APP / "install.lock", "done\n"), put(APP / "idle.lock")]
    print(run(REAPER, "setup", "--yes", check=True).stdout)
    assert (show("ActiveState"), show("UnitFileState")) == ("active", "enabled")
    systemctl("start", "cron")
    until(lambda: all(map(sessions_of, a_dozen_jobs)), timeout=180)
    time.sleep(3)
    assert reaped(journal) == set()
    put(APP / "crashed")
    for job in a_dozen_jobs:
        run("pkill", "-KILL", "--session", sessions_of(job)[0], check=True)
    until(lambda: all(len(sessions_of(job)) > 1 for job in a_dozen_jobs), timeout=180)
    assert reaped(journal) == LOCK_FILES
    until(lambda: len((APP / "quick").read_text()) > 1)

    daemon = show("MainPID")
    print(run(REAPER, "setup", "--yes", check=True).stdout)
    assert show("MainPID") == daemon
    run(REAPER, "status", "--health", check=True)
    assert [entry["MESSAGE"] for entry in journal.entries() if "REAPER_PROBLEM" in entry] == []
    assert all(path.exists() for path in bystanders)
    rows = map(json.loads, run(REAPER, "status", "--json").stdout.splitlines())
    expected = {row["path"]: row["expect_every"] for row in rows if row["action"] == "job"}
    assert (expected["/run/lock/mkdir.lock"], "/run/lock/queue.lock" in expected) == (3600, False)


@pytest.fixture(params=["exim4-daemon-light", "postfix"])
def mailer(request):
    answers = "postfix postfix/main_mailer_type select Local only\npostfix postfix/mailname string server\n"
    run("debconf-set-selections", input=answers, check=True)
    packages = sorted(Path("/var/cache/mailers", request.param).glob("*.deb"))
    unattended = os.environ | {"DEBIAN_FRONTEND": "noninteractive"}
    libraries = [package for package in packages if package.name.startswith("lib")]
    programs = [package for package in packages if package not in libraries]
    for batch in filter(None, (libraries, programs)):  # dpkg does not put a pre-dependency first
        run("dpkg", "--force-unsafe-io", "--install", *batch, env=unattended, check=True, timeout=600)
    unit = request.param.partition("-")[0]
    systemctl("start", unit)
    yield
    systemctl("stop", unit)
    own = [name for package in packages if (name := package.name.partition("_")[0]).startswith(unit)]
    run("dpkg", "--remove", *own, env=unattended, check=True)
    Path("/var/mail/jobs").unlink(missing_ok=True)


def mail_about(words):
    def look():
        box = mailbox.mbox("/var/mail/jobs", create=False) if os.path.exists("/var/mail/jobs") else []
        return [mail for mail in box if words in mail.get("Subject", "")]

    return until(look)


def test_setup_has_problems_and_their_ends_mailed(mailer, locks, journal):
    own = put(CONFIG, f"watch: [{{path: {locks}, warn_after: 1s}}]").read_text()
    print(run(REAPER, "setup", "--yes", "--mail", "jobs", locks, check=True).stdout)
    mail_about("test mail")
    assert "NoNewPrivs:\t1" in Path(f"/proc/{show('MainPID')}/status").read_text()
    lock = put(locks / "%h $HOME\nBcc: root.lock", "prose")
    (mail,) = mail_about("blocked: %h $HOME\\nBcc: root")
    print(mail)
    assert (mail["Bcc"], "Next step: " in mail.get_payload()) == (None, True)
    lock.unlink()
    mail_about("resolved: %h")
    assert (journal.entries("hook-failed"), CONFIG.read_text()) == ([], own)
    systemctl("stop", "reaper")
