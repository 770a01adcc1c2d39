"""Three set-ups from the field, with real PHP."""

import time

from support import SINGLETON, gone, sweep

MKDIR_JOB = """
if (!@mkdir($argv[1])) exit(1);
if (!isset($argv[2])) file_put_contents("$argv[1]/pid", getmypid());
echo "in\n"; sleep(600);
"""
FLOCK_JOB = """
$file = fopen($argv[1], 'c');
if (!flock($file, LOCK_EX | LOCK_NB)) exit(1);
echo "in\n"; sleep(600);
"""


def test_a_mkdir_lock_is_kept_while_its_job_lives_and_its_reap_is_journalled(journal, daemon, spawn, scratch):
    cron = scratch / "мой сайт/cron"
    cron.mkdir(parents=True)
    running = daemon("-w", cron)
    job = spawn("php", "-r", MKDIR_JOB, cron / ".lock", ready=True)
    running.keeps(cron / ".lock", "owner-alive")
    job.kill()
    gone(cron / ".lock")
    (entry,) = journal.wait_for("reaped")
    assert (entry["REAPER_LOCK"], entry["REAPER_OWNER_PID"]) == (f"{cron}/.lock", str(job.pid))
    assert spawn("php", "-r", MKDIR_JOB, cron / ".lock", ready=True).said == "in"


def test_a_mkdir_lock_without_its_pid_goes_after_the_ownerless_ttl(daemon, spawn, locks):
    daemon("-w", locks, "--ownerless-ttl", "2s")
    began = time.monotonic()
    spawn("php", "-r", MKDIR_JOB, locks / ".lock", "no-pid", ready=True).kill()
    gone(locks / ".lock")
    assert time.monotonic() - began > 1.9


def test_a_flock_file_is_never_removed(spawn, locks):
    job = spawn("php", "-r", FLOCK_JOB, locks / "import.lock", ready=True)
    assert sweep(locks, "--ttl", "1ms") == {"import.lock": "kept held"}
    job.kill()
    job.wait()
    assert sweep(locks, "--ttl", "1ms") == {"import.lock": "kept kernel-managed"}
    assert sweep(locks, "--ttl", "1ms", "--format", "flock") == {"import.lock": "kept kernel-managed"}


def test_a_singleton_command_lock_goes_past_its_ttl(spawn, locks):
    spawn("php", "-r", "fclose(fopen($argv[1], 'xb')); echo 1;", locks / SINGLETON, ready=True)
    assert sweep(locks, "--ttl", "1h", "--shared", "true") == {SINGLETON: "kept owner-unknown"}
    assert sweep(locks, "--ttl", "1ms", "--shared", "true") == {SINGLETON: "reaped expired"}
