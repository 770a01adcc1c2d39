"""An empty file is a crashed `touch` lock or an idle flock file. One that comes and goes is the former."""

from __future__ import annotations

import os
from contextlib import suppress
from typing import Any

from reaper.linux import machine, snapshots
from reaper.linux.directory import Directory
from reaper.model import Judgement, Outcome, Reason
from reaper.state import store
from reaper.status import appearance

_KIND = "empty-files"
_MOST = 1000  # in one directory
_COMES_AND_GOES, _FLOCKED = "comes and goes", "flocked"


def with_their_past(directory: Directory, outcomes: list[Outcome], may_write: bool) -> list[Outcome]:
    empty = [outcome.judgement for outcome in outcomes if outcome.judgement and _is_empty(outcome.judgement)]
    if not empty:
        return outcomes
    stored = store.read(_KIND, directory.real, 0)
    if os.geteuid():
        stored = store.read(_KIND, directory.real, os.geteuid()) | stored
    known = dict(stored)
    signs = {judgement.name for judgement in empty if _note(known, directory, judgement) == _COMES_AND_GOES}
    if may_write and known != stored:
        with suppress(OSError):
            _store(directory, known, stored)
    return [_marked(outcome, signs) for outcome in outcomes]


def _is_empty(judgement: Judgement) -> bool:
    if judgement.verdict.reason is Reason.HELD:
        return appearance.likely_format(judgement) == "marker"
    return appearance.is_only_empty(judgement)


def _note(known: dict[str, Any], directory: Directory, judgement: Judgement) -> object:
    """Returns what is known of that name now. It begins as the identity of the first file that was seen."""
    key = store.digest(judgement.name)
    before, boot = known.get(key), f"{machine.boot_id()} "
    if judgement.verdict.reason is Reason.HELD:  # some jobs delete their flock file
        known[key] = _FLOCKED
    elif before not in (_FLOCKED, _COMES_AND_GOES):
        born = snapshots.birth_of(directory.fd, judgement.name)
        there = directory.lstat(judgement.name)
        if there and there.st_ino == judgement.snapshot.inode:
            identity = f"{boot}{there.st_ino} {born}"
            is_another = str(before).startswith(boot) and before != identity  # a reboot empties /run/lock
            known[key] = _COMES_AND_GOES if is_another else identity
    return known.get(key)


def _store(directory: Directory, known: dict[str, Any], stored: dict[str, Any]) -> None:
    if len(known) > _MOST:  # as with names that carry a date
        wanted = {*map(store.digest, directory.listing), *(key for key in known if known[key] == _COMES_AND_GOES)}
        known = dict([(key, said) for key, said in known.items() if key in wanted][:_MOST])
    if known != stored:
        store.write(_KIND, directory.real, known)


def _marked(outcome: Outcome, signs: set[str]) -> Outcome:
    judgement = outcome.judgement
    if judgement is None or judgement.name not in signs:
        return outcome
    return outcome._replace(judgement=judgement._replace(evidence=judgement.evidence._replace(comes_and_goes=True)))
