"""The next step for one lock. Every command and the journal take it from here.

`--force` is offered in one place only, after what to check, and never while a process is known to use the lock.
"""

from __future__ import annotations

import os
import pwd
import time
from collections.abc import Sequence
from functools import lru_cache
from itertools import islice

from reaper import formats
from reaper.expected_runs import JobRecord
from reaper.linux import open_files, processes
from reaper.linux.processes import Presence
from reaper.model import COMMAND_LINE, DEFAULT_FILE, Judgement, Kind, Outcome, Reason, Rule, State, Unrecognised
from reaper.status import appearance, freeing_rules, time_limits, wording
from reaper.text import duration, pattern_for, shell_word, yaml_word

_MOST_PIDS = 20


def next_step(outcome: Outcome, config_file: str | None, is_watched: bool = True) -> str:
    """It begins with "none" if there is nothing to do."""
    judgement = outcome.judgement
    if judgement is None or outcome.error:
        return outcome.error or "none"
    return _Adviser(outcome.path, judgement, config_file, is_watched).next_step()


def next_step_for(job: JobRecord) -> str:
    if not job.is_overdue:
        return "none: it is on time"
    if job.is_only_watched:
        return "see in cron's log whether it still starts; if it is retired, take `expect_every` out of its rule"
    return f"see why in `journalctl REAPER_LOCK={shell_word(job.path)}` and in cron's log"


def how_to_end(judgement: Judgement) -> str:
    """For a job that is surely the holder. Killing only a wrapper would leave the work running."""
    roots = _holders(judgement)
    job = list(islice(processes.descendants(roots, processes.children_of), _MOST_PIDS + 1))
    if len(job) > _MOST_PIDS or any(map(_must_not_be_killed, roots)):
        return f"this may not be the job, so do not kill it unseen: look at `ps -f --forest {_listed(job)}`"
    return f"check with `ps -f {_listed(job)}`; if that is the job and it hangs, end it with `kill {_listed(job)}`"


def has_a_sure_holder(judgement: Judgement) -> bool:
    return bool(_holders(judgement)) and not time_limits.is_kept_by_a_guess(judgement)


def _holders(judgement: Judgement) -> Sequence[int]:
    owner = judgement.evidence.owner
    if judgement.evidence.kernel_lock:
        return [judgement.holder] if judgement.holder else []
    if owner.state is not State.ALIVE or not owner.live_pid:
        return []
    return [pid for pid in owner.survivors if pid] or [owner.live_pid]


def _must_not_be_killed(pid: int) -> bool:
    """A kernel thread has no command, a reaper looks after other jobs' locks too, and one may be our own shell."""
    if pid == 1 or not processes.command_of(pid) or processes.is_a_reaper(pid):
        return True
    return pid == os.getpid() or pid in processes.ancestors_of(os.getpid())


def _listed(pids: Sequence[int]) -> str:
    return " ".join(map(str, pids[:_MOST_PIDS]))


@lru_cache(maxsize=1)
def _descriptors(second: int) -> dict[str, list[tuple[int, str]]]:
    """All locks of the same second share the search."""
    return open_files.descriptors_by_name()


