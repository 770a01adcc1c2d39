"""Subscribe to the kernel's events of processes and of files, and then give up the rights that this takes."""

from __future__ import annotations

import select
import threading
import time
from contextlib import suppress

from reaper.compat import NamedTuple
from reaper.daemon.creators.listener import Listener
from reaper.linux import capabilities
from reaper.linux.family_tree import FamilyTree
from reaper.linux.process_events import Subscription

_GATHER = 0.1  # events cost less in a batch
_HEAD_START = 0.002  # for a worker that the same exit has woken, since two threads at work slow each other down


class KernelEvents(NamedTuple):
    tree: FamilyTree | None  # None where the kernel tells us nothing, and `reaper check` says why
    files: Listener


def subscribe() -> KernelEvents:
    """Call it before any other thread starts."""
    try:
        tree = FamilyTree(Subscription())
    except OSError:
        tree = None
    files = Listener(tree)
    capabilities.drop_admin_rights()
    if tree:
        threading.Thread(target=_keep_up_to_date, args=(tree,), name="process events", daemon=True).start()
    return KernelEvents(tree, files)


def _keep_up_to_date(tree: FamilyTree) -> None:
    """So that the kernel's buffer never fills, and a question finds little to read."""
    poll = select.poll()
    poll.register(tree.events.fd, select.POLLIN)
    while True:
        poll.poll()
        time.sleep(_HEAD_START)
        with tree.guard, suppress(OSError):  # short of descriptors, the gap lasts until the next event
            tree.catch_up()
        time.sleep(_GATHER)
