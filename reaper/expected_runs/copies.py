"""A reboot empties /run/lock, and a job's record with it. So the store has a copy of each such record."""

from __future__ import annotations

import os
from collections.abc import Iterable
from contextlib import suppress

from reaper.expected_runs import JobRecord
from reaper.linux import machine
from reaper.linux.directory import Directory
from reaper.state import store
from reaper.state.records import is_seconds

_KIND = "expected"
_MOST = 1000  # in one directory


def _is_in_memory(directory: Directory) -> bool:
    return directory.mount.type in ("tmpfs", "ramfs")


def from_earlier_boots(directory: Directory, now: float) -> dict[str, JobRecord]:
    """By the name of the lock. A record that has gone during this boot was forgotten on purpose."""
    if not _is_in_memory(directory):
        return {}
    records = {}
    for lock, text in store.read_any(_KIND, directory.real).items():
        with suppress(ValueError):
            boot_id, *numbers = str(text).split()
            since, expect_every, last_success = map(float, numbers)
            if boot_id != machine.boot_id() and all(map(is_seconds, (since, expect_every, last_success))):
                path = directory.prefix + lock
                records[lock] = JobRecord(path, now, since, expect_every, last_success=last_success or None)
    return records


def carried_over(record: JobRecord | None, copy: JobRecord | None) -> JobRecord | None:
    """A job that has only failed since the reboot is as overdue as it was before."""
    if record is None or copy is None or record.damage:
        return record or copy
    return record._replace(since=min(record.since, copy.since), last_success=record.last_success or copy.last_success)


def keep(directory: Directory, records: Iterable[JobRecord]) -> None:
    """Each must have been carried over already."""
    expected = [record for record in records if record.expect_every and record.started and not record.damage]
    if not expected or not _is_in_memory(directory):
        return
    with suppress(OSError), store.changing(_KIND, directory.real, store.Readers.of(directory.info)) as stored:
        for record in expected:
            lock = os.path.basename(record.path)
            # Until its first success in this boot, the copy of the earlier boot has what counts.
            is_news = record.last_success and record.last_success > record.now - machine.uptime()
            if (is_news or lock not in stored) and (lock in stored or len(stored) < _MOST):
                stored[lock] = f"{machine.boot_id()} {record.since} {record.expect_every} {record.last_success or 0}"


def forget(directory: Directory, lock: str) -> None:
    if _is_in_memory(directory):
        with store.changing(_KIND, directory.real, store.Readers.of(directory.info)) as stored:
            stored.pop(lock, None)


def drop_the_forgotten(directory: Directory, present: Iterable[str]) -> None:
    """Those of this boot whose record has gone, which must not come back at the next."""
    if not _is_in_memory(directory) or not store.read(_KIND, directory.real, os.geteuid()):
        return
    with suppress(OSError), store.changing(_KIND, directory.real, store.Readers.of(directory.info)) as stored:
        for lock in stored.keys() - set(present):
            if str(stored[lock]).startswith(f"{machine.boot_id()} "):
                del stored[lock]
