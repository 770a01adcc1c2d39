"""With --own-hosts, each worker of pytest-xdist has a host to itself.

The reaper looks at every process of its host, so anyone's orphan, container, git or daemon can change a verdict. A
worker therefore gets a PID namespace with only its own processes in it, and own_host.c makes it pass for a host.
"""

import os
import shlex
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path

_AS_A_USER = ["--user", "--map-current-user", "--keep-caps"] if os.geteuid() else []
_UNSHARE = ["unshare", *_AS_A_USER, "--pid", "--fork", "--mount-proc", "--kill-child"]
_DROP_RIGHTS = "setpriv --ambient-caps=-all --inh-caps=-all" if os.geteuid() else ""
# The shell stays, as init. As on any host, the low PIDs are used up.
_INIT = f"""echo 999 > /proc/sys/kernel/ns_last_pid
    OWN_HOST=$(stat -Lc %i /proc/self/ns/pid) LD_PRELOAD=$0 {_DROP_RIGHTS} setsid "$@"; exit"""
_WORKERS_PER_CORE = 4  # most tests wait more than they work


@cache
def _are_possible():
    return subprocess.run([*_UNSHARE, "true"], capture_output=True).returncode == 0


def pytest_addoption(parser):
    parser.addoption("--own-hosts", action="store_true", help="with -n auto: give each worker a host of its own")


def pytest_xdist_auto_num_workers(config):
    if config.getoption("--own-hosts") and not _are_possible():
        print("No PID namespace can be made here, so the tests run one at a time and need a quiet machine.")
        return 0
    return _WORKERS_PER_CORE * len(os.sched_getaffinity(0))


def pytest_xdist_setupnodes(config, specs):
    if not config.getoption("--own-hosts"):
        return
    directory = tempfile.TemporaryDirectory(prefix="reaper-hosts-")
    config.add_cleanup(directory.cleanup)
    os.chmod(directory.name, 0o755)  # the tests also run programs as other users
    library = f"{directory.name}/own_host.so"
    subprocess.run(["gcc", "-shared", "-fPIC", "-O", "-o", library, Path(__file__).with_name("own_host.c")], check=True)
    for spec in specs:
        spec.python = shlex.join([*_UNSHARE, "sh", "-c", _INIT, library, sys.executable])
