"""Put the body of a shell function where it is called, and drop the functions that nothing calls."""

from __future__ import annotations

import re
from collections import Counter

from reaper.compat import NamedTuple
from reaper.cron.shell_syntax import Command

_MAX_DEPTH = 8  # functions that call functions
_ARGUMENT = re.compile(r"\$([1-9])|\$\{([1-9])(?![0-9])")


class _Function(NamedTuple):
    definition: list[Command]
    body: list[Command]  # with its braces


def function_named_by(command: Command) -> str:
    """Return the name of the function whose definition this command begins, or ""."""
    if command.first_word == "function":
        return "".join(command.words[1:2])
    if len(command.words) != 1 or command.then != "(":
        return ""
    is_an_array = "=" in command.words[0]  # as in `names=(a b)`
    return "" if is_an_array else command.words[0]


def changes_the_arguments(command: Command) -> bool:
    """Return whether $1 and its like may mean something else from here on, as they do in a function."""
    return bool(function_named_by(command)) or command.first_word == "shift" or command.words[:2] == ["set", "--"]


def with_functions_in_place(commands: list[Command]) -> list[Command]:
    """A function that is called several times, or only by a trap, stays where it is defined."""
    names = Counter(filter(None, map(function_named_by, commands)))
    if not names:
        return commands
    mentions = Counter(re.findall(r"[\w.:-]+", " ".join(word for command in commands for word in command.words)))
    calls: dict[str, list[Command]] = {name: [] for name in names}
    for command in commands:
        if _is_a_call(command) and command.first_word in calls:
            calls[command.first_word].append(command)
    kept = []
    moved: dict[str, _Function] = {}
    at = 0
    while at < len(commands):
        name = function_named_by(commands[at])
        function = _function_at(commands, at) if name else None
        if function is None:
            kept.append(commands[at])
            at += 1
            continue
        at += len(function.definition)
        if names[name] == 1 and len(calls[name]) == 1 and _can_be_moved(function, calls[name][0]):
            moved[name] = function
        elif mentions[name] > 1:  # a sourced library may have an unused function that takes a lock
            kept += function.definition
    for _ in range(_MAX_DEPTH):
        kept = [each for command in kept for each in _expanded(command, moved)]
    for name, function in moved.items():  # whose one call was in an unused function
        if mentions[name] > 2:
            kept += function.definition
    return kept


def _is_a_call(command: Command) -> bool:
    return command.then not in ("(", ")")  # which end a definition's name and a pattern of `case`


def _function_at(commands: list[Command], start: int) -> _Function | None:
    """Return None if its body is not in braces."""
    head = commands[start]
    if "{" in head.words:  # as in `function name { first command`
        opening = Command(["{"], head.words[head.words.index("{") + 1 :], head.redirects, head.then)
        body = [opening]
    else:
        body = []
    depth = len(body)
    for at in range(start + 1, len(commands)):
        command = commands[at]
        if not body and "{" not in command.keywords:
            if command.words:
                return None
            continue
        body.append(command)
        depth += command.keywords.count("{") + command.words.count("{") - command.keywords.count("}")
        if depth <= 0:
            return _Function(commands[start : at + 1], body)
    return None


def _can_be_moved(function: _Function, call: Command) -> bool:
    has_a_list = any(re.search(r"\$\{?(?:[@*]|\w+\[)", word) for word in call.words)
    if has_a_list and call.words[1:] != ['"$@"']:
        return False
    return not any(map(changes_the_arguments, function.body))


def _expanded(call: Command, moved: dict[str, _Function]) -> list[Command]:
    """Return the function's body in place of a call. Each argument becomes a variable of its own."""
    if not _is_a_call(call) or call.first_word not in moved:
        return [call]
    body = moved.pop(call.first_word).body
    prefix = re.sub(r"\W", "_", f"_argument_of_{call.first_word}_")
    assignments = [f"{prefix}0="]  # so its name can still speak of a lock
    if call.words[1:] != ['"$@"']:
        assignments += [f"{prefix}{number}={word}" for number, word in enumerate(call.words[1:10], 1)]
        body = [_with_arguments_renamed(command, prefix) for command in body]
    opening = Command(call.keywords, assignments, [], ";")
    closing = body[-1]._replace(redirects=body[-1].redirects + call.redirects, then=call.then)
    return [opening, *body[:-1], closing]


def _with_arguments_renamed(command: Command, prefix: str) -> Command:
    def variable_for(argument: re.Match[str]) -> str:
        return f"${{{prefix}{argument[1]}}}" if argument[1] else f"${{{prefix}{argument[2]}"

    words = [_ARGUMENT.sub(variable_for, word) for word in command.words]
    redirects = [each._replace(target=_ARGUMENT.sub(variable_for, each.target)) for each in command.redirects]
    return command._replace(words=words, redirects=redirects)
