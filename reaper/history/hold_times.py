"""How long locks are held: counted in buckets, so that memory and the journal stay small however often jobs run."""

from __future__ import annotations

import math
import time
from collections import Counter, defaultdict

from reaper import journal
from reaper.journal import Event
from reaper.text import counted, printable

MAX_NAMES = 1000  # in one entry; further names are counted together
_PER_DOUBLING = 4  # so a bucket's middle is within a tenth of any time in it
_FIRST_GAP = 10.0  # between two entries
_LONGEST_GAP = 900.0


class Times:
    def __init__(self) -> None:
        self.buckets: Counter[int] = Counter()
        self.longest = 0.0

    def add(self, seconds: float) -> None:
        self.buckets[round(math.log2(max(seconds, 0.001)) * _PER_DOUBLING)] += 1
        self.longest = max(self.longest, seconds)

    def merge(self, stored: tuple[float, list[tuple[int, int]]]) -> None:
        """Raises ValueError or TypeError for what `to_json` cannot have given."""
        longest = float(stored[0])
        buckets = {int(bucket): int(count) for bucket, count in stored[1]}
        if not (0 <= longest < 1e10 and all(abs(bucket) < 200 and count > 0 for bucket, count in buckets.items())):
            raise ValueError
        self.buckets.update(buckets)
        self.longest = max(self.longest, longest)

    def to_json(self) -> object:
        return round(self.longest, 3), sorted(self.buckets.items())

    @property
    def count(self) -> int:
        return sum(self.buckets.values())

    @property
    def median(self) -> float:
        left = self.count / 2
        for bucket, count in sorted(self.buckets.items()):
            left -= count
            if left <= 0:
                return min(2.0 ** (bucket / _PER_DOUBLING), self.longest)
        return 0.0


class Holds:
    """Of one watch. Times are monotonic."""

    def __init__(self, watch: str) -> None:
        self._watch = watch
        self._times: dict[str, Times] = defaultdict(Times)
        self._gap = _FIRST_GAP
        self._last_entry = time.monotonic()

    def add(self, path: str, seconds: float) -> None:
        name = path if path in self._times or len(self._times) < MAX_NAMES else f"{self._watch}/*"
        self._times[name].add(seconds)

    @property
    def due(self) -> float:
        return self._last_entry + self._gap if self._times else math.inf

    def log(self) -> None:
        import json

        by_path = self._times
        if not by_path:
            return
        self._times = defaultdict(Times)
        self._gap = min(self._gap * 2, _LONGEST_GAP)
        self._last_entry = time.monotonic()
        holds = json.dumps({printable(path): times.to_json() for path, times in by_path.items()})
        count = sum(times.count for times in by_path.values())
        message = f"{self._watch}: {counted(count, 'lock')} taken and released"
        journal.log(Event.HOLDS, message, {"WATCH": self._watch, "HOLDS": holds}, fallback=False)
