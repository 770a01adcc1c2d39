"""Receive many datagrams with one system call: recvmmsg(2), which Python lacks."""

from __future__ import annotations

import ctypes
import errno
import os
import socket

_libc = ctypes.CDLL(None, use_errno=True)


class _Buffer(ctypes.Structure):
    """struct iovec"""

    _fields_ = (("address", ctypes.c_void_p), ("length", ctypes.c_size_t))


class _Header(ctypes.Structure):
    """struct mmsghdr"""

    _fields_ = (
        ("name", ctypes.c_void_p),
        ("name_length", ctypes.c_uint),
        ("buffers", ctypes.c_void_p),
        ("buffer_count", ctypes.c_size_t),
        ("control", ctypes.c_void_p),
        ("control_length", ctypes.c_size_t),
        ("flags", ctypes.c_size_t),  # an int, and the padding that ends struct msghdr
        ("received", ctypes.c_uint),
    )


class DatagramReader:
    """For a socket whose datagrams all have one size."""

    def __init__(self, fd: int, size: int, at_once: int) -> None:
        self._fd = fd
        self._size = size
        self._data = ctypes.create_string_buffer(at_once * size)
        self._buffers = (_Buffer * at_once)()
        self._headers = (_Header * at_once)()
        for number, (buffer, header) in enumerate(zip(self._buffers, self._headers)):
            buffer.address = ctypes.addressof(self._data) + number * size
            buffer.length = size
            header.buffers = ctypes.addressof(buffer)
            header.buffer_count = 1

    def read(self) -> bytes:
        """Return those that are waiting, joined. An error that follows some of them is raised by the next call."""
        count = _libc.recvmmsg(self._fd, self._headers, len(self._headers), socket.MSG_DONTWAIT, None)
        if count >= 0:
            return ctypes.string_at(self._data, count * self._size)
        error = ctypes.get_errno()
        if error == errno.EAGAIN:
            return b""
        raise OSError(error, os.strerror(error))
