"""The flock on `.reaper.hook.<name>`, with which one reaper at a time runs `before_reap` for a lock."""

from __future__ import annotations

import fcntl
import os
from contextlib import suppress

from reaper.linux.directory import Directory


class HookLock:
    def __init__(self, directory: Directory, name: str) -> None:
        """Raises BlockingIOError if it is another reaper's."""
        self._name = name
        self.fd = os.open(name, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW | os.O_NONBLOCK, 0o660, dir_fd=directory.fd)
        try:
            fcntl.flock(self.fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            directory.refresh()
            there = directory.lstat(name)
            if not there or there.st_ino != os.fstat(self.fd).st_ino:  # its last holder has just deleted it
                raise BlockingIOError
            os.utime(self.fd)
            self._dir_fd = os.dup(directory.fd)
        except BaseException:
            os.close(self.fd)
            raise

    def end(self) -> None:
        with suppress(OSError):
            os.unlink(self._name, dir_fd=self._dir_fd)
        for fd in (self.fd, self._dir_fd):
            with suppress(OSError):
                os.close(fd)
