"""Files that look like a crashed job's lock, and must stay. Each function makes one under the daemon's eyes."""

import os
import signal
import subprocess
import time

from support import ROOT, put, run, until

from zoo.trials import QUIET, SETTLE
from zoo.ways import AS_CRON_DOES, STAYING_SHELL, Way

PHP_FPM = ROOT / "build/php-fpm/php-fpm"
POOL = """[global]
error_log = /dev/null
[zoo]
listen = {}/fpm.sock
pm = static
pm.max_children = 1
security.limit_extensions =
"""


def a_marker_made_once_by_a_script_that_is_later_killed(cage):
    cage.write_the_job("touch $L; $W", "sh")
    cage.start_anew(Way("", launcher=AS_CRON_DOES))
    time.sleep(SETTLE)


def a_lock_that_its_job_hands_to_a_service(cage):
    """With nothing to do, the job removes it again. Its launcher is killed afterwards."""
    cage.write_the_job("touch $L; [ -e $D/finish ] && rm $L; sleep .05", "sh")
    cage.run_as_usual()
    cage.launch(STAYING_SHELL)
    until(cage.lock.exists)
    until(cage.has_ended)


def an_idle_flock_file(cage):
    cage.write_the_job("exec 9>$L; flock -n 9 || exit; $W; sleep .3; rm $L", "sh")
    cage.run_as_usual()
    cage.start_anew(Way(""))
    time.sleep(SETTLE)


def a_file_made_by_a_php_fpm_worker(cage):
    page = put(cage.directory / "page", f"<?php touch('{cage.lock}'); usleep(1e5); $_GET and unlink('{cage.lock}');")
    pool = put(cage.directory / "pool", POOL.format(cage.directory))
    subprocess.Popen(
        [PHP_FPM, "-n", "--nodaemonize", "--allow-to-run-as-root", "-y", pool], start_new_session=True, **QUIET
    )
    until((cage.directory / "fpm.sock").exists)
    for query in ("release=1", ""):
        request = {"SCRIPT_FILENAME": str(page), "REQUEST_METHOD": "GET", "QUERY_STRING": query}
        run("/usr/bin/cgi-fcgi", "-bind", "-connect", cage.directory / "fpm.sock", env=request, check=True)


def a_lock_whose_events_were_lost_in_the_middle(cage):
    cage.write_the_job("touch $L; $W; rm $L", "sh")
    cage.run_as_usual()
    cage.start_anew(Way(""))
    time.sleep(SETTLE)
    cage.daemon.send_signal(signal.SIGSTOP)
    for number in range(17_000):
        os.mknod(cage.lock.with_name(f"{cage.lock.name}.{number}"))
    cage.daemon.send_signal(signal.SIGCONT)


DECOYS = (
    a_marker_made_once_by_a_script_that_is_later_killed,
    a_lock_that_its_job_hands_to_a_service,
    an_idle_flock_file,
    a_file_made_by_a_php_fpm_worker,
    a_lock_whose_events_were_lost_in_the_middle,
)


def stays(cage, decoy):
    """Everything that has to do with it is killed."""
    with cage.holding(":", "sh", "daemon"):
        decoy(cage)
        assert cage.lock.exists()
        cage.crash()
        cage.wait_for_the_daemon()
        time.sleep(5 * SETTLE)
        cage.reaper("--once")
        return cage.lock.exists()
