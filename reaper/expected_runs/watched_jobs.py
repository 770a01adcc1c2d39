"""A rule's `expect_every`: when the daemon last saw that lock's job finish. It is kept where a reboot leaves it."""

from __future__ import annotations

import os
import time
from collections.abc import Iterator
from typing import Any

from reaper.expected_runs import JobRecord
from reaper.linux import machine, processes
from reaper.linux.processes import Presence
from reaper.model import Rule, Watch
from reaper.state import store
from reaper.state.records import is_seconds

_KIND = "job"
_SIGN_OF_LIFE_EVERY = 300.0  # so that the next daemon knows for how long nobody has watched


def rules_of(watch: Watch) -> dict[str, Rule]:
    """By the path of the lock, which may be a pattern."""
    rules = [rule for rule in watch.rules if rule.expect_every and len(rule.match) == 1]
    return {os.path.join(watch.path, rule.match[0]): rule for rule in reversed(rules)}


def of(watch: Watch) -> Iterator[JobRecord]:
    """Only a daemon sees a job run, so without one nobody can say whether it is overdue."""
    now = time.time()
    for path, rule in rules_of(watch).items():
        stored = (_read(path, uid) for uid in sorted({0, os.geteuid()}))
        fields = next(filter(_has_a_running_daemon, stored), None)
        record = JobRecord(path, now, since=now, expect_every=rule.expect_every, is_from_the_daemon=True)
        if fields:
            yield record._replace(since=fields["since"], last_success=fields.get("last_release"))
        else:
            yield record._replace(lacks_a_daemon=True)


def note_watching(path: str, rule: Rule) -> None:
    now = time.time()
    before = _read(path, os.geteuid())
    fields = {"since": now, **before, **_this_daemon()}
    if before and not _has_a_running_daemon(before) and _may_have_run_unseen(before, rule, now):
        fields["since"] = now
    if fields != before or abs(now - before.get("watched_at", 0)) > _SIGN_OF_LIFE_EVERY:
        store.write(_KIND, path, fields | {"watched_at": now})


def _may_have_run_unseen(before: dict[str, Any], rule: Rule, now: float) -> bool:
    """While the host was up and no daemon was. Then its time begins anew, unless it was overdue already."""
    watched_at = before.get("watched_at")
    if watched_at is None:
        return False
    was_overdue = watched_at > max(before["since"], before.get("last_release", 0)) + (rule.expect_every or 0)
    unwatched_for = min(now - watched_at, machine.uptime())
    return not was_overdue and unwatched_for > 2 * _SIGN_OF_LIFE_EVERY


def note_success(path: str, when: float) -> None:
    before = _read(path, os.geteuid())
    store.write(_KIND, path, {"since": when, **before, **_this_daemon(), "last_release": when})  # the stored name


def forget(path: str) -> None:
    store.write(_KIND, path, {})


def _this_daemon() -> dict[str, Any]:
    place = {"boot_id": machine.boot_id(), "pid_namespace": machine.pid_namespace()}
    return {**place, "pid": os.getpid(), "start_ticks": processes.start_ticks("self")}


def _read(path: str, uid: int) -> dict[str, Any]:
    fields = store.read(_KIND, path, uid)
    times = fields.get("since"), fields.get("last_release", 0), fields.get("watched_at", 0)
    is_whole = all(map(is_seconds, times)) and isinstance(fields.get("pid"), int) and 0 < fields["pid"] < 2**31
    return fields if is_whole else {}


def _has_a_running_daemon(fields: dict[str, Any]) -> bool:
    if not fields or (fields.get("boot_id"), fields.get("pid_namespace")) != (
        machine.boot_id(),
        machine.pid_namespace(),
    ):
        return False
    return processes.presence_of(fields["pid"], fields.get("start_ticks")) is not Presence.EXITED
