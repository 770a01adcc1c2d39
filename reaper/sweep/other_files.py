"""What a sweep finds beside the locks: STOP files, pauses of single locks, unfinished removals and jobs' records."""

from __future__ import annotations

import os

from reaper.expected_runs import JobRecord, copies, job_records, watched_jobs
from reaper.formats.fields import is_named_as_a_lock_directory
from reaper.linux.directory import Directory
from reaper.model import STOP, Rule
from reaper.state import tokens
from reaper.state.own_files import CLAIM, JOB, PAUSED
from reaper.status import inspection, problems
from reaper.status.job_status import JobStatus
from reaper.status.lock_status import LockStatus
from reaper.status.problems import Problem, ProblemKind
from reaper.watches.rules import Rules, is_anothers, rule_for
from reaper.watches.visit import Visit


class OtherFiles:
    def __init__(self, visit: Visit, may_store: bool) -> None:
        self._visit = visit
        self._may_store = may_store
        self._records: list[JobRecord] = []
        self.problems: list[Problem] = []
        self.jobs: list[JobStatus] = []

    def look_in(self, directory: Directory, rules: Rules) -> None:
        listing = directory.listing
        if (
            not directory.parent
            and "pid" in listing
            and is_named_as_a_lock_directory(directory.path.rpartition("/")[2])
        ):
            self._visit.warnings.append("it looks like a lock itself; watch its parent, with its name in `match`")
        if STOP in listing and not is_anothers(rules, STOP):
            self._add(ProblemKind.STOP_FILE, directory.prefix + STOP)
        self._note_jobs(directory, rules)
        if not directory.may_have_own_files:
            return
        claim = directory.lstat(CLAIM.prefix) if CLAIM.prefix in listing else None
        if claim and self._visit.clock() - claim.st_mtime > tokens.PATIENCE:
            self._add(ProblemKind.UNFINISHED_REMOVAL, directory.prefix + CLAIM.prefix)
        for name in sorted(name for name in listing if name.startswith(PAUSED.prefix)):
            self._note_pause(directory, rules, name)

    def _note_pause(self, directory: Directory, rules: Rules, name: str) -> None:
        lock = PAUSED.subject_of(name)
        if not is_anothers(rules, lock) and self._visit.note_pause(directory, name):
            self._add(ProblemKind.PAUSED_LOCK, directory.prefix + lock)

    def _note_jobs(self, directory: Directory, rules: Rules) -> None:
        now = self._visit.clock()
        own_names = directory.listing if directory.may_have_own_files else ()
        recorded = {JOB.subject_of(name) for name in own_names if name.startswith(JOB.prefix)}
        copied = copies.from_earlier_boots(directory, now)
        records = []
        for lock in sorted(recorded | copied.keys()):
            record = copies.carried_over(job_records.read(directory, lock, now, None), copied.get(lock))
            if record and not is_anothers(rules, lock):
                records.append(record)
        if self._may_store:
            copies.keep(directory, records)
            copies.drop_the_forgotten(directory, recorded)
        self._records += records

    def _add(self, kind: ProblemKind, path: str) -> None:
        self.problems.append(problems.of_watch(kind, self._visit.watch.path, path))

    def sum_up_the_jobs(self) -> None:
        """A job's own `--expect-every` outranks that of a rule."""
        watch = self._visit.watch
        past = self._visit.past_runs
        seen = [
            JobRecord.of_a_seen_job(path) for path, runs in past.items() if runs.is_regular and self._rule_for(path)
        ]
        expected = [record for record in self._records if record.expect_every]
        records = {record.path: record for record in (*seen, *self._records, *watched_jobs.of(watch), *expected)}
        for path, record in records.items():
            lock = self._lock_at(path) if record.is_overdue else None
            self.jobs.append(JobStatus(record, self._rule_for(path), past.get(path), lock))

    def _rule_for(self, path: str) -> Rule | None:
        return rule_for(self._visit.watch.rules, os.path.basename(path))

    def _lock_at(self, path: str) -> LockStatus | None:
        try:
            return inspection.Inspector(self._visit.config, lock_table=self._visit.kernel_locks).inspect(path).lock
        except OSError:
            return None
