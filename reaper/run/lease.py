"""Take a lock, keep its heartbeat going, know when it is lost, and give it back."""

from __future__ import annotations

import json
import mmap
import os
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial

from reaper.background import Call
from reaper.formats import protection
from reaper.gate import removing
from reaper.linux import machine, processes, snapshots
from reaper.linux.directory import Directory
from reaper.run.errors import LockBusy, LockError
from reaper.state import tokens, writing
from reaper.status.wording import cause
from reaper.sweep.reap_log import ReapLog
from reaper.text import MAX_DURATION, duration

MIN_TTL = 0.5
# As parts of the TTL:
BEAT = 0.1  # between two heartbeats
GIVE_UP = 0.6  # after that long without a heartbeat the holder must stop, and still has time to do so
_LONGEST_BEAT = 10.0
_LONGEST_CHECK = 0.5
_LONGEST_RELEASE = 100.0  # NFSv4 may first recall another client's delegation, which can take its lease time of 90 s
# The places in a lease's shared memory:
_CONFIRMED = 0  # an uptime; the lock's mtime is no older than that
_ENDED = 1  # 0 while the lock is held, and then one of the next two
_TAKEN_AWAY = 1
_RELEASED = 2


class Lease:
    def __init__(
        self,
        path: str,
        ttl: float,
        *,
        content: bytes = b"",
        on_beat: Callable[[Lease], None] = lambda lease: None,
        on_loss: Callable[[], None] = lambda: None,
    ) -> None:
        """`content` is that of a lock that has been taken already. The heartbeat's thread makes the two calls."""
        self.path = os.path.abspath(path)
        self.ttl = ttl
        self._directory, self._name = os.path.split(self.path)
        if not MIN_TTL <= ttl <= MAX_DURATION:  # or no reaper could read the lock
            raise ValueError(f"a ttl must be from {duration(MIN_TTL)} to {duration(MAX_DURATION)}")
        if why := protection(self._directory, self._name):
            raise LockError(f"{self.path} cannot be a lock: it is {why}")
        self.content = content
        self._on_beat = on_beat
        self._on_loss = on_loss
        self._pid = os.getpid()
        # Shared with forked workers, which have no heartbeat thread to tell them of a loss.
        self._state = memoryview(mmap.mmap(-1, 16)).cast("d")
        self._expired = False
        self._ending = threading.Event()
        self._heartbeat_thread: Call[None] | None = None

    def try_to_take(self, owner: Mapping[str, object], config_file: str | None) -> LockBusy | None:
        try:
            for _ in range(5):
                with Directory.open(self._directory) as directory:
                    if self._create(directory, owner):
                        self._start_heartbeats()
                        return None
                from reaper.run.obstacle import clear_if_stale  # most runs meet none

                if busy := clear_if_stale(self._directory, self._name, config_file):
                    return busy
        except FileNotFoundError as error:
            raise LockError(f"the lock's directory {self._directory} does not exist") from error
        except OSError as error:
            raise LockError(f"cannot create {self.path}: {cause(error)}") from error
        return LockBusy(f"{self.path} keeps changing hands")

    def _create(self, directory: Directory, owner: Mapping[str, object]) -> bool:
        fields = {
            "version": 1,
            **owner,
            "host": machine.host_name(),
            "boot_id": machine.boot_id(),
            "pid_namespace": machine.pid_namespace(),
            "audit_session": processes.audit_session_of("self"),
            "ttl": self.ttl,
            "if_alive": "keep",
            "started": round(time.time(), 3),
            "token": os.urandom(8).hex(),
        }
        content = json.dumps(fields).encode() + b"\n"
        before = machine.uptime()
        # A link appears whole or not at all, and is exclusive on NFS too.
        with writing.new_file(directory.fd, content) as (temporary, _), suppress(FileExistsError, FileNotFoundError):
            os.link(temporary, self._name, src_dir_fd=directory.fd, dst_dir_fd=directory.fd)
        # NFS may repeat a link that worked and report the failure, so go by what is there. Its content tells, since
        # sshfs gives each link an inode number of its own. CIFS cannot open it until the temporary name has gone.
        directory.refresh()
        found = directory.lstat(self._name)
        self.content = content
        if not (found and found.st_size == len(content) and self.beat(directory, touch=False)):
            return False
        self._state[_CONFIRMED] = before
        if machine.uptime() > before + self.ttl * BEAT:  # slow enough that the lease may be running out
            before = machine.uptime()
            if not self.beat(directory, touch=True):
                return False
            self._state[_CONFIRMED] = before
        return True

    def _start_heartbeats(self) -> None:
        """The beats have a thread of their own, since a hung mount never returns from one."""
        self._heartbeat_thread = Call(self._send_heartbeats)

    def _send_heartbeats(self) -> None:
        interval = min(self.ttl * BEAT, _LONGEST_BEAT)
        while not self._ending.wait(min(interval, _LONGEST_CHECK)):
            before = machine.uptime()
            touch = before - self._state[_CONFIRMED] >= interval
            with suppress(OSError):  # try again until the time is up
                if not self.why_lost():
                    with Directory.open(self._directory) as directory:
                        is_ours = self.beat(directory, touch)
                        self._state[_ENDED] = 0 if is_ours else _TAKEN_AWAY
                    if touch and not self.why_lost():
                        self._state[_CONFIRMED] = before
                        self._on_beat(self)
            if self.why_lost():
                self._on_loss()
                return

    def beat(self, directory: Directory, touch: bool) -> bool:
        """Return whether the lock is still ours. With `touch`, also renew its mtime."""
        try:
            with snapshots.pin(directory.fd, self._name, snapshots.any_links) as pin:
                if pin.snapshot.content != self.content:
                    return False
                if touch:
                    os.utime(pin.fd)  # with no time given, the file server stamps its own
        except FileNotFoundError:
            return False
        return True

    def time_left(self) -> float:
        """Return the seconds until the holder must begin to stop, unless a beat gets through."""
        return self._state[_CONFIRMED] + self.ttl * GIVE_UP - machine.uptime()

    def why_lost(self) -> str:
        """Return an empty string while the lock is safely ours."""
        if self._state[_ENDED] == _TAKEN_AWAY or (self._state[_ENDED] and os.getpid() != self._pid):
            return "the lock was removed or replaced"
        self._expired = self._expired or self.time_left() <= 0
        return f"no heartbeat could be written for {duration(self.ttl * GIVE_UP)}" if self._expired else ""

    def release(self, before_release: Callable[[], None] = lambda: None) -> None:
        """Remove the lock. This gives up after a while on a hung mount, where the lock is left to expire."""
        longest_wait = max(tokens.PATIENCE + 5, min(self.time_left(), _LONGEST_RELEASE))
        try:
            releasing = Call(partial(self._release, before_release))
            if not releasing.has_ended(within=2.0 if self._expired else longest_wait):
                raise OSError("its file system does not answer")
            releasing.result()
        except FileNotFoundError:  # it has gone, or its directory has
            return
        except OSError as error:
            raise LockError(f"cannot release {self.path}: {cause(error)}") from error
        finally:
            self._ending.set()

    def _release(self, before_release: Callable[[], None]) -> None:
        if not self.why_lost():
            before_release()
        self._ending.set()
        if self._heartbeat_thread:
            self._heartbeat_thread.result()
        if not self._state[_ENDED]:
            self._state[_ENDED] = _RELEASED
        with Directory.open(self._directory) as directory:
            # A release is no reap, but on its way it may finish one that a crashed reaper left.
            clock = partial(writing.server_time, directory.fd) if directory.network else time.time
            removing.release(ReapLog(directory, (), clock), self._name, self.content, lambda: not self.why_lost())
