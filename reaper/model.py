"""Plain data: what a lock looks like on disk, what it says, and why it stays or goes."""

from enum import StrEnum
from typing import NamedTuple

OWN_PREFIX = ".reaper."
PAUSE = "PAUSE"

# The only entries that a lock directory may hold, and so the only ones that are ever deleted from one.
METADATA_NAMES = frozenset(
    ["pid", "host", "hostname", "heartbeat", "started", "timestamp", "owner", "user", "cmd", "command", "info"]
)


class Kind(StrEnum):
    FILE = "file"
    DIRECTORY = "directory"
    SYMLINK = "symlink"
    SPECIAL = "special file"


class Reason(StrEnum):
    PROTECTED = "protected"
    HELD = "held"
    KERNEL_MANAGED = "kernel-managed"
    UNRECOGNISED = "unrecognised"
    AMBIGUOUS = "ambiguous"
    TOO_YOUNG = "too-young"
    OWNER_EXITED = "owner-exited"
    PID_REUSED = "pid-reused"
    REBOOTED = "rebooted"
    IN_USE = "in-use"
    SETTLING = "settling"
    OVERDUE = "overdue"
    EXPIRED = "expired"
    OWNER_ALIVE = "owner-alive"
    FOREIGN_HOST = "foreign-host"
    OWNER_UNKNOWN = "owner-unknown"
    PAUSED = "paused"
    # The rest come from a removal, not from the verdict.
    CLEARED = "cleared"
    RELEASED = "released"
    CHANGED = "changed"
    CLAIM_BUSY = "claim-busy"
    ERROR = "error"


BLOCKS_NOBODY = (Reason.PROTECTED, Reason.KERNEL_MANAGED)


class Snapshot(NamedTuple):
    """One look at a directory entry. Two snapshots are equal only if nothing about the entry changed."""

    kind: Kind
    device: int
    inode: int
    uid: int
    links: int
    size: int
    mtime: float
    ctime_ns: int
    content: bytes = b""  # a symlink's is its target
    entries: tuple[tuple[str, "Snapshot"], ...] = ()
    unread: str = ""  # why the content was not read, if it was not

    @property
    def modified(self) -> float:
        return max(self.mtime, *(entry.mtime for _, entry in self.entries)) if self.entries else self.mtime

    @property
    def changed(self) -> float:
        """When it last changed in any way. Unlike mtime, nobody can set this back."""
        own = self.ctime_ns / 1e9
        return max(own, *(entry.changed for _, entry in self.entries)) if self.entries else own


class Contents(NamedTuple):
    """What a lock says about itself. Times are epoch seconds; ticks count from boot, as in /proc/PID/stat."""

    format: str
    pid: int | None = None
    host: str | None = None
    boot_id: str | None = None  # 32 hex digits
    start_ticks: int | None = None
    started_by_tick: int | None = None  # an inexact start: the owner began no later than this
    pid_namespace: int | None = None
    group: int | None = None  # a process group whose members all count as the owner
    keeper: tuple[int, int | None] | None = None  # PID and start ticks of a process that will release the lock
    outlives_ttl: bool = False  # the TTL is for other hosts; an owner that is seen alive keeps the lock
    heartbeat: float | None = None
    started: float | None = None
    ttl: float | None = None
    mtime_is_expiry: bool = False  # so the ctime is its sign of life
    command: str | None = None
    companions: tuple[str, ...] = ()  # names beside the lock that go with it
    linked_companions: bool = False  # so do its hard links
    outlives_kernel_lock: bool = False  # its existence blocks, although its owner also flocks it
    needs_idle_git: bool = False
    by_creator: bool = False  # the owner comes from a creator record, not from the lock


class Unrecognised(NamedTuple):
    """Why an entry is not read as a lock."""

    reason: Reason
    why: str
