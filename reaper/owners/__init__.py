"""Who owns a lock, which processes belong to its job, and who has it open. Nothing here writes.

liveness.py answers whether an owner lives, and asks children.py, which alone says what belongs to a job.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from reaper.compat import NamedTuple
from reaper.hosts import Sharing
from reaper.linux import machine
from reaper.linux.snapshots import Pin
from reaper.model import Contents, OwnerProcess, Rule, Snapshot

if TYPE_CHECKING:  # only the daemon needs to load it
    from reaper.owners.family import Family


class OpenLock(NamedTuple):
    """A lock that the gate holds open, with all that bears on who owns it."""

    name: str
    contents: Contents
    pin: Pin
    rule: Rule
    sharing: Sharing
    # Only the daemon knows the rest.
    job: OwnerProcess | None = None  # its owner, as that was seen alive
    seen_start_ticks: int | None = None  # set if no other process can have written the lock as it is now
    family: Family | None = None

    @property
    def snapshot(self) -> Snapshot:
        return self.pin.snapshot

    @property
    def is_of_this_boot(self) -> bool:
        return self.contents.boot_id is not None and self.contents.boot_id == machine.boot_id()
