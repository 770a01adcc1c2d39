"""Ask the kernel about processes.

A pidfd tells in one call whether a process runs, also under hidepid, for zombies, and for a process whose first thread
has exited while others run. Without one it takes more calls, and a zombie that /proc hides counts as running.
"""

from __future__ import annotations

import errno
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from enum import Enum
from functools import cache
from math import inf
from typing import Literal

from reaper import compat
from reaper.compat import NamedTuple
from reaper.linux import machine
from reaper.linux.machine import readable
from reaper.model import HOOK_NAME, MATCHER_NAME, OwnerProcess

TICKS_PER_SECOND = os.sysconf("SC_CLK_TCK")
NO_AUDIT_SESSION = 2**32 - 1
UNKNOWN_AUDIT_SESSION = 2**32
_PF_FORKNOEXEC = 0x40
_PF_KTHREAD = 0x200000
_SYSTEM_DIRECTORIES = ("/usr/", "/bin/", "/sbin/", "/lib/", "/nix/store/", "/gnu/store/")
_WEB_SERVERS = (b"php-fpm", b"php-cgi", b"apache2", b"httpd")


class Presence(Enum):
    RUNNING = "running"
    EXITED = "exited"
    UNKNOWN = "unknown"


class Process(NamedTuple):
    presence: Presence
    start_ticks: int | None = None
    leader: int | None = None  # if it is a thread, its process
    is_the_kernels: bool = False
    is_stopped: bool = False
    is_a_worker: bool = False


_EXITED = Process(Presence.EXITED)
_UNKNOWN = Process(Presence.UNKNOWN)


def look(pid: int) -> Process:
    try:
        pidfd = compat.pidfd_open(pid)
    except ProcessLookupError:
        return _EXITED
    except OSError:  # also for a thread's id
        return _without_pidfd(pid)
    try:
        if has_exited(pidfd):
            return _EXITED
        process = _running(pid)
        # Ask again: only if it still runs after that read are the ticks surely its own.
        return _EXITED if has_exited(pidfd) else process
    finally:
        os.close(pidfd)


def presence_of(pid: int, start_ticks: int | None, process: Process | None = None) -> Presence:
    """Whether the very process that began at those ticks still runs. `process` is an earlier look at that PID."""
    process = process or look(pid)
    if process.presence is not Presence.RUNNING:
        return process.presence
    if start_ticks is None or process.start_ticks is None:
        return Presence.UNKNOWN
    if process.start_ticks == start_ticks:
        return Presence.RUNNING
    return Presence.EXITED if counts_ticks_as_we_do(pid) else Presence.UNKNOWN


def why_no_pidfd() -> str:
    try:
        os.close(compat.pidfd_open(os.getpid()))
    except OSError as error:
        return error.strerror or str(error)
    return ""


def has_exited(pidfd: int) -> bool:
    return bool(readable([pidfd], 0))


def _without_pidfd(pid: int) -> Process:
    try:
        os.getpgid(pid)  # needs no permission, and sees through hidepid
        process = _running(pid)
        fields = status(pid, b"Tgid", b"State", b"Threads") if machine.proc_is_ours() else []
        if not fields:
            os.getpgid(pid)
            return Process(Presence.RUNNING)
    except ProcessLookupError:
        return _EXITED
    except OSError:
        return _UNKNOWN
    leader = int(fields[0])
    if leader == pid and fields[1].lstrip()[:1] in b"ZX" and int(fields[2]) <= 1:
        return _EXITED
    return process._replace(leader=None if leader == pid else leader)


def _name_and_stat(pid: int | Literal["self"]) -> tuple[bytes, list[bytes]]:
    fd = os.open(f"/proc/{pid}/stat", os.O_RDONLY)
    try:
        head, _, fields = os.read(fd, 1024).rpartition(b") ")
    finally:
        os.close(fd)
    return head.partition(b"(")[2], fields.split(b" ", 20)


def _stat(pid: int | Literal["self"]) -> list[bytes]:
    """The fields of /proc/PID/stat from the third on."""
    return _name_and_stat(pid)[1]


def _running(pid: int) -> Process:
    try:
        name, fields = _name_and_stat(pid)
        return Process(
            Presence.RUNNING,
            start_ticks=int(fields[19]),
            is_the_kernels=bool(int(fields[6]) & _PF_KTHREAD),
            is_stopped=fields[0] == b"T",
            is_a_worker=name.startswith(_WEB_SERVERS) and os.fsencode(name_of(int(fields[1]))) == name,
        )
    except (OSError, IndexError):
        return Process(Presence.RUNNING)


