"""The whole status of one lock. Each part is worked out here, when it is first asked for."""

from __future__ import annotations

from reaper.compat import cached_property
from reaper.model import Action, Judgement, Outcome, OwnerState, Reason
from reaper.status import causes, journal_fields, next_steps, time_limits, wording
from reaper.status.causes import Cause, Condition
from reaper.status.next_steps import LockContext, Step
from reaper.status.problems import About, Problem, ProblemKind, Severity, cause_fields
from reaper.text import duration, printable

_NEEDS_AN_ADMIN = (Reason.UNRECOGNISED, Reason.AMBIGUOUS, Reason.KERNEL_MANAGED, Reason.PROTECTED, Reason.PAUSED)


class LockStatus:
    def __init__(self, outcome: Outcome, context: LockContext, held_since: float | None = None) -> None:
        self.path, self.action, self.reason, self.judgement, self.error = outcome
        self.context = context
        self.held_since = held_since  # only for the commands that show it
        self._outcome = outcome

    @property
    def why(self) -> str:
        """Why it stays or goes."""
        return wording.why(self._outcome)

    @property
    def verdict_label(self) -> str:
        """The `verdict` in the JSON of `reaper cron`."""
        if self.judgement is None:
            return "unreadable"
        verdict = f"{'STALE' if self.action is Action.WOULD_REAP else 'keep'}: {self.reason}"
        if self.is_stuck:
            return f"{verdict}, STUCK"
        return f"{verdict}, LONG HELD" if self.is_long_held else verdict

    @cached_property
    def cause(self) -> Cause:
        cause = causes.of_lock(self._outcome, self.is_long_held)
        if self.held_since is None or self.judgement is None:
            return cause
        evidence = self.judgement.evidence
        return cause._replace(seconds=(evidence.life or 0) + (evidence.age or 0) - self.held_since)

    @property
    def is_idle(self) -> bool:
        return self.cause.condition is Condition.IDLE

    @property
    def may_block(self) -> bool:
        return self.judgement is not None and not time_limits.blocks_nobody(self.judgement)

    @property
    def line(self) -> str:
        return printable(f"{self.action}  {self.path}  {self.why}")

    @cached_property
    def next_step(self) -> Step:
        return next_steps.for_lock(self._outcome, self.context)

    @property
    def step_if_in_the_way(self) -> Step:
        """For a lock that is known to keep a job from running, although it may look harmless."""
        return next_steps.for_a_lock_in_the_way(self._outcome, self.context)

    @property
    def blocked_for(self) -> float | None:
        return time_limits.blocked_for(self.judgement) if self.judgement else None

    @property
    def expires_in(self) -> float | None:
        if self.judgement is None or time_limits.spares_its_owner(self.judgement):
            return None
        return self.judgement.verdict.due

    @property
    def is_kept_by_another(self) -> bool:
        """Whether only another process than its owner keeps it."""
        return self.judgement is not None and time_limits.is_kept_by_another(self.judgement)

    @cached_property
    def is_never_freed(self) -> bool:
        return self.judgement is not None and time_limits.is_never_freed(self.judgement)

    @cached_property
    def is_long_held(self) -> bool:
        return self.judgement is not None and time_limits.is_long_held(self.judgement)

    @property
    def is_stuck(self) -> bool:
        return self.is_long_held and self.is_never_freed

    @cached_property
    def problem_kinds(self) -> list[ProblemKind]:
        """The gravest comes first."""
        if self.action in (Action.REAPED, Action.ABSENT) or self.reason is Reason.CHANGED:
            return []
        kinds = []
        if self.action is Action.FAILED:
            kinds.append(ProblemKind.FAILED)
        elif self.action is Action.WOULD_REAP:
            kinds.append(ProblemKind.STALE)
        elif self.reason is Reason.CRASH_LOOP:
            kinds.append(ProblemKind.CRASH_LOOP)
        if self.is_long_held:
            kinds.append(ProblemKind.STUCK if self.is_never_freed else ProblemKind.LONG_HELD)
        elif self.judgement and time_limits.is_only_left_behind(self.judgement):
            kinds.append(ProblemKind.LEFT_BEHIND)
        elif self.reason is Reason.OVERDUE or self.is_never_freed:
            kinds.append(ProblemKind.NOT_FREED_HERE)
        if self.reason is Reason.PAUSED:
            kinds.append(ProblemKind.PAUSED_LOCK)
        return kinds

    @property
    def severity(self) -> Severity:
        return self.problem_kinds[0].traits.severity if self.problem_kinds else Severity.OK

    @property
    def kind_to_log(self) -> ProblemKind | None:
        """The kind of `problem`, without the work of putting that into words."""
        for kind in self.problem_kinds:
            if kind.traits.event and kind.traits.about is About.LOCK:
                return kind
        return None

    @property
    def holder_key(self) -> str:
        """What tells one holder from the next. A heartbeat changes a lock that is recognised, but not its holder."""
        judgement = self.judgement
        if judgement is None:
            return ""
        if judgement.contents.format or judgement.holder:
            return f"{judgement.snapshot.inode:x}-{judgement.holder or judgement.contents.pid}"
        return journal_fields.id_of(judgement)

    @cached_property
    def problem(self) -> Problem | None:
        kind = self.kind_to_log
        if kind is None:
            return None
        details = journal_fields.of_lock(self.path, self.judgement, self.reason)
        if self.judgement and (kind is ProblemKind.STALE or self.is_stuck):
            details["ID"] = journal_fields.id_of(self.judgement)
        step = ""
        if kind.traits.alarm or kind is ProblemKind.LEFT_BEHIND:
            step = self.next_step.text
            details |= cause_fields(self.cause, step)
        blocked_for = duration(self.blocked_for or 0)
        words = {"path": self.path, "cause": self.cause, "why": self.why, "step": step, "blocked_for": blocked_for}
        sentence = kind.traits.sentence.format(**words)
        return Problem(kind, self.path, sentence, details, self.holder_key)

    @property
    def needs_an_admin(self) -> bool:
        """Whether its reason alone says that no job will get past it."""
        return self.reason in _NEEDS_AN_ADMIN

    @property
    def complaint_of_a_skipped_job(self) -> str:
        """Empty if the lock has a live owner, or will go in time."""
        what = self.judgement and self._what_blocks_a_job(self.judgement)
        return f"{self.path} {what}: {self.why}{self._way_out_of_a_leftover}" if what else ""

    def _what_blocks_a_job(self, judgement: Judgement) -> str:
        owner = judgement.evidence.owner
        if self.reason is Reason.CRASH_LOOP:
            return "is kept"
        if self._way_out_of_a_leftover:
            return "is kept by what an earlier run left behind"
        if self.is_long_held:
            if self.is_kept_by_another:
                return "is kept by another process than its owner"
            if self.reason is Reason.OVERDUE and owner.reason is Reason.FOREIGN_HOST and judgement.verdict.due:
                return "has no heartbeat, but the reaper of its host has not freed it"
            if time_limits.is_stopped_for_good(judgement):
                return "is held by a job that makes no progress"
            if time_limits.is_kept_by_a_namesake(judgement):
                return "is kept by a process that may only have its owner's PID"
        has_an_unknown_owner = owner.state is OwnerState.UNKNOWN and self.reason is owner.reason
        if self.needs_an_admin or (has_an_unknown_owner and self.is_never_freed):
            return f"is in the way and will not go by itself ({self.reason})"
        return ""

    @property
    def _way_out_of_a_leftover(self) -> str:
        judgement = self.judgement
        if judgement and judgement.evidence.owner.survivors and judgement.contents.keeper:
            return "; end that, or use `--children ignore`"
        return ""

    def as_json(self) -> dict[str, object]:
        """The fields that every command's JSON has."""
        known: dict[str, object] = dict.fromkeys(("format", "pid", "host", "age"))
        if judgement := self.judgement:
            age = judgement.evidence.age
            known["format"] = judgement.contents.format or None
            known["pid"] = judgement.holder or judgement.contents.pid
            known["host"] = judgement.contents.host
            known["age"] = None if age is None else round(age, 3)
        head = {"path": self.path, "action": self.action, "reason": self.reason}
        return {**head, **known, "message": printable(self.why)}
