"""Read a PHP, Python or Perl script for its guards. Their calls and strings are alike enough for one reader."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from typing import NamedTuple

from reaper.cron import signs
from reaper.cron.signs import Act, Deed, Guard, Kind, Path

_STRING = r"""'(?:[^'\\\n]|\\.)*'|"(?:[^"\\\n]|\\.)*\""""
_COMMENTS = {
    "python": r"\"\"\"(?s:.*?)(?:\"\"\"|\Z)|'''(?s:.*?)(?:'''|\Z)|#.*",
    "php": r"/\*(?s:.*?)(?:\*/|\Z)|//.*|#.*",
    "perl": r"(?m:^=[a-z](?s:.*?)(?:^=cut|\Z))|(?<![$\\])#.*",
}
_NAME = r"[$]?[A-Za-z_]\w*"
_CALL = re.compile(rf"{_STRING}|(?:(?<![\w$])({_NAME})(?:\.|->|::))?(?<![\w$])([A-Za-z_]\w*|-[efd])\b")
_PART = re.compile(rf"{_STRING}|[()\[\]{{}},;\n]|\|\||&&|\b(?:or|and|if|unless)\b|[.+/]")
_LONGEST = 1000  # of one expression
_ACTS = {
    **dict.fromkeys(
        ["file_exists", "is_file", "is_dir", "exists", "isfile", "isdir", "lexists", "-e", "-f", "-d"], Act.TEST
    ),
    **dict.fromkeys(["touch", "file_put_contents", "write_text"], Act.MAKE),
    **dict.fromkeys(["unlink", "remove", "rmdir"], Act.REMOVE),
}
_LIBRARIES = {
    **dict.fromkeys(["FileLock", "InterProcessLock"], Kind.FLOCK),
    "SoftFileLock": Kind.LOCK_FILE,
}
_OTHER_CALLS = ("open", "fopen", "sysopen", "link", "symlink", "mkdir", "hold")
_LOADS_ITS_WORK = {
    "php": re.compile(r"\b(?:require|include)"),
    "python": re.compile(r"import (?:main|cli|execute_from_command_line)\b|load_entry_point"),
    "perl": re.compile(r"(?m)^(?:require|do) +['\"$]"),
}
_OWN_PID = re.compile(r"getmypid|getpid|\$\$")
_GIVES_UP = re.compile(r"\b(?:exit|die|return|raise|quit|sleep)\b")


class _Opening(NamedTuple):
    at: int
    handle: str
    path: Path


