"""The rule that each lock of a scan should have."""

from __future__ import annotations

import os
from collections.abc import Iterable

from reaper import formats
from reaper.model import Judgement, Reason
from reaper.scan.config_text import Setting, SuggestedRule, pattern_like
from reaper.scan.findings import BY_CONTENT, BY_KERNEL, FoundLock
from reaper.status import appearance, freeing_rules, time_limits
from reaper.status.appearance import DirectoryIs
from reaper.status.freeing_rules import FreeingRule

FLOCK = Setting("format", "flock", "never removed, but a holder that is stopped is reported")
KEEP = Setting("if_alive", "keep", "also past a time limit that the lock itself records")
_UNSURE = Setting("dry_run", "true", "only its content looks like a lock; if it is one, delete this line")
_EMPTY = Setting("warn_after", "1d", "an empty file; if jobs flock it, it blocks nobody, so say `format: flock`")


def of(locks: Iterable[FoundLock]) -> tuple[list[SuggestedRule], list[str]]:
    """Return the rules, and why each other lock is left out."""
    rules = []
    left_out = []
    for found in sorted(locks, key=lambda found: found.path):
        judgement = found.status.judgement
        why = _why_left_out(found, judgement) if judgement else found.status.error
        if judgement is None or why:
            left_out.append(f"{found.path}: {why}")
            continue
        directory = os.path.dirname(found.path)
        rules.append(
            SuggestedRule(directory, _pattern(found, judgement), _what(found, judgement), _settings(found, judgement))
        )
    return rules, left_out


def offered(freeing: FreeingRule, settings: Iterable[Setting]) -> tuple[Setting, ...]:
    """Return those settings and, commented out, the keys of the freeing rule. No key comes twice."""
    kept = [setting for setting in settings if freeing.keys.get(setting.key, setting.value) == setting.value]
    comment = f"frees it after a crash, {freeing.condition}"
    for key, value in freeing.keys.items():
        if all(setting.key != key for setting in kept):
            kept.append(Setting(key, value, comment, is_offered=True))
            comment = ""
    return tuple(kept)


def _why_left_out(found: FoundLock, judgement: Judgement) -> str:
    if found.status.context.is_watched:
        return "it is watched already"
    if judgement.verdict.reason is Reason.EXCLUDED:
        return found.status.why
    if judgement.verdict.reason is Reason.KERNEL_MANAGED:
        return "it blocks nobody"
    if time_limits.blocks_nobody(judgement):
        return found.status.why
    if found.found_by == BY_KERNEL:
        return "it carries a kernel lock, which cannot go stale"
    if found.status.context.directory_is is DirectoryIs.THE_LOCK:
        return "it is part of a lock directory, which must go as a whole"
    if found.status.context.directory_is is DirectoryIs.EITHER:
        return "if its job makes the directory as its lock, watch that with `format: dir`; if not, watch this file"
    return ""


def _what(found: FoundLock, judgement: Judgement) -> str:
    if judgement.verdict.reason is Reason.PROTECTED and found.program and found.program.unlock:
        return f"{found.whose}; only ever reported, and `{found.program.unlock.format(path='LOCK')}` frees it"
    if found.whose:
        return found.whose
    return f"format {judgement.contents.format}" if judgement.contents.format else "it names no owner"


def _settings(found: FoundLock, judgement: Judgement) -> tuple[Setting, ...]:
    contents = judgement.contents
    if judgement.verdict.reason is Reason.HELD and not (contents.format and formats.blocks_by_existing(contents)):
        return (FLOCK,)
    settings = [KEEP]
    if contents.format and formats.TABLE[contents.format].runs_as:
        settings.append(Setting("format", contents.format))
    if found.found_by == BY_CONTENT:
        settings.append(_UNSURE)
    if appearance.is_only_empty(judgement) and not appearance.seems_to_block(judgement):
        settings.append(_EMPTY)
    freeing = freeing_rules.for_lock(judgement)
    return offered(freeing, settings) if freeing else tuple(settings)


def _pattern(found: FoundLock, judgement: Judgement) -> str:
    """The next lock of such a program has another name."""
    if found.program and found.program.name in ("unison", "rclone", "filelock", "restic", "R", "libreoffice"):
        return found.program.names[0].rpartition("/")[2]
    return pattern_like(judgement.name)
