"""`reaper`, the daemon, and `reaper --once`."""

from __future__ import annotations

import gc
import os
import sys
from argparse import Namespace

from reaper import __version__, journal
from reaper.alarms.single_run import News
from reaper.cli import options
from reaper.cli.parsing import Parser
from reaper.history import dry_runs
from reaper.hooks import Hooks
from reaper.journal import Event
from reaper.metrics import MetricsFile, measure
from reaper.model import Action, Config, Outcome
from reaper.status import advice, problems, time_limits, wording
from reaper.status.summary import Summary
from reaper.sweep.once import Once
from reaper.sweep.walk import Access
from reaper.text import counted, printable

_USAGE = """\
reaper [-c FILE | -w DIR ...]          watch for stale locks, as a daemon
       reaper cron [FILE|DIR ...]             every cron job, and how it is guarded
       reaper scan [DIR ...]                  find the locks on this machine
       reaper --once [...]                    one sweep, for cron
       reaper status [--health] [DIR ...]     every lock: who holds it, what will happen
       reaper explain LOCK                    the evidence, the verdict, the next step
       reaper clear LOCK                      remove one lock by hand, safely
       reaper pause|resume PATH               stop reaping one lock or a directory
       reaper report                          reaps, would-be reaps and hold times, from the journal
       reaper check                           is the config right, and can the reaper work here?
       reaper run --lock PATH -- COMMAND      hold a lock while COMMAND runs"""
_EXAMPLES = """\
examples:
  reaper --once --dry-run -w /run/lock/myapp        see what would go, and why the rest stays
  reaper --once -w /mnt/locks --ttl 30m             also reap locks untouched for 30 minutes
  reaper -c /etc/reaper/reaper.yaml                 the daemon, as its unit starts it
  journalctl -t reaper -x                           what was reaped, and why

exit status: 0 done, 1 something could not be done, 2 bad usage or config"""


def parser() -> Parser:
    parser = Parser("", _USAGE, "Removes the locks of dead jobs. Doubt keeps the lock.", _EXAMPLES)
    parser.add_argument("--version", action="version", version=f"reaper {__version__}")
    parser.add_argument("--once", action="store_true", help="sweep once and exit")
    parser.add_argument("-n", "--dry-run", action="store_true", help="same decisions, nothing written anywhere")
    parser.add_argument("--json", action="store_true", help="with --once: a JSON object per lock, one a line")
    parser.add_argument("-q", "--quiet", action="store_true", help="print only errors")
    as_json = "json: also write each event to standard output, as a JSON object (default text)"
    parser.add_argument("--log-format", metavar="text|json", type=str.lower, choices=("text", "json"), help=as_json)
    options.add_to(parser, lists_the_keys=True)
    return parser


def main(arguments: list[str]) -> int:
    command = parser()
    args = command.parse_args(arguments)
    if args.json and not args.once:
        command.error("--json needs --once")
    as_json = args.log_format == "json"
    if as_json and args.json:
        command.error("--json and --log-format json would both write to standard output; choose one")
    if args.once:
        args.quiet = args.quiet or as_json
        config = options.load_or_exit(command, args)
        journal.configure(muted=args.dry_run, as_json=as_json)
        return _once(config, args)
    config = options.written_or_exit(command, args, needs_watches=False)
    from reaper.daemon import Daemon

    journal.configure(muted=args.dry_run, echo=os.isatty(2) and not args.quiet, as_json=as_json)
    return Daemon(config, lambda: options.load(args), args.dry_run).run()


def _once(config: Config, args: Namespace) -> int:
    gc.set_threshold(20_000)  # a sweep makes many small tuples and few cycles
    hooks = Hooks(echo=True)
    once = Once(config, Access.WATCH, args.timeout, hooks.submit)
    talkative = os.isatty(1) and not (args.quiet or args.json)
    failed, news = False, News(config, hooks, is_quiet=args.quiet, talkative=talkative)
    observes = any(rule.dry_run for watch in config.watches for rule in watch.rules)
    observer = dry_runs.Observer({} if args.dry_run else dry_runs.from_the_journal(), echo=False) if observes else None
    once.only_counts_live_locks = not (talkative or args.json or observer)
    seen: set[str] = set()
    for watch, outcomes in once.run():
        try:
            _print(outcomes, args, talkative, config.file)
        except OSError as error:  # the sweep matters more than its output
            os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
            if not isinstance(error, BrokenPipeError):
                journal.complain(f"cannot write to standard output: {error.strerror}")
            failed = True
        seen.update(printable(outcome.path) for outcome in (outcomes if observer else ()))
        for outcome in outcomes:
            event = problems.event_for(outcome)
            if observer:
                observer.see(outcome)
            news.note(watch, outcome, event)
            failed = failed or event is Event.FAILED
    for path, summary in once.summaries.items():
        news.tell(path, summary)
        _conclude(path, summary, talkative)
        if observer and not summary.unreadable:
            observer.after_sweep(path, summary.hosts, seen)
        failed = failed or summary.failed or bool(summary.unreadable)
    hooks.wait()
    if config.metrics_file and not args.dry_run:
        try:
            MetricsFile(config.metrics_file, config.file).write(measure(once.summaries, hooks.failures))
        except OSError as error:
            why = f"cannot write the metrics: {error.strerror}"
            problems.about_watch(Event.PROBLEM, config.metrics_file, why).log(echo=True)
            failed = True
    return int(failed or hooks.failures > 0)


def _print(outcomes: list[Outcome], args: Namespace, talkative: bool, config_file: str | None) -> None:
    if args.json:
        import json

        lines = [json.dumps(wording.as_json(outcome)) for outcome in outcomes]
    else:
        shown = () if args.quiet else (Action.REAPED, Action.WOULD_REAP, Action.KEPT if talkative else None)
        lines = [_line(outcome, config_file) for outcome in outcomes if outcome.action in shown]
    if lines:
        sys.stdout.write("\n".join(lines) + "\n")


def _line(outcome: Outcome, config_file: str | None) -> str:
    if outcome.judgement and time_limits.never_goes(outcome.judgement):
        return f"{wording.line(outcome)}. Next step: {printable(advice.next_step(outcome, config_file))}"
    return wording.line(outcome)


def _conclude(path: str, summary: Summary, talkative: bool) -> None:
    for problem in wording.problems_of(summary):
        problems.about_watch(Event.PROBLEM, path, problem).log(echo=talkative or summary.failed)
    if talkative and not summary.unreadable:
        locks = counted(sum(summary.states.values()) + summary.reaps, "lock")
        line = f"{path}: {locks}, {summary.reaps} reaped"
        if summary.unmatched:
            line += f"; {counted(summary.unmatched, 'other entry', 'other entries')} matched no pattern"
        print(printable(line))
