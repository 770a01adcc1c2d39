"""What a nominator may say: this name may go, on these grounds.

The gate proves the grounds for itself. It takes on trust only the rule, an administrator's order, and the fields of the
grounds, which hold what the daemon has seen over time. The other fields of a nomination can only keep a lock.
"""

from __future__ import annotations

from collections.abc import Callable
from math import inf
from typing import TYPE_CHECKING, Optional, Union

from reaper.compat import NamedTuple
from reaper.linux.directory import Directory
from reaper.model import KernelLock, OwnerProcess, Rule, Snapshot

if TYPE_CHECKING:
    from reaper.owners.family import Family


class JobIsDead(NamedTuple):
    """Its owner has gone, and so has every process of its job."""

    job: OwnerProcess | None = None  # the owner, as it was seen alive
    start_ticks: int | None = None  # set if no other process can have written the lock as it is now
    life_at_exit: float | None = None  # the lock's last sign of life when its owner was seen to exit
    family: Family | None = None  # the owner's place in the kernel's process events


class PredatesBoot(NamedTuple):
    """It names nobody, and no job of this boot can have made it."""


class TtlIsOver(NamedTuple):
    """It has shown no life for longer than a limit that someone set."""

    unchanged_for: float = 0.0  # by the daemon's own clock, which tells even if the lock is dated in the future
    since_outage: float = inf  # for how long its owner has been able to touch it


class Ordered(NamedTuple):
    """An administrator wants a stale lock gone."""


class HostIsGone(NamedTuple):
    """An administrator says that this host will not come back."""

    host: str


class Forced(NamedTuple):
    """An administrator wants it gone, stale or not."""


class Released(NamedTuple):
    """This very process holds the lock, and lets go."""

    content: bytes  # it has a random token, which tells it from any successor


Grounds = Union[JobIsDead, PredatesBoot, TtlIsOver, Ordered, HostIsGone, Forced, Released]
ANY_STALENESS: tuple[Grounds, ...] = (JobIsDead(), PredatesBoot(), TtlIsOver())

FindKernelLock = Callable[[Directory, Snapshot], Optional[KernelLock]]


class Nomination(NamedTuple):
    name: str
    rule: Rule
    grounds: tuple[Grounds, ...] = ANY_STALENESS  # one of them is enough
    lock: Snapshot | None = None  # if given, the nomination is for this very lock, and not for its name
    find_kernel_lock: FindKernelLock | None = None  # a way to ask without taking the lock, as a removal does
    was_seen_flocked: bool = False  # although no record says so
    is_prepared: bool = False  # its `before_reap` has succeeded
