"""Prometheus metrics, for node_exporter's textfile collector."""

from __future__ import annotations

import errno
import fcntl
import os
import re
import time
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress

from reaper.linux import snapshots
from reaper.model import Reason
from reaper.state import writing
from reaper.status.problems import ProblemKind
from reaper.status.watch_status import REAP_REASONS, WatchStatus
from reaper.text import printable

_MAX_FILE = 2**22
_SIGNED = "# Written by the reaper of "
_MAX_FORMER = 5000  # counters of watches that have gone
_IN_USE_FOR = 600.0
_MAX_SERIES = 1000  # of jobs or of hosts, in one watch
METRICS = {
    "reaper_locks": ("gauge", "Locks at the last sweep, by state: why each is kept, or stale, or failed."),
    "reaper_long_held_locks": (
        "gauge",
        "Locks that stay past warn_after or their ttl, or that only another process keeps.",
    ),
    "reaper_stuck_locks": ("gauge", "Long-held locks that the reaper will never free, and STOP files."),
    "reaper_oldest_lock_age_seconds": ("gauge", "The longest time since a lock that blocks others showed life."),
    "reaper_reaps_total": ("counter", "Locks removed, by reason."),
    "reaper_failures_total": ("counter", "Times that a lock could not be read or removed, or a hook failed."),
    "reaper_last_sweep_timestamp_seconds": ("gauge", "When the last complete sweep ended."),
    "reaper_paused": ("gauge", "1 if reaping is paused in the watch, or for one of its locks."),
    "reaper_job_overdue": ("gauge", "1 if a job has not succeeded as often as it is expected to."),
    "reaper_job_last_success_timestamp_seconds": ("gauge", "When a job last succeeded."),
    "reaper_silent_host_locks": ("gauge", "Locks of a host whose reaper has been silent for 10 minutes."),
    "reaper_blind_watches": ("gauge", "Watches that are missing, unreadable or hung."),
}


def _label(name: str, path: str) -> str:
    return '{}="{}"'.format(name, printable(path).replace("\\", "\\\\").replace('"', '\\"'))


def measure(watches: Collection[WatchStatus], hook_failures: int) -> dict[str, float]:
    values: dict[str, float] = {
        "reaper_blind_watches": sum(bool(watch.unreadable) for watch in watches),
        "reaper_failures_total": hook_failures + sum(watch.removals.by_reason[Reason.ERROR] for watch in watches),
    }
    for watch in watches:
        values.update(_series_of(watch))
    return values


def _series_of(watch: WatchStatus) -> Iterator[tuple[str, float]]:
    label = _label("watch", watch.path)
    for state, count in {"stale": 0, "failed": 0, **watch.locks.by_state}.items():
        yield f'reaper_locks{{{label},state="{state}"}}', count
    for reason in REAP_REASONS:
        yield f'reaper_reaps_total{{{label},reason="{reason}"}}', watch.removals.by_reason[reason]
    yield f"reaper_long_held_locks{{{label}}}", watch.locks.long_held
    yield f"reaper_stuck_locks{{{label}}}", watch.locks.stuck + watch.count(ProblemKind.STOP_FILE)
    yield f"reaper_oldest_lock_age_seconds{{{label}}}", round(watch.locks.oldest, 3)
    yield f"reaper_paused{{{label}}}", min(watch.count(ProblemKind.PAUSED_WATCH, ProblemKind.PAUSED_LOCK), 1)
    for host in [host for host in watch.hosts if host.is_silent_with_locks][:_MAX_SERIES]:
        yield f"reaper_silent_host_locks{{{label},{_label('host', host.name)}}}", host.locks
    jobs = [job for job in watch.jobs if not (job.is_unscheduled or job.lacks_a_daemon)]
    for job in sorted(jobs, key=lambda job: not job.is_overdue)[:_MAX_SERIES]:
        labels = f"{label},{_label('lock', job.path)}"
        yield f"reaper_job_overdue{{{labels}}}", int(job.is_overdue)
        if job.record.last_success:
            yield f"reaper_job_last_success_timestamp_seconds{{{labels}}}", round(job.record.last_success, 3)
    if watch.swept_at:
        yield f"reaper_last_sweep_timestamp_seconds{{{label}}}", round(watch.swept_at, 3)


