"""Outcomes in words and in fields. A message gives the path, the finding and the next step."""

from reaper import hosts, machine
from reaper.findings import Action, Finding, Outcome
from reaper.lock import Misfit, Reason
from reaper.rules import COMMAND_LINE, Rule
from reaper.text import duration, excerpt, printable
from reaper.verdict import State, ttl_of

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


def owner_name(finding: Finding) -> str:
    record = finding.record
    if record.pid is None:
        return f"its owner on {record.host}" if record.host else "its owner"
    host = record.host or (machine.host_name() if finding.evidence.owner.state is not State.UNKNOWN else None)
    return f"{'creator' if record.by_creator else 'owner'} {record.pid}" + (f" on {host}" if host else "")


def line(outcome: Outcome) -> str:
    return printable(f"{outcome.action}  {outcome.path}  {why(outcome)}")


def why(outcome: Outcome) -> str:
    finding, reason = outcome.finding, outcome.reason
    if outcome.error or finding is None or reason in _REMOVAL:
        return outcome.error or _REMOVAL.get(reason, reason)
    if outcome.action is Action.KEPT:
        return _why_kept(finding, reason)
    return why_reaped(finding, reason)


def why_reaped(finding: Finding, reason: Reason) -> str:
    record, evidence = finding.record, finding.evidence
    quiet = duration(evidence.quiet)
    if reason is Reason.CLEARED:
        return "cleared by hand"
    if reason is Reason.REBOOTED and record.pid is None:
        return "it names no owner, and is from before the last reboot"
    if reason in _ENDINGS:
        return f"{owner_name(finding)} {_ENDINGS[reason]} (last sign of life {quiet} ago)"
    ttl = ttl_of(record, finding.rule)
    expired = f"no sign of life for {quiet}, past its ttl" + (f" of {duration(ttl)}" if ttl else "")
    if evidence.owner.state is State.ALIVE:
        keep = setting(finding.rule, "if_alive", "keep")
        return f"{expired}, although {owner_name(finding)} is still alive ({keep} prevents this)"
    return expired


def _why_kept(finding: Finding, reason: Reason) -> str:
    evidence, rule = finding.evidence, finding.rule
    wait = duration(finding.verdict.due or 0)
    match reason:
        case Reason.HELD:
            holder = f"process {finding.holder}" if finding.holder else "a process"
            return f"{holder} holds a kernel lock on it, which ends when that process does"
        case Reason.KERNEL_MANAGED:
            return "jobs flock this file, so it blocks nobody once its holder ends, and removing it is unsafe"
        case Reason.AMBIGUOUS:
            flock, marker = setting(rule, "format", "flock"), setting(rule, "format", "marker")
            return f"empty file: if jobs flock it, say {flock}; if its existence is the lock, {marker} and a ttl"
        case Reason.PROTECTED | Reason.UNRECOGNISED if isinstance(evidence.reading, Misfit):
            return f"{'never removed' if reason is Reason.PROTECTED else 'not read as a lock'}: {evidence.reading.why}"
        case Reason.TOO_YOUNG if evidence.revived:
            return f"something touched it after {owner_name(finding)} exited; it goes after {wait} more of quiet"
        case Reason.TOO_YOUNG:
            return f"it showed life within its min_age of {duration(rule.min_age)}; judged again in {wait}"
        case Reason.IN_USE:
            return evidence.in_use
        case Reason.SETTLING:
            return f"past its ttl, but after an outage or a clock jump its owner has {wait} more to show life"
        case Reason.OVERDUE:
            alive = evidence.owner.state is State.ALIVE
            spared = "is alive" if alive else "may be alive, and is left to its own host's reaper"
            return f"no sign of life for {duration(evidence.quiet)}, past its ttl, but {owner_name(finding)} {spared}"
        case Reason.PAUSED:
            return "stale, but a PAUSE file stops all reaping; remove that file to resume"
    return f"{_owner_state(finding)}{_outlook(finding)}"


def _owner_state(finding: Finding) -> str:
    owner, record = finding.evidence.owner, finding.record
    if owner.state is State.ALIVE:
        return f"{owner_name(finding)}: {owner.detail}" if owner.detail else f"{owner_name(finding)} is alive"
    if owner.reason is Reason.FOREIGN_HOST:
        hint = f" ({owner.detail})" if owner.detail else ""
        return f"{owner_name(finding)} is on another host, where only that host can check it{hint}"
    if record.pid is None:
        return "it names no owner"
    return f"cannot tell if {owner_name(finding)} is alive: {owner.detail}"


def _outlook(finding: Finding) -> str:
    evidence = finding.evidence
    if finding.verdict.due is not None:
        if evidence.age is not None and evidence.age < -2:
            return f"; its last sign of life lies {duration(-evidence.age)} in the future, so check the clocks"
        if evidence.owner.state is State.ALIVE and (finding.rule.if_alive == "keep" or finding.record.outlives_ttl):
            return ""
        return f"; expires in {duration(finding.verdict.due)} unless it shows life"
    if evidence.owner.state is State.ALIVE:
        return ""
    if evidence.age is None:
        return "; the file server's clock cannot be read, so it cannot expire"
    return f"; it stays until you set a time limit, such as {setting(finding.rule, 'ttl', '1h')}"


def content_of(finding: Finding, limit: int = MAX_LOGGED_CONTENT) -> str:
    snapshot = finding.snapshot
    if finding.record.format == "git":  # someone's work, not a lock's metadata
        return ""
    if snapshot.entries:
        return excerpt(
            b" ".join(b"%s=%s" % (n.encode(errors="replace"), e.content) for n, e in snapshot.entries), limit
        )
    return excerpt(snapshot.content, limit)


def fields(path: str, finding: Finding | None, reason: Reason) -> dict[str, object]:
    """For the journal."""
    if finding is None:
        return {"LOCK": path, "REASON": reason}
    record, evidence = finding.record, finding.evidence
    local = record.pid is not None and evidence.owner.state is not State.UNKNOWN and not hosts.canonical(record.host)
    return {
        "LOCK": path,
        "REASON": reason,
        "FORMAT": record.format or None,
        "OWNER_PID": finding.holder or record.pid,
        "OWNER_HOST": machine.host_name() if local else record.host,
        "OWNER_STATE": evidence.owner.state,
        "AGE": None if evidence.age is None else f"{evidence.quiet:.3f}",
        "CONTENT": content_of(finding),
    }


def as_json(outcome: Outcome) -> dict[str, object]:
    finding = outcome.finding
    record, age = (finding.record, finding.evidence.age) if finding else (None, None)
    return {
        "path": outcome.path,
        "action": outcome.action,
        "reason": outcome.reason,
        "format": (record.format or None) if record else None,
        "pid": (finding.holder or finding.record.pid) if finding else None,
        "host": record.host if record else None,
        "age": None if age is None else round(age, 3),
        "message": printable(why(outcome)),
    }
