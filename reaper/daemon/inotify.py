"""One inotify instance for all watches, since a user may have only 128. This is the only file that uses watchdog.

It takes watchdog's bindings and not its observer. That uses an instance for each watch, queues events without a bound,
and holds back all events for half a second after each move out of a watch, that is, after each reap. The bindings are
not public, so pyproject.toml allows only the versions that CI tests.
"""

from __future__ import annotations

import ctypes
import errno
import os
import struct
import threading
import time
from collections.abc import Callable, Iterable
from typing import Any, cast

from watchdog.observers.inotify_c import InotifyConstants as In
from watchdog.observers.inotify_c import inotify_add_watch, inotify_init, inotify_rm_watch

CREATED = In.IN_CREATE
DELETED = In.IN_DELETE
MOVED_AWAY = In.IN_MOVED_FROM
IS_DIRECTORY = In.IN_ISDIR
LOST = In.IN_Q_OVERFLOW
ARRIVES = In.IN_CREATE | In.IN_MOVED_TO
LEAVES = In.IN_DELETE | In.IN_MOVED_FROM
ITSELF_GOES = In.IN_DELETE_SELF | In.IN_MOVE_SELF | In.IN_UNMOUNT
CLOSED = In.IN_CLOSE_WRITE | In.IN_CLOSE_NOWRITE  # only for files that we never open, or we would wake ourselves
_MASK = ARRIVES | LEAVES | In.IN_MODIFY | In.IN_ATTRIB | In.IN_DELETE_SELF | In.IN_MOVE_SELF
_GATHERING = 0.005  # seconds
_HEAD = struct.Struct("iIII")  # watch, mask, cookie, length of the name
_LIMITS = {errno.ENOSPC: "raise fs.inotify.max_user_watches", errno.EMFILE: "raise fs.inotify.max_user_instances"}

# It gets a name, or "" for the directory itself, and a mask. It returns whether that name is a lock's.
Listener = Callable[[str, int], bool]
Subscription = tuple[int, Listener]


def _checked(result: int) -> int:
    if result < 0:
        number = ctypes.get_errno()
        raise OSError(number, _LIMITS.get(number) or os.strerror(number))
    return result


class _Inotify:
    def __init__(self) -> None:
        self._fd = -1
        self._guard = threading.Lock()
        self._listeners: dict[int, list[Listener]] = {}
        self._adding = 0

    def subscribe(self, dir_fd: int, listener: Listener, wants_closes: bool) -> Subscription:
        """By descriptor, so that it is the very directory we sweep, even behind a symlink."""
        with self._guard:
            if self._fd < 0:
                self._start()
            self._adding += 1
        descriptor = -1
        mask = _MASK | In.IN_MASK_ADD | (CLOSED if wants_closes else 0)
        try:  # outside the guard, since it can hang with its mount
            descriptor = _checked(inotify_add_watch(self._fd, b"/proc/self/fd/%d" % dir_fd, mask))
        finally:
            with self._guard:
                self._adding -= 1
                if descriptor >= 0:
                    self._listeners[descriptor] = [*self._listeners.get(descriptor, ()), listener]
        return descriptor, listener

    def cancel(self, subscriptions: Iterable[Subscription]) -> None:
        with self._guard:
            for descriptor, listener in subscriptions:
                if rest := [each for each in self._listeners.pop(descriptor, ()) if each is not listener]:
                    self._listeners[descriptor] = rest
                elif not self._adding:  # or the kernel may just be handing this one to another thread
                    inotify_rm_watch(self._fd, cast(Any, descriptor))

    def _start(self) -> None:
        fd = _checked(inotify_init())
        try:
            os.set_inheritable(fd, False)
            threading.Thread(target=self._read, args=(fd,), name="inotify", daemon=True).start()
        except RuntimeError as error:
            os.close(fd)
            raise OSError(errno.EAGAIN, str(error)) from None
        self._fd = fd

    def _read(self, fd: int) -> None:
        """With no queue of our own, the kernel's bounds the backlog and reports an overflow."""
        while True:
            is_urgent = self._deliver(os.read(fd, 65536))
            if not is_urgent:  # let reaps and unrelated files pile up, since a wake-up costs more than an event
                time.sleep(_GATHERING)

    def _deliver(self, data: bytes) -> bool:
        """Return whether a job may be at work on a lock. A short job must be seen while it still runs."""
        is_urgent = False
        offset = 0
        while offset < len(data):
            descriptor, mask, _, length = _HEAD.unpack_from(data, offset)
            offset += _HEAD.size + length
            name = os.fsdecode(data[offset - length : offset].rstrip(b"\0"))
            for each in list(self._listeners) if mask & LOST else (descriptor,):
                for listener in self._listeners.get(each, ()):
                    is_a_lock = listener(name, mask)
                    if is_a_lock and not mask & MOVED_AWAY:
                        is_urgent = True
        return is_urgent


INOTIFY = _Inotify()
