"""Take a free slot of a job's lock, no sooner than its minimum interval allows, and record how the run went."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from math import inf

from reaper import journal
from reaper.background import Call
from reaper.compat import NamedTuple
from reaper.expected_runs import JobRecord, copies, job_records, job_records_writer
from reaper.journal import Event
from reaper.linux import machine
from reaper.linux.directory import Directory
from reaper.run.errors import LockBusy, LockError, LockNeedsAdmin, TooSoon
from reaper.run.lease import Lease
from reaper.state import writing
from reaper.status import wording
from reaper.text import duration

MAX_SLOTS = 100
_RECORD_TTL = 10.0  # of the lock that keeps several slots from writing the job's record at once
_WARN_AFTER = 2.0
_CLOCK_SLACK = 2.0


class LockOptions(NamedTuple):
    lock: str
    ttl: float
    slots: int = 1
    min_interval: float | None = None
    expect_every: float | None = None
    mkdir: bool = False
    config: str | None = None

    def slot(self, number: int) -> str:
        """Return a slot's path. The first is the lock, and the others keep its ending, so the same patterns match."""
        stem, ending = os.path.splitext(self.lock)
        return self.lock if number == 1 else f"{stem}.slot{number}{ending}"


class RunResult(NamedTuple):
    outcome: str  # exited, timeout or lock-lost
    status: int
    seconds: float


class Turn:
    """One run's turn with its lock, from the first try to the release."""

    def __init__(
        self, options: LockOptions, owner: Mapping[str, object], new_lease: Callable[[str, float], Lease] = Lease
    ) -> None:
        self._options = options
        self._owner = owner
        self._new_lease = new_lease
        self._directory, self._name = os.path.split(options.lock)
        self._has_record = bool(options.min_interval or options.expect_every)
        self._recording: Call[None] | None = None
        self.lease = new_lease(options.lock, options.ttl)

    def take(self, wait: float, pause: Callable[[float], None]) -> None:
        """`pause` passes the time between two tries, and may raise to give up."""
        for seconds in self.tries(wait, lambda: pause(0)):
            pause(seconds)

    def tries(self, wait: float, check: Callable[[], None] = lambda: None) -> Iterator[float]:
        """Yield how long to sleep before the next try, until it has the lock. `check` may raise to give up."""
        options = self._options
        began = time.monotonic()
        delay = 0.01
        has_warned = False
        if options.mkdir:
            try:
                os.makedirs(self._directory, exist_ok=True)
            except OSError as error:
                raise LockError(f"cannot create {self._directory}: {wording.cause(error)}") from error
        self._check_record()
        check()
        while busy := self._try_slots():
            waited = time.monotonic() - began
            if waited >= wait:
                raise busy
            if isinstance(busy, LockNeedsAdmin) and wait == inf and waited > _WARN_AFTER and not has_warned:
                has_warned = True
                journal.log(Event.PROBLEM, f"still waiting: {busy}", {"LOCK": options.lock}, echo=True)
            yield min(delay, wait - waited)
            delay = min(delay * 2, 0.25)
        try:
            check()
            self._update_record(self._with_start)
        except BaseException:
            self.lease.release()
            raise

    def note_result(self, result: RunResult, within: float) -> None:
        """Record the result ahead of the release, for a job whose main process has ended while other work runs on."""
        with suppress(OSError):  # short of threads; `end` records it
            self._recording = Call(partial(self._record_result, result))
            self._recording.has_ended(within)

    def end(self, result: RunResult) -> None:
        if self._recording:
            self.lease.release(before_release=self._recording.result)
        else:
            self.lease.release(before_release=partial(self._record_result, result))

    def _record_result(self, result: RunResult) -> None:
        def with_result(record: JobRecord) -> JobRecord:
            is_a_success = result.outcome == "exited" and result.status == 0
            return record._replace(
                outcome=result.outcome,
                exit_status=result.status,
                duration=round(result.seconds, 3),
                last_success=record.now if is_a_success else record.last_success,
            )

        self._update_record(with_result)

    def _try_slots(self) -> LockBusy | None:
        refusals = []
        for number in range(1, self._options.slots + 1):
            self.lease = self._new_lease(self._options.slot(number), self._options.ttl)
            busy = self.lease.try_to_take(self._owner, self._options.config)
            if busy is None:
                return None
            refusals.append(busy)
        return max(refusals, key=lambda busy: isinstance(busy, LockNeedsAdmin))

    def _check_record(self) -> None:
        """A job that never gets its turn must become overdue too, and one that is too soon need not wait."""
        if not self._has_record:
            return
        with suppress(OSError), Directory.open(self._directory) as directory:  # taking the lock tells of a fault here
            record = self._read_record(directory)
            if self._options.expect_every:
                job_records_writer.create(directory, record._replace(expect_every=self._options.expect_every))
            self._check_interval(record)

    def _read_record(self, directory: Directory) -> JobRecord:
        now = writing.server_time(directory.fd)
        directory.refresh()
        record = job_records.read(directory, self._name, now, os.geteuid())
        record = copies.carried_over(record, copies.from_earlier_boots(directory, now).get(self._name))
        return record if record and not record.damage else JobRecord(self._options.lock, now, since=now)

    def _check_interval(self, record: JobRecord) -> None:
        ago = record.now - (record.started or -inf)
        interval = self._options.min_interval
        if interval and -_CLOCK_SLACK < ago < interval:  # a start in the future must not stop the job
            message = f"{record.path}: a run began on {record.host} {duration(ago)} ago"
            raise TooSoon(f"{message}, within its minimum interval of {duration(interval)}", host=record.host)

    def _with_start(self, record: JobRecord) -> JobRecord:
        self._check_interval(record)
        expect_every = self._options.expect_every or record.expect_every  # a run by hand must not end the alarm
        fresh = JobRecord(record.path, record.now, record.since, expect_every, record.now, machine.host_name())
        return fresh._replace(last_success=record.last_success)

    def _update_record(self, change: Callable[[JobRecord], JobRecord]) -> None:
        if not self._has_record:
            return
        try:
            with self._record_lock(), Directory.open(self._directory) as directory:
                record = change(self._read_record(directory))
                job_records_writer.write(directory, record)
                copies.keep(directory, [record])
        except TooSoon:
            raise
        except (OSError, LockError) as error:  # the job matters more than its record
            why = wording.cause(error) if isinstance(error, OSError) else error
            message = f"{self._options.lock}: cannot write the job's record, so this run does not count: {why}"
            journal.log(Event.PROBLEM, message, {"LOCK": self._options.lock}, echo=True)

    @contextmanager
    def _record_lock(self) -> Iterator[None]:
        if self._options.slots == 1:  # the lock itself sees to that
            yield
            return
        owner = {"pid": os.getpid(), "children": "ignore"}
        turn = Turn(LockOptions(self._options.slot(0), _RECORD_TTL, config=self._options.config), owner)
        turn.take(_RECORD_TTL + 1, time.sleep)
        try:
            yield
        finally:
            turn.lease.release()
