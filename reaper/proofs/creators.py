"""Under `owner: creator`, a lock that names nobody belongs to whoever its record says made it."""

from __future__ import annotations

from reaper.formats.fields import Entry
from reaper.formats.generic import metadata
from reaper.linux import snapshots
from reaper.linux.directory import Directory
from reaper.model import Contents, Rule
from reaper.own_files import records


def wants_creator(contents: Contents, rule: Rule) -> bool:
    """Only where the lock is known to be one by its existence, and names nobody itself."""
    if rule.owner != "creator" or contents.format in ("flock", "git"):
        return False
    is_known = rule.format != "auto" or contents.format == "singleton-command"
    return is_known and contents.pid is None and contents.host is None


def with_creator(directory: Directory, name: str, pin: snapshots.Pin, contents: Contents) -> Contents:
    """The contents with the lock's creator as the owner, or unchanged if there is any doubt."""
    handle = snapshots.handle_of(pin.fd)
    if handle is None:
        return contents
    record = records.creator_record(name, handle)
    stored = records.read_creator(directory, record, pin.snapshot.uid)
    if stored is None or (stored.said["lock"], stored.said["handle"]) != (name, handle):
        return contents
    if stored.said.get("kernel_locked"):
        return Contents("flock")
    try:
        creator = metadata.parse(Entry.of(name, stored.file, declared=True))
    except ValueError:
        return contents
    if not creator or creator.start_ticks is None:
        return contents
    return contents._replace(
        pid=creator.pid,
        host=creator.host,
        boot_id=creator.boot_id,
        start_ticks=creator.start_ticks,
        pid_namespace=creator.pid_namespace,
        companions=(record,),
        by_creator=True,
    )
