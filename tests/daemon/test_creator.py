"""`owner: creator` on a local disk, without the process events. tests/vm has NFS."""

import os
import signal

import pytest
import support.creators
from support import ALICE, BOB, REAPER, SINGLETON, gone, names, put, reaper, stays, sweep, until, wait_until_older

pytestmark = pytest.mark.root
CREATE = "fclose(fopen($argv[1], 'xb'));"
MARKERS = ["--owner", "creator", "--format", "marker"]


@pytest.fixture
def daemon(daemon):
    return lambda *flags, command=REAPER: daemon(*flags, command=["setpriv", "--bounding-set=-net_admin", *command])


@pytest.fixture
def php(spawn):
    return lambda code, path: spawn("php", "-r", f"{code} echo 'in', PHP_EOL; sleep(600);", path, ready=True)


def records(locks):
    return support.creators.records(locks, locks / "sub")


def after_probation(php, locks):
    """Returns the records, once a later creation has got its own and lost it again."""
    canary = locks / f"canary.{SINGLETON}"
    job = php(CREATE, canary)
    until(lambda: canary.name in records(locks))
    job.kill()
    gone(canary)
    until(lambda: canary.name not in records(locks))
    return list(records(locks))


@pytest.mark.parametrize(
    ("code", "name", "flags"), [(CREATE, SINGLETON, MARKERS[:2]), ("mkdir($argv[1]);", "sub/a.lock", MARKERS)]
)
def test_the_lock_lives_and_dies_with_its_creator(daemon, php, locks, code, name, flags):
    (locks / "sub").mkdir()
    running = daemon("-w", locks, "--depth", "2", *flags)
    job = php(code, locks / name)
    toucher = php("touch($argv[1]); @file_get_contents($argv[1]);", locks / name)
    until(lambda: records(locks))
    toucher.kill()
    toucher.wait()
    stays((locks / name).exists, running.says_again(locks / name, "kept owner-alive"))
    assert f"creator {job.pid}" in reaper("explain", locks / name, "-w", locks, "--depth", "2", *flags).stdout
    job.kill()
    until(lambda: (names(locks), names(locks / "sub")) == (["sub"], []))


def test_the_record_outlives_the_daemon_but_not_its_lock(daemon, php, locks):
    running = daemon("-w", locks, *MARKERS)
    jobs = {name: php(CREATE, locks / name) for name in ("crashed.lock", "released.lock", "replaced.lock")}
    until(lambda: len(records(locks)) == 3)
    (locks / "released.lock").unlink()
    until(lambda: len(records(locks)) == 2)
    running.stop()
    (locks / "replaced.lock").unlink()
    put(locks / "replaced.lock")  # on ext4, with the same inode number
    for job in jobs.values():
        job.kill()
        job.wait()
    assert sweep(locks, *MARKERS) == {"crashed.lock": "reaped owner-exited", "replaced.lock": "kept owner-unknown"}
    assert names(locks) == ["replaced.lock"]


def test_who_is_no_creator(daemon, php, spawn, locks):
    earlier = put(locks / "earlier.lock")
    daemon("-w", locks, *MARKERS)
    php("fclose(fopen($argv[1], 'c'));", earlier)
    spawn("sh", "-c", f"cd {locks}; touch a.lock; mkdir b.lock; (: > c.lock); echo in; sleep 600", ready=True)
    php('touch("$argv[1].new"); rename("$argv[1].new", $argv[1]);', locks / "moved.lock")
    php(CREATE, locks / "brief.lock").kill()
    php(CREATE, locks / "replaced.lock")
    spawn("sh", "-c", f"cd {locks}; rm replaced.lock; touch replaced.lock; echo in", ready=True)
    assert after_probation(php, locks) == []
    assert len(list(locks.glob("*.lock"))) == 7


def test_a_helper_that_lingers_makes_its_script_the_owner(daemon, spawn, locks):
    running = daemon("-w", locks, *MARKERS)
    script = spawn("sh", "-c", f"tee {locks}/a.lock; echo on; exec sleep 600")
    (record,) = until(lambda: records(locks)).values()
    script.stdin.close()
    assert (script.stdout.readline(), record["pid"]) == ("on\n", script.pid)
    stays((locks / "a.lock").exists, running.says_again(locks / "a.lock", "kept owner-alive"))


