"""The keys that would have a lock freed after a crash, where its rule cannot do that."""

from __future__ import annotations

from reaper import formats
from reaper.compat import NamedTuple
from reaper.formats.generic import directory
from reaper.linux import machine
from reaper.model import Contents, FileKind, Judgement, OwnerState, Reason
from reaper.status import appearance, time_limits

_SHORT_RUNS = "no run of its job takes a day"
_HAS_A_DAEMON = "reaper.service watches it"
_A_DAY = {"ttl": "1d", "if_alive": "keep"}


class FreeingRule(NamedTuple):
    condition: str
    keys: dict[str, str]


BY_ITS_CREATOR = FreeingRule(f"if {_HAS_A_DAEMON}", {"owner": "creator"})


def for_lock(judgement: Judgement) -> FreeingRule | None:
    evidence = judgement.evidence
    contents = judgement.contents
    if evidence.owner.is_a_worker:
        return FreeingRule("if no request takes an hour", {"ttl": "1h", "if_alive": "reap"})
    if not (time_limits.is_never_freed(judgement) or _is_undecided(judgement)):
        return None
    if judgement.verdict.reason in (Reason.PROTECTED, Reason.HELD) or appearance.is_plainly_no_lock(judgement):
        return None
    likely = appearance.likely_format(judgement)
    if "git" in (likely, contents.format):
        keys = {"format": "git", "ttl": "10m"}
        if evidence.is_shared:
            return FreeingRule("if only this host runs git there", {**keys, "shared": "false"})
        return FreeingRule("and waits for any git that is at work", keys)
    if likely not in ("", "marker"):
        return _declared(judgement, likely)
    if contents.pid and not contents.job_state:
        return _for_an_owner_out_of_sight(judgement)
    if contents.format and formats.TABLE[contents.format].runs_as:
        return None
    return _for_a_lock_without_an_owner(judgement)


def _is_undecided(judgement: Judgement) -> bool:
    verdict = judgement.verdict
    if verdict.due is not None:
        return False
    if verdict.reason is Reason.FOREIGN_HOST:
        return time_limits.is_kept_by_a_guess(judgement)
    return verdict.reason is Reason.OWNER_UNKNOWN


def _declared(judgement: Judgement, likely: str) -> FreeingRule:
    if formats.TABLE[likely].runs_as:
        return FreeingRule(f"if {likely} runs under its own name", {"format": likely})
    if judgement.snapshot.kind is FileKind.FILE and not judgement.snapshot.content.strip(b"\0 \n"):
        return FreeingRule("since a crash can leave it empty", {"format": likely, "ownerless_ttl": "1m"})
    names_its_owner = "if it is a lock that names its owner"
    if judgement.contents.pid == 1:
        return FreeingRule(f"{names_its_owner}, and {_all_jobs_are_in_sight()}", {"format": likely, "shared": "false"})
    return FreeingRule(names_its_owner, {"format": likely})


def _for_an_owner_out_of_sight(judgement: Judgement) -> FreeingRule | None:
    evidence = judgement.evidence
    host = judgement.contents.host or ""
    if evidence.owner.state is not OwnerState.UNKNOWN:
        return None
    if evidence.is_shared:
        return FreeingRule(f"if {_SHORT_RUNS}", _A_DAY)
    if evidence.owner.reason is Reason.FOREIGN_HOST and ("." in host or machine.in_container()):
        # `keep` would spare it for good where its PID cannot be ruled out here.
        return FreeingRule(f"if {_SHORT_RUNS}", {**_A_DAY, "if_alive": "reap" if evidence.owner.host_up else "keep"})
    if judgement.rule.shared is False:
        return None
    return FreeingRule(f"if {_all_jobs_are_in_sight()}", {"shared": "false"})


def _all_jobs_are_in_sight() -> str:
    """What `shared: false` promises."""
    if machine.in_container():
        return "all its jobs run in this very container"
    return "all its jobs run on this host, in containers or not"


def _for_a_lock_without_an_owner(judgement: Judgement) -> FreeingRule | None:
    has_a_pid_file = any(directory.role_of(name) == "pid" for name, _ in judgement.snapshot.entries)
    if judgement.contents.format == "dir" and has_a_pid_file:
        return FreeingRule("if its job writes its PID at once", {"ownerless_ttl": "1m"})
    if not isinstance(formats.recognise(judgement.name, judgement.snapshot, "marker"), Contents):
        return None
    is_a_lock = judgement.contents.format and not judgement.contents.may_be_no_lock
    exists = [] if is_a_lock else ["its existence is the lock"]
    if judgement.evidence.is_shared or judgement.rule.owner == "creator" or judgement.evidence.owner.has_ended:
        return FreeingRule("if " + " and ".join([*exists, _SHORT_RUNS]), {"format": "marker", **_A_DAY})
    return FreeingRule("if " + " and ".join([*exists, _HAS_A_DAEMON]), BY_ITS_CREATOR.keys)
