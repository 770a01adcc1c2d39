"""Plain data, in the order of a lock's way: its rule, its snapshot, its contents, the evidence, the outcome."""

from __future__ import annotations

from math import inf
from typing import NamedTuple, Protocol

from reaper.compat import StrEnum
from reaper.text import matcher

OWN_PREFIX = ".reaper."
PAUSE, STOP = "PAUSE", "STOP"
MAX_DIRECTORIES = 1000  # that one path with a wildcard may lead to
COMMAND_LINE = "the command line"

# What a lock directory may hold without being declared a marker.
METADATA_NAMES = frozenset(
    ["pid", "host", "hostname", "heartbeat", "started", "timestamp", "owner", "user", "cmd", "command", "info"]
)


class Rule(NamedTuple):
    match: tuple[str, ...] = ("*.lock", "*.pid", "*.lockdir", "*.lck", "LCK..*", "lock")
    exclude: tuple[str, ...] = ()
    depth: int = 1
    format: str = "auto"  # a format's name, or "regex:PATTERN"
    ttl: float | None = None
    ownerless_ttl: float | None = None
    if_alive: str = "reap"
    min_age: float = 0.0
    warn_after: float | None = None
    shared: bool | None = None  # None is "auto"
    owner: str = "content"
    children: str = "wait"
    dry_run: bool = False
    max_reaps: tuple[int, float] | None = None  # so many within so many seconds
    before_reap: tuple[str, ...] = ()
    on_reap: tuple[str, ...] = ()
    on_reap_timeout: float = 30.0
    only_files: bool = False  # its `path` names one file, so a directory of that name is no lock
    source: str = "the defaults"

    def excludes(self, name: str) -> bool:
        return bool(self.exclude and matcher(self.exclude)(name))

    def fits(self, name: str) -> bool:
        return matcher(self.match)(name) is not None and not (self.exclude and self.excludes(name))

    def ttl_for(self, contents: Contents) -> float | None:
        if contents.ttl is not None:
            return contents.ttl
        return self.ownerless_ttl if contents.pid is None and self.ownerless_ttl is not None else self.ttl


class Watch(NamedTuple):
    path: str
    rules: tuple[Rule, ...]
    optional: bool = False  # a wildcard led here, so it may go at any time


class Config(NamedTuple):
    watches: tuple[Watch, ...] = ()
    interval: float = 30.0
    host_aliases: tuple[str, ...] = ()
    metrics_file: str | None = None
    file: str | None = None
    dry_run: bool = False  # nothing at all is written
    unmatched: tuple[str, ...] = ()  # paths with a wildcard that fit no directory
    crowded: tuple[str, ...] = ()  # and those that fit too many


class Kind(StrEnum):
    FILE = "file"
    DIRECTORY = "directory"
    SYMLINK = "symlink"
    SPECIAL = "special file"


class Snapshot(NamedTuple):
    """A lock's bytes and inode at one moment. Two snapshots are equal only if nothing about the lock changed."""

    kind: Kind
    device: int
    inode: int
    uid: int
    links: int
    size: int
    mtime: float
    ctime_ns: int
    content: bytes = b""  # a symlink's is its target
    entries: tuple[tuple[str, Snapshot], ...] = ()
    unread: str = ""  # why the content was not read, if it was not
    mode: int = 0
    gid: int = 0

    @property
    def modified(self) -> float:
        return max(self.mtime, *(entry.mtime for _, entry in self.entries)) if self.entries else self.mtime

    @property
    def changed(self) -> float:
        """When it last changed in any way. Unlike mtime, nobody can set this back."""
        own = self.ctime_ns / 1e9
        return max(own, *(entry.changed for _, entry in self.entries)) if self.entries else own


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
    CHILDREN_RUNNING = "children-running"
    IN_USE = "in-use"
    SETTLING = "settling"
    OVERDUE = "overdue"
    EXPIRED = "expired"
    OWNER_ALIVE = "owner-alive"
    FOREIGN_HOST = "foreign-host"
    OWNER_UNKNOWN = "owner-unknown"
    PAUSED = "paused"
    CRASH_LOOP = "crash-loop"
    # The rest come from a removal, not from the verdict.
    PREPARING = "preparing"
    CLEARED = "cleared"
    RELEASED = "released"
    CHANGED = "changed"
    CLAIM_BUSY = "claim-busy"
    ERROR = "error"


