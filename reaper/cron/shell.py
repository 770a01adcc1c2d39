"""Read shell code, on a crontab's line or in a script, for its guards and for the programs that it calls."""

from __future__ import annotations

import os
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from reaper.compat import cached_property
from reaper.cron import signs, tools
from reaper.cron.files import MISSING, Unreadable
from reaper.cron.shell_syntax import Command, commands_in, function_named_by, without_unused_functions
from reaper.cron.shell_words import Scope, Value
from reaper.cron.signs import Act, Deed, Guard, Path
from reaper.cron.tools import Word

_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)(\+?)=(.*)", re.DOTALL)
_DECLARES = ("export", "readonly", "local", "declare", "typeset")
_SETS_AT_RUN_TIME = ("read", "for", "select", "getopts", "unset", "mapfile")
_GIVES_UP = ("exit", "return", "sleep", "die", "error", "fail", "fatal", "abort")
_WRITES_A_NOTE = (None, "echo", "printf", "date", "hostname", ":", "true")
_MOST_SOURCED = 10


class Scene(NamedTuple):
    """What a program starts with."""

    variables: tuple[tuple[str, Value], ...]
    directory: str | None
    knows_all: bool = True


class Launch(NamedTuple):
    words: Sequence[Word]
    scene: Scene
    code: str | None = None  # for a shell, in place of a script


