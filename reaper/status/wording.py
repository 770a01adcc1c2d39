"""Say in words why a lock stays or goes, and why a watch cannot be read."""

from __future__ import annotations

import os
import time
from math import inf

from reaper.linux import machine
from reaper.linux.directory import Directory
from reaper.model import (
    COMMAND_LINE,
    MAX_DIRECTORIES,
    Action,
    Judgement,
    Outcome,
    OwnerState,
    Reason,
    Rule,
    Unrecognised,
)
from reaper.status import time_limits
from reaper.text import counted, duration

PRIVATE_TMP = "this command has a private /tmp, so it cannot see the locks; give its unit PrivateTmp=no"
CROWDED = f"it fits more than the limit of {MAX_DIRECTORIES} directories, and the rest are not watched"

_ENDINGS = {
    Reason.OWNER_EXITED: "exited",
    Reason.PID_REUSED: "exited, and its PID now belongs to another process",
    Reason.REBOOTED: "did not survive the last reboot",
}
_REMOVAL = {
    Reason.CHANGED: "it changed, went or was opened while it was being judged",
    Reason.PREPARING: "stale, and it goes once its before_reap command has succeeded, here or on another host",
    Reason.CLAIM_BUSY: "stale, but another reaper is at work in this directory",
}


def cause(error: OSError, directory: Directory | None = None) -> str:
    text = error.strerror or str(error)
    if isinstance(error, PermissionError) and os.geteuid() != 0:
        return f"{text}; run the reaper as root, or as the user who owns the locks"
    if isinstance(error, PermissionError) and (directory is None or directory.mount.type.startswith("nfs")):
        server = "the file server treats" if directory else "if this is NFS, the server probably treats"
        return f"{text}: {server} root as nobody (root_squash); run reaper@USER.service as the jobs' user"
    return text


def why_unreadable(error: OSError) -> str:
    if isinstance(error, FileNotFoundError):
        return "no such directory; create it, or correct the path"
    if isinstance(error, NotADirectoryError):
        return "not a directory; for a single lock, name its directory and put its name in `match`"
    return f"cannot be read: {cause(error)}"


def unreadable(directory: Directory, name: str, error: OSError) -> Outcome:
    message = f"cannot be read: {cause(error, directory)}"
    return Outcome(directory.prefix + name, Action.FAILED, Reason.ERROR, error=message)


def why_hung(seconds: float) -> str:
    return f"no answer for {duration(seconds)}; is its mount hung?"


def moment(epoch: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(epoch))


def setting(rule: Rule, key: str, value: str) -> str:
    """Spelled as the admin would type it."""
    return f"`--{key.replace('_', '-')} {value}`" if rule.source == COMMAND_LINE else f"`{key}: {value}`"


def spelled(value: object) -> str:
    """The value of a key."""
    if isinstance(value, float):
        return "none" if value == inf else duration(value)
    return str(value).lower() if isinstance(value, bool) else str(value)


def owner_name(judgement: Judgement) -> str:
    contents = judgement.contents
    if contents.pid is None:
        return f"its owner on {contents.host}" if contents.host else "its owner"
    host = contents.host or (machine.host_name() if judgement.evidence.owner.state is not OwnerState.UNKNOWN else None)
    return f"{'creator' if contents.by_creator else 'owner'} {contents.pid}" + (f" on {host}" if host else "")


def _its_job(judgement: Judgement) -> str:
    name = judgement.contents.command
    return f"the job that made it ({name})" if name else "the job that made it"


def who_lives(judgement: Judgement) -> str:
    owner = judgement.evidence.owner
    pid = judgement.contents.pid
    if owner.reason is Reason.IN_USE:
        return owner.detail
    if time_limits.is_kept_by_a_launcher(judgement):
        return f"its job has crashed, but process {pid}, which started that job, is still running"
    if owner.survivors and pid:
        return f"process {pid} has exited, but {owner.detail}"
    if owner.is_stopped:
        who = owner_name(judgement) if owner.live_pid == pid else f"process {owner.live_pid}, which holds it,"
        return f"{who} is stopped"
    if judgement.contents.job_state:
        return f"{_its_job(judgement)} is running, as process {pid}"
    return f"{owner_name(judgement)}: {owner.detail}" if owner.detail else f"{owner_name(judgement)} is alive"


def now_a_flock_file(rule: Rule) -> str:
    confirm = setting(rule, "format", "flock")
    return (
        f"a job holds a kernel lock on it, so it will never be reaped; say {confirm} to confirm that. "
        "If its mere existence also blocks that job, a crash needs `reaper clear --force`"
    )


def why(outcome: Outcome) -> str:
    judgement = outcome.judgement
    reason = outcome.reason
    if outcome.error or judgement is None or reason in _REMOVAL:
        return outcome.error or _REMOVAL.get(reason, reason)
    if outcome.action is Action.KEPT:
        return why_kept(judgement)
    return why_reaped(judgement, reason)


def why_reaped(judgement: Judgement, reason: Reason) -> str:
    contents = judgement.contents
    evidence = judgement.evidence
    quiet = duration(evidence.quiet)
    if reason is Reason.CLEARED:
        return "cleared by hand"
    if reason is Reason.REBOOTED and contents.pid is None:
        return "it names no owner, and is from before the last reboot"
    if reason in _ENDINGS and reason is not Reason.REBOOTED and contents.job_state:
        return f"{_its_job(judgement)} was killed or failed (last sign of life {quiet} ago)"
    if reason in _ENDINGS:
        return f"{owner_name(judgement)} {_ENDINGS[reason]} (last sign of life {quiet} ago)"
    ttl = judgement.rule.ttl_for(contents)
    expired = f"no sign of life for {quiet}, past its ttl" + (f" of {duration(ttl)}" if ttl else "")
    if evidence.owner.state is OwnerState.ALIVE:
        keep = setting(judgement.rule, "if_alive", "keep")
        return f"{expired}, although {who_lives(judgement)} ({keep} prevents this)"
    return f"{expired}; it was held by {owner_name(judgement)}" if contents.pid or contents.host else expired


