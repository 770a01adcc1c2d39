"""What a file looks like that the gate could not read as a lock. This guess only shapes warnings and advice."""

from __future__ import annotations

import os
import re
from enum import Enum, auto

from reaper import formats
from reaper.formats.fields import (
    MAX_PID,
    Format,
    is_named_as_a_lock_directory,
    is_named_as_a_sign_of_work,
    may_be_a_locks_name,
)
from reaper.formats.generic import directory as lock_directory
from reaper.gate import reading
from reaper.linux.directory import Directory
from reaper.model import FileKind, JobState, Judgement, Reason, Unrecognised

SMALL = 1024
LOWEST_LIKELY_PID = 300  # on a host, lower ones go to kernel threads
_FEW_LINES = 5


def likely_format(judgement: Judgement) -> str:
    """Return the format to declare, if its content gives a hint."""
    for meaning in (judgement.evidence.contents, judgement.contents.or_else):
        if isinstance(meaning, Unrecognised):
            return meaning.likely
    return ""


def is_named_as_a_script(name: str) -> bool:
    return bool(re.search(r"(?i)\.(sh|bash|py|php|pl|rb|js)\Z", name))


def is_plainly_no_lock(judgement: Judgement) -> bool:
    snapshot = judgement.snapshot
    name = judgement.name
    if judgement.verdict.reason is not Reason.UNRECOGNISED or likely_format(judgement):
        return False
    if snapshot.kind is FileKind.DIRECTORY:
        return not (is_named_as_a_lock_directory(name) or is_named_as_a_sign_of_work(name))
    if snapshot.kind is FileKind.SYMLINK:
        return b"/" in snapshot.content and not snapshot.content.startswith(b"/proc/")
    if snapshot.kind is not FileKind.FILE or snapshot.size > SMALL or snapshot.content.count(b"\n") > _FEW_LINES:
        return True
    return snapshot.content.startswith((b"#!", b"<?php", b"\x7fELF")) or is_named_as_a_script(name)


def is_some_other_file(judgement: Judgement) -> bool:
    """For one that no rule calls a lock, where its name must speak for it."""
    is_unknown = judgement.verdict.reason is Reason.UNRECOGNISED and not likely_format(judgement)
    return is_unknown and not (may_be_a_locks_name(judgement.name) or is_named_as_a_lock_directory(judgement.name))


def is_only_empty(judgement: Judgement) -> bool:
    """As a crashed `touch` lock is, and also an idle flock file."""
    if judgement.contents.may_be_no_lock:
        return not judgement.snapshot.size and judgement.contents.job_state is not JobState.CRASHED
    return judgement.verdict.reason is Reason.AMBIGUOUS and likely_format(judgement) == "marker"


def is_an_idle_flock_file(judgement: Judgement) -> bool:
    """Also without the record that would make that the gate's reason."""
    if judgement.verdict.reason is Reason.KERNEL_MANAGED:
        return True
    return judgement.evidence.flock_file and is_only_empty(judgement)


def seems_to_block(judgement: Judgement) -> bool:
    if is_only_empty(judgement):
        return judgement.evidence.comes_and_goes or is_named_as_a_sign_of_work(judgement.name)
    return not is_plainly_no_lock(judgement)


def pid_in(name: str) -> int | None:
    """Not a part of a version or a date, nor a number so low that it more likely counts something."""
    found = re.search(r"(?<![0-9][._-])(?<![^._-])([1-9][0-9]{2,6})(?![^._-])(?![._-][0-9])", name)
    return int(found[1]) if found and LOWEST_LIKELY_PID <= int(found[1]) <= MAX_PID else None


class DirectoryIs(Enum):
    """What the directory of a pid file is to its job."""

    A_PLACE = auto()  # it is always there
    THE_LOCK = auto()  # the job takes it with `mkdir`
    EITHER = auto()


def what_its_directory_is(directory: Directory, judgement: Judgement, program: Format | None) -> DirectoryIs:
    """For a lock that no watch covers. A watch on a directory says that it is a place."""
    if lock_directory.role_of(judgement.name) != "pid":
        return DirectoryIs.A_PLACE
    if judgement.evidence.kernel_lock or judgement.evidence.flock_file:
        return DirectoryIs.A_PLACE
    if judgement.contents.format and formats.blocks_by_existing(judgement.contents):
        return DirectoryIs.A_PLACE
    if reading.is_part_of_its_directory(directory, judgement.name, judgement.rule):
        return DirectoryIs.THE_LOCK
    name = os.path.basename(directory.real)
    if program or directory.sticky or lock_directory.is_named_as_a_place(name):
        return DirectoryIs.A_PLACE
    if judgement.name == "pid" or lock_directory.could_be_a_lock(name, directory.listing):
        return DirectoryIs.EITHER
    return DirectoryIs.A_PLACE
