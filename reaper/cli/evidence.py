"""The rows in which `explain` and `clear` show the evidence on one lock."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator

import psutil

from reaper import formats
from reaper.cli import one_lock
from reaper.linux import machine
from reaper.model import Judgement, Reason, Rule
from reaper.status import journal_fields, wording
from reaper.status.inspection import Inspection
from reaper.text import duration, printable

Row = tuple[str, str]  # a label, which is empty where the last row goes on, and the text


def show(rows: Iterable[Row]) -> None:
    for label, text in rows:
        print(f"{label + ':' if label else '':<12}{printable(text)}")


def rows_of(inspected: Inspection) -> Iterator[Row]:
    lock, _, located, visit = inspected
    judgement = lock.judgement
    assert judgement and visit, "the lock is there"
    yield "Lock", f"{lock.path} ({judgement.snapshot.kind} of {one_lock.user_name(judgement.snapshot.uid)})"
    yield from _rule(judgement.rule, located.why_unwatched)
    if program := formats.named(*os.path.split(lock.path)):
        yield "Program", f"{program.name}; after a crash, {program.leftover.value}"
    yield from _content(judgement)
    yield from _owner(judgement)
    yield from _age(judgement)
    if lock.held_since:
        yield "Held since", wording.moment(lock.held_since)
    if lock.is_long_held and lock.blocked_for:
        yield "Warning", f"it has blocked others for {duration(lock.blocked_for)}"
    sharing = "shared with other hosts" if visit.hosts.shared else "this host only"
    yield "Directory", f"{visit.root.mount.type}, {sharing}"
    for warning in visit.warnings:
        yield "", warning
    yield "Verdict", f"{'STALE' if judgement.verdict.reap else 'keep'} ({lock.reason}): {lock.why}"


def _rule(rule: Rule, why_unwatched: str) -> Iterator[Row]:
    if not why_unwatched:
        yield "Rule", f"{rule.source} ({_settings(rule) or 'all defaults'})"
        return
    yield "Rule", f"none, so the reaper never touches it: {why_unwatched}"
    yield "", f"judged here by {_settings(rule._replace(match=Rule().match, is_excluded=False)) or 'the defaults'}"


def _content(judgement: Judgement) -> Iterator[Row]:
    yield "Format", judgement.contents.format or "not known"
    if judgement.contents.format != "git":
        nothing = "(not read)" if judgement.snapshot.unread else "(empty)"
        yield "Content", journal_fields.content_of(judgement, 500) or nothing


def _owner(judgement: Judgement) -> Iterator[Row]:
    contents = judgement.contents
    owner = judgement.evidence.owner
    if contents.format and contents.format != "flock":
        known = f"{wording.owner_name(judgement)}: {owner.state}" if contents.pid else "the lock names no process"
        if owner.survivors or owner.reason is Reason.IN_USE:
            yield "Owner", wording.who_lives(judgement)
        else:
            yield "Owner", f"{known} ({owner.detail})" if owner.detail else known
    pids = [judgement.holder] if judgement.holder else owner.survivors[:10] or [owner.live_pid]
    yield from (("Process", _process(pid)) for pid in pids if pid)
    if contents.command and not any(pids):
        yield "Command", contents.command
    is_held = judgement.evidence.kernel_lock
    yield "Kernel", "a process holds a kernel lock on it" if is_held else "no kernel lock on this host"


def _age(judgement: Judgement) -> Iterator[Row]:
    age = judgement.evidence.age
    if age is None:
        return
    contents = judgement.contents
    life = f"{duration(age)} ago" if age > -2 else f"{duration(-age)} in the future"
    ttl = judgement.rule.ttl_for(contents) if contents.format not in ("", "flock") else None
    source = "lock" if contents.ttl else "rule"
    limit = f"ttl {duration(ttl)}, from the {source}" if ttl else "no ttl applies"
    yield "Last seen", f"{life}; {limit}"
    older_by = judgement.snapshot.changed - judgement.snapshot.modified
    if older_by > 2:
        counts_from = "age counts from its ctime: when it was put in place or last changed"
        yield "", f"its mtime is {duration(older_by)} older, but {counts_from}"


def _settings(rule: Rule) -> str:
    def spelled(value: object) -> str:
        if value is rule.max_reaps and rule.max_reaps:
            return f"{rule.max_reaps[0]}/{duration(rule.max_reaps[1])}"
        return " ".join(value) if isinstance(value, tuple) else wording.spelled(value)

    defaults = Rule(source=rule.source)._asdict()
    return ", ".join(f"{key}: {spelled(value)}" for key, value in rule._asdict().items() if value != defaults[key])


def _process(pid: int) -> str:
    try:
        process = psutil.Process(pid)
        command = " ".join(process.cmdline())[:300] or process.name()
        started = wording.moment(process.create_time())
        state = ", stopped" if process.status() == psutil.STATUS_STOPPED else ""
        return f"PID {pid}, `{command}`, user {process.username()}, on {machine.host_name()}, since {started}{state}"
    except psutil.Error:
        return f"PID {pid} on {machine.host_name()}; only root can see more"
