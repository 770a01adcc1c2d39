"""Read a PHP, Python or Perl script for its guards. Their calls and strings are alike enough for one reader."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator

from reaper.compat import NamedTuple
from reaper.cron.file_operations import FileAction, FileOperation, ScriptPath, lock_file_guards, path_from
from reaper.cron.guard_kinds import GuardKind, JobGuard, mentions_a_lock

_STRING = r"""'(?:[^'\\\n]|\\.)*'|"(?:[^"\\\n]|\\.)*\""""
_COMMENTS = {
    "python": r"\"\"\"(?s:.*?)(?:\"\"\"|\Z)|'''(?s:.*?)(?:'''|\Z)|#.*",
    "php": r"/\*(?s:.*?)(?:\*/|\Z)|//.*|#.*",
    "perl": r"(?m:^=[a-z](?s:.*?)(?:^=cut|\Z))|(?<![$\\])#.*",
}
_NAME = r"[$]?[A-Za-z_]\w*"
# Strings are matched too, so that a call inside one is skipped.
_CALL = re.compile(
    rf"{_STRING}|(?:(?<![\w$])(?P<receiver>{_NAME})(?:\.|->|::))?(?<![\w$])(?P<name>[A-Za-z_]\w*|-[efd])\b"
)
_TOKEN = re.compile(rf"{_STRING}|[()\[\]{{}},;\n]|\|\||&&|\b(?:or|and|if|unless)\b|[.+/]")
_MAX_LENGTH = 1000  # of one expression
_ACTION_OF_FUNCTION = {
    **dict.fromkeys(
        ["file_exists", "is_file", "is_dir", "exists", "isfile", "isdir", "lexists", "-e", "-f", "-d"], FileAction.TEST
    ),
    **dict.fromkeys(["touch", "file_put_contents", "write_text"], FileAction.CREATE),
    **dict.fromkeys(["unlink", "remove", "rmdir"], FileAction.REMOVE),
}
_LIBRARIES = {
    **dict.fromkeys(["FileLock", "InterProcessLock"], GuardKind.FLOCK),
    "SoftFileLock": GuardKind.LOCK_FILE,
}
_OTHER_CALLS = ("open", "fopen", "sysopen", "link", "symlink", "mkdir", "hold")
_LOADS_ITS_WORK = {
    "php": re.compile(r"\b(?:require|include)"),
    "python": re.compile(r"import (?:main|cli|execute_from_command_line)\b|load_entry_point"),
    "perl": re.compile(r"(?m)^(?:require|do) +['\"$]"),
}
_OWN_NAME = {
    "php": ("$argv[0]", "$_SERVER['argv'][0]", "$_SERVER['SCRIPT_NAME']", "$_SERVER['PHP_SELF']"),
    "python": ("sys.argv[0]",),
    "perl": ("$0", "__FILE__"),
}
_OWN_PID = r"getmypid|getpid|\$\$"
_GIVES_UP = re.compile(r"\b(?:exit|die|return|raise|quit|sleep)\b")


class _OpenCall(NamedTuple):
    offset: int  # in the code
    handle: str
    path: ScriptPath


