"""`reaper check`: is the config right, and can this process do its job here? It writes nothing."""

from __future__ import annotations

import os
import shutil
from collections import Counter
from collections.abc import Iterator

from reaper import journal
from reaper.cli import options, running_reapers
from reaper.cli.parsing import Parser
from reaper.config import paths
from reaper.config.files import DROP_INS
from reaper.config.keys import COMMAND_KEYS
from reaper.expected_runs import watched_jobs
from reaper.linux import machine, process_events, processes
from reaper.linux.directory import Directory
from reaper.model import DEFAULT_FILE, Action, Config, Judgement, Outcome, Reason, Rule, State, Watch
from reaper.state import job_notes, store
from reaper.status import advice, appearance, time_limits, wording
from reaper.status.summary import Summary
from reaper.sweep.once import Once
from reaper.sweep.walk import Access, Sweep
from reaper.text import counted, duration, printable

_EXAMPLES = """\
example:
  reaper check --syntax-only -c /etc/reaper/reaper.d/myapp.yaml

exit status: 0 fine or only warnings, 1 something will not work, 2 the config is wrong"""
OK, WARNING, ERROR = "ok", "warning", "error"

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
    config = options.written_or_exit(command, args, needs_watches=False)
    if args.syntax_only:
        return 0
    config = paths.expanded(config, args.timeout)
    sections = {"this host": list(_host(config))}
    once = Once(config, Access.READ, args.timeout)
    roots: dict[str, tuple[Directory, list[Remark]]] = {}
    once.on_swept = lambda sweep: roots.update({sweep.visit.watch.path: (sweep.visit.root, list(_directory(sweep)))})
    outcomes: dict[str, list[Outcome]] = {watch.path: [] for watch in config.watches}
    for path, batch in once.run():
        outcomes[path] += batch
    for watch in config.watches:
        if not (summary := once.summaries.get(watch.path)):
            continue
        if summary.unreadable:
            sections[watch.path] = [(ERROR, summary.unreadable)]
        else:
            root, remarks = roots[watch.path]
            sections[watch.path] = [*remarks, *_locks(watch, root, summary, outcomes[watch.path], config.file)]
    for title, remarks in sections.items():
        print(printable(title))
        for severity, remark in remarks:
            print(f"  {severity:<9}{printable(remark)}")
    return int(any(severity == ERROR for remarks in sections.values() for severity, _ in remarks))


def _host(config: Config) -> Iterator[Remark]:
    if config.file:
        yield OK, f"{config.file} is valid"
        if os.stat(config.file).st_mode & 0o002:
            yield WARNING, f"anyone can edit {config.file}, and so run commands as the reaper; use `chmod o-w`"
    yield from ((WARNING, f"{path} fits no directory yet") for path in config.unmatched)
    yield from ((ERROR, f"{path}: {wording.CROWDED}") for path in config.crowded)
    if not (config.watches or config.unmatched):
        yield WARNING, "nothing is watched; add a directory, like `watch: [/run/lock/myapp]`"
    yield (OK if journal.stores_reaps() else WARNING), journal.describe()
    if why := processes.why_no_pidfd():
        yield WARNING, f"there is no pidfd ({why}), so the daemon polls for exits; that is as safe, and slower"
    if not machine.sees_all_processes():
        yield WARNING, "/proc hides other users' processes, so their locks can only expire; run as root"
    elif machine.in_container():
        yield WARNING, "this container hides the host's processes, so a missing PID counts only with `shared: false`"
    else:
        yield OK, "all processes are visible"
    yield from _knowledge_of_jobs(config)
    if not _may_write(home := store.home_of(os.geteuid())):
        yield WARNING, f"cannot write to {home}, so each run of `--once` takes every problem for a new one"
    yield _who_runs_it(config)
    if config.metrics_file and not os.access(os.path.dirname(config.metrics_file), os.W_OK | os.X_OK):
        yield ERROR, f"cannot write {config.metrics_file}: its directory is missing or not writable"


def _subject(config: Config) -> str:
    return "this config" if config.file else "these directories"


