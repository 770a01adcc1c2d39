"""Outcomes in words and in fields. A message gives the path, what was found and the next step."""

import os

from reaper.linux import machine
from reaper.linux.directory import Directory
from reaper.model import COMMAND_LINE, Action, Judgement, Outcome, Reason, Rule, State, Unrecognised
from reaper.text import canonical_host, duration, excerpt, printable

MAX_LOGGED_CONTENT = 1024
PAUSED = "a PAUSE file stops reaping"

_ENDINGS = {
    Reason.OWNER_EXITED: "exited",
    Reason.PID_REUSED: "exited, and its PID now belongs to another process",
    Reason.REBOOTED: "did not survive the last reboot",
}
_REMOVAL = {
    Reason.CHANGED: "it changed or went while it was being judged",
    Reason.CLAIM_BUSY: "stale, but another reaper is at work in this directory",
}


def cause(error: OSError, directory: Directory | None = None) -> str:
    text = error.strerror or str(error)
    if isinstance(error, PermissionError) and os.geteuid() != 0:
        return f"{text}; run the reaper as root, or as the user who owns the locks"
    if isinstance(error, PermissionError) and (directory is None or directory.network):
        server = "the file server treats" if directory else "if this is NFS, the server probably treats"
        return f"{text}: {server} root as nobody (root_squash); run reaper@USER.service as the jobs' user"
    return text


def why_unreadable(error: OSError) -> str:
    if isinstance(error, FileNotFoundError):
        return "no such directory; create it, or correct the path"
    return f"cannot be read: {cause(error)}"


def why_hung(seconds: float) -> str:
    return f"no answer for {duration(seconds)}; is its mount hung?"


def setting(rule: Rule, key: str, value: str) -> str:
    """Spelled as the admin would type it."""
    return f"`--{key.replace('_', '-')} {value}`" if rule.source == COMMAND_LINE else f"`{key}: {value}`"


def owner_name(judgement: Judgement) -> str:
    contents = judgement.contents
    if contents.pid is None:
        return f"its owner on {contents.host}" if contents.host else "its owner"
    host = contents.host or (machine.host_name() if judgement.evidence.owner.state is not State.UNKNOWN else None)
    return f"{'creator' if contents.by_creator else 'owner'} {contents.pid}" + (f" on {host}" if host else "")


def line(outcome: Outcome) -> str:
    return printable(f"{outcome.action}  {outcome.path}  {why(outcome)}")


def why(outcome: Outcome) -> str:
    judgement, reason = outcome.judgement, outcome.reason
    if outcome.error or judgement is None or reason in _REMOVAL:
        return outcome.error or _REMOVAL.get(reason, reason)
    if outcome.action is Action.KEPT:
        return _why_kept(judgement, reason)
    return why_reaped(judgement, reason)


def why_reaped(judgement: Judgement, reason: Reason) -> str:
    contents, evidence = judgement.contents, judgement.evidence
    quiet = duration(evidence.quiet)
    if reason is Reason.CLEARED:
        return "cleared by hand"
    if reason is Reason.REBOOTED and contents.pid is None:
        return "it names no owner, and is from before the last reboot"
    if reason in _ENDINGS:
        return f"{owner_name(judgement)} {_ENDINGS[reason]} (last sign of life {quiet} ago)"
    ttl = judgement.rule.ttl_for(contents)
    expired = f"no sign of life for {quiet}, past its ttl" + (f" of {duration(ttl)}" if ttl else "")
    if evidence.owner.state is State.ALIVE:
        keep = setting(judgement.rule, "if_alive", "keep")
        return f"{expired}, although {owner_name(judgement)} is still alive ({keep} prevents this)"
    return expired


