"""Under `owner: creator`, a lock that names nobody belongs to whoever its record says made it."""

from __future__ import annotations

from reaper.formats.fields import ParserInput
from reaper.formats.generic import metadata
from reaper.linux import machine, snapshots
from reaper.linux.directory import Directory
from reaper.model import Contents, JobState, Rule
from reaper.state import records
from reaper.state.own_files import Stored


def wants_creator(contents: Contents, rule: Rule) -> bool:
    """Only where the lock is known to be one by its existence, and names nobody itself."""
    if rule.owner != "creator" or contents.format in ("flock", "git"):
        return False
    is_known = rule.format != "auto" or contents.format == "singleton-command"
    return is_known and contents.pid is None and contents.host is None


def record_of(directory: Directory, name: str, pin: snapshots.Pin) -> tuple[str, Stored] | None:
    """Its name and content, if it is about this very lock."""
    handle = snapshots.handle_of(pin.fd)
    if handle is None:
        return None
    record = records.creator_record(name, handle)
    stored = records.read_creator(directory, record, pin.snapshot.uid)
    if stored is None or (stored.fields["lock"], stored.fields["handle"]) != (name, handle):
        return None
    return record, stored


def with_creator(directory: Directory, name: str, pin: snapshots.Pin, contents: Contents, rule: Rule) -> Contents:
    """The contents with the lock's creator as the owner, or unchanged if there is any doubt."""
    found = record_of(directory, name, pin)
    if found is None:
        return contents
    record, stored = found
    if stored.fields.get("kernel_locked"):
        return Contents("flock")
    try:
        creator, state = _parse(name, stored)
    except (ValueError, KeyError):
        return contents
    if not creator or creator.start_ticks is None:
        return contents
    if state is JobState.FINISHED and creator.boot_id != machine.boot_id():  # it did not crash with its host
        return contents
    return contents._replace(
        pid=creator.pid,
        host=creator.host,
        boot_id=creator.boot_id,
        start_ticks=creator.start_ticks,
        pid_namespace=creator.pid_namespace,
        companions=(record,),
        by_creator=True,
        job_state=state,
        outlives_ttl=state is not None and rule.ownerless_ttl is not None,  # that is for when its job has ended
    )


def _parse(name: str, stored: Stored) -> tuple[Contents | None, JobState | None]:
    import json

    fields = stored.fields
    file = stored.file
    state = None
    if "job_state" in fields:
        state = JobState(fields["job_state"])
        first_process = {"pid": fields["job_pid"], "start_ticks": fields["job_start_ticks"]}
        file = file._replace(content=json.dumps(fields | first_process).encode())
    return metadata.parse(ParserInput.of(name, file, declared=True)), state
