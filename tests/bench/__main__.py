"""usage: python tests/bench [SECTION...]

Runs the reaper beside its peers and release 0.3.0, on the same locks. Sections: sweeps startup scale scan cron recovery
recovery-on-disk storm idle forks busy-directory churn. CHURN=SECONDS shortens the last.
As root, journal entries go to a real, private journald.
"""

import os
import platform
import sys
import tempfile
from pathlib import Path

import daemon_runs
import harness
import single_runs

SECTIONS = {
    "sweeps": single_runs.sweeps,
    "startup": single_runs.startup,
    "scale": single_runs.scale,
    "scan": single_runs.scan,
    "cron": single_runs.cron,
    "recovery": daemon_runs.recovery,
    "recovery-on-disk": daemon_runs.recovery,
    "storm": daemon_runs.storm,
    "idle": daemon_runs.idle,
    "forks": daemon_runs.forks,
    "busy-directory": daemon_runs.busy_directory,
    "churn": daemon_runs.churn,
}

harness.isolate()
print(f"{os.cpu_count()} cores, Linux {platform.release()}, Python {platform.python_version()}")
for name in sys.argv[1:] or SECTIONS:
    # Locks are usually on a tmpfs. On a disk, write-back would also begin in the longer runs and not in the shorter.
    base = "/dev/shm" if name in ("scale", "recovery", "storm") else "/var/tmp"
    with tempfile.TemporaryDirectory(prefix="reaper-bench-", dir=base) as scratch:
        SECTIONS[name](Path(scratch))
