"""The daemon: how soon it frees a lock, what it costs at rest, and how it stands up to churn."""

import contextlib
import fcntl
import os
import random
import signal
import subprocess
import sys
import time
from collections import defaultdict
from pathlib import Path
from statistics import median, quantiles

from harness import BOTH, dead_pids, fill, in_turn, journald, owners, row, start_owner, status_of


@contextlib.contextmanager
def daemon(locks, reaper):
    with journald(), daemon_alone(locks, reaper) as pid:
        yield pid


@contextlib.contextmanager
def daemon_alone(locks, reaper):
    process = subprocess.Popen([reaper, "--watch", locks], stderr=subprocess.DEVNULL)
    try:
        wait_until_idle(process.pid)
        yield process.pid
    finally:
        process.terminate()
        process.wait()


def wait_until_idle(pid):
    """The first sweep of many locks takes seconds, and is no part of any measure."""
    for _ in range(60):
        before = cpu_seconds(pid)
        time.sleep(1)
        if cpu_seconds(pid) - before < 0.01:
            return
    raise TimeoutError("the daemon stays busy")


def kill_to_gone(owner, lock):
    """How long the kernel takes to end the owner, and how long until its lock has gone."""
    began = time.perf_counter()
    os.kill(owner, signal.SIGKILL)
    os.waitid(os.P_PID, owner, os.WEXITED | os.WNOWAIT)
    ended = time.perf_counter() - began
    while os.access(lock, os.F_OK):
        assert time.perf_counter() - began < 10, "the daemon missed an exit"
        os.sched_yield()
    took = time.perf_counter() - began
    os.waitpid(owner, 0)
    return ended, took


def flock_handover(path):
    holder = subprocess.Popen(["flock", "--no-fork", path, "sh", "-c", "echo; exec sleep 60"], stdout=subprocess.PIPE)
    holder.stdout.readline()
    with open(path) as file, holder:
        began = time.perf_counter()
        holder.kill()
        fcntl.flock(file, fcntl.LOCK_EX)
        return time.perf_counter() - began


def report(label, times):
    # A poll every second finds a crash after half a second at the median, and after 0.99 s at the 99th percentile.
    middle, tail = median(times), quantiles(times, n=100)[98]
    row(
        label,
        f"median {middle * 1000:.2f} ms ({0.5 / middle:.0f} x sooner), p99 {tail * 1000:.1f} ms ({0.99 / tail:.0f} x)",
    )


def recovery(scratch):
    locks, chance = scratch / "locks", random.Random(1)
    print("kill -9 to lock gone, beside 10000 live locks of 10000 processes, against a 1 s poll")
    report("the kernel hands over an flock", [flock_handover(scratch / "flock") for _ in range(200)])
    pairs = defaultdict(list)
    with owners(10_000) as pids:
        fill(locks, 10_000, pids)
        for name, reaper in in_turn(BOTH, rounds=8):  # with fewer, the 99th percentile is a handful of kills
            with daemon(locks, reaper):
                pairs[name] += [two_recoveries(locks, chance) for _ in range(150)]  # enough to run into a sweep
    for name in BOTH:
        first, second = zip(*pairs[name])
        report("the kernel ends the owner", [ended for ended, _ in first + second])
        report(name, [gone for _, gone in first])
        report(f"{name}, right after another reap", [gone for _, gone in second])
        report(f"{name}, from the owner's end", [gone - ended for ended, gone in first + second])


def two_recoveries(locks, chance):
    pair = {locks / name: start_owner() for name in ("a.lock", "b.lock")}
    for lock, owner in pair.items():
        lock.write_text(f"{owner}\n")
    time.sleep(chance.uniform(0.02, 0.3))
    return [kill_to_gone(owner, lock) for lock, owner in pair.items()]


def named_by_its_parent(lock):
    """As with `$!`, which makes the daemon follow the writer too."""
    owner = start_owner()
    Path(lock).write_text(f"{owner}\n")
    return owner


def naming_itself(lock):
    return start_owner("/bin/sh", "-c", 'echo $$ > "$0"; exec cat', lock)


def one_storm(locks, start):
    """How long until all were freed, and that as a multiple of the time to kill them."""
    paths = [str(locks / f"doomed-{number}.lock") for number in range(1000)]
    doomed = {path: start(path) for path in paths}
    time.sleep(2)
    began = time.perf_counter()
    for owner in doomed.values():
        os.kill(owner, signal.SIGKILL)
    for owner in doomed.values():
        os.waitpid(owner, 0)
    killed = time.perf_counter() - began
    for lock in doomed:
        while os.access(lock, os.F_OK):
            assert time.perf_counter() - began < 30, "the daemon missed an exit"
            time.sleep(0.002)
    freed = time.perf_counter() - began
    return freed, freed / killed


def storm(scratch):
    locks = scratch / "locks"
    ways = {"echo $$": naming_itself, "echo $!": named_by_its_parent}
    print("1000 owners die at once, beside 10000 live locks of 10000 processes")
    storms = defaultdict(list)
    with owners(10_000) as pids:
        fill(locks, 10_000, pids)
        for name, reaper in in_turn(BOTH, rounds=6):
            with daemon(locks, reaper):
                for how, start in list(ways.items()) * 3:
                    storms[how, name].append(one_storm(locks, start))
    for (how, name), measured in sorted(storms.items()):
        freed, ratio = map(median, zip(*measured))
        row(f"{name}, {how}", f"all freed in {freed:.3f} s, {ratio:.1f} x the time to kill and collect them")


