"""An empty file is a crashed `touch` lock or an idle flock file. One that comes and goes is the former."""

from __future__ import annotations

import os
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from reaper.linux import machine, snapshots
from reaper.linux.directory import Directory
from reaper.model import Judgement, Outcome, Reason
from reaper.state import store
from reaper.status import appearance

KIND = "empty-files"
_MOST = 1000  # in one directory
_COMES_AND_GOES = "comes and goes"
_FLOCKED = "flocked"


def with_their_history(directory: Directory, outcomes: Sequence[Outcome], may_store: bool) -> Sequence[Outcome]:
    """Mark the empty files among them that have been seen to come and go, or flocked."""
    empty = [outcome.judgement for outcome in outcomes if outcome.judgement and _is_empty(outcome.judgement)]
    if not empty:
        return outcomes
    stored = store.read(KIND, directory.real, 0)
    if os.geteuid():
        stored = store.read(KIND, directory.real, os.geteuid()) | stored
    known = dict(stored)
    histories = {judgement.name: _update(known, directory, judgement) for judgement in empty}
    if may_store and known != stored:
        with suppress(OSError):
            _store(directory, known, stored)
    return [_marked(outcome, histories) for outcome in outcomes]


def as_coming_and_going(judgement: Judgement) -> Judgement:
    return judgement._replace(evidence=judgement.evidence._replace(comes_and_goes=True))


def as_a_flock_file(judgement: Judgement) -> Judgement:
    return judgement._replace(evidence=judgement.evidence._replace(flock_file=True))


def _is_empty(judgement: Judgement) -> bool:
    if judgement.verdict.reason is Reason.HELD:
        is_an_empty_marker = judgement.contents.is_undeclared and not judgement.snapshot.size
        return is_an_empty_marker or appearance.likely_format(judgement) == "marker"
    return appearance.is_only_empty(judgement)


def _update(known: dict[str, Any], directory: Directory, judgement: Judgement) -> object:
    """Return what is known of that name now. It begins as the identity of the first file that was seen."""
    key = store.digest(judgement.name)
    before = known.get(key)
    if judgement.verdict.reason is Reason.HELD:  # some jobs delete their flock file
        known[key] = _FLOCKED
    elif before not in (_FLOCKED, _COMES_AND_GOES):
        born = snapshots.birth_of(directory.fd, judgement.name)
        there = directory.lstat(judgement.name)
        if there and there.st_ino == judgement.snapshot.inode:
            boot = f"{machine.boot_id()} "
            identity = f"{boot}{there.st_ino} {born}"
            is_another = str(before).startswith(boot) and before != identity  # a reboot empties /run/lock
            known[key] = _COMES_AND_GOES if is_another else identity
    return known.get(key)


def _store(directory: Directory, known: dict[str, Any], stored: dict[str, Any]) -> None:
    if len(known) > _MOST:  # as with names that carry a date
        present = set(map(store.digest, directory.listing))
        wanted = [(key, value) for key, value in known.items() if key in present or value == _COMES_AND_GOES]
        known = dict(wanted[:_MOST])
    if known != stored:
        store.write(KIND, directory.real, known)


def _marked(outcome: Outcome, histories: dict[str, object]) -> Outcome:
    judgement = outcome.judgement
    if judgement is None:
        return outcome
    history = histories.get(judgement.name)
    if history == _COMES_AND_GOES:
        return outcome._replace(judgement=as_coming_and_going(judgement))
    if history == _FLOCKED and judgement.verdict.reason is not Reason.HELD:
        return outcome._replace(judgement=as_a_flock_file(judgement))
    return outcome
