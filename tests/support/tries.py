"""Evidence that a waiting `reaper run` or `hold` has tried for its lock, and has been refused."""

import ctypes
import os
import re
import weakref
from collections import Counter

_IN_CREATE = 0x100
_MOST_WITHOUT_A_REFUSAL = 8


def refused(directory, waiters=1):
    """The condition that so many processes keep trying. Each try makes a draft, whose name has its maker's PID."""
    libc, drafts = ctypes.CDLL(None), Counter()
    events = os.fdopen(libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC), "rb", buffering=0)
    assert libc.inotify_add_watch(events.fileno(), bytes(directory), _IN_CREATE) >= 0

    def is_true():
        drafts.update(re.findall(rb"\.reaper\.new\.[0-9a-f]{24}-([0-9]+)-", events.read(65536) or b""))
        return sum(count > _MOST_WITHOUT_A_REFUSAL for count in drafts.values()) >= waiters

    weakref.finalize(is_true, events.close)
    return is_true
