"""The next step for one lock or one job. Every command and the journal take it from here.

`--force` is offered only after what to check, and never while a process is known to use the lock.
"""

from __future__ import annotations

import os
import pwd
import time
from collections.abc import Sequence
from functools import lru_cache
from itertools import islice
from math import ceil

from reaper import formats
from reaper.compat import NamedTuple
from reaper.expected_runs import JobRecord
from reaper.formats.fields import Format
from reaper.linux import open_files, processes
from reaper.linux.processes import Presence
from reaper.model import (
    COMMAND_LINE,
    DEFAULT_FILE,
    FileKind,
    Judgement,
    Outcome,
    OwnerState,
    Reason,
    Rule,
    Unrecognised,
)
from reaper.status import appearance, freeing_rules, time_limits, wording
from reaper.status.appearance import DirectoryIs
from reaper.status.causes import Condition
from reaper.text import duration, pattern_for, shell_word, yaml_word

_MOST_PIDS = 20
TO_CLEAR_AN_EXCLUDED_LOCK = "if you are sure that it is a stale lock, use --force"


class LockContext(NamedTuple):
    """What is known of a lock beside the gate's judgement."""

    config_file: str | None
    is_watched: bool = True
    is_meant_as_a_lock: bool = True  # a rule or a job's script takes that name for one
    program: Format | None = None  # that uses such a name
    is_found_by_content: bool = False
    directory_is: DirectoryIs = DirectoryIs.A_PLACE


class Step(NamedTuple):
    text: str
    is_needed: bool = True
    offers_clear: bool = False
    command: str = ""  # the one in it that ends the problem
    condition: str = ""  # for that command, in a few words
    is_a_sweeps_task: bool = False  # so it should not be needed
    if_hung: str = ""  # for a job that seems to be at work, where the administrator may know better

    def after(self, words: str) -> Step:
        return self._replace(text=words + self.text)

    def followed_by(self, words: str) -> Step:
        return self._replace(text=self.text + words)


NO_STEP = Step("none", is_needed=False)


def nothing(why: str) -> Step:
    return NO_STEP.followed_by(f": {why}")


def _nothing_while(condition: str) -> Step:
    return NO_STEP.followed_by(f" while {condition}")


def for_lock(outcome: Outcome, context: LockContext) -> Step:
    rule = outcome.judgement.rule if outcome.judgement else Rule()
    return with_a_command(_for_lock(outcome, context), outcome.path, _flags_for(rule, context.config_file))


def with_a_command(step: Step, lock: str, flags: Sequence[str] = ()) -> Step:
    """Where no single command will do, a table shows the one that gives the whole advice."""
    if step.command or not step.is_needed:
        return step
    return step._replace(command=" ".join(["reaper explain", shell_word(lock), *flags]), condition="to see what to do")


def _for_lock(outcome: Outcome, context: LockContext) -> Step:
    judgement = outcome.judgement
    if outcome.error:
        return Step(outcome.error)
    if judgement is None:
        return NO_STEP
    if outcome.reason in (Reason.CHANGED, Reason.PREPARING):
        return nothing(wording.why(outcome))
    step = _LockAdviser(outcome.path, judgement, context).next_step()
    if not step.is_needed and _holders(judgement) and not time_limits.is_kept_by_a_guess(judgement):
        step = step._replace(if_hung=_how_to_end(judgement).text)
    if context.is_found_by_content and step.is_needed:
        step = step._replace(command="")  # the condition would be too long for a table
        return step.after("only its content looks like a lock; if it is one, ")
    if context.directory_is is not DirectoryIs.A_PLACE and step.offers_clear:
        caution = _for_a_mkdir_lock(outcome.path, judgement)
        return step.after(f"{caution}. If that directory is always there, ")._replace(is_needed=True, command="")
    return step


def for_a_lock_in_the_way(outcome: Outcome, context: LockContext) -> Step:
    step = for_lock(outcome, context)
    if step.is_needed or outcome.judgement is None:
        return step
    return _LockAdviser(outcome.path, outcome.judgement, context).step_if_in_the_way() or step


