"""Read the YAML config and its drop-ins.

Only PyYAML's node tree is used. Its own typing would read `1:30` as 90 and `no` as False, let a repeated key win in
silence, and forget line numbers.
"""

from __future__ import annotations

import os
import stat
from collections.abc import Callable, Iterable
from typing import Any

import yaml
from yaml import MappingNode, Node, ScalarNode, SequenceNode

from reaper import formats
from reaper.config import MAX_BYTES, MAX_RULES, ConfigError
from reaper.config.keys import (
    COMMAND_KEYS,
    FALLBACK,
    FALLBACK_KEY,
    GLOBAL_KEYS,
    RULE_KEYS,
    Key,
    check_expectation,
    suggest,
    watch_path,
)
from reaper.model import Config, Rule, Watch

MAX_VALUES = 50_000  # with aliases expanded
DROP_INS = "reaper.d"
_TOP_LEVEL_KEYS = (*GLOBAL_KEYS, "watch", "defaults", FALLBACK)
_NOT_SET = ("",)  # told from `on_problem: []`, which turns the fallback off
_NO_DEFAULTS = Rule(on_problem=_NOT_SET)

_SYNTAX_HINTS = {
    "alias": 'a pattern that starts with * needs quotes, like "*.lock"',
    "'\\t'": "indent with spaces, not tabs",
    "escape": "put a regex in single quotes",
}


def load(file: str, without: str = "") -> Config:
    """Read FILE and the drop-ins beside it, except the one at `without`. A drop-in may also be given alone."""
    directory = os.path.dirname(file)
    if os.path.basename(os.path.abspath(directory)) == DROP_INS:
        settings, rules = _ConfigFile(file).read(drop_in=True)
    else:
        main = _ConfigFile(file)
        settings, rules = main.read(drop_in=False)
        for drop_in in _drop_ins(os.path.join(directory, DROP_INS)):
            if drop_in == without:
                continue
            its_settings, added = _ConfigFile(drop_in, file, main.defaults).read(drop_in=True)
            rules += added
            if FALLBACK in its_settings:
                settings.setdefault(FALLBACK, its_settings[FALLBACK])
    if len(rules) > MAX_RULES:
        raise ConfigError(f"{file}: watch: {len(rules)} rules are more than the limit of {MAX_RULES}")
    fallback = settings.pop(FALLBACK, ())
    by_path: dict[str, list[Rule]] = {}
    for path, rule in rules:
        if rule.on_problem is _NOT_SET:
            rule = rule._replace(on_problem=fallback)
        by_path.setdefault(path, []).append(rule)
    watches = tuple(Watch(path, tuple(found)) for path, found in by_path.items())
    return Config(watches, file=os.path.abspath(file), **settings)


def _drop_ins(directory: str) -> list[str]:
    try:
        names = sorted(os.listdir(directory))
    except FileNotFoundError:
        return []
    except OSError as error:
        raise ConfigError(f"{directory}: {error.strerror}") from None
    wanted = (name for name in names if name.lower().endswith((".yaml", ".yml")) and not name.startswith("."))
    return [os.path.join(directory, name) for name in wanted]


