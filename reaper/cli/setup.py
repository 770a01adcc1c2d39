"""`reaper setup`."""

from __future__ import annotations

import os
import shlex
import subprocess
import sys
from argparse import Namespace
from collections.abc import Iterable, Iterator
from contextlib import suppress

from reaper import journal
from reaper.cli import options, running_reapers
from reaper.cli.check_host import ERROR
from reaper.cli.parsing import Parser, explained
from reaper.config import ConfigError, files, paths
from reaper.cron import tables
from reaper.model import DEFAULT_FILE, Config
from reaper.scan import Scan
from reaper.setup import SetupError, config_text, drop_in, mail, service, suggestions, summary
from reaper.setup.config_text import LeftOut, SuggestedRule
from reaper.setup.drop_in import DropIn
from reaper.setup.other_rules import OtherRules
from reaper.status.inspection import Hints, Inspector
from reaper.text import counted, printable

_DESCRIPTION = "Finds the cron jobs and the locks, asks, writes rules for them, and starts or reloads the daemon."
_EXAMPLES = """\
example:
  sudo reaper setup --mail ops@example.org

exit status: 0 done, 1 you said no or a step failed, 2 bad usage or a bad config"""
_SCAN_TIMEOUT = 10.0
_NO_MAIL = "none"
_NOT_MAILED = "Problems go to the journal, and to any hook of yours. `reaper setup --mail ADDRESS` has them mailed."


def parser() -> Parser:
    parser = Parser("setup", "reaper setup [--yes] [--mail ADDRESS] [DIR ...]", _DESCRIPTION, _EXAMPLES)
    add = parser.add_argument
    where = "besides reading the cron jobs, look for locks below this (default: where `reaper scan` looks)"
    add("directories", metavar="DIR", nargs="*", type=explained(options.path_of), help=where)
    add("-y", "--yes", action="store_true", help="do not ask")
    mails = f"mail this address when a problem starts or ends, and send a test mail; `{_NO_MAIL}` stops that"
    add("--mail", metavar="ADDRESS", type=explained(mail.address), help=mails)
    beside = f"put the rules in the reaper.d beside this (default {DEFAULT_FILE})"
    add("-c", "--config", metavar="FILE", type=explained(options.path_of), default=DEFAULT_FILE, help=beside)
    hook = "only mail one problem; this is the `on_problem` hook that --mail sets"
    add("--send-mail", metavar="ADDRESS", type=explained(mail.address), help=hook)
    return parser


def main(arguments: list[str]) -> int:
    command = parser()
    args = command.parse_intermixed_args(arguments)
    try:
        if args.send_mail:
            mail.send_event(args.send_mail, os.environ)
            return 0
        _check_usage(command, args)
        return _set_up(args)
    except ConfigError as error:
        command.refuse(f"{error}; mend that first")
    except SetupError as error:
        sys.stdout.flush()
        journal.complain(str(error))
        return 1


def _check_usage(command: Parser, args: Namespace) -> None:
    if args.config == DEFAULT_FILE and os.geteuid() != 0:
        command.refuse("only root can read every crontab and start the daemon; use `sudo reaper setup`")
    if os.path.basename(os.path.dirname(args.config)) == files.DROP_INS:
        command.refuse(f"{args.config} is a drop-in; give -c the main file")
    for directory in args.directories:
        if not os.path.isdir(directory):
            command.refuse(f"{directory} is not a directory")


def _set_up(args: Namespace) -> int:
    file = DropIn(args.config)
    others = files.load(args.config, without=file.path) if os.path.lexists(args.config) else Config()
    address = args.mail or file.mail_address
    if address == _NO_MAIL:
        address = None
    if address and args.mail:
        mail.find_sendmail()
    suggestion = _find(args.directories, OtherRules(others), file.rules)
    mail_hook = [*_our_command(), "setup", "--send-mail", address] if address else None
    text = drop_in.text_for(suggestion.text(), mail_hook)
    rules = config_text.rules_in(text)
    has_a_unit = service.can_run(args.config)

    _show(summary.of_changes(file.rules, rules) if file.text else summary.of_rules(rules))
    _show(summary.of_left_out(suggestion.left_out))
    _show([f"Problems will be mailed to {address}." if address else _NOT_MAILED])
    if text != file.text or (has_a_unit and not service.is_active(also_at_boot=True)):
        question = f"Write {file.path}" + (f", and have {service.UNIT} use it?" if has_a_unit else "?")
        if not (args.yes or _is_confirmed(question)):
            raise SetupError("nothing was changed; --yes skips the question")
    if text != file.text:
        file.write(text)
        _show([f"Wrote {file.path}."])

    config = files.load(args.config)
    is_sound = _passes_the_check(args.config)
    if has_a_unit:
        _show([f"{service.UNIT} is {service.start_or_reload()}, and starts at boot."])
    else:
        _show(_how_to_run(config))
    _show(_blocked_now(paths.expanded(config, paths.PLAIN_PATIENCE), rules))
    if mail_hook:
        _show(_not_mailed(config, mail_hook))
    if address and args.mail:
        mail.send_test(address)
        _show([f"sendmail has accepted a test mail to {address}. See that it arrives."])
    return int(not is_sound)


