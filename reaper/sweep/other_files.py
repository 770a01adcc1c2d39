"""What a sweep finds beside the locks: STOP files, pauses of single locks, unfinished removals and jobs' records."""

from __future__ import annotations

from reaper.expected_runs import JobRecord, job_records, watched_jobs
from reaper.formats.fields import is_named_as_a_lock_directory
from reaper.linux.directory import Directory
from reaper.model import STOP
from reaper.state import tokens
from reaper.state.own_files import CLAIM, JOB, PAUSED
from reaper.status import problems
from reaper.status.lock_status import JobStatus
from reaper.status.problems import Problem, ProblemKind
from reaper.watches.rules import Rules, is_anothers
from reaper.watches.visit import Visit


class OtherFiles:
    def __init__(self, visit: Visit) -> None:
        self._visit = visit
        self._records: list[JobRecord] = []
        self.problems: list[Problem] = []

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
        if not directory.may_have_own_files:
            return
        claim = directory.lstat(CLAIM.prefix) if CLAIM.prefix in listing else None
        if claim and self._visit.clock() - claim.st_mtime > tokens.PATIENCE:
            self._add(ProblemKind.UNFINISHED_REMOVAL, directory.prefix + CLAIM.prefix)
        for name in sorted(name for name in listing if name.startswith((JOB.prefix, PAUSED.prefix))):
            if name.startswith(PAUSED.prefix):
                self._note_pause(directory, rules, name)
            else:
                self._note_job(directory, rules, JOB.subject_of(name))

    def _note_pause(self, directory: Directory, rules: Rules, name: str) -> None:
        lock = PAUSED.subject_of(name)
        if not is_anothers(rules, lock) and self._visit.note_pause(directory, name):
            self._add(ProblemKind.PAUSED_LOCK, directory.prefix + lock)

    def _note_job(self, directory: Directory, rules: Rules, lock: str) -> None:
        if is_anothers(rules, lock):
            return
        if record := job_records.read(directory, lock, self._visit.clock(), None):
            self._records.append(record)

    def _add(self, kind: ProblemKind, path: str) -> None:
        self.problems.append(problems.of_watch(kind, self._visit.watch.path, path))

    @property
    def jobs(self) -> list[JobStatus]:
        """A job's own `--expect-every` outranks that of a rule."""
        records = (*watched_jobs.of(self._visit.watch), *self._records)
        expected = {record.path: record for record in records if record.expect_every}
        others = (record for record in self._records if record.path not in expected)
        return [JobStatus(record) for record in (*expected.values(), *others)]