class InterpretedScript:
    """The guards in the `text` of the file `script`, which runs in `directory` under the name `called_as`."""

    def __init__(self, language: str, text: str, script: str, directory: str | None, called_as: str) -> None:
        self._called_as = called_as
        self._language = language
        self._script = script
        self._code = _without_comments(language, text)
        self._directory = None if "chdir" in self._code else directory
        self.mentions_a_lock = mentions_a_lock(self._code)
        self.only_loads_other_code = len(self._code) < 3000 and bool(_LOADS_ITS_WORK[language].search(self._code))
        self.guards: list[JobGuard] = []
        self._operations: list[FileOperation] = []
        self._open_calls: list[_OpenCall] = []
        self._variables: dict[str, str | None] = {}
        self._own_pid = _pattern_for_own_pid(self._code)
        self._find_guards()

    def _find_guards(self) -> None:
        flocks = []  # read last, since a function may flock a handle that is opened further down
        for call in _CALL.finditer(self._code):
            if call["name"] in ("flock", "lockf"):
                flocks.append(call)
            elif call["name"]:
                self._read_call(call)
        for call in flocks[:20]:
            if guard := self._guard_of_flock(call):
                self.guards.append(guard)
        self.guards += lock_file_guards(self._operations, self.guards)

    def _read_call(self, call: re.Match[str]) -> None:
        receiver = call["receiver"] or ""
        name = call["name"]
        if name not in _ACTION_OF_FUNCTION and name not in _LIBRARIES and name not in _OTHER_CALLS:
            return
        arguments = self._arguments_of(call)
        if (
            self._language == "python"
            and receiver not in ("", "os", "path")
            and name in (*_ACTION_OF_FUNCTION, "mkdir", "open")
        ):
            arguments = [receiver, *arguments]  # a method of a Path
        if not arguments:
            return
        if name in _LIBRARIES or (name == "hold" and "reaper" in self._code):
            kind = _LIBRARIES.get(name, GuardKind.REAPER)
            self.guards.append(JobGuard(kind, self._path(arguments[0]).value, names_its_owner=True))
        elif name in ("open", "fopen", "sysopen"):
            self._read_open(call, arguments)
        elif name in ("link", "symlink"):
            self._note(FileAction.CREATE_EXCLUSIVE, arguments[-1])
        elif name == "mkdir":
            may_exist = "exist_ok" in arguments[-1] or len(arguments) > 2
            self._note(FileAction.CREATE if may_exist else FileAction.CREATE_EXCLUSIVE, arguments[0])
        elif _ACTION_OF_FUNCTION.get(name) is FileAction.TEST:
            if _GIVES_UP.search(self._code, max(call.start() - 40, 0), call.end() + 400):
                self._note(FileAction.TEST, arguments[0])
        elif name in _ACTION_OF_FUNCTION:
            writes_its_pid = self._own_pid.search("".join(arguments[1:]))
            self._note(FileAction.WRITE_PID if writes_its_pid else _ACTION_OF_FUNCTION[name], arguments[0])

    def _read_open(self, call: re.Match[str], arguments: list[str]) -> None:
        if self._language == "perl":
            handle, target, mode = _parse_perl_open(call["name"], arguments)
        else:
            handle = self._handle_of(call)
            target = arguments[0]
            mode = "".join(arguments[1:2])
        self._open_calls.append(_OpenCall(call.start(), handle, self._path(target)))
        is_exclusive = re.search(r"""O_EXCL|['"]x""", mode)
        if is_exclusive:
            self._note(FileAction.CREATE_EXCLUSIVE, target)
        if is_exclusive or re.search(r"""O_CREAT|['"][wc]|^['"]?\+?>(?!>)""", mode):
            if self._own_pid.search(self._code, call.end(), call.end() + 150):
                self._note(FileAction.WRITE_PID, target)
            elif self._path(target).is_named_as_a_lock_directory:  # any other is more likely its output
                self._note(FileAction.CREATE, target)

    def _handle_of(self, call: re.Match[str]) -> str:
        """Return the variable that gets the opened file, as in `f = open(...)` or `open(...) as f`."""
        before = re.search(rf"({_NAME}) *= *@?\Z", self._code[max(call.start() - 80, 0) : call.start()])
        after = re.match(r".*?\) as (\w+)", self._code[call.end() : call.end() + _MAX_LENGTH])
        found = before or after
        return found[1] if found else ""

    def _guard_of_flock(self, call: re.Match[str]) -> JobGuard | None:
        handle, *rest = self._arguments_of(call) or [""]
        mode = "".join(rest)
        if "LOCK_UN" in mode or "LOCK_SH" in mode:
            return None
        path = self._path_opened_as(handle, call.end())
        # A script also flocks a log or its data, but then it waits.
        is_a_guard = "LOCK_NB" in mode or path.is_named_as_a_lock_directory
        return JobGuard(GuardKind.FLOCK, path.value) if is_a_guard else None

    def _path_opened_as(self, handle: str, offset: int) -> ScriptPath:
        """Return the only file that `handle` is ever opened on, or else the last one before `offset`."""
        if self._language == "perl" and handle in ("DATA", "*DATA"):
            return ScriptPath(handle, self._script)
        name = re.match(rf"(?:self\.|\$this->)?({_NAME})", handle)
        calls = [call for call in self._open_calls if name and call.handle == name[1]]
        if len({call.path for call in calls}) == 1:
            return calls[0].path
        earlier = [call for call in calls if call.offset < offset]
        return earlier[-1].path if earlier else ScriptPath(handle, None)

    def _note(self, action: FileAction, written: str) -> None:
        self._operations.append(FileOperation(action, self._path(written)))

    def _path(self, written: str) -> ScriptPath:
        return path_from(written, self._value_of(written), self._directory)

    def _arguments_of(self, call: re.Match[str]) -> list[str]:
        rest = self._code[call.end() : call.end() + _MAX_LENGTH].lstrip(" ")
        if rest.startswith("("):
            return list(_split_expression(rest[1:].replace("\n", " "), ","))
        return list(_split_expression(rest, ",")) if self._language == "perl" else []

    def _value_of(self, written: str, depth: int = 0) -> str | None:
        """Evaluate a string, a variable that is set once, or several that are joined. Return None if not certain."""
        written = written.strip()
        if depth > 12:
            return None
        joiners = {"+": "", "/": "/"} if self._language == "python" else {".": ""}
        for operator, glue in joiners.items():
            parts = list(_split_expression(written, operator))
            if len(parts) > 1:
                return self._joined(parts, glue, depth)
        if re.fullmatch(f"f?(?:{_STRING})", written):
            return self._interpolated(written, depth)
        if call := re.fullmatch(r"([\w.]+)\((.*)\)", written):
            function = call[1].rpartition(".")[2]
            return self._result_of(function, list(_split_expression(call[2], ",")), depth)
        return self._variable(written, depth)

    def _joined(self, parts: list[str], glue: str, depth: int) -> str | None:
        values: list[str] = []
        for part in parts:
            value = self._value_of(part, depth + 1)
            if value is None or (glue and values and value.startswith("/")):
                return None
            if value or not glue:  # Python joins "" and "a" to "a"
                values.append(value)
        joined = glue.join(values)
        return joined if len(joined) < _MAX_LENGTH else None

    def _result_of(self, function: str, arguments: list[str], depth: int) -> str | None:
        if function == "basename" and self._language == "php" and len(arguments) == 2:
            name = self._result_of(function, arguments[:1], depth)
            suffix = self._value_of(arguments[1], depth + 1)
            return name.removesuffix(suffix) if name and suffix else None
        value = self._joined(arguments, "/", depth) if arguments else None
        if value is None or function in ("join", "Path", "str"):
            return value
        if len(arguments) != 1:
            return None
        if function == "dirname":
            return os.path.dirname(value) or ("" if self._language == "python" else ".")
        if function == "basename":
            return os.path.basename(value)
        if function == "abspath" and value.startswith("/"):
            return value
        return None

    def _interpolated(self, literal: str, depth: int) -> str | None:
        """Return the text of a string literal, with the values of the variables in it."""
        text = literal.removeprefix("f")[1:-1]
        if "\\" in text:
            return None
        if self._language == "python" and literal.startswith("f"):
            pieces = re.split(r"\{(\w+)\}", text)
            sigil = ""
        elif self._language != "python" and literal.startswith('"'):
            pieces = re.split(r"\{?\$\{?(\w+)\}?", text)
            sigil = "$"
        else:
            return text[:_MAX_LENGTH]
        # Plain text and names alternate. These characters in the former belong to more than a simple variable.
        if any(re.search(r"[${}@]|^\[|^->", plain) for plain in pieces[::2]):
            return None
        values = [self._variable(sigil + piece, depth + 1) if at % 2 else piece for at, piece in enumerate(pieces)]
        if None in values:
            return None
        return "".join(filter(None, values))[:_MAX_LENGTH]

    def _variable(self, name: str, depth: int) -> str | None:
        if name in _OWN_NAME[self._language]:
            return self._called_as
        if name == "__file__":
            return self._script
        if name == "__FILE__":
            return os.path.realpath(self._script)
        if name == "__DIR__":
            return os.path.dirname(os.path.realpath(self._script))
        if not re.fullmatch(_NAME, name) or len(self._variables) > 200:
            return self._variables.get(name)
        if name not in self._variables:
            self._variables[name] = None  # for one that is made of itself
            if written := self._only_assignment_to(name):
                self._variables[name] = self._value_of(written, depth + 1)
        return self._variables[name]

    def _only_assignment_to(self, name: str) -> str:
        """Return the expression that is assigned to `name`, or "" unless that is the only way it gets a value."""
        variable = rf"(?<![\w$.>]){re.escape(name)}\b"
        assignment = rf"""{variable} *(=>?(?![=~]))|define\( *['"]{re.escape(name)}['"] *,"""
        assignments = list(re.finditer(assignment, self._code))
        # As a parameter, a loop's variable, an option's target, or by an operator such as .=
        is_set_otherwise = re.search(
            rf"(?:\b(?:def|function|lambda)\b[^\n:{{]{{0,200}}?"
            rf"|\b(?:for|foreach|as|my(?= \S+ \()) +|\\|(?<!&)&){variable}"
            rf"|{variable} *(?:[.+|?/]+=|=~ *(?:s|tr)\b)|\bmy *\([^)]{{0,200}}{variable}",
            self._code,
        )
        if len(assignments) != 1 or is_set_otherwise:
            return ""
        rest = self._code[assignments[0].end() : assignments[0].end() + _MAX_LENGTH]
        written = next(_split_expression(rest, ","), "")
        is_whole = re.match(r" *(?:[;)\n]|\Z)", rest.lstrip()[len(written) :])
        return written if is_whole else ""


