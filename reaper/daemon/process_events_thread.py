"""Keep the family tree up to date, so that the kernel's buffer never fills and a question finds little to read."""

from __future__ import annotations

import select
import threading
import time
from contextlib import suppress

from reaper.linux import capabilities
from reaper.linux.family_tree import FamilyTree
from reaper.linux.process_events import Subscription

_GATHER = 0.1  # events cost less in a batch


def begin() -> FamilyTree | None:
    """None where the kernel tells us nothing, and `reaper check` says why. Call it before any other thread starts."""
    try:
        tree = FamilyTree(Subscription())
    except OSError:
        tree = None
    capabilities.drop_net_admin()
    if tree:
        threading.Thread(target=_follow, args=(tree,), name="process events", daemon=True).start()
    return tree


def _follow(tree: FamilyTree) -> None:
    poll = select.poll()
    poll.register(tree.events.fd, select.POLLIN)
    while True:
        poll.poll()
        with tree.guard, suppress(OSError):  # short of descriptors, the gap lasts until the next event
            tree.catch_up()
        time.sleep(_GATHER)
