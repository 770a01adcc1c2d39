"""The one source of suggested rules, so that `setup`, `cron --suggest` and `scan --suggest` agree on each lock."""

from __future__ import annotations

import glob
import os
import re
from collections.abc import Iterable, Iterator, Sequence

from reaper.config import files
from reaper.cron import tables
from reaper.cron.guards import JobInspection
from reaper.model import Config
from reaper.scan import USUAL_PLACES
from reaper.scan.findings import FoundLock
from reaper.setup import config_text, found_rules
from reaper.setup.config_text import FLOCK, LeftOut, SuggestedRule
from reaper.setup.job_rules import Job, JobLocks, place_of
from reaper.setup.other_rules import OtherRules, only_while_it_exists
from reaper.text import pattern_for

_TEMPORARY_PLACES = ("/run/", "/tmp/", "/dev/shm/", "/var/tmp/")
_DATE = r"(?<=/)20[0-9]{2}-?[01][0-9]-?[0-3][0-9](?=/|$)"
_HEADER = """\
# Made by `reaper {0} --suggest`. It removes a lock only once its whole job is proven dead,
# and warns of the rest. Where keys are commented out, read the comment, and take the # away if it holds.
# Save it as /etc/reaper/reaper.d/{0}.yaml, then: reaper check && systemctl reload-or-restart reaper
# It leaves out what is watched already, so do not let it replace an earlier file."""


class Suggestion:
    """Collects rules. `earlier` has those that `reaper setup` wrote the last time."""

    def __init__(self, jobs: Iterable[Job], others: OtherRules, earlier: Sequence[SuggestedRule] = ()) -> None:
        self.left_out: list[LeftOut] = []
        self._rules: dict[tuple[str, str], SuggestedRule] = {}
        self._others = others
        self._earlier = earlier
        self._jobs = JobLocks(jobs)
        self._job_directories = {os.path.dirname(self._spelled(lock)) for lock in self._jobs.claims}
        self._known_to_end = {self._jobs.real_path(rule.lock) for rule in earlier if "expect_every" in rule.keys}

    @property
    def rules(self) -> list[SuggestedRule]:
        return list(self._rules.values())

    def text(self) -> Iterator[str]:
        return config_text.config(self.rules, self.left_out, self._others.count)

    def add_jobs(self) -> None:
        self.left_out += self._jobs.left_out
        self._jobs.inspect_in_advance()
        for lock in self._jobs.claims:
            self._add_job_lock(lock)

    def add_found(self, locks: Iterable[FoundLock]) -> None:
        for found in sorted(locks, key=lambda found: found.path):
            real = self._jobs.real_path(found.path)
            if real in self._jobs.claims:
                self._add_job_lock(real)
            elif why := self._why_left_out(found.path) or found_rules.why_left_out(found):
                self.left_out.append(LeftOut(found.path, why))
            else:
                directory, name = os.path.split(found.path)
                rule = found_rules.rule_for(found, self._path_for_found(directory))
                if self._others.tells_numbers_apart(directory):
                    rule = rule._replace(pattern=pattern_for(name))
                self._add(rule)

    def keep_what_was_found_earlier(self) -> None:
        """A scan sees only the locks that exist at that moment."""
        for rule in self._earlier:
            if rule.is_job_lock or not glob.glob(rule.path):
                continue
            if self._jobs.real_path(rule.lock) in self._jobs.claims or self._why_left_out(rule.lock):
                continue
            directory = os.path.dirname(rule.lock)
            if "*" in rule.pattern and self._others.tells_numbers_apart(directory):
                continue
            if rule.path in (pattern_for(directory), only_while_it_exists(directory)):
                rule = rule._replace(path=self._path_for_found(directory))
            now = self._rules.get((rule.path, rule.pattern))
            if now is None or FLOCK not in now.settings:  # the earlier rule stays, unless this scan saw a flock
                self._add(rule)

    def _add(self, rule: SuggestedRule) -> None:
        known = self._rules.get((rule.path, rule.pattern))
        if known is None or not known.is_job_lock:
            self._rules[rule.path, rule.pattern] = rule

    def _add_job_lock(self, real: str) -> None:
        lock = self._spelled(real)
        if why := self._others.why_left_out(lock):
            if LeftOut(lock, why) not in self.left_out:
                self.left_out.append(LeftOut(lock, why))
            return
        directory, name = os.path.split(lock)
        where = place_of(self._jobs.claims[real][0].entry)
        settings = self._jobs.settings_for(real, self._known_to_end)
        self._add(SuggestedRule(self._path_for(directory), pattern_for(name), where, settings, is_job_lock=True))

    def _why_left_out(self, path: str) -> str:
        if self._jobs.is_within_a_lock(self._jobs.real_path(path)):
            return "it is part of a job's lock directory, which must go as a whole"
        return self._others.why_left_out(path)

    def _spelled(self, real: str) -> str:
        """A link such as `current` may lead elsewhere tomorrow, so it stays. One such as /var/lock does not."""
        lock = self._jobs.claims[real][0].lock
        return real if lock.startswith(("/var/lock/", "/var/run/")) else lock

    def _path_for(self, directory: str) -> str:
        """Only a job's lasting directory is an alarm when it is missing. Any other may come and go."""
        is_job_directory = directory in self._job_directories and not directory.startswith(_TEMPORARY_PLACES)
        is_lasting = (is_job_directory or directory in USUAL_PLACES) and os.path.isdir(directory)
        if is_lasting or self._others.names_directory(directory):
            return pattern_for(directory)
        return only_while_it_exists(directory)

    def _path_for_found(self, directory: str) -> str:
        if re.search(_DATE, directory):
            return re.sub(_DATE, "20[0-9]*", pattern_for(directory))
        return self._path_for(directory)


def jobs_in(crontabs: tables.Crontabs) -> list[Job]:
    return [(entry, JobInspection(entry)) for entry in crontabs.active_jobs]


def for_cron(jobs: Iterable[Job], config: Config) -> list[str]:
    suggestion = Suggestion(jobs, _rules_of(config))
    suggestion.add_jobs()
    return [_HEADER.format("cron"), *suggestion.text()]


def for_scan(found: Sequence[FoundLock], config: Config) -> list[str]:
    """A lock that a cron job takes gets the rule of that job."""
    crontabs = tables.Crontabs()
    if found:
        crontabs.read([])
    suggestion = Suggestion(jobs_in(crontabs), _rules_of(config))
    suggestion.add_found(found)
    return [_HEADER.format("scan"), *suggestion.text()]


def _rules_of(config: Config) -> OtherRules:
    """Read its file again, since `config` has lost the wildcards. A pipe cannot be read twice."""
    return OtherRules(files.load(config.file) if config.file and os.path.isfile(config.file) else config)
