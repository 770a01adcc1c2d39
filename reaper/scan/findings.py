"""Which candidates are locks, and whose. The verdict is the gate's."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from enum import Enum, auto
from typing import NamedTuple, Optional

from reaper import formats
from reaper.formats.fields import MAX_PID, Format, Leftover, is_named_as_a_sign_of_work
from reaper.formats.generic import directory as lock_directory
from reaper.gate import reading, verdict
from reaper.gate.nomination import Nomination
from reaper.gate.site import Site
from reaper.gate.verdict import Failure, Result
from reaper.hosts import Hosts, beacon_names
from reaper.linux import kernel_locks, processes, snapshots
from reaper.linux.directory import Directory
from reaper.model import NOTHING, Action, Config, Contents, Judgement, Kind, Outcome, Reason, Rule, State, Watch
from reaper.scan.search import Candidates
from reaper.status import appearance, wording
from reaper.status.appearance import LOWEST_LIKELY_PID, SMALL

BY_NAME, BY_CONTENT, BY_KERNEL = "name", "content", "kernel"
_BATCH = 128
_HERE = -100  # AT_FDCWD


class RuleInWatch(NamedTuple):
    rule: Rule
    watch: Watch
    directory: str  # the lock's, as that watch reaches it


RuleFor = Callable[[str, str], Optional[RuleInWatch]]  # the config's rule for a name in a directory


class DirectoryIs(Enum):
    """What the directory of a pid file is to its job."""

    A_PLACE = auto()  # it is always there
    THE_LOCK = auto()  # the job takes it with `mkdir`
    EITHER = auto()


class Found(NamedTuple):
    outcome: Outcome
    found_by: str
    is_watched: bool = False
    program: Format | None = None
    process: str = ""  # the name of its live owner
    likely_pid: int | None = None  # from its name or its first line, on which no verdict rests
    directory_is: DirectoryIs = DirectoryIs.A_PLACE

    @property
    def whose(self) -> str:
        """The program's name, as far as it is known."""
        contents = self.outcome.judgement.contents if self.outcome.judgement else NOTHING
        library = contents.format if contents.format in ("git", "filelock", "flufl", "qt") else ""
        command = os.path.basename((contents.command or "").partition(" ")[0])
        return (self.program.name if self.program else "") or self.process or command or library


class Examiner:
    def __init__(self, config: Config, rule_for: RuleFor) -> None:
        self._config, self._rule_for = config, rule_for
        self.kernel_locks = kernel_locks.Table()

    def examine(self, candidates: Candidates, found_by: str = BY_NAME) -> Iterator[Found]:
        path = candidates.directory
        names = dict.fromkeys(candidates.by_name, found_by)
        names |= {name: BY_CONTENT for name in candidates.others if _names_an_owner(path, name)}
        names = {name: how for name, how in names.items() if not _is_no_lock(formats.named(path, name))}
        for found in self.judge(path, names):
            if _is_likely(found, candidates.is_for_locks):
                yield self._or_its_directory(found)

    def _or_its_directory(self, found: Found) -> Found:
        """A `mkdir` lock is reported in place of its pid file."""
        if found.directory_is is not DirectoryIs.THE_LOCK:
            return found
        parent, name = os.path.split(os.path.dirname(found.outcome.path))
        with suppress(OSError):
            for whole in self.judge(parent, {name: BY_NAME}):
                if whole.outcome.judgement and whole.outcome.judgement.contents.format:
                    return whole
        return found

    def judge(self, path: str, names: dict[str, str], declared: str = "") -> Iterator[Found]:
        """`names` says how each was found. `declared` is the format of those that no rule covers."""
        groups: dict[tuple[Watch | None, str], dict[str, Rule]] = {}
        for name in sorted(names):
            if covering := self._rule_for(path, name):
                groups.setdefault((covering.watch, covering.directory), {})[name] = covering.rule
            else:
                rule = Rule(match=("*",), format=declared or reading.usual_format(path, name))
                groups.setdefault((None, path), {})[name] = rule
        for (watch, path_in_the_watch), rules in groups.items():
            with Directory.open(path_in_the_watch) as directory:
                for result in self._judge_in(directory, watch, rules):
                    if found := _found(directory, os.path.join(path, result.name), result, names[result.name]):
                        directory_is = DirectoryIs.A_PLACE if watch else _what_its_directory_is(directory, found)
                        yield found._replace(is_watched=watch is not None, directory_is=directory_is)

    def _judge_in(self, directory: Directory, watch: Watch | None, rules: dict[str, Rule]) -> Iterator[Result]:
        watch = watch or Watch(directory.path, (Rule(),))
        with Directory.open(watch.path) as root:  # the beacons are at the top of a watch
            hosts = Hosts(root, watch.rules, self._config.host_aliases, beacon_names(root))
            site = Site(hosts, hosts.last_known_time(), self._config.file)
            find = self.kernel_locks.find
            nominations = [Nomination(name, rule, find_kernel_lock=find) for name, rule in rules.items()]
            for start in range(0, len(nominations), _BATCH):
                yield from verdict.judge(site, directory, nominations[start : start + _BATCH])


