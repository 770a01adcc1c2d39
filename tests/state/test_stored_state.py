"""A sample of each file that a host keeps in /var/lib/reaper, as release 0.3.0 writes it."""

import hashlib
import json
import os
from pathlib import Path

from support import BOOT_ID, later, put, reaper, start_ticks

from reaper.linux import machine
from reaper.state import store


def digest(text):
    return hashlib.sha256(str(text).encode()).hexdigest()[:32]


def write_sample(kind, subject, said):
    put(Path(store.home_of(os.geteuid()), f"{kind}.{digest(subject)}"), json.dumps({"version": 1, kind: said}))


def test_a_job_its_open_problem_and_an_empty_file(locks, scratch):
    config = put(scratch / "r.yaml", f"watch: [{{path: {locks}, match: j.lock, expect_every: 1h}}, {locks}]")
    daemon = {"boot_id": BOOT_ID.replace("-", ""), "pid_namespace": machine.pid_namespace()}
    daemon |= {"pid": os.getpid(), "start_ticks": start_ticks(os.getpid())}
    write_sample("job", locks / "j.lock", {"since": 1700000000.0, "last_release": 1700000060.5, **daemon})
    write_sample("problems", f"{config} {locks}", {f"job-overdue {locks}/j.lock": ""})
    write_sample("empty-files", put(locks / "a.lock").parent, {digest("a.lock"): "comes and goes"})
    said = reaper("status", "--health", "-c", config, command=later(90_000)).stdout
    assert ("1 overdue job" in said, "1 stuck lock" in said) == (True, True)
    assert reaper("--once", "-c", config, check=True).stderr == ""
