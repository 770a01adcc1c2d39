"""Counts per watch, and their Prometheus text for node_exporter's textfile collector."""

import os
import re
from collections import Counter
from collections.abc import Iterable, Mapping

from reaper.findings import Action, Outcome
from reaper.linux import own_files, snapshots
from reaper.model import BLOCKS_NOBODY, Reason
from reaper.text import printable

_REAP_REASONS = (Reason.OWNER_EXITED, Reason.PID_REUSED, Reason.REBOOTED, Reason.EXPIRED)
_MAX_FILE = 2**22
METRICS = {
    "reaper_locks": ("gauge", "Locks at the last rescan, by state: why each is kept, or stale, or failed."),
    "reaper_long_held_locks": ("gauge", "Locks that have blocked others for longer than warn_after."),
    "reaper_oldest_lock_age_seconds": ("gauge", "The longest time since a lock that blocks others showed life."),
    "reaper_reaps_total": ("counter", "Locks removed, by reason."),
    "reaper_failures_total": ("counter", "Times that a lock could not be read or removed, or a hook failed."),
    "reaper_last_sweep_timestamp_seconds": ("gauge", "When the last complete rescan ended."),
    "reaper_paused": ("gauge", "1 if a PAUSE file stops reaping in the watch."),
    "reaper_blind_watches": ("gauge", "Watches that are missing, unreadable or hung."),
}


class Census:
    """The locks that one complete sweep left behind."""

    def __init__(self) -> None:
        self.states: Counter[str] = Counter()
        self.long_held = 0
        self.oldest = 0.0
        self.paused = False
        self.finished: float | None = None

    def count(self, outcomes: Iterable[Outcome]) -> None:
        for _, action, reason, judgement, _ in outcomes:
            if action is Action.REAPED or reason is Reason.CHANGED:
                continue
            kept = action is Action.KEPT and reason is not Reason.CLAIM_BUSY
            self.states[reason if kept else "stale" if judgement else "failed"] += 1
            if judgement and reason not in BLOCKS_NOBODY:
                self.long_held += judgement.is_long_held
                age = judgement.blocking if reason is Reason.HELD else judgement.evidence.age
                if age and age > self.oldest:
                    self.oldest = age


class Tally:
    """All that is counted of one watch."""

    def __init__(self) -> None:
        self.census = Census()
        self.reaps: Counter[str] = Counter(dict.fromkeys((*_REAP_REASONS, Reason.CLEARED), 0))
        self.failures = 0
        self.blind = ""  # why

    def count(self, outcomes: Iterable[Outcome]) -> None:
        for outcome in outcomes:
            if outcome.action is Action.REAPED:
                self.reaps[outcome.reason] += 1
            elif outcome.reason is Reason.ERROR:
                self.failures += 1


def _samples(tallies: Mapping[str, Tally], hook_failures: int) -> dict[str, float]:
    samples: dict[str, float] = {"reaper_blind_watches": sum(bool(tally.blind) for tally in tallies.values())}
    samples["reaper_failures_total"] = hook_failures + sum(tally.failures for tally in tallies.values())
    for path, tally in tallies.items():
        watch = 'watch="{}"'.format(printable(path).replace("\\", "\\\\").replace('"', '\\"'))
        census = tally.census
        for state, count in {"stale": 0, "failed": 0, **census.states}.items():
            samples[f'reaper_locks{{{watch},state="{state}"}}'] = count
        for reason, count in tally.reaps.items():
            samples[f'reaper_reaps_total{{{watch},reason="{reason}"}}'] = count
        samples[f"reaper_long_held_locks{{{watch}}}"] = census.long_held
        samples[f"reaper_oldest_lock_age_seconds{{{watch}}}"] = round(census.oldest, 3)
        samples[f"reaper_paused{{{watch}}}"] = int(census.paused)
        if census.finished:
            samples[f"reaper_last_sweep_timestamp_seconds{{{watch}}}"] = round(census.finished, 3)
    return samples


class MetricsFile:
    def __init__(self, path: str) -> None:
        self.path = path
        self._earlier: dict[str, int] | None = None

    def write(self, tallies: Mapping[str, Tally], hook_failures: int) -> None:
        directory, name = os.path.split(self.path)
        fd = os.open(directory, os.O_PATH | os.O_DIRECTORY)
        try:
            if self._earlier is None:
                self._earlier = _counters_in(fd, name)
            samples, lines = _samples(tallies, hook_failures), []
            for metric, (kind, meaning) in METRICS.items():
                lines += [f"# HELP {metric} {meaning}", f"# TYPE {metric} {kind}"]
                own = (series for series in samples if series.partition("{")[0] == metric)
                lines += [f"{series} {samples[series] + self._earlier.get(series, 0)}" for series in own]
            own_files.replace_file(fd, name, "\n".join([*lines, ""]).encode())
        finally:
            os.close(fd)


def _counters_in(dir_fd: int, name: str) -> dict[str, int]:
    """Counters go on from the last file, or they would mean nothing under cron."""
    try:
        text = snapshots.take(dir_fd, name, snapshots.single_link, limit=_MAX_FILE).content.decode(errors="replace")
    except FileNotFoundError:
        return {}
    return {series: int(count) for series, count in re.findall(r"(?m)^(reaper_\w+_total\b.*) ([0-9]{1,18})$", text)}
