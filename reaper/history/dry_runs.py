"""Under `dry_run`, follow each lock that would have been reaped, and journal whether that would have been wrong."""

from __future__ import annotations

import os
from collections.abc import Container, Sequence
from contextlib import suppress
from typing import NamedTuple

from reaper import journal
from reaper.journal import Event, reader
from reaper.model import Action, Outcome, Reason, State
from reaper.status import problems
from reaper.status.summary import Host
from reaper.text import printable

RELEASED, RENEWED, UNCLEAR = "released", "renewed", "unclear"
_REMEMBERED = "--since=-30d"


class WouldReap(NamedTuple):
    id: str
    owner_pid: str
    owner_state: str


def from_the_journal() -> dict[str, WouldReap]:
    """Those that an earlier run left open, by path."""
    found: dict[str, WouldReap] = {}
    events = [f"MESSAGE_ID={e.message_id}" for e in (Event.WOULD_REAP, Event.WRONG_REAP, Event.RESOLVED, Event.REAPED)]
    fields = "--output-fields=REAPER_EVENT,REAPER_LOCK,REAPER_ID,REAPER_OWNER_PID,REAPER_OWNER_STATE"
    with suppress(OSError):
        for entry in reader.entries(*events, f"_UID={os.geteuid()}", fields, _REMEMBERED):
            path, said = (
                entry.get("REAPER_LOCK", ""),
                (entry.get(f"REAPER_{k}", "") for k in ("ID", "OWNER_PID", "OWNER_STATE")),
            )
            if entry.get("REAPER_EVENT") == Event.WOULD_REAP.label:
                found[path] = WouldReap(*said)
            elif "REAPER_ID" in entry:
                found.pop(path, None)
    return found


class Observer:
    """Of one watch. Paths are as the journal spells them."""

    def __init__(self, earlier: dict[str, WouldReap], echo: bool = True) -> None:
        """Without `echo`, a would-be reap goes nowhere but to the journal, since the command prints it anyway."""
        self.open, self._echo = earlier, echo
        self.hosts: Sequence[Host] = ()
        self.moved_away: Container[str] = ()  # as a reaper removes a lock, and as few jobs do

    @property
    def _others_reap(self) -> bool:
        return any(host.is_up and not host.only_observes for host in self.hosts)

    def see(self, outcome: Outcome) -> None:
        judgement, path = outcome.judgement, printable(outcome.path)
        if outcome.action is Action.REAPED:
            self.open.pop(path, None)
        if judgement is None or outcome.action is Action.REAPED or outcome.reason is Reason.CHANGED:
            return
        now = WouldReap(problems.id_of(judgement), str(judgement.contents.pid or ""), judgement.evidence.owner.state)
        known = self.open.get(path)
        if known and known.id != now.id:
            is_the_same = (known.id.partition("-")[0], known.owner_pid) == (now.id.partition("-")[0], now.owner_pid)
            # A lock that names nobody may also be the next job's, with the inode of one that was reaped.
            if is_the_same and (now.owner_pid or not self._others_reap):
                self._close(path, RENEWED)
            else:
                self.gone(outcome.path)
            known = None
        if outcome.action is Action.WOULD_REAP and (not known or known.owner_state != now.owner_state):
            self.open[path] = now
            problems.about_lock(Event.WOULD_REAP, outcome).log(fallback=self._echo)

    def after_sweep(self, watch: str, hosts: Sequence[Host], seen: Container[str]) -> None:
        self.hosts = hosts
        for path in [
            path for path in self.open if path.startswith(printable(watch).rstrip("/") + "/") and path not in seen
        ]:
            if not os.path.lexists(path):  # or it is only that no rule of ours fits it any more
                self.gone(path)

    def gone(self, real_path: str) -> None:
        path = printable(real_path)
        if known := self.open.get(path):
            by_another = known.owner_state == State.GONE or real_path in self.moved_away or self._others_reap
            self._close(path, UNCLEAR if by_another else RELEASED)

    def _close(self, path: str, how: str) -> None:
        fields = {"LOCK": path, "ID": self.open.pop(path).id, "OUTCOME": how}
        if how == UNCLEAR:
            message = "it has gone; unless a person or a reaper removed it, the reap would have been wrong"
            journal.log(Event.RESOLVED, f"dry run: {path}: {message}", fields)
        else:
            journal.log(
                Event.WRONG_REAP, f"dry run: the reap of {path} would have been wrong: its owner has {how} it", fields
            )
