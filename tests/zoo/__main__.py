"""usage: python -m zoo [SEED [SIGNALS_PER_WAY]]

Prints a row for each way of locking. Under the daemon, it is a fault if watching adds a double run, or if a lock whose
job has ended is not freed. Without the process events, it is one if watching adds a double run that docs/safety.md
does not list, or if such a lock is neither freed nor reported. Exits 1 after a fault.
"""

import os
import random
import sys
import tempfile
from collections import Counter
from pathlib import Path

from support import IN_GUEST, hide_the_machines_run
from support.processes import adopt_orphans

from zoo.trials import HAS_EVENTS, SETTLE, SIGNALS, WATCHERS, Cage, contend, trial
from zoo.ways import CONTENDERS, WAYS

ROW = "{:<42}{:>8}{:>10}" + "{:>9}{:>6}{:>6}{:>9}{:>6}" * 2 + "  {}"
COLUMNS = ("added", "freed", "kept", "reported", "STUCK")


def signal_table(cage, chance, signals_per_way):
    print("The double runs unwatched. Then for the daemon and for --once: the double runs that watching added, and")
    print("whether the lock of an ended job was freed, kept for another job's process, otherwise reported, or neither.")
    print(ROW.format("way", "signals", "unwatched", *COLUMNS * 2, ""))
    total, faults = Counter(), 0
    for name, way in WAYS.items():
        if not can_run(way):
            print(f"{name:<42}not run: it needs {'no guest' if IN_GUEST else way.needs}")
            continue
        counts, notes = Counter(signals=signals_per_way), []
        for what in chance.sample(SIGNALS, signals_per_way):
            # A helper that wrongly keeps the lock would also hide a double run, so some trials have none.
            pause, helpers = chance.uniform(0, SETTLE), chance.choice([0, 3])
            results = {watcher: trial(cage, way, what, watcher, pause, helpers) for watcher in WATCHERS}
            is_double_anyway, _ = results.pop("unwatched")
            counts["unwatched"] += is_double_anyway
            for watcher, (is_double, fate) in results.items():
                is_added = is_double and not is_double_anyway
                counts.update({(watcher, "added"): is_added, (watcher, fate): 1})
                if is_a_fault(way, watcher, is_added, fate):
                    notes.append(f"FAULT: {watcher}, {what}")
        faults += len(notes)
        total += counts
        print_row(name, counts, "; ".join(notes))
    print_row("all", total, "")
    return faults


def can_run(way):
    if IN_GUEST:
        return way.needs == "systemd" or way.also_in_the_guest
    return not way.needs or (way.needs == "root" and os.geteuid() == 0)


def is_a_fault(way, watcher, is_added, fate):
    if watcher == "daemon" and HAS_EVENTS:
        return is_added or fate != "freed"
    return (is_added and not way.needs_the_events) or fate == "STUCK"


def print_row(name, counts, note):
    watched = (counts[watcher, column] for watcher in WATCHERS[1:] for column in COLUMNS)
    print(ROW.format(name, counts["signals"], counts["unwatched"], *watched, note).rstrip(), flush=True)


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
    if not IN_GUEST:
        hide_the_machines_run()
    with tempfile.TemporaryDirectory(prefix="reaper-zoo-") as scratch:
        os.chmod(scratch, 0o755)
        cage = Cage(Path(scratch))
        faults = signal_table(cage, random.Random(seed), signals_per_way or len(SIGNALS))
        faults += 0 if IN_GUEST else contention_table(cage, 0.7 if signals_per_way else 10)
    print(f"\n{faults} faults")
    return bool(faults)


sys.exit(main(*map(int, sys.argv[1:])))