def test_a_replacement_while_the_daemon_was_frozen_is_not_the_first_creators(daemon, php, spawn, locks):
    running = daemon("-w", locks, *MARKERS)
    running.process.send_signal(signal.SIGSTOP)
    php(CREATE, locks / "a.lock")
    spawn("sh", "-c", f"cd {locks}; rm a.lock; touch a.lock; echo in", ready=True)
    running.process.send_signal(signal.SIGCONT)
    assert after_probation(php, locks) == []


def test_merged_notices_that_hide_the_last_creator_attribute_nothing(daemon, php, spawn, locks):
    running, lock = daemon("-w", locks, *MARKERS), locks / "a.lock"
    running.process.send_signal(signal.SIGSTOP)
    # The kernel merges all that this process does into its first notice, so the other's comes last.
    twice = f"{CREATE} unlink($argv[1]); echo 1, PHP_EOL; fgets(STDIN); unlink($argv[1]); {CREATE} echo 2, PHP_EOL;"
    last = spawn("php", "-r", f"{twice} sleep(600);", lock, ready=True)
    php(CREATE, lock)
    print(file=last.stdin, flush=True)
    assert last.stdout.readline() == "2\n"
    running.process.send_signal(signal.SIGCONT)
    assert after_probation(php, locks) == []


def test_an_overflow_attributes_nothing(daemon, php, locks):
    running = daemon("-w", locks, *MARKERS)
    running.process.send_signal(signal.SIGSTOP)
    php(CREATE, locks / "a.lock")
    for number in range(17_000):
        put(locks / f"{number}.txt").unlink()
    running.process.send_signal(signal.SIGCONT)
    canaries = []

    def attributes_again():
        canaries.append(php(CREATE, locks / f"canary{len(canaries)}.lock"))
        wait_until_older(locks / f"canary{len(canaries) - 1}.lock", 0.2)
        return records(locks)

    assert all("canary" in name for name in until(attributes_again))


def test_the_key_says_that_an_empty_file_is_a_lock(daemon, php, locks):
    daemon("-w", locks, "--owner", "creator")
    job = php(CREATE, locks / "a.lock")
    until(lambda: records(locks))
    job.kill()
    gone(locks / "a.lock")


def test_without_the_key_nothing_gets_an_owner_whose_end_cannot_be_seen(daemon, php, locks, scratch):
    rules = f"{{path: {locks}, match: 'canary.*', owner: creator}}, {{path: {locks}, format: marker}}"
    daemon("-c", put(scratch / "r.yaml", f"watch: [{rules}]"))
    php(CREATE, locks / "a.lock")
    assert after_probation(php, locks) == []


def test_a_file_once_seen_kernel_locked_stays_for_every_reaper(daemon, php, locks):
    running = daemon("-w", locks, *MARKERS)
    job = php("flock($file = fopen($argv[1], 'c'), LOCK_EX);", locks / "a.lock")
    until((locks / ".reaper.flock.a.lock").exists)
    job.kill()
    job.wait()
    stays((locks / "a.lock").exists, running.says_again(locks / "a.lock", "kept kernel-managed"))
    running.stop()
    assert sweep(locks, *MARKERS, "--ttl", "1ms") == {"a.lock": "kept kernel-managed"}


def test_a_record_counts_only_if_its_owner_could_remove_the_lock(daemon, php, locks):
    locks.chmod(0o1777)
    running = daemon("-w", locks, *MARKERS, "--shared", "true")
    job = php(CREATE, locks / "a.lock")
    (record,) = until(lambda: list(locks.glob(".reaper.owner.*")))
    running.stop()
    job.kill()
    job.wait()
    os.chown(locks / "a.lock", ALICE, ALICE)
    os.chown(record, BOB, BOB)
    assert sweep(locks, *MARKERS) == {"a.lock": "kept owner-unknown"}


def test_without_the_capability_it_says_so_and_the_ttl_works(daemon, locks):
    running = daemon("-w", locks, *MARKERS, "--ttl", "1s", command=["setpriv", "--bounding-set=-sys_admin", *REAPER])
    assert "needs CAP_SYS_ADMIN" in running.log()
    gone(put(locks / "a.lock"))