class Reading:
    def __init__(self, code: str, scene: Scene, read: Callable[[str], str]) -> None:
        self.guards: list[Guard] = []
        self.launches: list[Launch] = []
        self.doubt = ""
        self._read, self._directory, self._sourced = read, scene.directory, 0
        self._scope = Scope(dict(scene.variables), scene.knows_all)
        self._commands = without_unused_functions(list(self._with_sourced_files(commands_in(code))))
        self.mentions_a_lock = signs.mentions_a_lock(" ".join(word for each in self._commands for word in each.words))
        self._settle_the_variables(scene)
        self._deeds: list[Deed] = []
        self._words: dict[str, Word] = {}
        self._clobbers = True
        self._moves = sum(command.words[:1] in (["cd"], ["pushd"]) for command in self._commands)
        self._open_cases = 0
        for at, command in enumerate(self._commands):
            self._open_cases -= command.keywords.count("esac")
            if command.words[:1] == ["case"]:
                self._open_cases += 1
            if command.words or command.redirects:
                self._read_command(at, command)
        taken = {guard.lock for guard in self.guards}
        self.guards += [guard for guard in signs.lock_files(self._deeds) if guard.lock not in taken]

    def _with_sourced_files(self, commands: list[Command]) -> Iterator[Command]:
        for command in commands:
            yield command
            for name, written in _assignments(command):
                self._scope.variables[name] = self._scope.value_of(written)
            if command.words[:1] in (["."], ["source"]) and command.words[1:]:
                yield from self._with_sourced_files(self._sourced_by(command.words[1]))

    def _sourced_by(self, word: str) -> list[Command]:
        path, self._sourced = self._scope.value_of(word), self._sourced + 1
        try:
            if not path or not path.startswith("/") or self._sourced > _MOST_SOURCED:
                raise Unreadable("cannot be followed")
            return commands_in(self._read(path))
        except Unreadable as why:
            if str(why) == MISSING:
                return []
            self.doubt = f"it sources {(path or word)[:200]}, which {why}"
            return [Command([], ["eval"], [], ";")]  # it may set any variable

    def _settle_the_variables(self, scene: Scene) -> None:
        """Which branch runs is not known, so a variable counts only if it can have just one value."""
        variables = self._scope.variables = dict(scene.variables)
        spellings = Counter(name for name, _ in {pair for each in self._commands for pair in _assignments(each)})
        unsure = {name for name, count in spellings.items() if count > 1}
        for command in self._commands:
            if command.words[:1] and command.words[0] in _SETS_AT_RUN_TIME:
                unsure.update(command.words[1:2] if command.words[0] == "for" else command.words[1:])
            if _changes_the_arguments(command):
                unsure.update("123456789")
        variables |= dict.fromkeys(unsure)
        for command in self._commands:
            if command.words[:1] == ["eval"]:
                self._scope.knows_all = False
                variables |= {name: None for name in variables if name not in ("0", "BASH_SOURCE")}
            for name, written in _assignments(command):
                value = self._scope.value_of(written)
                is_overridden = variables.get(name) not in (None, value)  # perhaps only if it is not set
                variables[name] = None if name in unsure or is_overridden else value
                self._scope.may_be_unset.add(name)

    def _word(self, written: str) -> Word:
        if written not in self._words:
            self._words[written] = Word(written, self._scope.value_of(written))
        return self._words[written]

    def _path(self, word: Word) -> Path:
        return self._path_in(self._directory, word)

    def _path_in(self, directory: str | None, word: Word) -> Path:
        """A branch of a `case` is usually for other arguments, and so for another job."""
        return signs.path_from(word.written, None if self._open_cases else word.value, directory)

    def _note(self, act: Act, words: Sequence[Word]) -> None:
        self._deeds += [Deed(act, self._path(word)) for word in words if not word.written.startswith("-")]

    def _read_command(self, at: int, command: Command) -> None:
        written = list(command.words)
        settings = {}
        while written and (found := _ASSIGNMENT.fullmatch(written[0])):
            settings[found[1]] = self._scope.value_of(found[3])
            self._read_substitution(at, written.pop(0))
        words = list(map(self._word, written))
        name = tools.name_of(words)[0] if words else None
        if name in _WRITES_A_NOTE:
            self._read_writing(command)
        if name == "cd":
            is_the_only_one = self._moves == 1 and words[1:] and not self._is_in_a_subshell(at)
            self._directory = self._path(words[-1]).value if is_the_only_one else None
        elif name == "pushd":
            self._directory = None
        elif name == "set":
            self._clobbers &= not any(re.fullmatch("noclobber|-[a-z]*C[a-z]*", word) for word in written)
        elif name == "trap" and words[1:]:
            self._read_trap(at, words[1])
        elif name is not None and not self._read_file_command(at, name, words[1:]):
            self._read_launch(words, self._scene(settings))

    def _is_in_a_subshell(self, at: int) -> bool:
        operators = [command.then for command in self._commands[:at]]
        return operators.count("(") > operators.count(")")

    def _read_substitution(self, at: int, assignment: str) -> None:
        if found := re.search(r"(?:\$\(|`)(?:cat +|< *)([^\s)`]+)", assignment):
            self._note(Act.TEST, [self._word(found[1])] if self._may_give_up(at) else [])

    def _read_writing(self, command: Command) -> None:
        is_signed = any(re.search(r"\$\{?(?:[$!]|BASHPID)", word) for word in command.words[1:])
        targets = [
            self._word(each.target)
            for each in command.redirects
            if each.operator in (">", ">|") and each.fd in ("", "1")
        ]
        self._note(Act.SIGN if is_signed else Act.MAKE, targets)
        self._note(Act.TAKE, [] if self._clobbers else targets)

    def _read_trap(self, at: int, action: Word) -> None:
        for command in commands_in(action.written[1:-1] if action.written[0] in "'\"" else ""):
            if command.words:
                self._read_file_command(
                    at, os.path.basename(command.words[0]), list(map(self._word, command.words[1:]))
                )

    def _read_file_command(self, at: int, name: str, arguments: list[Word]) -> bool:
        """Returns whether it is one."""
        flags = "".join(word.written for word in arguments if word.written.startswith("-"))
        if name in ("[", "[[", "test"):
            pairs = zip(arguments, arguments[1:])
            asked = [path for flag, path in pairs if re.fullmatch("-[efdsrLh]", flag.written)]
            self._note(Act.TEST, asked if self._may_give_up(at) else [])
        elif name == "touch":
            self._note(Act.MAKE, arguments)
        elif name == "mkdir":
            self._note(Act.TAKE if "p" not in flags and self._is_checked(at) else Act.MAKE, arguments)
        elif name == "ln" and "f" not in flags and self._is_checked(at):
            self._note(Act.TAKE, arguments[-1:])
            self._note(Act.SIGN, arguments[-1:] if any("$$" in word.written for word in arguments[:-1]) else [])
        elif name in ("rm", "rmdir", "unlink"):
            self._note(Act.PURGE if "r" in flags.lower() else Act.REMOVE, arguments)
        elif name in ("kill", "ps"):
            self._read_substitution(at, " ".join(word.written for word in arguments))
        else:
            return False
        return True

    def _is_checked(self, at: int) -> bool:
        command = self._commands[at]
        return command.then in ("&&", "||") or bool({"if", "while", "until", "!"}.intersection(command.keywords))

    def _may_give_up(self, at: int) -> bool:
        """Soon after, or by doing all the rest only on that condition."""
        command, soon = self._commands[at], self._commands[at + 1 : at + 8]
        return "!" in (*command.keywords, *command.words) or any(
            each.words[0] in _GIVES_UP for each in soon if each.words
        )

    def _scene(self, settings: dict[str, Value]) -> Scene:
        return Scene(self._passed_on + tuple(settings.items()), self._directory, self._scope.knows_all)

    @cached_property
    def _passed_on(self) -> tuple[tuple[str, Value], ...]:
        """Whether a variable was exported is not followed, so any that this code has set is uncertain below it."""
        variables = self._scope.variables | {name: None for each in self._commands for name, _ in _assignments(each)}
        return tuple(
            (name, value) for name, value in variables.items() if not (name.isdigit() or name == "BASH_SOURCE")
        )

    def _read_launch(self, words: Sequence[Word], scene: Scene) -> None:
        while words:
            name, arguments = tools.name_of(words)
            tool = tools.TOOLS.get(name) or tools.CHANGES_THE_SCENE.get(name)
            if tool is None:
                self.launches.append(Launch(words, scene))
                return
            call = tools.call_of(tool._replace(operands=1) if name == "su" else tool, arguments)
            if tool.guard:
                self._note_guard(name, tool, call, scene)
            words = call.command
            if name in tools.CHANGES_THE_SCENE:
                scene = Scene((), None, knows_all=False)
                words = [word for word in words if not _ASSIGNMENT.fullmatch(word.written)]
            if call.code:
                self.launches.append(Launch([Word("sh", "sh"), call.code], scene, call.code.value or ""))

    def _note_guard(self, name: str, tool: tools.Tool, call: tools.Call, scene: Scene) -> None:
        assert tool.guard
        options = call.options.keys()
        if name in ("flock", "dotlockfile") and options & {"-u", "--unlock", "-s", "--shared", "-t"}:
            return
        lock = call.options.get(tool.lock_option) or next(iter(call.operands), None)
        if tool.operands and not lock:
            return
        if name == "flock" and lock and not (call.command or call.code):
            lock = self._opened_as(lock)
        path = self._path_in(scene.directory, lock).value if lock else None
        if path and name == "lockfile-create" and not options & {"-l", "--lock-name"}:
            path += ".lock"
        self.guards.append(Guard(tool.guard, path, names_its_owner=bool(options & {"-p", "--use-pid"})))

    def _opened_as(self, fd: Word) -> Word | None:
        names = {fd.value, "{" + fd.written.strip('"${}') + "}"}
        targets = {
            each.target
            for command in self._commands
            for each in command.redirects
            if each.fd in names and "&" not in each.operator
        }
        return self._word(targets.pop()) if len(targets) == 1 else None


def _assignments(command: Command) -> Iterator[tuple[str, str]]:
    if not command.words or ("=" not in command.words[0] and command.words[0] not in (*_DECLARES, ":")):
        return
    is_declared = command.words[0] in _DECLARES
    found = [_ASSIGNMENT.fullmatch(word) for word in command.words[is_declared:]]
    if is_declared or all(found):
        yield from ((each[1], "$$" if each[2] else each[3]) for each in found if each)  # $$ is never known
    elif command.words[0] == ":":
        yield from ((each[1], each[0]) for each in re.finditer(r"\$\{(\w+):?=[^{}]*\}", " ".join(command.words)))


def _changes_the_arguments(command: Command) -> bool:
    """A function has arguments of its own."""
    return bool(function_named_by(command)) or command.words[:1] == ["shift"] or command.words[:2] == ["set", "--"]
