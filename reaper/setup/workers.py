"""Tell a worker, which cron only keeps alive, from a job that ends. A worker never releases its lock."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from enum import Enum, auto
from functools import cached_property

from reaper.cron import files, schedules
from reaper.cron.copies import RunningCopies
from reaper.cron.guard_kinds import GuardKind
from reaper.cron.guards import JobInspection
from reaper.cron.tables import CronJob
from reaper.model import Config, Judgement
from reaper.status import time_limits
from reaper.status.inspection import Hints, Inspector

_KEEP_ALIVE_GAP = 300  # a line that restarts a worker runs at least this often
_WORKER_WORDS = re.compile(r"(?i)(?<![a-z])(workers?|daemon|consumer?|listen(er)?|horizon|queue:work|nohup)(?![a-z])")
_ENDLESS_LOOP = re.compile(r"(?i)\bwhile[ (\[]*(true\b|1[ )\]]*[:;{\n]|:|sleep\b)|\bfor *\(+ *; *; *\)")


class Lifetime(Enum):
    ENDS = auto()
    WORKER = auto()
    UNKNOWN = auto()


class Lifetimes:
    @cached_property
    def _copies(self) -> RunningCopies:
        return RunningCopies()

    @cached_property
    def _inspector(self) -> Inspector:
        return Inspector(Config())

    def inspect_in_advance(self, locks: Iterable[str]) -> None:
        self._inspector.inspect_in_advance((lock, Hints()) for lock in locks)

    def of(self, entry: CronJob, inspection: JobInspection, lock: str) -> Lifetime:
        gap = schedules.longest_gap(entry.schedule) or 0
        if entry.schedule == "@reboot":
            return Lifetime.WORKER
        if gap <= 3600 and _reads_like_a_worker(entry, inspection):
            return Lifetime.WORKER
        judgement = self._judgement_of(lock)
        if judgement and judgement.evidence.usual_runs:  # its earlier runs have finished, so a long one is a hang
            return Lifetime.ENDS
        held_for = self._held_for(entry, inspection, judgement) if judgement else None
        if held_for is not None and held_for > gap:
            return Lifetime.WORKER
        # A flock file stays, so without one the job has not been tried yet.
        has_never_run = inspection.locks[lock].kind is GuardKind.FLOCK and not os.path.lexists(lock)
        if gap <= _KEEP_ALIVE_GAP and (held_for is not None or has_never_run):
            return Lifetime.UNKNOWN
        return Lifetime.ENDS

    def _judgement_of(self, lock: str) -> Judgement | None:
        try:
            return self._inspector.inspect(lock).lock.judgement
        except OSError:
            return None

    def _held_for(self, entry: CronJob, inspection: JobInspection, judgement: Judgement) -> float | None:
        """Return for how long the running job has had its lock, or None if it is not running."""
        evidence = judgement.evidence
        if evidence.kernel_lock or evidence.owner.live_pid or self._copies.of(entry, inspection).running:
            return time_limits.blocked_for(judgement) or 0.0
        return None


def _reads_like_a_worker(entry: CronJob, inspection: JobInspection) -> bool:
    if _WORKER_WORDS.search(entry.command) or _ENDLESS_LOOP.search(entry.command):
        return True
    for words in inspection.programs:
        with suppress(files.Unreadable):
            if words[0].startswith("/") and _ENDLESS_LOOP.search(files.read(words[0], as_user=inspection.user)):
                return True
    return False
