"""Locks that name no owner: their existence is the lock."""

import re

from reaper.formats import directory, pid
from reaper.formats.fields import Sample
from reaper.model import Contents, Kind


def parse(sample: Sample) -> Contents | None:
    snapshot = sample.snapshot
    empty_directory = snapshot.kind is Kind.DIRECTORY and not snapshot.entries and not snapshot.unread
    if empty_directory or sample.text == "0":
        return Contents("marker")
    # An empty file may be someone's flock, and a PID is ignored only on the admin's word.
    if sample.declared and (sample.blank or pid.parse(sample) or directory.parse(sample)):
        return Contents("marker")
    return None


def parse_singleton_command(sample: Sample) -> Contents | None:
    """PHP's singleton-command. Symfony's old flock files have the same shape of name, but start with `sf.`."""
    if sample.blank and re.fullmatch(r"(?s)(?!sf\.).+\.[0-9a-fA-F]{64}\.lock", sample.name):
        return Contents("singleton-command")
    return None
