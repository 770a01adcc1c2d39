"""Ask the kernel about processes.

A pidfd is the source of truth: unlike /proc it is right under hidepid, for zombies, and for a process whose first
thread has exited while others run.
"""

import errno
import os
from enum import Enum
from typing import NamedTuple

from reaper.linux import machine
from reaper.linux.machine import readable

TICKS_PER_SECOND = os.sysconf("SC_CLK_TCK")


class Presence(Enum):
    RUNNING = "running"
    EXITED = "exited"
    THREAD = "thread"  # the number now belongs to a thread of another process
    UNKNOWN = "unknown"


class Process(NamedTuple):
    presence: Presence
    start_ticks: int | None = None


_EXITED = Process(Presence.EXITED)


def look(pid: int) -> Process:
    try:
        pidfd = os.pidfd_open(pid)
    except ProcessLookupError:
        return _EXITED
    except OSError as error:
        return Process(_without_pidfd(pid) if error.errno in (errno.ENOENT, errno.EINVAL) else Presence.UNKNOWN)
    try:
        # Read first: if the process still runs afterwards, the ticks are its own.
        ticks = start_ticks(pid)
        return _EXITED if has_exited(pidfd) else Process(Presence.RUNNING, ticks)
    finally:
        os.close(pidfd)


def has_exited(pidfd: int) -> bool:
    return bool(readable([pidfd], 0))


def _without_pidfd(pid: int) -> Presence:
    """The number is in use, but not by a process: by a thread, or by the group or session of one that has gone."""
    try:
        os.getpgid(pid)
    except ProcessLookupError:
        return Presence.EXITED
    except OSError:
        return Presence.UNKNOWN
    leader = status_numbers(pid, b"Tgid") if machine.proc_is_ours() else ()
    return Presence.THREAD if leader and leader != (pid,) else Presence.UNKNOWN


def start_ticks(pid: int) -> int | None:
    try:
        fd = os.open(f"/proc/{pid}/stat", os.O_RDONLY)
        try:
            return int(os.read(fd, 1024).rpartition(b") ")[2].split(b" ", 20)[19])
        finally:
            os.close(fd)
    except (OSError, IndexError):
        return None


def status_numbers(pid: int, field: bytes) -> tuple[int, ...]:
    """A line of /proc/PID/status. Empty if the process is gone or hidden; any other failure raises."""
    try:
        status = machine.read(f"/proc/{pid}/status")
    except (FileNotFoundError, ProcessLookupError, PermissionError):
        return ()
    return tuple(map(int, status.partition(b"\n" + field + b":")[2].partition(b"\n")[0].split()))


def namespace_of(pid: int) -> int | None:
    try:
        return os.stat(f"/proc/{pid}/ns/pid").st_ino
    except OSError:
        return None


def counts_ticks_as_we_do(pid: int) -> bool:
    """A time namespace shifts the start ticks that a process reads for itself."""
    try:
        return machine.read(f"/proc/{pid}/timens_offsets") == machine.read("/proc/self/timens_offsets")
    except OSError:
        return not os.path.exists("/proc/self/timens_offsets")


def all_pids() -> list[int]:
    return [int(name) for name in os.listdir("/proc") if name.isdigit()]


def group_member(group: int) -> int | None:
    """A live member of a process group: its PID, 0 if one may exist that we cannot see, or None."""
    zombies: list[int] | None = None
    for _ in range(5):
        try:
            os.killpg(group, 0)  # signal 0 only asks
        except ProcessLookupError:
            return None
        except PermissionError:
            pass
        members = [pid for pid in all_pids() if group_of(pid) == group]
        for pid in members:
            if look(pid).presence is not Presence.EXITED:
                return pid
        # A member may fork and exit during one scan, so two must agree.
        if members and members == zombies:
            return None
        zombies = members
    return 0


def group_of(pid: int) -> int | None:
    try:
        return os.getpgid(pid)
    except ProcessLookupError:
        return None


# A process's numbers never change, and a new process has a new inode in /proc, so these cannot go stale.
_inner_numbers: dict[tuple[str, int], tuple[int, ...]] = {}


def nested_pids() -> dict[int, list[int]]:
    """For each PID in use in a container, the processes that have it, as we number them."""
    global _inner_numbers
    known, current = _inner_numbers, {}
    nested: dict[int, list[int]] = {}
    with os.scandir("/proc") as entries:
        for entry in entries:
            if entry.name.isdigit():
                key = (entry.name, entry.inode())
                numbers = known.get(key)
                if numbers is None:
                    numbers = status_numbers(int(entry.name), b"NSpid")[1:]
                current[key] = numbers
                for number in numbers:
                    nested.setdefault(number, []).append(int(entry.name))
    _inner_numbers = current
    return nested
