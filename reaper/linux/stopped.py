"""Tell a process that was stopped, as by Ctrl-Z, from one that a throttle such as cpulimit stops again and again."""

from __future__ import annotations

import time
from collections import deque
from math import inf

from reaper.compat import NamedTuple
from reaper.linux import processes

_WATCHED_FOR = 0.3  # cpulimit lets a process go on ten times a second
_ANSWER_HOLDS_FOR = 1.0
_MOST_REMEMBERED = 10_000


class _Sample(NamedTuple):
    switches: list[bytes]
    at: float
    stays_stopped: bool


_samples: dict[int, _Sample] = {}
_long_waits: deque[float] = deque([-inf], maxlen=10)  # in one minute, or a frozen host's locks would hold up the reaps


def stays_stopped(pid: int) -> bool:
    """Of a process that is stopped just now: whether it has not run since our last look, or for a moment."""
    earlier = _samples.get(pid)
    if earlier and time.monotonic() < earlier.at + _ANSWER_HOLDS_FOR:
        return earlier.stays_stopped
    answer = _switches_of(pid) == earlier.switches if earlier else _stays_stopped_for_a_moment(pid)
    if len(_samples) >= _MOST_REMEMBERED:
        _samples.clear()
    _samples[pid] = _Sample(_switches_of(pid), time.monotonic(), answer)
    return answer


def _stays_stopped_for_a_moment(pid: int) -> bool:
    began = time.monotonic()
    if len(_long_waits) == _long_waits.maxlen and began < _long_waits[0] + 60:
        return True
    before = _switches_of(pid)
    while time.monotonic() < began + _WATCHED_FOR:
        time.sleep(0.02)
        if _switches_of(pid) != before:
            return False
    _long_waits.append(began)
    return True


def _switches_of(pid: int) -> list[bytes]:
    return processes.status(pid, b"voluntary_ctxt_switches", b"nonvoluntary_ctxt_switches")
