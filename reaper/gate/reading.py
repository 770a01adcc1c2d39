"""Pin a lock by holding it open, and read what it says."""

from __future__ import annotations

import os
from typing import Union

from reaper import formats
from reaper.formats.fields import Leftover
from reaper.formats.generic import directory as lock_directory
from reaper.linux import snapshots
from reaper.linux.directory import Directory
from reaper.linux.snapshots import Pin
from reaper.model import NOTHING, Contents, FileKind, Reason, Rule, Snapshot, Unrecognised
from reaper.owners import creators, git

_MOUNTED = Snapshot(FileKind.SPECIAL, 0, 0, 0, 1, 0, 0.0, 0, unread="something is mounted on it or inside it")
LOCKED_BY_SMB = Unrecognised(Reason.UNRECOGNISED, "the SMB server refuses reads while a job has it flocked")

Lock = tuple[Pin, Union[Contents, Unrecognised]]


def read(directory: Directory, name: str, rule: Rule) -> Lock:
    """Return what it says, with what the daemon has recorded of it."""
    pin, parsed = read_content(directory, name, rule)
    try:
        return pin, creators.completed(directory, name, rule, pin, parsed)
    except BaseException:
        pin.close()
        raise


def read_content(directory: Directory, name: str, rule: Rule) -> Lock:
    if name in directory.mounted:
        return Pin(-1, _MOUNTED), Unrecognised(Reason.UNRECOGNISED, _MOUNTED.unread)
    program = formats.named(directory.real, name)
    if program and program.protected:
        pin = _unopened(directory, name)
        return pin, Unrecognised(Reason.PROTECTED, program.advice, blocks=formats.may_block(program, pin.snapshot))
    if rule.format == "flock" or (program and program.leftover is Leftover.KERNEL_LOCK):
        return _unopened(directory, name), Contents("flock")
    try:
        pin = snapshots.pin(directory.fd, name, directory.count_links, directory.lists_as_file(name))
    except snapshots.ReadRefused:
        if not directory.mount.is_smb:
            raise
        return _unopened(directory, name), LOCKED_BY_SMB
    try:
        parsed = formats.recognise(name, pin.snapshot, rule.format, program)
        return pin, _in_its_place(directory, name, rule, pin, parsed)
    except BaseException:
        pin.close()
        raise


def usual_format(real_directory: str, name: str) -> str:
    """What to declare for a lock that no rule covers."""
    if name.endswith(".lock") and git.repository_of(real_directory):
        return "git"
    program = formats.named(real_directory, name)
    return program.name if program and program.runs_as else "auto"


def read_bytes(directory: Directory, name: str) -> Lock:
    """For its owner, who knows it by its content, whatever its name looks like and whoever has linked to it."""
    return snapshots.pin(directory.fd, name, snapshots.any_links), NOTHING


def _unopened(directory: Directory, name: str) -> Pin:
    """Its content changes nothing, so it need not be readable."""
    return Pin(-1, snapshots.peek(directory.fd, name)._replace(unread="it is never opened"))


def _in_its_place(
    directory: Directory, name: str, rule: Rule, pin: Pin, parsed: Contents | Unrecognised
) -> Contents | Unrecognised:
    if rule.only_files and pin.snapshot.kind is FileKind.DIRECTORY:
        return Unrecognised(Reason.UNRECOGNISED, "it is a directory, and the rule's path names a file")
    if isinstance(parsed, Unrecognised):
        return parsed
    if is_part_of_its_directory(directory, name, rule) and not formats.blocks_by_existing(parsed):
        # As a second meaning, so that a live owner raises no alarm.
        parsed = parsed._replace(or_else=_part_of(directory))
    if parsed.pid is not None:
        return parsed
    if parsed.format == "git" and not git.repository_of(directory.real):
        return Unrecognised(Reason.UNRECOGNISED, "it is not inside a git directory")
    return parsed


def is_part_of_its_directory(directory: Directory, name: str, rule: Rule) -> bool:
    """Whether it is the pid file of a `mkdir` lock. Without it, the directory blocks its job and names nobody."""
    if name != "pid" and not name.endswith(".pid"):
        return False
    directory_name = directory.real.rpartition("/")[2]
    if lock_directory.is_named_as_one_lock(directory_name):
        return True
    if name != "pid" or rule.format == "pid" or directory.sticky:
        return False
    return lock_directory.could_be_a_lock(directory_name, os.listdir(directory.fd))


def _part_of(directory: Directory) -> Unrecognised:
    why = f"part of the lock directory {directory.real}, which must go as a whole"
    why += "; watch its parent instead, with its name in `match`"
    if not lock_directory.is_named_as_one_lock(directory.real.rpartition("/")[2]):
        why += ", or say `format: pid` if that directory is always there"
    return Unrecognised(Reason.PROTECTED, why)


def is_unchanged(directory: Directory, name: str, pin: Pin) -> bool:
    """Whether the name still leads to that very lock, past all caches."""
    judged = pin.snapshot
    is_file = judged.kind is FileKind.FILE
    if is_file and not directory.network and not judged.unread:
        # The pin keeps its inode number from any other file. Two writes can share a ctime, so the content counts too.
        info = os.lstat(name, dir_fd=directory.fd)
        is_the_same = (info.st_ino, info.st_ctime_ns) == (judged.inode, judged.ctime_ns)
        return is_the_same and os.pread(pin.fd, judged.size + 1, 0) == judged.content
    directory.refresh()
    links = snapshots.any_links if judged.links > 1 and not judged.unread else directory.count_links
    return snapshots.take(directory.fd, name, links, is_file) == judged


def last_sign_of_life(parsed: Contents | Unrecognised, snapshot: Snapshot) -> float | None:
    """A lock that was linked, moved or copied into place brings an old mtime along, but its ctime tells."""
    if snapshot is _MOUNTED:
        return None
    if isinstance(parsed, Unrecognised) or parsed is NOTHING:
        return max(snapshot.changed, snapshot.modified)
    if formats.TABLE[parsed.format].mtime_is_expiry:
        return snapshot.changed
    return max(snapshot.changed, snapshot.modified, parsed.heartbeat or 0.0)
