"""The real agents keep no lock, and work that only borrows the name of one does."""

import os
import socket

import pytest
from support import ALICE, ROOT, put, run, sweep, until
from support.jobs import NOWHERE, TAKE, Job, end
from support.processes import children_and_orphans

pytestmark = [pytest.mark.host, pytest.mark.root]  # some agents hide their executable from their own user
KEPT, REAPED = {"a.lock": "kept children-running"}, {"a.lock": "reaped owner-exited"}
AGENTS = {
    "gpg-agent": "gpg-connect-agent --homedir $D /bye",
    "dirmngr": "dirmngr --homedir $D --daemon --disable-http --disable-ldap",
    "ssh-agent": "ssh-agent -a $D/socket",
    "dbus-daemon": "dbus-daemon --session --fork --address=unix:path=$D/socket",
    "git": "printf 'url=https://a:b@example.org\\n\\n' | git credential-cache --socket $D/socket store",
}
# What to prepare, the work, and how `ps` shows it.
BORROWERS = {
    "exec -a": (":", "bash -c 'exec -a gpg-agent sleep 600'", "gpg-agent 600"),
    "a symlink": ("ln -s /bin/sleep $D/ssh-agent", "$D/ssh-agent 600", "ssh-agent 600"),
    "a copy": ("cp /bin/sleep $D/dbus-daemon", "$D/dbus-daemon 600", "dbus-daemon 600"),
    "a script": ("printf '#!/usr/bin/perl\\nsleep' > $D/gpg-agent; chmod +x $D/*", "$D/gpg-agent", "perl /"),
    "the title of ssh's master": (":", "perl -e '$0 = lc q(SSH: /socket [MUX]); sleep'", "[mux]"),
    "git at other work": ("mkfifo $D/input", "git hash-object $D/input", "git hash-object"),
}


@pytest.fixture
def crash(spawn, locks, scratch):
    def crash(start, program):
        """Returns once that program is all that is left of a job."""
        earlier = children_and_orphans()
        (scratch / "home").mkdir(0o700, exist_ok=True)
        job = Job(spawn, locks / "a.lock", f"{TAKE}; D={scratch}/home; {{ {start}; }} {NOWHERE}; exec $W")
        end(job.owner)
        job.process.wait()
        left = children_and_orphans() - earlier
        assert left
        until(lambda: program in run("ps", "-ww", "-o", "args=", *left).stdout)

    return crash


@pytest.mark.parametrize("agent", AGENTS)
def test_an_agent_keeps_no_lock(crash, locks, agent):
    crash(AGENTS[agent], agent)
    until(lambda: sweep(locks) == REAPED)


def test_nor_does_the_master_of_ssh(crash, locks, scratch, spawn):
    os.makedirs("/run/sshd", exist_ok=True)
    run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", scratch / "key", check=True)
    keys = f"HostKey {scratch}/key\nAuthorizedKeysFile {scratch}/key.pub"
    settings = put(scratch / "sshd", f"{keys}\nStrictModes no\nUsePAM no\nPermitRootLogin yes")
    users = put(scratch / "passwd", f"root:x:0:0::{scratch}:/bin/sh\nsshd:x:{ALICE}:{ALICE}::/run/sshd:/bin/false\n")
    shadow = put(scratch / "shadow", "root:*:19000:0:99999:7:::\n")
    privately = f"mount --bind {users} /etc/passwd; mount --bind {shadow} /etc/shadow"
    with socket.create_server(("127.0.0.1", 0)) as listener:
        inetd = "import os, socket, sys; c, _ = socket.socket(fileno=0).accept(); os.dup2(c.fileno(), 0); os.dup2(0, 1)"
        serve = f"{inetd}; os.execv(sys.argv[1], sys.argv[1:])"
        sshd = ["python3", "-c", serve, f"{ROOT}/build/sshd/usr/sbin/sshd", "-i", "-f", settings]
        spawn("unshare", "-m", "sh", "-ec", f'{privately}; exec "$@"', "sh", *sshd, stdin=listener)
        client = f"Port {listener.getsockname()[1]}\nIdentityFile {scratch}/key\nStrictHostKeyChecking no"
    master = f"ControlMaster auto\nControlPath {scratch}/master\nControlPersist 10m"
    config = put(scratch / "ssh", f"{client}\nUserKnownHostsFile /dev/null\nBatchMode yes\n{master}")
    crash(f"ssh -F {config} root@127.0.0.1 true", "[mux]")
    until(lambda: sweep(locks) == REAPED)


def test_an_ssh_that_is_no_master_is_work(crash, locks):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        crash(f"setsid -f ssh -F /dev/null -p {silent.getsockname()[1]} 127.0.0.1 true", "ssh -F")
        assert sweep(locks) == KEPT


@pytest.mark.parametrize("borrower", BORROWERS)
def test_work_that_borrows_an_agents_name_keeps_the_lock(crash, locks, borrower):
    preparation, work, shown = BORROWERS[borrower]
    crash(f"{preparation}; setsid -f {work}", shown)
    assert sweep(locks) == KEPT


def test_so_does_work_that_an_agent_has_started(crash, locks, scratch):
    service = put(scratch / "scdaemon", "#!/bin/sh\nexec sleep 600")
    service.chmod(0o755)
    start = f"gpg-agent --homedir $D --daemon --scdaemon-program {service}"
    crash(f"{start}; timeout 1 gpg-connect-agent --homedir $D 'scd getinfo pid' /bye", "gpg-agent")
    assert sweep(locks) == KEPT