class _Adviser:
    def __init__(self, path: str, judgement: Judgement, config_file: str | None, is_watched: bool) -> None:
        self._path, self._judgement, self._is_watched = path, judgement, is_watched
        self._evidence, self._owner, self._reason = (
            judgement.evidence,
            judgement.evidence.owner,
            judgement.verdict.reason,
        )
        self._clear = " ".join(["reaper clear", shell_word(path), *_flags_for(judgement.rule, config_file)])

    def next_step(self) -> str:
        judgement, reason = self._judgement, self._reason
        if reason is Reason.EXCLUDED:
            return "none: the config excludes it"
        if reason is Reason.PROTECTED:
            return self._for_a_protected_file()
        if reason is Reason.KERNEL_MANAGED:
            return "none: it blocks nobody"
        if appearance.is_plainly_no_lock(judgement) or (
            appearance.is_some_other_file(judgement) and not self._is_watched
        ):
            return "none: this is not a lock" + (", so you may `exclude` it" if self._is_watched else "")
        if reason is Reason.PAUSED:
            return f"end the pause with `reaper resume`, or run `{self._clear}`"
        if reason is Reason.CRASH_LOOP:
            return f"find out why its job keeps crashing, then `{self._clear}`"
        if self._evidence.kernel_lock or self._owner.state is State.ALIVE:
            return self._beside_a_live_process()
        if judgement.verdict.reap:
            return f"`{self._clear}`"
        if reason in (Reason.TOO_YOUNG, Reason.SETTLING):
            return f"none: {wording.why_kept(judgement)}"
        step = self._without_proof()
        if judgement.verdict.due is not None and not step.startswith("none"):
            return f"none: it expires in {duration(judgement.verdict.due)} unless it is touched. To be sooner, {step}"
        return step + self._cure()

    def _for_a_protected_file(self) -> str:
        program, said = formats.named(*os.path.split(self._path)), self._evidence.contents
        assert isinstance(said, Unrecognised)
        if self._owner.state is State.ALIVE and self._owner.live_pid and not self._owner.doubt:
            return f"none: process {processes.describe([self._owner.live_pid])} is at work"
        if not (program and program.unlock):
            return f"it is {said.why}" if said.blocks else f"none: it is {said.why}"
        if program.blocks_when_empty and not said.blocks:
            return f"none: it is {said.why}"
        unlock = program.unlock.format(path=shell_word(self._path))
        return f"it is {said.why}; if {program.name} is not running, here or on another host, `{unlock}`"

    def _beside_a_live_process(self) -> str:
        judgement, holders = self._judgement, _holders(self._judgement)
        if not holders:
            return "find the process that uses it, as root with `lslocks` or `fuser`"
        if time_limits.is_kept_by_a_guess(judgement):
            return self._beside_a_guess(holders)
        if time_limits.is_stopped(judgement):
            group = processes.group_of(holders[0])
            peers = [pid for pid in processes.all_pids() if processes.group_of(pid) == group]
            stopped = [pid for pid in dict.fromkeys([*holders, *peers]) if processes.look(pid).is_stopped]
            return f"its holder is stopped, as by Ctrl-Z; `kill -CONT {_listed(stopped or holders)}` lets it go on"
        if self._owner.is_a_worker:
            worker = f"process {holders[0]} is a {processes.name_of(holders[0])} worker, which outlives its request"
            return f"{worker}, so the lock may be stale although it lives{self._cure()}"
        if time_limits.is_long_held(judgement) or self._reason in (Reason.OVERDUE, Reason.EXPIRED):
            return how_to_end(judgement) + self._for_a_daemon_left_on_purpose()
        return f"none: {wording.why_kept(judgement) if self._evidence.kernel_lock else wording.who_lives(judgement)}"

    def _for_a_daemon_left_on_purpose(self) -> str:
        if self._owner.reason is not Reason.CHILDREN_RUNNING:
            return ""
        ignore = wording.setting(self._judgement.rule, "children", "ignore")
        return f". If the job is meant to leave that running, say {ignore}"

    def _beside_a_guess(self, pids: Sequence[int]) -> str:
        step = f"look at `ps -f {_listed(pids)}`; if that is this job's work, wait for it; if not, {self._force()}"
        return step + self._for_a_daemon_left_on_purpose()

    def _without_proof(self) -> str:
        judgement, contents = self._judgement, self._judgement.contents
        if self._evidence.in_use and self._evidence.is_shared:
            return self._after("run `pgrep -a git` on every host")
        if self._evidence.in_use:
            return f"none while git runs: {self._evidence.in_use}"
        if users := self._users():
            return f"none while process {processes.describe(users)} runs, which seems to use it"
        if self._owner.survivors and not self._owner.live_pid:
            return f"ask a reaper that sees all processes: `sudo reaper explain {shell_word(self._path)}`"
        if self._owner.live_pid:
            if time_limits.is_long_kept_by_a_namesake(judgement):
                return self._beside_a_guess([self._owner.live_pid])
            return f"none while it may be in use: {self._owner.detail}; see `ps -f {self._owner.live_pid}`"
        if self._owner.reason is Reason.FOREIGN_HOST and contents.pid:
            if time_limits.is_left_to_its_host(judgement):
                return f"none: the reaper on {contents.host} looks after it"
            return self._after(f"run `ps -f {contents.pid}` on {contents.host}, unless that host or container has gone")
        if "git" in (contents.format, appearance.likely_format(judgement)):
            return self._after("no git is at work there now, but check with `pgrep -a git`")
        look = "look for its job on every host" if self._evidence.is_shared else f"look for its job in `{self._ps()}`"
        if appearance.is_only_empty(judgement) and not appearance.seems_to_block(judgement):
            flock = wording.setting(judgement.rule, "format", "flock")
            return f"if jobs flock it, it blocks nobody: leave it, and say {flock}. Otherwise {self._after(look)}"
        return self._after(look)

    def _after(self, check: str) -> str:
        return f"{check}; if that job is not running, {self._force()}"

    def _force(self) -> str:
        snapshot = self._judgement.snapshot
        if snapshot.unread and self._judgement.contents.format != "git":
            return "look at it and remove it yourself, since the reaper deletes only what it can journal"
        if snapshot.kind is Kind.DIRECTORY and not self._judgement.contents.format:
            return f"look at what is in it, and then `rm -r {shell_word(self._path)}`"
        return f"`{self._clear} --force`"

    def _users(self) -> list[int]:
        name, snapshot = self._judgement.name, self._judgement.snapshot
        descriptors = _descriptors(int(time.monotonic()))
        files = snapshot.entries or [(name, snapshot)]
        openers = [each for name, file in files for each in open_files.openers_among(descriptors.get(name, ()), file)]
        users = {opener.pid for opener in openers if not opener.is_a_reaper}
        named = None if self._judgement.contents.pid else appearance.pid_in(name)
        if named and processes.look(named).presence is Presence.RUNNING:
            users.add(named)
        return sorted(users)

    def _ps(self) -> str:
        try:
            return f"ps -fu {shell_word(pwd.getpwuid(self._judgement.snapshot.uid).pw_name)}"
        except KeyError:
            return f"ps -fu {self._judgement.snapshot.uid}"

    def _cure(self) -> str:
        cure = freeing_rules.cure_for(self._judgement)
        if cure is None:
            return ""
        rule, pattern = self._judgement.rule, pattern_for(self._judgement.name)
        # For this name alone: the same rule could be unsafe for its neighbours.
        keys = {"match": shell_word(pattern) if rule.source == COMMAND_LINE else yaml_word(pattern), **cure.keys}
        said = ", ".join(wording.setting(rule, *pair) for pair in keys.items())
        return f". A rule that frees it, {cure.condition}: {said}"


def _flags_for(rule: Rule, config_file: str | None) -> list[str]:
    """With which `reaper clear` judges the lock by the same rule."""
    if rule.source != COMMAND_LINE:
        return ["-c", shell_word(config_file)] if config_file and config_file != DEFAULT_FILE else []
    flags = []
    for key in ("format", "ttl", "ownerless_ttl", "shared", "owner", "children"):
        if (value := getattr(rule, key)) != Rule._field_defaults[key]:
            flags += [f"--{key.replace('_', '-')}", shell_word(wording.spelled(value))]
    return flags