def _who_runs_it(config: Config) -> Remark:
    if names := running_reapers.find(config):
        verb = "looks" if len(names) == 1 else "look"
        return OK, f"{' and '.join(names)} {verb} after {_subject(config)}"
    # The unit reads only the default config and its drop-ins.
    cure = "use `systemctl enable --now reaper`"
    drop_ins = os.path.join(os.path.dirname(DEFAULT_FILE), DROP_INS)
    if config.file != DEFAULT_FILE and os.path.dirname(config.file or "") != drop_ins:
        cure = f"start the reaper with the same options, or put the watches into {DEFAULT_FILE} and {cure}"
    return WARNING, f"no daemon, timer or cron job looks after {_subject(config)}; {cure}"


def _knowledge_of_jobs(config: Config) -> Iterator[Remark]:
    daemons = running_reapers.daemons_of(config)
    if daemon := next((pid for pid in process_events.listeners() if pid in daemons), None):
        yield OK, f"the daemon (process {daemon}) follows the kernel's process events, so it knows each job's children"
        return
    try:
        process_events.Subscription().close()
        cure = "a daemon that is started like this process would, as does reaper.service"
    except OSError as error:
        cure = f"that needs CAP_NET_ADMIN and the host's namespaces, as under reaper.service (here: {error.strerror})"
    guess = "a process is probably a job's child if its owner was seen alive, and otherwise only possibly"
    yield OK, f"no daemon follows the kernel's process events for {_subject(config)}, so {guess}; {cure}"
    home = job_notes.home_of(os.geteuid())
    if not _may_write(home):
        yield WARNING, f"cannot write to {home}, so each command forgets the owners that it has seen"


def _may_write(directory: str) -> bool:
    """Or may make it."""
    while not os.path.lexists(directory):
        directory = os.path.dirname(directory)
    return os.access(directory, os.W_OK, effective_ids=True)


def _directory(sweep: Sweep) -> Iterator[Remark]:
    root, shared = sweep.visit.root, sweep.visit.hosts.shared
    yield OK, f"exists, on {root.mount.type}; {'shared with other hosts' if shared else 'not shared'}"
    space = os.fstatvfs(root.fd)
    if (space.f_files and space.f_favail < 2) or (space.f_blocks and not space.f_bfree):
        yield ERROR, "cannot remove locks here: the file system is out of inodes or space, and a removal needs a little"
    elif space.f_flag & os.ST_RDONLY:
        yield ERROR, "cannot remove locks here: the file system is read-only"
    elif not os.access(".", os.W_OK | os.X_OK, dir_fd=root.fd, effective_ids=True):
        yield ERROR, f"cannot remove locks here: {wording.cause(PermissionError(13, 'Permission denied'), root)}"
    elif root.sticky and root.network and os.geteuid() == 0:
        yield WARNING, "under root_squash, root cannot remove users' locks here; then run reaper@USER.service instead"
    else:
        yield OK, "may remove locks here" if root.could_remove(os.geteuid()) else "may remove this user's locks here"
    if any(rule.owner == "creator" for rule in sweep.visit.watch.rules):
        from reaper.daemon.creation import obstacle

        works = "`owner: creator` works for this process; the unit gets CAP_SYS_ADMIN from the drop-in creator.conf"
        yield (WARNING, why) if (why := obstacle(root)) else (OK, works)


def _locks(
    watch: Watch, root: Directory, summary: Summary, outcomes: list[Outcome], file: str | None
) -> Iterator[Remark]:
    judged = [(outcome, outcome.judgement) for outcome in outcomes if outcome.judgement]
    if others := [outcome for outcome, j in judged if not root.could_remove(os.geteuid(), j.snapshot.uid)]:
        yield ERROR, f"the directory is sticky, so only root or its owner can remove {others[0].path}"
    yield from ((WARNING, problem) for problem in wording.problems_of(summary))
    yield from [(ERROR, f"{o.path} {o.error}") for o in outcomes if o.action is Action.FAILED][:5]
    unmatched = f"{counted(summary.unmatched, 'other entry', 'other entries')} matched no pattern"
    counts = f"{counted(len(outcomes), 'lock')}, {summary.states['stale']} stale; {unmatched}"
    yield WARNING if summary.unmatched and not outcomes else OK, counts
    yield from _expectations(watch, summary, judged, root.network)
    for number, rule in enumerate(watch.rules):
        hidden = list(_hidden(rule, watch.rules[:number]))
        yield from hidden
        if rule.dry_run and not hidden:
            yield WARNING, f"{rule.source}: dry_run is on, so this rule removes nothing"
        yield from _rule(rule, [(outcome, judgement) for outcome, judgement in judged if judgement.rule is rule], file)


