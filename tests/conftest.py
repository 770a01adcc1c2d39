import contextlib
import ctypes
import json
import os
import select
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import pytest
from support import (
    CLONE_NEWNS,
    IN_CONTAINER,
    IN_GUEST,
    REAPER,
    RELEASED_REAPER,
    ROOT,
    Journal,
    put,
    run,
    skip_in_a_container,
    stays,
    until,
)
from support.processes import adopt_orphans, children_and_orphans, end_descendants, forget_how_we_were_started

SPY = [sys.executable, ROOT / "tests/support/spy/reaper"]
pytest_plugins = [] if IN_GUEST else ["support.own_hosts"]
_isolated = False


def pytest_configure(config):
    """Keep the tests' mounts and log entries away from the machine's own."""
    global _isolated
    config.addinivalue_line("markers", "root: needs root, with the right to make namespaces")
    config.addinivalue_line("markers", "host: judges PIDs as only a reaper outside any container can")
    config.addinivalue_line("markers", "long: runs in `make test-long`, and not in `make test`")
    config.addinivalue_line("markers", "machine: needs what only the machine's own PID namespace has")
    config.addinivalue_line("markers", "alone: is marked `machine`, and no other test may run beside it")
    sys.dont_write_bytecode = False  # or every worker of every run would rewrite each test's assertions again
    forget_how_we_were_started()
    adopt_orphans()
    if IN_GUEST:
        _isolated = True
        return
    import hypothesis

    hypothesis.settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=300)
    hypothesis.settings.load_profile("seeded")
    _isolated = os.geteuid() == 0 and ctypes.CDLL(None).unshare(CLONE_NEWNS) == 0
    if not _isolated:
        os.environ["PYTHONPATH"] = str(ROOT / "tests/support/without_journal")
        return
    resolver = Path("/etc/resolv.conf").resolve()
    nameservers = resolver.read_bytes() if resolver.is_relative_to("/run") and resolver.exists() else None
    run("mount", "--make-rprivate", "/", check=True)
    for directory in filter(os.path.isdir, ["/run", "/var/log/journal"]):
        run("mount", "-n", "-t", "tmpfs", "-o", "mode=755", "tmpfs", directory, check=True)
    if not ROOT.is_relative_to("/dev/shm") and not tempfile.gettempdir().startswith("/dev/shm"):
        run("mount", "-n", "-t", "tmpfs", "tmpfs", "/dev/shm", check=True)
    if Path("/dev/log").is_socket():
        run("mount", "-n", "--bind", "/dev/null", "/dev/log", check=True)
    if nameservers:
        resolver.parent.mkdir(parents=True, exist_ok=True)
        resolver.write_bytes(nameservers)


def pytest_runtest_setup(item):
    if item.get_closest_marker("root") and not _isolated:
        pytest.skip("needs root, with the right to make namespaces")
    if item.get_closest_marker("host"):
        skip_in_a_container()


def pytest_sessionfinish(session):
    skipped = session.config.pluginmanager.get_plugin("terminalreporter").stats.get("skipped")
    if skipped and os.environ.get("CI") and os.geteuid() == 0 and not IN_CONTAINER:
        print("\nIn CI, no test may be skipped.")
        session.exitstatus = 1


@pytest.fixture
def scratch(monkeypatch):
    """Unlike tmp_path, other users can reach it. All that the test started is ended before it is removed."""
    path, earlier = Path(tempfile.mkdtemp(prefix="reaper-test-")), children_and_orphans()
    path.chmod(0o755)
    state = Path(tempfile.mkdtemp(prefix="reaper-state-"))
    state.chmod(0o1777)
    if not IN_GUEST:
        monkeypatch.setenv("REAPER_STATE_DIRECTORY", str(state / "state"))
    yield path
    end_descendants(earlier)
    for point in reversed([line.split()[4] for line in Path("/proc/self/mountinfo").read_text().splitlines()]):
        if point.startswith(f"{path}/"):
            run("umount", "--lazy", "--no-canonicalize", point, check=True)
    run("chmod", "-R", "u+rwX", path)
    shutil.rmtree(path)
    shutil.rmtree(state)


@pytest.fixture
def locks(scratch):
    (scratch / "locks").mkdir()
    return scratch / "locks"


@pytest.fixture
def spawn(scratch):
    """Start a process in a session of its own. With `ready`, wait for its first line."""
    started = []

    def start(*command, ready=False, **options):
        options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True} | options
        process = subprocess.Popen(list(map(str, command or ["sleep", "600"])), start_new_session=True, **options)
        started.append(process)
        if ready:
            process.said = process.stdout.readline().strip()
            assert process.said, f"{command} did not start"
        return process

    yield start
    for process in started:
        process.kill()  # does nothing once it has been collected
        process.wait()
        for stream in filter(None, (process.stdin, process.stdout, process.stderr)):
            with contextlib.suppress(OSError):
                stream.close()


