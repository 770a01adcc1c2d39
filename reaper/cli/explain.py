"""`reaper explain`: the evidence on one lock, the verdict, and the next step."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import closing, suppress

from reaper import journal
from reaper.cli import evidence, job_names, one_lock, options
from reaper.cli.parsing import Parser
from reaper.journal import reader
from reaper.linux.directory import Directory
from reaper.model import Action, Config, Judgement
from reaper.state.job_notes_writer import JobNotesWriter
from reaper.status import inspection, wording
from reaper.status.inspection import Hints, Inspector
from reaper.status.lock_status import LockStatus
from reaper.text import printable, shell_word

_EXAMPLES = """\
example:
  reaper explain /run/lock/myapp/import.lock"""


def parser() -> Parser:
    usage = "reaper explain LOCK [-c FILE | -w DIR ...]"
    parser = Parser("explain", usage, "Shows the evidence on one lock, the verdict and the next step.", _EXAMPLES)
    one_lock.add_to(parser)
    return parser


def main(arguments: list[str]) -> int:
    command = parser()
    args = command.parse_args(arguments)
    config, path = one_lock.config_and_path(command, args, is_for_a_change=False)
    hints = Hints(options.rule_of(args))
    path_in_its_watch = inspection.locate(config, *os.path.split(path), hints.rule).path
    history = _history({path, path_in_its_watch})
    try:
        inspected = Inspector(config, on_judged=_tell_the_other_commands).inspect(path, hints)
        if inspected.lock.error:
            raise OSError(inspected.lock.error)
        if inspected.lock.action is Action.ABSENT and not inspected.job:
            raise FileNotFoundError
    except OSError as error:
        evidence.show(history)
        if isinstance(error, FileNotFoundError) and (namesakes := _namesakes(config, path)):
            journal.complain(f"there is no {path}; did you mean {' or '.join(namesakes)}?")
            return 1
        return one_lock.complain(args.lock, error)
    job = inspected.job
    is_free = inspected.lock.action is Action.ABSENT
    rows = [("Lock", f"{path} is free")] if is_free else list(evidence.rows_of(inspected))
    if job:
        rows.append(("Job", job.why))
    if job and job.kind and (job.is_overdue or not inspected.lock.severity):
        rows += [("State", str(job.cause)), *history, ("Next", job.next_step.text)]
    elif is_free:
        rows += history
    else:
        rows += [("State", str(inspected.lock.cause)), *history, *_steps(inspected.lock)]
    evidence.show(rows)
    return 0


def _tell_the_other_commands(directory: Directory, judgement: Judgement) -> None:
    with closing(JobNotesWriter(directory)) as notes:
        notes.note(judgement)


def _namesakes(config: Config, missing: str) -> list[str]:
    """Return the watched locks and jobs of that name."""
    others = sorted(job_names.known_locks(config) - {missing})
    return [shell_word(path) for path in others if os.path.basename(path) == os.path.basename(missing)][:10]


def _steps(lock: LockStatus) -> Iterator[evidence.Row]:
    yield "Next", lock.next_step.text
    if lock.next_step.if_hung:
        yield "If hung", lock.next_step.if_hung
    elif lock.next_step.is_a_sweeps_task:
        yield "", "a sweep would remove it too, so see `systemctl status reaper`"


def _history(paths: set[str]) -> list[evidence.Row]:
    if not journal.is_reached():
        return []
    rows: list[evidence.Row] = []
    with suppress(OSError):
        for entry in reader.entries(*(f"REAPER_LOCK={printable(path)}" for path in paths), "--lines=5"):
            when = wording.moment(int(entry["__REALTIME_TIMESTAMP"]) / 1e6)
            message = entry.get("MESSAGE", "")
            line = f"{when} {message[:300]}" + "..." * (len(message) > 300)
            if uid := int(entry.get("_UID", 0)):
                line += f" [logged by {one_lock.user_name(uid)}]"
            rows.append(("" if rows else "History", line))
    return rows
