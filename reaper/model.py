"""Plain data, in the order of a lock's way: its rule, its snapshot, its contents, the evidence, the outcome."""

from __future__ import annotations

from typing import Protocol

from reaper.compat import NamedTuple, StrEnum
from reaper.text import matcher

OWN_PREFIX = ".reaper."
PAUSE = "PAUSE"
STOP = "STOP"
MAX_DIRECTORIES = 1000  # that one path with a wildcard may lead to
COMMAND_LINE = "the command line"
DEFAULT_FILE = "/etc/reaper/reaper.yaml"
# In the command lines of a reaper's own children, so that nobody takes them for a job's orphans.
HOOK_NAME = "reaper-hook"
MATCHER_NAME = "reaper-matcher"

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
    warn_after: float | None = None  # None for the defaults, and infinite for `none`
    expect_every: float | None = None
    shared: bool | None = None  # None is "auto"
    owner: str = "auto"
    children: str = "wait"
    dry_run: bool = False
    max_reaps: tuple[int, float] | None = None  # so many within so many seconds
    before_reap: tuple[str, ...] = ()
    on_reap: tuple[str, ...] = ()
    on_problem: tuple[str, ...] = ()
    on_reap_timeout: float = 30.0
    only_files: bool = False  # its `path` names one file, so a directory of that name is no lock
    is_excluded: bool = False  # it only says how to read a name that the config excludes
    is_anothers: bool = False  # it only marks the names that another watch decides on
    source: str = "the defaults"

    def excludes(self, name: str) -> bool:
        return bool(self.exclude and matcher(self.exclude)(name))

    def fits(self, name: str) -> bool:
        return matcher(self.match)(name) is not None and not (self.exclude and self.excludes(name))

    def allows(self, name: str) -> bool:
        return self.fits(name) and not (self.is_excluded or self.is_anothers)

    def ttl_for(self, contents: Contents) -> float | None:
        if contents.is_undeclared:  # the admin's ttl was not meant for it
            return None
        if contents.ttl is not None:
            return contents.ttl
        names_nobody = contents.pid is None or contents.job_state is not None
        if names_nobody and self.ownerless_ttl is not None:
            return self.ownerless_ttl
        return self.ttl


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
    is_empty_on_purpose: bool = False  # it says `watch: []`
    is_resolving: bool = False  # some of its paths have not answered yet, so watches may be missing
    name: str = ""  # tells its alarms from those of another config


class FileKind(StrEnum):
    FILE = "file"
    DIRECTORY = "directory"
    SYMLINK = "symlink"
    SPECIAL = "special file"


class Snapshot(NamedTuple):
    """A lock's bytes and inode at one moment. Two snapshots are equal only if nothing about the lock changed."""

    kind: FileKind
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
    EXCLUDED = "excluded"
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


class JobState(StrEnum):
    """Of a script that made a lock without a PID, as the daemon last saw it."""

    RUNNING = "running"
    CRASHED = "crashed"  # killed, or failed
    FINISHED = "finished"
    UNKNOWN = "unknown"  # events were lost, so the daemon will not know how it ends


class ProcessIdentity(NamedTuple):
    """A process that a lock, or the record of it, names beside its owner."""

    pid: int
    start_ticks: int | None


class Contents(NamedTuple):
    """What a lock says about itself. Times are epoch seconds; ticks count from boot, as in /proc/PID/stat."""

    format: str
    pid: int | None = None
    host: str | None = None
    boot_id: str | None = None  # 32 hex digits
    start_ticks: int | None = None
    started_by_tick: int | None = None  # an inexact start: the owner began no later than this
    pid_namespace: int | None = None
    audit_session: int | None = None
    machine_id: str | None = None
    group: int | None = None  # a process group whose members all count as the owner
    keeper: ProcessIdentity | None = None  # it will release the lock
    wrapper: ProcessIdentity | None = None  # if the keeper dies, it adopts the job's processes and kills them
    ignores_children: bool = False
    outlives_ttl: bool = False  # the TTL is for other hosts; an owner that is seen alive keeps the lock
    heartbeat: float | None = None
    started: float | None = None
    ttl: float | None = None
    command: str | None = None
    companions: tuple[str, ...] = ()  # names beside the lock that go with it
    guard: str = ""  # a file beside it whose POSIX lock is the real lock
    or_else: Contents | Unrecognised | None = None  # another likely meaning, by which it must be stale too
    # The rest is not in the lock, but comes from what the daemon has seen.
    by_creator: bool = False  # the owner is the process that made it, or an ancestor of that
    job_state: JobState | None = None  # with that, unless the owner's end alone frees it
    exit_status: int | None = None  # of that job, as from wait(2)
    may_outlive_its_job: bool = False  # that owner may run on for other work
    is_undeclared: bool = False  # neither a rule nor its content says that it is a lock
    may_be_no_lock: bool = False  # nor has a job been seen to remove it
    container: ProcessIdentity | None = None  # the first process of the one in which it was written
    script: ProcessIdentity | None = None  # the owner's parent, which wrote it

    @property
    def helpers(self) -> list[ProcessIdentity]:
        return [each for each in (self.keeper, self.wrapper) if each]


