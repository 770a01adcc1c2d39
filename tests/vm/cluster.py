"""An NFS server, and clients that are as independent as one kernel allows.

Each client has its own network, host name, boot id, mounts, caches and lock manager.
"""

import contextlib
import os
import subprocess
import time
import uuid
from pathlib import Path

from support import REAPER, ROOT, put, run, until

EXPORT, SQUASHED = Path("/srv/locks"), Path("/srv/squashed")
HEARTBEAT = 'echo "$(cat /proc/sys/kernel/hostname):$$" > "$1"; echo in; while sleep 1; do touch -c "$1"; done'


def start_server():
    for export in (EXPORT, SQUASHED):
        export.mkdir(parents=True, exist_ok=True)
    options = "rw,sync,no_subtree_check,insecure"
    put(Path("/etc/exports"), f"{EXPORT} *({options},no_root_squash)\n{SQUASHED} *({options})\n")
    put(Path("/etc/nfs.conf.d/short-grace.conf"), "[nfsd]\ngrace-time=10\nlease-time=10\nthreads=8\n")
    run("modprobe", "lockd", "nlm_grace_period=10", check=True)
    put(Path("/proc/sys/fs/nfs/nlm_grace_period"), "10")
    run("systemctl", "start", "nfs-server", "rpc-statd", check=True)


class Client:
    def __init__(self, number):
        self.name, self.server, self._link = f"client{number}", f"10.0.{number}.1", f"veth{number}"
        self._anchor = subprocess.Popen(
            ["unshare", "--net", "--uts", "--mount", "sh", "-c", "echo; exec sleep infinity"], stdout=subprocess.PIPE
        )
        self._anchor.stdout.readline()
        self.enter = ["nsenter", f"--target={self._anchor.pid}", "--net", "--uts", "--mount"]
        self.reaper = [*self.enter, *REAPER]
        self._state = Path(f"/var/tmp/{self.name}")
        put(self._state / "boot_id", f"{uuid.uuid4()}\n")
        link = f"ip link add {self._link} type veth peer name eth0 netns {self._anchor.pid}"
        run(
            "sh",
            "-ec",
            f"{link}; ip addr add {self.server}/24 dev {self._link}; ip link set {self._link} up",
            check=True,
        )
        self.shell(f"""
            echo {self.name} > /proc/sys/kernel/hostname
            ip addr add 10.0.{number}.2/24 dev eth0; ip link set eth0 up; ip link set lo up
            mount --bind {self._state}/boot_id /proc/sys/kernel/random/boot_id
            mkdir {self._state}/journal; mount --bind /run/systemd/journal {self._state}/journal
            mount -t tmpfs tmpfs /run; mkdir -p /run/systemd/journal
            mount --bind {self._state}/journal /run/systemd/journal
            mount -t tmpfs tmpfs /var/lib/nfs; mkdir /var/lib/nfs/sm /var/lib/nfs/sm.bak
            rpcbind >/dev/null 2>&1; rpc.statd --no-notify >/dev/null 2>&1
            for version in 3 4.2; do
                mkdir -p /mnt/$version; mount -t nfs -o vers=$version,timeo=10 {self.server}:{EXPORT} /mnt/$version
            done""")

    def shell(self, script):
        return run(*self.enter, "sh", "-ec", script, check=True).stdout.strip()

    def skewed(self, seconds):
        return [*self.enter, "env", f"LD_PRELOAD={ROOT}/skew.so", f"SKEW={seconds}"]

    @contextlib.contextmanager
    def cut_off(self):
        run("ip", "link", "set", self._link, "down", check=True)
        try:
            yield
        finally:
            run("ip", "link", "set", self._link, "up", check=True)


class Share:
    """One directory, as the clients and as the server see it."""

    def __init__(self, served, mounted):
        name = uuid.uuid4().hex[:8]
        self.on_server, self.path = served / name, mounted / name
        self.on_server.mkdir()

    def has(self, name):
        return os.path.lexists(self.on_server / name)

    def wait_until_gone(self, name):
        """Returns how old it was when last seen."""
        ages = [0.0]

        def is_gone():
            with contextlib.suppress(FileNotFoundError):
                ages.append(time.time() - (self.on_server / name).stat().st_mtime)
                return False
            return True

        until(is_gone)
        return ages[-1]


def nfs_share(version):
    return Share(EXPORT, Path("/mnt", version))


def beating(spawn, prefix, lock):
    return spawn(*prefix, "sh", "-c", HEARTBEAT, "sh", lock, ready=True)


def looked_at(running, shares, after=0):
    """The condition that the daemon has judged each share's lock, no sooner than so many seconds from now."""
    since = time.monotonic() + after
    return lambda: all(running.outcomes(share.path / "a.lock", since) for share in shares)
