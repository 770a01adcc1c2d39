import os
import sys

import pytest
from support import ROOT, is_running, run, until
from support.processes import children_and_orphans

SOAK = [sys.executable, ROOT / "tests/soak.py"]


@pytest.mark.long
def test_a_short_soak():
    assert "0 live locks removed, 0 double runs" in run(*SOAK, 2000, check=True).stdout


def test_its_jobs_and_daemons_die_with_it(spawn, scratch):
    soak = spawn(*SOAK, 10**9, env=os.environ | {"TMPDIR": str(scratch)})
    until(lambda: any(log.read_text().count("crashed") > 50 for log in scratch.glob("*/witness.log")))
    soak.kill()
    until(lambda: not any(map(is_running, children_and_orphans())))
