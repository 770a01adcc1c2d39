"""What a job's earlier runs were like. The daemon keeps that in the store, with one file for each watch."""

from __future__ import annotations

from collections.abc import Callable, Mapping

from reaper.compat import NamedTuple
from reaper.linux.directory import Directory
from reaper.model import UsualRuns
from reaper.runs import Ending, Run, RunOutcome
from reaper.state import store
from reaper.state.records import is_seconds

KIND = "runs"
HUNG_AFTER = 3600.0  # at the soonest
HUNG_FACTOR = 5  # times the longest run so far
RUNS_TO_GO_BY = 5
CRASHES_IN_A_ROW = 3
RECOVERED_AFTER = 600.0  # at the soonest, if a run is still going
_CRASHES_MATTER_FOR = 3600.0  # at the least
_LONGEST_IN_A_LOOP = 86400.0  # a run that lasts longer ends a row of crashes
_MOST_JOBS = 500  # in one watch
_FORGOTTEN_AFTER = 400 * 86400.0


class PastRuns(NamedTuple):
    finished: int = 0  # those that were timed
    longest: float = 0.0  # of them
    last_end: float = 0.0
    last_status: int = 0
    failures: int = 0  # in a row, up to the last run, with the crashes
    crashes: int = 0  # in a row
    failing_since: float = 0.0
    longest_gap: float = 0.0  # between those failures
    longest_crashed: float = 0.0  # of those runs

    def after(self, run: Run) -> PastRuns:
        if run.ending.outcome is RunOutcome.FINISHED:
            if run.seconds is None:
                return PastRuns(self.finished, self.longest, run.ended)
            return PastRuns(self.finished + 1, max(self.longest, round(run.seconds, 3)), run.ended)
        if run.ending.was_asked_to_stop and run.seconds is None:  # as a service is that was there before us
            return PastRuns(self.finished, self.longest, run.ended, run.ending.status)
        if self.failures and (run.seconds or 0) > _LONGEST_IN_A_LOOP:
            return self.recovered().after(run)
        return self._replace(
            last_end=run.ended,
            last_status=run.ending.status,
            failures=self.failures + 1,
            crashes=self.crashes + 1 if run.is_a_crash else 0,
            failing_since=self.failing_since if self.failures else run.ended,
            longest_gap=max(self.longest_gap, run.ended - self.last_end) if self.failures else 0.0,
            longest_crashed=max(self.longest_crashed, run.seconds or 0.0),
        )

    def recovered(self) -> PastRuns:
        """For a job whose present run has outlasted the crashed ones by far, as that of a service does."""
        return PastRuns(self.finished, self.longest, self.last_end, self.last_status)

    @property
    def recovered_after(self) -> float:
        return min(max(RECOVERED_AFTER, HUNG_FACTOR * self.longest_crashed), _LONGEST_IN_A_LOOP)

    @property
    def last_ending(self) -> Ending:
        return Ending(self.last_status)

    @property
    def usual(self) -> UsualRuns | None:
        """A worker that always holds its lock has no runs to go by, so it is never taken for hung."""
        if self.finished < RUNS_TO_GO_BY:
            return None
        return UsualRuns(self.longest, max(HUNG_AFTER, HUNG_FACTOR * self.longest), self.last_end)

    def is_crashing(self, now: float) -> bool:
        if self.crashes < CRASHES_IN_A_ROW:
            return False
        if self.last_ending.was_asked_to_stop and not self.finished:  # as a service is at each restart
            return False
        return now < self.last_end + max(_CRASHES_MATTER_FOR, 4 * self.longest_gap)  # or it has been retired

    @property
    def is_regular(self) -> bool:
        """A name with a date or a PID in it has only one run."""
        return self.finished + self.failures > 1


Change = Callable[[PastRuns], PastRuns]


def of_watch(root: Directory) -> dict[str, PastRuns]:
    """By the path of each lock."""
    return {root.prefix + name: runs for name, runs in _parsed(store.read_any(KIND, root.real)).items()}


def change(root: Directory, changes: Mapping[str, Change], now: float) -> dict[str, PastRuns]:
    """Apply them to the jobs of these locks, and return all of the watch's."""
    with store.changing(KIND, root.real, store.Readers.of(root.info)) as stored:
        jobs = _parsed(stored)
        for path, changed in changes.items():
            name = path.removeprefix(root.prefix)
            jobs[name] = changed(jobs.get(name, PastRuns()))
        recent = [name for name, runs in jobs.items() if runs.last_end > now - _FORGOTTEN_AFTER]
        recent.sort(key=lambda name: (jobs[name].is_regular, jobs[name].last_end), reverse=True)
        stored.clear()
        stored.update({name: " ".join(map(str, jobs[name])) for name in recent[:_MOST_JOBS]})
    return {root.prefix + name: jobs[name] for name in stored}


def _parsed(stored: Mapping[str, object]) -> dict[str, PastRuns]:
    jobs = {}
    for name, text in stored.items():
        try:
            kinds = map(type, PastRuns())
            runs = PastRuns(*(kind(word) for kind, word in zip(kinds, str(text).split())))
        except ValueError:
            continue
        if all(map(is_seconds, runs)) and runs.last_status < 2**16:
            jobs[name] = runs
    return jobs
