"""When a row of runs makes a job crashing."""

import signal
from functools import reduce

import pytest

from reaper.runs import Ending, Run
from reaper.runs.past_runs import PastRuns

DAY = 86400


def after(*runs):
    """Each is a status, a length and whether it left its lock. They follow each other at once."""
    ends = [sum(seconds or 1 for _, seconds, _ in runs[: count + 1]) for count in range(len(runs))]
    made = [Run("a.lock", Ending(status), end, seconds, left) for (status, seconds, left), end in zip(runs, ends)]
    return reduce(PastRuns.after, made, PastRuns())


FINISHED = 0, 60, False
KILLED = signal.SIGKILL, 60, True


@pytest.mark.parametrize(
    "runs, is_crashing",
    [
        ([KILLED] * 3, True),
        ([KILLED] * 2, False),
        ([KILLED, KILLED, FINISHED, KILLED], False),
        ([(1 << 8, 60, True)] * 3, True),
        ([(1 << 8, 60, False)] * 3, False),
        ([FINISHED, *[(signal.SIGTERM, 60, True)] * 3], True),
        ([(signal.SIGTERM, 60, True)] * 3, False),
        ([FINISHED, *[(signal.SIGTERM, 30 * DAY, True)] * 3], False),
        ([FINISHED, *[(signal.SIGTERM, None, True)] * 3], False),
        ([(signal.SIGKILL, 30 * DAY, True)] * 3, False),
    ],
)
def test_a_row_of_runs(runs, is_crashing):
    past = after(*runs)
    assert past.is_crashing(past.last_end) == is_crashing


def test_a_retired_job_stops_crashing():
    past = after(*[KILLED] * 3)
    assert not past.is_crashing(past.last_end + 2 * 3600)


def test_hung_needs_five_runs_an_hour_and_five_times_the_longest():
    assert after(*[FINISHED] * 4).usual is None
    assert after(*[FINISHED] * 5).usual.hung_after == 3600
    assert after(*[FINISHED] * 4, (0, 3600, False)).usual.hung_after == 5 * 3600
    assert after(*[FINISHED] * 5, (signal.SIGTERM, 3600, True)).usual.hung_after == 3600