def _why_kept(judgement: Judgement, reason: Reason) -> str:
    evidence, rule = judgement.evidence, judgement.rule
    wait = duration(judgement.verdict.due or 0)
    match reason:
        case Reason.HELD:
            holder = f"process {judgement.holder}" if judgement.holder else "a process"
            return f"{holder} holds a kernel lock on it, which ends when that process does"
        case Reason.KERNEL_MANAGED:
            return "jobs flock this file, so it blocks nobody once its holder ends, and removing it is unsafe"
        case Reason.AMBIGUOUS:
            flock, marker = setting(rule, "format", "flock"), setting(rule, "format", "marker")
            return f"empty file: if jobs flock it, say {flock}; if its existence is the lock, {marker} and a ttl"
        case Reason.PROTECTED | Reason.UNRECOGNISED if isinstance(evidence.contents, Unrecognised):
            prefix = "never removed: it is" if reason is Reason.PROTECTED else "not recognised as a lock:"
            return f"{prefix} {evidence.contents.why}"
        case Reason.TOO_YOUNG if evidence.revived:
            return f"it was touched after {owner_name(judgement)} exited; it goes in {wait} unless touched again"
        case Reason.TOO_YOUNG:
            return f"it is younger than its min_age of {duration(rule.min_age)}, and is judged again in {wait}"
        case Reason.IN_USE:
            return evidence.in_use
        case Reason.SETTLING:
            return f"past its ttl, but after an outage or a clock jump its owner gets {wait} more to touch it"
        case Reason.OVERDUE:
            alive = evidence.owner.state is State.ALIVE
            spared = "is alive" if alive else "may be alive; the reaper on its own host decides"
            return f"no sign of life for {duration(evidence.quiet)}, past its ttl, but {owner_name(judgement)} {spared}"
        case Reason.PAUSED:
            return "stale, but a PAUSE file stops all reaping; remove that file to resume"
    return f"{_owner_state(judgement)}{_outlook(judgement)}"


def _owner_state(judgement: Judgement) -> str:
    owner, contents = judgement.evidence.owner, judgement.contents
    if owner.state is State.ALIVE:
        return f"{owner_name(judgement)}: {owner.detail}" if owner.detail else f"{owner_name(judgement)} is alive"
    if owner.reason is Reason.FOREIGN_HOST:
        hint = f" ({owner.detail})" if owner.detail else ""
        return f"{owner_name(judgement)} is on another host, where only that host can check it{hint}"
    if contents.pid is None:
        return "it names no owner"
    return f"cannot tell if {owner_name(judgement)} is alive: {owner.detail}"


def _outlook(judgement: Judgement) -> str:
    evidence = judgement.evidence
    if judgement.verdict.due is not None:
        if evidence.age is not None and evidence.age < -2:
            return f"; its last sign of life lies {duration(-evidence.age)} in the future, so check the clocks"
        if judgement.spares_its_owner:
            return ""
        return f"; expires in {duration(judgement.verdict.due)} unless it is touched"
    if evidence.owner.state is State.ALIVE:
        return ""
    if evidence.age is None:
        return "; the file server's clock cannot be read, so it cannot expire"
    return f"; it stays until you set a time limit, such as {setting(judgement.rule, 'ttl', '1h')}"


def content_of(judgement: Judgement, limit: int = MAX_LOGGED_CONTENT) -> str:
    snapshot = judgement.snapshot
    if judgement.contents.format == "git":  # someone's work, not a lock's metadata
        return ""
    if snapshot.entries:
        return excerpt(
            b" ".join(b"%s=%s" % (n.encode(errors="replace"), e.content) for n, e in snapshot.entries), limit
        )
    return excerpt(snapshot.content, limit)


def fields(path: str, judgement: Judgement | None, reason: Reason) -> dict[str, object]:
    """For the journal."""
    if judgement is None:
        return {"LOCK": path, "REASON": reason}
    contents, evidence = judgement.contents, judgement.evidence
    local = contents.pid is not None and evidence.owner.state is not State.UNKNOWN and not canonical_host(contents.host)
    return {
        "LOCK": path,
        "REASON": reason,
        "FORMAT": contents.format or None,
        "OWNER_PID": judgement.holder or contents.pid,
        "OWNER_HOST": machine.host_name() if local else contents.host,
        "OWNER_STATE": evidence.owner.state,
        "AGE": None if evidence.age is None else f"{evidence.quiet:.3f}",
        "CONTENT": content_of(judgement),
    }


def as_json(outcome: Outcome) -> dict[str, object]:
    judgement = outcome.judgement
    contents, age = (judgement.contents, judgement.evidence.age) if judgement else (None, None)
    return {
        "path": outcome.path,
        "action": outcome.action,
        "reason": outcome.reason,
        "format": (contents.format or None) if contents else None,
        "pid": (judgement.holder or judgement.contents.pid) if judgement else None,
        "host": contents.host if contents else None,
        "age": None if age is None else round(age, 3),
        "message": printable(why(outcome)),
    }
