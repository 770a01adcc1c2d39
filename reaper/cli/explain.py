"""`reaper explain`: the evidence on one lock, the verdict, and the next step."""

from __future__ import annotations

import os
import shlex
from argparse import Namespace
from collections.abc import Iterable, Iterator
from contextlib import suppress

import psutil

from reaper import formats
from reaper.cli import single
from reaper.cli.parsing import Parser
from reaper.linux import machine, processes
from reaper.model import Judgement, Kind, Outcome, Reason, Rule, State
from reaper.report import attention, journal, past, wording
from reaper.sweep.rules import Located
from reaper.sweep.visit import Visit
from reaper.sweep.walk import Access, Sweep
from reaper.text import duration, printable

_EXAMPLES = """\
examples:
  reaper explain /run/lock/myapp/import.lock
  reaper explain import.lock --format marker --ttl 1h      try out a rule"""


def parser() -> Parser:
    usage = "reaper explain LOCK [-c FILE | -w DIR ...]"
    parser = Parser("explain", usage, "Shows the evidence on one lock, the verdict and the next step.", _EXAMPLES)
    single.add_to(parser)
    return parser


def main(arguments: list[str]) -> int:
    command = parser()
    args = command.parse_args(arguments)
    located = single.locate(command, args)
    try:
        with Sweep(located.watch, located.config, Access.LEARN) as sweep:
            outcomes, job = single.sweep_one(sweep, located), single.job_of(args.lock, sweep)
        if not (outcomes or job):
            raise FileNotFoundError
        if outcomes and outcomes[0].error:
            raise OSError(outcomes[0].error)
    except OSError as error:
        show(_history(located, args.lock))
        return single.complain(args.lock, error)
    rows = [("Job", wording.how_it_goes(job))] if job else []
    if outcomes and (judgement := outcomes[0].judgement):
        rows = [*evidence(outcomes[0], judgement, sweep.visit, located.uncovered), *rows]
        rows.append(("Next", _next_step(outcomes[0].path, judgement, located, args)))
    else:
        rows.insert(0, ("Lock", f"{args.lock} is free"))
    history = _history(located, args.lock)
    show([*rows[:-1], *history, rows[-1]] if outcomes else [*rows, *history])
    return 0


def _history(located: Located, lock: str) -> list[tuple[str, str]]:
    paths = {os.path.abspath(lock), os.path.join(located.watch.path, located.relative)}
    lines = []
    with suppress(OSError):
        for entry in (
            past.entries(*(f"REAPER_LOCK={printable(path)}" for path in paths), "--lines=5")
            if journal.is_reached()
            else ()
        ):
            uid, when = int(entry.get("_UID", 0)), wording.moment(int(entry["__REALTIME_TIMESTAMP"]) / 1e6)
            line = f"{when} {entry.get('MESSAGE', '')[:300]}"
            lines.append(f"{line} [logged by {single.user_name(uid)}]" if uid else line)
    return [("" if number else "History", line) for number, line in enumerate(lines)]


def show(rows: Iterable[tuple[str, str]]) -> None:
    for label, text in rows:
        print(f"{label + ':' if label else '':<12}{printable(text)}")


def evidence(outcome: Outcome, judgement: Judgement, visit: Visit, uncovered: str) -> Iterator[tuple[str, str]]:
    snapshot, facts, contents, rule = judgement.snapshot, judgement.evidence, judgement.contents, judgement.rule
    yield "Lock", f"{outcome.path} ({snapshot.kind} of {single.user_name(snapshot.uid)})"
    if uncovered:
        yield "Rule", f"none, so the reaper never touches it: {uncovered}"
        yield "", f"judged here by {_settings(rule._replace(match=Rule().match, is_excluded=False)) or 'the defaults'}"
    else:
        yield "Rule", f"{rule.source} ({_settings(rule) or 'all defaults'})"
    if program := formats.named(*os.path.split(outcome.path)):
        yield "Program", f"{program.name}; after a crash, {program.leftover.value}"
    yield "Format", contents.format or "not known"
    if contents.format != "git":
        yield "Content", wording.content_of(judgement, 500) or ("(not read)" if snapshot.unread else "(empty)")
    if contents.format and contents.format != "flock":
        known = f"{wording.owner_name(judgement)}: {facts.owner.state}" if contents.pid else "the lock names no process"
        if facts.owner.survivors or facts.owner.reason is Reason.IN_USE:
            yield "Owner", wording.who_lives(judgement)
        else:
            yield "Owner", f"{known} ({facts.owner.detail})" if facts.owner.detail else known
    pids = [judgement.holder] if judgement.holder else facts.owner.survivors[:10] or [facts.owner.live_pid]
    yield from (("Process", _process(pid)) for pid in pids if pid)
    if contents.command and not any(pids):
        yield "Command", contents.command
    yield "Kernel", "a process holds a kernel lock on it" if facts.kernel_lock else "no kernel lock on this host"
    if facts.age is not None:
        life = f"{duration(facts.age)} ago" if facts.age > -2 else f"{duration(-facts.age)} in the future"
        ttl = rule.ttl_for(contents) if contents.format not in ("", "flock") else None
        limit = f"ttl {duration(ttl)}, from the {'lock' if contents.ttl else 'rule'}" if ttl else "no ttl applies"
        yield "Last seen", f"{life}; {limit}"
        if snapshot.changed - snapshot.modified > 2:
            older = duration(snapshot.changed - snapshot.modified)
            yield (
                "",
                f"its mtime is {older} older, but age counts from its ctime: when it was put in place or last changed",
            )
    if outcome.since:
        yield "Held since", wording.moment(outcome.since)
    if attention.is_long_held(judgement) and (blocked_for := attention.blocking(judgement)):
        yield "Warning", f"it has blocked others for {duration(blocked_for)}"
    yield (
        "Directory",
        f"{visit.root.mount.type}, {'shared with other hosts' if visit.hosts.shared else 'this host only'}",
    )
    for problem in visit.problems:
        yield "", problem
    yield (
        "Verdict",
        f"{'STALE' if judgement.verdict.reap else 'keep'} ({outcome.reason}): {wording.why(outcome)}",
    )


