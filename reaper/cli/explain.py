"""`reaper explain`: the evidence on one lock, the verdict, and the next step."""

from __future__ import annotations

import os
from argparse import Namespace
from collections.abc import Iterable, Iterator
from contextlib import suppress

import psutil

from reaper import formats, journal
from reaper.cli import one_lock, options
from reaper.cli.parsing import Parser
from reaper.expected_runs import watched_jobs
from reaper.journal import reader
from reaper.linux import machine
from reaper.model import Judgement, Outcome, Reason, Rule
from reaper.status import advice, time_limits, wording
from reaper.sweep.once import Once
from reaper.sweep.walk import Access, Sweep
from reaper.text import duration, printable, shell_word
from reaper.watches.rules import Located
from reaper.watches.visit import Visit

_PATIENCE = 5.0
_EXAMPLES = """\
example:
  reaper explain /run/lock/myapp/import.lock"""


def parser() -> Parser:
    usage = "reaper explain LOCK [-c FILE | -w DIR ...]"
    parser = Parser("explain", usage, "Shows the evidence on one lock, the verdict and the next step.", _EXAMPLES)
    one_lock.add_to(parser)
    return parser


def main(arguments: list[str]) -> int:
    command = parser()
    args = command.parse_args(arguments)
    located = one_lock.locate(command, args)
    try:
        with Sweep(located.watch, located.config, Access.LEARN) as sweep:
            outcomes, job = one_lock.sweep_one(sweep, located), one_lock.job_of(args.lock, sweep)
        path = os.path.join(located.watch.path, located.relative)
        job = job or next((each for each in watched_jobs.of(located.watch) if each.path == path), None)
        if not (outcomes or job):
            raise FileNotFoundError
        if outcomes and outcomes[0].error:
            raise OSError(outcomes[0].error)
    except OSError as error:
        show(_history(located, args.lock))
        if isinstance(error, FileNotFoundError) and (namesakes := _namesakes(command, args)):
            journal.complain(f"there is no {os.path.abspath(args.lock)}; did you mean {' or '.join(namesakes)}?")
            return 1
        return one_lock.complain(args.lock, error)
    rows = [("Job", wording.how_it_goes(job))] if job else []
    rows += _history(located, args.lock)
    if outcomes and (judgement := outcomes[0].judgement):
        show([*evidence(outcomes[0], judgement, sweep.visit, located.uncovered), *rows])
        show(_steps(outcomes[0], judgement, located))
    else:
        show([("Lock", f"{args.lock} is free"), *rows])
    return 0


def _namesakes(command: Parser, args: Namespace) -> list[str]:
    """The watched locks and jobs of that name."""
    if not options.names_a_config(args):
        return []
    once = Once(options.load_or_exit(command, args, needs_watches=False), Access.READ, _PATIENCE)
    paths = {outcome.path for _, outcomes in once.run() for outcome in outcomes}
    paths |= {job.path for summary in once.summaries.values() for job in summary.jobs}
    name = os.path.basename(os.path.abspath(args.lock))
    return [shell_word(path) for path in sorted(paths) if os.path.basename(path) == name][:10]


def _steps(outcome: Outcome, judgement: Judgement, located: Located) -> Iterator[tuple[str, str]]:
    step = advice.next_step(outcome, located.config.file, is_watched=not located.uncovered)
    yield "Next", step
    if step.startswith("none") and advice.has_a_sure_holder(judgement):
        yield "If hung", advice.how_to_end(judgement)
    elif judgement.verdict.reap and not (located.uncovered or judgement.rule.dry_run):
        yield "", "a sweep would remove it too, so see `systemctl status reaper`"


def _history(located: Located, lock: str) -> list[tuple[str, str]]:
    paths = {os.path.abspath(lock), os.path.join(located.watch.path, located.relative)}
    lines = []
    with suppress(OSError):
        for entry in (
            reader.entries(*(f"REAPER_LOCK={printable(path)}" for path in paths), "--lines=5")
            if journal.is_reached()
            else ()
        ):
            uid, when = int(entry.get("_UID", 0)), wording.moment(int(entry["__REALTIME_TIMESTAMP"]) / 1e6)
            line = f"{when} {entry.get('MESSAGE', '')[:300]}"
            lines.append(f"{line} [logged by {one_lock.user_name(uid)}]" if uid else line)
    return [("" if number else "History", line) for number, line in enumerate(lines)]


def show(rows: Iterable[tuple[str, str]]) -> None:
    for label, text in rows:
        print(f"{label + ':' if label else '':<12}{printable(text)}")


def evidence(outcome: Outcome, judgement: Judgement, visit: Visit, uncovered: str) -> Iterator[tuple[str, str]]:
    snapshot, facts, contents, rule = judgement.snapshot, judgement.evidence, judgement.contents, judgement.rule
    yield "Lock", f"{outcome.path} ({snapshot.kind} of {one_lock.user_name(snapshot.uid)})"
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
    if time_limits.is_long_held(judgement) and (blocked_for := time_limits.blocking(judgement)):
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
