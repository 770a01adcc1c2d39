"""`reaper clear`: remove one lock by hand, through the same gate as a sweep, and log it."""

from __future__ import annotations

import os
import sys

from reaper import journal
from reaper.cli import explain, one_lock, options
from reaper.cli.parsing import Parser
from reaper.expected_runs import JobRecord, job_records
from reaper.gate.nomination import Forced, Ordered
from reaper.hooks import Hooks
from reaper.journal import Event
from reaper.linux.directory import Directory
from reaper.model import Action, Judgement, Reason, State
from reaper.status import advice, wording
from reaper.sweep.nominating import Order
from reaper.sweep.walk import Access, Sweep
from reaper.text import printable
from reaper.watches.rules import Located

_EXAMPLES = """\
example:
  reaper clear /run/lock/myapp/import.lock

If the lock is free, this forgets the record of its job, so that a retired job is not overdue.
A lock that a process holds in the kernel, or a protected file, is refused even with --force."""


def parser() -> Parser:
    usage = "reaper clear {LOCK | --host NAME} [--force] [--yes] [-c FILE | -w DIR ...]"
    parser = Parser("clear", usage, "Shows the evidence on one lock, asks, removes it and journals who did.", _EXAMPLES)
    parser.add_argument("-f", "--force", action="store_true", help="even if its owner is alive, or may be")
    parser.add_argument("-y", "--yes", action="store_true", help="do not ask")
    parser.add_argument("--host", metavar="NAME", help="in place of LOCK: retire a dead host's locks and its beacon")
    one_lock.add_to(parser, optional=True)
    return parser


def main(arguments: list[str]) -> int:
    command = parser()
    args = command.parse_args(arguments)
    if (args.lock is None) == (args.host is None):
        command.error("give either LOCK or --host NAME")
    if args.host is not None:
        from reaper.cli.clear_host import retire

        return retire(options.load_or_exit(command, args), args.host, args.force, args.yes)
    located = one_lock.locate(command, args)
    try:
        with Sweep(located.watch, located.config, Access.READ) as sweep:
            outcomes, job = one_lock.sweep_one(sweep, located), one_lock.job_of(args.lock, sweep)
        if not outcomes:
            if not job:
                raise FileNotFoundError
            return _forget(job, args.yes)
        (outcome,) = outcomes
        if outcome.judgement is None:
            return _refuse(wording.why(outcome))
        explain.show(explain.evidence(outcome, outcome.judgement, sweep.visit, located.uncovered))
        sys.stdout.flush()
        objection = _objection(located, outcome.path, outcome.judgement, args.force)
        if not (objection or args.yes):
            objection = one_lock.ask(f"Remove {outcome.path}?")
        if objection:
            return _refuse(objection)
        order = Order(Forced() if args.force else Ordered(), outcome.judgement.snapshot)
        return _remove(located, outcome.path, order, has_a_job=job is not None)
    except OSError as error:
        return one_lock.complain(args.lock, error)


def _refuse(why: str) -> int:
    journal.complain(f"not removed: {why}")
    return 1


def _objection(located: Located, path: str, judgement: Judgement, force: bool) -> str:
    """What the gate would say to the order."""
    for grounds in (Forced(),) if force else (Forced(), Ordered()):
        orders = {path: Order(grounds, judgement.snapshot)}
        for outcome in one_lock.carry_out(located.watch, located.config, orders, Access.READ):
            if outcome.action is Action.WOULD_REAP or outcome.reason is Reason.PREPARING:
                continue
            step = advice.next_step(outcome._replace(judgement=judgement), located.config.file, not located.uncovered)
            if outcome.reason is Reason.PROTECTED:
                return f"it is protected. Next step: {step}"
            if outcome.reason in (Reason.HELD, Reason.CHANGED, Reason.ERROR):
                return wording.why(outcome)
            if isinstance(grounds, Forced):
                return f"{wording.why_kept(judgement)}; the reaper does not delete that"
            if outcome.reason is Reason.EXCLUDED:
                return "the config excludes it; if you are sure that it is a stale lock, use --force"
            if judgement.evidence.owner.state is State.ALIVE:
                return f"{wording.who_lives(judgement)}, so the job could run twice; `reaper explain` has the next step"
            return f"nothing proves that it is stale. Next step: {step}"
    return ""


def _remove(located: Located, path: str, order: Order, has_a_job: bool) -> int:
    hooks = Hooks(echo=True)
    outcomes = one_lock.carry_out(located.watch, located.config, {path: order}, Access.REMOVE, hooks.submit)
    if not outcomes:
        raise FileNotFoundError
    for outcome in outcomes:
        if outcome.action is not Action.REAPED:
            _refuse(wording.why(outcome))
            continue
        print(wording.line(outcome), flush=True)
        if has_a_job:
            print("The record of its job stays. If the job is retired, run this again to forget it.")
    hooks.wait()
    one_lock.count_in_metrics(located.config, {} if located.uncovered else {located.watch.path: outcomes})
    return int(hooks.failures > 0 or any(outcome.action is not Action.REAPED for outcome in outcomes))


def _forget(job: JobRecord, yes: bool) -> int:
    explain.show([("Lock", f"{job.path} is free"), ("Job", wording.how_it_goes(job))])
    if objection := "" if yes else one_lock.ask(f"Forget the job of {job.path}?"):
        journal.complain(f"not forgotten: {objection}")
        return 1
    with Directory.open(os.path.dirname(job.path)) as directory:
        job_records.forget(directory, os.path.basename(job.path))
    journal.log(
        Event.RESOLVED,
        f"{job.path}: its job is forgotten ({one_lock.who()})",
        {"LOCK": job.path, "USER": one_lock.who()},
    )
    print(printable(f"forgot  {job.path}"))
    return 0
