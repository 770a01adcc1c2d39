import sys

import pytest
from support import ROOT, run


@pytest.mark.root
@pytest.mark.host
@pytest.mark.long
@pytest.mark.machine
@pytest.mark.alone
def test_one_signal_for_each_way(scratch):
    shown = run(sys.executable, "-m", "zoo", 1, 1, cwd=ROOT / "tests", check=True).stdout
    assert shown.count("not run") == 2  # those that need systemd
    assert shown.endswith("\n0 faults\n")
