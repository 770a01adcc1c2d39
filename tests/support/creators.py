"""The daemon's records of who made each lock."""

import json
import os
from pathlib import Path

from reaper.linux.directory import Directory
from reaper.state import job_notes

PREFIX = ".reaper.owner."


def records(*directories):
    """By the lock's name. They are notes below /run, unless the directory is shared."""
    found = {}
    for path in filter(Path.exists, directories):
        with Directory.open(str(path)) as directory:
            notes = Path(job_notes.home_of(0), job_notes.folder_name(directory))
        for file in (*notes.glob(f"{PREFIX}*"), *path.glob(f"{PREFIX}*")):
            try:
                fields = json.loads(os.readlink(file) if file.parent == notes else file.read_text())
            except FileNotFoundError:
                continue
            found[fields.get("lock") or file.name.removeprefix(PREFIX)] = fields
    return found
