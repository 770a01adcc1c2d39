"""Take a job's name in place of the path of its lock."""

from __future__ import annotations

import os
from collections.abc import Iterable

from reaper import journal
from reaper.cli.parsing import Parser
from reaper.config.paths import has_wildcard
from reaper.model import Config
from reaper.runs import job_name
from reaper.sweep.once import SweepOnce
from reaper.sweep.walk import Access
from reaper.text import printable, shell_word

_PATIENCE = 5.0
_MOST_LISTED = 20


def path_for(
    command: Parser, config: Config, word: str, is_for_a_change: bool, in_the_journal: Iterable[str] = ()
) -> str:
    """Return the absolute path that the word stands for. If it fits several locks, list them and exit.

    For a change, any file of that name in this directory may be meant too, although it is more likely the job's script.
    """
    here = os.path.abspath(word)
    if "/" in word or word in ("", ".", ".."):
        return here
    fitting = {
        path for path in (*known_locks(config), *in_the_journal) if word in (job_name(path), os.path.basename(path))
    }
    if any(os.path.realpath(path) == os.path.realpath(here) for path in fitting) or not fitting:
        return here
    if is_for_a_change and os.path.lexists(here):
        fitting.add(here)
    if len(fitting) > 1:
        journal.complain(f"{word} could be any of these, so nothing was done; give the path:")
        command.exit(1, "".join(f"    {printable(shell_word(path))}\n" for path in sorted(fitting)[:_MOST_LISTED]))
    return fitting.pop()


def known_locks(config: Config) -> set[str]:
    """Those that are there, those of the jobs that are known, and those that a rule names."""
    once = SweepOnce(config, Access.READ, _PATIENCE)
    paths = {lock.path for _, locks in once.run() for lock in locks}
    paths |= {job.path for watch in once.watches.values() for job in watch.jobs}
    for watch in config.watches:
        names = [rule.match[0] for rule in watch.rules if len(rule.match) == 1 and not has_wildcard(rule.match[0])]
        paths |= {os.path.join(watch.path, name) for name in names}
    return paths