def _pattern_for_own_pid(code: str) -> re.Pattern[str]:
    """It also finds a variable that holds the PID, as after `$me = getmypid()`."""
    names = re.findall(rf"(?<![\w$])({_NAME}) *= *[\w.(]{{0,20}}(?:{_OWN_PID})", code)
    return re.compile("|".join([_OWN_PID, *(rf"(?<![\w$.]){re.escape(name)}\b" for name in names[:20])]))


def _without_comments(language: str, text: str) -> str:
    return re.sub(f"{_COMMENTS[language]}|({_STRING})", lambda found: found[1] or "", text)


def _parse_perl_open(function: str, arguments: list[str]) -> tuple[str, str, str]:
    """Return the handle, the path and the mode of Perl's `open` or `sysopen`."""
    handle, second, third = (*arguments, "", "")[:3]
    handle = handle.removeprefix("my ").removeprefix("our ").strip()
    if function == "sysopen":
        return handle, second, third
    if third:
        return handle, third, second
    prefix = re.match(r"""(['"]?)([+<>]*) *""", second)  # as in open(F, ">$path")
    assert prefix
    quote, mode = prefix.groups()
    return handle, quote + second[prefix.end() :], mode


def _split_expression(text: str, separator: str) -> Iterator[str]:
    """Split the expression at the start of `text` at each `separator` outside brackets and strings."""
    start = 0
    end = len(text)
    depth = 0
    for mark in _TOKEN.finditer(text):
        token = mark[0]
        if token in ("(", "[") or (token == "{" and (depth or text[mark.start() - 1] != " ")):
            depth += 1
        elif depth:
            if token in (")", "]", "}"):
                depth -= 1
        elif token == separator:
            yield text[start : mark.start()].strip()
            start = mark.end()
        elif token[0] not in "'\",.+/":
            end = mark.start()
            break
    if text[start:end].strip():
        yield text[start:end].strip()
