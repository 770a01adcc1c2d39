"""The rule for a file that only a scan has found. No script shows that it is a lock, so the rule never says so."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable

from reaper import formats
from reaper.model import Judgement, Reason
from reaper.scan.findings import BY_CONTENT, BY_KERNEL, FoundLock
from reaper.setup.config_text import FLOCK, KEEP, Setting, SuggestedRule
from reaper.status import appearance, freeing_rules, time_limits
from reaper.status.appearance import DirectoryIs
from reaper.status.freeing_rules import FreeingRule
from reaper.text import pattern_for

BLOCKS_NOBODY = "it blocks nobody"
KERNEL_LOCK = "it carries a kernel lock, which cannot go stale"
_UNSURE = Setting("dry_run", "true", "only its content looks like a lock; if it is one, use the rule without this line")
_EMPTY = Setting("warn_after", "1d", "reports this empty file; only if no job flocks it", is_commented_out=True)


def rule_for(found: FoundLock, path: str) -> SuggestedRule:
    """For one that is not left out. `path` is how the rule is to spell its directory."""
    judgement = found.status.judgement
    assert judgement
    return SuggestedRule(path, _pattern(found, judgement), _what(found, judgement), _settings(found, judgement))


def _with_offers(freeing: FreeingRule, settings: Iterable[Setting]) -> tuple[Setting, ...]:
    """Return those settings and, commented out, the keys of the freeing rule. No key comes twice."""
    kept = [setting for setting in settings if freeing.keys.get(setting.key, setting.value) == setting.value]
    comment = f"frees it after a crash, {freeing.condition}"
    for key, value in freeing.keys.items():
        if all(setting.key != key for setting in kept):
            kept.append(Setting(key, value, comment, is_commented_out=True))
            comment = ""
    return tuple(kept)


def why_left_out(found: FoundLock) -> str:
    judgement = found.status.judgement
    if judgement is None:
        return found.status.error or "it cannot be read"
    if judgement.verdict.reason is Reason.EXCLUDED:
        return found.status.why
    if judgement.verdict.reason is Reason.KERNEL_MANAGED:
        return BLOCKS_NOBODY
    if time_limits.blocks_nobody(judgement):
        return found.status.why
    if found.found_by == BY_KERNEL:
        return KERNEL_LOCK
    if found.status.context.directory_is is DirectoryIs.THE_LOCK:
        return "it is part of a lock directory, which must go as a whole"
    if found.status.context.directory_is is DirectoryIs.EITHER:
        return "if its job makes the directory as its lock, watch that with `format: dir`; if not, watch this file"
    # A rule for either of these would raise an alarm, on nothing but a guess.
    if found.found_by == BY_CONTENT and judgement.verdict.reap:
        return "only its content looks like a lock; if it is one, add its path to the config"
    if _may_be_meant_to_stay(found, judgement):
        return "it names no owner and may be meant to stay; if it blocks a job, see `reaper explain`"
    return ""


def _may_be_meant_to_stay(found: FoundLock, judgement: Judgement) -> bool:
    contents = judgement.contents
    if found.program or contents.pid or contents.host or contents.format == "git" or judgement.evidence.kernel_lock:
        return False
    return found.status.is_stuck or "install" in os.path.basename(found.path).lower()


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
    return _with_offers(freeing, settings) if freeing else tuple(settings)


def _pattern(found: FoundLock, judgement: Judgement) -> str:
    """The next lock of such a program has another name."""
    if found.program and found.program.name in ("unison", "rclone", "filelock", "restic", "R", "libreoffice"):
        return found.program.names[0].rpartition("/")[2]
    return _pattern_like(judgement.name)


def _pattern_like(name: str) -> str:
    """Return a pattern that also fits this name with another date or number. A long run of hex digits stays."""
    # The parts come in threes: plain text, a digest, a number.
    parts = re.split(r"((?<![0-9a-zA-Z])[0-9a-fA-F]{16,})|([0-9]+(?:[._:T-][0-9]+)*)", name)
    return "".join("[0-9]*" if at % 3 == 2 else pattern_for(part) for at, part in enumerate(parts) if part)
