"""The wrapper programs, such as flock and nice, that take a lock for a command or only start it, and their options."""

from __future__ import annotations

import re
from collections.abc import Sequence

from reaper.compat import NamedTuple
from reaper.cron.guard_kinds import GuardKind


class Word(NamedTuple):
    """A word of a shell command."""

    written: str
    value: str | None  # None unless it is certain


class Tool(NamedTuple):
    options_with_a_value: str = ""
    operands: int = 0  # before the command; the first is the lock, if it takes one
    guard: GuardKind | None = None
    lock_option: str = ""
    takes_code: bool = False  # for a shell, after -c


TOOLS = {
    "flock": Tool("-w -E --timeout --wait --conflict-exit-code", 1, GuardKind.FLOCK, takes_code=True),
    "setlock": Tool(operands=1, guard=GuardKind.FLOCK),
    "withlock": Tool("-w --wait", 1, GuardKind.FLOCK),
    "with-lock-ex": Tool("-t", 1, GuardKind.FLOCK),
    "lckdo": Tool("-W -E", 1, GuardKind.FLOCK),
    "halockrun": Tool("-E", 1, GuardKind.FLOCK),
    # Their lock is named after a digest, in a place that depends on the moment.
    **dict.fromkeys(["run-one", "run-this-one", "run-one-constantly", "keep-one-running"], Tool(guard=GuardKind.FLOCK)),
    **dict.fromkeys(["run-one-until-success", "run-one-until-failure"], Tool(guard=GuardKind.FLOCK)),
    "dotlockfile": Tool("-r -i", 1, GuardKind.LOCK_FILE),
    "lockfile": Tool("-r -l -s", 1, GuardKind.LOCK_FILE),
    "lockfile-create": Tool("-r --retry", 1, GuardKind.LOCK_FILE),
    "shlock": Tool("-f -p", 0, GuardKind.LOCK_FILE, "-f"),
    "reaper run": Tool(
        "--lock --ttl --wait --min-interval --expect-every --timeout --kill-after --slots --children --busy-exit "
        "--stop-file --log -c --config",
        guard=GuardKind.REAPER,
        lock_option="--lock",
    ),
    **dict.fromkeys(["nohup", "setsid", "chronic", "cronic", "nocache", "eatmydata"], Tool()),
    "exec": Tool("-a"),
    "time": Tool("-o -f --output --format"),
    "nice": Tool("-n --adjustment"),
    "ionice": Tool("-c -n -p -P -u --class --classdata --pid --pgid --uid"),
    "timeout": Tool("-s -k --signal --kill-after", 1),
    "systemd-cat": Tool("-t -p --identifier --priority"),
    "stdbuf": Tool("-i -o -e --input --output --error"),
}
# Those that surely look for their command on PATH and run it, with no shell in between.
START_A_PROGRAM = ("flock", "exec", "nohup", "setsid", "chronic", "time", "nice", "ionice", "timeout", "reaper run")
_OPTIONS_OF_SU = "-s -g -G -w --shell --group --supp-group --whitelist-environment"
# What runs below these has another user's home, directory or variables.
CHANGES_THE_ENVIRONMENT = {
    "env": Tool("-u -C --unset --chdir"),
    "sudo": Tool("-u -g -C -D -p -r -t -T -R --user --group --close-from --chdir --prompt --role --type --chroot"),
    "runuser": Tool(f"-u --user {_OPTIONS_OF_SU}", 1, takes_code=True),
    "su": Tool(_OPTIONS_OF_SU, 1, takes_code=True),
}
SHELL = re.compile(r"(?:ba|da|k|z|a)?sh")
INTERPRETER = re.compile(r"(php|python|perl)[0-9.]*")
# Compiled programs that are known to take no lock against a second copy.
_PLAIN_PROGRAMS = (
    "true false test [ echo printf sleep date cat cp mv rm mkdir rmdir ln touch chmod chown find xargs grep sed awk "
    "sort head tail tee gzip bzip2 xz zstd zip tar rsync scp ssh curl wget logger mail mysql mysqldump mariadb-dump "
    "psql df du sync kill cd exit : command . source export umask ulimit wait [["
)
TAKE_NO_LOCK = frozenset(_PLAIN_PROGRAMS.split())
# What a line has around its work, to prepare it, to look for it or to report on it.
_SIDE_PROGRAMS = (
    "true false test [ [[ echo printf sleep date cd exit : command . source export umask ulimit wait "
    "pgrep pidof ps grep cat tee logger mail curl wget"
)
DO_NO_WORK = frozenset(_SIDE_PROGRAMS.split())
SURELY_DO_NO_WORK = DO_NO_WORK - {"curl", "wget"}  # fetching a page can be the whole job


class ToolArguments(NamedTuple):
    options: dict[str, Word]
    operands: Sequence[Word]
    command: Sequence[Word]
    code: Word | None  # after -c


def name_of(words: Sequence[Word]) -> tuple[str, Sequence[Word]]:
    """Return the program's name and its arguments. `reaper run` counts as one name."""
    name = (words[0].value or "").rpartition("/")[2]
    if name.startswith("python") and [word.value for word in words[1:4]] == ["-m", "reaper", "run"]:
        return "reaper run", words[4:]
    if name == "reaper" and words[1:] and words[1].value == "run":
        return "reaper run", words[2:]
    return name, words[1:]


def parse_arguments(tool: Tool, arguments: Sequence[Word]) -> ToolArguments:
    options: dict[str, Word] = {}
    operands: list[Word] = []
    rest = list(arguments)
    with_a_value = tool.options_with_a_value.split()
    while rest:
        text = rest[0].value if rest[0].value is not None else rest[0].written
        if tool.takes_code and re.fullmatch("-[flmpP]*c|--command", text) and rest[1:]:
            return ToolArguments(options, operands, (), rest[1])
        if tool.takes_code and text.startswith("--command="):
            code = rest[0].value and text.partition("=")[2]
            return ToolArguments(options, operands, (), Word(rest[0].written.partition("=")[2], code))
        if not text.startswith("-"):
            has_its_user = tool.takes_code and options.keys() & {"-u", "--user"}  # as in `runuser -u USER COMMAND`
            if len(operands) == tool.operands or has_its_user:
                break
            operands.append(rest.pop(0))
            continue
        word = rest.pop(0)
        flag, equals, value = text.partition("=")
        flag = _in_full(flag, with_a_value)
        last = flag if flag.startswith("--") else f"-{flag[-1]}"  # as in -xw 5
        if equals:
            options[flag] = Word(word.written.partition("=")[2], value if word.value else None)
        elif last in with_a_value and rest and (flag == last or flag[1:].isalpha()):
            options[last] = rest.pop(0)
        elif flag.startswith("--"):
            options[flag] = word
        else:
            options |= {f"-{letter}": word for letter in flag[1:]}
    return ToolArguments(options, operands, rest, None)


def _in_full(flag: str, options: list[str]) -> str:
    """A long option may be cut short, as in `flock --time 5`."""
    if flag in options or not flag.startswith("--") or len(flag) < len("--ab"):
        return flag
    return next((option for option in options if option.startswith(flag)), flag)
