"""usage: soak.py RECOVERIES

Three daemons, stopped and killed at random, against jobs that crash while they hold a lock. Exits 1 unless no live lock
was removed, no two jobs were inside at once, every crash has its reap on the record, and nothing is left behind.
"""

import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from support import REAPER, ROOT, logged_reaps, put, until
from support.processes import DIES_WITH_ITS_PARENT

LAYOUTS, JOBS_PER_LOCK, DAEMONS = ("pid", "dir", "metadata"), 4, 3
LONG_FREEZE = 11  # long enough to be fenced


def last_traceback(scratch):
    return (scratch / "daemons.log").read_text().rpartition("Traceback")[2][:3000]


def soak(scratch, recoveries):
    locks, witness, chance = scratch / "locks", put(scratch / "witness.log"), random.Random(1)
    locks.mkdir()
    log = (scratch / "daemons.log").open("a")
    logging_to_stderr = os.environ | {"PYTHONPATH": str(ROOT / "tests/support/without_journal")}

    def start(*flags):
        command = [*REAPER, "-w", locks, "--shared", "false", *flags]
        return subprocess.Popen([*DIES_WITH_ITS_PARENT, *command], stderr=log, stdout=log, env=logging_to_stderr)

    contender = [*DIES_WITH_ITS_PARENT, sys.executable, "-S", ROOT / "tests/support/contender.py"]
    daemons = [start("--interval", "1s") for _ in range(DAEMONS)]
    jobs = [
        subprocess.Popen([*contender, locks / f"{kind}.lock", kind, scratch, "0.002"])
        for kind in LAYOUTS * JOBS_PER_LOCK
    ]
    done, thaw_at, began = Counter(), {}, time.monotonic()
    try:
        with witness.open() as news:
            last_news = began
            while done["crashes"] < recoveries:
                time.sleep(chance.uniform(0, 0.2))
                now, index, roll = time.monotonic(), chance.randrange(DAEMONS), chance.random()
                if crashes := news.read().count("crashed"):
                    done["crashes"], last_news = done["crashes"] + crashes, now
                assert now - last_news < 60, "no lock has been recovered for a minute"
                assert daemons[index].poll() is None, (
                    f"a daemon exited {daemons[index].poll()}: {last_traceback(scratch)}"
                )
                for frozen in [frozen for frozen, when in thaw_at.items() if when < now]:
                    daemons[frozen].send_signal(signal.SIGCONT)
                    del thaw_at[frozen]
                if index in thaw_at:
                    continue
                if roll < 0.12:
                    daemons[index].kill()
                    daemons[index].wait()
                    daemons[index] = start("--interval", "1s")
                    done["kills"] += 1
                elif roll < 0.6:
                    daemons[index].send_signal(signal.SIGSTOP)
                    thaw_at[index] = now + (LONG_FREEZE if roll > 0.595 else chance.uniform(0, 0.2))
                    done["freezes"] += 1
        put(scratch / "stop")
        until(lambda: all(job.poll() is not None for job in jobs))
    finally:
        put(scratch / "stop")
        for process in daemons + jobs:
            process.kill()
            process.wait()
    start("--once", "--quiet").wait()
    log.close()

    events = [line.split() for line in witness.read_text().splitlines()]
    text = (scratch / "daemons.log").read_text()
    reaped = Counter({reap["ID"]: (reap["LOCK"], reap.get("OWNER_PID")) for reap in logged_reaps(text)}.values())
    crashed = Counter((lock, pid) for event, lock, pid in events if event == "crashed")
    faults = {
        "live locks removed": sum(event not in ("crashed", "double-run") for event, *_ in events),
        "double runs": sum(event == "double-run" for event, *_ in events),
        "reaps not logged": (crashed - reaped).total(),
        "reaps without a crash": (reaped - crashed).total(),
        "locks put back": text.count("changed while it was being removed"),
        "entries left behind": len(os.listdir(locks)),
        "tracebacks": text.count("Traceback"),
    }
    print(f"{crashed.total()} recoveries in {time.monotonic() - began:.0f} s")
    print(f"{done['kills']} daemons killed, {done['freezes']} frozen")
    print(f"{text.count('REAPER_RECOVERED')} reaps finished for another daemon")
    print(", ".join(f"{count} {fault}" for fault, count in faults.items()))
    return any(faults.values())


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="reaper-soak-") as directory:
        sys.exit(soak(Path(directory), int(sys.argv[1])))