class Reading:
    def __init__(self, language: str, text: str, script: str, directory: str | None) -> None:
        self._language, self._script = language, script
        self._code = re.sub(f"{_COMMENTS[language]}|({_STRING})", lambda found: found[1] or "", text)
        self._directory = None if "chdir" in self._code else directory
        self.mentions_a_lock = signs.mentions_a_lock(self._code)
        self.is_only_a_front = len(self._code) < 3000 and bool(_LOADS_ITS_WORK[language].search(self._code))
        self.guards: list[Guard] = []
        self._deeds: list[Deed] = []
        self._openings: list[_Opening] = []
        self._known: dict[str, str | None] = {}
        flocks = []
        for call in _CALL.finditer(self._code):
            if call[2] in ("flock", "lockf"):
                flocks.append(call)
            elif call[2]:
                self._read_call(call)
        self.guards += filter(None, map(self._guard_of_flock, flocks[:20]))
        taken = {guard.lock for guard in self.guards}
        self.guards += [guard for guard in signs.lock_files(self._deeds) if guard.lock not in taken]

    def _read_call(self, call: re.Match[str]) -> None:
        owner, name = call[1] or "", call[2]
        if name not in _ACTS and name not in _LIBRARIES and name not in _OTHER_CALLS:
            return
        arguments = self._arguments_of(call)
        if self._language == "python" and owner not in ("", "os", "path") and name in (*_ACTS, "mkdir", "open"):
            arguments = [owner, *arguments]  # a method of a Path
        if not arguments:
            return
        if name in _LIBRARIES or (name == "hold" and "reaper" in self._code):
            self.guards.append(Guard(_LIBRARIES.get(name, Kind.REAPER), self._path(arguments[0]).value, True))
        elif name in ("open", "fopen", "sysopen"):
            self._read_opening(call, arguments)
        elif name in ("link", "symlink"):
            self._note(Act.TAKE, arguments[-1])
        elif name == "mkdir":
            self._note(Act.MAKE if "exist_ok" in arguments[-1] or arguments[2:] else Act.TAKE, arguments[0])
        elif _ACTS.get(name) is Act.TEST:
            if _GIVES_UP.search(self._code, max(call.start() - 40, 0), call.end() + 400):
                self._note(Act.TEST, arguments[0])
        elif name in _ACTS:
            self._note(Act.SIGN if _OWN_PID.search("".join(arguments[1:])) else _ACTS[name], arguments[0])

    def _read_opening(self, call: re.Match[str], arguments: list[str]) -> None:
        if self._language == "perl":
            handle, target, mode = _perls_opening(call[2], arguments)
        else:
            handle, target, mode = self._handle_of(call), arguments[0], "".join(arguments[1:2])
        self._openings.append(_Opening(call.start(), handle, self._path(target)))
        is_exclusive = re.search(r"""O_EXCL|['"]x""", mode)
        if is_exclusive:
            self._note(Act.TAKE, target)
        if is_exclusive or re.search(r"""O_CREAT|['"][wc]|^['"]?\+?>(?!>)""", mode):
            if _OWN_PID.search(self._code, call.end(), call.end() + 150):
                self._note(Act.SIGN, target)
            elif self._path(target).is_named_as_a_lock:  # any other is more likely its output
                self._note(Act.MAKE, target)

    def _handle_of(self, call: re.Match[str]) -> str:
        before = re.search(rf"({_NAME}) *= *@?\Z", self._code[max(call.start() - 80, 0) : call.start()])
        after = re.match(r".*?\) as (\w+)", self._code[call.end() : call.end() + _LONGEST])
        found = before or after
        return found[1] if found else ""

    def _guard_of_flock(self, call: re.Match[str]) -> Guard | None:
        """A script also flocks a log or its data, and then it waits."""
        handle, *mode = self._arguments_of(call) or [""]
        if re.search("LOCK_UN|LOCK_SH", "".join(mode)):
            return None
        name = re.match(rf"(?:self\.|\$this->)?({_NAME})", handle)
        paths = {each.path for each in self._openings if name and each.handle == name[1]}
        earlier = [each.path for each in self._openings if name and each.handle == name[1] and each.at < call.end()]
        path = paths.pop() if len(paths) == 1 else earlier[-1] if earlier else Path(handle, None)
        if self._language == "perl" and handle in ("DATA", "*DATA"):
            path = Path(handle, self._script)
        is_a_guard = "LOCK_NB" in "".join(mode) or path.is_named_as_a_lock
        return Guard(Kind.FLOCK, path.value) if is_a_guard else None

    def _note(self, act: Act, written: str) -> None:
        self._deeds.append(Deed(act, self._path(written)))

    def _path(self, written: str) -> Path:
        return signs.path_from(written, self._value_of(written), self._directory)

    def _arguments_of(self, call: re.Match[str]) -> list[str]:
        rest = self._code[call.end() : call.end() + _LONGEST].lstrip(" ")
        if rest.startswith("("):
            return list(_parts(rest[1:].replace("\n", " "), ","))
        return list(_parts(rest, ",")) if self._language == "perl" else []

    def _value_of(self, written: str, depth: int = 0) -> str | None:
        """Of a string, a variable that is set once, or several that are joined."""
        written = written.strip()
        if depth > 12:
            return None
        for operator, glue in (("+", ""), ("/", "/")) if self._language == "python" else ((".", ""),):
            if len(parts := list(_parts(written, operator))) > 1:
                return self._joined(parts, glue, depth)
        if re.fullmatch(f"f?(?:{_STRING})", written):
            return self._filled_in(written, depth)
        if call := re.fullmatch(r"([\w.]+)\((.*)\)", written):
            return self._result_of(call[1].rpartition(".")[2], list(_parts(call[2], ",")), depth)
        return self._variable(written, depth)

    def _joined(self, parts: list[str], glue: str, depth: int) -> str | None:
        values: list[str] = []
        for part in parts:
            value = self._value_of(part, depth + 1)
            if value is None or (glue and values and value.startswith("/")):
                return None
            values.append(value)
        return joined if len(joined := glue.join(values)) < _LONGEST else None

    def _result_of(self, function: str, arguments: list[str], depth: int) -> str | None:
        value = self._joined(arguments, "/", depth) if arguments else None
        if value is None or function in ("join", "Path", "str"):
            return value
        if len(arguments) == 1 and function in ("dirname", "basename"):
            return os.path.dirname(value) if function == "dirname" else os.path.basename(value)
        return value if len(arguments) == 1 and function == "abspath" and value.startswith("/") else None

    def _filled_in(self, literal: str, depth: int) -> str | None:
        text = literal.removeprefix("f")[1:-1]
        if self._language == "python":
            places = r"\{(\w+)\}" if literal.startswith("f") else ""
        else:
            places = r"\{?\$\{?(\w+)\}?" if literal.startswith('"') else ""
        pieces = re.split(places, text) if places else [text]
        if "\\" in text or (places and any(re.search(r"[${}@]|^\[|^->", piece) for piece in pieces[::2])):
            return None
        sigil = "" if self._language == "python" else "$"
        values = [self._variable(sigil + piece, depth + 1) if at % 2 else piece for at, piece in enumerate(pieces)]
        return None if None in values else "".join(filter(None, values))[:_LONGEST]

    def _variable(self, name: str, depth: int) -> str | None:
        if name in ("__FILE__", "__file__", "$0"):
            return self._script
        if name == "__DIR__":
            return os.path.dirname(os.path.realpath(self._script))
        if not re.fullmatch(_NAME, name) or len(self._known) > 200:
            return self._known.get(name)
        if name not in self._known:
            self._known[name] = None  # for one that is made of itself
            if written := self._only_setting_of(name):
                self._known[name] = self._value_of(written, depth + 1)
        return self._known[name]

    def _only_setting_of(self, name: str) -> str:
        own = rf"(?<![\w$.>]){re.escape(name)}\b"
        settings = list(re.finditer(rf"""{own} *(=>?(?![=~]))|define\( *['"]{re.escape(name)}['"] *,""", self._code))
        # As a parameter, a loop's variable, an option's target, or by an operator such as .=
        is_set_otherwise = re.search(
            rf"(?:\b(?:def|function|lambda)\b[^\n:{{]{{0,200}}?|\b(?:for|foreach|as|my(?= \S+ \()) +|\\|(?<!&)&){own}"
            rf"|{own} *(?:[.+|?/]+=|=~ *(?:s|tr)\b)|\bmy *\([^)]{{0,200}}{own}",
            self._code,
        )
        if len(settings) != 1 or is_set_otherwise:
            return ""
        rest = self._code[settings[0].end() : settings[0].end() + _LONGEST]
        written = next(_parts(rest, ","), "")
        is_whole = re.match(r" *(?:[;)\n]|\Z)", rest.lstrip()[len(written) :])
        return written if is_whole else ""


def _perls_opening(function: str, arguments: list[str]) -> tuple[str, str, str]:
    """Its handle, its path and its mode."""
    handle, second, third = (*arguments, "", "")[:3]
    handle = handle.removeprefix("my ").removeprefix("our ").strip()
    if function == "sysopen":
        return handle, second, third
    if third:
        return handle, third, second
    mode = re.match(r"""(['"]?)([+<>]*) *""", second)
    assert mode
    return handle, mode[1] + second[mode.end() :], mode[2]


def _parts(text: str, separator: str) -> Iterator[str]:
    """Up to the end of the expression that begins there."""
    start, depth, end = 0, 0, len(text)
    for mark in _PART.finditer(text):
        token = mark[0]
        if token in ("(", "[") or (token == "{" and (depth or text[mark.start() - 1] != " ")):
            depth += 1
        elif depth:
            depth -= token in (")", "]", "}")
        elif token == separator:
            yield text[start : mark.start()].strip()
            start = mark.end()
        elif token[0] not in "'\",.+/":
            end = mark.start()
            break
    if text[start:end].strip():
        yield text[start:end].strip()
