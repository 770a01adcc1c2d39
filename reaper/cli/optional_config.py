"""What `scan` and `cron` share: they need no config, and use one if there is one."""

from __future__ import annotations

import os
import time
from argparse import Namespace
from contextlib import suppress

from reaper import journal
from reaper.cli.parsing import Parser
from reaper.config import ConfigError, paths
from reaper.expected_runs import JobRecord, job_records, watched_jobs
from reaper.linux.directory import Directory
from reaper.model import DEFAULT_FILE, Config, Rule
from reaper.scan.findings import RuleInWatch
from reaper.watches import rules


def config_of(command: Parser, args: Namespace) -> Config:
    if args.config is None and not os.path.lexists(DEFAULT_FILE):
        return Config()
    from reaper.config import files

    try:
        return paths.expanded(files.load(args.config or DEFAULT_FILE), paths.PLAIN_PATIENCE)
    except ConfigError as error:
        if args.config is not None:
            command.refuse(str(error))
        journal.complain(f"going on without the config: {error}")
        return Config()


def rule_for(config: Config, directory: str, name: str) -> RuleInWatch | None:
    located = rules.locate(config, directory, name, Rule()) if config.watches else None
    if located is None or located.uncovered:
        return None
    parents = located.relative.split("/")[:-1]
    reaching = located.watch.rules
    for depth, parent in enumerate(parents, 1):
        reaching = rules.rules_below(reaching, depth, parent)
    rule = rules.rule_for(reaching, name)
    return RuleInWatch(rule, located.watch, os.path.join(located.watch.path, *parents)) if rule else None


def rules_in(config: Config) -> int:
    return sum(len(watch.rules) for watch in config.watches)


def record_of(lock: str) -> JobRecord | None:
    """That of `reaper run`."""
    with suppress(OSError), Directory.open(os.path.dirname(lock)) as directory:
        return job_records.read(directory, os.path.basename(lock), time.time(), None)
    return None


def expected_in(config: Config) -> list[JobRecord]:
    return [job for watch in config.watches for job in watched_jobs.of(watch)]
