import sys

from support import ROOT, run

from vm.units import systemctl


def test_the_ways_that_need_systemd():
    shown = run(sys.executable, "-m", "zoo", cwd=ROOT / "tests", check=True, timeout=900).stdout
    print(*(line for line in shown.splitlines() if "not run" not in line), sep="\n")
    assert [line.split()[-8] for line in shown.splitlines() if line.startswith("a systemd unit")] == ["6", "6"]
    assert systemctl("list-units", "--no-legend", "run-*.service") == ""
