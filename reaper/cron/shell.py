"""Read shell code, on a crontab's line or in a script, for its guards and for the programs that it calls."""

from __future__ import annotations

import os
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence

from reaper.compat import NamedTuple, cached_property
from reaper.cron import tools
from reaper.cron.file_operations import FileAction, FileOperation, ScriptPath, lock_file_guards, path_from
from reaper.cron.files import MISSING, Unreadable
from reaper.cron.guard_kinds import JobGuard, mentions_a_lock
from reaper.cron.shell_functions import changes_the_arguments, with_functions_in_place
from reaper.cron.shell_syntax import Command, commands_in
from reaper.cron.shell_words import Scope, Value
from reaper.cron.tools import Word

ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)(\+?)=(.*)", re.DOTALL)
_DECLARES = ("export", "readonly", "local", "declare", "typeset")
_SETS_AT_RUN_TIME = ("read", "select", "getopts", "unset", "mapfile")
_GIVES_UP = {"exit", "return", "sleep", "die", "error", "fail", "fatal", "abort"}
_WRITES_A_NOTE = ("echo", "printf", "date", "hostname", ":", "true")
_TESTS_OF_EXISTENCE = ("-e", "-f", "-d", "-s", "-r", "-L", "-h")
_MAX_SOURCED = 10
_SOURCED_FILE = "_path_of_a_sourced_file"


class Environment(NamedTuple):
    """The variables and the working directory that a program starts with."""

    variables: tuple[tuple[str, Value], ...]
    directory: str | None
    knows_all: bool = True  # so a variable that is missing is unset

    def with_variables(self, variables: dict[str, Value]) -> Environment:
        return self._replace(variables=(*self.variables, *variables.items()))


class Launch(NamedTuple):
    """A program that the code starts, without the wrappers around it, such as `nice` or `flock`."""

    words: Sequence[Word]
    environment: Environment
    code: str | None = None  # for a shell, in place of a script
    is_guarded: bool = False  # by one of those wrappers
    follows: str = ""  # the operator before it, such as && or |
    is_in_the_background: bool = False


