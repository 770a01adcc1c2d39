"""Add to what a lock says what the daemon has seen: who made it, where it was written, and that it is a lock."""

from __future__ import annotations

import os
from contextlib import suppress
from typing import Any

from reaper import formats
from reaper.formats.fields import as_boot_id, as_host, as_pid
from reaper.linux import machine
from reaper.linux.directory import Directory
from reaper.linux.snapshots import Pin
from reaper.model import Contents, FileKind, JobState, ProcessIdentity, Reason, Rule, Snapshot, Unrecognised
from reaper.owners import git
from reaper.state import creator_records, known_locks
from reaper.state.creator_records import CreatorRecord

_DAMAGE = (KeyError, TypeError, ValueError, OverflowError)


def completed(
    directory: Directory, name: str, rule: Rule, pin: Pin, parsed: Contents | Unrecognised
) -> Contents | Unrecognised:
    """In any doubt, return `parsed` as it is."""
    if rule.owner == "content" or pin.fd < 0:
        return parsed
    if isinstance(parsed, Contents) and parsed.pid is not None:
        if record := creator_records.read_note(directory, name, pin):
            with suppress(*_DAMAGE):
                return _with_its_writer(parsed, record.fields, pin.snapshot)
        return parsed
    nameless = as_nameless(directory, name, rule, pin.snapshot, parsed)
    if nameless is None:
        return parsed
    record = creator_records.read(directory, name, pin)
    if record and record.fields.get("kernel_locked"):
        return Contents("flock")
    with suppress(*_DAMAGE):
        if record and _still_holds(record.fields, pin.snapshot, rule):
            return _with_its_creator(nameless, record, rule)
    return parsed if nameless.may_be_no_lock else nameless


def as_nameless(
    directory: Directory, name: str, rule: Rule, snapshot: Snapshot, parsed: Contents | Unrecognised
) -> Contents | None:
    """Return it as a lock that names nobody, or None if it cannot be one that its creator owns."""
    if isinstance(parsed, Contents):
        if parsed.pid is not None or parsed.host is not None or parsed.format in ("flock", "git"):
            return None
        if formats.TABLE[parsed.format].runs_as:
            return None
        is_an_empty_directory = snapshot.kind is FileKind.DIRECTORY and not snapshot.entries
        if rule.format != "auto" or parsed.format == "singleton-command" or is_an_empty_directory:
            return parsed
        contents = parsed
    else:
        marker = _as_a_marker(directory, name, rule, snapshot, parsed)
        if marker is None:
            return None
        contents = marker._replace(is_undeclared=True)
    known = known_locks.look_up(os.path.join(directory.real, name), snapshot.uid if directory.sticky else None)
    if known and known.is_flocked:
        return None
    return contents._replace(may_be_no_lock=known is None and rule.owner != "creator")


def _as_a_marker(
    directory: Directory, name: str, rule: Rule, snapshot: Snapshot, parsed: Unrecognised
) -> Contents | None:
    if rule.format != "auto" or parsed.reason is Reason.PROTECTED or parsed.likely not in ("", "marker"):
        return None
    if rule.only_files and snapshot.kind is FileKind.DIRECTORY:
        return None
    marker = formats.recognise(name, snapshot, "marker")
    if not isinstance(marker, Contents) or marker.or_else:
        return None
    # Their programs have rules of their own.
    if formats.named(directory.real, name) or (name.endswith(".lock") and git.repository_of(directory.real)):
        return None
    return marker


def _still_holds(fields: dict[str, Any], lock: Snapshot, rule: Rule) -> bool:
    """Another job may have taken the lock over since. That a job runs can only keep it, until a reboot ends that."""
    is_from_an_earlier_boot = fields["host"] == machine.host_name() and fields["boot_id"] != machine.boot_id()
    if fields.get("job_state") == JobState.FINISHED and fields["boot_id"] != machine.boot_id():
        return False  # it did not crash with its host
    if "changed" not in fields:
        return rule.owner == "creator"
    if fields["changed"] == lock.changed:
        return True
    return fields["job_state"] == JobState.RUNNING and not is_from_an_earlier_boot


def _with_its_creator(contents: Contents, record: CreatorRecord, rule: Rule) -> Contents:
    fields = record.fields
    state = JobState(fields["job_state"]) if "job_state" in fields else None
    prefix = "job_" if state else ""
    pid, start_ticks = _identity([fields[f"{prefix}pid"], fields[f"{prefix}start_ticks"]])
    name = fields.get("job_name")
    return contents._replace(
        pid=pid,
        start_ticks=start_ticks,
        host=as_host(fields["host"]),
        boot_id=as_boot_id(str(fields["boot_id"])),
        pid_namespace=int(fields["pid_namespace"]),
        command=name if isinstance(name, str) else None,
        companions=(record.name,) if record.name else (),
        by_creator=True,
        job_state=state,
        exit_status=int(fields["job_status"]) & 0xFFFF if fields.get("job_status") is not None else None,
        may_outlive_its_job=state is not None and not fields.get("job_holder_runs"),
        outlives_ttl=state is not None and rule.ownerless_ttl is not None,  # that is for when its job has ended
    )


def _with_its_writer(contents: Contents, fields: dict[str, Any], lock: Snapshot) -> Contents:
    if fields["named_pid"] != contents.pid:
        return contents
    is_unchanged = fields["changed"] == lock.changed
    if "script" in fields and fields["child_has_exited"] and is_unchanged:
        pid, start_ticks = _identity(fields["script"])
        here = contents._replace(host=None, boot_id=machine.boot_id(), pid_namespace=machine.pid_namespace())
        return here._replace(pid=pid, start_ticks=start_ticks, by_creator=True, may_outlive_its_job=True)
    if "script" in fields:
        contents = contents._replace(script=_identity(fields["script"]))
    if "container" not in fields or not is_unchanged:
        return contents
    return contents._replace(
        container=_identity(fields["container"]),
        pid_namespace=fields["pid_namespace"] and int(fields["pid_namespace"]),
        started_by_tick=int(fields["started_by_tick"]),
        host=None,
        machine_id=None,
        or_else=None if fields["is_surely_a_pid"] and contents.format == "pid" else contents.or_else,
    )


def _identity(stored: Any) -> ProcessIdentity:
    pid, start_ticks = stored
    return ProcessIdentity(as_pid(str(pid)), int(start_ticks))
