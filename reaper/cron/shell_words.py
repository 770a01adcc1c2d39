"""Expand a shell word, if its value is certain without running anything. Otherwise the value is None."""

from __future__ import annotations

import os
import re
import shutil
from fnmatch import fnmatchcase
from typing import Optional

from reaper.cron import files, shell_syntax, tools

Value = Optional[str]
_MAX_LENGTH = 4096
_MAX_DEPTH = 8
_PLAIN = re.compile(r"[\w/.,:=+@%\[\]-]+")
_NAME = re.compile(r"[0-9]|\w+")
_PARAMETER = re.compile(r"(\w+)(?:(:?[-=]|##?|%%?)(.*))?", re.DOTALL)


class Scope:
    """The shell's variables, with which words are expanded."""

    def __init__(self, variables: dict[str, Value], knows_all: bool, directory: str | None = None) -> None:
        self.variables = variables
        self.directory = directory  # the working directory, for as long as that is certain
        self.knows_all = knows_all  # so a variable that is missing is unset
        self.may_be_unset: set[str] = set()  # since the line that sets it may not have run

    def value_of(self, word: str, depth: int = 0) -> Value:
        if len(word) > _MAX_LENGTH or depth > _MAX_DEPTH:
            return None
        if _PLAIN.fullmatch(word):
            return word
        if word == "~" or word.startswith("~/"):
            word = "${HOME}" + word[1:]
        value = ""
        at = 0
        is_quoted = False
        while at < len(word):
            part: Value = ""
            if word[at] == '"':
                is_quoted = not is_quoted
                at += 1
            else:
                part, at = self._part(word, at, is_quoted, depth)
            if part is None or len(value) > _MAX_LENGTH:
                return None
            value += part
        return value

    def _part(self, word: str, at: int, is_quoted: bool, depth: int) -> tuple[Value, int]:
        """Expand the escape, quoted text, substitution or plain text at `at`. Return its value and its end."""
        char = word[at]
        if char == "\\":
            escaped = word[at + 1 : at + 2]
            if is_quoted and escaped not in '$`"\\\n':
                return char + escaped, at + 2
            return escaped.strip("\n"), at + 2
        if char == "'" and not is_quoted:
            end = shell_syntax.end_of_group(word, at)
            return word[at + 1 : end - 1], end
        if char == "`" or word[at : at + 2] in ("$(", "${"):
            end = shell_syntax.end_of_group(word, at)
            inner = word[at + (1 if char == "`" else 2) : end - 1]
            if word.startswith("${", at):
                return self._parameter(inner, depth + 1), end
            return self._output_of(inner, depth + 1), end
        if char == "$":
            name = _NAME.match(word, at + 1)
            return (self.variables.get(name[0]), name.end()) if name else (None, at + 1)
        if plain := _PLAIN.match(word, at):
            return plain[0], plain.end()
        is_special = not is_quoted and (char in "*?{" or (char == "~" and at == 0))
        return (None if is_special else char), at + 1

    def _parameter(self, text: str, depth: int) -> Value:
        """Expand what stands between `${` and `}`."""
        found = _PARAMETER.fullmatch(text.replace("BASH_SOURCE[0]", "BASH_SOURCE"))
        if not found:
            return None
        name, operator, operand = found.groups()
        value = self.variables.get(name)
        if not operator:
            return value
        if operator[-1] in "-=":  # a default
            if name in self.may_be_unset:
                return None
            is_unset = self.knows_all and name not in self.variables
            if is_unset or (value == "" and operator[0] == ":"):
                return self.value_of(operand, depth)
            return value
        if value is None or not re.fullmatch(r"\*?[\w./-]*\*?", operand):
            return None
        return _trimmed(value, operator, operand)

    def _output_of(self, code: str, depth: int) -> Value:
        """Expand `$(code)`, for the few commands with which scripts build a path."""
        commands = []
        for command in shell_syntax.commands_in(code):
            values = [self.value_of(word, depth) for word in command.words]
            if None in values:
                return None
            words = [value for value in values if value and value != "--"]
            commands.append(words or [""])
        if not commands:
            return None
        program = os.path.basename(commands[0][0])
        arguments = commands[0][1:]
        rest = commands[1:]
        if program == "cd" and rest == [["pwd"]] and len(arguments) == 1:
            path = self._absolute(arguments[0])
            return path and os.path.normpath(path)
        return None if rest else self._output_of_program(program, arguments)

    def _absolute(self, path: str) -> Value:
        if path.startswith("/"):
            return path
        return self.directory and os.path.join(self.directory, path)

    def _output_of_program(self, program: str, arguments: list[str]) -> Value:
        if program == "hostname" or (program, arguments) == ("uname", ["-n"]):
            return _host_name(arguments if program == "hostname" else [])
        if [program, *arguments[:-1]] in (["which"], ["command", "-v"], ["type", "-p"], ["type", "-P"]):
            is_a_wrapper = arguments and arguments[-1] in tools.TOOLS  # only its name matters, and not where it is
            return shutil.which(arguments[-1]) if is_a_wrapper else None
        if program == "whoami" or (program, arguments) in (("id", ["-un"]), ("id", ["-nu"])):
            return self.variables.get("LOGNAME")
        if program == "readlink" and arguments[:1] in (["-f"], ["-e"], ["-m"]):
            program = "realpath"
            arguments = arguments[1:]
        if not arguments or arguments[0].startswith("-"):
            return None
        path, *more = arguments
        if program == "basename" and len(more) <= 1:
            return os.path.basename(path.rstrip("/")).removesuffix("".join(more))
        if program == "dirname" and not more:
            return os.path.dirname(path.rstrip("/")) or "."
        absolute = self._absolute(path)
        if program == "realpath" and not more and absolute and "\0" not in absolute:
            return os.path.realpath(absolute)
        return None


def _host_name(flags: list[str]) -> Value:
    name = os.uname().nodename
    if not flags:
        return name
    if flags in (["-s"], ["--short"]):
        return name.partition(".")[0]
    return _full_host_name(name) if flags in (["-f"], ["--fqdn"], ["--long"]) else None


def _full_host_name(name: str) -> Value:
    """It is known only if /etc/hosts decides it, since no name server is asked."""
    try:
        if not re.search(r"(?m)^hosts:\s+files\b", files.read("/etc/nsswitch.conf")):
            return None
        rows = [line.partition("#")[0].split() for line in files.read("/etc/hosts").splitlines()]
    except files.Unreadable:
        return None
    full_names = {row[1] for row in rows if name in row[1:]}
    return full_names.pop() if len(full_names) == 1 else None


def _trimmed(value: str, operator: str, pattern: str) -> str:
    """Cut `pattern` off the start (# and ##) or the end (% and %%). The doubled operator cuts the longest match."""
    cuts = range(len(value), -1, -1) if operator in ("##", "%") else range(len(value) + 1)
    if operator[0] == "#":
        return next((value[cut:] for cut in cuts if fnmatchcase(value[:cut], pattern)), value)
    return next((value[:cut] for cut in cuts if fnmatchcase(value[cut:], pattern)), value)