def start_ticks(pid: int | Literal["self"]) -> int | None:
    try:
        return int(_stat(pid)[19])
    except (OSError, IndexError):
        return None


def eldest_first(pids: Iterable[int]) -> list[int]:
    """Once the PIDs have gone round, the eldest need not have the lowest. One that has exited comes last."""
    return sorted(pids, key=lambda pid: start_ticks(pid) or inf)


def start_ticks_if_at_work(pid: int) -> int | None:
    """With one read. None for a zombie, a stopped process, a kernel thread, and one that we cannot see."""
    try:
        fields = _stat(pid)
        is_at_work = fields[0] in (b"R", b"S", b"D") and not int(fields[6]) & _PF_KTHREAD
        return int(fields[19]) if is_at_work else None
    except (OSError, IndexError):
        return None


def job_of(pid: int, ticks: int) -> OwnerProcess | None:
    audit_session = audit_session_of(pid)
    session = session_of(pid)
    group = group_of(pid)
    return None if session is None or group is None else OwnerProcess(pid, ticks, session, group, audit_session)


def audit_session_of(pid: int | Literal["self"]) -> int:
    try:
        return int(machine.read(f"/proc/{pid}/sessionid"))
    except (FileNotFoundError, ProcessLookupError):
        return NO_AUDIT_SESSION
    except PermissionError:
        return UNKNOWN_AUDIT_SESSION


def has_a_terminal(pid: int) -> bool:
    try:
        return int(_stat(pid)[4]) != 0
    except (FileNotFoundError, ProcessLookupError, IndexError):
        return False


def signals(pid: int, field: bytes) -> set[int]:
    """Such as those that it ignores, which are `SigIgn`."""
    bits = int(b"".join(status(pid, field)) or b"0", 16)
    return {number for number in range(1, 65) if bits >> number - 1 & 1}


def is_a_shell(pid: int) -> bool:
    """Raises PermissionError if we may not see what it runs."""
    return _executable_of(pid) in _shells()


@cache
def _shells() -> set[str]:
    shells = [b"/bin/sh", b"/bin/bash"]
    with suppress(FileNotFoundError):
        shells += [line for line in machine.read("/etc/shells").splitlines() if line.startswith(b"/")]
    return {os.path.realpath(os.fsdecode(shell)) for shell in shells}


def _executable_of(pid: int) -> str:
    try:
        return os.readlink(f"/proc/{pid}/exe").removesuffix(" (deleted)")  # as after an upgrade
    except (FileNotFoundError, ProcessLookupError):
        return ""


def installed_program_of(pid: int) -> str:
    """Return the file name of its executable, if we may see it and it lies where the system's programs do.

    Unlike a process's name, that cannot be borrowed by a script, a symlink, `exec -a` or a copy in /tmp.
    """
    try:
        executable = _executable_of(pid)
    except PermissionError:
        return ""
    return os.path.basename(executable) if executable.startswith(_SYSTEM_DIRECTORIES) else ""


def is_a_copy_of(pid: int, parent: int) -> bool | None:
    """Whether a process that has run no program since its fork has the memory of that parent. None if unknown."""
    try:
        name, fields = _name_and_stat(pid)
        if not int(fields[6]) & _PF_FORKNOEXEC:
            return None
        parents_name, parents_fields = _name_and_stat(parent)
    except (FileNotFoundError, ProcessLookupError, PermissionError, IndexError):
        return None
    stacks = _stack_address(fields), _stack_address(parents_fields)
    if all(stacks):
        return stacks[0] == stacks[1]
    return True if name == parents_name else None


def _stack_address(fields: list[bytes]) -> int:
    """It is random at each exec, and a fork keeps it. It reads as 0 for another user's process."""
    return int(fields[20].split()[5])


def command_of(pid: int) -> list[str]:
    """Empty for a kernel thread, and for a process that is gone or hidden."""
    try:
        line = os.fsdecode(machine.read(f"/proc/{pid}/cmdline"))
    except OSError:
        return []
    return line.removesuffix("\0").split("\0") if line else []


def reaper_arguments(pid: int) -> list[str] | None:
    """Return what follows `python [options] .../reaper` or `python -m reaper`, or None for any other process."""
    program, *words = command_of(pid) or [""]
    if "python" not in os.path.basename(program):
        return None
    while words and words[0].startswith("-"):
        option = words.pop(0)
        # Python's short options can be joined, as in `-Iu`. Only these four take a value.
        with_a_value = re.fullmatch(r"(?s)-[A-Za-z]*?([cmWX])(.*)", option)
        if with_a_value is None:
            continue
        letter, value = with_a_value.groups()
        if not value and words:
            value = words.pop(0)
        if letter in "cm":
            return words if (letter, value) == ("m", "reaper") else None
    return words[1:] if words and os.path.basename(words[0]) == "reaper" else None


