"""`reaper clear`: remove one lock by hand, through the same gate as a sweep, and log it."""

from __future__ import annotations

import os
import sys

from reaper import journal
from reaper.cli import evidence, one_lock, options
from reaper.cli.parsing import Parser
from reaper.expected_runs import copies, job_records_writer
from reaper.gate.nomination import Forced, Ordered
from reaper.hooks import Hooks
from reaper.journal import Event
from reaper.linux.directory import Directory
from reaper.model import Action, Judgement, OwnerState, Reason
from reaper.status import next_steps, wording
from reaper.status.inspection import Hints, inspect
from reaper.status.job_status import JobStatus
from reaper.status.lock_status import LockStatus
from reaper.sweep.nominating import Order
from reaper.sweep.walk import Access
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
        from reaper.cli.clear_host import clear_host

        return clear_host(options.load_or_exit(command, args), args.host, args.force, args.yes)
    config, path = one_lock.config_and_path(command, args, is_for_a_change=True)
    try:
        inspected = inspect(path, config, Hints(options.rule_of(args)))
        lock, job, located, _ = inspected
        job_with_a_record = job if job and not job.record.is_from_the_daemon else None
        if lock.action is Action.ABSENT:
            if not job_with_a_record:
                raise FileNotFoundError
            return _forget(job_with_a_record, args.yes)
        if lock.judgement is None:
            return _refuse(lock.why)
        evidence.show(evidence.rows_of(inspected))
        sys.stdout.flush()
        objection = _objection(located, lock, lock.judgement, args.force)
        if not (objection or args.yes):
            objection = one_lock.ask(f"Remove {lock.path}?")
        if objection:
            return _refuse(objection)
        order = Order(Forced() if args.force else Ordered(), lock.judgement.snapshot)
        return _remove(located, lock.path, order, has_a_job=job_with_a_record is not None)
    except OSError as error:
        return one_lock.complain(args.lock, error)


def _refuse(why: str) -> int:
    journal.complain(f"not removed: {why}")
    return 1


def _objection(located: Located, lock: LockStatus, judgement: Judgement, force: bool) -> str:
    """Return what the gate would say against the order."""
    for grounds in (Forced(),) if force else (Forced(), Ordered()):
        orders = {lock.path: Order(grounds, judgement.snapshot)}
        for answer in one_lock.carry_out(located.watch, located.config, orders, Access.READ):
            if answer.action is Action.WOULD_REAP or answer.reason is Reason.PREPARING:
                continue
            if answer.reason is Reason.PROTECTED:
                return f"it is protected. Next step: {lock.next_step.text}"
            if answer.reason in (Reason.HELD, Reason.CHANGED, Reason.ERROR):
                return answer.why
            if isinstance(grounds, Forced):
                return f"{wording.why_kept(judgement)}; the reaper does not delete that"
            if answer.reason is Reason.EXCLUDED:
                return f"the config excludes it; {next_steps.TO_CLEAR_AN_EXCLUDED_LOCK}"
            if judgement.evidence.owner.state is OwnerState.ALIVE:
                return f"{wording.who_lives(judgement)}, so the job could run twice; `reaper explain` has the next step"
            return f"nothing proves that it is stale. Next step: {lock.next_step.text}"
    return ""


def _remove(located: Located, path: str, order: Order, has_a_job: bool) -> int:
    hooks = Hooks(echo=True)
    locks = one_lock.carry_out(located.watch, located.config, {path: order}, Access.REMOVE, hooks.submit)
    if not locks:
        raise FileNotFoundError
    for lock in locks:
        if lock.action is not Action.REAPED:
            _refuse(lock.why)
            continue
        print(lock.line, flush=True)
        if has_a_job:
            print("The record of its job stays. If the job is retired, run this again to forget it.")
    hooks.wait()
    if not located.why_unwatched:
        one_lock.count_in_metrics(located.config, {located.watch.path: locks})
    return int(hooks.failures > 0 or any(lock.action is not Action.REAPED for lock in locks))


def _forget(job: JobStatus, yes: bool) -> int:
    evidence.show([("Lock", f"{job.path} is free"), ("Job", job.why)])
    objection = "" if yes else one_lock.ask(f"Forget the job of {job.path}?")
    if objection:
        journal.complain(f"not forgotten: {objection}")
        return 1
    with Directory.open(os.path.dirname(job.path)) as directory:
        job_records_writer.forget(directory, os.path.basename(job.path))
        copies.forget(directory, os.path.basename(job.path))
    user = one_lock.who()
    journal.log(Event.RESOLVED, f"{job.path}: its job is forgotten ({user})", {"LOCK": job.path, "USER": user})
    print(printable(f"forgot  {job.path}"))
    return 0
