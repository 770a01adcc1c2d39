"""What a shell word comes to, if that is certain without running anything. Otherwise it is None."""

from __future__ import annotations

import os
import re
from fnmatch import fnmatchcase
from typing import Optional

from reaper.cron import shell_syntax

Value = Optional[str]
_LONGEST = 4096
_DEEPEST = 8
_PLAIN = re.compile(r"[\w/.,:=+@%\[\]-]+")
_NAME = re.compile(r"[0-9]|\w+")
_PARAMETER = re.compile(r"(\w+)(?:(:?[-=]|##?|%%?)(.*))?", re.DOTALL)


class Scope:
    def __init__(self, variables: dict[str, Value], knows_all: bool) -> None:
        self.variables = variables
        self.knows_all = knows_all  # so a variable that is missing is unset
        self.may_be_unset: set[str] = set()  # since the line that sets it may not have run

    def value_of(self, word: str, depth: int = 0) -> Value:
        if len(word) > _LONGEST or depth > _DEEPEST:
            return None
        if _PLAIN.fullmatch(word):
            return word
        if word == "~" or word.startswith("~/"):
            word = "${HOME}" + word[1:]
        value, at, is_quoted = "", 0, False
        while at < len(word):
            part: Value
            if word[at] == '"':
                part, at, is_quoted = "", at + 1, not is_quoted
            else:
                part, at = self._part(word, at, is_quoted, depth)
            if part is None or len(value) > _LONGEST:
                return None
            value += part
        return value

    def _part(self, word: str, at: int, is_quoted: bool, depth: int) -> tuple[Value, int]:
        char = word[at]
        if char == "\\":
            escaped = word[at + 1 : at + 2]
            is_kept = is_quoted and escaped not in '$`"\\\n'
            return (char + escaped if is_kept else escaped.strip("\n")), at + 2
        if char == "'" and not is_quoted:
            end = shell_syntax.end_of_group(word, at)
            return word[at + 1 : end - 1], end
        if char == "`" or word[at : at + 2] in ("$(", "${"):
            end = shell_syntax.end_of_group(word, at)
            inner = word[at + (1 if char == "`" else 2) : end - 1]
            return (self._parameter if word[at : at + 2] == "${" else self._output_of)(inner, depth + 1), end
        if char == "$":
            name = _NAME.match(word, at + 1)
            return (self.variables.get(name[0]), name.end()) if name else (None, at + 1)
        if plain := _PLAIN.match(word, at):
            return plain[0], plain.end()
        is_special = not is_quoted and (char in "*?{" or (char, at) == ("~", 0))
        return (None if is_special else char), at + 1

    def _parameter(self, text: str, depth: int) -> Value:
        found = _PARAMETER.fullmatch(text.replace("BASH_SOURCE[0]", "BASH_SOURCE"))
        if not found:
            return None
        name, operator, operand = found.groups()
        value = self.variables.get(name)
        if not operator:
            return value
        if operator[-1] in "-=":
            if name in self.may_be_unset:
                return None
            is_unset = self.knows_all and name not in self.variables
            return self.value_of(operand, depth) if is_unset or (value == "" and operator[0] == ":") else value
        return (
            None
            if value is None or not re.fullmatch(r"\*?[\w./-]*\*?", operand)
            else _trimmed(value, operator, operand)
        )

    def _output_of(self, code: str, depth: int) -> Value:
        commands = [[self.value_of(word, depth) for word in each.words] for each in shell_syntax.commands_in(code)]
        if not commands or any(None in words for words in commands):
            return None
        (program, *arguments), *rest = ([word for word in words if word and word != "--"] or [""] for words in commands)
        program = os.path.basename(program)
        if program == "cd" and rest == [["pwd"]] and len(arguments) == 1 and arguments[0].startswith("/"):
            return os.path.normpath(arguments[0])
        return None if rest else self._answer_of(program, arguments)

    def _answer_of(self, program: str, arguments: list[str]) -> Value:
        if program == "whoami" or (program, arguments) in (("id", ["-un"]), ("id", ["-nu"])):
            return self.variables.get("LOGNAME")
        if (program, arguments[:1]) == ("readlink", ["-f"]):
            program, arguments = "realpath", arguments[1:]
        if not arguments or arguments[0].startswith("-"):
            return None
        path, *more = arguments
        if program == "basename" and len(more) <= 1:
            return os.path.basename(path.rstrip("/")).removesuffix("".join(more))
        if program == "dirname" and not more:
            return os.path.dirname(path.rstrip("/")) or "."
        return os.path.realpath(path) if program == "realpath" and not more and path.startswith("/") else None


def _trimmed(value: str, operator: str, pattern: str) -> str:
    cuts = range(len(value), -1, -1) if operator in ("##", "%") else range(len(value) + 1)
    if operator[0] == "#":
        return next((value[cut:] for cut in cuts if fnmatchcase(value[:cut], pattern)), value)
    return next((value[:cut] for cut in cuts if fnmatchcase(value[cut:], pattern)), value)
