"""The flags that say what to watch (`-c FILE`, or `-w DIR` and a flag per config key), and the Config they give."""

from __future__ import annotations

import os
import resource
from argparse import SUPPRESS, Namespace
from collections.abc import Callable, Iterable
from typing import Any

from reaper.cli.parsing import Parser, explained
from reaper.config import ConfigError, paths
from reaper.config.keys import (
    COMMAND_KEYS,
    GLOBAL_KEYS,
    RULE_KEYS,
    Key,
    check_expectation,
    positive_duration,
    watch_path,
)
from reaper.model import COMMAND_LINE, DEFAULT_FILE, Config, Rule, Watch
from reaper.sweep.once import DEFAULT_TIMEOUT


def flag_of(key: str) -> str:
    return "--" + key.replace("_", "-").replace("aliases", "alias")


def path_of(text: str) -> str:
    if not text:
        raise ValueError("the path is empty")
    return watch_path(os.path.abspath(text))


def _command(text: str) -> list[str]:
    import shlex

    if words := shlex.split(text):
        return words
    raise ValueError("the command is empty")


def _parser_of(key: str, kind: Key) -> Callable[[str], Any]:
    """Return what reads a flag's value. Unlike in the file, a command is one string, and a path may be relative."""
    if key in COMMAND_KEYS:
        return _command
    if key == "metrics_file":
        return path_of
    return kind.parse


def add_to(parser: Parser, timeout: bool = True, lists_the_keys: bool = False) -> None:
    where = parser.add_argument_group("where to look").add_mutually_exclusive_group()
    where.add_argument("-c", "--config", metavar="FILE", help=f"the config file (default {DEFAULT_FILE})")
    where.add_argument(
        "-w", "--watch", metavar="DIR", action="append", type=explained(path_of), help="in place of a file; repeatable"
    )
    elsewhere = None if lists_the_keys else "such as --ttl 1h or --format marker; `reaper --once --help` lists them"
    keys = parser.add_argument_group("with -w, the keys of the config file", elsewhere)
    for key, kind in (RULE_KEYS | GLOBAL_KEYS).items():
        if key != "dry_run":
            keys.add_argument(
                flag_of(key),
                dest=key,
                metavar=kind.metavar,
                type=explained(_parser_of(key, kind)),
                action="append" if kind.many and key not in COMMAND_KEYS else "store",
                default=SUPPRESS,
                help=kind.help if lists_the_keys else SUPPRESS,
            )
    if timeout:
        parser.add_argument(
            "--timeout",
            metavar="DURATION",
            type=explained(positive_duration),
            default=DEFAULT_TIMEOUT,
            help="give up on a watch that does not answer for this long (default 30s)",
        )


def _given(args: Namespace, keys: Iterable[str]) -> dict[str, Any]:
    values = {key: getattr(args, key) for key in keys if key != "dry_run" and hasattr(args, key)}
    return {key: tuple(value) if isinstance(value, list) else value for key, value in values.items()}


def rule_of(args: Namespace) -> Rule:
    return Rule(source=COMMAND_LINE)._replace(**_given(args, RULE_KEYS))


def names_a_config(args: Namespace) -> bool:
    """Return whether there is a config to load: by `-w`, by `-c`, or in the default file."""
    if args.watch or args.config is not None:
        return True
    return os.path.lexists(DEFAULT_FILE) and not _given(args, RULE_KEYS)


def load(args: Namespace) -> Config:
    if args.watch:
        watches = tuple(Watch(path, (rule_of(args),)) for path in dict.fromkeys(args.watch))
        config = Config(watches, name=f"{sorted(args.watch)} {rule_of(args).match}")
        try:
            for path in args.watch:
                check_expectation(path, rule_of(args))
        except ValueError as error:
            raise ConfigError(f"--expect-every {error}") from None
    elif given := _given(args, RULE_KEYS):
        raise ConfigError(f"{flag_of(next(iter(given)))} needs -w DIR; with a config file, set the key there")
    elif not names_a_config(args):
        raise ConfigError(
            f"nothing to watch: there is no {DEFAULT_FILE}. Name a directory with -w DIR, or a file with -c FILE"
        )
    else:
        from reaper.config import files

        config = files.load(DEFAULT_FILE if args.config is None else args.config)
        config = config._replace(name=config.file or "")
    if getattr(args, "dry_run", False):
        dry = (Watch(path, tuple(rule._replace(dry_run=True) for rule in rules)) for path, rules, _ in config.watches)
        config = config._replace(watches=tuple(dry), dry_run=True)
    return config._replace(**_given(args, GLOBAL_KEYS))


def load_or_exit(parser: Parser, args: Namespace, needs_watches: bool = True) -> Config:
    """Return the config with the directories that its paths lead to now."""
    return paths.expanded(written_or_exit(parser, args, needs_watches), getattr(args, "timeout", DEFAULT_TIMEOUT))


def written_or_exit(parser: Parser, args: Namespace, needs_watches: bool = True) -> Config:
    """Return the config with its paths as they are written, and raise the limit on open files."""
    try:
        config = load(args)
    except ConfigError as error:
        parser.refuse(str(error))
    if needs_watches and not (config.watches or config.is_empty_on_purpose):
        parser.refuse(f"{config.file}: watch: nothing to watch; add a directory, like `watch: [/run/lock/myapp]`")
    # Each watch pins a batch of locks, and the daemon holds a descriptor per owner.
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    return config
