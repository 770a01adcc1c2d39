"""Find what keeps one cron job from running twice at once: on its line, or in the scripts that the line calls."""

from __future__ import annotations

import os
import re
import shlex
import signal
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial

from reaper.cron import files, languages, shell, tools
from reaper.cron.file_operations import path_from
from reaper.cron.files import Unreadable
from reaper.cron.guard_kinds import GuardKind, JobGuard
from reaper.cron.jobs import CronJob
from reaper.cron.shell import Environment, Launch
from reaper.cron.tools import Word

_MAX_DEPTH = 3  # scripts that call scripts
_MAX_SCRIPTS = 10
_MAX_SECONDS = 2
_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_SHELL_OPTIONS = tools.Tool("-o")
_INTERPRETER_OPTIONS = tools.Tool("-d -c -W -X -I -M")
_OPTIONS_IN_PLACE_OF_A_SCRIPT = {"-m", "-r", "-e", "-E", "-c"}
_SYSTEMD_TEST = "/run/systemd/system"  # a job that looks for this may leave its work to a timer


class _TooSlow(Exception):
    pass


@contextmanager
def _processor_time_limit() -> Iterator[None]:
    """Raise _TooSlow at the limit, since a script can be written to waste time. A busy machine changes nothing."""

    def give_up(*_: object) -> None:
        raise _TooSlow

    signal.signal(signal.SIGVTALRM, give_up)
    signal.setitimer(signal.ITIMER_VIRTUAL, _MAX_SECONDS)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)


class JobInspection:
    """The guards of one job, and the reasons why one may have been missed. `depth` is 0 on the job's own line."""

    def __init__(self, entry: CronJob) -> None:
        self.user = files.user(entry.user)
        self.guards: list[JobGuard] = []
        self.doubts: list[str] = []
        self.programs: list[list[str]] = []  # the words of each that the line starts
        self.program_names: list[str] = []  # also of those whose arguments are not known
        self.background_programs: list[list[str]] = []  # that its scripts start and do not wait for
        self.outside_the_guard: list[str] = []  # programs on the line that no guard is known to cover
        self.unread: list[str] = []  # why a program on the line may have a lock that was not found
        self.is_conditional = _SYSTEMD_TEST in entry.command
        self.is_a_shell_script = False
        self._scripts_read = 0
        self._is_under_a_guard = False
        try:
            with _processor_time_limit():
                self._read_shell(code_of(entry), environment_of(entry), "its line", 0)
        except _TooSlow:
            too_slow = f"its scripts take more than the limit of {_MAX_SECONDS}s to read"
            self.doubts.insert(0, too_slow)
            self.unread.insert(0, too_slow)

    @property
    def kind(self) -> GuardKind:
        if self.guards:
            return self.guards[0].kind
        return GuardKind.UNKNOWN if self.doubts else GuardKind.NONE

    @property
    def locks(self) -> dict[str, JobGuard]:
        return {guard.lock: guard for guard in self.guards if guard.lock}

    def _read_shell(self, code: str, environment: Environment, name: str, depth: int) -> None:
        script = _shell_script(code, environment, self.user)
        self.guards += script.guards
        if depth == 0 and not all(guard.is_a_wrapper for guard in script.guards):
            self._is_under_a_guard = True  # as after `flock 9` or `mkdir LOCK`
        for launch in script.launches:
            if depth == 0:
                self._follow_from_the_line(launch)
            else:
                self._follow(launch, depth)
        if script.doubt:
            self.doubts.append(script.doubt)
        if script.mentions_a_lock:
            self.doubts.append(f"{name} speaks of a lock or looks for a process, in a way that is not understood")

    def _follow_from_the_line(self, launch: Launch) -> None:
        """Also note what the guards that are found say nothing about."""
        guards_before = len(self.guards)
        doubts_before = len(self.doubts)
        was_under_a_guard = self._is_under_a_guard
        is_covered = was_under_a_guard or launch.is_guarded
        self._is_under_a_guard = is_covered
        self._follow(launch, 0)
        self._is_under_a_guard = was_under_a_guard
        if len(self.guards) > guards_before:
            return
        self.unread += self.doubts[doubts_before:]
        name = os.path.basename(launch.words[0].value or "")
        only_reacts = launch.follows in ("|", "||")  # to the output or the failure of another
        # The programs in such code are noted by themselves.
        is_inline_code = launch.code is not None or (tools.SHELL.fullmatch(name) and _code_after_c(launch.words))
        if name and name not in tools.DO_NO_WORK and not (is_covered or only_reacts or is_inline_code):
            self.outside_the_guard.append(name)

    def _follow(self, launch: Launch, depth: int) -> None:
        program = launch.words[0].value or ""
        values = [word.value or "" for word in launch.words]
        if depth and launch.is_in_the_background and all(values):
            self.background_programs.append(values)
        if launch.code is not None:
            self._follow_code(Word(launch.words[1].written, launch.code or None), launch.environment, depth)
        elif program in tools.TAKE_NO_LOCK:
            self._note_program(launch.words, depth)
        elif language := _language_of(os.path.basename(program)):
            self._follow_interpreter(launch.words, language, launch.environment, depth)
        elif depth == 0 or "/" in program or launch.is_guarded:
            self._follow_script(launch.words, "", launch.environment, depth)

    def _follow_interpreter(self, words: Sequence[Word], language: str, environment: Environment, depth: int) -> None:
        if language == "sh":
            if code := _code_after_c(words):
                self._follow_code(code, environment, depth)
                return
            script = tools.parse_arguments(_SHELL_OPTIONS, words[1:]).command
        else:
            parsed = tools.parse_arguments(_INTERPRETER_OPTIONS, words[1:])
            script = () if parsed.options.keys() & _OPTIONS_IN_PLACE_OF_A_SCRIPT else parsed.command
        if script:
            self._follow_script(script, language, environment, depth)
        else:
            interpreter = os.path.basename(words[0].value or "")
            self._doubt(depth, f"it gives {interpreter} no script that can be read")

    def _follow_script(self, words: Sequence[Word], language: str, environment: Environment, depth: int) -> None:
        self._note_program(words, depth)
        try:
            self._read_script(words, language, environment, depth)
        except Unreadable as why:
            self._doubt(depth, f"{(words[0].value or words[0].written)[:200]} {why}")

    def _follow_code(self, code: Word, environment: Environment, depth: int) -> None:
        self._scripts_read += 1
        if code.value is None or self._scripts_read > _MAX_SCRIPTS:
            self._doubt(depth, "the code that it gives to a shell is not known before it runs")
        else:
            self._read_shell(code.value, environment.with_variables({"1": None}), "its line", depth)

    def _note_program(self, words: Sequence[Word], depth: int) -> None:
        if depth == 0 and words[0].value:
            self.program_names.append(os.path.basename(words[0].value))
        if depth == 0 and all(word.value is not None for word in words):
            self.programs.append([word.value or "" for word in words])

    def _doubt(self, depth: int, why: str) -> None:
        """Note a doubt only on the job's own line. A script calls many programs, whose locks are not its guard."""
        if depth == 0:
            self.doubts.append(why)

    def _read_script(self, words: Sequence[Word], language: str, environment: Environment, depth: int) -> None:
        if depth >= _MAX_DEPTH or self._scripts_read >= _MAX_SCRIPTS:
            return
        is_given_to_an_interpreter = bool(language)
        path = _path_of_program(words[0], environment, is_given_to_an_interpreter)
        text = files.read(path, as_user=self.user)
        if files.is_compiled(text):
            if os.path.basename(path) not in tools.TAKE_NO_LOCK:
                raise Unreadable("is a compiled program")
            return
        self._scripts_read += 1
        text = text.removeprefix("\ufeff").replace("\r\n", "\n")
        language = language or _language_by_first_line(text)
        if _SYSTEMD_TEST in text:
            self.is_conditional = True
        # The kernel passes on the name as it was written, or as the shell found it on PATH.
        called_as = words[0].value or path
        if "/" not in called_as and not is_given_to_an_interpreter:
            called_as = path
        if language == "sh":
            if depth == 0:
                self.is_a_shell_script = True
            parameters = {str(number): word.value for number, word in enumerate(words[:10])}
            parameters |= {"0": called_as, "BASH_SOURCE": called_as}
            self._read_shell(text, environment.with_variables(parameters), path, depth + 1)
            return
        script = _interpreted_script(language, text, path, environment.directory, called_as)
        self.guards += script.guards
        if script.mentions_a_lock:
            self._doubt(depth, f"{path} speaks of a lock, in a way that is not understood")
        elif script.only_loads_other_code:
            self._doubt(depth, f"{path} leaves its work to code in other files")


