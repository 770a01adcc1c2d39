"""Say in words how a job last went."""

from __future__ import annotations

from reaper.expected_runs import JobRecord
from reaper.text import duration


def result_of(job: JobRecord) -> str:
    if job.is_from_the_daemon:
        return "released" if job.last_success else "not seen"
    if job.outcome == "exited":
        return f"exit {job.exit_status}" if job.exit_status else "success"
    return job.outcome or ("unfinished" if job.started else "never started")


def how_it_goes(job: JobRecord) -> str:
    if job.is_from_the_daemon:
        ago = duration(job.now - (job.last_success or job.since))
        summary = f"last finished {ago} ago" if job.last_success else f"has not been seen to finish for {ago}"
        return f"its job {summary}, and should run every {duration(job.expect_every or 0)}"
    if job.damage:
        return f"its job may be overdue, but {job.damage}; its next run writes that anew"
    success = (
        f"last succeeded {duration(job.now - job.last_success)} ago" if job.last_success else "has never succeeded"
    )
    start = f"last began on {job.host} {duration(job.now - job.started)} ago: {result_of(job)}" if job.started else ""
    summary = f"its job {success}, and {start or 'has never started'}"
    if not job.is_overdue:
        return summary
    return f"{summary}. It should succeed every {duration(job.expect_every or 0)}"