def is_a_reaper(pid: int) -> bool:
    return reaper_arguments(pid) is not None


def is_a_hook_or_matcher(pid: int) -> bool:
    """A reaper starts `sh -c CODE reaper-hook ...` for the admin's commands, and `... reaper-matcher` for a regex."""
    words = command_of(pid)
    return words[3:4] == [HOOK_NAME] or words[-1:] == [MATCHER_NAME]


def environment_variable(pid: int, name: str) -> str | None:
    """As it was at the start. None if it was not set, is hidden, or has been overwritten by a process title."""
    try:
        entries = os.fsdecode(machine.read(f"/proc/{pid}/environ")).split("\0")
    except (FileNotFoundError, ProcessLookupError, PermissionError):
        return None
    return next((entry.partition("=")[2] for entry in entries if entry.startswith(f"{name}=")), None)


def running_as(word: str) -> list[int]:
    """The processes that have this in their own name, or in that of their executable."""
    found = []
    for pid in all_pids():
        name = name_of(pid)
        with suppress(FileNotFoundError, ProcessLookupError, PermissionError):
            name += os.path.basename(os.readlink(f"/proc/{pid}/exe"))
        if word in name.lower() and look(pid).presence is not Presence.EXITED:
            found.append(pid)
    return found


def age_of(pid: int) -> float | None:
    ticks = start_ticks(pid)
    return None if ticks is None else machine.uptime() - ticks / TICKS_PER_SECOND


def status(pid: int, *fields: bytes) -> list[bytes]:
    """Lines of /proc/PID/status. None of them if the process is gone or hidden; any other failure raises."""
    try:
        lines = b"\n" + machine.read(f"/proc/{pid}/status")
    except (FileNotFoundError, ProcessLookupError, PermissionError):
        return []
    return [lines.partition(b"\n" + field + b":")[2].partition(b"\n")[0] for field in fields]


def status_numbers(pid: int, field: bytes) -> tuple[int, ...]:
    return tuple(map(int, b"".join(status(pid, field)).split()))


def parent_of(pid: int) -> int:
    """0 if it has none that we can see."""
    return next(iter(status_numbers(pid, b"PPid")), 0)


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
        if not group_exists(group):
            return None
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


def session_of(pid: int) -> int | None:
    try:
        return os.getsid(pid)
    except ProcessLookupError:
        return None


def group_exists(group: int) -> bool:
    try:
        os.killpg(group, 0)  # signal 0 only asks
    except OSError as error:
        return error.errno != errno.ESRCH
    return True


def descendants(roots: Iterable[int], children: Callable[[int], Iterable[int]] | None = None) -> Iterator[int]:
    """Yield the roots, and then each generation below them. Without `children`, all of /proc is read first."""
    children = children or _children_by_parent().__getitem__
    found = list(dict.fromkeys(roots))
    known = set(found)
    for pid in found:
        yield pid
        new = [child for child in children(pid) if child not in known]
        known.update(new)
        found += new


def _children_by_parent() -> dict[int, list[int]]:
    children: dict[int, list[int]] = defaultdict(list)
    for pid in all_pids():
        children[parent_of(pid)].append(pid)
    return children


def ancestors_of(pid: int) -> list[int]:
    """Its parent comes first."""
    ancestors = []
    while pid := parent_of(pid):
        ancestors.append(pid)
    return ancestors


def children_of(pid: int) -> list[int]:
    """Those of its first thread, or none where the kernel does not list them."""
    try:
        return list(map(int, machine.read(f"/proc/{pid}/task/{pid}/children").split()))
    except (FileNotFoundError, ProcessLookupError, PermissionError):
        return []


def name_of(pid: int) -> str:
    return os.fsdecode(b"".join(status(pid, b"Name")).strip())


def describe(pids: Sequence[int]) -> str:
    """Such as `4190 (rsync), 4191 (ssh)`."""
    names = [name_of(pid) for pid in pids[:5]]
    shown = ", ".join(f"{pid} ({name})" if name else str(pid) for pid, name in zip(pids, names))
    return shown + (f" and {len(pids) - 5} more" if pids[5:] else "")