def code_of(entry: CronJob) -> str:
    return entry.for_the_shell if entry.line else shlex.quote(entry.command)


def environment_of(entry: CronJob) -> Environment:
    home = files.user(entry.user).home
    variables = {"HOME": home, "SHELL": "/bin/sh", **dict(entry.settings), "LOGNAME": entry.user}
    directory = variables["HOME"] if entry.line else "/"
    if directory and files.is_missing(directory):  # Debian's cron then stays where it is
        directory = None
    return Environment(tuple(variables.items()), directory, entry.has_all_settings)


@cache
def _shell_script(code: str, environment: Environment, user: files.User) -> shell.ShellScript:
    return shell.ShellScript(code, environment, partial(files.read, as_user=user))


_interpreted_script = cache(languages.InterpretedScript)


def _code_after_c(words: Sequence[Word]) -> Word | None:
    """Return CODE of `sh -c CODE`, also if the flag is joined to others, as in `bash -lc`."""
    for flag, code in zip(words[1:], words[2:]):
        if not flag.written.startswith("-"):
            break
        if re.fullmatch("-[a-z]*c[a-z]*", flag.written):
            return code
    return None


def _path_of_program(program: Word, environment: Environment, is_given_to_an_interpreter: bool) -> str:
    if program.value is None:
        raise Unreadable("is not known before it runs")
    if "/" in program.value or is_given_to_an_interpreter:
        if path := path_from(program.written, program.value, environment.directory).value:
            return path
        raise Unreadable("lies in a directory that is not known")
    for directory in (dict(environment.variables).get("PATH") or _PATH).split(":"):
        candidate = os.path.join(directory, program.value)
        if directory.startswith("/") and os.path.isfile(candidate):
            return candidate
    raise Unreadable("is not found")


def _language_of(program: str) -> str:
    """Return sh, php, python or perl for the name of an interpreter, and "" for any other program."""
    if tools.SHELL.fullmatch(program):
        return "sh"
    found = tools.INTERPRETER.fullmatch(program)
    return found[1] if found else ""


def _language_by_first_line(text: str) -> str:
    if not text.startswith("#!"):
        return "sh"
    words = text[2:200].partition("\n")[0].split()
    for word in words[:3]:
        if language := _language_of(os.path.basename(word)):
            return language
    raise Unreadable("is not in shell, PHP, Python or Perl")
