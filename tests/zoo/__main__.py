"""usage: python -m zoo [SEED [SIGNALS_PER_WAY]]

Prints a row for each way of locking, first on a host without audit sessions and then on one with them. It is a fault if
watching adds a double run. Under the daemon it is one if a lock whose job has ended is not freed, and without the
process events if such a lock is neither freed nor reported. Exits 1 after a fault.

With SIGNALS_PER_WAY, there is only the first table, and no signal is delayed.
"""

import os
import random
import sys
import tempfile
from collections import Counter
from pathlib import Path

from support import IN_GUEST, hide_the_machines_run
from support.processes import adopt_orphans, forget_how_we_were_started

from zoo import decoys
from zoo.trials import HAS_EVENTS, NEW_AUDIT_SESSION, SETTLE, SIGNALS, WATCHERS, Cage, contend, trial
from zoo.ways import CONTENDERS, WAYS

ROW = "{:<42}{:>8}{:>10}" + "{:>9}{:>6}{:>6}{:>9}{:>6}" * 2 + "  {}"
COLUMNS = ("added", "freed", "kept", "reported", "STUCK")
DELAY = 1.5  # seconds, by when a daemon looks as if its script had meant to leave it


def rows(with_delays):
    for name, way in WAYS.items():
        yield name, way, 0
        if way.daemonises and with_delays:
            yield f"{name}, later", way, DELAY


def signal_table(cage, chance, signals_per_way, unwatched):
    """`unwatched` remembers which cases run twice without any reaper."""
    print(ROW.format("way", "signals", "unwatched", *COLUMNS * 2, ""))
    total, faults = Counter(), 0
    for name, way, delay in rows(with_delays=signals_per_way is None):
        if not can_run(way):
            print(f"{name:<42}not run: it needs {'no guest' if IN_GUEST else way.needs}")
            continue
        counts, notes = Counter(), []
        for what in chance.sample(SIGNALS, signals_per_way or len(SIGNALS)):
            # A helper that wrongly keeps the lock would also hide a double run, so some trials have none.
            pause, helpers = chance.uniform(0, SETTLE), chance.choice([0, 3])
            if (way, what) not in unwatched:
                unwatched[way, what], _ = trial(cage, way, what, "unwatched", pause, helpers)
            counts.update(signals=1, unwatched=unwatched[way, what])
            for watcher in WATCHERS[1:]:
                is_double, fate = trial(cage, way, what, watcher, pause, helpers, delay)
                is_added = is_double and not unwatched[way, what]
                counts.update({(watcher, "added"): is_added, (watcher, fate): 1})
                if is_added or is_wrongly_kept(watcher, fate):
                    notes.append(f"FAULT: {watcher}, {what}")
        faults += len(notes)
        total += counts
        print_row(name, counts, "; ".join(notes))
    print_row("all", total, "")
    return faults


def signal_tables(cage, chance, signals_per_way):
    print("The double runs unwatched. Then for the daemon and for --once: the double runs that watching added, and")
    print("whether the lock of an ended job was freed, kept for another job's process, otherwise reported, or neither.")
    unwatched = {}
    faults = signal_table(cage, chance, signals_per_way, unwatched)
    if os.geteuid() == 0 and not (signals_per_way or IN_GUEST):
        print("\nWith an audit session for each job")
        cage.before_each_job = NEW_AUDIT_SESSION
        faults += signal_table(cage, chance, signals_per_way, unwatched)
    return faults


def can_run(way):
    if IN_GUEST:
        return way.needs == "systemd" or way.also_in_the_guest
    return not way.needs or (way.needs == "root" and os.geteuid() == 0)


def is_wrongly_kept(watcher, fate):
    return fate != "freed" if watcher == "daemon" and HAS_EVENTS else fate == "STUCK"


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


def decoy_table(cage):
    print("\nFiles that only look like a crashed job's lock")
    faults = 0
    for decoy in decoys.DECOYS:
        stays = decoys.stays(cage, decoy)
        print(f"{decoy.__name__.replace('_', ' '):<60}{'stays' if stays else 'FAULT: removed'}", flush=True)
        faults += not stays
    return faults


def main(seed=1, signals_per_way=None):
    forget_how_we_were_started()
    adopt_orphans()
    if not IN_GUEST:
        hide_the_machines_run()
    with tempfile.TemporaryDirectory(prefix="reaper-zoo-") as scratch:
        os.chmod(scratch, 0o755)
        cage = Cage(Path(scratch))
        faults = signal_tables(cage, random.Random(seed), signals_per_way)
        if not IN_GUEST:
            faults += contention_table(cage, 0.7 if signals_per_way else 10)
        if HAS_EVENTS and not IN_GUEST:
            faults += decoy_table(cage)
    print(f"\n{faults} faults")
    return bool(faults)


sys.exit(main(*map(int, sys.argv[1:])))
