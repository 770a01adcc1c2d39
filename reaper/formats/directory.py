"""A `mkdir` lock: a directory with `pid`, and perhaps `host`, `heartbeat` and small notes."""

from reaper.formats import host_pid, metadata, pid
from reaper.formats.fields import Sample, as_host, as_time, sample_of
from reaper.model import METADATA_NAMES, Contents, Kind


def parse(sample: Sample) -> Contents | None:
    snapshot = sample.snapshot
    if snapshot.kind is not Kind.DIRECTORY or snapshot.unread or not (snapshot.entries or sample.declared):
        return None
    files: dict[str, Sample] = {}
    for name, entry in snapshot.entries:
        if name.lower() not in METADATA_NAMES or name.lower() in files or entry.kind is not Kind.FILE:
            raise ValueError(f"the directory holds {name!r}, which is no part of a lock")
        if entry.unread:
            raise ValueError(f"{name!r} in the directory: {entry.unread}")
        files[name.lower()] = sample_of(name, entry, declared=False)
    written = {name: file for name, file in files.items() if not file.blank}
    record = _owner(written["pid"]) if "pid" in written else Contents("dir")
    for name in ("host", "hostname"):
        if name in written:
            host = as_host(written[name].text or "")
            if record.host and record.host.lower() != host.lower():
                raise ValueError("the directory names two hosts")
            record = record._replace(host=host)
    if "heartbeat" in written:
        record = record._replace(heartbeat=as_time(written["heartbeat"].text or ""))
    return record._replace(format="dir")


def _owner(file: Sample) -> Contents:
    record = pid.parse(file) or host_pid.parse(file) or metadata.parse(file)
    if not record:
        raise ValueError("the file 'pid' in the directory holds no PID")
    return record
