"""`reaper --once` and `reaper run`, against their peers."""

import json
import os
import subprocess
import sys
import time
from collections import defaultdict
from pathlib import Path
from statistics import median

from harness import BOTH, IS_ROOT, dead_pids, fill, in_turn, journald, owners, row, status_of, timed

ROUNDS = 10  # one run can differ from the next by a tenth, which is the difference that we look for
BASH_LOOP = 'for f in "$1"/*.lock; do read -r pid < "$f"; kill -0 "$pid" 2>/dev/null || rm "$f"; done'
BARE_LOOP = """
import os, sys
os.chdir(sys.argv[1])
for name in os.listdir():
    fd = os.open(name, os.O_RDONLY); pid = int(os.read(fd, 99)); os.close(fd)
    try: os.kill(pid, 0)
    except ProcessLookupError: os.unlink(name)
"""
# The same, with every call that a safe look and a safe removal need, and still no logic.
SAFE_LOOP = """
import fcntl, os, sys
os.chdir(sys.argv[1]); names = os.listdir(); os.mkdir("slot"); seen = {}; query = b"\\1" + bytes(31)
def look(name):
    fd = os.open(name, os.O_RDONLY); os.fstat(fd); return fd, os.read(fd, 99)
for name in names:
    pin, content = look(name); pid = int(content)
    if pid not in seen:
        try: os.close(os.pidfd_open(pid)); os.close(look(f"/proc/{pid}/stat")[0]); seen[pid] = True
        except ProcessLookupError: seen[pid] = False
    if not seen[pid]:
        fd = look(name)[0]; fcntl.fcntl(fd, fcntl.F_OFD_GETLK, query); fcntl.flock(fd, 6); os.close(fd)
        os.rename(name, "slot/x"); os.close(look("slot/x")[0]); os.write(2, content); os.unlink("slot/x")
    os.close(pin)
os.rmdir("slot")
"""


def once(locks, reaper):
    return [reaper, "--once", "--quiet", "--watch", locks]


def side_by_side(label, arguments):
    """Return the same command for this code and for the release, by the names of their rows."""
    return {f"{name} {label}": [reaper, *arguments] for name, reaper in BOTH.items()}


def median_times(commands, rounds):
    times = defaultdict(list)
    for name, command in in_turn(commands, rounds):
        times[name].append(timed(command))
    return {name: median(measured) for name, measured in times.items()}


def contestants(scratch, locks):
    (scratch / "tmpfiles.conf").write_text(f"d {locks} - - - m:1h\n")
    return {
        "find -mmin -delete": ["find", locks, "-name", "*.lock", "-mmin", "+60", "-delete"],
        "systemd-tmpfiles --clean": ["systemd-tmpfiles", "--clean", scratch / "tmpfiles.conf"],
        "bash loop": ["bash", "-c", BASH_LOOP, "bash", locks],
        "bare Python loop": [sys.executable, "-c", BARE_LOOP, locks],
        "bare Python loop of the safe calls": [sys.executable, "-c", SAFE_LOOP, locks],
        **{f"{name} --once": once(locks, reaper) for name, reaper in BOTH.items()},
    }


def compare(commands, locks, count, pids, baseline, slow=(), flushed=False):
    times, removed = {name: [] for name in commands}, dict.fromkeys(commands, 0)
    for name, command in in_turn(commands, ROUNDS):
        if name in slow and times[name]:
            continue
        if not locks.exists() or len(os.listdir(locks)) != count:
            fill(locks, count, pids or dead_pids(count), flushed)
        times[name].append(timed(command))
        removed[name] = count - len(os.listdir(locks))
    for name, measured in times.items():
        ratio = median(measured) / median(times[baseline])
        row(name, f"{median(measured):7.3f} s  {ratio:6.2f} x {baseline}, removed {removed[name]}")


def sweeps(scratch):
    locks, count = scratch / "locks", 20_000
    commands = contestants(scratch, locks)
    print(f"{count} stale locks, each with a PID of its own; entries go to standard error")
    compare(commands, locks, count, None, "find -mmin -delete", slow=["bash loop"])
    few = {name: command for name, command in commands.items() if name.startswith(("find", *BOTH))}
    for flushed in (False, True) if IS_ROOT else ():
        print(f"the same{', flushed to the disk' * flushed}, with a real journald")
        with journald():
            compare(few, locks, count, None, "find -mmin -delete", flushed=flushed)
    print("the same, flushed to the disk; entries go to standard error")
    compare(few, locks, count, None, "find -mmin -delete", flushed=True)
    for distinct in (1, 1000, 10_000):
        print(f"{count} live locks of {distinct} processes")
        with owners(distinct) as pids:
            fill(locks, count, pids)
            compare(commands, locks, count, pids, "bash loop")


