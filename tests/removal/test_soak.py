import sys

from support import ROOT, run


def test_a_short_soak():
    assert "0 live locks removed, 0 double runs" in run(sys.executable, ROOT / "tests/soak.py", 2000, check=True).stdout
