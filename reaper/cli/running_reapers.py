"""Find the daemon, timer or cron job that runs the reaper with a given config, or on its directories."""

from __future__ import annotations

import argparse
import os
import re
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import suppress

from reaper.cli import split_command
from reaper.compat import NamedTuple
from reaper.config import ConfigError, files, paths
from reaper.cron import files as cron_files
from reaper.cron import shell, tables
from reaper.linux import processes
from reaper.model import DEFAULT_FILE, Config, Rule, Watch
from reaper.watches import rules

_MAX_DEPTH = 3  # shells that start shells


class RunningReaper(NamedTuple):
    """A daemon, timer or cron job that runs sweeps which remove locks."""

    name: str
    file: str | None  # its config, unless it has `-w`
    watches: tuple[Watch, ...]  # those of `-w`
    is_once: bool
    pid: int | None = None


def find(config: Config) -> list[str]:
    """Name what looks after this config. Without a file, several may share its directories, but none may be missed."""
    runners = [*_daemons(), *_timers(), *_cron_jobs()]
    parts = [config]
    if not config.file:
        parts = [Config((Watch(path, ()),)) for path in _directories_of(config)]
    names = []
    for part in parts:
        runner = next((runner for runner in runners if _covers(runner, part)), None)
        if runner is None:
            return []
        names.append(runner.name)
    return list(dict.fromkeys(names))


def daemons_of(config: Config) -> list[int]:
    return [daemon.pid for daemon in _daemons() if daemon.pid and _covers(daemon, config)]


def _directories_of(config: Config) -> list[str]:
    return [*(watch.path for watch in config.watches), *config.unmatched]


def _covers(runner: RunningReaper, config: Config) -> bool:
    if config.file:
        return _reads(runner, config.file)
    if runner.file and not os.path.isfile(runner.file):  # reading a pipe could take for ever
        return False
    try:
        written = files.load(runner.file) if runner.file else Config(runner.watches)
    except ConfigError:
        return False
    its_config = paths.expanded(written, paths.PLAIN_PATIENCE)
    wanted = [path for path in _directories_of(config) if path not in its_config.unmatched]
    _, unwatched = rules.reaching(its_config, wanted)
    return not unwatched


def _reads(runner: RunningReaper, file: str) -> bool:
    """Return whether it reads `file` as its config, or as a drop-in beside that."""
    if runner.file is None:
        return False
    drop_ins = os.path.join(os.path.dirname(runner.file), files.DROP_INS)
    is_a_drop_in = os.path.realpath(drop_ins) == os.path.realpath(os.path.dirname(file))
    real = os.path.realpath(file)
    if not (is_a_drop_in or os.path.realpath(runner.file) == real):
        return False
    try:
        # In a container, the same path is another file.
        return runner.pid is None or os.path.samefile(f"/proc/{runner.pid}/root{real}", real)
    except PermissionError:  # another user's process, so the path is all that we know
        return True
    except OSError:
        return False


def _parse_command(name: str, arguments: Sequence[str], directory: str | None) -> RunningReaper | None:
    """Return None for another command, for a dry run, and for relative paths if `directory` is not known."""
    command, arguments = split_command(list(arguments))
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    parser.add_argument("-c", "--config", default=DEFAULT_FILE)
    parser.add_argument("-w", "--watch", action="append", default=[])
    parser.add_argument("--depth", type=int, default=Rule().depth)
    parser.add_argument("--once", action="store_true")
    parser.add_argument("-n", "--dry-run", action="store_true")
    parser.add_argument("-q", action="store_true")  # since it can be joined to the others, as in -qn
    try:
        args, _ = parser.parse_known_args(arguments)
    except argparse.ArgumentError:
        return None
    places = [os.path.normpath(os.path.join(directory or "", path)) for path in args.watch or [args.config]]
    if command != "watch" or args.dry_run or not all(map(os.path.isabs, places)):
        return None
    if args.watch:
        return RunningReaper(name, None, tuple(Watch(path, (Rule(depth=args.depth),)) for path in places), args.once)
    return RunningReaper(name, places[0], (), args.once)


def _daemons() -> Iterator[RunningReaper]:
    for pid in processes.all_pids():
        arguments = processes.reaper_arguments(pid)
        if arguments is None:
            continue
        directory = None
        with suppress(OSError):
            directory = os.readlink(f"/proc/{pid}/cwd")
        runner = _parse_command(f"a daemon (process {pid})", arguments, directory)
        if runner and not runner.is_once:
            yield runner._replace(pid=pid)


def _timers() -> Iterator[RunningReaper]:
    if _systemctl("is-active", "reaper-once.timer") is None:
        return
    shown = _systemctl("show", "--property=ExecStart", "reaper-once.service") or ""
    for command in re.findall(r"argv\[\]=(.*?) ; ", shown):
        yield from _single_sweep("reaper-once.timer", command.split(), "/")


def _systemctl(*arguments: str) -> str | None:
    """Return its output, or None if it fails."""
    try:
        done = subprocess.run(["systemctl", *arguments], capture_output=True, timeout=10, check=True)
    except (OSError, subprocess.SubprocessError):
        return None
    return os.fsdecode(done.stdout)


def _cron_jobs() -> Iterator[RunningReaper]:
    crontabs = tables.Crontabs()
    crontabs.read([])
    for entry in crontabs.active_jobs:
        home = cron_files.user(entry.user).home
        environment = shell.Environment((("HOME", home), *entry.settings), home if entry.line else "/")
        with suppress(cron_files.Unreadable):
            code = entry.for_the_shell if entry.line else cron_files.read(entry.file)
            yield from _sweeps_in(f"a cron job in {entry.file}", code, environment, 0)


def _sweeps_in(name: str, code: str, environment: shell.Environment, depth: int) -> Iterator[RunningReaper]:
    if "--once" not in code or depth > _MAX_DEPTH:
        return
    for launch in shell.ShellScript(code, environment, cron_files.read).launches:
        words = [word.value or "" for word in launch.words]
        if all(words):  # or we cannot tell what it is given
            yield from _single_sweep(name, words, launch.environment.directory)
        for flag, inner in zip(words, words[1:]):
            if inner == launch.code or re.fullmatch("-[a-z]*c", flag):  # as after `sh -c`
                yield from _sweeps_in(name, inner, launch.environment, depth + 1)


def _single_sweep(name: str, words: list[str], directory: str | None) -> Iterator[RunningReaper]:
    programs = [os.path.basename(word) for word in words]
    if "reaper" in programs:  # perhaps after `python3 -m`, or after a program that starts it
        runner = _parse_command(name, words[programs.index("reaper") + 1 :], directory)
        if runner and runner.is_once:
            yield runner
