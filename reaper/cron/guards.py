"""How one job is guarded: on its line, or in the scripts that the line calls."""

from __future__ import annotations

import os
import re
import shlex
import signal
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache, partial

from reaper.cron import files, languages, shell, signs, tools
from reaper.cron.files import Unreadable
from reaper.cron.shell import Launch, Scene
from reaper.cron.signs import Guard, Kind
from reaper.cron.tables import Entry
from reaper.cron.tools import Word

_DEEPEST = 3  # scripts that call scripts
_MOST_SCRIPTS = 10
_MOST_SECONDS = 2
_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_INTERPRETERS_OPTIONS = tools.Tool("-d -c -W -X -I -M")


class _TooSlow(Exception):
    pass


@contextmanager
def _little_time() -> Iterator[None]:
    """A script can be written to waste it. This counts processor time, so a busy machine changes nothing."""

    def give_up(*_: object) -> None:
        raise _TooSlow

    signal.signal(signal.SIGVTALRM, give_up)
    signal.setitimer(signal.ITIMER_VIRTUAL, _MOST_SECONDS)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)


class Inspection:
    def __init__(self, entry: Entry) -> None:
        self.user = files.user(entry.user)
        self.guards: list[Guard] = []
        self.doubts: list[str] = []
        self.programs: list[list[str]] = []  # the words of each that the line starts
        self.is_conditional = "/run/systemd/system" in entry.command  # a timer may do its work
        self.is_a_shell_script = False
        self._read, self._scripts = partial(files.read, as_user=self.user), 0
        variables = {"HOME": self.user.home, "LOGNAME": entry.user, "SHELL": "/bin/sh", **dict(entry.settings)}
        code = entry.for_the_shell if entry.line else shlex.quote(entry.command)
        directory = variables["HOME"] if entry.line else "/"
        try:
            with _little_time():
                self._read_shell(code, Scene(tuple(variables.items()), directory), "its line", 0)
        except _TooSlow:
            self.doubts.insert(0, f"its scripts take more than the limit of {_MOST_SECONDS}s to read")

    @property
    def kind(self) -> Kind:
        if self.guards:
            return self.guards[0].kind
        return Kind.UNKNOWN if self.doubts else Kind.NONE

    @property
    def locks(self) -> dict[str, Guard]:
        return {guard.lock: guard for guard in self.guards if guard.lock}

    def _read_shell(self, code: str, scene: Scene, name: str, depth: int) -> None:
        reading = _shell_reading(code, scene, self.user)
        self.guards += reading.guards
        for launch in reading.launches:
            self._follow(launch, depth)
        self.doubts += [reading.doubt] if reading.doubt else []
        if reading.mentions_a_lock:
            self.doubts.append(f"{name} speaks of a lock or looks for a process, in a way that is not understood")

    def _follow(self, launch: Launch, depth: int) -> None:
        words, scene = launch.words, launch.scene
        name, language = os.path.basename(words[0].value or ""), ""
        if launch.code is not None:
            self._follow_code(Word(words[1].written, launch.code or None), scene, depth)
            return
        if words[0].value in tools.TAKE_NO_LOCK:
            self._note_program(words, depth)
            return
        if tools.SHELL.fullmatch(name) or tools.INTERPRETER.fullmatch(name):
            language = _language_of(name)
            is_shell = language == "sh"
            if is_shell and (code := _code_after_c(words)):
                self._follow_code(code, scene, depth)
                return
            call = tools.call_of(tools.Tool("-o") if is_shell else _INTERPRETERS_OPTIONS, words[1:])
            if not call.command or call.options.keys() & ({"-m", "-r", "-e", "-E", "-c"} if not is_shell else set()):
                self._doubt(depth, f"it gives {name} no script that can be read")
                return
            words = call.command
        elif depth and "/" not in (words[0].value or ""):
            return
        self._note_program(words, depth)
        try:
            self._read_script(words, language, scene, depth)
        except Unreadable as why:
            self._doubt(depth, f"{(words[0].value or words[0].written)[:200]} {why}")

    def _follow_code(self, code: Word, scene: Scene, depth: int) -> None:
        self._scripts += 1
        if code.value is None or self._scripts > _MOST_SCRIPTS:
            self._doubt(depth, "the code that it gives to a shell is not known before it runs")
        else:
            self._read_shell(code.value, scene._replace(variables=(*scene.variables, ("1", None))), "its line", depth)

    def _note_program(self, words: Sequence[Word], depth: int) -> None:
        if not depth and all(word.value is not None for word in words):
            self.programs.append([word.value or "" for word in words])

    def _doubt(self, depth: int, why: str) -> None:
        """A script calls many programs, and their locks are not the job's guard."""
        if not depth:
            self.doubts.append(why)

    def _read_script(self, words: Sequence[Word], language: str, scene: Scene, depth: int) -> None:
        if depth >= _DEEPEST or self._scripts >= _MOST_SCRIPTS:
            return
        path = _found(words[0], scene, is_given_to_an_interpreter=bool(language))
        text = self._read(path)
        if files.is_compiled(text):
            if os.path.basename(path) not in tools.TAKE_NO_LOCK:
                raise Unreadable("is a compiled program")
            return
        text, self._scripts = text.removeprefix("\ufeff").replace("\r\n", "\n"), self._scripts + 1
        language = language or _language_by_first_line(text)
        self.is_conditional |= "/run/systemd/system" in text
        if language == "sh":
            self.is_a_shell_script |= not depth
            arguments = {str(number): word.value for number, word in enumerate(words[:10])}
            named = arguments | {"0": path, "BASH_SOURCE": path}
            self._read_shell(text, scene._replace(variables=(*scene.variables, *named.items())), path, depth + 1)
            return
        reading = _other_reading(language, text, path, scene.directory)
        self.guards += reading.guards
        if reading.mentions_a_lock:
            self._doubt(depth, f"{path} speaks of a lock, in a way that is not understood")
        elif reading.is_only_a_front:
            self._doubt(depth, f"{path} leaves its work to code in other files")


@cache
def _shell_reading(code: str, scene: Scene, user: files.User) -> shell.Reading:
    return shell.Reading(code, scene, partial(files.read, as_user=user))


_other_reading = cache(languages.Reading)


def _code_after_c(words: Sequence[Word]) -> Word | None:
    for flag, code in zip(words[1:], words[2:]):
        if not flag.written.startswith("-"):
            break
        if re.fullmatch("-[a-z]*c[a-z]*", flag.written):
            return code
    return None


def _found(program: Word, scene: Scene, is_given_to_an_interpreter: bool) -> str:
    if program.value is None:
        raise Unreadable("is not known before it runs")
    if "/" in program.value or is_given_to_an_interpreter:
        if path := signs.path_from(program.written, program.value, scene.directory).value:
            return path
        raise Unreadable("lies in a directory that is not known")
    for directory in (dict(scene.variables).get("PATH") or _PATH).split(":"):
        with suppress(ValueError):
            if directory.startswith("/") and os.path.isfile(candidate := os.path.join(directory, program.value)):
                return candidate
    raise Unreadable("is not found")


def _language_of(program: str) -> str:
    if tools.SHELL.fullmatch(program):
        return "sh"
    found = tools.INTERPRETER.fullmatch(program)
    return found[1] if found else ""


def _language_by_first_line(text: str) -> str:
    if not text.startswith("#!"):
        return "sh"
    words = text[2:200].partition("\n")[0].split()
    language = next(filter(None, (_language_of(os.path.basename(word)) for word in words[:3])), "")
    if not language:
        raise Unreadable("is not in shell, PHP, Python or Perl")
    return language
