"""The kernel's word of every fork, exec, setsid and exit on this host.

It comes through a netlink socket, which leads to the kernel and to no network. linux/cn_proc.h has the layout.
"""

from __future__ import annotations

import errno
import os
import socket
import struct
import time

from reaper.linux import machine
from reaper.linux.datagrams import DatagramReader

FORK = 0x1
EXEC = 0x2
SETSID = 0x80
EXIT = 0x80000000
_ACKNOWLEDGED = 0x0
_CONNECTOR = 11
_PROCESSES = 1
_LISTEN = 1
_NLMSG_DONE = 3
_SO_RCVBUFFORCE = 33
_BUFFER = 16 * 2**20  # for some 40,000 events; it takes memory only while it fills
_AT_ONCE = 512
# Its number among that CPU's events, what it acknowledges, its kind, the CPU, the time, and four numbers.
_MESSAGE = struct.Struct("=24xII4xIIQIIII8x")
_REQUEST = struct.Struct("=IHHII IIIIHH I")

Message = tuple[int, ...]


class Subscription:
    def __init__(self) -> None:
        """Raises OSError where the kernel will not tell us."""
        if machine.in_container() or not machine.sees_all_processes():
            raise OSError(errno.EPERM, "not all of the host's processes are visible")
        self.has_lost_some = False
        self._next_numbers: dict[int, int] = {}  # by CPU
        self._socket = socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _CONNECTOR)
        self.fd = self._socket.fileno()
        self._reader = DatagramReader(self.fd, _MESSAGE.size, _AT_ONCE)
        try:
            self._socket.setsockopt(socket.SOL_SOCKET, _SO_RCVBUFFORCE, _BUFFER)
            self._socket.bind((0, _PROCESSES))
            self._listen()
        except OSError:
            self.close()
            raise

    def close(self) -> None:
        self._socket.close()

    def _listen(self) -> None:
        """From another namespace the request is ignored, and any events have PIDs or times that mean nothing here."""
        token = os.getpid()
        asked_at = time.monotonic_ns()
        self._socket.send(_REQUEST.pack(_REQUEST.size, _NLMSG_DONE, 0, 0, 0, _PROCESSES, 1, 0, token, 4, 0, _LISTEN))
        answered_by = time.monotonic_ns()
        while messages := self._receive():
            for _, answers, kind, _, when, error, *_ in messages:
                if (kind, answers, error) == (_ACKNOWLEDGED, token + 1, 0) and asked_at <= when <= answered_by:
                    return
            if messages[-1][4] > answered_by:
                break
        raise OSError(errno.EPERM, "the kernel did not accept the request")

    def _receive(self) -> list[Message]:
        messages: list[Message] = []
        while len(messages) < _AT_ONCE:
            try:
                data = self._reader.read()
            except OSError as error:
                self.has_lost_some = True
                if error.errno == errno.ENOBUFS:  # after that one, the rest can still be read
                    continue
                break
            if not data:  # stop only at an empty read, since a short one may hide an error
                break
            messages += _MESSAGE.iter_unpack(data)
        return messages

    def take(self) -> tuple[list[Message], bool]:
        """The next events, and whether more may be waiting."""
        messages = self._receive()
        next_numbers = self._next_numbers
        for message in messages:
            # Short of memory, the kernel drops an event in silence. Only the numbering shows that.
            number = message[0]
            cpu = message[3]
            if next_numbers.get(cpu, number) != number:
                self.has_lost_some = True
            next_numbers[cpu] = (number + 1) & 0xFFFFFFFF
        return messages, len(messages) >= _AT_ONCE


def listeners() -> list[int]:
    """The PIDs that have subscribed, as far as the names of their sockets tell."""
    try:
        rows = [line.split() for line in machine.read("/proc/net/netlink").splitlines()[1:]]
    except OSError:
        return []
    return [int(row[2]) for row in rows if int(row[1]) == _CONNECTOR and int(row[3], 16) & _PROCESSES]
