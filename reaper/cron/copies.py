"""Count the copies of a cron job that are running now."""

from __future__ import annotations

import os
from collections.abc import Sequence

from reaper.cron import tools
from reaper.cron.guards import JobInspection
from reaper.cron.tables import CronJob
from reaper.linux import processes


class RunningCopies:
    """The command lines of all processes, read once."""

    def __init__(self) -> None:
        self._by_last_word: dict[str, list[tuple[int, list[str]]]] = {}
        for pid in processes.all_pids():
            if words := processes.command_of(pid):
                self._by_last_word.setdefault(os.path.basename(words[-1]), []).append((pid, words))

    def of(self, entry: CronJob, inspection: JobInspection) -> int:
        """Count the job's processes that have no other of them as an ancestor."""
        # cron's shell has the line as its argument, unless it has become the job's program.
        pids = set(self._pids_running(["-c", entry.for_the_shell]))
        if main := _main_program(inspection.programs):
            pids.update(self._pids_running(main))
        uid = inspection.user.uid
        if uid is not None:
            pids = {pid for pid in pids if uid in processes.status_numbers(pid, b"Uid")[:1]}
        return sum(pids.isdisjoint(processes.ancestors_of(pid)) for pid in pids)

    def _pids_running(self, wanted: Sequence[str]) -> list[int]:
        candidates = self._by_last_word.get(os.path.basename(wanted[-1]), ())
        return [pid for pid, words in candidates if _is_a_run_of(wanted, words)]


def _main_program(programs: list[list[str]]) -> list[str]:
    for words in programs:
        if os.path.basename(words[0]) not in tools.TAKE_NO_LOCK:
            return words
    return max(programs, key=len, default=[])


def _is_a_run_of(wanted: Sequence[str], words: list[str]) -> bool:
    """Return whether the command line `words` runs `wanted`. An editor that has the script open does not."""
    before = words[: -len(wanted)]
    program, *arguments = words[-len(wanted) :]
    if arguments != list(wanted[1:]) or os.path.basename(program) != os.path.basename(wanted[0]):
        return False
    if program.startswith("/") and wanted[0].startswith("/") and program != wanted[0]:
        return False
    starter = os.path.basename(before[0]) if before else "sh"
    return bool(tools.SHELL.fullmatch(starter) or tools.INTERPRETER.fullmatch(starter) or starter in tools.TOOLS)
