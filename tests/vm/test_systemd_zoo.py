import shutil
import sys

from support import ROOT, run

from vm.units import CONFIG, systemctl


def test_some_ways_under_the_real_unit_and_the_real_cron():
    try:
        shown = run(sys.executable, "-m", "zoo", cwd=ROOT / "tests", check=True, timeout=1500).stdout
    finally:
        systemctl("stop", "reaper")
        shutil.copy(ROOT / "config/reaper.yaml", CONFIG)
    rows = [line for line in shown.splitlines() if "not run" not in line]
    print(*rows, sep="\n")
    assert [row.split()[1:5] for row in rows if row.startswith("all")] == [["24", "0", "0", "24"]]
    assert systemctl("list-units", "--no-legend", "run-*.service") == ""
