"""usage: soak.py RECOVERIES

Three daemons, stopped and killed at random, against jobs that crash while they hold a lock. Exits 1 unless no live lock
was removed, no two jobs were inside at once, every crash has its reap on the record, no daemon ended by itself, and
nothing is left behind. Some of the zoo's jobs run beside them, and their work outlives its script.
"""

import os
import random
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from support import REAPER, ROOT, hide_the_machines_run, logged_reaps, put, reaper, until
from support.processes import start_to_die_with_us
from zoo.ways import WAYS

LAYOUTS, LOCKS_PER_LAYOUT, JOBS_PER_LOCK, DAEMONS = ("pid", "dir", "metadata"), 16, 2, 3
LONG_FREEZE = 11  # long enough to be fenced
PUT_BACK, FLOCKED = "was being removed", "it will never be reaped"
STUCK = 120  # seconds in which one of the locks is not recovered


ZOO_WAYS = ("noclobber", "mkdir", "hard link", "symlink")  # those that let only one in when several try at once
# The script leads the group. A parent's PID would be a stranger's once the script had ended.
ORPHANED_WORK = """use Fcntl ":flock"; my ($lock, $scratch) = @ARGV;
open WITNESS, ">>$scratch/" . ($lock =~ s,.*/,,r) . ".witness"; open LOG, ">>$scratch/witness.log";
syswrite LOG, "double-run $lock $$\\n" unless flock WITNESS, LOCK_EX | LOCK_NB;
syswrite LOG, "crashed $lock " . getpgrp() . "\\n"; kill KILL => getpgrp; select undef, undef, undef, 0.15;
"""


def zoo_jobs(scratch, locks):
    work = put(scratch / "work", ORPHANED_WORK)
    loop = f'until [ -e {scratch}/stop ]; do setsid sh -c "$0"; sleep 0.1; done'
    for way in ZOO_WAYS:
        lock = locks / f"zoo-{way.replace(' ', '-')}.lock"
        environment = os.environ | {"L": str(lock), "W": f"perl {work} {lock} {scratch}"}
        yield start_to_die_with_us(["sh", "-c", loop, WAYS[way].code], env=environment, stderr=subprocess.DEVNULL)


def status_of(locks):
    status = reaper("status", "-w", locks, "--shared", "false")
    return f"{status.stdout}{status.stderr}{sorted(os.listdir(locks))}"


