"""How many copies of a job run now."""

from __future__ import annotations

import os
from collections.abc import Sequence

from reaper.cron import tools
from reaper.cron.guards import Inspection
from reaper.cron.tables import Entry
from reaper.linux import processes


class Copies:
    def __init__(self) -> None:
        self._by_last_word: dict[str, list[tuple[int, list[str]]]] = {}
        for pid in processes.all_pids():
            if words := processes.command_of(pid):
                self._by_last_word.setdefault(os.path.basename(words[-1]), []).append((pid, words))

    def of(self, entry: Entry, inspection: Inspection) -> int:
        """cron's shell has the line as its argument, unless it has become the job's program."""
        pids = set(self._running(["-c", entry.for_the_shell]))
        if main := _main_program(inspection.programs):
            pids.update(self._running(main))
        pids = {pid for pid in pids if inspection.user.uid in (None, *processes.status_numbers(pid, b"Uid")[:1])}
        return sum(pids.isdisjoint(processes.ancestors_of(pid)) for pid in pids)

    def _running(self, wanted: Sequence[str]) -> list[int]:
        alike = self._by_last_word.get(os.path.basename(wanted[-1]), ())
        return [pid for pid, words in alike if _is_a_run_of(wanted, words)]


def _main_program(programs: list[list[str]]) -> list[str]:
    own = [words for words in programs if os.path.basename(words[0]) not in tools.TAKE_NO_LOCK]
    return own[0] if own else max(programs, key=len, default=[])


def _is_a_run_of(wanted: Sequence[str], words: list[str]) -> bool:
    """An editor that has the script open is none."""
    before, (program, *arguments) = words[: -len(wanted)], words[-len(wanted) :]
    if arguments != list(wanted[1:]) or os.path.basename(program) != os.path.basename(wanted[0]):
        return False
    if program.startswith("/") and wanted[0].startswith("/") and program != wanted[0]:
        return False
    starter = os.path.basename(before[0]) if before else "sh"
    return bool(tools.SHELL.fullmatch(starter) or tools.INTERPRETER.fullmatch(starter) or starter in tools.TOOLS)
