"""Facts about this host, this boot and what this process is allowed to see."""

from __future__ import annotations

import os
import re
import select
import time
from functools import cache

from reaper.compat import CLOCK_BOOTTIME

_ROOT_PID_NAMESPACE = 0xEFFFFFFC  # fixed in the kernel


def read(path: str) -> bytes:
    """A file of the kernel's, without the cost of a buffered stream."""
    fd = os.open(path, os.O_RDONLY)
    try:
        data = b""
        while chunk := os.read(fd, 65536):
            data += chunk
        return data
    finally:
        os.close(fd)


def readable(fds: list[int], timeout: float) -> list[int]:
    """Wait for descriptors. Unlike select(2), poll(2) takes those past 1023."""
    poll = select.poll()
    for fd in fds:
        poll.register(fd, select.POLLIN)
    return [fd for fd, _ in poll.poll(max(timeout, 0) * 1000)]


def spare_descriptors() -> int:
    import resource

    return resource.getrlimit(resource.RLIMIT_NOFILE)[0] - len(os.listdir("/proc/self/fd"))


def host_name() -> str:
    return os.uname().nodename


@cache
def kernel_version() -> tuple[int, ...]:
    return tuple(map(int, re.findall("[0-9]+", os.uname().release)[:2]))


@cache
def boot_id() -> str | None:
    try:
        return read("/proc/sys/kernel/random/boot_id").decode().strip().replace("-", "")
    except OSError:
        return None


@cache
def machine_id() -> str | None:
    try:
        return read("/etc/machine-id").decode(errors="replace").strip()
    except OSError:
        return None


@cache
def pid_namespace() -> int | None:
    try:
        return os.stat("/proc/self/ns/pid").st_ino
    except OSError:
        return None


def in_container() -> bool:
    return pid_namespace() != _ROOT_PID_NAMESPACE


def proc_is_ours() -> bool:
    """Whether /proc numbers processes as we do."""
    try:
        return os.readlink("/proc/self") == str(os.getpid())
    except OSError:
        return False


def sees_all_processes() -> bool:
    """False under hidepid."""
    try:
        return proc_is_ours() and bool(read("/proc/1/status"))
    except OSError:
        return False


def pid_max() -> int:
    return int(read("/proc/sys/kernel/pid_max"))


def latest_pid() -> int:
    return int(read("/proc/sys/kernel/ns_last_pid"))


def forks() -> int:
    """Since boot."""
    return int(read("/proc/stat").partition(b"\nprocesses ")[2].partition(b"\n")[0])


def uptime() -> float:
    """A clock that never steps and goes on during suspend."""
    return time.clock_gettime(CLOCK_BOOTTIME)