_UNDECIDED = (Reason.PROTECTED, Reason.UNRECOGNISED, Reason.AMBIGUOUS, Reason.OWNER_UNKNOWN, Reason.FOREIGN_HOST)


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
    ignores_children: bool = False
    outlives_ttl: bool = False  # the TTL is for other hosts; an owner that is seen alive keeps the lock
    heartbeat: float | None = None
    started: float | None = None
    ttl: float | None = None
    command: str | None = None
    companions: tuple[str, ...] = ()  # names beside the lock that go with it
    guard: str = ""  # a file beside it whose POSIX lock is the real lock
    by_creator: bool = False  # the owner comes from a creator record, not from the lock
    or_else: Contents | Unrecognised | None = None  # another likely meaning, by which it must be stale too


class Unrecognised(NamedTuple):
    """Why an entry is not read as a lock."""

    reason: Reason
    why: str
    likely: str = ""  # the format to declare, if it is a lock
    blocks: bool = True  # or may do so


class State(StrEnum):
    ALIVE = "alive"
    GONE = "gone"
    UNKNOWN = "unknown"


class Job(NamedTuple):
    """A live owner, as the daemon saw it."""

    pid: int
    start_ticks: int
    session: int


class Owner(NamedTuple):
    state: State
    reason: Reason
    detail: str = ""
    live_pid: int | None = None  # the process whose exit is worth a recheck, as we number it
    start_ticks: int | None = None  # set if only that very process can have written the lock
    host_up: bool = False  # a reaper that could judge it is running, here or on its host
    job: Job | None = None
    survivors: tuple[int, ...] = ()  # the processes that keep the lock in place of its owner


NOBODY = Owner(State.UNKNOWN, Reason.OWNER_UNKNOWN)


class KernelLock(Protocol):
    """A flock, POSIX or OFD lock. Finding its holder can be slow, and no verdict needs it, so it is done on demand."""

    @property
    def exclusive(self) -> bool: ...

    @property
    def holder(self) -> int | None: ...

    @property
    def holder_age(self) -> float | None: ...


class Evidence(NamedTuple):
    contents: Contents | Unrecognised
    owner: Owner = NOBODY
    age: float | None = None  # since the last sign of life; negative if in the future, None without a clock
    kernel_lock: KernelLock | None = None
    paused: bool = False
    predates_boot: bool = False  # on a disk that no other host writes to
    flock_file: bool = False  # this path has been seen with a kernel lock
    watched: float = 0.0  # how long the daemon has seen it unchanged
    revived: bool = False  # it showed life after the daemon saw its owner exit
    since_outage: float = inf
    in_use: str = ""  # what works in its git repository
    owned_for: float = 0.0  # at least; a heartbeat does not reset it
    loop_ends_in: float = 0.0  # until then it has been reaped as often as max_reaps allows
    readers: frozenset[int] | None = None  # set if it is stale only while no other process than these has it open

    @property
    def quiet(self) -> float:
        return max(self.age or 0.0, self.watched)


class Verdict(NamedTuple):
    reap: bool
    reason: Reason
    due: float | None = None  # time alone may change the verdict after this many seconds

    @property
    def is_stale(self) -> bool:
        return self.reap or self.reason in (Reason.PAUSED, Reason.CRASH_LOOP)


_NOTHING = Contents("")
CHILDREN_WARNING = 3600.0
READER_GRACE = 10.0  # flock(1) opens its file for reading, so a new reader may be about to take the lock


