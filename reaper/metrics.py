"""Prometheus metrics, for node_exporter's textfile collector."""

from __future__ import annotations

import errno
import fcntl
import os
import re
import time
from collections.abc import Mapping
from contextlib import suppress

from reaper.linux import snapshots
from reaper.model import Reason
from reaper.state import writing
from reaper.status.summary import REAP_REASONS, Summary
from reaper.text import printable

_MAX_FILE = 2**22
_SIGNED = "# Written by the reaper of "
_MAX_FORMER = 5000  # counters of watches that have gone
_IN_USE_FOR = 600.0
_MAX_JOBS = 1000  # in one watch, since each is a series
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


def measure(summaries: Mapping[str, Summary], hook_failures: int) -> dict[str, float]:
    values: dict[str, float] = {"reaper_blind_watches": sum(bool(each.unreadable) for each in summaries.values())}
    values["reaper_failures_total"] = hook_failures + sum(each.events[Reason.ERROR] for each in summaries.values())
    for path, summary in summaries.items():
        watch = _label("watch", path)
        for state, count in {"stale": 0, "failed": 0, **summary.states}.items():
            values[f'reaper_locks{{{watch},state="{state}"}}'] = count
        for reason in REAP_REASONS:
            values[f'reaper_reaps_total{{{watch},reason="{reason}"}}'] = summary.events[reason]
        values[f"reaper_long_held_locks{{{watch}}}"] = summary.long_held
        values[f"reaper_stuck_locks{{{watch}}}"] = summary.stuck + len(summary.stops)
        values[f"reaper_oldest_lock_age_seconds{{{watch}}}"] = round(summary.oldest, 3)
        values[f"reaper_paused{{{watch}}}"] = int(summary.paused or bool(summary.paused_locks))
        for host in [host for host in summary.hosts if host.is_silent_with_locks][:_MAX_JOBS]:
            values[f"reaper_silent_host_locks{{{watch},{_label('host', host.name)}}}"] = host.locks
        for job in sorted(summary.jobs, key=lambda job: not job.is_overdue)[:_MAX_JOBS]:
            labels = f"{watch},{_label('lock', job.path)}"
            values[f"reaper_job_overdue{{{labels}}}"] = int(job.is_overdue)
            if job.last_success:
                values[f"reaper_job_last_success_timestamp_seconds{{{labels}}}"] = round(job.last_success, 3)
        if summary.finished:
            values[f"reaper_last_sweep_timestamp_seconds{{{watch}}}"] = round(summary.finished, 3)
    return values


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
            earlier = _series_in(fd, name)
            counters = {series: value for series, value in values.items() if _is_a_counter(series)}
            new = dict(values if is_whole else earlier)
            gone = [series for series in earlier if _is_a_counter(series) and series not in new and earlier[series]]
            new.update((series, earlier[series]) for series in gone[:_MAX_FORMER])
            for series, count in counters.items():
                counted = self._counted.get(series, 0)  # a new worker starts again from 0
                new[series] = earlier.get(series, counted) + (count - counted if count >= counted else count)
            # node_exporter refuses the same series from two files.
            others = (each for each in os.listdir(fd) if each.endswith(".prom") and each != name)
            has_twin = any(_head_of(fd, each)[0].startswith((_SIGNED, "# HELP reaper_")) for each in others)
            label = _label("reaper", name.removesuffix(".prom")) if has_twin else ""
            lines = [self._signature if is_whole or not head.startswith(_SIGNED) else head]
            for metric, (kind, meaning) in METRICS.items():
                lines += [f"# HELP {metric} {meaning}", f"# TYPE {metric} {kind}"]
                lines += [
                    f"{_with(label, series)} {new[series]}" for series in new if series.partition("{")[0] == metric
                ]
            writing.replace_file(fd, name, "\n".join([*lines, ""]).encode())
            self._counted = counters
        finally:
            os.close(fd)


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
