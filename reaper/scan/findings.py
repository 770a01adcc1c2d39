"""Tell which of the files that a search has picked out are locks, and whose."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from contextlib import closing, suppress

from reaper import formats
from reaper.compat import NamedTuple
from reaper.formats.fields import MAX_PID, Format, Leftover, is_named_as_a_sign_of_work
from reaper.linux import processes, snapshots
from reaper.model import NOTHING, Action, Contents, FileKind, Judgement, OwnerState, Reason
from reaper.scan.search import Candidates
from reaper.status import appearance
from reaper.status.appearance import LOWEST_LIKELY_PID, SMALL, DirectoryIs
from reaper.status.inspection import Hints, Inspector
from reaper.status.lock_status import LockStatus

BY_NAME = "name"
BY_CONTENT = "content"
BY_KERNEL = "kernel"
_HERE = -100  # AT_FDCWD


class FoundLock(NamedTuple):
    path: str  # by which it was found, where its watch may have another
    status: LockStatus
    found_by: str
    process: str = ""  # the name of its live owner
    likely_pid: int | None = None  # from its name or its first line, on which no verdict rests

    @property
    def program(self) -> Format | None:
        return self.status.context.program

    @property
    def whose(self) -> str:
        """The program's name, as far as it is known."""
        if self.program:
            return self.program.name
        contents = self.status.judgement.contents if self.status.judgement else NOTHING
        library = contents.format if contents.format in ("git", "filelock", "flufl", "qt") else ""
        command = os.path.basename((contents.command or "").partition(" ")[0])
        return self.process or command or library


def locks_among(candidates: Candidates, inspector: Inspector, found_by: str = BY_NAME) -> Iterator[FoundLock]:
    directory = candidates.directory
    names = dict.fromkeys(candidates.by_name, found_by)
    names |= {name: BY_CONTENT for name in candidates.others if _names_an_owner(directory, name)}
    names = {name: how for name, how in names.items() if not _is_no_lock(formats.named(directory, name))}
    for found in _inspect(inspector, directory, names):
        if _is_likely(found, candidates.is_for_locks):
            yield _or_its_directory(found, inspector)


def _inspect(inspector: Inspector, directory: str, names: dict[str, str]) -> Iterator[FoundLock]:
    """`names` says how each was found."""
    hints = {name: Hints(is_found_by_content=how == BY_CONTENT) for name, how in names.items()}
    for status, _, located, _ in inspector.inspect_all(directory, hints):
        if status.action is Action.ABSENT:
            continue
        found = FoundLock(os.path.join(directory, located.name), status, names[located.name])
        yield _with_its_process(found, status.judgement) if status.judgement else found


def _with_its_process(found: FoundLock, judgement: Judgement) -> FoundLock:
    owner = judgement.evidence.owner
    live_pid = judgement.holder or (owner.live_pid if owner.state is OwnerState.ALIVE else None)
    names_a_pid = judgement.contents.pid or judgement.holder
    return found._replace(
        process=processes.name_of(live_pid) if live_pid else "",
        likely_pid=None if names_a_pid else _likely_pid(found),
    )


def _or_its_directory(found: FoundLock, inspector: Inspector) -> FoundLock:
    """A `mkdir` lock is reported in place of its pid file."""
    if found.status.context.directory_is is not DirectoryIs.THE_LOCK:
        return found
    parent, name = os.path.split(os.path.dirname(found.path))
    with suppress(OSError):
        for whole in _inspect(inspector, parent, {name: BY_NAME}):
            if whole.status.judgement and whole.status.judgement.contents.format:
                return whole
    return found


def _is_no_lock(program: Format | None) -> bool:
    return program is not None and program.leftover is Leftover.NO_LOCK


def _names_an_owner(directory: str, name: str) -> bool:
    path = os.path.join(directory, name)
    try:
        snapshot = snapshots.describe(os.lstat(path))
        if snapshot.kind not in (FileKind.FILE, FileKind.SYMLINK) or not 0 < snapshot.size <= SMALL:
            return False
        snapshot = snapshots.take(_HERE, path, snapshots.any_links, snapshot.kind is FileKind.FILE, SMALL)
    except OSError:
        return False
    contents = formats.recognise(name, snapshot, "auto")
    return isinstance(contents, Contents) and contents.pid is not None and not contents.or_else


def _likely_pid(found: FoundLock) -> int | None:
    if found.program is None:  # a program's names hold other numbers
        return appearance.pid_in(os.path.basename(found.path))
    if found.program.leftover is not Leftover.NEEDED:
        return None
    try:
        content = snapshots.take(_HERE, found.path, snapshots.single_link, limit=SMALL).content
    except OSError:
        return None
    first_line = re.match(r"(?:PID )?([1-9][0-9]{0,6})\n", content.decode(errors="replace"))
    return int(first_line[1]) if first_line and int(first_line[1]) <= MAX_PID else None


def _is_likely(found: FoundLock, is_for_locks: bool) -> bool:
    judgement = found.status.judgement
    if judgement is None:
        return found.found_by != BY_CONTENT
    snapshot = judgement.snapshot
    if found.program and found.program.query:
        return _has_a_row(found.path, found.program.query)
    if found.found_by == BY_CONTENT:
        return bool(judgement.evidence.kernel_lock) or _is_more_than_a_number(judgement, is_for_locks)
    if judgement.contents.format or judgement.verdict.reason is Reason.PROTECTED:
        return True
    if snapshot.kind is FileKind.DIRECTORY:  # one that is only a place for locks may have a flocked file in it
        holds_only_notes = all(entry.kind is FileKind.FILE and not entry.unread for _, entry in snapshot.entries)
        is_named_so = re.search(r"(?i)[.-](lock|lck|lk)", judgement.name) or is_named_as_a_sign_of_work(judgement.name)
        return holds_only_notes and not snapshot.unread and bool(is_named_so)
    if snapshot.kind is FileKind.SYMLINK and os.path.exists(found.path):
        return False
    return not appearance.is_plainly_no_lock(judgement)


def _is_more_than_a_number(judgement: Judgement, is_for_locks: bool) -> bool:
    """A number may be a counter, and a number with a word a dictionary's entry."""
    contents = judgement.contents
    owner = judgement.evidence.owner
    if contents.format not in ("pid", "host-pid", "symlink") or (contents.format == "pid" and contents.started):
        return bool(contents.format)
    if contents.host:
        return owner.reason is not Reason.FOREIGN_HOST
    is_telling = is_for_locks or owner.state is OwnerState.ALIVE or appearance.is_named_as_a_script(judgement.name)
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
