"""The roll-out in docs/hosts.md, followed on NFS with the guest's journal, and with one host on the last release."""

import json
import shlex
import time

import pytest
from support import REAPER, RELEASE_VERSION, RELEASED_REAPER, dead_pid, names, put, reaper, stays, sweep, until

from vm.cluster import nfs_share

RULE = "watch: [{{path: {}, ttl: {}, if_alive: {}, dry_run: {}}}]"


def test_observe_report_switch_on_and_roll_back(clients, scratch, spawn, daemon, journal):
    one, two, three = clients
    share = nfs_share("4.2")
    version = reaper("--version", check=True).stdout.split()[-1]

    def config(client, if_alive, dry_run):
        return put(scratch / f"{client.name}.yaml", RULE.format(share.path, "3s", if_alive, dry_run))

    def job(client, name):
        script = 'echo "$(cat /proc/sys/kernel/hostname):$$" > $0; echo in; read line; rm $0'
        return spawn(*client.enter, "sh", "-c", script, share.path / name, ready=True)

    def states():
        found = map(
            json.loads, reaper("status", "--hosts", "--json", share.path, command=one.reaper).stdout.splitlines()
        )
        return {each["host"]: (each["version"], each["state"]) for each in found}

    def has_judged(name):
        """The condition that both reapers that remove locks have swept since now, and so have judged that lock."""
        since, beacon, stamps = time.monotonic(), share.on_server / ".reaper.host.client3", set()

        def is_true():
            stamps.add(beacon.stat().st_mtime_ns)  # the old one touches it as it begins each sweep
            return len(stamps) > 2 and second.outcomes(share.path / name, since)

        return is_true

    # Observe, with a rule that is too eager.
    first = daemon("-c", config(one, "reap", True), "--interval", "2s", command=one.reaper)
    slow = job(one, "slow.lock")
    journal.wait_for("would-reap")
    slow.communicate("\n")
    journal.wait_for("wrong-reap")
    assert "1 of 1 would-be reap would have been wrong" in reaper("report", share.path, check=True).stdout

    # Mend the rule, and switch on the old host and one other while the first still observes.
    config(one, "keep", True)
    first.reload()
    job(one, "live.lock")
    daemon("-c", config(three, "keep", False), "--interval", "2s", command=[*three.enter, *RELEASED_REAPER])
    second = daemon("-c", config(two, "keep", False), "--interval", "2s", command=two.reaper)
    job(three, "old.lock")
    assert states() == {
        "client1": (version, "observing"),
        "client2": (version, "up"),
        "client3": (RELEASE_VERSION, "up"),
    }
    job(two, "crash.lock").kill()
    share.wait_until_gone("crash.lock")
    stays(lambda: share.has("live.lock") and share.has("old.lock"), has_judged("old.lock"), 6)

    # Roll back: a pause holds for every host, and then one host observes again.
    reaper("pause", share.path, command=one.reaper, check=True)
    job(three, "paused.lock").kill()
    stays(lambda: share.has("paused.lock"), has_judged("paused.lock"), 4)
    config(two, "keep", True)
    second.reload()
    reaper("resume", share.path, command=one.reaper, check=True)
    share.wait_until_gone("paused.lock")
    until(lambda: states()["client2"] == (version, "observing"))
    assert share.has("live.lock") and share.has("old.lock")


@pytest.mark.parametrize("version", ["3", "4.2"])
def test_one_host_at_a_time_runs_before_reap(clients, scratch, spawn, version):
    share, began = nfs_share(version), put(scratch / "began")
    put(share.on_server / "a.lock", f"gone:{dead_pid()}")
    script = f"hostname >> {began}; until [ -e {scratch}/go ]; do sleep 0.2; done"
    flags = ["--ttl", "1ms", "--on-reap-timeout", "5m", "--before-reap", shlex.join(["sh", "-c", script])]
    first = spawn(*clients[0].enter, *REAPER, "--once", "-w", share.path, *flags)
    until(began.read_text)
    assert sweep(share.path, *flags, command=clients[1].reaper) == {"a.lock": "kept preparing"}
    put(scratch / "go")
    assert (first.wait(120), began.read_text()) == (0, "client1\n")
    until(lambda: all(name.startswith(".reaper.host.") for name in names(share.on_server)))