class Daemon:
    def __init__(self, spawn, directory, arguments, command, env):
        directory.mkdir(mode=0o755)
        self._log, self._heard = directory / "log", []
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self._socket.bind(str(directory / "notify"))
        (directory / "notify").chmod(0o777)
        self._socket.setblocking(False)
        self._hearing, self._is_listening = threading.Lock(), True
        self._listener = threading.Thread(target=self._listen, daemon=True)
        self._listener.start()
        env = os.environ | {"NOTIFY_SOCKET": str(directory / "notify")} | env
        self._outcomes = put(directory / "outcomes")
        if command[-len(REAPER) :] == REAPER and command[-len(RELEASED_REAPER) :] != RELEASED_REAPER:
            command = [*command[: -len(REAPER)], *SPY]
            env["OUTCOMES"] = str(self._outcomes)
            env |= {"PYTHONPATH": "/usr/local/lib/reaper"} if IN_GUEST else {}
        with self._log.open("w") as log:
            self.process = spawn(*command, *arguments, stderr=log, env=env)
        until(lambda: "READY=1" in self.heard() or self.process.poll() is not None)
        assert self.process.poll() is None, self.log()

    def log(self):
        return self._log.read_text()

    def outcomes(self, lock, since=0):
        """Each "action reason" that it has come to, in visits that began after that monotonic time."""
        told = map(json.loads, self._outcomes.read_text().split("\n")[:-1])
        return [outcome for path, outcome, began in told if path == str(lock) and began > since]

    def says(self, lock, outcome, since=0):
        """The condition that this is its latest outcome."""
        return lambda: self.outcomes(lock, since)[-1:] == [outcome]

    def keeps(self, lock, reason, seconds=0.5):
        stays(lambda: os.path.lexists(lock), self.says(lock, f"kept {reason}"), seconds)

    def says_again(self, lock, outcome):
        """For when nothing that has happened gives it cause to look, so that it must be made to sweep."""
        condition = self.says(lock, outcome, since=time.monotonic())
        self.reload()
        return condition

    def heard(self):
        """All it has told systemd."""
        with self._hearing, contextlib.suppress(BlockingIOError):
            while note := self._socket.recv(4096):
                self._heard.append(note.decode())
        return self._heard

    def _listen(self):
        """As systemd does. With ten notes unread, the daemon would wait."""
        poll = select.poll()
        poll.register(self._socket, select.POLLIN)
        while self._is_listening:
            poll.poll()
            self.heard()

    def stop_listening(self):
        self._is_listening = False
        self._socket.shutdown(socket.SHUT_RD)  # which ends its wait
        self._listener.join()
        self._socket.close()

    def status(self):
        return [note for note in self.heard() if note.startswith("STATUS=")][-1]

    def descriptors(self):
        return len(os.listdir(f"/proc/{self.process.pid}/fd"))

    def reload(self):
        before = self.heard().count("READY=1")
        self.process.send_signal(signal.SIGHUP)
        until(lambda: self.heard().count("READY=1") > before)

    def stop(self):
        self.process.terminate()
        return self.process.wait(60)


@pytest.fixture
def daemon(spawn, scratch):
    """Unless a test sets --interval, the next sweep is too far off to be what reaps."""
    daemons = []

    def start(*arguments, command=REAPER, env=None):
        slow = [] if "--interval" in arguments else ["--interval", "1h"]
        daemons.append(Daemon(spawn, scratch / f"daemon{len(daemons)}", [*arguments, *slow], command, env or {}))
        return daemons[-1]

    yield start
    for each in daemons:
        each.stop_listening()
    for each in daemons:
        assert "Traceback" not in each.log(), each.log()


@pytest.fixture
def journal():
    """A real journald of our own. Its own network namespace keeps it from the kernel's audit log."""
    if not _isolated:
        pytest.skip("needs root, to run a private journald")
    settings = Path("/run/systemd/journald.conf.d/tests.conf")
    settings.parent.mkdir(parents=True, exist_ok=True)
    settings.write_text("[Journal]\nStorage=volatile\nReadKMsg=no\nAudit=\nRateLimitBurst=0\n")
    journald = subprocess.Popen(["unshare", "--net", "/lib/systemd/systemd-journald"], stderr=subprocess.DEVNULL)
    until(lambda: run("journalctl", "--sync").returncode == 0)
    yield Journal()
    journald.terminate()
    journald.wait()
    for directory in ("/run/systemd/journal", "/run/log"):
        shutil.rmtree(directory)


@pytest.fixture(scope="session")
def installed():
    """The command as `make install` leaves it, where any user can run it."""
    with tempfile.TemporaryDirectory(prefix="reaper-test-") as destination:
        os.chmod(destination, 0o755)
        run("make", "-C", ROOT, "install", f"DESTDIR={destination}", check=True)
        yield [f"{destination}/usr/local/bin/reaper"]


@pytest.fixture
def hung_mount(scratch):
    """A FUSE mount whose server never answers."""
    point, device = scratch / "hung", os.open("/dev/fuse", os.O_RDWR)
    point.mkdir()
    options = f"fd={device},rootmode=40000,user_id=0,group_id=0".encode()
    assert ctypes.CDLL(None).mount(b"hung", bytes(point), b"fuse", 0, options) == 0
    yield point
    os.close(device)


@pytest.fixture(autouse=True)
def _in_process_entries_go_to_stderr(monkeypatch):
    if not IN_GUEST and not _isolated:
        monkeypatch.setattr("reaper.journal._muted", True)


@pytest.fixture(autouse=True)
def _every_injected_fault_fires():
    yield
    if inprocess := sys.modules.get("support.inprocess"):  # a guest has no reaper to import
        inprocess.check_that_all_faults_fired()
