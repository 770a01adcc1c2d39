"""What `reaper check` finds out about this host and this process."""

from __future__ import annotations

import os
from collections.abc import Iterator

from reaper import journal
from reaper.cli import running_reapers
from reaper.config.files import DROP_INS
from reaper.linux import fanotify, machine, process_events, processes
from reaper.model import DEFAULT_FILE, Config
from reaper.state import job_notes, store
from reaper.status import wording

OK = "ok"
WARNING = "warning"
ERROR = "error"
MISSED_WITHOUT_FANOTIFY = (
    "a crashed `touch` or `mkdir` lock stays, and containers' and `$!` locks go by their PID alone"
)

Remark = tuple[str, str]  # one of those, and the text


def remarks(config: Config) -> Iterator[Remark]:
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
    daemons = running_reapers.daemons_of(config)
    yield from _knowledge_of_jobs(config, daemons)
    yield _knowledge_of_creators(config, daemons)
    home = store.home_of(os.geteuid())
    if not _may_write(home):
        yield WARNING, f"cannot write to {home}, so no name is learned, and `--once` takes every problem for a new one"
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
    remedy = "use `systemctl enable --now reaper`"
    drop_ins = os.path.join(os.path.dirname(DEFAULT_FILE), DROP_INS)
    if config.file != DEFAULT_FILE and os.path.dirname(config.file or "") != drop_ins:
        remedy = f"start the reaper with the same options, or put the watches into {DEFAULT_FILE} and {remedy}"
    return WARNING, f"no daemon, timer or cron job looks after {_subject(config)}; {remedy}"


def _knowledge_of_creators(config: Config, daemons: list[int]) -> Remark:
    for pid in set(daemons) & set(process_events.listeners()):
        has_fanotify = fanotify.is_used_by(pid)
        if has_fanotify is None:
            return OK, f"only root can see whether the daemon (process {pid}) learns who makes each lock"
        if has_fanotify:
            return OK, f"the daemon (process {pid}) learns from fanotify who makes each lock"
    missed = f"no daemon learns who makes each lock for {_subject(config)}, so {MISSED_WITHOUT_FANOTIFY}"
    return OK, f"{missed}; that takes reaper.service"


def _knowledge_of_jobs(config: Config, daemons: list[int]) -> Iterator[Remark]:
    daemon = next((pid for pid in process_events.listeners() if pid in daemons), None)
    if daemon:
        yield OK, f"the daemon (process {daemon}) follows the kernel's process events, so it knows each job's children"
        return
    try:
        process_events.Subscription().close()
        remedy = "a daemon that is started like this process would, as does reaper.service"
    except OSError as error:
        remedy = f"that needs CAP_NET_ADMIN and the host's namespaces, as under reaper.service (here: {error.strerror})"
    guess = "a process is probably a job's child if its owner was seen alive, and otherwise only possibly"
    yield OK, f"no daemon follows the kernel's process events for {_subject(config)}, so {guess}; {remedy}"
    home = job_notes.home_of(os.geteuid())
    if not _may_write(home):
        yield WARNING, f"cannot write to {home}, so each command forgets the owners that it has seen"


def _may_write(directory: str) -> bool:
    """Whether we may write to it, or may make it."""
    while not os.path.lexists(directory):
        directory = os.path.dirname(directory)
    return os.access(directory, os.W_OK, effective_ids=True)
