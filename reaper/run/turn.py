"""One run's turn: a free slot of its lock, no sooner than its minimum interval allows, and a note of how it went."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from math import inf
from typing import NamedTuple

from reaper import journal
from reaper.background import Call
from reaper.expected_runs import JobRecord, job_records
from reaper.journal import Event
from reaper.linux import machine
from reaper.linux.directory import Directory
from reaper.run.errors import Blocked, LockBusy, LockError, TooSoon
from reaper.run.lease import Lease
from reaper.state import writing
from reaper.status import wording
from reaper.text import duration

MAX_SLOTS = 100
_RECORD_TTL = 10.0  # of the lock that keeps several slots from writing the job's record at once
_SPEAK_UP_AFTER = 2.0
_CLOCK_SLACK = 2.0


class Terms(NamedTuple):
    lock: str
    ttl: float
    slots: int = 1
    min_interval: float | None = None
    expect_every: float | None = None
    mkdir: bool = False
    config: str | None = None

    def slot(self, number: int) -> str:
        """The first is the lock itself. The others keep its ending, so that the same patterns match them."""
        stem, ending = os.path.splitext(self.lock)
        return self.lock if number == 1 else f"{stem}.slot{number}{ending}"


class Turn:
    def __init__(self, terms: Terms, owner: Mapping[str, object]) -> None:
        self._terms, self._owner = terms, owner
        self._directory, self._name = os.path.split(terms.lock)
        self._has_record = bool(terms.min_interval or terms.expect_every)
        self._noting: Call[None] | None = None
        self.lease = Lease(terms.lock, terms.ttl)

    def take(self, wait: float, pause: Callable[[float], None]) -> None:
        """`pause` passes the time between two tries, and may raise to give up."""
        for seconds in self.tries(wait, lambda: pause(0)):
            pause(seconds)

    def tries(self, wait: float, check: Callable[[], None] = lambda: None) -> Iterator[float]:
        """Yields how long to sleep before the next try, until it has the lock. `check` may raise to give up."""
        terms, began, delay, spoken = self._terms, time.monotonic(), 0.01, False
        if terms.mkdir:
            try:
                os.makedirs(self._directory, exist_ok=True)
            except OSError as error:
                raise LockError(f"cannot create {self._directory}: {wording.cause(error)}") from error
        self._check_in()
        check()
        while busy := self._try_slots():
            waited = time.monotonic() - began
            if waited >= wait:
                raise busy
            if isinstance(busy, Blocked) and wait == inf and waited > _SPEAK_UP_AFTER and not spoken:
                spoken = True
                journal.log(Event.PROBLEM, f"still waiting: {busy}", {"LOCK": terms.lock}, echo=True)
            yield min(delay, wait - waited)
            delay = min(delay * 2, 0.25)
        try:
            check()
            self._update(self._started)
        except BaseException:
            self.lease.release()
            raise

    def note_result(self, outcome: str, status: int, took: float, within: float) -> None:
        """Ahead of the release, for a job whose main process has ended while other work runs on."""
        with suppress(OSError):  # short of threads; `end` notes it
            self._noting = Call(partial(self._finish, outcome, status, took))
            self._noting.has_ended(within)

    def end(self, outcome: str, status: int, took: float) -> None:
        self.lease.release(self._noting.result if self._noting else partial(self._finish, outcome, status, took))

    def _finish(self, outcome: str, status: int, took: float) -> None:
        def finished(record: JobRecord) -> JobRecord:
            success = record.now if (outcome, status) == ("exited", 0) else record.last_success
            return record._replace(outcome=outcome, exit_status=status, duration=round(took, 3), last_success=success)

        self._update(finished)

    def _try_slots(self) -> LockBusy | None:
        refusals = []
        for number in range(1, self._terms.slots + 1):
            self.lease = Lease(self._terms.slot(number), self._terms.ttl)
            if (busy := self.lease.try_to_take(self._owner, self._terms.config)) is None:
                return None
            refusals.append(busy)
        return max(refusals, key=lambda busy: isinstance(busy, Blocked))

    def _check_in(self) -> None:
        """A job that never gets its turn must become overdue too, and one that is too soon need not wait."""
        if not self._has_record:
            return
        with suppress(OSError), Directory.open(self._directory) as directory:  # taking the lock tells of a fault here
            record = self._read(directory)
            if self._terms.expect_every:
                job_records.create(directory, record._replace(expect_every=self._terms.expect_every))
            self._check_interval(record)

    def _read(self, directory: Directory) -> JobRecord:
        now = writing.server_time(directory.fd)
        directory.refresh()
        record = job_records.read(directory, self._name, now, os.geteuid())
        return record if record and not record.damage else JobRecord(self._terms.lock, now, since=now)

    def _check_interval(self, record: JobRecord) -> None:
        ago, interval = record.now - (record.started or -inf), self._terms.min_interval
        if interval and -_CLOCK_SLACK < ago < interval:  # a start in the future must not stop the job
            message = f"{record.path}: a run began on {record.host} {duration(ago)} ago"
            raise TooSoon(f"{message}, within its minimum interval of {duration(interval)}", host=record.host)

    def _started(self, record: JobRecord) -> JobRecord:
        self._check_interval(record)
        expect_every = self._terms.expect_every or record.expect_every  # a run by hand must not end the alarm
        fresh = JobRecord(record.path, record.now, record.since, expect_every, record.now, machine.host_name())
        return fresh._replace(last_success=record.last_success)

    def _update(self, change: Callable[[JobRecord], JobRecord]) -> None:
        if not self._has_record:
            return
        try:
            with self._alone(), Directory.open(self._directory) as directory:
                job_records.write(directory, change(self._read(directory)))
        except TooSoon:
            raise
        except (OSError, LockError) as error:  # the job matters more than its record
            why = wording.cause(error) if isinstance(error, OSError) else error
            message = f"{self._terms.lock}: cannot write the job's record, so this run does not count: {why}"
            journal.log(Event.PROBLEM, message, {"LOCK": self._terms.lock}, echo=True)

    @contextmanager
    def _alone(self) -> Iterator[None]:
        if self._terms.slots == 1:  # the lock itself sees to that
            yield
            return
        owner = {"pid": os.getpid(), "children": "ignore"}
        guard = Turn(Terms(self._terms.slot(0), _RECORD_TTL, config=self._terms.config), owner)
        guard.take(_RECORD_TTL + 1, time.sleep)
        try:
            yield
        finally:
            guard.lease.release()
