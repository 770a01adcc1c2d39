"""The rules that the config has already. A suggested rule must not take a lock away from any of them."""

from __future__ import annotations

import os
import re
from fnmatch import fnmatchcase

from reaper.config import paths
from reaper.model import Config, Rule
from reaper.text import pattern_for
from reaper.watches import rules

WATCHED_ALREADY = "it is watched already"


class OtherRules:
    def __init__(self, written: Config) -> None:
        self.config = paths.expanded(written, paths.PLAIN_PATIENCE)
        self.count = sum(len(watch.rules) for watch in written.watches)
        self._paths = {watch.path for watch in written.watches}
        self._with_numbers = {watch.path for watch in self.config.watches if any(map(_has_a_number, watch.rules))}
        self._wildcards = [watch for watch in written.watches if paths.has_wildcard(watch.path)]

    def names_directory(self, directory: str) -> bool:
        return pattern_for(directory) in self._paths

    def tells_numbers_apart(self, directory: str) -> bool:
        """Return whether a rule may cover or exclude `job1.lock` there, and not `job2.lock`."""
        if not self._with_numbers:
            return False
        reaching, _ = rules.reaching(self.config, [directory])
        return not self._with_numbers.isdisjoint(reaching)

    def why_left_out(self, lock: str) -> str:
        """Return why the lock must get no new rule, or ""."""
        directory, name = os.path.split(lock)
        located = rules.locate(self.config, directory, name, Rule())
        if not located.why_unwatched:
            return WATCHED_ALREADY
        if located.rule.is_excluded:
            return "the config excludes it"
        if self.names_directory(directory):
            return ""
        for watch in self._wildcards:
            fits = watch.path.count("/") == directory.count("/") and fnmatchcase(directory, watch.path)
            if fits and watch.path != only_while_it_exists(directory):  # a directory's own rule replaces a wildcard's
                return f"a rule for it would replace that of {watch.rules[0].source}; add its name there"
        return ""


def _has_a_number(rule: Rule) -> bool:
    return any(re.search(r"[0-9?]", pattern) for pattern in (*rule.match, *rule.exclude))


def only_while_it_exists(directory: str) -> str:
    """Return a wildcard that fits this directory alone, as `/run/ap[p]`. Its absence then raises no alarm."""
    parent, name = os.path.split(directory)
    letters = [at for at, char in enumerate(name) if char.isalnum()]
    if not letters:
        return pattern_for(directory)
    last = letters[-1]
    return os.path.join(pattern_for(parent), f"{pattern_for(name[:last])}[{name[last]}]{pattern_for(name[last + 1 :])}")
