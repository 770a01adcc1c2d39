"""`reaper cron` on the jobs that Debian's packages ship.

Each line of cron-jobs has a package, its file, and its guard and lock. They are model-labelled from the scripts.
The guard is `unknown` where the job is only a compiled program or a library.
"""

import json
from pathlib import Path

import pytest
from support import REAPER, ROOT, run

UNPACKED = ROOT / "build/producers/debian"
OVERLAY = f"""for d in etc usr sbin; do mount -t overlay -o lowerdir={UNPACKED}/$d:/$d/ x /$d/; done; exec "$@" """


@pytest.mark.root
def test_it_names_no_wrong_lock_and_gets_most_guards_right():
    labels = [line.split() for line in Path(__file__).with_name("cron-jobs").read_text().splitlines()]
    truth = {f"/etc/{file}": (guard, locks) for _, file, guard, *locks in labels}
    done = run("unshare", "--mount", "sh", "-ec", OVERLAY, "sh", *REAPER, "cron", "--json", *truth, check=True)
    jobs = list(map(json.loads, done.stdout.splitlines()))
    assert {job["file"] for job in jobs} == truth.keys()
    assert all("there is no user" in line for line in done.stderr.splitlines())
    assert [job for job in jobs if not set(job["locks"]) <= set(truth[job["file"]][1])] == []
    missed = [(job["file"], job["guard"]) for job in jobs if job["guard"] != truth[job["file"]][0]]
    named = sum(bool(job["locks"]) for job in jobs), sum(bool(truth[job["file"]][1]) for job in jobs)
    print(f"{len(jobs)} jobs of {len({each[0] for each in labels})} packages; {named[0]} of {named[1]} locks named")
    print(f"{len(missed)} guards missed: {missed}")
    assert len(missed) <= len(jobs) / 5