class ShellScript:
    """The guards in some shell code, and the programs that it starts. `read` gives the text of a sourced file.

    It goes over the commands three times: to put in the sourced files, to find the variables' values, and to see what
    each command does. `at` is the index of a command.
    """

    def __init__(self, code: str, environment: Environment, read: Callable[[str], str]) -> None:
        self.guards: list[JobGuard] = []
        self.launches: list[Launch] = []
        self.doubt = ""
        self._read = read
        self._directory = environment.directory
        self._scope = Scope(dict(environment.variables), environment.knows_all, environment.directory)
        self._files_sourced = 0
        self._operations: list[FileOperation] = []
        self._words: dict[str, Word] = {}
        self._noclobber = False
        self._open_cases = 0
        self._commands = with_functions_in_place(list(self._with_sourced_files(commands_in(code))))
        self._first_words = [command.first_word for command in self._commands]
        self._directory_changes = self._first_words.count("cd") + self._first_words.count("pushd")
        self.mentions_a_lock = mentions_a_lock(" ".join(word for command in self._commands for word in command.words))
        self._resolve_variables(environment)
        self._read_commands()

    def _read_commands(self) -> None:
        for at, command in enumerate(self._commands):
            self._open_cases -= command.keywords.count("esac")
            if command.first_word == "case":
                self._open_cases += 1
            if command.words or command.redirects:
                self._read_command(at, command)
        self.guards += lock_file_guards(self._operations, self.guards)

    def _with_sourced_files(self, commands: list[Command]) -> Iterator[Command]:
        for command in commands:
            yield command
            if command.first_word in ("cd", "pushd"):
                self._scope.directory = None
            for name, written in _assignments(command):
                self._scope.variables[name] = self._scope.value_of(written)
            if command.first_word in (".", "source") and command.words[1:]:
                yield from self._with_sourced_files(self._sourced_by(command.words[1]))

    def _sourced_by(self, word: str) -> list[Command]:
        path = self._scope.value_of(word)
        if path and "/" in path:  # or the shell looks for it on PATH
            path = path_from(word, path, self._scope.directory).value
        self._files_sourced += 1
        try:
            if not path or not path.startswith("/") or self._files_sourced > _MAX_SOURCED:
                raise Unreadable("cannot be followed")
            # There, BASH_SOURCE is not the script's path.
            return commands_in(self._read(path).replace("BASH_SOURCE", _SOURCED_FILE))
        except Unreadable as why:
            if str(why) == MISSING:
                return []
            self.doubt = f"it sources {(path or word)[:200]}, which {why}"
            return [Command([], ["eval"], [], ";")]  # it may set any variable

    def _resolve_variables(self, environment: Environment) -> None:
        """Give a variable a value only if it can have just one, since which branch runs is not known."""
        unsure = _variables_that_vary(self._commands)
        self._scope.variables = dict(environment.variables) | dict.fromkeys([*unsure, _SOURCED_FILE])
        self._scope.directory = environment.directory
        variables = self._scope.variables
        for command in self._commands:
            if command.first_word in ("cd", "pushd"):
                self._scope.directory = None
            if command.first_word == "eval":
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

    def _path(self, word: Word) -> ScriptPath:
        return self._path_in(self._directory, word)

    def _path_in(self, directory: str | None, word: Word) -> ScriptPath:
        """Return the path that `word` names. Within a `case` it is not known: a branch is usually for another job."""
        return path_from(word.written, None if self._open_cases else word.value, directory)

    def _note(self, action: FileAction, words: Sequence[Word]) -> None:
        self._operations += [
            FileOperation(action, self._path(word)) for word in words if not word.written.startswith("-")
        ]

    def _read_command(self, at: int, command: Command) -> None:
        written = list(command.words)
        settings = {}
        while written:
            found = ASSIGNMENT.fullmatch(written[0])
            if not found:
                break
            settings[found[1]] = self._scope.value_of(found[3])
            self._read_substitution(at, written.pop(0))
        words = list(map(self._word, written))
        if not words:
            self._read_output_redirects(command)
            return
        name, _ = tools.name_of(words)
        if name in _WRITES_A_NOTE:
            self._read_output_redirects(command)
        if name == "cd":
            is_the_only_one = self._directory_changes == 1 and words[1:] and not self._is_in_a_subshell(at)
            self._directory = self._path(words[-1]).value if is_the_only_one else None
        elif name == "pushd":
            self._directory = None
        elif name == "set":
            if any(re.fullmatch("noclobber|-[a-z]*C[a-z]*", word) for word in written):
                self._noclobber = True
        elif name == "trap" and words[1:]:
            self._read_trap(at, words[1])
        elif not self._read_file_command(at, name, words[1:]):
            variables = (*self._inherited_variables, *settings.items())
            environment = Environment(variables, self._directory, self._scope.knows_all)
            follows = self._commands[at - 1].then if at else ""
            self._read_launch(Launch(words, environment, follows=follows, is_in_the_background=command.then == "&"))

    def _is_in_a_subshell(self, at: int) -> bool:
        operators = [command.then for command in self._commands[:at]]
        return operators.count("(") > operators.count(")")

    def _read_substitution(self, at: int, text: str) -> None:
        """Take `$(cat FILE)` for a test of that file, if the script may then give up."""
        found = re.search(r"(?:\$\(|`)(?:cat +|< *)([^\s)`]+)", text)
        if found and self._may_give_up(at):
            self._note(FileAction.TEST, [self._word(found[1])])

    def _read_output_redirects(self, command: Command) -> None:
        writes_a_pid = any(self._a_pid.search(word) for word in command.words[1:] if "$" in word)
        targets = [
            self._word(redirect.target)
            for redirect in command.redirects
            if redirect.operator in (">", ">|") and redirect.fd in ("", "1")
        ]
        self._note(FileAction.WRITE_PID if writes_a_pid else FileAction.CREATE, targets)
        if self._noclobber:
            self._note(FileAction.CREATE_EXCLUSIVE, targets)

    def _read_trap(self, at: int, handler: Word) -> None:
        if handler.written[0] not in "'\"":
            return
        for command in commands_in(handler.written[1:-1]):
            if command.words:
                arguments = [self._word(word) for word in command.words[1:]]
                self._read_file_command(at, os.path.basename(command.first_word), arguments)

    def _read_file_command(self, at: int, name: str, arguments: list[Word]) -> bool:
        """Note what a command such as `test`, `mkdir` or `rm` does to files. Return False for any other command."""
        if name in ("[", "[[", "test"):
            if self._may_give_up(at):
                pairs = zip(arguments, arguments[1:])
                self._note(FileAction.TEST, [path for flag, path in pairs if flag.written in _TESTS_OF_EXISTENCE])
        elif name == "touch":
            self._note(FileAction.CREATE, arguments)
        elif name == "mkdir":
            is_exclusive = "p" not in _flags_among(arguments) and self._is_checked(at)
            self._note(FileAction.CREATE_EXCLUSIVE if is_exclusive else FileAction.CREATE, arguments)
        elif name == "ln" and "f" not in _flags_among(arguments) and self._is_checked(at):
            self._note(FileAction.CREATE_EXCLUSIVE, arguments[-1:])
            if any(self._a_pid.search(word.written) for word in arguments[:-1]):
                self._note(FileAction.WRITE_PID, arguments[-1:])
        elif name in ("rm", "rmdir", "unlink"):
            is_recursive = "r" in _flags_among(arguments).lower()
            self._note(FileAction.REMOVE_TREE if is_recursive else FileAction.REMOVE, arguments)
        elif name in ("kill", "ps"):
            self._read_substitution(at, " ".join(word.written for word in arguments))
        else:
            return False
        return True

    def _is_checked(self, at: int) -> bool:
        """Return whether the script acts on the command's exit status."""
        command = self._commands[at]
        if command.then in ("&&", "||") or {"if", "while", "until", "!"}.intersection(command.keywords):
            return True
        for later in self._commands[at + 1 : at + 5]:
            if later.keywords[:1] in (["then"], ["do"]) or any("$?" in word for word in later.words):
                return True
            ends_a_group = not later.words and later.keywords in ([], ["}"])  # whose status is the command's
            if not ends_a_group or later.then == "(":
                return False
            if later.then in ("&&", "||"):
                return True
        return False

    def _may_give_up(self, at: int) -> bool:
        """Return whether the script may stop soon after this test, or does the rest only if it fails."""
        command = self._commands[at]
        if "!" in command.keywords or "!" in command.words:
            return True
        return not _GIVES_UP.isdisjoint(self._first_words[at + 1 : at + 8])

    @cached_property
    def _a_pid(self) -> re.Pattern[str]:
        return _variables_with_a_pid(self._commands)

    @cached_property
    def _inherited_variables(self) -> tuple[tuple[str, Value], ...]:
        """What a started program gets. `export` is not followed, so any variable that this code sets is uncertain."""
        assigned = {name: None for command in self._commands for name, _ in _assignments(command)}
        variables = self._scope.variables | assigned
        return tuple(
            (name, value) for name, value in variables.items() if not (name.isdigit() or name == "BASH_SOURCE")
        )

    def _read_launch(self, launch: Launch) -> None:
        """Take off one wrapper after another, noting those that lock, down to the program that they start."""
        guards_before = len(self.guards)
        while launch.words:
            name, arguments = tools.name_of(launch.words)
            tool = tools.TOOLS.get(name) or tools.CHANGES_THE_ENVIRONMENT.get(name)
            if tool is None:
                self.launches.append(launch)
                return
            parsed = tools.parse_arguments(tool, arguments)
            if tool.guard:
                self._note_guard(name, tool, parsed, launch.environment)
            launch = launch._replace(words=parsed.command, is_guarded=len(self.guards) > guards_before)
            if name in tools.CHANGES_THE_ENVIRONMENT:
                words = [word for word in launch.words if not ASSIGNMENT.fullmatch(word.written)]
                launch = launch._replace(words=words, environment=Environment((), None, knows_all=False))
            if parsed.code:
                words = [Word("sh", "sh"), parsed.code]
                self.launches.append(launch._replace(words=words, code=parsed.code.value or ""))

    def _note_guard(self, name: str, tool: tools.Tool, parsed: tools.ToolArguments, environment: Environment) -> None:
        assert tool.guard
        options = parsed.options.keys()
        if name in ("flock", "dotlockfile") and options & {"-u", "--unlock", "-s", "--shared", "-t"}:
            return
        lock = parsed.options.get(tool.lock_option) or next(iter(parsed.operands), None)
        if tool.operands and not lock:
            return
        if name == "flock" and lock and not (parsed.command or parsed.code):
            lock = self._opened_as(lock)
        path = self._path_in(environment.directory, lock).value if lock else None
        if path and name == "lockfile-create" and not options & {"-l", "--lock-name"}:
            path += ".lock"
        guard = JobGuard(
            tool.guard,
            path,
            names_its_owner=bool(options & {"-p", "--use-pid"}),
            is_a_wrapper=bool(parsed.command or parsed.code) and name != "lockfile",  # which takes only more files
            has_slots="--slots" in options,
        )
        self.guards.append(guard)

    def _opened_as(self, fd: Word) -> Word | None:
        """Return the one file that the code opens as this descriptor, as in `exec 9>FILE` or `exec {fd}>FILE`."""
        names = {fd.value, "{" + fd.written.strip('"${}') + "}"}
        targets = {
            redirect.target
            for command in self._commands
            for redirect in command.redirects
            if redirect.fd in names and "&" not in redirect.operator
        }
        return self._word(targets.pop()) if len(targets) == 1 else None


