"""What to do about each lock that a scan found: a next step, and a config that is safe to apply as it is."""

from __future__ import annotations

import os
import shlex
from collections.abc import Iterable, Iterator

from reaper.discover.findings import BY_CONTENT, Found
from reaper.formats.fields import Leftover
from reaper.linux import processes
from reaper.linux.processes import Presence
from reaper.model import Judgement, Reason, State, Unrecognised
from reaper.report import attention, wording
from reaper.text import pattern_for, printable

MAX_RULES = 1000  # as in a config


def program_of(found: Found) -> str:
    judgement = found.outcome.judgement
    contents = judgement.contents if judgement else None
    library = contents.format if contents and contents.format in ("git", "filelock", "flufl", "qt") else ""
    command = os.path.basename((contents.command or "").partition(" ")[0]) if contents else ""
    return (found.program.name if found.program else "") or found.process or command or library


def next_step(found: Found) -> str:
    outcome, program = found.outcome, found.program
    judgement, path = outcome.judgement, shlex.quote(outcome.path)
    if judgement is None:
        return outcome.error
    if found.found_by == BY_CONTENT and judgement.verdict.reap:
        return f"only its content looks like a lock; if it is one, `reaper clear {path}`"
    if judgement.verdict.reap and judgement.evidence.owner.state is not State.ALIVE:
        takes_over = program and program.leftover is Leftover.TAKEN_OVER and outcome.reason is Reason.OWNER_EXITED
        return f"none: {program_of(found)} takes it over when it starts" if takes_over else f"`reaper clear {path}`"
    if isinstance(why := judgement.evidence.contents, Unrecognised) and outcome.reason is Reason.PROTECTED:
        if program and program.unlock and program.leftover is Leftover.BLOCKS:
            return f"if {program.name} is not running, `{program.unlock}`"
        return f"it is {why.why}"
    if outcome.reason is Reason.KERNEL_MANAGED:
        return "none: it blocks nobody"
    if not (attention.is_long_held(judgement) or attention.never_goes(judgement) or judgement.verdict.is_stale):
        return f"none: {wording.why(outcome)}"
    if found.likely_pid:
        runs = "is not running" if processes.look(found.likely_pid).presence is Presence.EXITED else "is running"
        return f"its name may give the PID {found.likely_pid}, which {runs}; see `reaper explain {path}`"
    return f"`reaper explain {path}`"


def suggestion(all_found: Iterable[Found]) -> Iterator[str]:
    """The lines of a config."""
    rules: dict[tuple[str, str], dict[str, str]] = {}  # by directory and format: each pattern, and why
    left_out = []
    for found in sorted(all_found, key=lambda found: found.outcome.path):
        judgement = found.outcome.judgement
        why = _why_left_out(found, judgement) if judgement else found.outcome.error
        key = os.path.dirname(found.outcome.path), judgement.rule.format if judgement else ""
        if judgement is None or why or (key not in rules and len(rules) >= MAX_RULES):
            left_out.append(f"{found.outcome.path}: {why or f'a config takes {MAX_RULES} rules at most'}")
        else:
            rules.setdefault(key, {})[_pattern(found, judgement)] = (
                program_of(found) or f"format {judgement.contents.format}"
            )
    yield "# Made by `reaper scan --suggest`. These rules remove a lock only once its whole job is proven dead."
    yield "# Save it as /etc/reaper/reaper.d/scan.yaml, then: reaper check && systemctl reload-or-restart reaper"
    yield "# It has only the locks that exist now and are not watched yet, so do not let it replace an earlier file."
    yield "watch:" if rules else "watch: []"
    for (directory, declared), patterns in rules.items():
        yield f"  - path: {_quoted(directory)}"
        yield "    match:"
        yield from (f"      - {_quoted(pattern)}  # {printable(what)}" for pattern, what in patterns.items())
        if declared != "auto":
            yield f"    format: {declared}"
        yield "    if_alive: keep  # also past a time limit that the lock itself records"
    if left_out:
        yield from ("", "# Left out:")
        yield from (f"# {printable(line)}" for line in left_out)


def _why_left_out(found: Found, judgement: Judgement) -> str:
    reason, contents, owner = judgement.verdict.reason, judgement.contents, judgement.evidence.owner
    if found.is_watched:
        return "it is watched already"
    if reason is Reason.PROTECTED:
        return wording.why(found.outcome)
    if reason is Reason.KERNEL_MANAGED or (reason is Reason.HELD and contents.format != "qt"):
        return "it carries a kernel lock, which cannot go stale"
    if found.found_by == BY_CONTENT:
        return "only its content looks like a lock; if it is one, add it"
    if judgement.rule.format not in ("auto", "git") and not attention.never_goes(judgement):
        return ""
    if not contents.pid or contents.or_else or (owner.state is State.UNKNOWN and not owner.live_pid):
        return "nothing can prove that it is dead; it needs a ttl above its job's longest run, which only you know"
    return ""


def _pattern(found: Found, judgement: Judgement) -> str:
    """The next lock of such a program has another name."""
    if found.program and found.program.name in ("unison", "rclone", "filelock"):
        return found.program.names[0].rpartition("/")[2]
    return pattern_for(judgement.name)


def _quoted(text: str) -> str:
    """YAML reads Python's escapes alike."""
    return '"{}"'.format(text.encode("unicode_escape").decode().replace('"', '\\"'))
