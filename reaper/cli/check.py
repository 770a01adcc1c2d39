"""`reaper check`: is the config right, and can this process do its job here? It writes nothing."""

import os
import shutil
import threading
from collections import Counter
from collections.abc import Iterator

from reaper.cli import options
from reaper.cli.parsing import Parser
from reaper.findings import Action, Judgement, Outcome
from reaper.judge.inspection import Inspector
from reaper.judge.verdict import State
from reaper.judge.visit import Access, Outages, Visit, explain_error
from reaper.linux import machine
from reaper.model import Reason
from reaper.report import journal, wording
from reaper.rules import Config, Rule, Watch
from reaper.sweep.once import why_blind, why_hung
from reaper.sweep.walk import Sweep
from reaper.text import counted, duration, printable

_EXAMPLES = """\
examples:
  sudo reaper check
  reaper check --syntax-only -c /etc/reaper/reaper.d/myapp.yaml

exit status: 0 fine or only warnings, 1 something will not work, 2 the config is wrong"""
OK, WARNING, ERROR = "ok", "warning", "error"
_NEVER_REAPED = (Reason.AMBIGUOUS, Reason.UNRECOGNISED, Reason.OWNER_UNKNOWN, Reason.FOREIGN_HOST)

Remark = tuple[str, str]


def parser() -> Parser:
    usage = "reaper check [--syntax-only] [-c FILE | -w DIR ...]"
    parser = Parser("check", usage, "Checks the config, then whether this process can do its job here.", _EXAMPLES)
    parser.add_argument("--syntax-only", action="store_true", help="only read the config, which may be a lone drop-in")
    options.add_to(parser)
    return parser


def main(arguments: list[str]) -> int:
    command = parser()
    args = command.parse_args(arguments)
    config = options.load_or_exit(command, args, needs_watches=False)
    if args.syntax_only:
        return 0
    sections = {"this host": list(_host(config))}
    sections |= {watch.path: _within(args.timeout, watch, config) for watch in config.watches}
    for title, remarks in sections.items():
        print(printable(title))
        for level, remark in remarks:
            print(f"  {level:<9}{printable(remark)}")
    return int(any(level == ERROR for remarks in sections.values() for level, _ in remarks))


def _host(config: Config) -> Iterator[Remark]:
    if config.file:
        yield OK, f"{config.file} is valid"
        if os.stat(config.file).st_mode & 0o002:
            yield WARNING, f"anyone can edit {config.file}, and so run commands as the reaper; use `chmod o-w`"
    if not config.watches:
        yield WARNING, "nothing is watched; add a directory, like `watch: [/run/lock/myapp]`"
    why = journal.why_unreached()
    yield (
        (WARNING, f"the journal is not reached ({why}); reaps go to standard error")
        if why
        else (OK, "the journal is reached")
    )
    if not machine.sees_all_processes():
        yield WARNING, "/proc hides other users' processes, so their locks can only expire; run as root"
    elif machine.in_container():
        yield (
            WARNING,
            "in a container, the host's processes are not visible: a missing PID counts only with `shared: false`",
        )
    else:
        yield OK, "all processes are visible"
    if config.metrics_file and not os.access(os.path.dirname(config.metrics_file), os.W_OK | os.X_OK):
        yield ERROR, f"cannot write {config.metrics_file}: its directory is missing or not writable"


def _within(timeout: float, watch: Watch, config: Config) -> list[Remark]:
    remarks: list[Remark] = []
    thread = threading.Thread(target=lambda: remarks.extend(_watch(watch, config)), daemon=True)
    thread.start()
    thread.join(timeout)
    return [*remarks, (ERROR, why_hung(timeout))] if thread.is_alive() else remarks


