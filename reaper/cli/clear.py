"""`reaper clear`: remove one lock by hand, through the same removal as a sweep, and log it."""

from __future__ import annotations

import os
import sys
from argparse import Namespace

from reaper.cli import explain, options, single
from reaper.cli.parsing import Parser
from reaper.linux.directory import Directory
from reaper.model import Action, JobRecord, Judgement, Kind, Outcome, Reason, State, Verdict
from reaper.report import journal, wording
from reaper.report.hooks import Hooks
from reaper.report.journal import Event
from reaper.sweep import job_records
from reaper.sweep.rules import Located
from reaper.sweep.walk import Access, Sweep
from reaper.text import printable

_EXAMPLES = """\
examples:
  reaper clear /run/lock/myapp/import.lock
  reaper clear --host web3                               that host is gone for good

If the lock is free, this forgets the record of its job, so that a retired job is not overdue.
A lock that a process holds in the kernel, or a protected file, is refused even with --force."""


def parser() -> Parser:
    usage = "reaper clear {LOCK | --host NAME} [--force] [--yes] [-c FILE | -w DIR ...]"
    parser = Parser("clear", usage, "Shows the evidence on one lock, asks, removes it and journals who did.", _EXAMPLES)
    parser.add_argument("-f", "--force", action="store_true", help="even if its owner is alive, or may be")
    parser.add_argument("-y", "--yes", action="store_true", help="do not ask")
    parser.add_argument("--host", metavar="NAME", help="in place of LOCK: retire a dead host's locks and its beacon")
    single.add_to(parser, optional=True)
    return parser


def main(arguments: list[str]) -> int:
    command = parser()
    args = command.parse_args(arguments)
    if (args.lock is None) == (args.host is None):
        command.error("give either LOCK or --host NAME")
    if args.host is not None:
        from reaper.cli.retire import retire

        return retire(options.load_or_exit(command, args), args.host, args.force, args.yes)
    located, hooks = single.locate(command, args), Hooks(echo=True)
    try:
        with _ByHand(located, args, hooks) as sweep:
            outcomes, job = single.sweep_one(sweep, located), single.job_of(args.lock, sweep)
        if not outcomes:
            if not job:
                raise FileNotFoundError
            return _forget(job, args.yes)
    except OSError as error:
        return single.complain(args.lock, error)
    for outcome in outcomes:
        if outcome.action is Action.REAPED:
            print(wording.line(outcome), flush=True)
            if job:
                print("The record of its job stays. If the job is retired, run this again to forget it.")
        else:
            journal.complain(f"not removed: {sweep.objection or wording.why(outcome)}")
    hooks.wait()
    single.count_in_metrics(located.config, {} if located.uncovered else {located.watch.path: outcomes})
    return int(hooks.failures > 0 or any(outcome.action is not Action.REAPED for outcome in outcomes))


def _forget(job: JobRecord, yes: bool) -> int:
    explain.show([("Lock", f"{job.path} is free"), ("Job", wording.how_it_goes(job))])
    if objection := "" if yes else single.ask(f"Forget the job of {job.path}?"):
        journal.complain(f"not forgotten: {objection}")
        return 1
    with Directory.open(os.path.dirname(job.path)) as directory:
        job_records.forget(directory, os.path.basename(job.path))
    journal.log(
        Event.RESOLVED, f"{job.path}: its job is forgotten ({single.who()})", {"LOCK": job.path, "USER": single.who()}
    )
    print(printable(f"forgot  {job.path}"))
    return 0


class _ByHand(Sweep):
    """The admin has the last word in place of the verdict."""

    def __init__(self, located: Located, args: Namespace, hooks: Hooks) -> None:
        super().__init__(located.watch, located.config, Access.REMOVE, hooks.submit)
        self._located, self._args, self.user, self.objection = located, args, single.who(), ""

    def choose(self, outcome: Outcome, judgement: Judgement) -> Judgement | None:
        explain.show(explain.evidence(outcome, judgement, self.visit, self._located.uncovered))
        sys.stdout.flush()
        self.objection = _objection(outcome, judgement, self._args.force, self._located.excluded)
        if not (self.objection or self._args.yes):
            self.objection = single.ask(f"Remove {outcome.path}?")
        evidence = judgement.evidence._replace(readers=None) if self._args.force else judgement.evidence
        return None if self.objection else judgement._replace(evidence=evidence, verdict=Verdict(True, Reason.CLEARED))


def _objection(outcome: Outcome, judgement: Judgement, force: bool, excluded: bool) -> str:
    snapshot, state, known = judgement.snapshot, judgement.evidence.owner.state, judgement.contents.format
    if outcome.reason in (Reason.PROTECTED, Reason.HELD):
        return wording.why(outcome)
    if (snapshot.unread and known != "git") or (snapshot.kind is Kind.DIRECTORY and not known):
        return f"{wording.why(outcome)}; the reaper does not delete that"
    if force:
        return ""
    if excluded:
        return "the config excludes it; if you are sure that it is a stale lock, use --force"
    if judgement.verdict.is_stale and state is not State.ALIVE:
        return ""
    if state is State.ALIVE:
        return f"{wording.who_lives(judgement)}, so the job could run twice; end it, or use --force"
    return "nothing proves that it is stale; if you are sure that no job uses it, use --force"