def why_kept(judgement: Judgement) -> str:
    evidence = judgement.evidence
    rule = judgement.rule
    reason = judgement.verdict.reason
    wait = duration(judgement.verdict.due or 0)
    if reason is Reason.HELD:
        holder = f"process {judgement.holder}" if judgement.holder else "a process"
        if time_limits.is_stopped_for_good(judgement):
            return f"{holder} holds a kernel lock on it, and is stopped"
        if time_limits.is_kept_by_another(judgement):
            return f"{owner_name(judgement)} has exited, but {holder} holds a kernel lock on it"
        return f"{holder} holds a kernel lock on it, which ends when that process does"
    if reason is Reason.EXCLUDED:
        return "the config excludes it"
    if reason is Reason.KERNEL_MANAGED:
        return "jobs flock this file, so it blocks nobody once its holder ends, and removing it is unsafe"
    if reason is Reason.PROTECTED and isinstance(evidence.contents, Unrecognised):
        return f"never removed: it is {evidence.contents.why}"
    if reason is Reason.AMBIGUOUS and judgement.contents.may_be_no_lock:
        return (
            f"{_its_job(judgement)} crashed, but no run has been seen to remove this file, so it may be meant to stay"
        )
    if reason in (Reason.AMBIGUOUS, Reason.UNRECOGNISED) and isinstance(evidence.contents, Unrecognised):
        return _why_unknown(judgement, evidence.contents)
    if reason is Reason.TOO_YOUNG and evidence.revived:
        return f"it was touched after {owner_name(judgement)} exited; it goes in {wait} unless touched again"
    if reason is Reason.TOO_YOUNG:
        return f"it is younger than its min_age of {duration(rule.min_age)}, and is judged again in {wait}"
    if reason is Reason.IN_USE and evidence.in_use:
        return evidence.in_use
    if reason is Reason.SETTLING:
        return f"past its ttl, but after an outage or a clock jump its owner gets {wait} more to touch it"
    if reason is Reason.OVERDUE:
        spared = f"{owner_name(judgement)} may be alive, here or under the reaper of its own host"
        spared = who_lives(judgement) if evidence.owner.state is OwnerState.ALIVE else spared
        return f"no sign of life for {duration(evidence.quiet)}, past its ttl, but {spared}"
    if reason is Reason.PAUSED:
        return "stale, but a PAUSE file or `reaper pause` stops its reaping; `reaper resume` ends that"
    if reason is Reason.CRASH_LOOP and rule.max_reaps:
        often = f"it has been reaped {counted(rule.max_reaps[0], 'time')} within {duration(rule.max_reaps[1])}"
        return f"stale, but {often}, so its job is in a crash loop; it goes in {wait}, or with `reaper clear`"
    return f"{_owner_state(judgement)}{_outlook(judgement)}"


def _owner_state(judgement: Judgement) -> str:
    owner = judgement.evidence.owner
    contents = judgement.contents
    if owner.state is OwnerState.ALIVE:
        return who_lives(judgement)
    if owner.reason is Reason.FOREIGN_HOST:
        hint = f" ({owner.detail})" if owner.detail else ""
        return f"{owner_name(judgement)} is on another host, where only that host can check it{hint}"
    if time_limits.is_only_left_behind(judgement):
        return f"{owner.detail}; it may be no lock"
    if time_limits.has_lost_its_job(judgement):
        return owner.detail
    if contents.pid is None:
        return f"it names no owner, and {owner.detail}" if owner.detail else "it names no owner"
    return f"cannot tell if {owner_name(judgement)} is alive: {owner.detail}"


def _outlook(judgement: Judgement) -> str:
    evidence = judgement.evidence
    other = judgement.contents.or_else
    if isinstance(other, Unrecognised) and evidence.owner.state is not OwnerState.ALIVE:
        return f"; {other.why}"
    if judgement.verdict.due is not None:
        if evidence.age is not None and evidence.age < -2:
            return f"; its last sign of life lies {duration(-evidence.age)} in the future, so check the clocks"
        if time_limits.spares_its_owner(judgement):
            return ""
        return f"; expires in {duration(judgement.verdict.due)} unless it is touched"
    if evidence.owner.state is OwnerState.ALIVE or evidence.owner.live_pid:
        return ""
    if evidence.age is None:
        return "; the file server's clock cannot be read, so it cannot expire"
    return _from_before_the_boot(judgement)


def _from_before_the_boot(judgement: Judgement) -> str:
    return "; it is from before this boot" if judgement.evidence.predates_boot else ""


def _why_unknown(judgement: Judgement, file: Unrecognised) -> str:
    why = file.why if file.likely else f"not recognised as a lock: {file.why}"
    if file.time:
        why += f": {moment(file.time)}, {duration(max(time.time() - file.time, 0))} ago"
    if judgement.evidence.comes_and_goes:
        why += ", which has been seen to come and go"
    return (
        f"{why}; {judgement.evidence.in_use}" if judgement.evidence.in_use else why + _from_before_the_boot(judgement)
    )
