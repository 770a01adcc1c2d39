"""What the wrapper and its keeper tell each other."""

from __future__ import annotations

import mmap
import os
import struct
from contextlib import suppress
from enum import IntEnum
from math import inf

from reaper.linux import machine

_MESSAGE = struct.Struct("ii")


class News(IntEnum):
    """From the keeper to the wrapper, each with a number."""

    JOB, ROLL_CALL, KILLED, EXITED, ANSWER = range(5)


class Channel:
    """Made before the keeper is forked. Each side then closes the other's ends."""

    def __init__(self) -> None:
        self.news, self._news_writer = os.pipe()
        self._replies, self._reply_writer = os.pipe()
        self._shared = memoryview(mmap.mmap(-1, 24)).cast("d")
        self.lease_ends = self.times_out = inf

    def become_the_wrappers(self) -> None:
        os.close(self._news_writer)
        os.close(self._replies)

    def become_the_keepers(self) -> None:
        os.close(self.news)
        os.close(self._reply_writer)

    def tell(self, kind: News, number: int = 0) -> None:
        with suppress(BrokenPipeError):
            os.write(self._news_writer, _MESSAGE.pack(kind, number))

    def hear(self) -> tuple[News, int] | None:
        """None once the keeper has died."""
        message = os.read(self.news, _MESSAGE.size)
        if not message:
            return None
        kind, number = _MESSAGE.unpack(message)
        return News(kind), number

    def has_a_wrapper(self) -> bool:
        return not machine.readable([self._replies], 0)  # a pipe with no writer shows as ready

    def wait_for_the_wrapper(self) -> bool:
        """For as long as it is suspended. False if it has died."""
        self.tell(News.ROLL_CALL)
        return bool(os.read(self._replies, 1))

    def answer_the_roll_call(self) -> None:
        with suppress(BrokenPipeError):
            os.write(self._reply_writer, b"!")

    # These are in shared memory, since a pipe would fill up while the wrapper is suspended. Times are uptimes.

    @property
    def lease_ends(self) -> float:
        """When the job must begin to stop, unless a heartbeat gets through."""
        return self._shared[0]

    @lease_ends.setter
    def lease_ends(self, when: float) -> None:
        self._shared[0] = when

    @property
    def times_out(self) -> float:
        return self._shared[1]

    @times_out.setter
    def times_out(self, when: float) -> None:
        self._shared[1] = when

    @property
    def is_job_warned(self) -> bool:
        """Whether either side has sent it TERM."""
        return bool(self._shared[2])

    def note_warning(self) -> None:
        self._shared[2] = 1
