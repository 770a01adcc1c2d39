"""What `scan` and `cron` share: they need no config, and use one if there is one."""

from __future__ import annotations

import os
from argparse import Namespace

from reaper import journal
from reaper.cli.parsing import Parser
from reaper.config import ConfigError, paths
from reaper.model import DEFAULT_FILE, Config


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