def for_job(job: JobRecord, condition: Condition) -> Step:
    """For one whose lock is not in its way."""
    if job.lacks_a_daemon:
        return _to_run("systemctl start reaper", "to start the daemon").after("start the daemon: ")
    if job.damage:
        return with_a_command(Step("run the job once, which writes its record anew"), job.path)
    retiring = "take `expect_every` out of its rule" if job.is_from_the_daemon else "use `reaper clear`"
    if_retired = f"; if it is retired, {retiring}" if job.expect_every else ""
    if condition is Condition.NOT_STARTED:
        step = _to_run("reaper cron", "to see whether cron can start it")
        return step.after("see in cron's log, and with ").followed_by(f", whether it still starts{if_retired}")
    step = _to_run(f"reaper report {shell_word(job.path)}", "to see how its runs ended")
    return step.after("see how its runs ended with ").followed_by(f", then run it by hand and mend it{if_retired}")


def _to_run(command: str, condition: str = "") -> Step:
    return Step(f"`{command}`", command=command, condition=condition)


def _for_a_mkdir_lock(path: str, judgement: Judgement) -> str:
    directory = os.path.dirname(path)
    condition = f"if its job makes {directory} as its lock"
    if judgement.verdict.reap and judgement.name != "pid":  # a `pid` is in doubt only among unusual files
        return f"{condition}, both must go: `reaper clear {shell_word(directory)} --format dir`"
    return f"{condition}, never remove this file without it"


def _how_to_end(judgement: Judgement) -> Step:
    """For a job that is surely the holder. Killing only a wrapper would leave the work running."""
    holders = _holders(judgement)
    job = list(islice(processes.descendants(holders, processes.children_of), _MOST_PIDS + 1))
    if len(job) > _MOST_PIDS or any(map(_must_not_be_killed, holders)):
        look = _to_run(f"ps -f --forest {_listed(job)}", "to see whether this is the job at all")
        return look.after("this may not be the job, so do not kill it unseen: look at ")
    is_a_leftover = time_limits.is_held_by_a_leftover(judgement)
    kill = _to_run(f"kill {_listed(job)}", "if that should not run on" if is_a_leftover else "if it hangs")
    kill = kill.after(f"check with `ps -f {_listed(job)}`; if that is the job and it hangs, end it with ")
    return kill if is_a_leftover else kill.followed_by(_timeout_advice(judgement))


def _timeout_advice(judgement: Judgement) -> str:
    usual = judgement.evidence.usual_runs
    limit = f"{ceil(usual.hung_after / 3600)}h" if usual else "LIMIT"
    return f". To end such a run by itself, put `timeout {limit}` before the command on the job's line"


def _holders(judgement: Judgement) -> Sequence[int]:
    owner = judgement.evidence.owner
    if judgement.evidence.kernel_lock:
        return [judgement.holder] if judgement.holder else []
    if owner.state is not OwnerState.ALIVE or not owner.live_pid:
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