def startup(scratch):
    locks, config = scratch / "locks", scratch / "reaper.yaml"
    config.write_text(f"watch: [{locks}]\n")
    job_lock = scratch / "job.lock"
    uses = {
        "--once -w, 10 live locks": ["--once", "--quiet", "--watch", locks],
        "--once -c, 10 live locks": ["--once", "-c", config],
        "run -- true": ["run", "--lock", job_lock, "--", "true"],
    }
    commands = {"python -c pass": [sys.executable, "-c", "pass"]}
    for use, arguments in uses.items():
        commands |= side_by_side(use, arguments)
    print("what cron pays each minute")
    with owners(10) as pids, journald():
        fill(locks, 10, pids)
        medians = median_times(commands, rounds=60)
        for name, seconds in medians.items():
            row(name, f"{seconds * 1000:7.1f} ms {seconds / medians['python -c pass']:6.2f} x python -c pass")
        for name, reaper in BOTH.items():
            row(f"{name} run: wrapper and keeper", memory_of_a_run(reaper, job_lock))


def memory_of_a_run(reaper, lock):
    with subprocess.Popen([reaper, "run", "--lock", lock, "--", "sleep", "2"]) as wrapper:
        time.sleep(1)
        pids = wrapper.pid, json.loads(lock.read_text())["keeper_pid"]
        shares = (Path(f"/proc/{pid}/smaps_rollup").read_text().partition("\nPss:")[2].split()[0] for pid in pids)
        resident = " and ".join(f"{status_of(pid, 'VmRSS') / 1024:.0f}" for pid in pids)
        return f"{resident} MB resident, {sum(map(int, shares)) / 1024:.0f} MB together (PSS)"


def scale(scratch):
    print("growth, on tmpfs")
    with owners(1) as live:
        for kind, pids in (("live", live), ("stale", dead_pids(20_000))):
            for count in (10_000, 100_000):
                runs = defaultdict(list)
                for name, reaper in in_turn(BOTH, ROUNDS):
                    runs[name].append(time_and_memory(reaper, scratch / "locks", count, pids))
                for name, measured in runs.items():
                    took, megabytes = map(median, zip(*measured))
                    cost = f"{took:7.3f} s  {took / count * 1e6:5.0f} us a lock, {megabytes:.1f} MB"
                    row(f"{name}, {count} {kind} locks", cost)


def time_and_memory(reaper, locks, count, pids):
    """From a small parent, since a child's peak memory begins at that of its parent."""
    peak = "import os, sys; print(os.wait4(os.posix_spawn(sys.argv[1], sys.argv[1:], os.environ), 0)[2].ru_maxrss)"
    fill(locks, count, pids)
    began = time.perf_counter()
    kilobytes = subprocess.check_output([sys.executable, "-c", peak, *once(locks, reaper)], stderr=subprocess.DEVNULL)
    return time.perf_counter() - began, int(kilobytes) / 1024


def scan(scratch):
    endings = (".php", ".js", ".json", ".jpg", ".md", ".html", ".css", ".py", ".log", "")
    for size in (100, 10):
        print(f"a tree of a million files, {size} in each directory, with 100 locks and 1,000 near misses")
        top = scratch / str(size)
        for number in range(1_000_000):
            directory = f"{top}/{number // 10_000}/{number // size}"
            if number % size == 0:
                os.makedirs(directory)
            name = "job.lock" if number % 10_000 == 1 else f"{'block' if number % 1000 == 2 else 'file'}-{number}"
            os.mknod(f"{directory}/{name}{endings[number % 10] * (name != 'job.lock')}")
        commands = {"find -xdev -name": ["find", top, "-xdev", "-name", "*.lock"]}
        commands |= side_by_side("scan", ["scan", top])
        medians = median_times(commands, rounds=5)
        for name, seconds in medians.items():
            row(name, f"{seconds:7.2f} s  {seconds / medians['find -xdev -name']:6.2f} x find")
        subprocess.run(["rm", "-r", top], check=True)


def cron(scratch):
    print("reaper cron on 1,000 jobs, each with a schedule and a script of 100 lines of its own")
    guards = ("exec 9>$L; flock -n 9 || exit", "[ -e $L ] && exit; echo $$ > $L; trap 'rm $L' EXIT", "true")
    work = 'if [ -d "$D/in" ]; then\n  rsync -a "$D/in/" /srv/out >> "$D/log"\nfi\n# the next part\n' * 24
    lines = []
    for number in range(1000):
        script = scratch / f"job{number}.sh"
        script.write_text(f"#!/bin/sh\nD=/srv/{number}\nL={scratch}/{number}.lock\n{guards[number % 3]}\n{work}")
        if number % 10 == 0:
            (scratch / f"{number}.lock").touch()
        days = ("* * *", "* * 1-5", f"{number % 28 + 1} * *")[number % 7 % 3]
        lines.append(f"{number % 60} {number % 24} {days} root nice sh {script} > /dev/null\n")
    (scratch / "table").write_text("".join(lines))
    for words in (["cron"], ["cron", "--suggest"]):
        commands = side_by_side(" ".join(words), [*words, scratch / "table"])
        for name, seconds in median_times(commands, rounds=5).items():
            row(name, f"{seconds:7.2f} s")