class _ConfigFile:
    """One YAML file. A drop-in that is read along with the main file gets that file's path and its `defaults`."""

    def __init__(self, path: str, main_file: str | None = None, defaults: Rule = _NO_DEFAULTS) -> None:
        self._path = path
        self._main_file = main_file
        self.defaults = defaults
        self._values_read = 0

    def read(self, drop_in: bool) -> tuple[dict[str, Any], list[tuple[str, Rule]]]:
        """Return the global settings, and each rule with its path."""
        root = self._compose()
        if root is None or _is_blank(root):
            return {}, []
        nodes = self._mapping(root, _TOP_LEVEL_KEYS, "the file must hold keys such as `watch:`")
        fallback = nodes.pop(FALLBACK, None)
        watch = nodes.pop("watch", None)
        defaults = nodes.pop("defaults", None)
        if defaults is not None and not _is_blank(defaults):
            self.defaults = self._rule_with(self._mapping(defaults, RULE_KEYS, "`defaults` takes keys, such as `ttl:`"))
        for key, node in nodes.items():
            if drop_in:
                raise self._error(node, key, "a drop-in only adds watches; set this in the main file")
        settings = {key: self._value(node, key, GLOBAL_KEYS[key]) for key, node in nodes.items()}
        if fallback is not None:
            settings[FALLBACK] = self._value(fallback, FALLBACK, FALLBACK_KEY)
        if watch is None or _is_blank(watch):
            return settings, []
        if not _items(watch):
            settings["is_empty_on_purpose"] = True
        return settings, [self._checked_rule(node) for node in _items(watch)]

    def _compose(self) -> Node | None:
        try:
            self._check_ownership(os.path.dirname(self._path), os.stat(os.path.dirname(self._path) or "."))
            self._check_ownership(self._path, os.lstat(self._path))
            with open(self._path, "rb") as stream:
                self._check_ownership(self._path, os.fstat(stream.fileno()))
                data = stream.read(MAX_BYTES + 1)
            if len(data) > MAX_BYTES:
                raise ConfigError(f"{self._path}: larger than the limit of {MAX_BYTES // 1024} KiB")
            root: Node | None = yaml.compose(data, Loader=yaml.BaseLoader)
        except OSError as error:
            raise ConfigError(f"{self._path}: {error.strerror}") from None
        except yaml.MarkedYAMLError as error:
            what = ", ".join(filter(None, [error.context, error.problem]))
            hints = "".join(f"; {hint}" for symptom, hint in _SYNTAX_HINTS.items() if symptom in what)
            line = error.problem_mark.line + 1 if error.problem_mark else 1
            raise ConfigError(f"{self._path}:{line}: not valid YAML: {what}{hints}") from None
        except (yaml.YAMLError, ValueError, OverflowError) as error:
            raise ConfigError(f"{self._path}: not text: {str(error).splitlines()[0]}; save it as UTF-8") from None
        except RecursionError:
            raise ConfigError(f"{self._path}: nested too deeply") from None
        return root

    def _check_ownership(self, path: str, info: os.stat_result) -> None:
        """Refuse a drop-in that others could write.

        The admin named only the main file, but a drop-in can run commands and remove files as root too.
        """
        if not self._main_file or os.geteuid() != 0:
            return
        if info.st_uid not in (0, os.stat(self._main_file).st_uid):
            raise ConfigError(
                f"{path}: it belongs to uid {info.st_uid}, who could then act as root; use `chown -h root`"
            )
        if info.st_mode & stat.S_IWOTH and not (info.st_mode & stat.S_ISVTX or stat.S_ISLNK(info.st_mode)):
            raise ConfigError(f"{path}: anyone can write to it, and could then act as root; use `chmod o-w`")

    def _checked_rule(self, node: Node) -> tuple[str, Rule]:
        path, rule = self._rule(node)
        try:
            check_expectation(path, rule)
        except ValueError as error:
            raise self._error(node, "expect_every", str(error)) from None
        return path, rule

    def _rule(self, node: Node) -> tuple[str, Rule]:
        source = f"{self._path}:{node.start_mark.line + 1}"
        if isinstance(node, ScalarNode):
            return self._scalar(node, "watch", watch_path), self.defaults._replace(source=source)
        nodes = self._mapping(node, ["path", *RULE_KEYS], "a watch is a path, or keys that start with `path:`")
        if "path" not in nodes:
            raise self._error(node, "path", "missing; each watch needs one, like `- path: /run/lock/myapp`")
        path = self._scalar(nodes.pop("path"), "path", watch_path)
        return path, self._rule_with(nodes)._replace(source=source)

    def _rule_with(self, nodes: dict[str, Node]) -> Rule:
        values = {key: self._value(value, key, RULE_KEYS[key]) for key, value in nodes.items()}
        if values.get("match") == ():
            raise self._error(nodes["match"], "match", "an empty list matches nothing; leave it out for the default")
        return self.defaults._replace(**values)

    def _mapping(self, node: Node, valid: Iterable[str], expected: str, merging: bool = False) -> dict[str, Node]:
        if not isinstance(node, MappingNode):
            raise self._error(node, "", expected)
        merged: dict[str, Node] = {}
        own: dict[str, Node] = {}
        for key_node, value in node.value:
            key = self._scalar(key_node, "", str).strip().lower().replace("-", "_")
            if key == "<<" and not merging:
                merged = self._mapping(value, valid, "`<<` takes one alias", merging=True) | merged
            elif key in own:
                raise self._error(key_node, key, f"already set on line {own[key].start_mark.line + 1}; keep one")
            elif key in valid:
                own[key] = value
            elif key in RULE_KEYS or key == "path":
                raise self._error(key_node, key, "belongs to one watch; indent it under `watch:` and `- path:`")
            elif key in GLOBAL_KEYS or key in ("defaults", FALLBACK):
                raise self._error(key_node, key, "belongs at the top level, not in a watch")
            else:
                raise self._error(key_node, key[:60], f"unknown key; {suggest(key, valid)}")
        return merged | own

    def _value(self, node: Node, key: str, kind: Key) -> Any:
        if key == "format" and isinstance(node, MappingNode) and node.value:
            pattern = self._mapping(node, ["regex"], "").get("regex", node)
            return self._scalar(pattern, "regex", lambda text: kind.parse(formats.REGEX + text))
        if key in (*COMMAND_KEYS, FALLBACK) and isinstance(node, ScalarNode) and " " in node.value:
            raise self._error(node, key, "takes a list and uses no shell, like [/usr/bin/logger, -t, locks]")
        if kind.many:
            return tuple(self._scalar(item, key, kind.parse) for item in _items(node))
        return self._scalar(node, key, kind.parse)

    def _scalar(self, node: Node, key: str, parse: Callable[[str], Any]) -> Any:
        self._values_read += 1
        if self._values_read > MAX_VALUES:
            raise self._error(node, key, f"more than the limit of {MAX_VALUES} values, with aliases expanded")
        if not isinstance(node, ScalarNode):
            raise self._error(node, key, "takes a single value, not a list or keys")
        if _is_blank(node):
            raise self._error(node, key, "has no value; give one or leave the key out")
        try:
            if b"\0" in os.fsencode(node.value):
                raise ValueError("holds a NUL character")
            return parse(node.value)
        except ValueError as error:
            raise self._error(node, key, str(error)) from None

    def _error(self, node: Node, key: str, problem: str) -> ConfigError:
        return ConfigError(": ".join(filter(None, [f"{self._path}:{node.start_mark.line + 1}", key, problem])))


def _is_blank(node: Node) -> bool:
    return isinstance(node, ScalarNode) and not node.style and node.value in ("", "~", "null")


def _items(node: Node) -> list[Node]:
    return list(node.value) if isinstance(node, SequenceNode) else [node]
