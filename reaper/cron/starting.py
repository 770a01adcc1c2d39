"""Find why a job cannot start. Only a fault that is certain counts, so only the start of its line is looked at.

That is the first pipeline, after any `cd`, `sleep` or assignment. A later command may depend on a test, or on what an
earlier one has made.
"""

from __future__ import annotations

import os
import re
import stat
from collections.abc import Sequence
from functools import cache

from reaper.cron import files, installed, tools
from reaper.cron.file_operations import path_from
from reaper.cron.guards import code_of, environment_of
from reaper.cron.jobs import CronJob, Fault
from reaper.cron.shell import ASSIGNMENT
from reaper.cron.shell_syntax import Command, commands_in
from reaper.cron.shell_words import Scope
from reaper.cron.tools import Word
from reaper.text import shell_word

_MAX_DEPTH = 3  # of `sh -c` within `sh -c`
_MAX_WORDS = 200
_PLAIN_SHELLS = ("sh", "dash", "bash")  # another may read a file that sets PATH
_BUILT_IN_NAMES = (
    ". : [ [[ alias bg bind break builtin caller case cd command compgen continue coproc declare dirs disown echo "
    "enable eval exec exit export false fg for function getopts hash help history jobs kill let local logout mapfile "
    "popd printf pushd pwd read readarray readonly return select set shift shopt source test time times trap true type "
    "typeset ulimit umask unalias unset wait"
)
_BUILT_INS = frozenset(_BUILT_IN_NAMES.split())
_NOT_PLAIN_FILES = ("/dev/", "/proc/", "/run/user/")  # a shell or the job's session may provide them


def why_it_cannot_start(entry: CronJob) -> Fault | None:
    user = files.user(entry.user)
    if user.uid is None:  # the crontab is another host's
        return None
    environment = environment_of(entry)
    variables = dict(environment.variables)
    if entry.line:
        variables.setdefault("PATH", installed.cron().default_path)
        if fault := _fault_before_the_shell(entry, variables["SHELL"] or "", variables["HOME"] or ""):
            return fault
    if "BASH_ENV" in variables or not entry.has_all_settings:
        return None
    scope = Scope(variables, knows_all=False, directory=environment.directory)
    return _Start(user, scope, 0).fault_of_code(code_of(entry), variables["SHELL"] or "")


def _fault_before_the_shell(entry: CronJob, shell: str, home: str) -> Fault | None:
    if shell.startswith("/") and files.is_missing(shell):
        return Fault(f"its SHELL, {shell}, does not exist")
    if installed.cron().is_cronie and home.startswith("/") and files.is_missing(home):
        return Fault(f"its home, {home}, does not exist; put HOME=/ above its line")
    code = entry.for_the_shell
    if entry.written_parts[1]:
        is_left_open = any(not command.then for command in commands_in(code))
        if is_left_open or re.search(r"\bdate\s+(?:-\S+\s+)*\+$", code):
            return Fault("cron ends its command at the first %; write each % as \\%")
    elif entry.ends_in_crlf and re.fullmatch(r"[\w./-]+|[^#;&|]*>&[0-9]", code):
        return Fault("its line has a Windows line end (CRLF)", f"sed -i 's/\\r$//' {shell_word(entry.file)}")
    return None


