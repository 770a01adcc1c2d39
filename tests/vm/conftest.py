import pytest
from support import Journal, run

from vm.cluster import Client, nfs_share, start_server


def pytest_runtest_logreport(report):
    if report.failed:  # at once, since the summary is minutes away
        print(f"\n{report.longreprtext}")


@pytest.fixture(scope="session")
def clients():
    start_server()
    started = [Client(number) for number in (1, 2, 3)]
    for version in ("3", "4.2"):
        started[0].shell(f"flock /mnt/{version}/grace true")  # waits out the server's grace period
    return started


@pytest.fixture(params=["3", "4.2"])
def share(request, clients):
    return nfs_share(request.param)


@pytest.fixture
def journal():
    """The guest's own, from now on."""
    run("logger", "the next test begins", check=True)  # the cursor's own entry is included, so it must be none of ours
    run("journalctl", "--sync", check=True)
    cursor = run("journalctl", "-n", "1", "--show-cursor", check=True).stdout.rpartition("cursor: ")[2].strip()
    return Journal([f"--cursor={cursor}"])