def _flags_among(arguments: Sequence[Word]) -> str:
    return "".join(word.written for word in arguments if word.written.startswith("-"))


def _assignments(command: Command) -> Iterator[tuple[str, str]]:
    """Yield each variable that the command sets for the rest of the script, with its value as it is written."""
    first = command.first_word
    if first == ":":  # as in `: ${NAME:=default}`
        for default in re.finditer(r"\$\{(\w+):?=[^{}]*\}", " ".join(command.words)):
            yield default[1], default[0]
        return
    if first in _DECLARES:
        matches = [ASSIGNMENT.fullmatch(word) for word in command.words[1:]]
    elif "=" in first:
        matches = [ASSIGNMENT.fullmatch(word) for word in command.words]
        if not all(matches):  # they are only for the program that follows
            return
    else:
        return
    for assignment in filter(None, matches):
        name, appends, value = assignment.groups()
        yield name, "$$" if appends else value  # $$ is never known


def _variables_that_vary(commands: list[Command]) -> set[str]:
    """Return those that are assigned in two ways, or that get their value only when the script runs."""
    assignments = {assignment for command in commands for assignment in _assignments(command)}
    counts = Counter(name for name, _ in assignments)
    names = {name for name, count in counts.items() if count > 1}
    for command in commands:
        if command.first_word == "for":
            names.update(command.words[1:2])
        elif command.first_word in _SETS_AT_RUN_TIME:
            names.update(command.words[1:])
        if changes_the_arguments(command):
            names.update("123456789")
    return names


def _variables_with_a_pid(commands: list[Command]) -> re.Pattern[str]:
    """Return a pattern for `$$` and its like, and for each variable that is made from one, as after `ME=$$`."""
    names = ["BASHPID"]
    pattern = re.compile(r"\$\{?(?:[$!]|BASHPID)")
    for command in commands:
        for assignment in filter(None, map(ASSIGNMENT.fullmatch, command.words)):
            if pattern.search(assignment[3]) and "/" not in assignment[3] and len(names) < 20:
                names.append(assignment[1])
                pattern = re.compile(rf"\$\{{?(?:[$!]|(?:{'|'.join(names)})\b)")
    return pattern
