"""`reaper clear`: remove one lock by hand, through the same removal as a sweep, and on the record."""

import os
import pwd
import sys
from contextlib import suppress

from reaper.cli import explain, single
from reaper.cli.parsing import Parser
from reaper.cli.single import Case
from reaper.findings import Action
from reaper.judge.verdict import State, Verdict
from reaper.judge.visit import Access
from reaper.linux import machine
from reaper.linux.own_files import PATIENCE
from reaper.model import Kind, Reason
from reaper.report import journal, wording
from reaper.report.hooks import Hooks
from reaper.sweep.reaping import Reaping
from reaper.text import printable

_EXAMPLES = """\
examples:
  reaper clear /run/lock/myapp/import.lock
  reaper clear /mnt/locks/import.lock --force --yes      its host is gone for good

A lock that a process holds in the kernel, or a protected file, is refused even with --force."""


def parser() -> Parser:
    usage = "reaper clear LOCK [--force] [--yes] [-c FILE | -w DIR ...]"
    parser = Parser("clear", usage, "Shows the evidence on one lock, asks, removes it and journals who did.", _EXAMPLES)
    parser.add_argument("-f", "--force", action="store_true", help="even if its owner is alive, or may be")
    parser.add_argument("-y", "--yes", action="store_true", help="do not ask")
    single.add_to(parser)
    return parser


def main(arguments: list[str]) -> int:
    command = parser()
    args = command.parse_args(arguments)
    try:
        with single.examined(command, args, Access.VISIT) as case:
            explain.show(list(explain.evidence(case)))
            sys.stdout.flush()
            objection = _objection(case, args.force) or ("" if args.yes else _ask(case))
            if objection:
                journal.complain(f"not removed: {objection}")
                return 1
            return _remove(case)
    except OSError as error:
        return explain.unreadable(args.lock, error)


def _objection(case: Case, force: bool) -> str:
    judgement, reason = case.judgement, case.outcome.reason
    snapshot, state = judgement.snapshot, judgement.evidence.owner.state
    if reason in (Reason.PROTECTED, Reason.HELD):
        return wording.why(case.outcome)
    if case.pin.fd < 0 or (not judgement.record.format and (snapshot.unread or snapshot.kind is Kind.DIRECTORY)):
        return f"{wording.why(case.outcome)}; the reaper does not delete that"
    stale = judgement.verdict.reap or reason is Reason.PAUSED
    if force or (stale and state is not State.ALIVE):
        return ""
    if state is State.ALIVE:
        return f"{wording.owner_name(judgement)} is alive, so the job could run twice; end it, or use --force"
    return "nothing proves that it is stale; if you are sure that no job uses it, use --force"


def _ask(case: Case) -> str:
    print(printable(f"Remove {case.outcome.path}? [y/N] "), end="", flush=True)
    answer = sys.stdin.buffer.readline(100) if sys.stdin else b""
    if not (answer and os.isatty(0)):
        print()
    if not answer:
        return "no answer; --yes skips the question"
    return "" if answer.strip().lower() in (b"y", b"yes") else "you said no"


def _remove(case: Case) -> int:
    hooks = Hooks(echo=True)
    judgement = case.judgement._replace(verdict=Verdict(True, Reason.CLEARED))
    reaping = Reaping(case.directory, [judgement.rule], case.visit.clock, hooks.submit, _who())
    outcomes = reaping.remove([(judgement, case.pin)], PATIENCE + 2)
    for outcome in outcomes:
        if outcome.action is Action.REAPED:
            print(wording.line(outcome), flush=True)
        else:
            journal.complain(f"not removed: {wording.why(outcome)}")
    hooks.wait()
    return int(hooks.failures > 0 or any(outcome.action is not Action.REAPED for outcome in outcomes))


def _who() -> str:
    """The user, and under sudo or su also the person who logged in."""
    user = explain.user_name(os.getuid())
    person = os.environ.get("SUDO_USER") if os.getuid() == 0 else None
    with suppress(OSError, ValueError, KeyError):
        person = person or pwd.getpwuid(int(machine.read("/proc/self/loginuid"))).pw_name
    return f"{person} as {user}" if person and person != user else user