class _LockAdviser:
    def __init__(self, path: str, judgement: Judgement, context: LockContext) -> None:
        self._path = path
        self._judgement = judgement
        self._context = context
        self._evidence = judgement.evidence
        self._owner = judgement.evidence.owner
        self._reason = judgement.verdict.reason

    def next_step(self) -> Step:
        judgement = self._judgement
        if self._reason is Reason.EXCLUDED:
            return nothing("the config excludes it")
        if self._reason is Reason.PROTECTED:
            return self._for_a_protected_file()
        if appearance.is_an_idle_flock_file(judgement):
            return nothing("it blocks nobody")
        if appearance.is_plainly_no_lock(judgement):
            return nothing("this is not a lock" + (", so you may `exclude` it" if self._context.is_watched else ""))
        if appearance.is_some_other_file(judgement) and not self._context.is_meant_as_a_lock:
            return nothing("this is not a lock")
        if self._reason is Reason.PAUSED:
            return self._clear(condition="to free it in spite of the pause").after(
                "end the pause with `reaper resume`, or run "
            )
        if self._reason is Reason.CRASH_LOOP:
            return self._clear(condition="once its job is mended").after("find out why its job keeps crashing, then ")
        if self._evidence.kernel_lock or self._owner.state is OwnerState.ALIVE:
            return self._beside_a_live_process()
        if judgement.verdict.reap:
            return self._clear()._replace(is_a_sweeps_task=self._context.is_watched and not judgement.rule.dry_run)
        if self._reason in (Reason.TOO_YOUNG, Reason.SETTLING):
            return nothing(wording.why_kept(judgement))
        step = self._without_proof()
        if judgement.verdict.due is not None and step.is_needed:
            waiting = nothing(f"it expires in {duration(judgement.verdict.due)} unless it is touched. To be sooner, ")
            return step.after(waiting.text)._replace(is_needed=False)
        return step.followed_by(self._freeing_rule())

    def step_if_in_the_way(self) -> Step | None:
        if _holders(self._judgement):
            return _how_to_end(self._judgement).followed_by(self._for_a_daemon_left_on_purpose())
        if appearance.is_an_idle_flock_file(self._judgement):
            return self._force("once no job flocks it").after(
                "`flock` has left this file; once no job flocks it any more, "
            )
        return None

    def _clear(self, *flags: str, condition: str = "") -> Step:
        same_rule = _flags_for(self._judgement.rule, self._context.config_file)
        command = " ".join(["reaper clear", shell_word(self._path), *same_rule, *flags])
        return _to_run(command, condition)._replace(offers_clear=True)

    def _for_a_protected_file(self) -> Step:
        program = formats.named(*os.path.split(self._path))
        protected = self._evidence.contents
        assert isinstance(protected, Unrecognised)
        what = f"it is {protected.why}"
        if self._owner.state is OwnerState.ALIVE and self._owner.live_pid and not self._owner.doubt:
            return nothing(f"process {processes.describe([self._owner.live_pid])} is at work")
        if not (program and program.unlock):
            return Step(what) if protected.blocks else nothing(what)
        if program.blocks_when_empty and not protected.blocks:
            return nothing(what)
        unlock = program.unlock.format(path=shell_word(self._path))
        condition = f"if {program.name} is not running, here or on another host"
        return _to_run(unlock, condition).after(f"{what}; {condition}, ")

    def _beside_a_live_process(self) -> Step:
        judgement = self._judgement
        holders = _holders(judgement)
        if not holders:
            return Step("find the process that uses it, as root with `lslocks` or `fuser`")
        if time_limits.is_kept_by_a_guess(judgement):
            return self._beside_a_guess(holders)
        if time_limits.is_stopped_for_good(judgement):
            group = processes.group_of(holders[0])
            peers = [pid for pid in processes.all_pids() if processes.group_of(pid) == group]
            stopped = [pid for pid in dict.fromkeys([*holders, *peers]) if processes.look(pid).is_stopped]
            go_on = _to_run(f"kill -CONT {_listed(stopped or holders)}", "to let it go on")
            return go_on.after("its holder is stopped, as by Ctrl-Z; ").followed_by(" lets it go on")
        if self._owner.is_a_worker:
            worker = f"process {holders[0]} is a {processes.name_of(holders[0])} worker, which outlives its request"
            return Step(f"{worker}, so the lock may be stale although it lives{self._freeing_rule()}")
        if time_limits.is_long_held(judgement) or self._reason in (Reason.OVERDUE, Reason.EXPIRED):
            return _how_to_end(judgement).followed_by(self._for_a_daemon_left_on_purpose())
        return nothing(wording.why_kept(judgement) if self._evidence.kernel_lock else wording.who_lives(judgement))

    def _for_a_daemon_left_on_purpose(self) -> str:
        if self._owner.reason is not Reason.CHILDREN_RUNNING:
            return ""
        ignore = wording.setting(self._judgement.rule, "children", "ignore")
        return f". If the job is meant to leave that running, say {ignore}"

    def _beside_a_guess(self, pids: Sequence[int]) -> Step:
        check = f"look at `ps -f {_listed(pids)}`; if that is this job's work, wait for it; if not, "
        return (
            self._force(f"if process {_listed(pids[:3])} is not its work")
            .after(check)
            .followed_by(self._for_a_daemon_left_on_purpose())
        )

    def _without_proof(self) -> Step:
        judgement = self._judgement
        contents = judgement.contents
        if self._evidence.in_use and self._evidence.is_shared:
            return self._force_after("run `pgrep -a git` on every host")
        if self._evidence.in_use:
            return _nothing_while(f"git runs: {self._evidence.in_use}")
        if users := self._users():
            return _nothing_while(f"process {processes.describe(users)} runs, which seems to use it")
        if self._owner.survivors and not self._owner.live_pid:
            return Step(f"ask a reaper that sees all processes: `sudo reaper explain {shell_word(self._path)}`")
        if self._owner.live_pid:
            if time_limits.is_kept_by_a_namesake(judgement) and time_limits.is_long_held(judgement):
                return self._beside_a_guess([self._owner.live_pid])
            return _nothing_while(f"it may be in use: {self._owner.detail}; see `ps -f {self._owner.live_pid}`")
        if self._owner.reason is Reason.FOREIGN_HOST and contents.pid:
            if time_limits.is_left_to_its_host(judgement):
                return nothing(f"the reaper on {contents.host} looks after it")
            check = f"run `ps -f {contents.pid}` on {contents.host}, unless that host or container has gone"
            return self._force_after(check)._replace(condition=f"if its job is not running on {contents.host}")
        if "git" in (contents.format, appearance.likely_format(judgement)):
            return self._force_after("no git is at work there now, but check with `pgrep -a git`")
        where = "on every host" if self._evidence.is_shared else f"in `{self._ps_of_its_user()}`"
        step = self._force_after(f"look for its job {where}")
        if appearance.is_only_empty(judgement) and not appearance.seems_to_block(judgement):
            flock = wording.setting(judgement.rule, "format", "flock")
            step = step._replace(condition=f"{step.condition}, and no job flocks the file")
            return step.after(f"if jobs flock it, it blocks nobody: leave it, and say {flock}. Otherwise ")
        return step

    def _force_after(self, check: str) -> Step:
        condition = "if its job is not running on any host" if self._evidence.is_shared else "if its job is not running"
        return self._force(condition).after(f"{check}; if that job is not running, ")

    def _force(self, condition: str) -> Step:
        snapshot = self._judgement.snapshot
        if snapshot.unread and self._judgement.contents.format != "git":
            return Step("look at it and remove it yourself, since the reaper deletes only what it can journal")
        if snapshot.kind is FileKind.DIRECTORY and not self._judgement.contents.format:
            return Step(f"look at what is in it, and then `rm -r {shell_word(self._path)}`")
        return self._clear("--force", condition=condition)

    def _users(self) -> list[int]:
        """Return the processes that have the lock open, or whose PID is in its name."""
        judgement = self._judgement
        descriptors = _descriptors(int(time.monotonic()))
        users = set()
        for name, file in judgement.snapshot.entries or [(judgement.name, judgement.snapshot)]:
            openers = open_files.openers_among(descriptors.get(name, ()), file)
            users |= {opener.pid for opener in openers if not opener.is_a_reaper}
        named = None if judgement.contents.pid else appearance.pid_in(judgement.name)
        if named and processes.look(named).presence is Presence.RUNNING:
            users.add(named)
        return sorted(users)

    def _ps_of_its_user(self) -> str:
        try:
            return f"ps -fu {shell_word(pwd.getpwuid(self._judgement.snapshot.uid).pw_name)}"
        except KeyError:
            return f"ps -fu {self._judgement.snapshot.uid}"

    def _freeing_rule(self) -> str:
        freeing = freeing_rules.for_lock(self._judgement)
        if freeing is None:
            return ""
        rule = self._judgement.rule
        pattern = pattern_for(self._judgement.name)
        # For this name alone: the same rule could be unsafe for its neighbours.
        keys = {"match": shell_word(pattern) if rule.source == COMMAND_LINE else yaml_word(pattern), **freeing.keys}
        settings = ", ".join(wording.setting(rule, key, value) for key, value in keys.items())
        return f". A rule that frees it, {freeing.condition}: {settings}"


def _flags_for(rule: Rule, config_file: str | None) -> list[str]:
    """Return the flags with which `reaper clear` judges the lock by the same rule."""
    if rule.source != COMMAND_LINE:
        return ["-c", shell_word(config_file)] if config_file and config_file != DEFAULT_FILE else []
    flags = []
    for key in ("format", "ttl", "ownerless_ttl", "shared", "owner", "children"):
        value = getattr(rule, key)
        if value != Rule._field_defaults[key]:
            flags += [f"--{key.replace('_', '-')}", shell_word(wording.spelled(value))]
    return flags
