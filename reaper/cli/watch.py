"""`reaper`, the daemon, and `reaper --once`."""

from __future__ import annotations

import os

from reaper import __version__, journal
from reaper.cli import options
from reaper.cli.once import SingleRun
from reaper.cli.parsing import Parser

_USAGE = """\
reaper [-c FILE | -w DIR ...]          watch for stale locks, as a daemon
       reaper setup                           find the jobs and their locks, and watch them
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
_SHORT_HELP = """\
Removes the locks of dead jobs. Doubt keeps the lock.

usage: reaper COMMAND ...

  setup                 find the jobs and their locks, and watch them
  cron                  list every cron job, and how it is guarded
  scan [DIR ...]        find the locks on this machine
  check                 check the config, and that the reaper can work here
  status [--health]     show how each job is doing, problems first
  explain JOB           show the evidence on its lock, and the next step
  report [JOB]          tell what happened, and when
  clear JOB             remove its lock by hand, safely
  pause JOB             stop reaping its lock, or a directory; `resume` ends it
  run --lock PATH CMD   hold a lock while a command runs

  reaper [-c FILE | -w DIR]          watch for stale locks, as a daemon
  reaper --once [-c FILE | -w DIR]   sweep once, as from cron; -n only looks

JOB is a lock's name without its ending, or the lock's path.
`reaper COMMAND --help` and `reaper --once --help` list the options."""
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
    if arguments in (["--help"], ["-h"]):
        print(_SHORT_HELP)
        return 0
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
        return SingleRun(config, args).run()
    config = options.written_or_exit(command, args, needs_watches=False)
    from reaper.daemon import Daemon

    journal.configure(muted=args.dry_run, echo=os.isatty(2) and not args.quiet, as_json=as_json)
    return Daemon(config, lambda: options.load(args)).run()