def _watch(watch: Watch, config: Config) -> Iterator[Remark]:
    try:
        with Visit(watch, config, Access.LOOK) as visit:
            yield (
                OK,
                f"exists, on {visit.root.mount.type}; {'shared with other hosts' if visit.shared else 'not shared'}",
            )
            sweep = Sweep(Inspector(visit, Outages().regain(visit)))
            outcomes = [outcome for batch in sweep.everything() for outcome in batch]
            yield _permission(visit, outcomes)
    except OSError as error:
        yield ERROR, why_blind(error)
        return
    yield from ((WARNING, problem) for problem in visit.problems)
    if sweep.paused:
        yield WARNING, "a PAUSE file stops reaping"
    yield from ((ERROR, f"{o.path} {o.error}") for o in [o for o in outcomes if o.action is Action.FAILED][:5])
    stale = sum(outcome.action is Action.WOULD_REAP for outcome in outcomes)
    unmatched = f"{counted(sweep.unmatched, 'other entry', 'other entries')} matched no pattern"
    yield (
        WARNING if sweep.unmatched and not outcomes else OK,
        f"{counted(len(outcomes), 'lock')}, {stale} stale; {unmatched}",
    )
    for rule in watch.rules:
        yield from _rule(rule, [(o, o.judgement) for o in outcomes if o.judgement and o.judgement.rule is rule])


def _permission(visit: Visit, outcomes: list[Outcome]) -> Remark:
    root = visit.root
    if os.fstatvfs(root.fd).f_flag & os.ST_RDONLY:
        return ERROR, "cannot remove locks here: the file system is read-only"
    if not os.access(".", os.W_OK | os.X_OK, dir_fd=root.fd, effective_ids=True):
        return ERROR, f"cannot remove locks here: {explain_error(PermissionError(13, 'Permission denied'), root)}"
    others = [o for o in outcomes if o.judgement and not root.could_remove(os.geteuid(), o.judgement.snapshot.uid)]
    if others:
        return ERROR, f"the directory is sticky, so only root or its owner can remove {others[0].path}"
    if root.sticky and root.network and os.geteuid() == 0:
        return WARNING, "under root_squash, root cannot remove users' locks here; then run reaper@USER.service instead"
    return OK, "may remove locks here"


def _rule(rule: Rule, found: list[tuple[Outcome, Judgement]]) -> Iterator[Remark]:
    if rule.dry_run:
        yield WARNING, f"{rule.source}: dry_run is on, so this rule removes nothing"
    if rule.on_reap and not shutil.which(rule.on_reap[0]):
        yield ERROR, f"{rule.source}: on_reap: {rule.on_reap[0]} is not an executable"
    stuck = [
        outcome for outcome, judgement in found if outcome.reason in _NEVER_REAPED and judgement.verdict.due is None
    ]
    for reason, count in Counter(outcome.reason for outcome in stuck).items():
        example = next(outcome for outcome in stuck if outcome.reason is reason)
        yield (
            WARNING,
            f"{rule.source}: can never reap {counted(count, 'lock')} like {example.path}: {wording.why(example)}",
        )
    exposed = [
        outcome
        for outcome, judgement in found
        if judgement.evidence.owner.state is State.ALIVE
        and outcome.reason in (Reason.OWNER_ALIVE, Reason.EXPIRED, Reason.TOO_YOUNG, Reason.PAUSED)
        and judgement.record.ttl is None
    ]
    if exposed and rule.ttl and rule.if_alive == "reap":
        first = min(exposed, key=lambda outcome: outcome.reason is not Reason.EXPIRED)
        when = "now" if first.reason is Reason.EXPIRED else f"once it shows no life for {duration(rule.ttl)}"
        keep = wording.setting(rule, "if_alive", "keep")
        yield (
            WARNING,
            f"{rule.source}: the ttl would remove {first.path} {when}, though its owner is alive; {keep} stops that",
        )
    if rule.owner == "creator":
        yield from _creator(rule, found)


def _creator(rule: Rule, found: list[tuple[Outcome, Judgement]]) -> Iterator[Remark]:
    from reaper.daemon.creation import fanotify, why_unavailable

    try:
        fanotify.check_privilege()
        yield OK, "`owner: creator`: this process has CAP_SYS_ADMIN; the unit gets it from the drop-in creator.conf"
    except OSError as error:
        yield WARNING, why_unavailable(error)
    if rule.format == "auto" and not any(judgement.record.format == "singleton-command" for _, judgement in found):
        marker = wording.setting(rule, "format", "marker")
        yield WARNING, f"{rule.source}: without {marker}, `owner: creator` covers only singleton-command's names"
