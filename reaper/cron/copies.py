"""Count the copies of a cron job that are running now."""

from __future__ import annotations

import os
from collections.abc import Sequence

from reaper.compat import NamedTuple
from reaper.cron import tools
from reaper.cron.guards import JobInspection
from reaper.cron.jobs import CronJob
from reaper.linux import processes


class Copies(NamedTuple):
    running: int
    of_its_line: list[int]  # the PIDs of cron's shells
    of_its_programs: list[int]  # with those that run one of its programs, which another job may also do


class RunningCopies:
    """The command lines of all processes, read once."""

    def __init__(self) -> None:
        self._by_last_word: dict[str, list[tuple[int, list[str]]]] = {}
        for pid in processes.all_pids():
            if words := processes.command_of(pid):
                self._by_last_word.setdefault(os.path.basename(words[-1]), []).append((pid, words))

    def of(self, entry: CronJob, inspection: JobInspection) -> Copies:
        uid = inspection.user.uid
        # cron's shell has the line as its argument, unless it has become the job's program.
        shells = self._pids_running(["-c", entry.for_the_shell])
        runs = [_topmost(shells + self._pids_running(words), uid) for words in working_programs(inspection.programs)]
        of_its_line = _topmost(shells, uid)
        of_its_programs = max([of_its_line, *runs], key=len)
        in_the_background = [words for words in inspection.background_programs if _does_work(words)]
        is_at_work = any(_topmost(self._pids_running(words), uid) for words in in_the_background)
        return Copies(len(of_its_programs) or int(is_at_work), of_its_line, of_its_programs)

    def _pids_running(self, wanted: Sequence[str]) -> list[int]:
        candidates = self._by_last_word.get(os.path.basename(wanted[-1]), ())
        return [pid for pid, words in candidates if _is_a_run_of(wanted, words)]


def _topmost(pids: list[int], uid: int | None) -> list[int]:
    """Return those of the user's processes that have no other of them as an ancestor."""
    own = {pid for pid in pids if uid is None or uid in processes.status_numbers(pid, b"Uid")[:1]}
    return sorted(pid for pid in own if own.isdisjoint(processes.ancestors_of(pid)))


def _does_work(words: list[str]) -> bool:
    return os.path.basename(words[0]) not in tools.DO_NO_WORK


def working_programs(programs: list[list[str]]) -> list[list[str]]:
    """Return those by which a copy of the job can be told from other processes."""
    working = [words for words in programs if _does_work(words)]
    special = [words for words in working if os.path.basename(words[0]) not in tools.TAKE_NO_LOCK]
    return special or sorted(working or programs, key=len)[-1:]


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