class Judgement(NamedTuple):
    name: str
    rule: Rule
    snapshot: Snapshot
    evidence: Evidence
    verdict: Verdict

    @property
    def contents(self) -> Contents:
        """Empty for a file that was not recognised."""
        contents = self.evidence.contents
        return contents if isinstance(contents, Contents) else _NOTHING

    @property
    def holder(self) -> int | None:
        return self.evidence.kernel_lock.holder if self.evidence.kernel_lock else None

    @property
    def blocks_nobody(self) -> bool:
        contents = self.evidence.contents
        return self.verdict.reason is Reason.KERNEL_MANAGED or (
            isinstance(contents, Unrecognised) and not contents.blocks
        )

    @property
    def never_goes(self) -> bool:
        """Whether it may block a job, and neither time nor an exit that we can see will free it."""
        evidence, reason = self.evidence, self.verdict.reason
        if reason is Reason.HELD:  # anyone who may read a file can take a shared lock on it
            shared = evidence.kernel_lock and not evidence.kernel_lock.exclusive
            return bool(shared) and self.contents.format not in ("", "flock") and not evidence.flock_file
        is_awaited = evidence.owner.live_pid or (reason is Reason.FOREIGN_HOST and evidence.owner.host_up)
        undecided = reason in _UNDECIDED or bool(evidence.in_use)
        return undecided and self.verdict.due is None and not (is_awaited or self.blocks_nobody)

    @property
    def blocking(self) -> float | None:
        """For how long it has kept others out."""
        evidence = self.evidence
        if self.blocks_nobody or evidence.age is None:
            return None
        # The kernel keeps no time for a lock, and the file's means nothing.
        if evidence.kernel_lock and not (self.is_outlived or self.never_goes):
            return evidence.kernel_lock.holder_age
        return max(evidence.quiet, evidence.owned_for)

    @property
    def is_outlived(self) -> bool:
        """Whether only another process than its owner keeps it."""
        evidence = self.evidence
        if evidence.kernel_lock:
            return evidence.owner.state is State.GONE and not evidence.flock_file
        return (bool(evidence.owner.survivors) or evidence.owner.reason is Reason.IN_USE) and not self.verdict.reap

    @property
    def warn_after(self) -> float | None:
        """An outlived lock gets a warning under any rule: what keeps it may have nothing to do with the job."""
        limit, kernel_lock = self.rule.warn_after, self.evidence.kernel_lock
        if not self.is_outlived:
            # A lock that is past its ttl and stays is what the ttl was set to prevent.
            stays = self.never_goes or (self.verdict.reason is Reason.OVERDUE and self.evidence.owner.live_pid)
            ttl = self.rule.ttl_for(self.contents) if stays else None
            return min(limit, ttl) if limit and ttl else limit or ttl
        if not kernel_lock and self.evidence.owner.reason is not Reason.IN_USE:
            return limit or CHILDREN_WARNING
        return 0.0 if kernel_lock and not kernel_lock.exclusive else min(limit or inf, READER_GRACE)

    @property
    def is_long_held(self) -> bool:
        if (
            self.rule.warn_after is None
            and self.verdict.reason is Reason.OWNER_ALIVE
            and not self.evidence.owner.survivors
        ):
            return False  # the usual case, in short
        limit = self.warn_after
        return limit is not None and (blocking := self.blocking) is not None and blocking >= limit

    @property
    def is_stuck(self) -> bool:
        return self.is_long_held and self.never_goes

    @property
    def spares_its_owner(self) -> bool:
        """Whether it stays past its TTL."""
        return self.evidence.owner.state is State.ALIVE and (self.rule.if_alive == "keep" or self.contents.outlives_ttl)


class JobRecord(NamedTuple):
    """What `reaper run` notes of a job, if asked to. Times are by the file server's clock."""

    path: str  # of its lock
    now: float  # when this was read
    since: float = 0.0  # when the record began
    expect_every: float | None = None
    started: float | None = None
    host: str | None = None
    outcome: str | None = None  # none until that run has finished
    exit_status: int | None = None
    duration: float | None = None
    last_success: float | None = None
    damage: str = ""

    @property
    def due_in(self) -> float:
        return (self.last_success or self.since) + (self.expect_every or inf) - self.now

    @property
    def is_overdue(self) -> bool:
        """A damaged record could hide that it is."""
        return bool(self.damage) or self.due_in < 0


class Host(NamedTuple):
    """One that has a beacon or a lock in a shared directory."""

    watch: str
    name: str
    version: str | None = None  # of its reaper
    silent_for: float | None = None  # None if it has no beacon
    is_up: bool = False
    only_observes: bool = False
    locks: int = 0  # without those that expire by their own TTL

    @property
    def is_silent_with_locks(self) -> bool:
        return self.silent_for is not None and not self.is_up and self.locks > 0


class Action(StrEnum):
    REAPED = "reaped"
    WOULD_REAP = "would-reap"
    KEPT = "kept"
    FAILED = "failed"


class Outcome(NamedTuple):
    path: str
    action: Action
    reason: Reason
    judgement: Judgement | None = None
    error: str = ""
    since: float | None = None  # when it was taken, for the commands that show that