NOTHING = Contents("")  # what a file that was not recognised says


class Unrecognised(NamedTuple):
    """Why an entry is not read as a lock."""

    reason: Reason
    why: str
    likely: str = ""  # the format to declare, if it is a lock
    blocks: bool = True  # or may do so
    time: float | None = None  # if that is all that it holds
    owner: Contents | None = None  # of a protected lock, by which a crash can be told from a long run


class OwnerState(StrEnum):
    ALIVE = "alive"
    GONE = "gone"
    UNKNOWN = "unknown"


class OwnerProcess(NamedTuple):
    """A live owner, as it can be told from others after its exit."""

    pid: int
    start_ticks: int
    session: int
    group: int
    audit_session: int  # cron gives each job its own, and it survives `su` and `setsid`


class Doubt(StrEnum):
    """How good the guess is that some processes belong to a job."""

    NONE = ""
    PROBABLY = "probably"  # its owner was seen alive
    POSSIBLY = "possibly"  # its owner was never seen


class Owner(NamedTuple):
    state: OwnerState
    reason: Reason
    detail: str = ""
    live_pid: int | None = None  # the process whose exit is worth a recheck, as we number it
    host_up: bool = False  # a reaper that could judge it is running, here or on its host
    job: OwnerProcess | None = None
    survivors: tuple[int, ...] = ()  # the processes that keep the lock in place of its owner
    doubt: Doubt = Doubt.NONE
    has_no_other_survivors: bool = False
    outlived: OwnerProcess | None = None  # the owner that they have outlived, if it was seen alive
    has_ended: bool = False  # its whole job has, but may have meant the lock to stay
    is_stopped: bool = False  # as by Ctrl-Z
    is_a_worker: bool = False  # of a web server, which outlives the request that took the lock
    exit_status: int | None = None  # as from wait(2), if the daemon saw its job end


NOBODY = Owner(OwnerState.UNKNOWN, Reason.OWNER_UNKNOWN)


class KernelLock(Protocol):
    """A flock, POSIX or OFD lock. Finding its holder can be slow, and no verdict needs it, so it is done on demand."""

    @property
    def exclusive(self) -> bool: ...

    @property
    def holder(self) -> int | None: ...

    @property
    def holder_age(self) -> float | None: ...

    @property
    def is_stopped(self) -> bool: ...

    @property
    def is_inherited(self) -> bool: ...


class UsualRuns(NamedTuple):
    """What the earlier runs of a lock's job say about the present one."""

    longest: float
    hung_after: float
    last_end: float


class Evidence(NamedTuple):
    """What the gate found, for messages."""

    contents: Contents | Unrecognised
    owner: Owner = NOBODY
    life: float | None = None  # its last sign of life
    age: float | None = None  # since then; negative if that is in the future, None without a clock
    kernel_lock: KernelLock | None = None
    flock_file: bool = False  # this path has been seen with a kernel lock
    revived: bool = False  # it showed life after the daemon saw its owner exit
    in_use: str = ""  # what works in its git repository
    watched: float = 0.0  # how long the daemon has seen it unchanged
    owned_for: float = 0.0  # and with this owner
    is_shared: bool = False  # other hosts write to its directory
    predates_boot: bool = False  # and none of them can have made it
    comes_and_goes: bool = False  # an earlier file of this name has gone, which a flock file seldom does
    usual_runs: UsualRuns | None = None  # only for a lock that may have been held for long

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


def go(reason: Reason) -> Verdict:
    return Verdict(True, reason)


def keep(reason: Reason, due: float | None = None) -> Verdict:
    return Verdict(False, reason, due)


class Judgement(NamedTuple):
    name: str
    rule: Rule
    snapshot: Snapshot
    evidence: Evidence
    verdict: Verdict

    @property
    def contents(self) -> Contents:
        contents = self.evidence.contents
        return contents if isinstance(contents, Contents) else NOTHING

    @property
    def holder(self) -> int | None:
        return self.evidence.kernel_lock.holder if self.evidence.kernel_lock else None


class Action(StrEnum):
    REAPED = "reaped"
    WOULD_REAP = "would-reap"
    KEPT = "kept"
    FAILED = "failed"
    ABSENT = "absent"  # there is no such lock


class Outcome(NamedTuple):
    """What became of one name."""

    path: str
    action: Action
    reason: Reason
    judgement: Judgement | None = None
    error: str = ""
