"""Outcomes in words and in fields. A message gives the path, the judgement and the next step."""

from reaper.findings import Action, Judgement, Outcome
from reaper.judge import hosts
from reaper.judge.verdict import State, ttl_of
from reaper.linux import machine
from reaper.model import Reason, Unrecognised
from reaper.rules import COMMAND_LINE, Rule
from reaper.text import duration, excerpt, printable

MAX_LOGGED_CONTENT = 1024

_ENDINGS = {
    Reason.OWNER_EXITED: "exited",
    Reason.PID_REUSED: "exited, and its PID now belongs to another process",
    Reason.REBOOTED: "did not survive the last reboot",
}
_REMOVAL = {
    Reason.CHANGED: "it changed or went while it was being judged",
    Reason.CLAIM_BUSY: "stale, but another reaper is at work in this directory",
}


def setting(rule: Rule, key: str, value: str) -> str:
    """Spelled as the admin would type it."""
    return f"`--{key.replace('_', '-')} {value}`" if rule.source == COMMAND_LINE else f"`{key}: {value}`"


def owner_name(judgement: Judgement) -> str:
    record = judgement.record
    if record.pid is None:
        return f"its owner on {record.host}" if record.host else "its owner"
    host = record.host or (machine.host_name() if judgement.evidence.owner.state is not State.UNKNOWN else None)
    return f"{'creator' if record.by_creator else 'owner'} {record.pid}" + (f" on {host}" if host else "")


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
    record, evidence = judgement.record, judgement.evidence
    quiet = duration(evidence.quiet)
    if reason is Reason.CLEARED:
        return "cleared by hand"
    if reason is Reason.REBOOTED and record.pid is None:
        return "it names no owner, and is from before the last reboot"
    if reason in _ENDINGS:
        return f"{owner_name(judgement)} {_ENDINGS[reason]} (last sign of life {quiet} ago)"
    ttl = ttl_of(record, judgement.rule)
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
        case Reason.PROTECTED | Reason.UNRECOGNISED if isinstance(evidence.reading, Unrecognised):
            return f"{'never removed' if reason is Reason.PROTECTED else 'not read as a lock'}: {evidence.reading.why}"
        case Reason.TOO_YOUNG if evidence.revived:
            return f"something touched it after {owner_name(judgement)} exited; it goes after {wait} more of quiet"
        case Reason.TOO_YOUNG:
            return f"it showed life within its min_age of {duration(rule.min_age)}; judged again in {wait}"
        case Reason.IN_USE:
            return evidence.in_use
        case Reason.SETTLING:
            return f"past its ttl, but after an outage or a clock jump its owner has {wait} more to show life"
        case Reason.OVERDUE:
            alive = evidence.owner.state is State.ALIVE
            spared = "is alive" if alive else "may be alive, and is left to its own host's reaper"
            return f"no sign of life for {duration(evidence.quiet)}, past its ttl, but {owner_name(judgement)} {spared}"
        case Reason.PAUSED:
            return "stale, but a PAUSE file stops all reaping; remove that file to resume"
    return f"{_owner_state(judgement)}{_outlook(judgement)}"


def _owner_state(judgement: Judgement) -> str:
    owner, record = judgement.evidence.owner, judgement.record
    if owner.state is State.ALIVE:
        return f"{owner_name(judgement)}: {owner.detail}" if owner.detail else f"{owner_name(judgement)} is alive"
    if owner.reason is Reason.FOREIGN_HOST:
        hint = f" ({owner.detail})" if owner.detail else ""
        return f"{owner_name(judgement)} is on another host, where only that host can check it{hint}"
    if record.pid is None:
        return "it names no owner"
    return f"cannot tell if {owner_name(judgement)} is alive: {owner.detail}"


def _outlook(judgement: Judgement) -> str:
    evidence = judgement.evidence
    if judgement.verdict.due is not None:
        if evidence.age is not None and evidence.age < -2:
            return f"; its last sign of life lies {duration(-evidence.age)} in the future, so check the clocks"
        if evidence.owner.state is State.ALIVE and (judgement.rule.if_alive == "keep" or judgement.record.outlives_ttl):
            return ""
        return f"; expires in {duration(judgement.verdict.due)} unless it shows life"
    if evidence.owner.state is State.ALIVE:
        return ""
    if evidence.age is None:
        return "; the file server's clock cannot be read, so it cannot expire"
    return f"; it stays until you set a time limit, such as {setting(judgement.rule, 'ttl', '1h')}"


def content_of(judgement: Judgement, limit: int = MAX_LOGGED_CONTENT) -> str:
    snapshot = judgement.snapshot
    if judgement.record.format == "git":  # someone's work, not a lock's metadata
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
    record, evidence = judgement.record, judgement.evidence
    local = record.pid is not None and evidence.owner.state is not State.UNKNOWN and not hosts.canonical(record.host)
    return {
        "LOCK": path,
        "REASON": reason,
        "FORMAT": record.format or None,
        "OWNER_PID": judgement.holder or record.pid,
        "OWNER_HOST": machine.host_name() if local else record.host,
        "OWNER_STATE": evidence.owner.state,
        "AGE": None if evidence.age is None else f"{evidence.quiet:.3f}",
        "CONTENT": content_of(judgement),
    }


def as_json(outcome: Outcome) -> dict[str, object]:
    judgement = outcome.judgement
    record, age = (judgement.record, judgement.evidence.age) if judgement else (None, None)
    return {
        "path": outcome.path,
        "action": outcome.action,
        "reason": outcome.reason,
        "format": (record.format or None) if record else None,
        "pid": (judgement.holder or judgement.record.pid) if judgement else None,
        "host": record.host if record else None,
        "age": None if age is None else round(age, 3),
        "message": printable(why(outcome)),
    }