def _what_its_directory_is(directory: Directory, found: Found) -> DirectoryIs:
    judgement = found.outcome.judgement
    if judgement is None or lock_directory.role_of(judgement.name) != "pid":
        return DirectoryIs.A_PLACE
    if judgement.evidence.kernel_lock or judgement.evidence.flock_file:
        return DirectoryIs.A_PLACE
    if judgement.contents.format and formats.blocks_by_existing(judgement.contents):
        return DirectoryIs.A_PLACE
    if reading.is_part_of_its_directory(directory, judgement.name, judgement.rule):
        return DirectoryIs.THE_LOCK
    name = os.path.basename(directory.real)
    if found.program or directory.sticky or lock_directory.is_named_as_a_place(name):
        return DirectoryIs.A_PLACE
    if judgement.name == "pid" or lock_directory.could_be_a_lock(name, directory.listing):
        return DirectoryIs.EITHER
    return DirectoryIs.A_PLACE


def _is_no_lock(program: Format | None) -> bool:
    return program is not None and program.leftover is Leftover.NO_LOCK


def _names_an_owner(directory: str, name: str) -> bool:
    path = os.path.join(directory, name)
    try:
        snapshot = snapshots.describe(os.lstat(path))
        if snapshot.kind not in (Kind.FILE, Kind.SYMLINK) or not 0 < snapshot.size <= SMALL:
            return False
        snapshot = snapshots.take(_HERE, path, snapshots.any_links, snapshot.kind is Kind.FILE, SMALL)
    except OSError:
        return False
    contents = formats.recognise(name, snapshot, "auto")
    return isinstance(contents, Contents) and contents.pid is not None and not contents.or_else


def _found(directory: Directory, path: str, judgement: Result, found_by: str) -> Found | None:
    program = formats.named(directory.real, judgement.name)
    if isinstance(judgement, Failure):
        if judgement.error.errno in snapshots.VANISHED:
            return None
        unreadable = wording.unreadable(directory, judgement.name, judgement.error)
        return Found(unreadable._replace(path=path), found_by, program=program)
    reap, reason, _ = judgement.verdict
    if judgement.contents.guard:
        program = formats.named(directory.real, judgement.contents.guard)
    likely_pid = None if judgement.contents.pid or judgement.holder else _likely_pid(directory, judgement, program)
    owner = judgement.evidence.owner
    live = judgement.holder or (owner.live_pid if owner.state is State.ALIVE else None)
    outcome = Outcome(path, Action.WOULD_REAP if reap else Action.KEPT, reason, judgement)
    return Found(outcome, found_by, False, program, processes.name_of(live) if live else "", likely_pid)


def _likely_pid(directory: Directory, judgement: Judgement, program: Format | None) -> int | None:
    if program is None:  # a program's names hold other numbers
        return appearance.pid_in(judgement.name)
    found = None
    if program.leftover is Leftover.NEEDED:
        with suppress(OSError):
            content = snapshots.take(directory.fd, judgement.name, snapshots.single_link, limit=SMALL).content
            found = re.match(r"(?:PID )?([1-9][0-9]{0,6})\n", content.decode(errors="replace"))
    return int(found[1]) if found and int(found[1]) <= MAX_PID else None


def _is_likely(found: Found, is_for_locks: bool) -> bool:
    judgement, program = found.outcome.judgement, found.program
    if judgement is None:
        return found.found_by != BY_CONTENT
    snapshot, contents = judgement.snapshot, judgement.contents
    if program and program.query:
        return _has_a_row(found.outcome.path, program.query)
    if found.found_by == BY_CONTENT:
        return bool(judgement.evidence.kernel_lock) or _is_more_than_a_number(judgement, is_for_locks)
    if contents.format or judgement.verdict.reason is Reason.PROTECTED:
        return True
    if snapshot.kind is Kind.DIRECTORY:  # one that is only a place for locks may have a flocked file in it
        is_small = not snapshot.unread and all(e.kind is Kind.FILE and not e.unread for _, e in snapshot.entries)
        is_named_so = re.search(r"(?i)[.-](lock|lck|lk)", judgement.name) or is_named_as_a_sign_of_work(judgement.name)
        return is_small and bool(is_named_so)
    if snapshot.kind is Kind.SYMLINK and os.path.exists(found.outcome.path):
        return False
    return not appearance.is_plainly_no_lock(judgement)


def _is_more_than_a_number(judgement: Judgement, is_for_locks: bool) -> bool:
    """A number may be a counter, and a number with a word a dictionary's entry."""
    contents, owner = judgement.contents, judgement.evidence.owner
    if contents.format not in ("pid", "host-pid", "symlink") or (contents.format == "pid" and contents.started):
        return bool(contents.format)
    if contents.host:
        return owner.reason is not Reason.FOREIGN_HOST
    is_telling = is_for_locks or owner.state is State.ALIVE or appearance.is_named_as_a_script(judgement.name)
    return (contents.pid or 0) >= LOWEST_LIKELY_PID and is_telling


def _has_a_row(path: str, query: str) -> bool:
    import sqlite3
    from urllib.parse import quote

    if not os.path.isfile(path) or os.path.islink(path):
        return False
    # Immutable, so that it takes no lock and writes no journal. The handler ends a hostile file's endless view.
    with (
        suppress(sqlite3.Error),
        closing(sqlite3.connect(f"file:{quote(os.fsencode(path))}?immutable=1", uri=True)) as db,
    ):
        db.set_progress_handler(lambda: 1, 100_000)
        return db.execute(query).fetchone() is not None
    return False
