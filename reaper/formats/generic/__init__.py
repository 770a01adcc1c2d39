"""The layouts that many tools and scripts share."""

import re

from reaper.formats.fields import HOST, PID, Entry, Format, as_host, as_pid, as_time
from reaper.formats.generic import metadata
from reaper.model import METADATA_NAMES, Contents, Kind, Reason, Unrecognised
from reaper.text import canonical_host

_HOST_AND_PID = (
    rf"(?!(?i:pid|heartbeat):){HOST}:{PID}(?::(?P<uptime>[0-9]{{1,9}}\.[0-9]+))?",  # `pid:7` is metadata
    rf"{PID}(?:@|\s+){HOST}",
)
_LINKS = (
    rf"{HOST}(?:/(?P<namespace>[0-9a-f]{{1,16}}))?:{PID}",  # Mercurial
    rf"[^@/]+@{HOST}\.{PID}(?::[0-9]+)?",  # Emacs
)
_DECLARED_LINKS = (rf"{HOST}-{PID}", PID)  # any link to `release-2024` or `7` would fit these
_TICKS_PER_SECOND = 100
_PORTS = (80, 443, 3000, 3306, 5000, 5432, 6379, 8000, 8080, 8443, 8888, 9000, 9090, 9200, 11211, 27017)
_FLAG = Unrecognised(Reason.AMBIGUOUS, "it holds 1, which may be a flag and not a PID", "pid")


def _pid(entry: Entry) -> Contents | None:
    text = entry.text
    if not text or not text.isdigit() or text == "0":
        return None
    return Contents("pid", 1, or_else=_FLAG) if text == "1" and not entry.declared else Contents("pid", as_pid(text))


def _host_pid_or_address(entry: Entry) -> Contents | Unrecognised | None:
    contents = _host_pid(entry)
    if not contents or entry.declared or (entry.text or "").count(":") != 1:
        return contents
    address = Unrecognised(Reason.AMBIGUOUS, "it may be a host and a port, and not a PID", "host-pid")
    if not canonical_host(contents.host):
        return address
    return contents._replace(or_else=address) if contents.pid in _PORTS else contents


def _host_pid(entry: Entry) -> Contents | None:
    for layout in _HOST_AND_PID if entry.text else ():
        if found := re.fullmatch(layout, entry.text or ""):
            uptime = found.groupdict().get("uptime")
            # Writers derive this from a boot time in whole seconds, so it may be off by one.
            started_by = round((float(uptime) + 2) * _TICKS_PER_SECOND) if uptime else None
            return Contents("host-pid", as_pid(found["pid"]), found["host"], started_by_tick=started_by)
    return None


def _directory(entry: Entry) -> Contents | None:
    """A `mkdir` lock: a directory with `pid`, and perhaps `host`, `heartbeat` and small notes."""
    snapshot = entry.snapshot
    if snapshot.kind is not Kind.DIRECTORY or snapshot.unread or not (snapshot.entries or entry.declared):
        return None
    files: dict[str, Entry] = {}
    for name, inner in snapshot.entries:
        if name.lower() not in METADATA_NAMES or name.lower() in files or inner.kind is not Kind.FILE:
            raise ValueError(f"the directory holds {name!r}, which is not part of a lock")
        if inner.unread:
            raise ValueError(f"{name!r} in the directory: {inner.unread}")
        files[name.lower()] = Entry.of(name, inner, declared=True)
    written = {name: file for name, file in files.items() if not file.blank}
    owner = written.get("pid")
    contents = _pid(owner) or _host_pid(owner) or metadata.parse(owner) if owner else Contents("dir")
    if not contents:
        raise ValueError("the file 'pid' in the directory holds no PID")
    for name in ("host", "hostname"):
        if name in written:
            host = as_host(written[name].text or "")
            if contents.host and contents.host.lower() != host.lower():
                raise ValueError("the directory names two hosts")
            contents = contents._replace(host=host)
    if "heartbeat" in written:
        contents = contents._replace(heartbeat=as_time(written["heartbeat"].text or ""))
    return contents._replace(format="dir")


def _marker(entry: Entry) -> Contents | Unrecognised | None:
    """It names no owner: its existence is the lock."""
    snapshot, name = entry.snapshot, entry.name.lower()
    if snapshot.kind is Kind.DIRECTORY and not snapshot.entries and not snapshot.unread:
        if entry.declared or (name not in ("lock", "locks") and ("lock" in name or "lck" in name)):
            return Contents("marker")
        return Unrecognised(Reason.AMBIGUOUS, "it is an empty directory, which may only be a place for locks", "marker")
    if entry.text == "0" or (entry.declared and entry.blank):  # undeclared, an empty file may be someone's flock
        return Contents("marker")
    # If the admin says so, the death of its PID proves nothing. But a live one is never ignored.
    owned = (_pid(entry) or _directory(entry)) if entry.declared else None
    return Contents("marker", or_else=owned._replace(outlives_ttl=True) if owned.pid else None) if owned else None


def _flock(entry: Entry) -> Contents | None:
    """It only carries a kernel lock, as Symfony's do. Unlinking one would let two holders in."""
    symfony = entry.blank and re.fullmatch(r"sf\..+\.([^.]{7}|[0-9a-f]{64})\.lock", entry.name)
    return Contents("flock") if entry.declared or symfony else None


def _symlink(entry: Entry) -> Contents | None:
    """The target names the owner. It is read, never followed."""
    if entry.snapshot.kind is not Kind.SYMLINK:
        return None
    for layout in _LINKS + (_DECLARED_LINKS if entry.declared else ()):
        if found := re.fullmatch(layout, entry.snapshot.content.decode(errors="replace")):
            fields = found.groupdict()
            namespace = int(fields["namespace"], 16) if fields.get("namespace") else None
            return Contents("symlink", as_pid(fields["pid"]), fields.get("host"), pid_namespace=namespace)
    return None


ROWS = (
    Format("pid", _pid, may_be_blank=True),
    Format("dir", _directory),
    Format("metadata", metadata.parse, may_be_blank=True),
    Format("host-pid", _host_pid_or_address, may_be_blank=True),
    Format("marker", _marker),
    Format("flock", _flock),
    Format("symlink", _symlink, names=("singletonlock",)),  # Chromium's
    Format("regex"),  # its parser takes the admin's pattern
)