def _find(directories: list[str], others: OtherRules, earlier: list[SuggestedRule]) -> suggestions.Suggestion:
    if sys.stdout.isatty():
        _show(["Looking for jobs and locks..."])
    crontabs = tables.Crontabs()
    crontabs.read([])
    scan = Scan(others.config, _SCAN_TIMEOUT, on_progress=lambda *_: None)
    suggestion = suggestions.Suggestion(suggestions.jobs_in(crontabs), others, earlier)
    suggestion.add_jobs()
    suggestion.add_found(scan.run(directories))
    suggestion.keep_what_was_found_earlier()
    suggestion.left_out += [LeftOut(path, why) for path, why in scan.failures]
    for job in crontabs.jobs:
        if job.ignored:
            suggestion.left_out.append(LeftOut(job.place, f"cron ignores it, since {job.ignored.why}"))
    for point in scan.other_mounts:
        if not point.startswith("/run/"):  # systemd's own, such as credentials
            suggestion.left_out.append(LeftOut(point, "another file system, which `reaper setup DIR` searches"))
    for remark in crontabs.remarks:
        journal.complain(remark)
    return suggestion


def _show(lines: Iterable[str]) -> None:
    for line in lines:
        print(printable(line), flush=True)


def _is_confirmed(question: str) -> bool:
    try:
        return input(f"{printable(question)} [y/N] ").strip().lower() in ("y", "yes")
    except (EOFError, UnicodeDecodeError):
        print()
        return False


def _our_command() -> list[str]:
    """With its full path, since the PATH of cron or of a unit may lack it."""
    if os.path.basename(sys.argv[0]) == "reaper":
        return [os.path.abspath(sys.argv[0])]
    return [sys.executable, "-m", "reaper"]


def _passes_the_check(config_file: str) -> bool:
    """Show only the errors. Its warnings are about a daemon that has yet to start."""
    command = [*_our_command(), "check", "-c", config_file]
    done = subprocess.run(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, text=True, errors="replace")
    title = ""
    for line in done.stdout.splitlines():
        if not line.startswith(" "):
            title = line
        elif line.lstrip().startswith(ERROR):
            journal.complain(f"`reaper check` finds an error in {title}: {line.lstrip().removeprefix(ERROR).lstrip()}")
    return done.returncode == 0


def _how_to_run(config: Config) -> Iterator[str]:
    if daemons := running_reapers.daemons_of(config):
        yield f"A daemon runs with this config. Have it read the rules: kill -HUP {' '.join(map(str, daemons))}"
        return
    command = shlex.join([*_our_command(), "-c", config.file or DEFAULT_FILE])
    yield "No systemd unit runs this config, so nothing is watched yet. Have your init system run:"
    yield f"  {command}"
    yield "Or add this line to a crontab. It frees no `touch` or `mkdir` lock, and notices no missed run:"
    yield "  * * * * * " + f"{command} --once".replace("%", "\\%")


def _blocked_now(config: Config, rules: list[SuggestedRule]) -> Iterator[str]:
    """The daemon frees a lock that names nobody only if it has seen it made."""
    inspector = Inspector(config)
    locks = [rule.lock for rule in rules if rule.is_job_lock]
    inspector.inspect_in_advance((lock, Hints()) for lock in locks)
    for lock in locks:
        with suppress(OSError):
            status = inspector.inspect(lock).lock
            if status.is_never_freed:
                yield f"{lock} is there already, and only its job or you can free it."
                yield f"  {status.next_step.condition}:"
                yield f"    {status.next_step.command}"


def _not_mailed(config: Config, mail_hook: list[str]) -> Iterator[str]:
    sources = [rule.source for watch in config.watches for rule in watch.rules if list(rule.on_problem) != mail_hook]
    if sources:
        yield f"No mail comes from {counted(len(sources), 'rule')} with another `on_problem`, as at {sources[0]}."
        yield f"  To have both, let that hook run: {shlex.join(mail_hook)}"
