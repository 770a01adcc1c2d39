"""A rule's `expect_every`: when the daemon last saw that lock released. It is kept where a reboot leaves it."""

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


def rules_of(watch: Watch) -> dict[str, Rule]:
    """By the path of the lock, which may be a pattern."""
    rules = [rule for rule in watch.rules if rule.expect_every and len(rule.match) == 1]
    return {os.path.join(watch.path, rule.match[0]): rule for rule in reversed(rules)}


def of(watch: Watch) -> Iterator[JobRecord]:
    """Only those that a daemon watches now. Nothing else would see the job run."""
    for path, rule in rules_of(watch).items():
        for uid in {0, os.geteuid()}:
            fields = _read(path, uid)
            if fields and _is_running(fields):
                last = fields.get("last_release")
                yield JobRecord(
                    path, time.time(), fields["since"], rule.expect_every, last_success=last, is_only_watched=True
                )
                break


def note(path: str, released: float | None = None) -> None:
    """That this daemon watches it."""
    before = _read(path, os.geteuid())
    daemon = {"boot_id": machine.boot_id(), "pid_namespace": machine.pid_namespace(), "pid": os.getpid()}
    fields = {"since": time.time(), **before, **daemon, "start_ticks": processes.start_ticks("self")}
    if released:
        fields["last_release"] = released
    if fields != before:
        store.write(_KIND, path, fields)


def forget(path: str) -> None:
    store.write(_KIND, path, {})


def _read(path: str, uid: int) -> dict[str, Any]:
    fields = store.read(_KIND, path, uid)
    is_whole = is_seconds(fields.get("since")) and is_seconds(fields.get("last_release", 0))
    return fields if is_whole and isinstance(fields.get("pid"), int) and 0 < fields["pid"] < 2**31 else {}


def _is_running(daemon: dict[str, Any]) -> bool:
    if (daemon.get("boot_id"), daemon.get("pid_namespace")) != (machine.boot_id(), machine.pid_namespace()):
        return False
    return processes.presence_of(daemon["pid"], daemon.get("start_ticks")) is not Presence.EXITED
