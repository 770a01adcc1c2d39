"""Pass each run on: to the store, to its rule's `expect_every`, and to the journal for `reaper report`."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial, reduce

from reaper import journal
from reaper.daemon.runs.tracker import OpenRun
from reaper.expected_runs import watched_jobs
from reaper.history.hold_times import Holds
from reaper.journal import Event
from reaper.linux.directory import Directory
from reaper.model import Config, Rule, Watch
from reaper.runs import Run, RunOutcome, past_runs
from reaper.runs.past_runs import PastRuns
from reaper.watches.rules import rule_for

_MOST_ENTRIES = 100  # at once; after a mass killing, the reaps tell the rest


class RunRecorder:
    def __init__(self, watch: Watch) -> None:
        self.holds = Holds(watch.path)
        self._watch = watch
        self._only_looks = False
        self._expected: dict[Rule, str] = {}  # the lock of each rule that has `expect_every`
        self._past: dict[str, PastRuns] = {}

    def begin_sweep(self, watch: Watch, config: Config) -> str:
        """Return what stands in the way of `expect_every`, if anything."""
        before = self._expected
        self._watch = watch
        self._only_looks = config.dry_run
        self._expected = {} if config.dry_run else {rule: path for path, rule in watched_jobs.rules_of(watch).items()}
        try:
            for path in set(before.values()) - set(self._expected.values()):
                watched_jobs.forget(path)
            for rule, path in self._expected.items():
                watched_jobs.note_watching(path, rule)
        except OSError as error:
            return f"`expect_every` raises no alarm, since the daemon cannot write {error.filename}: {error.strerror}"
        return ""

    def record(self, runs: Sequence[Run], problems_of: set[str]) -> bool:
        """Return whether a job's problem may have begun or ended. `problems_of` has the jobs that have one."""
        for run in runs:
            if run.ending.outcome is RunOutcome.FINISHED and run.seconds is not None:
                self.holds.add(run.lock, run.seconds)
        failed = [run for run in runs if run.ending.outcome is not RunOutcome.FINISHED and not run.is_wrapped]
        for run in failed[:_MOST_ENTRIES]:
            _log(run)
        if self._only_looks or not runs:
            return False
        concerned = {run.lock for run in runs} | self._note_successes(runs)
        by_lock = defaultdict(list)
        for run in runs:
            by_lock[run.lock].append(run)
        self._change({lock: partial(reduce, PastRuns.after, its_runs) for lock, its_runs in by_lock.items()})
        crashing = {lock for lock in by_lock if self._past.get(lock, PastRuns()).is_crashing(time.time())}
        succeeded = {run.lock for run in runs if run.ending.outcome is RunOutcome.FINISHED}
        return bool(crashing - problems_of or (succeeded and concerned & problems_of))

    def _note_successes(self, runs: Sequence[Run]) -> set[str]:
        """Return the paths of their rules, which may be patterns."""
        latest = {}
        for run in runs if self._expected else ():
            rule = rule_for(self._watch.rules, run.lock.removeprefix(self._watch.path).lstrip("/"))
            if rule in self._expected and run.ending.outcome is RunOutcome.FINISHED:
                latest[self._expected[rule]] = run.ended
        for path, ended in latest.items():
            with suppress(OSError):  # the next sweep says why
                watched_jobs.note_success(path, ended)
        return set(latest)

    def note_recoveries(self, crashing: Mapping[str, PastRuns], open_runs: Mapping[str, OpenRun]) -> bool:
        """Return whether one of these jobs has been running for so long that its crashes are over."""
        recovered = []
        for lock, past in crashing.items():
            run = open_runs.get(lock)
            if run and run.is_going_on and time.monotonic() - run.began > past.recovered_after:
                recovered.append(lock)
        return bool(recovered) and not self._only_looks and self._change(dict.fromkeys(recovered, PastRuns.recovered))

    def _change(self, changes: Mapping[str, past_runs.Change]) -> bool:
        with suppress(OSError), Directory.open(self._watch.path) as root:
            self._past = past_runs.change(root, changes, time.time())
            return True
        return False


def _log(run: Run) -> None:
    fields = {
        "LOCK": run.lock,
        "OUTCOME": run.ending.outcome,
        "EXIT_STATUS": run.ending.exit_status,
        "DURATION": None if run.seconds is None else f"{run.seconds:.3f}",
    }
    journal.log(Event.RUN_FAILED, f"{run.lock}: a run ended: {run.ending}", fields, fallback=False)
