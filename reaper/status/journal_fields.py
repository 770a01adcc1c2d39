"""The fields of a lock's journal entry."""

from __future__ import annotations

import os
from binascii import b2a_base64

from reaper.linux import machine
from reaper.model import Judgement, OwnerState, Reason, Snapshot
from reaper.text import canonical_host, excerpt


def content_of(judgement: Judgement, limit: int | None = None) -> str:
    snapshot = judgement.snapshot
    if judgement.contents.format == "git":  # someone's work, not a lock's metadata
        return ""
    if snapshot.entries:
        return excerpt(b" ".join(b"%s=%s" % (os.fsencode(n), e.content) for n, e in snapshot.entries), limit)
    return excerpt(snapshot.content, limit)


def everything_removed(name: str, lock: Snapshot, companions: dict[str, Snapshot]) -> str:
    """As JSON, from which docs/examples/put-back.py makes the files again."""
    import json

    files = [(name, lock)]
    for inner, entry in lock.entries:
        files.append((f"{name}/{inner}", entry))
    files += companions.items()
    described = []
    for path, snapshot in files:
        linked = snapshot is not lock and snapshot.inode == lock.inode
        described.append({
            "name": path,
            "type": "link" if linked else snapshot.kind,
            "mode": f"{snapshot.mode & 0o7777:o}",
            "uid": snapshot.uid,
            "gid": snapshot.gid,
            "base64": None if snapshot.unread else b2a_base64(snapshot.content, newline=False).decode(),
        })  # fmt: skip
    return json.dumps(described)


def of_lock(path: str, judgement: Judgement | None, reason: Reason) -> dict[str, object]:
    if judgement is None:
        return {"LOCK": path, "REASON": reason}
    contents = judgement.contents
    evidence = judgement.evidence
    local = (
        contents.pid is not None
        and evidence.owner.state is not OwnerState.UNKNOWN
        and not canonical_host(contents.host)
    )
    return {
        "LOCK": path,
        "REASON": reason,
        "FORMAT": contents.format or None,
        "OWNER_PID": judgement.holder or contents.pid,
        "OWNER_HOST": machine.host_name() if local else contents.host,
        "OWNER_STATE": evidence.owner.state,
        "AGE": None if evidence.age is None else f"{evidence.quiet:.3f}",
        "CONTENT": content_of(judgement),
    }


def id_of(judgement: Judgement) -> str:
    """Return an id for the lock as it is now, made of its inode and the time of its last change."""
    return f"{judgement.snapshot.inode:x}-{round(judgement.snapshot.changed * 1e6):x}"