def _expectations(
    watch: Watch, summary: Summary, judged: list[tuple[Outcome, Judgement]], is_remote: bool
) -> Iterator[Remark]:
    watched = {job.path for job in summary.jobs}
    paths = {rule: path for path, rule in watched_jobs.rules_of(watch).items()}
    for rule in (rule for rule in watch.rules if rule.expect_every):
        if rule not in paths:
            yield ERROR, f"{rule.source}: expect_every is for one lock, so give `match` a single name"
        elif paths[rule] not in watched:
            why = "only a daemon sees a lock come and go, and none watches it"
            yield WARNING, f"{rule.source}: expect_every raises no alarm for {paths[rule]}: {why}"
        if is_remote:
            yield WARNING, f"{rule.source}: expect_every counts only the runs on this host"
        may_be_flocked = (
            j.evidence.kernel_lock or j.evidence.flock_file or appearance.is_only_empty(j)
            for _, j in judged
            if j.rule is rule
        )
        if rule.format != "flock" and any(may_be_flocked):
            yield WARNING, f"{rule.source}: if its job flocks the file, expect_every needs `format: flock`"


def _hidden(rule: Rule, earlier: tuple[Rule, ...]) -> Iterator[Remark]:
    """Taking a pattern for a name finds one that lies wholly within another."""
    earlier = tuple(each for each in earlier if _reaches_as_far(each, rule))
    is_a_fallback = rule.match == Rule().match and not all(any(e.fits(each) for e in earlier) for each in rule.match)
    for pattern in () if is_a_fallback else rule.match:
        if hider := next((each for each in earlier if each.fits(pattern)), None):
            fate = ", which is no dry run" if rule.dry_run and not hider.dry_run else ""
            yield (
                WARNING,
                f"{rule.source}: {pattern} is decided by the earlier rule {hider.source}{fate}; put this rule first",
            )
            return


def _reaches_as_far(earlier: Rule, rule: Rule) -> bool:
    """Whether it enters every subdirectory that `rule` enters."""
    if rule.depth == 1:
        return True
    return earlier.depth >= rule.depth and set(earlier.exclude) <= set(rule.exclude)


def _rule(rule: Rule, found: list[tuple[Outcome, Judgement]], file: str | None) -> Iterator[Remark]:
    for key, command in ((key, getattr(rule, key)) for key in COMMAND_KEYS):
        if command and not shutil.which(command[0]):
            yield ERROR, f"{rule.source}: {key}: {command[0]} is not an executable"
    stuck = [outcome for outcome, judgement in found if time_limits.never_goes(judgement)]
    for reason, count in Counter(outcome.reason for outcome in stuck).items():
        example = next(outcome for outcome in stuck if outcome.reason is reason)
        yield (
            WARNING,
            f"{rule.source}: can never reap {counted(count, 'lock')} like {example.path}: {wording.why(example)}. "
            f"Next step: {advice.next_step(example, file)}",
        )
    exposed = [
        outcome
        for outcome, judgement in found
        if judgement.evidence.owner.state is State.ALIVE
        and outcome.reason
        in (Reason.OWNER_ALIVE, Reason.CHILDREN_RUNNING, Reason.EXPIRED, Reason.TOO_YOUNG, Reason.PAUSED)
        and judgement.contents.ttl is None
    ]
    if exposed and rule.ttl and rule.if_alive == "reap":
        first = min(exposed, key=lambda outcome: outcome.reason is not Reason.EXPIRED)
        when = "now" if first.reason is Reason.EXPIRED else f"once it is untouched for {duration(rule.ttl)}"
        keep = wording.setting(rule, "if_alive", "keep")
        yield (
            WARNING,
            f"{rule.source}: the ttl would remove {first.path} {when}, though its owner is alive; {keep} stops that",
        )
    singletons = any(judgement.contents.format == "singleton-command" for _, judgement in found)
    if rule.owner == "creator" and rule.format == "auto" and not singletons:
        marker = wording.setting(rule, "format", "marker")
        yield WARNING, f"{rule.source}: without {marker}, `owner: creator` covers only singleton-command's names"
