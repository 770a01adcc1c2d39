"""The pipes and the shared memory between two processes of `reaper run`: the wrapper and its child, the keeper."""

from __future__ import annotations

import mmap
import os
import struct
from contextlib import suppress
from enum import IntEnum
from math import inf

from reaper.linux import machine

_MESSAGE = struct.Struct("ii")


class KeeperMessage(IntEnum):
    """What the keeper sends to the wrapper. Each message comes with a number."""

    JOB_FORKED = 0  # with the job's PID
    PING = 1  # the wrapper must reply
    JOB_KILLED = 2  # with the signal
    JOB_EXITED = 3  # with the status of its main process
    FINAL_STATUS = 4  # with the status with which the wrapper must exit


class Channel:
    """Made before the keeper is forked. Each side then closes the other's ends."""

    def __init__(self) -> None:
        self.messages, self._message_writer = os.pipe()
        self._replies, self._reply_writer = os.pipe()
        self._shared = memoryview(mmap.mmap(-1, 24)).cast("d")
        self.lease_ends = inf
        self.times_out = inf

    def keep_wrapper_ends(self) -> None:
        os.close(self._message_writer)
        os.close(self._replies)

    def keep_keeper_ends(self) -> None:
        os.close(self.messages)
        os.close(self._reply_writer)

    def send(self, kind: KeeperMessage, number: int = 0) -> None:
        with suppress(BrokenPipeError):
            os.write(self._message_writer, _MESSAGE.pack(kind, number))

    def receive(self) -> tuple[KeeperMessage, int] | None:
        """Return the next message and its number, or None once the keeper has died."""
        message = os.read(self.messages, _MESSAGE.size)
        if not message:
            return None
        kind, number = _MESSAGE.unpack(message)
        return KeeperMessage(kind), number

    def has_a_wrapper(self) -> bool:
        return not machine.readable([self._replies], 0)  # a pipe with no writer shows as ready

    def wait_for_the_wrapper(self) -> bool:
        """Wait for as long as the wrapper is suspended. Return False if it has died."""
        self.send(KeeperMessage.PING)
        return bool(os.read(self._replies, 1))

    def reply_to_ping(self) -> None:
        with suppress(BrokenPipeError):
            os.write(self._reply_writer, b"!")

    # These are in shared memory, since a pipe would fill up while the wrapper is suspended. Times are uptimes.

    @property
    def lease_ends(self) -> float:
        """The time at which the job must begin to stop, unless a heartbeat gets through."""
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
    def is_term_sent(self) -> bool:
        """Whether either side has sent TERM to the job."""
        return bool(self._shared[2])

    def note_term_sent(self) -> None:
        self._shared[2] = 1