def _settings(rule: Rule) -> str:
    def spelled(value: object) -> str:
        if value is rule.max_reaps and rule.max_reaps:
            return f"{rule.max_reaps[0]}/{duration(rule.max_reaps[1])}"
        if isinstance(value, tuple):
            return " ".join(value)
        if isinstance(value, float):
            return duration(value)
        return str(value).lower() if isinstance(value, bool) else str(value)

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


def _how_to_end(pids: Iterable[int]) -> str:
    """Killing only a wrapper would leave the work running, and some processes must not be killed at all."""
    try:
        ours = {each.pid for each in (psutil.Process(), *psutil.Process().parents())}
        roots = [psutil.Process(pid) for pid in pids]
        job = list(dict.fromkeys(each for root in roots for each in (root, *root.children(recursive=True))))
        listed = " ".join(str(each.pid) for each in job)
        if len(job) <= 20 and not any(each.pid in ours or each.pid == 1 or _is_no_job(each.pid) for each in roots):
            return f"check with `ps -f {listed}`; if that is the job and it hangs, end it with `kill {listed}`"
        return f"this may not be the job, so do not kill it unseen: look at `ps -f --forest {listed}`"
    except psutil.Error:
        return "the process has just ended, or only root can see it; run this again"


def _is_no_job(pid: int) -> bool:
    """A kernel thread has no command, and a reaper looks after locks that may be other jobs'."""
    return not processes.command_of(pid) or processes.is_a_reaper(pid)


def _next_step(path: str, judgement: Judgement, located: Located, args: Namespace) -> str:
    reason, contents, owner = judgement.verdict.reason, judgement.contents, judgement.evidence.owner
    clear = shlex.join(["reaper", "clear", path, *(["-c", args.config] if args.config else [])])
    if reason is Reason.EXCLUDED:
        return "leave it in place, since the config excludes it"
    if judgement.verdict.reap and owner.state is not State.ALIVE:
        if located.uncovered or judgement.rule.dry_run:
            return f"`{clear}` removes it now"
        return f"`{clear}` removes it now; so would a sweep, so see `systemctl status reaper`"
    if reason is Reason.HELD:
        return _how_to_end([judgement.holder]) if judgement.holder else "find the holder as root, with `lslocks`"
    if attention.is_kept_by_a_guess(judgement):
        look = f"ps -f {' '.join(map(str, owner.survivors[:20] or [owner.live_pid]))}"
        return f"look at `{look}`; if that is this job's work, wait for it; if not, `{clear} --force`"
    if owner.state is State.ALIVE and owner.live_pid:
        return _how_to_end(owner.survivors or [owner.live_pid])
    if reason is Reason.PROTECTED and attention.never_goes(judgement):
        return "if its program is not running, do as the verdict says"
    if reason in (Reason.PROTECTED, Reason.KERNEL_MANAGED):
        return "leave it in place"
    if reason is Reason.PAUSED:
        return f"end the pause with `reaper resume`, or run `{clear}`"
    if reason is Reason.CRASH_LOOP:
        return f"find out why its job keeps crashing, then `{clear}`"
    if reason in (Reason.TOO_YOUNG, Reason.SETTLING, Reason.IN_USE):
        return f"wait, or if you are sure that nothing uses it, `{clear} --force`"
    if reason is Reason.AMBIGUOUS:
        return f"see how its job takes it, and declare it; if it is a lock that no job uses, `{clear} --force`"
    if reason is Reason.UNRECOGNISED and (judgement.snapshot.kind is Kind.DIRECTORY or judgement.snapshot.unread):
        return "look at it yourself; if it is no lock, add its name to `exclude`"
    if reason is Reason.UNRECOGNISED:
        return f"if it is no lock, `exclude` it; if it is, describe it with a regex `format`, or run `{clear} --force`"
    if contents.host and contents.pid and owner.reason is Reason.FOREIGN_HOST:
        return f"on {contents.host}, run `ps -fp {contents.pid}`; if the job is gone, `{clear} --force`"
    return f"make sure that the job is not running, then `{clear} --force`"
