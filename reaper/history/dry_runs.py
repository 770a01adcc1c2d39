"""Under `dry_run`, follow each lock that would have been reaped, and journal whether that would have been wrong."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from contextlib import suppress

from reaper import journal
from reaper.compat import NamedTuple
from reaper.journal import Event, reader
from reaper.model import Action, Judgement, OwnerState, Reason
from reaper.status import journal_fields
from reaper.status.lock_status import LockStatus
from reaper.status.watch_status import HostStatus
from reaper.text import printable

RELEASED = "released"
RENEWED = "renewed"
UNCLEAR = "unclear"
_REMEMBERED = "--since=-30d"


class WouldReap(NamedTuple):
    id: str
    owner_pid: str
    owner_state: str
    was_moved_away: bool = False  # as a reaper removes a lock, and as few jobs do

    @classmethod
    def of(cls, judgement: Judgement) -> WouldReap:
        return cls(journal_fields.id_of(judgement), str(judgement.contents.pid or ""), judgement.evidence.owner.state)

    @property
    def inode_and_owner(self) -> tuple[str, str]:
        return self.id.partition("-")[0], self.owner_pid


def from_the_journal(below: str = "/") -> dict[str, WouldReap]:
    """Return those that an earlier run left open, by path."""
    found: dict[str, WouldReap] = {}
    events = (Event.WOULD_REAP, Event.WRONG_REAP, Event.RESOLVED, Event.REAPED)
    matches = [f"MESSAGE_ID={event.message_id}" for event in events]
    fields = "--output-fields=REAPER_EVENT,REAPER_LOCK,REAPER_ID,REAPER_OWNER_PID,REAPER_OWNER_STATE"
    with suppress(OSError):
        for entry in reader.entries(*matches, f"_UID={os.geteuid()}", fields, _REMEMBERED):
            path = entry.get("REAPER_LOCK", "")
            if entry.get("REAPER_EVENT") == Event.WOULD_REAP.label:
                owner_pid = entry.get("REAPER_OWNER_PID", "")
                found[path] = WouldReap(entry.get("REAPER_ID", ""), owner_pid, entry.get("REAPER_OWNER_STATE", ""))
            elif "REAPER_ID" in entry:
                found.pop(path, None)
    return {path: reap for path, reap in found.items() if _is_below(path, below)}


def _is_below(printed_path: str, watch: str) -> bool:
    return printed_path.startswith(printable(watch).rstrip("/") + "/")


class SparedLocks:
    """`open` has them by their paths, as the journal spells those."""

    def __init__(self, earlier: dict[str, WouldReap], echo: bool = True) -> None:
        """Without `echo`, a would-be reap goes nowhere but to the journal, since the command prints it anyway."""
        self.open = earlier
        self._echo = echo
        self._do_other_hosts_reap = False

    def see(self, lock: LockStatus) -> None:
        path = printable(lock.path)
        if lock.action is Action.REAPED:
            self.open.pop(path, None)
            return
        if lock.judgement is None or lock.reason is Reason.CHANGED:
            return
        now = WouldReap.of(lock.judgement)
        known = self.open.get(path)
        if known and known.id != now.id:
            # A lock that names nobody may also be the next job's, with the inode of one that was reaped.
            if known.inode_and_owner == now.inode_and_owner and (now.owner_pid or not self._do_other_hosts_reap):
                self._close(path, RENEWED)
            else:
                self.gone(lock.path)
        elif known:
            self.open[path] = known._replace(was_moved_away=False)
        is_new = path not in self.open or self.open[path].owner_state != now.owner_state
        if lock.action is Action.WOULD_REAP and is_new and lock.problem:
            self.open[path] = now
            lock.problem.log(fallback=self._echo)

    def note_moved_away(self, real_path: str) -> None:
        path = printable(real_path)
        if path in self.open:
            self.open[path] = self.open[path]._replace(was_moved_away=True)

    def after_sweep(self, watch: str, hosts: Sequence[HostStatus], locks: Iterable[str]) -> None:
        """`locks` are the paths of those that the sweep has met."""
        self._do_other_hosts_reap = any(host.is_up and not host.only_observes for host in hosts)
        if not self.open:
            return
        for path in self.open.keys() - set(map(printable, locks)):
            if _is_below(path, watch) and not os.path.lexists(path):  # or it is only that no rule fits it any more
                self.gone(path)

    def gone(self, real_path: str) -> None:
        path = printable(real_path)
        if known := self.open.get(path):
            may_be_by_another = (
                known.owner_state == OwnerState.GONE or known.was_moved_away or self._do_other_hosts_reap
            )
            self._close(path, UNCLEAR if may_be_by_another else RELEASED)

    def _close(self, path: str, how: str) -> None:
        fields = {"LOCK": path, "ID": self.open.pop(path).id, "OUTCOME": how}
        if how == UNCLEAR:
            message = f"{path}: it has gone; unless a person or a reaper removed it, the reap would have been wrong"
            journal.log(Event.RESOLVED, f"dry run: {message}", fields)
        else:
            message = f"the reap of {path} would have been wrong: its owner has {how} it"
            journal.log(Event.WRONG_REAP, f"dry run: {message}", fields)