def cpu_seconds(pid):
    return sum(int(stat.read_text().split()[0]) for stat in Path(f"/proc/{pid}/task").glob("*/schedstat")) / 1e9


def wakeups(pid):
    return sum(status_of(f"{pid}/task/{task}", "voluntary_ctxt_switches") for task in os.listdir(f"/proc/{pid}/task"))


def idle(scratch):
    """Both run at once, so that they meet the same machine, and hear of the same processes."""
    print("the idle daemon with 10000 live locks of 10000 processes, over six sweeps")
    with owners(10_000) as pids, journald(), contextlib.ExitStack() as running:
        daemons = {}
        for name, reaper in BOTH.items():
            fill(scratch / name, 10_000, pids)
            daemons[name] = running.enter_context(daemon_alone(scratch / name, reaper))
        time.sleep(12)  # halfway between two sweeps, so that neither has one on the edge of the measure
        before = {name: (cpu_seconds(pid), wakeups(pid)) for name, pid in daemons.items()}
        time.sleep(180)
        for name, pid in daemons.items():
            cpu, woken = before[name]
            load = (cpu_seconds(pid) - cpu) / 180
            row(name, f"{load:.3%} of a core, {status_of(pid, 'VmRSS') / 1024:.1f} MB, {wakeups(pid) - woken} wake-ups")


def busy_seconds():
    user, nice, system, _, _, irq, softirq = map(int, Path("/proc/stat").read_text().split()[1:8])
    return (user + nice + system + irq + softirq) / os.sysconf("SC_CLK_TCK")


def forks(scratch):
    """/bin/true is about the cheapest process that there is, so this is about the daemon's highest share."""
    count, cores = int(os.environ.get("FORKS", 1_000_000)), os.cpu_count()
    loop = (
        f"import os\nfor _ in range({count // 5 // cores}): os.waitpid(os.posix_spawn('/bin/true', ['true'], {{}}), 0)"
    )
    print(f"every core starts /bin/true as fast as it can, {count} times in all")
    (scratch / "locks").mkdir()
    for name, reaper in BOTH.items():
        with daemon(scratch / "locks", reaper) as pid:
            row(f"{name}, before", f"{status_of(pid, 'VmRSS') / 1024:.1f} MB")
            for part in range(1, 6):
                cpu, busy = cpu_seconds(pid), busy_seconds()
                for each in [subprocess.Popen([sys.executable, "-c", loop]) for _ in range(cores)]:
                    each.wait()
                cpu, busy = cpu_seconds(pid) - cpu, busy_seconds() - busy
                cost = f"{cpu / busy:.2%} of the processor time, {cpu / (count / 5) * 1e6:.1f} µs a process"
                row(f"{name}, after {count * part // 5}", f"{cost}, {status_of(pid, 'VmRSS') / 1024:.1f} MB")


def busy_directory(scratch):
    print("a watched directory gets 1000 unrelated files a second, each made, written and deleted, as /tmp may")
    (scratch / "tmp").mkdir()
    for name, reaper in BOTH.items():
        with daemon(scratch / "tmp", reaper) as pid:
            for part in (1, 2, 3):
                cpu, began = cpu_seconds(pid), time.monotonic()
                for number in range(15_000):
                    time.sleep(max(began + number / 1000 - time.monotonic(), 0))
                    (scratch / f"tmp/{part}-{number}.txt").write_text("unrelated")
                    (scratch / f"tmp/{part}-{number - 100}.txt").unlink(missing_ok=True)
                load = (cpu_seconds(pid) - cpu) / (time.monotonic() - began)
                row(f"{name}, after {15 * part} s", f"{load:.1%} of a core, {status_of(pid, 'VmRSS') / 1024:.1f} MB")


def churn(scratch):
    for name, reaper in BOTH.items():
        print(f"churn, {name}")
        churn_under(reaper, scratch / name)


def churn_under(reaper, locks):
    seconds = int(os.environ.get("CHURN", 600))
    locks.mkdir()
    dead, serial = dead_pids(1)[0], 0

    def come_and_go(count, live):
        """One in a hundred is left behind by a dead owner."""
        nonlocal serial
        for number in range(serial, serial + count):
            (locks / f"{number}.lock").write_text(f"{live[number % len(live)] if number % 100 else dead}\n")
            if number >= 50 and (number - 50) % 100:
                (locks / f"{number - 50}.lock").unlink()
        serial += count

    def state(pid):
        time.sleep(3)
        missed = sum(name.endswith("00.lock") for name in os.listdir(locks))
        memory = f"{status_of(pid, 'VmRSS') / 1024:.1f} MB (peak {status_of(pid, 'VmHWM') / 1024:.1f})"
        descriptors = len(os.listdir(f"/proc/{pid}/fd"))
        return f"{memory}, {descriptors} descriptors, {status_of(pid, 'Threads')} threads, {missed} missed"

    with owners(200) as live, daemon(locks, reaper) as pid:
        come_and_go(100_000, live)
        row("after 200000 locks and unlocks in a burst", state(pid))
        for part in range(1, 6):
            deadline = time.monotonic() + seconds / 5
            while time.monotonic() < deadline:
                come_and_go(10, live)
                time.sleep(0.01)
            row(f"after {seconds * part // 5} s more, {serial} locks in all", state(pid))
