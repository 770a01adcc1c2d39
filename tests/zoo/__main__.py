"""usage: python -m zoo [SEED [SIGNALS_PER_WAY]]

Prints a row for each way of locking. Exits 1 if watching added a double run that docs/safety.md does not list, or if a
lock whose job had ended was neither freed nor reported.
"""

import os
import random
import sys
import tempfile
from collections import Counter
from pathlib import Path

from support import IN_GUEST
from support.processes import adopt_orphans

from zoo.trials import SETTLE, SIGNALS, WATCHERS, Cage, contend, trial
from zoo.ways import CONTENDERS, WAYS

ROW = "{:<42}{:>7}{:>11}{:>8}{:>8}{:>7}{:>7}{:>10}{:>7}  {}"


def signal_table(cage, chance, signals_per_way):
    print("Double runs for each watcher, how many of them watching added, and what became of the watched locks")
    print(ROW.format("way", "signals", *WATCHERS, "added", "freed", "reported", "STUCK", ""))
    total, faults = Counter(), 0
    for name, way in WAYS.items():
        if (way.needs == "systemd") != IN_GUEST or (way.needs and os.geteuid()):
            print(f"{name:<42}not run: it needs {way.needs or 'no guest'}")
            continue
        counts, added = Counter(signals=signals_per_way), set()
        for what in chance.sample(SIGNALS, signals_per_way):
            results = {watcher: trial(cage, way, what, watcher, chance.uniform(0, SETTLE)) for watcher in WATCHERS}
            for watcher, (double, fate) in results.items():
                counts.update({watcher: double, fate: 1})
                if double and not results["unwatched"][0]:
                    counts["added"] += 1
                    added.add(what)
        faults += len(added - set(way.unsafe)) + counts["STUCK"]
        total += counts
        print_row(name, counts, ", ".join(what + " (a known limit)" * (what in way.unsafe) for what in sorted(added)))
    print_row("all", total, "")
    return faults


def print_row(name, counts, note):
    columns = ("signals", *WATCHERS, "added", "freed", "reported", "STUCK")
    print(ROW.format(name, *(counts[column] for column in columns), note).rstrip(), flush=True)


def contention_table(cage, seconds):
    print("\nThree loops of a job that flocks its pid file")
    faults = 0
    for name, code in CONTENDERS.items():
        for work in (0.05, 0.001):
            results = {watcher: contend(cage, code, watcher, seconds, work) for watcher in WATCHERS[:2]}
            shown = "; ".join(f"{watcher}: {double} double in {runs}" for watcher, (runs, double) in results.items())
            print(f"{f'{name}, {work * 1000:.0f} ms of work':<46}{shown}", flush=True)
            faults += results["daemon"][1] + (not results["daemon"][0])
    return faults


def main(seed=1, signals_per_way=None):
    adopt_orphans()
    with tempfile.TemporaryDirectory(prefix="reaper-zoo-") as scratch:
        os.chmod(scratch, 0o755)
        cage = Cage(Path(scratch))
        faults = signal_table(cage, random.Random(seed), signals_per_way or len(SIGNALS))
        faults += 0 if IN_GUEST else contention_table(cage, 0.7 if signals_per_way else 10)
    print(f"\n{faults} faults")
    return bool(faults)


sys.exit(main(*map(int, sys.argv[1:])))
