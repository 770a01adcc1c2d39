"""What the admin asked for, as plain data."""

import re
from collections.abc import Callable
from fnmatch import translate
from functools import lru_cache
from typing import NamedTuple

COMMAND_LINE = "the command line"


class ConfigError(Exception):
    """The message names the file and, where there is one, the line and the key."""


class Rule(NamedTuple):
    match: tuple[str, ...] = ("*.lock", "*.pid", "*.lockdir", "*.lck", "LCK..*", "lock")
    exclude: tuple[str, ...] = ()
    depth: int = 1
    format: str = "auto"  # a format's name, or "regex:PATTERN"
    ttl: float | None = None
    ownerless_ttl: float | None = None
    if_alive: str = "reap"
    min_age: float = 0.0
    warn_after: float | None = None
    shared: bool | None = None  # None is "auto"
    owner: str = "content"
    dry_run: bool = False
    on_reap: tuple[str, ...] = ()
    on_reap_timeout: float = 30.0
    source: str = "the defaults"

    def excludes(self, name: str) -> bool:
        return bool(self.exclude and matcher(self.exclude)(name))

    def fits(self, name: str) -> bool:
        return matcher(self.match)(name) is not None and not (self.exclude and self.excludes(name))


class Watch(NamedTuple):
    path: str
    rules: tuple[Rule, ...]


class Config(NamedTuple):
    watches: tuple[Watch, ...] = ()
    interval: float = 30.0
    host_aliases: tuple[str, ...] = ()
    metrics_file: str | None = None
    file: str | None = None


@lru_cache(maxsize=4096)
def matcher(patterns: tuple[str, ...]) -> Callable[[str], object]:
    return re.compile("|".join(map(translate, patterns))).match
