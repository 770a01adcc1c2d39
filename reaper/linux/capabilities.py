"""Give up the rights that the daemon needs only to subscribe to the kernel's events."""

from __future__ import annotations

import ctypes

_CAP_NET_ADMIN = 12  # for the process events
_CAP_SYS_ADMIN = 21  # for fanotify
_VERSION_3 = 0x20080522
_PR_CAPBSET_DROP = 24
_PR_SET_NO_NEW_PRIVS = 38


def drop_admin_rights() -> None:
    """For good, and for all that we start. Each thread has rights of its own, so call it while there is one."""
    libc = ctypes.CDLL(None, use_errno=True)
    header = (ctypes.c_uint32 * 2)(_VERSION_3, 0)
    sets = (ctypes.c_uint32 * 6)()  # effective, permitted and inheritable, and then their upper halves
    _check(libc.capget(header, sets))
    for capability in (_CAP_NET_ADMIN, _CAP_SYS_ADMIN):
        if not sets[1] & 1 << capability:
            continue
        # Root regains at each exec what the bounding set allows, and only CAP_SETPCAP can narrow that.
        if libc.prctl(_PR_CAPBSET_DROP, capability, 0, 0, 0) != 0:
            _check(libc.prctl(_PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0))
        sets[:3] = [each & ~(1 << capability) for each in sets[:3]]  # the ambient set follows these
        _check(libc.capset(header, sets))


def _check(result: int) -> None:
    if result != 0:
        raise OSError(ctypes.get_errno(), "cannot give up CAP_NET_ADMIN and CAP_SYS_ADMIN")
