"""The rule that each lock of a scan should have."""

from __future__ import annotations

import os
from collections.abc import Iterable

from reaper import formats
from reaper.model import Judgement, Reason
from reaper.scan.config_text import Setting, Wish, pattern_like
from reaper.scan.findings import BY_CONTENT, BY_KERNEL, DirectoryIs, Found
from reaper.status import appearance, freeing_rules, time_limits, wording
from reaper.status.freeing_rules import Cure

FLOCK = Setting("format", "flock", "never removed, but a holder that is stopped is reported")
KEEP = Setting("if_alive", "keep", "also past a time limit that the lock itself records")
_UNSURE = Setting("dry_run", "true", "only its content looks like a lock; if it is one, delete this line")
_EMPTY = Setting("warn_after", "1d", "an empty file; if jobs flock it, it blocks nobody, so say `format: flock`")


def of(all_found: Iterable[Found]) -> tuple[list[Wish], list[str]]:
    """And why each other lock is left out."""
    wishes, left_out = [], []
    for found in sorted(all_found, key=lambda found: found.outcome.path):
        path, judgement = found.outcome.path, found.outcome.judgement
        why = _why_left_out(found, judgement) if judgement else found.outcome.error
        if judgement is None or why:
            left_out.append(f"{path}: {why}")
        else:
            what = _what(found, judgement)
            wishes.append(Wish(os.path.dirname(path), _pattern(found, judgement), what, _settings(found, judgement)))
    return wishes, left_out


def offered(cure: Cure, settings: Iterable[Setting]) -> tuple[Setting, ...]:
    """Those settings and the cure's, with no key twice."""
    kept = [each for each in settings if cure.keys.get(each.key, each.value) == each.value]
    new = [pair for pair in cure.keys.items() if pair[0] not in (each.key for each in kept)]
    comments = [f"frees it after a crash, {cure.condition}", *[""] * len(new)]
    return (*kept, *(Setting(key, value, comment, is_offered=True) for (key, value), comment in zip(new, comments)))


def _why_left_out(found: Found, judgement: Judgement) -> str:
    if found.is_watched:
        return "it is watched already"
    if judgement.verdict.reason is Reason.KERNEL_MANAGED:
        return "it blocks nobody"
    if time_limits.blocks_nobody(judgement):
        return wording.why(found.outcome)
    if found.found_by == BY_KERNEL:
        return "it carries a kernel lock, which cannot go stale"
    if found.directory_is is DirectoryIs.THE_LOCK:
        return "it is part of a lock directory, which must go as a whole"
    if found.directory_is is DirectoryIs.EITHER:
        return "if its job makes the directory as its lock, watch that with `format: dir`; if not, watch this file"
    return ""


def _what(found: Found, judgement: Judgement) -> str:
    if judgement.verdict.reason is Reason.PROTECTED and found.program and found.program.unlock:
        return f"{found.whose}; only ever reported, and `{found.program.unlock.format(path='LOCK')}` frees it"
    if found.whose:
        return found.whose
    return f"format {judgement.contents.format}" if judgement.contents.format else "it names no owner"


def _settings(found: Found, judgement: Judgement) -> tuple[Setting, ...]:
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
    cure = freeing_rules.cure_for(judgement)
    return offered(cure, settings) if cure else tuple(settings)


def _pattern(found: Found, judgement: Judgement) -> str:
    """The next lock of such a program has another name."""
    if found.program and found.program.name in ("unison", "rclone", "filelock", "restic", "R", "libreoffice"):
        return found.program.names[0].rpartition("/")[2]
    return pattern_like(judgement.name)