class MetricsFile:
    """Counters go on from what the file holds, so they last through cron's runs, reloads and `reaper clear`."""

    def __init__(self, path: str, config_file: str | None) -> None:
        self.path = path
        self._signature = f"{_SIGNED}uid {os.geteuid()} with {printable(config_file or 'no config file')}"
        self._counted: dict[str, float] = {}

    def write(self, values: Mapping[str, float]) -> None:
        self._update(values, is_whole=True)

    def add(self, values: Mapping[str, float]) -> None:
        """To the counters of another reaper's file, if there is one."""
        if os.path.lexists(self.path):
            self._update(values, is_whole=False)

    def _update(self, values: Mapping[str, float], is_whole: bool) -> None:
        directory, name = os.path.split(self.path)
        fd = os.open(directory, os.O_RDONLY | os.O_DIRECTORY)
        try:
            _lock_briefly(fd)
            head, age = _head_of(fd, name)
            if is_whole and head.startswith(_SIGNED) and head != self._signature and age < _IN_USE_FOR:
                other = head.removeprefix(_SIGNED)
                raise OSError(errno.EBUSY, f"the reaper of {other} writes this file; give each its own metrics_file")
            counters = {series: value for series, value in values.items() if _is_a_counter(series)}
            merged = self._merged(_series_in(fd, name), values if is_whole else None, counters)
            first_line = self._signature if is_whole or not head.startswith(_SIGNED) else head
            lines = [first_line, *_lines_of(merged, _label_among_twins(fd, name)), ""]
            writing.replace_file(fd, name, "\n".join(lines).encode())
            self._counted = counters
        finally:
            os.close(fd)

    def _merged(
        self, earlier: dict[str, float], values: Mapping[str, float] | None, counters: dict[str, float]
    ) -> dict[str, float]:
        """Without `values`, the earlier gauges stay."""
        merged = dict(earlier if values is None else values)
        gone = [series for series in earlier if _is_a_counter(series) and series not in merged and earlier[series]]
        merged.update((series, earlier[series]) for series in gone[:_MAX_FORMER])
        for series, count in counters.items():
            counted = self._counted.get(series, 0)
            added = count - counted if count >= counted else count  # a new worker starts again from 0
            merged[series] = earlier.get(series, counted) + added
        return merged


def _label_among_twins(dir_fd: int, name: str) -> str:
    """node_exporter refuses the same series from two files."""
    others = (other for other in os.listdir(dir_fd) if other.endswith(".prom") and other != name)
    has_a_twin = any(_head_of(dir_fd, other)[0].startswith((_SIGNED, "# HELP reaper_")) for other in others)
    return _label("reaper", name.removesuffix(".prom")) if has_a_twin else ""


def _lines_of(values: dict[str, float], label: str) -> Iterator[str]:
    for metric, (kind, meaning) in METRICS.items():
        yield f"# HELP {metric} {meaning}"
        yield f"# TYPE {metric} {kind}"
        for series, value in values.items():
            if series.partition("{")[0] == metric:
                yield f"{_with(label, series)} {value}"


def _lock_briefly(dir_fd: int) -> None:
    """Any user can hold this flock, so after a second we go on without it."""
    for _ in range(100):
        with suppress(OSError):
            fcntl.flock(dir_fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return
        time.sleep(0.01)


def _is_a_counter(series: str) -> bool:
    return series.partition("{")[0].endswith("_total")


def _with(label: str, series: str) -> str:
    if not label:
        return series
    return series.replace("{", f"{{{label},", 1) if "{" in series else f"{series}{{{label}}}"


def _head_of(dir_fd: int, name: str) -> tuple[str, float]:
    """Its first line, and its age."""
    with suppress(OSError):
        fd = os.open(name, snapshots.READ, dir_fd=dir_fd)
        try:
            return os.read(fd, 8192).partition(b"\n")[0].decode(errors="replace"), time.time() - os.fstat(fd).st_mtime
        finally:
            os.close(fd)
    return "", 0.0


def _series_in(dir_fd: int, name: str) -> dict[str, float]:
    try:
        text = snapshots.take(dir_fd, name, snapshots.single_link, limit=_MAX_FILE).content.decode(errors="replace")
    except FileNotFoundError:
        return {}
    text = re.sub(r'(?m)^(\w+\{)reaper="(?:[^"\\]|\\.)*",?', r"\1", text).replace("{} ", " ")
    found = re.findall(r"(?m)^(reaper_.*) (-?[0-9]{1,18}(?:\.[0-9]+)?)$", text)
    return {series: float(value) if "." in value else int(value) for series, value in found}
