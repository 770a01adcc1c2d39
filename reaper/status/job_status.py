"""The whole status of a job: whether it runs as it should, and if not, why."""

from __future__ import annotations

from reaper.compat import cached_property
from reaper.expected_runs import JobRecord
from reaper.expected_runs import wording as job_wording
from reaper.model import Rule
from reaper.runs import RunOutcome
from reaper.runs.past_runs import PastRuns
from reaper.status import next_steps
from reaper.status.causes import Cause, Condition
from reaper.status.lock_status import LockStatus
from reaper.status.next_steps import Step
from reaper.status.problems import Problem, ProblemKind, Severity, cause_fields
from reaper.text import counted, duration, printable

_IN_THE_WAY = (
    Condition.HUNG,
    Condition.BLOCKED,
    Condition.CRASHING,
    Condition.LEFTOVER,
    Condition.STALE,
    Condition.PAUSED,
)


class JobStatus:
    def __init__(
        self,
        record: JobRecord,
        rule: Rule | None = None,
        past_runs: PastRuns | None = None,
        lock: LockStatus | None = None,
    ) -> None:
        """`lock` is needed only for a job that is overdue, since it may be why."""
        self.record = record
        self.path = record.path
        self.past_runs = past_runs or PastRuns()
        self.lacks_a_daemon = record.lacks_a_daemon
        self.is_overdue = record.is_overdue
        self.is_crashing = self.past_runs.is_crashing(record.now) and not (
            rule and rule.max_reaps
        )  # that has its own alarm
        self._lock = lock

    @property
    def is_unscheduled(self) -> bool:
        """Whether the daemon has merely seen it run. Nobody expects it to, and it keeps no record of its own."""
        return self.record.is_from_the_daemon and not self.record.expect_every

    @property
    def kind(self) -> ProblemKind | None:
        if self.is_overdue:
            return ProblemKind.JOB_OVERDUE
        if self.lacks_a_daemon:
            return ProblemKind.NO_DAEMON
        return ProblemKind.CRASHING if self.is_crashing else None

    @property
    def severity(self) -> Severity:
        return self.kind.traits.severity if self.kind else Severity.OK

    @property
    def why(self) -> str:
        return self.cause.why if self.is_unscheduled or self.lacks_a_daemon else job_wording.how_it_goes(self.record)

    @cached_property
    def cause(self) -> Cause:
        record = self.record
        if self.lacks_a_daemon:
            return Cause(Condition.UNKNOWN, "no daemon is there to see whether it runs")
        if record.damage:
            return Cause(Condition.UNKNOWN, record.damage)
        if self.is_overdue and self._lock and (cause := self._by_its_lock(self._lock)):
            return cause
        if self.is_crashing or self.is_overdue:
            return self._by_its_last_runs()
        return self._while_it_is_fine()

    def _by_its_lock(self, lock: LockStatus) -> Cause | None:
        cause = lock.cause
        if cause.condition in _IN_THE_WAY:
            return cause
        # A run that has only just begun is not why the job is late.
        if (cause.seconds or 0) < (self.record.expect_every or 0) / 4 or not lock.may_block:
            return None
        return cause._replace(condition=Condition.HUNG if cause.condition is Condition.RUNNING else Condition.BLOCKED)

    def _by_its_last_runs(self) -> Cause:
        record = self.record
        past = self.past_runs
        late_for = record.now - (record.last_success or record.since)
        period = record.expect_every or 0
        if past.failures and (self.is_crashing or record.now - past.last_end < period):
            condition = Condition.CRASHING if past.crashes else Condition.FAILING
            in_a_row = counted(past.crashes or past.failures, "run")
            return Cause(condition, f"{past.last_ending} on {in_a_row} in a row", record.now - past.failing_since)
        if record.started and record.now - record.started < period:
            has_crashed = record.outcome is None or (record.exit_status or 0) > 128
            why = f"its last run ended: {job_wording.result_of(record)}"
            return Cause(Condition.CRASHING if has_crashed else Condition.FAILING, why, late_for)
        return Cause(Condition.NOT_STARTED, f"no run was seen, and one is due every {duration(period)}", late_for)

    def _while_it_is_fine(self) -> Cause:
        record = self.record
        past = self.past_runs
        if record.started and record.started > past.last_end - 1 - (record.duration or 0):
            return Cause(Condition.IDLE, f"its last run: {job_wording.result_of(record)}", record.now - record.started)
        if past.last_end:
            is_finished = past.last_ending.outcome is RunOutcome.FINISHED
            why = "its last run finished" if is_finished else f"its last run ended: {past.last_ending}"
            return Cause(Condition.IDLE, why, record.now - past.last_end)
        if record.last_success:
            return Cause(Condition.IDLE, "its last run finished", record.now - record.last_success)
        return Cause(Condition.IDLE, "no run has been seen yet")

    @cached_property
    def next_step(self) -> Step:
        if self.kind is None:
            return next_steps.nothing("it is on time")
        if self.is_overdue and self._lock and self._by_its_lock(self._lock):
            return self._lock.step_if_in_the_way
        return next_steps.for_job(self.record, self.cause.condition)

    @cached_property
    def problems(self) -> list[Problem]:
        """A crashing job that becomes overdue has not stopped crashing."""
        kinds = [self.kind] if self.kind else []
        if self.is_crashing and self.kind is not ProblemKind.CRASHING:
            kinds.append(ProblemKind.CRASHING)
        return [self._problem(kind) for kind in kinds]

    def _problem(self, kind: ProblemKind) -> Problem:
        cause = self._by_its_last_runs() if kind is ProblemKind.CRASHING else self.cause
        step = self.next_step.text
        sentence = kind.traits.sentence.format(path=self.path, cause=cause, why=self.why, step=step)
        return Problem(kind, self.path, sentence, cause_fields(cause, step))

    def as_json(self) -> dict[str, object]:
        """With every key of a lock's object, so that a program can read both alike."""
        record = self.record
        reasons = {
            ProblemKind.JOB_OVERDUE: "overdue",
            ProblemKind.NO_DAEMON: "no-daemon",
            ProblemKind.CRASHING: "crashing",
        }
        head = {"path": self.path, "action": "job", "reason": reasons[self.kind] if self.kind else "on-time"}
        like_a_lock = {"host": record.host, "format": None, "pid": None, "age": None, "message": printable(self.why)}
        keys = ("started", "outcome", "exit_status", "duration", "last_success", "expect_every")
        return {**head, **like_a_lock, **{key: getattr(record, key) for key in keys}}