def soak(scratch, recoveries):
    locks, witness, chance = scratch / "locks", put(scratch / "witness.log"), random.Random(1)
    locks.mkdir()
    logging_to_stderr = os.environ | {"PYTHONPATH": str(ROOT / "tests/support/without_journal")}
    logs = []
    # Daemons keep starting, and one that met a half-edited checkout would exit.
    code = shutil.copytree(ROOT / "reaper", scratch / "code/reaper").parent

    def start(*flags):
        command = [*REAPER, "-w", locks, "--shared", "false", *flags]
        logs.append(scratch / f"daemon-{len(logs)}.log")
        with logs[-1].open("a") as log:
            daemon = start_to_die_with_us(command, stderr=log, stdout=log, env=logging_to_stderr, cwd=code)
        daemon.log = logs[-1]
        return daemon

    def check(daemon, expected):
        assert daemon.poll() == expected, f"a daemon exited {daemon.poll()}: {daemon.log.read_text()[-3000:]}"

    subprocess.run(["gcc", "-O", "-o", scratch / "contender", ROOT / "tests/support/contender.c"], check=True)
    daemons = [start("--interval", "1s") for _ in range(DAEMONS)]
    contests = [f"{kind}:{locks}/{kind}-{number}.lock" for kind in LAYOUTS for number in range(LOCKS_PER_LAYOUT)]
    contender = start_to_die_with_us([scratch / "contender", scratch, "0.02", *contests * JOBS_PER_LOCK])
    jobs = [contender, *zoo_jobs(scratch, locks)]
    done, thaw_at, began = Counter(), {}, time.monotonic()
    try:
        with witness.open() as news:
            last_crash, line, crashes_at_last_kill = {}, "", 0
            while done["crashes"] < recoveries:
                time.sleep(chance.uniform(0, 0.2))
                now, index, roll = time.monotonic(), chance.randrange(DAEMONS), chance.random()
                *lines, line = (line + news.read()).split("\n")
                for event, lock, pid in map(str.split, lines):
                    assert event == "crashed", f"{event} {lock} {pid}"
                    done["crashes"], last_crash[lock] = done["crashes"] + 1, now
                assert now - max(last_crash.values(), default=began) < 60, "no lock has been recovered for a minute"
                assert now - min(last_crash.values(), default=began) < STUCK, status_of(locks)
                for daemon in daemons:
                    check(daemon, None)
                for frozen in [frozen for frozen, when in thaw_at.items() if when < now]:
                    daemons[frozen].send_signal(signal.SIGCONT)
                    del thaw_at[frozen]
                if index in thaw_at:
                    continue
                if roll < 0.12:
                    if done["crashes"] == crashes_at_last_kill:
                        continue  # on a busy machine, every daemon would be killed before it had started
                    crashes_at_last_kill = done["crashes"]
                    daemons[index].kill()
                    daemons[index].wait()
                    check(daemons[index], -signal.SIGKILL)
                    daemons[index] = start("--interval", "1s")
                    done["kills"] += 1
                elif roll < 0.6:
                    daemons[index].send_signal(signal.SIGSTOP)
                    thaw_at[index] = now + (LONG_FREEZE if roll > 0.595 else chance.uniform(0, 0.2))
                    done["freezes"] += 1
        put(scratch / "stop")
        until(lambda: all(job.poll() is not None for job in jobs))
        for daemon in daemons:
            check(daemon, None)
    finally:
        put(scratch / "stop")
        for process in daemons + jobs:
            process.kill()
            process.wait()
    took, untidy = time.monotonic() - began, False
    try:
        until(lambda: start("--once", "--quiet").wait() == 0 and not os.listdir(locks))
    except AssertionError:
        untidy = True
        print(f"--once fails, or leaves files behind:\n{status_of(locks)}")

    events = [line.split() for line in witness.read_text().splitlines()]
    reaps, said = {}, Counter()
    for log in logs:
        text = log.read_text()
        reaps.update({reap["ID"]: (reap["LOCK"], reap.get("OWNER_PID")) for reap in logged_reaps(text)})
        said.update({words: text.count(words) for words in (PUT_BACK, FLOCKED, "Traceback", "REAPER_RECOVERED")})
    reaped = Counter(reaps.values())
    crashed = Counter((lock, pid) for event, lock, pid in events if event == "crashed")
    faults = {
        "live locks removed": sum(event not in ("crashed", "double-run") for event, *_ in events),
        "double runs": sum(event == "double-run" for event, *_ in events),
        "reaps not logged": sum((crashed - reaped).values()),
        "reaps without a crash": sum((reaped - crashed).values()),
        "locks put back": said[PUT_BACK],
        "locks taken for flock files": said[FLOCKED],
        "tracebacks": said["Traceback"],
    }
    print(f"{sum(crashed.values())} recoveries in {took:.0f} s")
    print(f"{done['kills']} daemons killed, {done['freezes']} frozen")
    print(f"{said['REAPER_RECOVERED']} reaps finished for another daemon")
    print(", ".join(f"{count} {fault}" for fault, count in faults.items()))
    return untidy or any(faults.values())


if __name__ == "__main__":
    hide_the_machines_run()
    directory = Path(tempfile.mkdtemp(prefix="reaper-soak-"))
    print(f"If it fails, each daemon's standard error stays in {directory}", flush=True)
    if soak(directory, int(sys.argv[1])):
        sys.exit(1)
    shutil.rmtree(directory)
