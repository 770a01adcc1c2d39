"""`.reaper.note.<name>`: what one sweep from cron must tell the next about a lock. It never decides a removal."""

import os
from contextlib import suppress

from reaper.linux import own_files, snapshots
from reaper.linux.directory import Directory
from reaper.model import OWN_PREFIX, Judgement

PREFIX = OWN_PREFIX + "note."


def name_for(lock: str) -> str:
    return os.fsdecode(os.fsencode(PREFIX + lock)[:255])


def was_logged_as_stuck(directory: Directory, judgement: Judgement) -> bool:
    """And notes that it is now. A note that cannot be read or written only repeats the entry."""
    import json

    snapshot, name = judgement.snapshot, name_for(judgement.name)
    content = json.dumps({"version": 1, "stuck": [snapshot.inode, snapshot.ctime_ns]}).encode() + b"\n"
    with suppress(OSError):
        info = directory.lstat(name)
        is_trusted = info and directory.trusts(info, snapshot.uid)
        if is_trusted and snapshots.take(directory.fd, name, snapshots.single_link, limit=4096).content == content:
            return True
        own_files.replace_file(directory.fd, name, content)
    return False