class _Start:
    """Follows one shell from its start, with its variables and its working directory in `scope`."""

    def __init__(self, user: files.User, scope: Scope, depth: int) -> None:
        self._user = user
        self._scope = scope
        self._depth = depth

    def fault_of_code(self, code: str, shell: str) -> Fault | None:
        if os.path.basename(shell) not in _PLAIN_SHELLS or self._depth > _MAX_DEPTH:
            return None
        commands = commands_in(code)
        for at, command in enumerate(commands):
            if command.keywords or command.then in ("(", ")", "") or len(command.words) > _MAX_WORDS:
                return None
            if fault := self._fault_of_command(command, shell):
                return None if _works_all_the_same(commands[at:]) else fault
            if command.then != "|" and not self._prepare(command):
                return None
        return None

    def _prepare(self, command: Command) -> bool:
        """Follow a command that only prepares the work. Return False for any other."""
        if command.then not in ("&&", ";", "\n"):
            return False
        if command.first_word == "cd":
            self._scope.directory = self._directory_of_cd(command)
            return self._scope.directory is not None
        words = command.words[1:] if command.first_word == "export" else command.words
        if all(map(ASSIGNMENT.fullmatch, words)):
            self._assign(words)
            return not any(re.search(r"\$\(|`", word) for word in words)
        return command.first_word in ("sleep", "umask", "ulimit")

    def _assign(self, words: Sequence[str]) -> None:
        for found in filter(None, map(ASSIGNMENT.fullmatch, words)):
            name, appends, written = found.groups()
            self._scope.variables[name] = None if appends else self._scope.value_of(written)

    def _directory_of_cd(self, command: Command) -> str | None:
        if len(command.words) != 2 or command.words[1].startswith("-") or "CDPATH" in self._scope.variables:
            return None
        return self._path(self._word(command.words[1]))

    def _word(self, written: str) -> Word:
        value = self._scope.value_of(written)
        may_be_split = value and "$" in written and re.search(r"[\s*?]", value) and not written.startswith("'")
        return Word(written, None if may_be_split or "[" in written else value)

    def _path(self, word: Word) -> str | None:
        path = path_from(word.written, word.value, self._scope.directory).value
        return None if path is None or path.startswith(_NOT_PLAIN_FILES) else path

    def _fault_of_command(self, command: Command, shell: str) -> Fault | None:
        is_dash = os.path.basename(_real_path(shell)) == "dash"
        words = list(command.words)
        while words and (found := ASSIGNMENT.fullmatch(words[0])):
            if len(words) > 1 and found[1] in ("PATH", "BASH_ENV"):
                self._scope.variables["PATH"] = None
            words.pop(0)
        has_a_substitution = any(re.search(r"\$\(|`", word) for word in command.words)  # it may make a directory
        for redirect in command.redirects:
            if is_dash and redirect.fd == "&":  # to dash, `&>` starts the command in the background
                break
            if redirect.operator not in (">", ">>", ">|") or has_a_substitution:
                continue
            if fault := self._fault_of_output(redirect.target):
                return fault
        if command.first_word == "cd":
            directory = self._directory_of_cd(command)
            is_missing = directory and files.is_missing(directory)
            return Fault(f"the directory {directory} does not exist") if is_missing else None
        if command.first_word == "source" and is_dash:
            return Fault(f"{shell} has no `source`; write a dot in its place")
        return self._fault_of_launch(list(map(self._word, words)), is_run_by_the_shell=True)

    def _fault_of_output(self, written: str) -> Fault | None:
        if path := self._path(self._word(written)):
            if files.is_denied(self._user, os.W_OK, path):
                return Fault(f"{self._user.name} may not write to {path}")
            return self._fault_of_new_file(path, "its output")
        # Its name may be unknown while its directory is known, as in `> /var/log/app/$(date +%F)`.
        known = re.fullmatch(r"""(/[\w./-]*)/[\w.-]*(?:\$\(date [^/()]*\)|`date [^/`]*`)[\w.-]*""", written)
        directory = known and self._path(self._word(known[1]))
        return self._fault_of_directory(directory, "its output") if directory else None

    def _fault_of_new_file(self, path: str, what: str) -> Fault | None:
        directory = os.path.dirname(path)
        if not files.is_missing(path) or os.path.islink(path):
            return None
        if files.is_denied(self._user, os.W_OK, directory):
            return Fault(f"{self._user.name} may not create {path}")
        return self._fault_of_directory(directory, what)

    def _fault_of_directory(self, directory: str, what: str) -> Fault | None:
        if not files.is_missing(directory):
            return None
        parent = directory
        while files.is_missing(parent):
            parent = os.path.dirname(parent)
        remedy = self._as_its_user(f"mkdir -p {shell_word(directory)}") if self._user.may(os.W_OK, parent) else ""
        return Fault(f"{directory}, the directory of {what}, does not exist", remedy)

    def _as_its_user(self, command: str) -> str:
        """A user's crontab must not have root change a file that this user may not."""
        return f"runuser -u {shell_word(self._user.name)} -- {command}" if self._user.uid else command

    def _change_to(self, path: str, command: str) -> str:
        info = files.stat_of(path)
        is_its_own = info and self._user.uid in (0, info.st_uid)
        return self._as_its_user(f"{command} {shell_word(path)}") if is_its_own else ""

    def _fault_of_launch(self, words: Sequence[Word], is_run_by_the_shell: bool = False) -> Fault | None:
        if not words or not words[0].value:
            return None
        program = words[0].value
        if program in _BUILT_INS and is_run_by_the_shell:
            if program not in ("exec", "time"):
                return None
        elif fault := self._fault_of_program(words[0]):
            return fault
        name, arguments = tools.name_of(words)
        if name in tools.TOOLS:
            return self._fault_below_wrapper(name, arguments, is_built_in=program == "time")
        if name in tools.CHANGES_THE_ENVIRONMENT:
            return self._fault_in_another_environment(name, arguments)
        if tools.SHELL.fullmatch(name) or tools.INTERPRETER.fullmatch(name):
            return self._fault_below_interpreter(program, arguments)
        return None

    def _fault_below_wrapper(self, name: str, arguments: Sequence[Word], is_built_in: bool) -> Fault | None:
        parsed = tools.parse_arguments(tools.TOOLS[name], arguments)
        if any(word.value is None for word in arguments[: len(arguments) - len(parsed.command)]):
            return None  # it may be any number of options
        if name == "flock" and parsed.operands and (parsed.command or parsed.code):
            after_the_lock = arguments[arguments.index(parsed.operands[0]) + 1].value or ""
            if after_the_lock.startswith("-") and after_the_lock not in ("-c", "--command"):
                return Fault(f"flock would run {after_the_lock} as the command; put the options before the lock")
            lock = self._path(parsed.operands[0])
            if lock and (fault := self._fault_of_new_file(lock, "its lock")):
                return fault
        if parsed.code:
            return self._fault_of_inner_code(parsed.code, self._scope.variables.get("SHELL") or "")
        if name not in tools.START_A_PROGRAM or (name == "reaper run" and "--" not in parsed.options):
            return None
        return self._fault_of_launch(parsed.command, is_run_by_the_shell=is_built_in)

    def _fault_in_another_environment(self, name: str, arguments: Sequence[Word]) -> Fault | None:
        parsed = tools.parse_arguments(tools.CHANGES_THE_ENVIRONMENT[name], arguments)
        words = [word for word in parsed.command if not ASSIGNMENT.fullmatch(word.written)]
        if parsed.options.keys() - {"-u", "--user", "--", "-E", "-H", "-n"} or not words:
            return None
        program = words[0].value or ""
        if re.fullmatch(r"/\S+", program) and files.is_missing(program):
            return Fault(f"{program} does not exist")
        return None

    def _fault_below_interpreter(self, program: str, arguments: Sequence[Word]) -> Fault | None:
        if not arguments or not arguments[0].value:
            return None
        first = arguments[0].value
        is_a_shell = tools.SHELL.fullmatch(os.path.basename(program))
        if is_a_shell and first == "-c" and arguments[1:]:
            return self._fault_of_inner_code(arguments[1], self._found_on_path(program) or program)
        if first.startswith(("-", "+")) or (is_a_shell and "/" not in first):  # bash also looks on PATH
            return None
        script = self._path(arguments[0])
        return Fault(f"{script} does not exist") if script and files.is_missing(script) else None

    def _fault_of_inner_code(self, code: Word, shell: str) -> Fault | None:
        # Which variables were exported is not followed.
        variables = {name: self._scope.variables.get(name) for name in ("HOME", "PATH", "SHELL")}
        inner = _Start(self._user, Scope(variables, False, self._scope.directory), self._depth + 1)
        return inner.fault_of_code(code.value or "", shell)

    def _fault_of_program(self, word: Word) -> Fault | None:
        name = word.value or ""
        if "/" in name:
            path = self._path(word)
        else:
            path = self._found_on_path(name)
            if path == "":
                return self._not_on_path(name)
        if path is None:
            return None
        if files.is_missing(path):
            return Fault(f"{path} does not exist")
        info = files.stat_of(path)
        if info is None:
            return None
        if stat.S_ISDIR(info.st_mode):
            return Fault(f"{path} is a directory")
        if not info.st_mode & 0o111:
            return Fault(f"{path} is not executable", self._change_to(path, "chmod +x"))
        if files.is_denied(self._user, os.X_OK, path):
            return Fault(f"{self._user.name} may not run {path}")
        return self._fault_of_first_line(path)

    def _found_on_path(self, name: str) -> str | None:
        """Return "" if it is surely not there, and None if it is not known which file the shell takes."""
        search_path = self._scope.variables.get("PATH")
        if search_path is None or "/" in name:
            return None
        candidates = []
        for directory in search_path.split(":"):
            candidate = path_from(name, f"{directory or '.'}/{name}", self._scope.directory).value
            if candidate is None or directory.startswith("~"):  # bash expands that
                return None
            if not files.is_missing(candidate):
                candidates.append(candidate)
        if len({_real_path(each) for each in candidates if files.stat_of(each)}) > 1:
            return None  # the shell goes on to the next if it cannot run one
        return candidates[0] if candidates else ""

    def _not_on_path(self, name: str) -> Fault:
        why = f"{name[:200]} is not on its PATH, which is {self._scope.variables['PATH']}"
        for directory in ("/usr/local/bin", "/usr/local/sbin", "/usr/sbin", "/sbin", "/snap/bin"):
            if files.stat_of(f"{directory}/{name}"):
                return Fault(f"{why}; write {directory}/{name}")
        return Fault(why)

    def _fault_of_first_line(self, path: str) -> Fault | None:
        try:
            text = files.read(path, as_user=self._user)
        except files.Unreadable:
            return None
        found = re.match(r"#![ \t]*(/[^ \t\n]*)[ \t]*(.*?)[ \t]*\n", text[:127])  # all that an older kernel reads
        if not found:
            return None
        interpreter, argument = found.groups()
        name = os.path.basename(interpreter)
        wanted = argument if name == "env" and re.fullmatch(r"\w[\w.-]*\r?", argument) else ""
        has_a_bad_flag = name in _PLAIN_SHELLS and re.fullmatch(r"-\w*\r", argument)
        if interpreter.endswith("\r") or wanted.endswith("\r") or has_a_bad_flag:
            return Fault(f"{path} has Windows line ends (CRLF)", self._change_to(path, "sed -i 's/\\r$//'"))
        if files.is_missing(interpreter):
            return Fault(f"{path} needs {interpreter}, which does not exist")
        if wanted and self._found_on_path(wanted) == "":
            return Fault(f"{path} needs {wanted}, which is not on its PATH, {self._scope.variables['PATH']}")
        return None


@cache
def _real_path(program: str) -> str:
    """Most jobs start the same few programs."""
    return os.path.realpath(program)


def _works_all_the_same(commands: Sequence[Command]) -> bool:
    """Return whether the line goes on to other work if its first command fails, as in `a || b` or `a; b`."""
    goes_on = False
    for command, later in zip(commands, commands[1:]):
        if command.then not in ("&&", "|"):
            goes_on = True
        if goes_on and os.path.basename(later.first_word) not in tools.SURELY_DO_NO_WORK:
            return True
    return False
